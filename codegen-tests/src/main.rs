//! The long conformance run, which `cargo xtask conformance` starts with a first seed and a count.

use std::process::ExitCode;

use codegen_tests::conformance::{Tally, run};

/// How many catalogs share a binary.
const BATCH: u64 = 150;

fn main() -> ExitCode {
    let numbers: Vec<u64> =
        std::env::args().skip(1).filter_map(|argument| argument.parse().ok()).collect();
    let [first, count] = numbers[..] else {
        eprintln!("run this as `cargo xtask conformance`");
        return ExitCode::from(2);
    };
    let mut tally = Tally::default();
    for start in (first..first + count).step_by(BATCH as usize) {
        let end = (start + BATCH).min(first + count);
        let shown = tally.failures.len();
        run(start..end, &mut tally);
        tally.failures[shown..].iter().for_each(|failure| eprintln!("{failure}\n"));
        eprintln!("{} catalogs compared, {} failures", end - first, tally.failures.len());
    }
    println!("{tally}");
    if tally.is_good() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
