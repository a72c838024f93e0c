//! Loading and checking catalogs.

use crate::{Project, root};

const SOURCE: &str = "
collections:
  a/in:
    key: [/id]
    schema:
      type: object
      properties: { id: { type: integer }, amount: { type: number }, unit-price: { type: number, default: 7 } }
";

fn derivation(name: &str, source: &str, extra: &str, lambda: &str) -> String {
    format!(
        "  {name}:
    key: [/id]
    schema: {{ type: object, properties: {{ id: {{ type: integer }} }} }}
    derive:
      using: {{ sqlite: {{}} }}
      transforms:
        - name: t
          source: {source}
          shuffle: any{extra}
          lambda: |
            {lambda}
"
    )
}

#[test]
fn one_check_reports_every_fault_at_its_place() {
    let faults = [
        derivation("a/one", "a/in", "", "SELECT $id,\n              $amuont;"),
        derivation("a/two", "a/in", "\n          readDelya: 1h", "SELECT nothing_here;"),
        derivation("a/three", "a/in", "", "SELECT $id"),
        "  a/four:\n    key: [/id]\n    \
         schema: { type: object, properties: { n: { type: [integer, \"null\"], reduce: { \
         strategy: sum } } } }\n"
            .into(),
    ];
    let outcome =
        Project::new(&[("flow.yaml", &(SOURCE.to_owned() + &faults.concat()))]).flowc("check");
    assert_eq!((outcome.status, outcome.out.as_str()), (1, ""));
    insta::assert_snapshot!(outcome.err);
}

#[test]
fn invisible_characters_that_break_the_yaml_are_named() {
    let check = |catalog: String| Project::new(&[("flow.yaml", &catalog)]).flowc("check").err;
    assert!(check(SOURCE.replace("    key", "\tkey")).contains("indent with spaces, not tabs"));
    assert!(
        check(SOURCE.replace("type: object", "type:\u{a0}object"))
            .contains("line 6 has a no-break space")
    );
}

#[test]
fn an_empty_catalog_is_a_warning() {
    let outcome = Project::new(&[("flow.yaml", "")]).flowc("check");
    assert!(
        outcome.err.starts_with("warning: `flow.yaml` defines no collections"),
        "{}",
        outcome.err
    );
}

#[test]
fn a_left_join_is_warned_that_early_output_stays() {
    let check = |join: &str| {
        let catalog = format!(
            "
collections:
  a/in: &source
    key: [/id]
    schema:
      type: object
      required: [id]
      properties: {{ id: {{ type: integer }}, _meta: {{ properties: {{ op: {{ type: string }} }} }} }}
  a/other: *source
  a/joined:
    key: [/id]
    schema: {{ type: object, properties: {{ id: {{ type: integer }} }} }}
    derive:
      using:
        sqlite:
          migrations: [\"CREATE TABLE l (id PRIMARY KEY); CREATE TABLE r (id PRIMARY KEY);\"]
      transforms:
        - name: l
          source: a/in
          shuffle: any
          lambda: |
            INSERT INTO l VALUES ($id);
            SELECT l.id, r.id AS other FROM l {join} r ON r.id = l.id WHERE l.id = $id;
        - name: r
          source: a/other
          shuffle: any
          lambda: |
            INSERT INTO r VALUES ($id);
            SELECT l.id, r.id AS other FROM l {join} r ON r.id = l.id WHERE r.id = $id;
"
        );
        Project::new(&[("flow.yaml", &catalog)]).flowc("check").err
    };
    let warned = check("LEFT JOIN");
    assert_eq!(warned.matches("whose match has not come yet").count(), 1, "{warned}");
    assert!(warned.contains("flow.yaml:23:"), "{warned}");
    assert!(!check("JOIN").contains("whose match"));
}

#[test]
fn a_cycle_through_two_derivations_is_an_error() {
    let catalog = SOURCE.to_owned()
        + &derivation("a/x", "a/y", "", "SELECT $id;")
        + &derivation("a/y", "a/x", "", "SELECT $id;");
    assert!(
        Project::new(&[("flow.yaml", &catalog)])
            .flowc("check")
            .err
            .contains("a cycle: `a/x` reads `a/y` reads `a/x`")
    );
}

#[test]
fn imports_references_and_files_resolve_from_the_file_that_names_them() {
    let derived = "
import: [../flow.yaml, source.yaml]
collections:
  a/out:
    key: [/id]
    writeSchema: shared/out.yaml#keyed
    readSchema: { allOf: [{ $ref: 'flow://write-schema' }, { $ref: 'flow://inferred-schema' }] }
    derive: { using: { sqlite: {} }, transforms: [{ name: t, source: a/in, shuffle: any, lambda: shared/t.sql }] }
captures:
  a/capture: { endpoint: { connector: { image: x, config: secrets.yaml } }, bindings: [{ resource: {}, target: a/in }] }
tests:
  any name: [{ ingest: { collection: a/in, documents: [{ id: 1 }] } }]
";
    let project = Project::new(&[
        ("flow.yaml", "import: [\"my dir/derived.yaml\"]"),
        ("my dir/derived.yaml", derived),
        ("my dir/source.yaml", SOURCE),
        (
            "my dir/shared/out.yaml",
            "$defs: { id: { type: integer }, k: { $anchor: keyed, type: object, properties: { \
             id: { $ref: '#/$defs/id' } } } }",
        ),
        (
            "my dir/shared/t.sql",
            "\u{feff}-- a comment; with a semicolon\r\nSELECT $id, $unit_price, :amount + 1;\r\n",
        ),
        ("in", "{\"id\":1,\"amount\":2}"),
    ]);
    assert_eq!(
        project.flowc("run --engine sqlite --input a/in=in").out,
        "[\"a/out\",{\":amount + 1\":3,\"id\":1,\"unit-price\":7}]\n"
    );
}

#[test]
fn a_delay_without_a_clock_says_what_to_add() {
    let catalog = SOURCE.to_owned()
        + &derivation("a/late", "a/in", "\n          readDelay: 1h", "SELECT $id;");
    let project = Project::new(&[("flow.yaml", &catalog), ("in", "{\"id\":1}")]);
    assert_eq!(project.flowc("check").status, 0);
    let outcome = project.run("--input a/in=in");
    assert!(
        outcome.status == 1 && outcome.err.contains("at in:1") && outcome.err.contains("clock = "),
        "{}",
        outcome.err
    );
}

#[test]
fn native_only_refuses_the_sqlite_operator_with_the_reason() {
    let catalog = std::fs::read_to_string(root().join("examples/tickets/flow.yaml")).unwrap();
    let project = Project::new(&[("flow.yaml", &catalog)]);
    let outcome = project.flowc("build --native-only");
    assert!(
        outcome.status == 1
            && outcome.err.contains("needs the SQLite operator, because `changes()`"),
        "{}",
        outcome.err
    );
    let explained: serde_json::Value =
        serde_json::from_str(&project.flowc("explain --format json").out).unwrap();
    assert_eq!(explained["collections"][1]["engine"], "sqlite");
    assert!(project.flowc("explain --format mermaid").out.starts_with("flowchart TD\n"));
}
