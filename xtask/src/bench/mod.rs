//! The benchmark. `docs/performance.md` gives its method.

mod busy;
mod chart;
mod contenders;
mod files;
mod live;
mod measure;
mod nexmark;
mod report;
mod state;
mod tpch;
mod typescript;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::fixture::Shape;
use crate::{banking, root, telemetry};
use contenders::{Lab, Workload, with};
use measure::{Cost, once, quantile, race};

/// The size of the run whose figures the manual holds.
const FULL_SIZE: u32 = 1_000_000;

#[derive(clap::Args)]
pub struct Settings {
    /// How many events to replay. A run of the default size rewrites the figures in docs/
    #[arg(long, default_value_t = FULL_SIZE, value_parser = clap::value_parser!(u32).range(1000..))]
    events: u32,
    /// How many runs each median is taken over
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    #[command(flatten)]
    instead: Others,
}

/// Each of these is run instead of the main benchmark, and rewrites its own figures in docs/.
#[derive(clap::Args)]
#[group(multiple = false, conflicts_with = "events")]
struct Others {
    /// Time a live run from PostgreSQL instead
    #[arg(long, conflicts_with = "rounds")]
    live: bool,
    /// Time an aggregate from CSV and Parquet instead
    #[arg(long)]
    files: bool,
    /// Time single changes to one busy key instead
    #[arg(long)]
    busy: bool,
    /// Time first runs and restarts with --state instead
    #[arg(long)]
    state: bool,
    /// Time small commits to the views of TPC-H instead
    #[arg(long)]
    tpch: bool,
    /// Time the views of Nexmark instead
    #[arg(long)]
    nexmark: bool,
    /// Time a TypeScript derivation instead
    #[arg(long)]
    typescript: bool,
}

const BANKING: [(&str, &str); 6] = [
    ("Filter", "bank/approved"),
    ("Aggregate", "bank/account-totals"),
    ("Average", "bank/account-averages"),
    ("Join", "bank/payment-details"),
    ("Flatten", "bank/payment-tags"),
    ("Window", "bank/velocity"),
];
/// The derivation that every contender also keeps right after each commit.
const AGGREGATE: &str = BANKING[1].1;
const TELEMETRY: [&str; 2] = ["plant/alarms", "plant/hours"];

/// What the contenders took over some derivations. Each pair is for one worker and for two.
struct Heat {
    label: &'static str,
    flowc: [Cost; 2],
    duckdb: [Cost; 2],
    interpreter: Cost,
    changes: [Cost; 2],
    line_count: Cost,
}

struct Results {
    events: usize,
    rounds: u32,
    input_megabytes: f64,
    each: Vec<Heat>,
    /// Pathway's time for each of those but the window, which it cannot express.
    pathway: Vec<Cost>,
    /// The aggregate after every commit: on flowc, DuckDB, Pathway and the interpreter.
    every_commit: [Cost; 4],
    all: Heat,
    /// How much longer a byte takes if documents have spaces and unsorted members.
    spacing: f64,
    telemetry: Heat,
    /// flowc and DuckDB on two workers, and how much flowc wrote.
    to_files: ([Cost; 2], f64),
    /// The median and the 99th percentile.
    latency: [f64; 2],
    /// On the input, and on ten times as much.
    growth: [Cost; 2],
    /// For the final state and for `--changes`, the same pair of sizes over a fixed number of rows.
    rewriting: [[Cost; 2]; 2],
    first_build: f64,
    unchanged_build: Cost,
    edit_and_replay: f64,
}

pub fn run(settings: &Settings) -> Result<()> {
    let other = match settings.instead {
        Others { live: true, .. } => Some(("bench --live", live::table()?)),
        Others { busy: true, .. } => Some(("bench --busy", busy::table(settings.rounds)?)),
        Others { files: true, .. } => Some((
            "bench --files",
            files::table(&Lab::install()?, FULL_SIZE as usize, settings.rounds)?,
        )),
        Others { state: true, .. } => Some((
            "bench --state",
            state::table(&Lab::install()?, FULL_SIZE as usize, settings.rounds)?,
        )),
        Others { tpch: true, .. } => {
            Some(("bench --tpch", tpch::table(&Lab::install()?, settings.rounds)?))
        }
        Others { nexmark: true, .. } => {
            Some(("bench --nexmark", nexmark::table(&Lab::install()?, settings.rounds)?))
        }
        Others { typescript: true, .. } => Some((
            "bench --typescript",
            typescript::table(&Lab::install()?, FULL_SIZE as usize, settings.rounds)?,
        )),
        _ => None,
    };
    if let Some((command, table)) = other {
        print!("{table}");
        return report::replace_figures(&root().join("docs/performance.md"), command, &table);
    }
    let lab = Lab::install()?;
    // The first build is timed, so the cache starts empty.
    lab.clear("cache")?;
    let results = measure_all(&lab, settings.events as usize, settings.rounds)?;
    lab.clear("scratch")?;
    let (tables, chart) = (report::tables(&results)?, chart::draw(&results));
    print!("{tables}");
    fs::write(lab.folder.join("performance.md"), &tables)?;
    fs::write(lab.folder.join("performance.svg"), &chart)?;
    if settings.events == FULL_SIZE {
        report::replace_figures(&root().join("docs/performance.md"), "bench", &tables)?;
        report::replace_figures(&root().join("README.md"), "bench", &report::headline(&results))?;
        fs::write(root().join("docs/performance.svg"), chart)?;
    }
    Ok(())
}

