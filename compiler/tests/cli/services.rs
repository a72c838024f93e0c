//! What is particular to each destination: its types, its settings and its failures.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use testbed::{ClickHouse, Postgres, Running, Snowflake, Sql};

use crate::Project;
use crate::destinations::materialization;
use crate::live::comes_to;

const RUN: &str = "run --engine sqlite --materialize --state state --fixture in";
const FIELDS: &str = "note: { type: string }, uuid: { type: string, format: uuid }, \
    bytes: { type: string, contentEncoding: base64 }, at: { type: string, format: date-time }";
const ROW: &str = r#"{"id":1,"uuid":"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11","bytes":"AP8=","at":"2026-02-03T04:05:06+01:00"}"#;

/// `a/in`, with a fixture of one row, bound to this `resource`.
fn writing(connector: &str, config: &Value, resource: Value) -> Project {
    let project = Project::with_table(FIELDS, &[]);
    let task =
        materialization(connector, config, json!([{"source": "a/in", "resource": resource}]));
    project.write(
        "flow.yaml",
        format!("{}materializations: {}", project.read("flow.yaml"), json!({"a/to": task})),
    );
    project.feed(&[&[ROW]]);
    project
}

fn writing_to_snowflake(server: &Snowflake, settings: Value, resource: Value) -> Project {
    let mut config = server.config().unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let project = writing("snowflake", &config, resource);
    project.write("flowc.toml", format!("[materializations.\"a/to\"]\nurl = {:?}", server.url));
    project
}

/// A run that takes its commits from [`commit`].
fn piped(project: &Project) -> Running {
    Running(
        project
            .command(&RUN.replace("fixture in", "fixture -"))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap(),
    )
}

fn commit(running: &mut Running, id: u32) {
    writeln!(running.0.stdin.as_ref().unwrap(), "[\"a/in\",{{\"id\":{id}}}]\n{{\"commit\":true}}")
        .unwrap();
}

#[test]
fn postgres_gets_its_own_types_and_an_older_table_keeps_what_it_has() {
    let server = Postgres::new().unwrap();
    let project = writing("postgres", &server.config(), json!({"table": "t"}));
    let typed = project.read("flow.yaml");
    let row = || {
        server
            .sql("SELECT pg_typeof(uuid), pg_typeof(bytes), bytes FROM t ORDER BY id DESC LIMIT 1")
    };
    // Without these, the table and its checkpoint are as the first release made them.
    project.write(
        "flow.yaml",
        typed.replace(", format: uuid", "").replace(", contentEncoding: base64", ""),
    );
    project.ok(RUN);
    server.sql("CREATE VIEW theirs AS SELECT * FROM t");
    project.write("flow.yaml", typed);
    project.feed(&[&[&ROW.replace("\"id\":1", "\"id\":2")]]);
    project.ok(RUN);
    assert_eq!(row(), "text|text|AP8=");
    server.sql("DROP TABLE t CASCADE");
    project.ok(RUN);
    assert_eq!(row(), "uuid|bytea|\\x00ff");
}

#[test]
fn a_schedule_holds_back_all_but_the_first_write_to_postgres() {
    let server = Postgres::new().unwrap();
    let mut config = server.config();
    config["syncSchedule"] = json!({"syncFrequency": "100000h"});
    let project = writing("postgres", &config, json!({"table": "t"}));
    let mut running = piped(&project);
    commit(&mut running, 1);
    comes_to(&server, "SELECT count(*) FROM t", "1");
    for id in 2..=4 {
        commit(&mut running, id);
        testbed::eventually(|| {
            let shown = project.flowc(&format!("show a/in --state state --key {id}"));
            anyhow::ensure!(shown.out.contains("id"), "{}", shown.err);
            Ok(())
        })
        .unwrap();
    }
    assert_eq!(server.sql("SELECT count(*) FROM t"), "1");
    assert!(running.0.wait().unwrap().success());
    assert_eq!(server.sql("SELECT count(*) FROM t"), "4");
    project.edit("flow.yaml", "100000h", "often");
    project.flowc(RUN).failed_with("`syncSchedule.syncFrequency`");
}

