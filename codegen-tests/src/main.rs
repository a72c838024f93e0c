//! The long runs, which `cargo xtask conformance` and `cargo xtask sqllogictest` start.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::process::ExitCode;

use codegen_tests::{conformance, sqllogictest, views};

/// How many catalogs, and how many views, share a binary.
const CATALOGS: u64 = 150;
const VIEWS: u64 = 400;

/// Calls `run` with one batch of seeds at a time. `run` returns all the failures so far.
fn in_batches(seeds: Range<u64>, size: u64, mut run: impl FnMut(Range<u64>) -> Vec<String>) {
    let mut shown = 0;
    for start in seeds.clone().step_by(size as usize) {
        let end = seeds.end.min(start + size);
        let failures = run(start..end);
        failures[std::mem::replace(&mut shown, failures.len())..]
            .iter()
            .for_each(|failure| eprintln!("{failure}\n"));
        eprintln!("{} compared, {shown} failures", end - seeds.start);
    }
}

fn conclude(tally: impl Display, is_good: bool) -> ExitCode {
    println!("{tally}");
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let numbers: Vec<u64> = arguments.iter().filter_map(|argument| argument.parse().ok()).collect();
    match (&Vec::from_iter(arguments.iter().map(String::as_str))[..], &numbers[..]) {
        (["catalogs", ..], &[first, count]) => {
            let mut tally = conformance::Tally::default();
            in_batches(first..first + count, CATALOGS, |seeds| {
                conformance::run(seeds, &mut tally);
                tally.failures.clone()
            });
            conclude(&tally, tally.is_good())
        }
        (["views", ..], &[first, count]) => {
            let mut tally = views::Tally::default();
            in_batches(first..first + count, VIEWS, |seeds| {
                views::run(seeds, &mut tally);
                tally.failures.clone()
            });
            conclude(&tally, tally.is_good())
        }
        (["sqllogictest", folder], _) => match sqllogictest::run(Path::new(folder)) {
            Ok(tally) => conclude(&tally, tally.differences.is_empty()),
            Err(error) => conclude(format!("error: {error}"), false),
        },
        _ => conclude("run this as `cargo xtask conformance` or `cargo xtask sqllogictest`", false),
    }
}