fn measure_all(lab: &Lab, events: usize, rounds: u32) -> Result<Results> {
    let names = BANKING.map(|(_, name)| name);
    let fixture = lab.generate("banking", banking::generate, Shape::of(events))?;
    let start = Instant::now();
    let bank = lab.build(copy_of_example(lab)?, fixture)?;
    let first_build = start.elapsed().as_secs_f64();
    let readings = lab.generate("telemetry", telemetry::generate, Shape::of(events))?;
    let plant = lab.build(root().join("xtask/bench/telemetry.flow.yaml"), readings)?;

    // A wrong answer is not worth timing.
    write_and_compare(lab, &plant, &TELEMETRY, 1)?;
    let to_files = write_and_compare(lab, &bank, &names, rounds.min(3))?;
    let each = BANKING.iter().map(|(label, name)| heat(label, &bank, &[name], rounds));
    let each = each.collect::<Result<_>>()?;
    let all = heat("All six", &bank, &names, rounds)?;
    let telemetry = heat("Telemetry log", &plant, &TELEMETRY, rounds)?;

    let tables = lab.clear("scratch/tables")?;
    check_peers(lab, &bank, &tables, events / 20)?;
    eprintln!("timing Pathway, and every commit");
    once(&mut bank.split_for_pathway(&tables), None)?;
    let pathway = pathway_names().map(|name| once(&mut bank.pathway(&tables, name), None));
    let pathway = pathway.collect::<Result<_>>()?;
    let every_commit = race(
        rounds,
        [
            with(bank.native(&[AGGREGATE], 1), ["--changes"]),
            with(bank.duckdb(&[AGGREGATE], 1), ["--every-commit"]),
            with(bank.pathway(&tables, AGGREGATE), ["--every-commit"]),
            with(bank.interpreter(&[AGGREGATE]), ["--changes"]),
        ],
    )?;
    let spacing = spacing(lab, &bank, &names, rounds)?;

    eprintln!("timing edits and single updates");
    let [unchanged_build] = race(rounds, [lab.flowc("build", &bank.catalog)])?;
    let edits = (1..=rounds).map(|round| edit_and_replay(&bank, round));
    let edit_and_replay = quantile(edits.collect::<Result<Vec<_>>>()?, 0.5);
    let piped = |changes: &[&str]| with(bank.reading("-").native(&names, 1), changes);
    let updates = single_updates(&bank.fixture, events)?;
    let (latencies, _) = measure::latencies(
        &mut piped(&["--changes"]),
        std::slice::from_ref(&bank.fixture),
        &updates,
        false,
    )?;

    eprintln!("timing ten times the events");
    let mut rewriting = Vec::new();
    for size in [events, 10 * events] {
        let shape = Shape { rows: Some(events as u32 / 10), ..Shape::of(size) };
        let input = lab.generate("large", banking::generate, shape)?;
        for flags in [&[][..], &["--changes"]] {
            rewriting.push(once(&mut piped(flags), Some(&input))?);
        }
    }
    let large = lab.generate("large", banking::generate, Shape::of(10 * events))?;
    let growth = race(rounds, [bank.native(&names, 1), bank.reading(large).native(&names, 1)])?;

    Ok(Results {
        events,
        rounds,
        input_megabytes: bank.fixture.metadata()?.len() as f64 / 1e6,
        each,
        pathway,
        every_commit,
        all,
        spacing,
        telemetry,
        to_files,
        latency: [0.5, 0.99].map(|share| quantile(latencies.iter().copied(), share)),
        growth,
        rewriting: [0, 1].map(|mode| [rewriting[mode], rewriting[2 + mode]]),
        first_build,
        unchanged_build,
        edit_and_replay,
    })
}

fn heat(label: &'static str, workload: &Workload, names: &[&str], rounds: u32) -> Result<Heat> {
    eprintln!("timing: {label}");
    let [one, two, duck_one, duck_two, interpreter, changes_one, changes_two, line_count] = race(
        rounds,
        [
            workload.native(names, 1),
            workload.native(names, 2),
            workload.duckdb(names, 1),
            workload.duckdb(names, 2),
            workload.interpreter(names),
            with(workload.native(names, 1), ["--changes"]),
            with(workload.native(names, 2), ["--changes"]),
            with(Command::new("wc"), [Path::new("-l"), &workload.fixture]),
        ],
    )?;
    Ok(Heat {
        label,
        flowc: [one, two],
        duckdb: [duck_one, duck_two],
        interpreter,
        changes: [changes_one, changes_two],
        line_count,
    })
}

