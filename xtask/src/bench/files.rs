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
    let reading = |binary: &Path, file: &Path| {
        with(Command::new(binary), [format!("--input=bank/payments={}", file.display())])
    };
    let totals = lab.build(catalog, fixture)?.binary;
    let flowc = |file: &Path| with(reading(&totals, file), ["--name=bank/account-totals"]);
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

    let counting = root().join("xtask/bench/statuses.flow.yaml");
    let counting = lab.build(counting, lab.scratch("statuses"))?.binary;
    text += "\n| Counting the rows of Parquet | Peak memory |\n|---|--:|\n";
    for file in ["rows.parquet", "tenfold.parquet"].map(|name| lab.scratch(name)) {
        let cost = once(&mut reading(&counting, &file), None)?;
        writeln!(text, "| A file of {:.0} MB | {:.0} MB |", size(&file)?, cost.megabytes)?;
    }
    lab.clear("scratch").map(|_| text)
}
