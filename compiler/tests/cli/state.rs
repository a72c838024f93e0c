//! `--state`, on replays of files.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use testbed::{Running, Sql};

use crate::{Project, root};

const ENGINES: [&str; 2] = ["--engine sqlite", "--workers 3"];
pub const COMMIT: &str = "{\"commit\":true}\n";

/// A table with a total over it, and a log with a count.
pub const CATALOG: &str = r#"
collections:
  s/rows:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      properties: { id: { type: integer }, n: { type: integer }, pad: {}, _meta: { properties: { op: { type: string } } } }
  s/facts:
    key: [/n]
    schema: { type: object, properties: { n: { type: integer } } }
  s/total:
    key: [/all]
    schema: &total
      type: object
      reduce: { strategy: merge }
      properties: { all: { type: integer }, n: { type: integer, reduce: { strategy: sum } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: rows, source: s/rows, shuffle: any, lambda: 'SELECT 0 AS "all", $n;' }]
  s/sum:
    key: [/all]
    schema: *total
    derive:
      using: { sqlite: {} }
      transforms: [{ name: facts, source: s/facts, shuffle: any, lambda: 'SELECT 1 AS "all", $n;' }]
"#;

pub fn project() -> Project {
    Project::new(&[("flow.yaml", CATALOG)])
}

pub fn row(id: u64, n: u64) -> String {
    format!("[\"s/rows\",{{\"id\":{id},\"n\":{n}}}]\n")
}

pub fn fact(n: u64) -> String {
    format!("[\"s/facts\",{{\"n\":{n}}}]\n")
}

pub fn sum(n: u64) -> String {
    format!("[\"s/sum\",{{\"all\":1,\"n\":{n}}}]\n")
}

pub fn total(n: u64) -> String {
    format!("[\"s/total\",{{\"all\":0,\"n\":{n}}}]\n")
}

fn add(project: &Project, lines: &str, flags: &str) -> crate::Outcome {
    project.write("in", lines);
    project.flowc(&format!("run --engine sqlite --sorted --state state --fixture in {flags}"))
}

#[test]
fn a_run_for_each_commit_gives_what_one_run_does() {
    for example in ["banking", "tickets", "music"] {
        let project = Project::example(example);
        let fixture = project.read("fixture.jsonl").replace("{\"commit\": true}\n", COMMIT);
        for (state, engine) in ENGINES.iter().enumerate() {
            let run = |more: &str| project.ok(&format!("run --sorted {engine} {more}"));
            let mut changes = String::new();
            for commit in fixture.split_inclusive(COMMIT) {
                project.write("part", commit);
                changes += &run(&format!("--state {state} --fixture part --changes"));
            }
            assert_eq!(changes, run("--fixture fixture.jsonl --changes"), "{example} {engine}");
            assert_eq!(
                run(&format!("--state {state}")),
                run("--fixture fixture.jsonl"),
                "{example} {engine}"
            );
        }
    }
}

#[test]
fn a_repeated_or_grown_file_resumes_and_another_is_added() {
    let (project, first) = (project(), fact(1) + COMMIT + fact(10).trim_end());
    assert_eq!(add(&project, &first, "").out, sum(11));
    assert_eq!(add(&project, &first, "").out, sum(11));
    assert_eq!(add(&project, &format!("{first}\r\n{}", fact(100)), "").out, sum(111));
    assert_eq!(add(&project, &first, "").out, sum(111));
    let other = add(&project, &fact(1000), "");
    assert_eq!(other.out, sum(1111));
    assert!(other.err.contains("all of it is added"), "{}", other.err);

    let piped = || {
        project
            .command("run --engine sqlite --state state --fixture -")
            .stdin(std::fs::File::open(project.path("in")).unwrap())
            .output()
    };
    assert_eq!(piped().unwrap().stdout, sum(2111).as_bytes());
    project.write("dump", "[{\n\"n\": 1},\n{\"n\": 2}]");
    for _ in 0..2 {
        assert_eq!(
            project.ok("run --state state --input s/facts=dump --commit-every 1"),
            sum(2114)
        );
    }
}

