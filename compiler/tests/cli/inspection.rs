//! `flowc status`, `show` and `state`, on replays of files. `live.rs` has them on a capture.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};
use testbed::{Running, Sql};

use crate::Outcome;
use crate::state::{COMMIT, fact, project, row, sum, total};

#[test]
fn a_running_state_can_be_looked_into_and_copied() {
    let project = project();
    let mut command =
        project.command("run --state state --changes --checkpoint-every 0 --fixture -");
    let mut running =
        Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut answers = BufReader::new(running.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut input = running.0.stdin.take().unwrap();
    for lines in [row(1, 5) + &row(2, 6), row(1, 7) + &fact(3), fact(4)] {
        input.write_all((lines + COMMIT).as_bytes()).unwrap();
        answers.find(|line| line == COMMIT.trim_end());
    }
    // This is in no commit yet.
    input.write_all(row(3, 100).as_bytes()).unwrap();

    let status: Value =
        serde_json::from_str(&project.ok("status --state state --format json")).unwrap();
    assert_eq!(
        (&status["running"], &status["commit"], &status["format"]),
        (&json!(true), &json!(3), &json!(2))
    );
    let shown = project.flowc("show s/total --state state");
    assert_eq!((shown.out, shown.err.as_str()), (total(13), "as of commit 3\n"));
    assert_eq!(project.ok("show s/rows --state state --key 1").matches("\"n\":7").count(), 1);
    assert_eq!(project.ok("show s/facts --state state"), fact(3) + &fact(4));
    assert!(project.ok("state check --state state").contains("5 documents up to commit 3"));
    assert!(project.ok("state backup --state state copy").contains("as of commit 3"));
    project.flowc("state backup --state state --to copy").failed_with("not an empty folder");
    project.flowc("state retire --state state").failed_with("in use by another process");
    project.flowc("status --state state --wait --timeout 0").failed_with("has not caught up");

    drop(input);
    assert!(project.ok("status --state state --wait").starts_with("stopped at commit 4\n"));
    assert_eq!(project.ok("run --sorted --state copy"), sum(7) + &total(13));
    assert_eq!(project.ok("state retire --state state"), "the state has no slots\n");
}

#[test]
fn show_needs_neither_the_catalog_nor_the_binary_and_changes_nothing() {
    let project = project();
    project.write("in", row(1, 5) + &row(2, 6) + &fact(3));
    project.ok("run --state state --fixture in");
    std::fs::rename(project.path("flow.yaml"), project.path("moved.yaml")).unwrap();
    let stored = std::fs::read(project.path("state/state.db")).unwrap();
    let mut command = project.command("show s/total --state state");
    assert_eq!(
        Outcome::of(command.env("FLOWC_CACHE", project.path("none")).output().unwrap()).out,
        total(11)
    );
    for (flags, expected) in [
        ("--key 0", total(11)),
        ("--key [0]", total(11)),
        ("--key 1", String::new()),
        ("--source moved.yaml", total(11)),
    ] {
        assert_eq!(project.ok(&format!("show s/total --state state {flags}")), expected);
    }
    assert_eq!(
        project.ok("show s/sum --state state --format table"),
        "s/sum (1 row)\nall  n\n1    3\n\n"
    );
    assert!(stored == std::fs::read(project.path("state/state.db")).unwrap());

    project.flowc("show s/totals --state state").failed_with("it has: ");
    project.flowc("show s/total --state state --key 1 --key 2").failed_with("has 1 part, not 2");
    for command in ["status", "show s/total", "state check", "state retire", "state backup copy"] {
        project
            .flowc(&format!("{command} --state typo"))
            .failed_with("there is no state in `typo`");
    }
    assert!(!project.path("typo").exists());
}

#[test]
fn check_finds_damage_to_input_that_a_restart_does_not_read() {
    let project = project();
    project.write("in", fact(3));
    project.ok("run --state state --fixture in");
    let damage = "UPDATE blocks SET data = unhex(substr(hex(data), 1, 40) || 'FFFF' || substr(hex(data), 45))";
    project.sqlite("state/state.db").sql(damage);
    assert_eq!(project.ok("run --state state"), sum(3));
    project.flowc("state check --state state").failed_with("is damaged");
    project.flowc("state backup --state state copy").failed_with("is damaged");
}
