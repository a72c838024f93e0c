//! `flowc test`.

use crate::{Outcome, Project};

const CATALOG: &str = r#"
collections:
  t/events:
    key: [/id]
    schema: &counted
      type: object
      required: [id]
      if: { required: [gone] }
      then: { reduce: { strategy: merge, delete: true } }
      else: { reduce: { strategy: merge } }
      properties:
        id: { type: integer }
        kind: { type: string }
        n: { type: number, reduce: { strategy: sum } }
    projections: &by_kind { kind: { location: /kind, partition: true } }
  t/copies:
    key: [/id]
    schema: *counted
    projections: *by_kind
    derive:
      using: { sqlite: {} }
      transforms: [{ name: copy, source: t/events, shuffle: any, lambda: "SELECT json($flow_document);" }]
  t/pings:
    key: [/id]
    schema: { type: object, properties: { id: { type: integer } } }
  t/late:
    key: [/id]
    schema: *counted
    derive:
      using: { sqlite: {} }
      transforms: [{ name: wait, source: t/events, shuffle: any, readDelay: 1h, lambda: "SELECT $id;" }]
  t/order:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      properties: { id: { type: integer }, seen: { type: array, reduce: { strategy: append } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: now, source: t/copies, shuffle: any, lambda: "SELECT 0 AS id, json_array($id || ':' || $n) AS seen;" }
        - { name: late, source: t/late, shuffle: any, lambda: "SELECT 0 AS id, json_array('late ' || $id) AS seen;" }
        - { name: ping, source: t/pings, shuffle: any, lambda: "SELECT 0 AS id, json_array('ping') AS seen WHERE json($id || iif($id = 13, '!', ''));" }
"#;

const TRANSIENT: &str = r#"
tests:
  an ingest is sorted and combined:
    - ingest: { collection: t/events, documents: [{ id: 2, n: 9 }, { id: 1, n: 1 }, { id: 1, n: 2 }, { id: 1, n: 4 }] }
    - verify: { collection: t/events, documents: [{ id: 1, n: 7.0, _meta: { uuid: flow-uuid } }, { id: 2 }] }
    - verify: { collection: t/order, documents: [{ seen: ["1:1", "1:6", "2:9", late 1, late 1, late 2] }] }
  time passes only for a verify:
    steps:
      - ingest: { collection: t/events, documents: [{ id: 1, n: 1 }] }
      - verify: { collection: t/copies, documents: [{ id: 1 }] }
      - ingest: { collection: t/pings, documents: [{ id: 1 }] }
      - verify: { collection: t/late, documents: [{ id: 1 }] }
      - ingest: { collection: t/pings, documents: pings.yaml }
      - verify: { collection: t/order, documents: [{ seen: ["1:1", ping, late 1, ping] }] }
  partitions are chosen before reducing:
    - ingest: { collection: t/events, documents: [{ id: 1, kind: a, n: 0.1 }, { id: 2, kind: b }] }
    - ingest: { collection: t/events, documents: [{ id: 1, kind: b, n: 5 }] }
    - ingest: { collection: t/events, documents: [{ id: 1, kind: a, n: 0.2 }] }
    - verify: { collection: { name: t/copies, partitions: { exclude: { kind: [b] } } }, documents: [{ id: 1, n: 0.3 }] }
  a log's deleted documents are seen:
    - ingest: { collection: t/events, documents: [{ id: 1, n: 1 }, { id: 1, gone: true }] }
    - verify: { collection: t/copies, documents: [{ id: 1, n: 1, gone: true }] }
  a derived collection can be ingested into:
    - ingest: { collection: t/copies, documents: [{ id: 5, n: 5 }] }
    - verify: { collection: t/order, documents: [{ seen: ["5:5"] }] }
"#;

const FAILING: &str = r#"
tests:
  fields:
    - ingest: { collection: t/events, documents: [{ id: 1, n: 1, list: [1, 2] }] }
    - verify:
        description: Everything is as it went in.
        collection: t/copies
        documents:
          - id: 1
            kind: null
            list: [1]
            n: 2
  rows:
    - ingest: { collection: t/events, documents: [{ id: 1 }, { id: 2 }, { id: 4 }] }
    - verify: { collection: t/copies, documents: [{ id: 2 }, { id: 3 }] }
  lambda:
    - ingest: { collection: t/pings, documents: [{ id: 13 }] }
"#;

fn project(tests: &str) -> Project {
    Project::new(&[("flow.yaml", &format!("{CATALOG}{tests}")), ("pings.yaml", "- id: 2")])
}

fn on_both_engines(project: &Project, flags: &str) -> Outcome {
    let [native, sqlite] = ["native", "sqlite"]
        .map(|engine| project.flowc(&format!("test --engine {engine} {flags}")));
    assert_eq!(
        (native.status, &native.out, &native.err),
        (sqlite.status, &sqlite.out, &sqlite.err)
    );
    native
}

#[test]
fn tests_follow_estuarys_rules() {
    let outcome = on_both_engines(&project(TRANSIENT), "");
    assert!(
        outcome.out.ends_with("5 tests: 5 passed, 0 failed\n"),
        "{}{}",
        outcome.out,
        outcome.err
    );
    assert_eq!(outcome.status, 0);
}

#[test]
fn a_failure_shows_the_test_the_step_and_each_field() {
    let outcome = on_both_engines(&project(FAILING), "");
    assert_eq!(outcome.status, 1);
    insta::assert_snapshot!(outcome.out);
}

#[test]
fn tests_are_chosen_by_name() {
    let project = project(FAILING);
    assert!(project.flowc("test --name rows").out.ends_with("1 test: 0 passed, 1 failed\n"));
    assert!(project.flowc("test --name t/copies").out.ends_with("2 tests: 0 passed, 2 failed\n"));
    project.flowc("test --name row").failed_with("did you mean `rows`?");
}

#[test]
fn a_table_takes_rows_back_and_estuarys_result_is_recognised() {
    let project = Project::starter();
    assert_eq!(on_both_engines(&project, "").status, 0);
    assert_eq!(project.flowc("test --as-written").status, 1);

    let as_estuary = "orders: 3, cents: 850 }\n          - { customer: south, orders: 2 }";
    project.write(
        "flow.yaml",
        project.read("flow.yaml").replace("orders: 2, cents: 350 }", as_estuary),
    );
    assert_eq!(project.flowc("test --as-written").status, 0);
    assert!(project.flowc("test").out.contains("it passes with --as-written"));
}

#[test]
fn a_source_table_shows_its_live_rows() {
    let project = Project::starter();
    let verify = "    - verify: { collection: shop/orders, documents: [{ id: 1, cents: 100 }, { id: 2 }] }\n";
    project.write("flow.yaml", project.read("flow.yaml") + verify);
    assert_eq!(project.flowc("test").status, 0);
}

#[test]
fn faults_in_a_test_are_found_before_it_runs() {
    let project = project(
        "tests:\n  t:\n    - ingest: { collection: t/event, documents: [] }\n    \
         - ingest: { collection: t/events, documents: [{ id: x }] }\n    \
         - verify: { collection: t/copies, documents: [{ id: 2 }, { id: 1 }] }",
    );
    for outcome in ["check", "test"].map(|command| project.flowc(command)) {
        for words in ["did you mean `t/events`?", "`/id` is \"x\"", "in key order"] {
            outcome.failed_with(words);
        }
    }
}

#[test]
fn what_does_not_depend_on_a_connector_still_runs() {
    let project = project(TRANSIENT);
    let late = "using: { sqlite: {} }\n      transforms: [{ name: wait";
    let catalog = project
        .read("flow.yaml")
        .replace(late, &late.replace("sqlite: {}", "connector: { image: a, config: {} }"));
    project.write("flow.yaml", catalog);
    project.flowc("check").failed_with("`t/late` is unsupported: it uses a connector");
    let all = project.flowc("test");
    assert!(
        all.out.contains("uses a connector") && all.out.ends_with("2 passed, 3 failed\n"),
        "{}",
        all.out
    );
    assert_eq!(project.flowc("test --name t/copies").status, 0);
    project.write("in", "{\"id\":1}");
    assert_eq!(project.flowc("preview --name t/copies --input t/events=in").out, "{\"id\":1}\n");
}

#[test]
fn a_disabled_derivation_does_not_run() {
    let tests = "tests:\n  t:\n    - ingest: { collection: t/events, documents: [{ id: 1 }] \
        }\n    - verify: { collection: t/late, documents: [] }";
    let project = project(tests);
    let disabled = "shards: { disable: true }\n      transforms: [{ name: wait";
    project.write(
        "flow.yaml",
        project.read("flow.yaml").replace("transforms: [{ name: wait", disabled),
    );
    assert_eq!(on_both_engines(&project, "").status, 0);
}
