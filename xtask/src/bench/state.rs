//! The benchmark of `--state`: a first run, a restart, and a run within `--memory`.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::contenders::{Lab, Workload, with};
use super::measure::{Cost, once, quantile, race};
use super::report::{machine, rounded};
use super::{BANKING, copy_of_example, single_updates};
use crate::banking;
use crate::fixture::Shape;

/// What a first run takes, and what it leaves.
struct Stored {
    first: Cost,
    megabytes: f64,
    restart: f64,
}

fn changes(workload: &Workload, workers: usize) -> Command {
    with(workload.native(&BANKING.map(|(_, name)| name), workers), ["--changes"])
}

fn megabytes_in(folder: &Path) -> Result<f64> {
    let size = |path: PathBuf| match path.is_dir() {
        true => megabytes_in(&path),
        false => Ok(path.metadata()?.len() as f64 / 1e6),
    };
    fs::read_dir(folder)?.map(|entry| size(entry?.path())).sum()
}

/// Runs `workload` into an empty state, and then restarts it for one update at a time.
fn store(
    lab: &Lab,
    workload: &Workload,
    workers: usize,
    flags: &[&str],
    updates: &[String],
) -> Result<Stored> {
    let state = lab.clear("scratch/state")?;
    let run = |workload: &Workload| {
        once(with(changes(workload, workers), flags).arg("--state").arg(&state), None)
    };
    let (first, megabytes) = (run(workload)?, megabytes_in(&state)?);
    let restart = |update: &String| {
        fs::write(lab.scratch("update.jsonl"), update)?;
        Ok(run(&workload.reading(lab.scratch("update.jsonl")))?.seconds)
    };
    let restarts =
        updates.iter().step_by(updates.len() / 5).map(restart).collect::<Result<Vec<_>>>()?;
    fs::remove_dir_all(&state)?;
    Ok(Stored { first, megabytes, restart: quantile(restarts, 0.5) })
}

pub fn table(lab: &Lab, events: usize, rounds: u32) -> Result<String> {
    let fixture = lab.generate("banking", banking::generate, Shape::of(events))?;
    let (updates, bank) =
        (single_updates(&fixture, events)?, lab.build(copy_of_example(lab)?, fixture)?);
    let mut text = format!("{}.\n\n", machine());
    text += "| Events | Workers | Without `--state` | A first run | Peak memory | On disk | A restart |\n";
    text += "|---|--:|--:|--:|--:|--:|--:|\n";
    let mut add =
        |label: String, workload: &Workload, workers, flags: &[&str], plain: Option<Cost>| {
            eprintln!("timing a state: {label}");
            let Stored { first, megabytes, restart } =
                store(lab, workload, workers, flags, &updates)?;
            let (without, ratio) = plain.map_or_else(Default::default, |plain| {
                (
                    format!("{} s", rounded(plain.seconds)),
                    format!(" ({:.2}×)", first.seconds / plain.seconds),
                )
            });
            let (seconds, memory, restart) =
                (rounded(first.seconds), first.megabytes, restart * 1e3);
            writeln!(
                text,
                "| {label} | {workers} | {without} | {seconds} s{ratio} | \
             {memory:.0} MB | {megabytes:.0} MB | {restart:.0} ms |"
            )?;
            anyhow::Ok(())
        };

    for workers in [1, 2] {
        let [plain] = race(rounds, [changes(&bank, workers)])?;
        add(events.to_string(), &bank, workers, &[], Some(plain))?;
    }
    let large = bank.reading(lab.generate("large", banking::generate, Shape::of(10 * events))?);
    add((10 * events).to_string(), &large, 2, &[], None)?;
    add("The same with `--memory 1GiB`".into(), &large, 2, &["--memory", "1GiB"], None)?;
    let rows = events / 50;
    for size in [events / 5, 2 * events] {
        let shape = Shape { rows: Some(rows as u32), ..Shape::of(size) };
        let rewriting = bank.reading(lab.generate("large", banking::generate, shape)?);
        add(format!("{size}, over {rows} rows"), &rewriting, 2, &[], None)?;
    }
    Ok(text)
}
