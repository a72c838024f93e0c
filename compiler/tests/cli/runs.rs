//! Running: inputs, outputs, and what a fault does to each.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::Project;

const CATALOG: &str = r#"
collections:
  s/sales:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties:
        _meta: { type: object, properties: { op: { type: string } } }
        id: { type: integer }
        shop: { type: string, format: uuid }
        at: { type: string, format: date-time }
        n: { type: number }
        note: { type: string }
  s/visits:
    key: [/id]
    schema: { type: object, properties: { id: { type: integer } } }
  s/big:
    key: [/id]
    schema: &keyed { type: object, required: [id], properties: { id: { type: integer } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: keep, source: s/sales, shuffle: any, lambda: "SELECT $id, $n, $shop, date($at) AS day, json($note) AS note WHERE $n > 1;" }
  s/order:
    key: [/id]
    schema: { <<: *keyed, reduce: { strategy: merge }, properties: { id: { type: integer }, seen: { reduce: { strategy: append } } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: note, source: s/visits, shuffle: any, lambda: "SELECT 0 AS id, json_array($id) AS seen;" }
"#;
const COMMIT: &str = "{\"commit\":true}\n";

fn sale(members: &str) -> String {
    format!("[\"s/sales\",{{{members}}}]\n")
}

fn project(lines: &[&str]) -> Project {
    Project::new(&[("flow.yaml", CATALOG), ("in.jsonl", &lines.concat())])
}

fn big(id: u32, n: u32, meta: &str) -> String {
    format!(
        "[\"s/big\",{{{meta}\"day\":null,\"id\":{id},\"n\":{n},\"note\":null,\"shop\":null}}]\n"
    )
}

fn op(op: &str) -> String {
    format!("\"_meta\":{{\"op\":\"{op}\"}},")
}

#[test]
fn changes_create_update_and_take_back() {
    let project = project(&[
        &sale(r#""id":1,"n":2"#),
        COMMIT,
        &sale(r#""id":1,"n":3"#),
        COMMIT,
        &sale(r#""id":1"#),
        COMMIT,
        &sale(r#""id":1,"n":0"#),
    ]);
    let taken_back = "[\"s/big\",{\"_meta\":{\"op\":\"d\"},\"id\":1}]\n";
    assert_eq!(
        project.run("--fixture in.jsonl --changes").out,
        [&big(1, 2, &op("c")), COMMIT, &big(1, 3, &op("u")), COMMIT, COMMIT, taken_back, COMMIT]
            .concat()
    );
    assert_eq!(project.run("--fixture in.jsonl").out, "");
    // Event by event, the row is never taken back.
    assert_eq!(project.run("--fixture in.jsonl --as-written").out, big(1, 3, ""));
}

#[test]
fn unusual_spellings_give_the_same_answer() {
    let shop = "ABCDEF00-0000-4000-8000-000000000000";
    let long = "x".repeat(10 << 20);
    let line = format!(
        "\u{feff} [ \"s\\/sales\" , {{ \"n\": 0, \"shop\": \"{shop}\", \"\\u0069d\": 1.0, \"n\": \
         2e0, \"pad\": \"{long}\", \"at\": \"2026-01-31T23:30:00-02:00\" }} ]\r\n\r\n"
    );
    let expected = format!(
        "[\"s/big\",{{\"day\":\"2026-02-01\",\"id\":1,\"n\":2.0,\"note\":null,\"shop\":\"{shop}\"}}]\n"
    );
    assert_eq!(project(&[&line]).run("--fixture in.jsonl").out, expected);
}

#[test]
fn a_fault_names_its_place_and_publishes_nothing_of_its_commit() {
    let cases = [
        (
            "[\"s/sales\",{\"id\":3,}]\n".to_owned(),
            "in.jsonl:4: malformed JSON at column 20: trailing comma",
        ),
        ("[\n".to_owned(), "a line holds one whole value"),
        (
            "{\"commit\":true,}\n".to_owned(),
            "in.jsonl:4: malformed JSON at column 16: trailing comma",
        ),
        ("{\"id\":3}\n".to_owned(), "in.jsonl:4: a fixture line is"),
        (
            sale(r#""id":3,"shop":"x""#),
            "in.jsonl:4: invalid document for `s/sales`: `/shop` is \"x\", but must be in the format `uuid`",
        ),
        (
            sale(r#""id":3,"n":5,"note":"{""#),
            "`s/big`, transform `keep`, reading `s/sales` key [3]: malformed JSON",
        ),
        (
            sale(r#""id":3,"n":18446744073709551615"#),
            "key [3]: `/n`: 18446744073709551615 is too large for an SQLite integer",
        ),
        (
            "[\"s/visits\",{\"_meta\":{\"op\":\"d\"},\"id\":1}]\n".to_owned(),
            "[sources.\"s/visits\"]\n        kind = \"table\"",
        ),
    ];
    for (bad, message) in cases {
        let project =
            project(&[&sale(r#""id":1,"n":2"#), COMMIT, &sale(r#""id":2,"n":2"#), &bad, COMMIT]);
        let changes = project.run("--fixture in.jsonl --changes");
        assert_eq!((changes.status, changes.out), (1, big(1, 2, &op("c")) + COMMIT));
        assert!(changes.err.contains(message), "{}", changes.err);

        project.write("out/s/big.jsonl", "earlier");
        assert_eq!(project.run("--fixture in.jsonl --out out").status, 1);
        assert_eq!(
            (project.read("out/s/big.jsonl"), project.path("out/s").read_dir().unwrap().count()),
            ("earlier".to_owned(), 1)
        );
    }
}

#[test]
fn of_many_bad_lines_the_earliest_is_reported() {
    let lines: Vec<_> = (0..60_000)
        .map(|id| {
            if id >= 20_000 && id % 100 == 0 {
                "oops\n".into()
            } else {
                sale(&format!("\"id\":{id}"))
            }
        })
        .collect();
    assert!(
        project(&[&lines.concat()])
            .run("--fixture in.jsonl")
            .err
            .starts_with("error: in.jsonl:20001: malformed JSON")
    );
}

#[test]
fn a_failure_on_a_superseded_version_is_no_error() {
    let project = project(&[&sale(r#""id":1,"n":2,"note":"{""#), &sale(r#""id":1,"note":"[]""#)]);
    assert!(project.run("--fixture in.jsonl --changes").out.contains("\"note\":[]"));
}

#[test]
fn rejects_are_set_aside_and_counted() {
    let project = project(&[
        "oops\n",
        &sale(r#""id":"one""#),
        &sale(r#""id":1,"n":2"#),
        "[\"s/slaes\",{}]\n",
    ]);
    let outcome = project.run("--fixture in.jsonl --rejects bad.jsonl");
    assert_eq!((outcome.status, outcome.out), (0, big(1, 2, "")));
    assert!(
        outcome.err.contains("2 lines rejected") && outcome.err.contains("`s/slaes` (1)"),
        "{}",
        outcome.err
    );
    assert!(
        project
            .read("bad.jsonl")
            .starts_with(r#"{"file":"in.jsonl","line":1,"reason":"malformed JSON"#)
    );
    assert!(
        project
            .run("--fixture in.jsonl --rejects in.jsonl")
            .err
            .contains("both an input and an output")
    );
}

#[test]
fn inputs_are_merged_by_their_uuids() {
    let visit = |id: u32| {
        format!("{{\"_meta\":{{\"uuid\":\"{id:08x}-1dd2-11b2-8001-0123456789ab\"}},\"id\":{id}}}\n")
    };
    let project = Project::new(&[
        ("flow.yaml", CATALOG),
        ("a", &(visit(1) + "{\"_meta\":{\"ack\":true}}\n" + &visit(4))),
        ("b", &(visit(2) + &visit(3))),
    ]);
    let seen = |ids: &str| format!("[\"s/order\",{{\"id\":0,\"seen\":[{ids}]}}]\n{COMMIT}");
    assert_eq!(
        project.run("--input s/visits=a --input s/visits=b --changes --commit-every 2").out,
        seen("1,2") + &seen("1,2,3,4")
    );
    assert_eq!(project.run("--input s/visits=a --name s/order --out out").status, 0);
    assert_eq!(
        (project.read("out/s/order.jsonl").as_str(), project.path("out/s/big.jsonl").exists()),
        ("{\"id\":0,\"seen\":[1,4]}\n", false)
    );
}

#[test]
fn a_stream_is_answered_commit_by_commit_and_a_closed_pipe_ends_it_quietly() {
    let project = project(&[]);
    for engine in ["native --workers 3", "sqlite"] {
        let mut command = project.command(&format!("run --fixture - --changes --engine {engine}"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, output) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        input.write_all((sale(r#""id":1,"n":2"#) + COMMIT).as_bytes()).unwrap();
        let answer: Vec<_> = output.lines().take(2).map(|line| line.unwrap() + "\n").collect();
        assert_eq!(answer, [big(1, 2, &op("c")), COMMIT.to_owned()]);

        input.write_all((sale(r#""id":2,"n":2"#) + COMMIT).as_bytes()).unwrap();
        let finished = child.wait_with_output().unwrap();
        assert!(
            finished.status.success()
                && !String::from_utf8_lossy(&finished.stderr).contains("error")
        );
    }
}

#[test]
fn a_built_binary_needs_no_other_file() {
    let project = project(&[&sale(r#""id":1,"n":2"#)]);
    assert_eq!(project.flowc("build -o bin/sales").out, "bin/sales\n");
    assert!(project.flowc("verify --fixture in.jsonl").err.contains("agrees with SQLite"));
    assert_eq!(
        (
            project.flowc("build --emit crate").status,
            project.path("crate/src/pipeline/big.rs").exists()
        ),
        (0, true)
    );
    std::fs::remove_file(project.path("flow.yaml")).unwrap();
    let output = std::process::Command::new(project.path("bin/sales"))
        .arg("--fixture")
        .arg(project.path("in.jsonl"))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), big(1, 2, ""));
}

#[test]
fn a_wrong_command_line_is_status_2() {
    for arguments in [
        "run",
        "run --fixture a --input b=c",
        "run --fixture a --workers 0",
        "explain --format xml",
    ] {
        assert_eq!(project(&[]).flowc(arguments).status, 2, "{arguments}");
    }
}
