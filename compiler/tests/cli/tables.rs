//! Which tables and columns a destination gets, as shown on SQLite.

use testbed::Sql;

use crate::Project;

const SOURCE: &str = r#"
collections:
  t/people:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id, name]
      properties:
        _meta: { type: object, properties: { op: { type: string }, source: { type: string } } }
        id: { type: integer }
        name: { type: string }
        team: { type: string, default: none }
        score: { type: integer, reduce: { strategy: sum } }
        tags: { type: array }
        home: { type: object, properties: { city: { type: string }, spot: { type: object, properties: { x: { type: number } } } } }
    projections: { town: /home/city, team: { location: /team, partition: true } }
materializations:
  t/file:
    endpoint: { connector: { image: ghcr.io/estuary/materialize-sqlite:v1, config: {} } }
    bindings:
"#;
const PEOPLE: &str = r#"["t/people", {"id": 1, "name": "a", "team": "red", "score": 1, "tags": [1], "home": {"city": "Graz", "spot": {"x": 0.5}}}]
["t/people", {"id": 2, "name": "b", "score": 10}]
["t/people", {"id": 3, "name": "c", "team": "red", "score": 100}]
"#;
const RUN: &str = "run --engine sqlite --fixture in --materialize --to out.db";

fn binding(rest: &str) -> Project {
    Project::new(&[
        ("flow.yaml", &format!("{SOURCE}      - {{ resource: {{ table: t }}, {rest} }}")),
        ("in", PEOPLE),
    ])
}

#[test]
fn fields_are_selected_as_estuary_does() {
    let columns = |fields: &str| {
        let project = binding(&format!("source: t/people, {fields}"));
        project.ok(RUN);
        project.sqlite("out.db").sql(
            "SELECT group_concat(name || iif(\"notnull\", '!', ''), ' ') FROM \
             pragma_table_info('t')",
        )
    };
    assert_eq!(
        columns(""),
        "id! _meta/op flow_published_at! town home/spot/x name! score tags team! flow_document!"
    );
    assert_eq!(columns("fields: { recommended: false }"), "id! team! flow_document!");
    assert_eq!(
        columns("fields: { recommended: 1, exclude: [name, flow_document] }"),
        "id! _meta/op flow_published_at! home score tags team!"
    );
    assert_eq!(
        columns("fields: { recommended: 0, require: { home/spot: {}, _meta/source: {} } }"),
        "id! _meta/source home/spot team! flow_document!"
    );
    binding("source: t/people, fields: { recommended: true, require: { nmae: {} } }")
        .flowc("check")
        .failed_with("did you mean `name`?");
    binding("source: t/people, fields: { exclude: [name] }")
        .flowc("check")
        .failed_with("`recommended` is missing");
}

#[test]
fn a_binding_can_choose_partitions_and_group() {
    for (rest, query, rows) in [
        (
            "source: t/people",
            "SELECT id, team, town, tags, \"home/spot/x\" FROM t",
            "1|red|Graz|[1]|0.5\n2|none|||\n3|red|||",
        ),
        (
            "source: { name: t/people, partitions: { include: { team: [red] } } }",
            "SELECT id FROM t",
            "1\n3",
        ),
        (
            "source: t/people, fields: { recommended: true, groupBy: [team] }",
            "SELECT team, score FROM t ORDER BY 1",
            "none|10\nred|101",
        ),
    ] {
        let project = binding(rest);
        project.ok(RUN);
        assert_eq!(project.sqlite("out.db").sql(query), rows);
    }
}

#[test]
fn to_needs_no_spec_and_a_failed_replay_leaves_its_tables() {
    let project = Project::example("music");
    for engine in ["sqlite", "native"] {
        let (run, file) = (
            format!("run --engine {engine} --to {engine}.db --fixture"),
            project.sqlite(&format!("{engine}.db")),
        );
        assert_eq!(project.ok(&format!("{run} fixture.jsonl")), "");
        let written = || {
            file.sql(
                "SELECT '[\"music/discographies\",' || flow_document || ']' FROM discographies \
                 ORDER BY artist",
            ) + "\n"
        };
        assert_eq!(written(), project.ok(&format!("{run} fixture.jsonl --sorted")));
        let before = written();
        project.write("bad", "oops");
        project.flowc(&format!("{run} bad")).failed_with("bad:1");
        assert_eq!(written(), before);
    }
}

#[test]
fn a_secret_is_in_neither_the_generated_code_nor_a_message() {
    let project = binding("source: t/people");
    let endpoint = "materialize-postgres:v5, config: { address: db.example, user: u, password: \
        hunter2, other: hunter2 } }, typo: 1";
    project.edit("flow.yaml", "materialize-sqlite:v1, config: {} }", endpoint);
    let refused = project.flowc("check");
    refused.failed_with("unknown field `typo`");
    assert!(!refused.err.contains("hunter2"), "{}", refused.err);
    project.edit("flow.yaml", ", typo: 1", "");
    project.ok("build --emit crate");
    let spec = project.read("crate/src/pipeline/spec.json");
    assert!(spec.contains("db.example") && !spec.contains("hunter2"));
    assert!(project.read("crate/Cargo.toml").contains("\"parquet\", \"postgres\"]"));
    // Nothing connects unless it is asked to.
    project.ok("run --engine sqlite --fixture in");
}