#[test]
fn clickhouse_partitions_by_the_key_and_keeps_an_older_table() {
    let server = ClickHouse::new().unwrap();
    let project =
        writing("clickhouse", &server.config(), json!({"table": "t", "partition_by": "note"}));
    project.flowc(RUN).failed_with("it may use only the key");
    project.edit("flow.yaml", "\"partition_by\":\"note\"", "\"partition_by\":\"id % 2\"");
    let without_authorities =
        project.command(RUN).envs([("SSL_CERT_FILE", "none"), ("SSL_CERT_DIR", "none")]).status();
    assert!(without_authorities.unwrap().success());
    let definition = server.sql("SHOW CREATE TABLE flow.t");
    for words in ["_is_deleted)", "PARTITION BY", "id % 2", "merge_with_cleanup"] {
        assert!(definition.contains(words), "{definition}");
    }

    server.sql(&definition.replace("flow.t", "flow.old").replace("_is_deleted", "flowc_deleted"));
    ["INSERT INTO flow.old SELECT * FROM flow.t", "EXCHANGE TABLES flow.old AND flow.t"]
        .iter()
        .for_each(|sql| drop(server.sql(sql)));
    project.feed(&[&[r#"{"id":1,"_meta":{"op":"d"}}"#, r#"{"id":2}"#]]);
    project.ok(RUN);
    assert_eq!(server.sql("SELECT id, flowc_deleted FROM flow.t FINAL"), "2|0");

    project.edit("flow.yaml", "disable", "require");
    let with_tls =
        project.command(RUN).envs([("SSL_CERT_FILE", "none"), ("SSL_CERT_DIR", "none")]).output();
    crate::Outcome::of(with_tls.unwrap()).failed_with("TLS needs the certificates of authorities");
}

#[test]
fn clickhouse_does_not_take_a_retry_for_a_duplicate() {
    let server = ClickHouse::new().unwrap();
    let project =
        writing("clickhouse", &server.config(), json!({"table": "t", "delta_updates": true}));
    project.edit(
        "flow.yaml",
        "\"resource\"",
        r#""fields":{"recommended":false,"require":{"_meta/op":{}}},"resource""#,
    );
    let mut running = piped(&project);
    commit(&mut running, 1);
    comes_to(&server, "SELECT id FROM flow.t", "1");
    server.sql("ALTER TABLE flow.t MODIFY SETTING non_replicated_deduplication_window = 100");
    server.lose_answer("INSERT INTO `flow`.`t`");
    commit(&mut running, 2);
    assert!(running.0.wait().unwrap().success());
    assert_eq!(server.sql("SELECT id FROM flow.t ORDER BY id"), "1\n2");
}

#[test]
fn snowflake_gets_the_table_that_estuary_would_make() {
    let server = Snowflake::new().unwrap();
    let resource =
        json!({"table": "t", "schema": "made", "clustering": {"enabled": true, "fields": ["at"]}});
    let project = writing_to_snowflake(
        &server,
        json!({"timestamp_type": "TIMESTAMP_NTZ (normalize to UTC)"}),
        resource,
    );
    project.ok(RUN);
    let made = server
        .statements()
        .unwrap()
        .into_iter()
        .find(|sql| sql.contains("TABLE \"FLOW\".\"MADE\".\"T\""))
        .unwrap();
    for words in
        ["\"BYTES\" BINARY", "CLUSTER BY (\"AT\")", "DEFAULT_DDL_COLLATION = ''", "COPY GRANTS"]
    {
        assert!(made.contains(words), "{made}");
    }
    assert_eq!(
        server.sql("SELECT \"AT\"::TEXT, HEX_ENCODE(bytes) FROM made.t"),
        "2026-02-03 03:05:06|00FF"
    );
    server.refuse("SELECT", 0, "403").unwrap();
    project.flowc(RUN).failed_with("correct the `host` and the `account`");
}

#[test]
fn a_large_load_of_snowflake_goes_on_after_its_session_expires() {
    let server = Snowflake::new().unwrap();
    let project = writing_to_snowflake(&server, json!({}), json!({"table": "t"}));
    let rows = Vec::from_iter(
        (0..200).map(|id| json!({"id": id, "note": "x".repeat(10_000)}).to_string()),
    );
    project.feed(&[&Vec::from_iter(rows.iter().map(String::as_str))]);
    let is_step = |sql: &&String| sql.starts_with("INSERT INTO \"FLOW\".\"PUBLIC\".\"FLOWC_STAGE");
    server.refuse("INSERT INTO \"FLOW\".\"PUBLIC\".\"FLOWC_STAGE", 2, "390114").unwrap();
    server.refuse("MERGE", 1, "000625").unwrap();
    project.flowc(RUN).noted("refused by the test");
    let mut steps = Vec::from_iter(server.statements().unwrap().iter().filter(is_step).cloned());
    let sent = steps.len();
    steps.sort();
    steps.dedup();
    assert!(sent > 2 && steps.len() == sent, "{sent} steps, of which {} differ", steps.len());
    assert_eq!(server.sql("SELECT count(*), min(length(note)) FROM t"), "200|10000");
    let stages =
        "SELECT count(*) FROM flow.information_schema.tables WHERE table_name LIKE 'FLOWC_STAGE%'";
    assert_eq!(server.sql(stages), "0");
}
