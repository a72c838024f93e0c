//! What every destination does, tried on each.

use serde_json::{Value, json};
use testbed::{ClickHouse, PgBouncer, Postgres, Snowflake, Sql};

use crate::Project;

const CATALOG: &str = r#"
collections:
  d/in:
    key: [/id, /part]
    schema: &rows
      type: object
      required: [id, part]
      properties:
        _meta: { type: object, properties: { op: { type: string } } }
        id: { type: integer }
        part: { type: string }
        n: { type: integer }
        "odd \"`\\ ?": { type: [string, "null"] }
        yes: { type: boolean }
        real: { type: number }
        money: { type: string, format: number }
        day: { type: string, format: date }
        at: { type: string, format: date-time }
        list: { type: array }
        # more
  d/out:
    key: [/id, /part]
    schema: *rows
    derive:
      using: { sqlite: {} }
      transforms: [{ name: small, source: d/in, shuffle: any, lambda: "SELECT json($flow_document) WHERE $n < 100;" }]
"#;
const ODD: &str = "it's \\ \"é\" ?\n";

pub fn materialization(connector: &str, config: &Value, bindings: Value) -> Value {
    json!({"endpoint": {"connector": {"image": format!("ghcr.io/estuary/materialize-{connector}:dev"), "config": config}}, "bindings": bindings})
}

/// `dialect` rewrites a query that is written for PostgreSQL.
fn keeps_its_tables(
    project: &Project,
    connector: &str,
    config: &Value,
    database: &dyn Sql,
    dialect: impl Fn(&str) -> String,
) {
    let bindings = json!([{"source": "d/out", "resource": {"table": "kept"}}, {"source": "d/out", "resource": {"table": "listed", "delta_updates": true}}]);
    project.write(
        "flow.yaml",
        format!(
            "{CATALOG}materializations: {}",
            json!({"d/to": materialization(connector, config, bindings)})
        ),
    );
    let replay = |documents: &[Value], flags: &str| {
        project.write(
            "in",
            documents
                .iter()
                .map(|document| format!("{}\n", json!(["d/in", document])))
                .collect::<String>(),
        );
        project
            .flowc(&format!("run --engine sqlite --materialize --state state --fixture in {flags}"))
    };
    let add = |documents: &[Value], flags: &str| {
        let outcome = replay(documents, flags);
        assert_eq!(outcome.status, 0, "{}", outcome.err);
    };
    let query = |sql: &str| database.sql(&dialect(sql));
    let kept = || query("SELECT id, n FROM kept ORDER BY id").replace('\n', " ");
    let listed = || {
        query("SELECT \"_meta/op\", id, n FROM listed ORDER BY flowc_version, id, 1")
            .replace('\n', " ")
    };
    let row = |id: u64, n: u64| json!({"id": id, "part": ODD, "n": n});

    query("CREATE TABLE kept (theirs INTEGER)");
    replay(&[row(1, 1)], "").failed_with("flowc did not create it");
    assert_eq!(query("SELECT count(theirs) FROM kept"), "0");

    let full = json!({"id": 1, "part": ODD, "n": 1.0, "odd \"`\\ ?": ODD, "yes": true, "real": 0.25, "money": "12.50", "day": "2026-02-03", "at": "2026-02-03T04:05:06.5+01:00", "list": [1, "a"]});
    add(&[full, row(2, 2), row(3, 3), row(4, 50)], "--overwrite");
    assert_eq!(kept(), "1|1 2|2 3|3 4|50");
    assert_eq!(
        query(
            "SELECT part FROM kept WHERE yes AND real = 0.25 AND money = 12.5 AND day = \
             '2026-02-03' AND at = '2026-02-03 03:05:06.5'"
        ),
        ODD
    );
    assert_eq!(
        serde_json::from_str::<Value>(&query("SELECT list FROM kept WHERE id = 1")).unwrap(),
        json!([1, "a"])
    );

    let changes = [row(1, 11), row(2, 200), json!({"id": 3, "part": ODD, "_meta": {"op": "d"}})];
    for _ in 0..2 {
        add(&changes, "");
        assert_eq!(kept(), "1|11 4|50");
        assert_eq!(listed(), "c|1|1 c|2|2 c|3|3 c|4|50 u|1|11 d|2| d|3|");
    }

    project.edit("flow.yaml", "$n < 100", "$n <> 50");
    add(&[], "");
    assert_eq!(kept(), "1|11 2|200");
    assert!(listed().ends_with("d|3| c|1|11 c|2|200 d|4|"), "{}", listed());

    project.edit("flow.yaml", "# more", "added: { type: string, default: new }");
    add(&[row(5, 5)], "");
    assert_eq!(query("SELECT count(*) FROM kept WHERE added = 'new'"), "3");
    project.edit(
        "flow.yaml",
        "added: { type: string, default: new }",
        "added: { type: integer, default: 7 }",
    );
    replay(&[], "").failed_with("the column `added` has changed");
    project.edit("flow.yaml", "\"table\":\"listed\"", "\"table\":\"listed2\"");
    add(&[], "");
    assert_eq!(query("SELECT count(*) FROM kept WHERE added = 7"), "3");

    query("DROP TABLE kept");
    add(&[], "");
    assert_eq!(kept(), "1|11 2|200 5|5");
}

