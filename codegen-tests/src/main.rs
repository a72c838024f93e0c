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
        run(start..(start + BATCH).min(first + count), &mut tally);
        eprintln!("{} catalogs compared, {} differ", tally.catalogs, tally.failures.len());
    }
    println!("{tally}");
    if tally.is_good() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
