//! The banking aggregate from CSV and from Parquet.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::contenders::{Lab, with};
use super::measure::{once, race};
use super::report::{machine, runs, seconds, times};
use crate::fixture::Shape;
use crate::{banking, root};

const FILES: [(&str, &str); 3] = [
    ("CSV of the changes", "changes.csv"),
    ("CSV of the rows", "rows.csv"),
    ("Parquet of the rows", "rows.parquet"),
];

pub fn table(lab: &Lab, events: usize, rounds: u32) -> Result<String> {
    let fixture = lab.generate("banking", banking::generate, Shape::of(events))?;
    let duckdb = |file: &Path| with(lab.peer("files_duckdb.py"), [file]);
    once(duckdb(&fixture).arg("--export").arg(lab.scratch("")), None)?;
    let (catalog, out) = (root().join("examples/banking/totals.flow.yaml"), lab.scratch("out"));
    let reading = |command: Command, file: &Path| {
        let input = format!("--input=bank/payments={}", file.display());
        with(command, [&*input, "--name=bank/account-totals"])
    };
    let built = lab.build(catalog.clone(), fixture)?;
    let flowc = |file: &Path| reading(Command::new(&built.binary), file);
    let size = |file: &Path| file.metadata().map(|file| file.len() as f64 / 1e6);

    let mut text = format!("{events} events; {}; {}.\n\n", runs(rounds), machine());
    text += "| File | Size | flowc, one worker | DuckDB | flowc, two workers | DuckDB |\n|---|--:|--:|--:|--:|--:|\n";
    for (label, name) in FILES {
        eprintln!("timing: {label}");
        let file = lab.scratch(name);
        once(flowc(&file).arg("--out").arg(&out), None)?;
        once(duckdb(&file).arg("--compare").arg(&out), None)?;
        write!(text, "| {label} | {:.0} MB |", size(&file)?)?;
        for workers in ["--workers=1", "--workers=2"] {
            let [ours, theirs] =
                race(rounds, [flowc(&file), duckdb(&file)].map(|each| with(each, [workers])))?;
            write!(text, " {} | {} ({}) |", seconds(ours), seconds(theirs), times(theirs, ours))?;
        }
        text += "\n";
    }

    // A log's rows are not kept, so what is left is the memory of reading.
    let as_log = lab.scratch("log.bin");
    once(lab.flowc("build", &catalog).args(["--as-written", "-o"]).arg(&as_log), None)?;
    text += "\n| Parquet, read as a log | Peak memory |\n|---|--:|\n";
    for file in ["rows.parquet", "tenfold.parquet"].map(|name| lab.scratch(name)) {
        let cost = once(&mut reading(Command::new(&as_log), &file), None)?;
        writeln!(text, "| A file of {:.0} MB | {:.0} MB |", size(&file)?, cost.megabytes)?;
    }
    lab.clear("scratch").map(|_| text)
}
