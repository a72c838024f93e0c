//! The banking flatten in TypeScript, against a loop that does nothing but call it.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::contenders::{Lab, with};
use super::measure::{once, race};
use super::report::{machine, rounded, runs};
use crate::fixture::Shape;
use crate::{banking, root};

const NAMES: [&str; 2] = ["bank/tags-in-typescript", "bank/payment-tags"];

pub fn table(lab: &Lab, events: usize, rounds: u32) -> Result<String> {
    let (folder, deno) = (super::copy_of_example(lab)?.with_file_name(""), testbed::deno()?);
    let catalog = folder.join("typescript.flow.yaml");
    let built =
        lab.build(catalog.clone(), lab.generate("banking", banking::generate, Shape::of(events))?)?;
    let on_deno = |mut command: Command| {
        command.env("FLOWC_DENO", &deno).env("FLOWC_CACHE", &lab.cache);
        command
    };

    let (short, results) = (
        lab.generate("short", banking::generate, Shape::of(events / 20))?,
        lab.clear("scratch/results")?,
    );
    once(
        on_deno(built.reading(short).native(&NAMES, 2)).args(["--sorted", "--out"]).arg(&results),
        None,
    )?;
    let [ours, in_sql] = NAMES.map(|name| fs::read(results.join(name).with_extension("jsonl")));
    ensure!(ours? == in_sql?, "the module and the SQL give different rows");

    once(&mut lab.flowc("generate", &catalog), None)?;
    let bare = with(Command::new(&deno), ["run", "--quiet", "--allow-read", "--config"]);
    let bare = with(
        bare,
        [
            folder.join("deno.json"),
            root().join("xtask/bench/bare_loop.ts"),
            folder.join("tags.ts"),
            built.fixture.clone(),
        ],
    );
    let [one, two] = [1, 2].map(|workers| on_deno(built.native(&NAMES[..1], workers)));
    let [bare, one, two, sql] =
        race(rounds, [bare, one, two, built.native(&NAMES[1..], 1)])?.map(|cost| cost.seconds);
    let [share, gain, bare, one, two, sql] =
        [bare / one, one / two, bare, one, two, sql].map(rounded);
    Ok(format!(
        "{events} events; {}; {}.\n\n| The flatten | Time | Rate |\n|---|--:|---|\n\
         | A bare loop in Deno | {bare} s | |\n\
         | flowc, one worker | {one} s | {share}× the loop's |\n\
         | flowc, two workers | {two} s | {gain}× one worker's |\n\
         | The same in SQL, one worker | {sql} s | |\n",
        runs(rounds),
        machine()
    ))
}