#[test]
fn a_faulty_commit_is_not_kept_and_nor_is_a_rejected_line() {
    let project = project();
    add(&project, &(fact(1) + COMMIT + &fact(10) + "oops\n"), "").failed_with("in:4");
    assert_eq!(project.ok("run --state state"), sum(1));
    let mixed =
        fact(1) + COMMIT + "@1\n" + &fact(10) + "[\"s/facts\",{\"n\":\"x\"}]\n" + &fact(100);
    for _ in 0..2 {
        assert_eq!(add(&project, &mixed, "--rejects bad").out, sum(111));
    }
    assert_eq!(
        (project.ok("run --state state"), project.read("bad").lines().count()),
        (sum(111), 2)
    );
}

#[test]
fn a_table_is_compacted_and_an_edited_lambda_sees_its_rows() {
    let project = project();
    let round = |round: u64| -> String {
        (0..500)
            .map(|id| {
                row(id, (id + round * 500).wrapping_mul(0x9e37_79b9) % 1_000_003) + &row(id, 1)
            })
            .collect()
    };
    let size = || project.path("state/state.db").metadata().unwrap().len();
    add(&project, &(round(0) + &fact(5)), "");
    let small = size();
    assert_eq!(
        add(&project, &(1..100).map(round).collect::<Vec<_>>().join(COMMIT), "").out,
        sum(5) + &total(500)
    );
    assert!(size() <= 2 * small, "{} against {small}", size());
    project.edit("flow.yaml", r#"0 AS "all", $n"#, r#"0 AS "all", $n * 3 AS n"#);
    assert_eq!(project.ok("run --engine sqlite --sorted --state state"), sum(5) + &total(1500));
}

#[test]
fn compaction_keeps_the_order_and_the_times_of_rows() {
    let project = Project::new(&[(
        "flow.yaml",
        &CATALOG.replace("n: { type: integer, reduce: { strategy: sum } }", "n: { type: integer }"),
    )]);
    project.edit(
        "flow.yaml",
        "source: s/rows,",
        "source: { name: s/rows, notBefore: '2000-01-01T00:00:00Z' },",
    );
    let at = |id: u64, n: u64, uuid: &str| {
        format!(
            "[\"s/rows\",{{\"id\":{id},\"n\":{n},\"_meta\":{{\"uuid\":\"{uuid}-8001-010000000000\"}}}}]\n"
        )
    };
    let (early, late) = ("13814000-1dd2-11b2", "13814000-1dd2-11ee");
    // Row 2 arrives last of those that were created after 2000, whatever is updated later.
    let lines = [
        at(1, 1, late),
        at(2, 2, late),
        at(3, 3, early),
        at(3, 30, late),
        at(2, 20, early),
        at(1, 10, late),
    ]
    .concat();
    assert_eq!(add(&project, &lines, "").out, total(20));
    assert_eq!(
        project
            .sqlite("state/state.db")
            .sql("SELECT value ->> '$.foldings.\"s/rows\".key[0]' FROM notes WHERE kind = 'head'"),
        "/id"
    );
    for engine in ENGINES {
        assert_eq!(project.ok(&format!("run --state state {engine}")), total(20));
    }
}

#[test]
fn a_state_that_cannot_serve_is_refused_and_left_as_it_is() {
    let project = project();
    add(&project, &(row(1, 1) + &row(1, 2) + &fact(7)), "");
    let stored = std::fs::read(project.path("state/state.db")).unwrap();
    let refused = |bytes: &[u8], flags: &str, words: &str| {
        project.write("state/state.db", bytes);
        add(&project, &fact(1), flags).failed_with(words);
        assert!(std::fs::read(project.path("state/state.db")).unwrap() == bytes, "{words}");
    };
    refused(
        &stored,
        "--as-written",
        "only the live rows of `s/rows`, but the catalog now reads it as a log",
    );
    project.write("flowc.toml", "[derivations.\"s/total\"]\nhistory = [\"rows\"]");
    refused(&stored, "--name s/sum", "needs its history");
    project.write("flowc.toml", "");
    for (from, to, words) in [
        ("key: [/id]", "key: [/n]", "another key"),
        ("pad: {}", "pad: { reduce: { strategy: firstWriteWins } }", "reduces it differently"),
        ("n: { type: integer } } }", "n: { type: integer, maximum: 3 } } }", "at key [7]"),
    ] {
        project.edit("flow.yaml", from, to);
        refused(&stored, "", words);
        project.write("flow.yaml", CATALOG);
    }

    let changed =
        |at: usize, by: u8| [&stored[..at], &[stored[at] ^ by], &stored[at + 1..]].concat();
    let find =
        |bytes: &[u8]| stored.windows(bytes.len()).rposition(|window| window == bytes).unwrap();
    refused(&changed(63, 1), "", "format 3, which is newer");
    for damaged in [
        &[][..],
        &stored[..stored.len() / 2],
        &changed(find(b"\"records\":") + 10, 1),
        b"not a database",
    ] {
        refused(damaged, "", "is damaged");
    }
    project.write("state/state.db", &stored);
    project.sqlite("state/state.db").sql(
        "UPDATE blocks SET data = unhex(substr(hex(data), 1, 40) || 'FFFF' || substr(hex(data), \
         45))",
    );
    refused(&std::fs::read(project.path("state/state.db")).unwrap(), "", "is damaged");
}

#[test]
fn what_was_acknowledged_survives_a_kill_and_a_second_process_is_kept_out() {
    let project = project();
    let mut command = project.command("run --state state --changes --fixture -");
    let mut running =
        Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut answers = BufReader::new(running.0.stdout.take().unwrap()).lines();
    running.0.stdin.as_mut().unwrap().write_all((fact(1) + COMMIT + &fact(10)).as_bytes()).unwrap();
    assert_eq!(answers.nth(1).unwrap().unwrap(), COMMIT.trim_end());
    project.flowc("run --state state").failed_with("in use by another process");
    drop(running);
    assert_eq!(project.ok("run --state state"), sum(1));
}

#[test]
fn a_full_disk_loses_nothing_that_was_acknowledged() {
    let project = project();
    let noise = |n: u64| {
        (0..200)
            .map(|part| format!("{:x}", (n * 200 + part).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
            .collect::<String>()
    };
    project.write(
        "in",
        (0..300)
            .map(|n| format!("[\"s/facts\",{{\"n\":1,\"pad\":\"{}\"}}]\n{COMMIT}", noise(n)))
            .collect::<String>(),
    );
    // A limit on the size of files fails a write just as a full disk does.
    let script = format!(
        "trap '' XFSZ; ulimit -f 1000; exec '{}' run --engine sqlite --state state --changes --fixture in",
        env!("CARGO_BIN_EXE_flowc")
    );
    let limited = crate::Outcome::of(
        std::process::Command::new("sh")
            .args(["-c", &script])
            .current_dir(project.path(""))
            .output()
            .unwrap(),
    );
    limited.failed_with("nothing that was committed is lost");
    let acknowledged = limited.out.matches(COMMIT).count() as u64;
    assert!((1..300).contains(&acknowledged), "{acknowledged}");
    assert_eq!(project.ok("run --engine sqlite --state state"), sum(acknowledged));
    assert_eq!(project.ok("run --engine sqlite --state state --fixture in"), sum(300));
}

/// The file is as format 1 was first written, and must never be made again.
#[test]
fn format_1_opens() {
    let project = project();
    project.write(
        "state/state.db",
        std::fs::read(root().join("compiler/tests/cli/state-format-1.db")).unwrap(),
    );
    assert_eq!(add(&project, &format_1_input(), "").out, sum(11) + &total(25));
    assert_eq!(
        add(&project, &(format_1_input() + &row(1, 7) + &fact(100)), "").out,
        sum(111) + &total(27)
    );
    project.flowc("run --state state --as-written").failed_with("only the live rows");
}

pub fn format_1_input() -> String {
    [&row(1, 1), &row(2, 20), &fact(1), COMMIT, &row(1, 5), &fact(10)].concat()
}
