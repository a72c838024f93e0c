//! Runs the tests: the quick ones, or all of them with the servers that they need.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, run};

/// Parts of the names of the tests that compile many pipelines, wait for timeouts, or install packages.
const LONG: [&str; 10] = [
    "a_busy_key",
    "cluster::",
    "cookbook",
    "crashes::",
    "expressions_give",
    "followers::",
    "limits::",
    "parquet::",
    "python::",
    "random_",
];

fn all_but<'n>(skipped: impl IntoIterator<Item = &'n str>) -> Command {
    let mut tests = cargo("test");
    tests.args(["--workspace", "--no-fail-fast", "--"]);
    tests.args(skipped.into_iter().flat_map(|name| ["--skip", name]));
    tests
}

pub fn run_quick() -> Result<()> {
    let servers = testbed::SERVERS.map(|(name, _)| name);
    let outcome = run(&mut all_but(LONG.into_iter().chain(servers)));
    eprintln!("The long tests and those that need a server were left out. --all runs them too.");
    outcome
}

pub fn run_all(needs_all_servers: bool) -> Result<()> {
    let (mut lacking, mut notice) = (Vec::new(), String::new());
    for (name, provide) in testbed::SERVERS {
        if let Err(cause) = provide() {
            lacking.push(name);
            notice += &format!(
                "\n*** NOT RUN: every test with `{name}` in its name, because: {cause:#}\n"
            );
        }
    }
    ensure!(notice.is_empty() || !needs_all_servers, "{notice}");
    let outcome = run(&mut all_but(lacking));
    eprint!("{notice}");
    outcome
}
