//! What `explain` shows of a plan's stages, of what derivations share, and of a run.

use serde_json::{Value, json};

use crate::{Project, derived};

const FIELDS: &str = "g: { type: integer }, n: { type: integer }, unread: { type: string }";
const TABLE: &str = "CREATE TABLE seen (id INTEGER PRIMARY KEY, g INT, n INT);";
const ROWS: [&str; 3] =
    [r#"{"id":1,"g":0,"n":2}"#, r#"{"id":2,"g":1,"n":3}"#, r#"{"id":3,"g":1,"n":5}"#];

/// Two derivations that publish different columns of the row that `g` names.
fn two_joins() -> Project {
    let join = |name, column: &str| {
        let lambda = format!(
            "INSERT INTO seen VALUES ($id, $g, $n); SELECT $id, seen.{column} FROM seen WHERE id = $g;"
        );
        derived(name, "", TABLE, &[&lambda])
    };
    let project = Project::with_table(FIELDS, &[join("first", "g"), join("second", "n")]);
    project.feed(&[&ROWS, &[r#"{"id":1,"g":0,"n":4}"#], &[r#"{"id":2,"g":1,"n":3,"unread":"x"}"#]]);
    project
}

/// The operators of one kind, in the collection `name`.
fn operators(explanation: &str, name: &str, kind: &str) -> Vec<Value> {
    let explanation: Value = serde_json::from_str(explanation).unwrap();
    let collections = explanation["collections"].as_array().unwrap();
    let all = &collections.iter().find(|each| each["name"] == name).unwrap()["operators"];
    all.as_array().unwrap().iter().filter(|each| each["kind"] == kind).cloned().collect()
}

#[test]
fn equal_arrangements_are_shared_and_serve_either_derivation_alone() {
    let project = two_joins();
    let plan = project.ok("explain --format json");
    for (name, other) in [("a/first", "a/second"), ("a/second", "a/first")] {
        let arrangements = operators(&plan, name, "arrange");
        assert!(!arrangements.is_empty(), "{plan}");
        assert!(arrangements.iter().all(|each| each["shared_with"] == json!([other])), "{plan}");
    }
    assert!(project.ok("explain").contains("shared with: a/second"));

    let both = project.run("--fixture in --changes").out;
    assert!(both.contains(r#"["a/second",{"_meta":{"op":"u"},"id":2,"n":4}]"#), "{both}");
    project.ok("build -o pipeline");
    let mut alone = std::process::Command::new(project.path("pipeline"));
    alone.arg("--fixture").arg(project.path("in")).args(["--name", "a/second", "--changes"]);
    let alone = crate::Outcome::of(alone.output().unwrap()).out;
    assert!(alone.contains(r#""id":2,"n":4}"#) && !alone.contains("a/first"), "{alone}");
}

#[test]
fn analyze_counts_the_rows_and_the_state_of_each_operator() {
    let project = two_joins();
    for workers in [1, 3] {
        let plan = project
            .ok(&format!("explain --analyze --fixture in --format json --workers {workers}"));
        let measured = |name, kind| operators(&plan, name, kind)[0]["measured"].clone();
        // The update to a field that nothing reads goes no further than the source.
        let source = measured("a/in", "source");
        assert_eq!([&source["rows_in"], &source["rows_out"]], [5, 5], "{plan}");
        assert!(measured("a/first", "arrange")["state_bytes"].as_u64() > Some(0), "{plan}");
        assert_eq!(measured("a/first", "arrange"), measured("a/second", "arrange"));
        // Two rows have a match, and the update changes both.
        assert_eq!(measured("a/second", "write")["rows_out"], 4, "{plan}");
    }
    for format in ["text", "mermaid"] {
        let shown = project.ok(&format!("explain --analyze --fixture in --format {format}"));
        assert!(shown.contains("measured: 5 rows in, 5 out, "), "{shown}");
    }
    for mistaken in ["--analyze", "--fixture in", "--stage lower --format json"] {
        assert_eq!(project.flowc(&format!("explain {mistaken}")).status, 2, "{mistaken}");
    }
    project.feed(&[&[r#"{"id":"one"}"#]]);
    project.flowc("explain --analyze --fixture in").failed_with("in:1");
}

#[test]
fn each_stage_is_shown() {
    let project = two_joins();
    let stages = ["bind", "lower", "share", "hoist", "decode", "prune"];
    let shown = stages.map(|stage| project.ok(&format!("explain --stage {stage}")));
    assert_eq!([1, 2].map(|stage| shown[stage].matches(" Join").count()), [2, 1]);
    insta::assert_snapshot!("stages", [&shown[0][..], &shown[1], &shown[5]].join("\n"));
}

#[test]
fn check_warns_where_a_change_costs_its_group() {
    let warnings = |query: &str| {
        let lambda = format!("INSERT INTO seen VALUES ($id, $g, $n); {query}");
        Project::with_table(FIELDS, &[derived("out", "", TABLE, &[&lambda])]).flowc("check").err
    };
    let listed = warnings("SELECT $id, count(*) AS c FROM seen WHERE g = $g AND n > $n;");
    assert!(listed.contains("in `a/out`, one change costs every row of its group"), "{listed}");
    let replayed =
        warnings("SELECT id, row_number() OVER (ORDER BY n + random()) AS place FROM seen;");
    assert!(replayed.contains("one change costs every row\n"), "{replayed}");
    let totalled = warnings("SELECT $id, count(*) AS c FROM seen WHERE g = $g;");
    assert!(!totalled.contains("one change costs"), "{totalled}");
}