/// Times flowc and DuckDB writing files, and fails unless flowc's hold DuckDB's rows.
fn write_and_compare(
    lab: &Lab,
    workload: &Workload,
    names: &[&str],
    rounds: u32,
) -> Result<([Cost; 2], f64)> {
    eprintln!("comparing with DuckDB: {}", names.join(", "));
    let [ours, theirs] = [lab.clear("scratch/flowc")?, lab.clear("scratch/duckdb")?];
    let costs = race(
        rounds,
        [
            with(workload.native(names, 2), [Path::new("--out"), &ours]),
            with(workload.duckdb(names, 2), [Path::new("--out"), &theirs]),
        ],
    )?;
    once(workload.duckdb(names, 2).arg("--compare").arg(&ours), None)?;
    let sizes = names.iter().map(|name| Ok(ours.join(format!("{name}.jsonl")).metadata()?.len()));
    let megabytes = sizes.sum::<Result<u64>>()? as f64 / 1e6;
    [ours, theirs].iter().try_for_each(fs::remove_dir_all)?;
    Ok((costs, megabytes))
}

fn pathway_names() -> impl Iterator<Item = &'static str> {
    BANKING.into_iter().filter(|(label, _)| *label != "Window").map(|(_, name)| name)
}

/// Fails unless Pathway and DuckDB give the same rows on a short stream, in each of their modes.
fn check_peers(lab: &Lab, bank: &Workload, tables: &Path, events: usize) -> Result<()> {
    eprintln!("comparing Pathway with DuckDB");
    let out = lab.clear("scratch/pathway")?;
    let short = bank.reading(lab.generate("short", banking::generate, Shape::of(events))?);
    let compare = |name, flags: &[&str]| {
        once(short.duckdb(&[name], 2).args(flags).arg("--compare").arg(&out), None).map(drop)
    };
    once(&mut short.split_for_pathway(tables), None)?;
    for name in pathway_names() {
        once(short.pathway(tables, name).arg("--out").arg(&out), None)?;
        compare(name, &[])?;
    }
    once(short.pathway(tables, AGGREGATE).args(["--every-commit", "--out"]).arg(&out), None)?;
    compare(AGGREGATE, &[])?;
    compare(AGGREGATE, &["--every-commit"])
}

/// The time for a byte of the same documents with spaces and in reverse order, over the usual time.
fn spacing(lab: &Lab, bank: &Workload, names: &[&str], rounds: u32) -> Result<f64> {
    fn spaced(value: &Value) -> String {
        let member = |(name, value): (&String, &Value)| {
            format!("{}: {}", Value::from(&name[..]), spaced(value))
        };
        match value {
            Value::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", "))
            }
            Value::Object(members) => {
                format!("{{{}}}", Vec::from_iter(members.iter().rev().map(member)).join(", "))
            }
            scalar => scalar.to_string(),
        }
    }
    eprintln!("timing spaced input");
    let other = bank.reading(lab.scratch("large.jsonl"));
    let mut file = BufWriter::new(File::create(&other.fixture)?);
    for line in BufReader::new(File::open(&bank.fixture)?).lines() {
        writeln!(file, "{}", spaced(&serde_json::from_str(&line?)?))?;
    }
    file.into_inner()?.sync_all()?;
    let [compact, spaced] = race(rounds, [bank.native(names, 1), other.native(names, 1)])?;
    let growth = other.fixture.metadata()?.len() as f64 / bank.fixture.metadata()?.len() as f64;
    Ok(spaced.seconds / compact.seconds / growth)
}

/// A copy of the banking example, whose lambdas can be edited.
fn copy_of_example(lab: &Lab) -> Result<PathBuf> {
    let copy = lab.clear("scratch/example")?;
    crate::copy_example("banking", &copy)?;
    Ok(copy.join("flow.yaml"))
}

/// Moves the window's threshold, and times `flowc run`.
fn edit_and_replay(bank: &Workload, round: u32) -> Result<f64> {
    let path = bank.catalog.with_file_name("velocity.flow.yaml");
    let original = fs::read_to_string(&path)?;
    let edited = original.replace("count(*) > 20", &format!("count(*) > {}", 20 + round));
    ensure!(edited != original, "the window's lambda no longer has the threshold to edit");
    fs::write(&path, edited)?;
    let cost = once(&mut bank.built_and_run(&[], 2), None);
    fs::write(&path, original)?;
    Ok(cost?.seconds)
}

/// About a thousand lines, each of which changes the amount of a payment. They are of every age.
fn single_updates(fixture: &Path, events: usize) -> Result<Vec<String>> {
    let mut updates = Vec::new();
    for line in BufReader::new(File::open(fixture)?).lines().step_by(events / 1000) {
        let mut line: Value = serde_json::from_str(&line?)?;
        if line[1]["amount"].is_string() {
            line[1]["amount"] = "512.34".into();
            line[1]["_meta"]["op"] = "u".into();
            updates.push(format!("{line}\n"));
        }
    }
    Ok(updates)
}
