//! A catalog is not code: its names and strings stay text, and its SQL stays in its database.

use serde_json::{Value, json};

use crate::Project;

const AWKWARD: &str = "\"}); */ fn \\ \n\r\u{202e}' #[x] --> ]\"#";

fn awkward_project() -> Project {
    let schema = json!({"type": "object", "properties": {"id": {"type": "integer"}, "fn": {}, AWKWARD: {"enum": [AWKWARD]}}});
    let (name, text) = (AWKWARD.replace('"', "\"\""), AWKWARD.replace('\'', "''"));
    let lambda = format!(
        "INSERT OR REPLACE INTO \"{name}\" VALUES ($id, $fn); /* \" */
         SELECT $id, '{text}' AS \"{name}\", \"{name}\" AS \"self\" FROM \"{name}\" WHERE type = $id;"
    );
    let using = json!({"sqlite": {"migrations": [format!("CREATE TABLE \"{name}\" (type PRIMARY KEY, \"{name}\");")]}});
    let transforms = json!([{"name": "crate", "source": "a/mod", "shuffle": {"key": ["/id"]}, "lambda": lambda}]);
    let derived = json!({"key": ["/id"], "schema": schema, "derive": {"using": using, "transforms": transforms}});
    let catalog = json!({"collections": {"a/mod": {"key": ["/id"], "schema": schema}, "../../self": derived, "a/../sources": derived}});
    Project::new(&[
        ("flow.yaml", &catalog.to_string().replace('\u{202e}', "\\u202e")),
        ("in", r#"{"id":1,"fn":"x"}"#),
    ])
}

#[test]
fn names_and_strings_stay_text_in_rust_and_in_paths() {
    let project = awkward_project();
    assert_eq!(project.flowc("run --native-only --input a/mod=in --out deep/down/out").err, "");
    for file in ["%2E%2E/%2E%2E/self", "a/%2E%2E/sources"] {
        let written: Value =
            serde_json::from_str(&project.read(&format!("deep/down/out/{file}.jsonl"))).unwrap();
        assert_eq!(written, json!({"id": 1, AWKWARD: AWKWARD, "self": "x"}));
    }
    assert_eq!(project.flowc("build --emit crate").status, 0);
    assert!(!project.read("crate/Cargo.toml").contains("self"));
}

#[test]
fn they_stay_text_in_a_diagram_and_a_table() {
    let project = awkward_project();
    let diagram = project.flowc("explain --format mermaid").out;
    assert!(diagram.contains("[\"../../self: log\"]"), "{diagram}");
    assert!(
        diagram
            .lines()
            .all(|line| matches!(line.matches('"').count(), 0 | 2) && !line.contains("#[x]")),
        "{diagram}"
    );
    assert_eq!(
        project
            .flowc("run --engine sqlite --input a/mod=in --name ../../self --format table")
            .out
            .lines()
            .count(),
        4
    );
}

#[test]
fn sql_cannot_reach_files() {
    for sql in [
        "ATTACH 'made.db' AS other;",
        "VACUUM INTO 'made.db';",
        "SELECT load_extension('./made.db');",
        "PRAGMA temp_store_directory = '.';",
    ] {
        for project in [Project::deriving(sql, "SELECT $id;"), Project::deriving("", sql)] {
            project.flowc("run --engine sqlite --input a/in=in").failed_with("cannot reach files");
            assert!(!project.path("made.db").exists());
        }
    }
}

#[test]
fn nothing_is_fetched() {
    for catalog in [
        "import: ['https://example.invalid/flow.yaml']",
        "collections: { a/in: { key: [/id], schema: { $ref: 'http://example.invalid/schema.json' } } }",
    ] {
        Project::new(&[("flow.yaml", catalog)]).flowc("check").failed_with("flowc fetches nothing");
    }
    Project::new(&[])
        .flowc("check --source https://example.invalid/flow.yaml")
        .failed_with("flowc fetches nothing");
}

#[test]
fn a_run_that_fails_in_its_first_commit_leaves_earlier_files() {
    let project = Project::starter();
    project.write("bad", "oops");
    project.write("out/shop/spending.jsonl", "earlier");
    assert_eq!(project.run("--fixture bad --changes --out out").status, 1);
    assert_eq!(project.read("out/shop/spending.jsonl"), "earlier");
    project.write("empty", "");
    assert_eq!(project.run("--fixture empty --changes --out out").status, 0);
    assert_eq!(project.read("out/shop/spending.jsonl"), "");
}