#[test]
fn sqlite_keeps_its_tables() {
    let project = Project::new(&[("flowc.toml", "[materializations.\"d/to\"]\nfile = \"out.db\"")]);
    keeps_its_tables(&project, "sqlite", &json!({}), &project.sqlite("out.db"), |sql| {
        sql.replace("2026-02-03 03:05:06.5", "2026-02-03T04:05:06.5+01:00")
    });
}

#[test]
fn postgres_keeps_its_tables() {
    let (project, server) = (Project::new(&[]), Postgres::new().unwrap());
    keeps_its_tables(&project, "postgres", &server.config(), &server, |sql| {
        sql.replace("06.5'", "06.5Z'")
    });
    project.edit("flow.yaml", testbed::PASSWORD, "wrong");
    let run = "run --engine sqlite --materialize --state state";
    project.flowc(run).failed_with("set FLOWC_SECRET_D_TO");
    assert!(
        project
            .command(run)
            .env("FLOWC_SECRET_D_TO", testbed::PASSWORD)
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn postgres_keeps_its_tables_behind_pgbouncer() {
    let server = Postgres::new().unwrap();
    let (pooler, mut config) = (PgBouncer::new(&server).unwrap(), server.config());
    config["address"] = format!("127.0.0.1:{}", pooler.port).into();
    keeps_its_tables(&Project::new(&[]), "postgres", &config, &server, |sql| {
        sql.replace("06.5'", "06.5Z'")
    });
}

#[test]
fn clickhouse_keeps_its_tables() {
    let (project, server) = (Project::new(&[]), ClickHouse::new().unwrap());
    let dialect =
        |sql: &str| match sql.replace(" kept", " flow.kept").replace(" listed", " flow.listed") {
            sql if sql.starts_with("CREATE") => sql + " ENGINE = Memory",
            sql if sql.contains("theirs") => sql,
            sql => sql.replace("FROM flow.kept", "FROM flow.kept FINAL"),
        };
    keeps_its_tables(&project, "clickhouse", &server.config(), &server, dialect);

    // As if a run had been killed between its rows and its checkpoint.
    let run = "run --engine sqlite --materialize --state state";
    server.sql(
        "INSERT INTO flow.kept (id, part, flowc_version) SELECT 9, '', max(flowc_version) + 1000 \
         FROM flow.kept",
    );
    server.sql("INSERT INTO flow.listed2 (id, part, flowc_version) SELECT 9, '', toUnixTimestamp64Micro(now64(6))");
    project.ok(run);
    assert_eq!(server.sql("SELECT id FROM flow.kept FINAL ORDER BY id"), "1\n2\n5");
    assert_eq!(server.sql("SELECT id FROM flow.listed2 ORDER BY id"), "1\n2\n5");
    project.edit("flow.yaml", testbed::PASSWORD, "wrong");
    project.flowc(run).failed_with("correct the user and the secret");
}

#[test]
fn snowflake_keeps_its_tables() {
    let server = Snowflake::new().unwrap();
    let project = Project::new(&[(
        "flowc.toml",
        &format!("[materializations.\"d/to\"]\nurl = {:?}", server.url),
    )]);
    let dialect = |sql: &str| {
        sql.replace("06.5'", "06.5Z'")
            .replace(" at =", " \"AT\" =")
            .replace(" real =", " \"REAL\" =")
    };
    keeps_its_tables(&project, "snowflake", &server.config().unwrap(), &server, dialect);
}

#[test]
fn the_music_example_follows_an_update_and_a_delete_in_snowflake() {
    let (project, server) = (Project::example("music"), Snowflake::new().unwrap());
    let bindings =
        json!([{"source": "music/discographies", "resource": {"table": "discographies"}}]);
    let task = materialization("snowflake", &server.config().unwrap(), bindings);
    project.write(
        "to.flow.yaml",
        json!({"import": ["flow.yaml"], "materializations": {"music/warehouse": task}}).to_string(),
    );
    project.write(
        "flowc.toml",
        format!("[materializations.\"music/warehouse\"]\nurl = {:?}", server.url),
    );
    let mut states = Vec::new();
    for commit in project.read("fixture.jsonl").split_inclusive("true}\n") {
        project.write("part", commit);
        let printed = project.ok(
            "run to.flow.yaml --engine sqlite --materialize --state state --fixture part --sorted",
        );
        let summary = |line| {
            let row = &serde_json::from_str::<Value>(line).unwrap()[1];
            format!(
                "{}|{}|{}",
                row["artist"],
                row["name"].as_str().unwrap_or_default(),
                row.get("plays").map_or(String::new(), Value::to_string)
            )
        };
        states.push(server.sql("SELECT artist, name, plays FROM discographies ORDER BY artist"));
        assert_eq!(
            states[states.len() - 1],
            printed.lines().map(summary).collect::<Vec<_>>().join("\n")
        );
    }
    assert!(
        states.len() > 2 && states.array_windows().all(|[before, after]| before != after),
        "{states:?}"
    );
}

#[test]
fn a_postgres_endpoint_takes_variables_and_warns_of_what_it_ignores() {
    let postgres = Postgres::new().unwrap();
    let config = json!({"address": "${HOST}:${PORT}", "user": "${WHO}", "database": "${WHO}", "password": "${WORD}"});
    let mut task = materialization(
        "postgres",
        &config,
        json!([{"source": "d/out", "resource": {"table": "kept"}}]),
    );
    (task["triggers"], task["secrets"]) = (json!({"config": []}), json!({"/password": "d/word"}));
    let project = Project::new(&[
        ("flow.yaml", &format!("{CATALOG}materializations: {}", json!({"d/to": task}))),
        ("in", r#"["d/in", {"id": 1, "part": "a", "n": 1}]"#),
    ]);
    ["`triggers`", "`secrets`"].iter().for_each(|setting| project.flowc("check").noted(setting));
    let mut run = project.command("run --engine sqlite --materialize --fixture in");
    run.envs([("HOST", "127.0.0.1"), ("WHO", "postgres"), ("WORD", testbed::PASSWORD)])
        .env_remove("PORT");
    crate::Outcome::of(run.output().unwrap()).failed_with("set PORT to it");
    crate::Outcome::of(run.env("PORT", postgres.port.to_string()).output().unwrap()).noted("");
    assert_eq!(postgres.sql("SELECT part FROM kept"), "a");
}
