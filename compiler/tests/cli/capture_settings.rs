//! A setting of a capture is honoured or refused, on every server that takes one.

use serde_json::{Value, json};
use testbed::{PASSWORD, Postgres, Sql};

use crate::capture::{ONCE, capturing, documents};

#[test]
fn postgres_feature_flags_tags_and_filters_are_honoured_or_refused() {
    let server = Postgres::new().unwrap();
    server.sql(
        "CREATE TABLE t (id int PRIMARY KEY, day date, time time, list int[]); CREATE TABLE scratch (LIKE t INCLUDING ALL);
         CREATE SCHEMA other; CREATE TABLE other.t (LIKE t INCLUDING ALL)",
    );
    let insert = |id| {
        server
            .sql(&format!("INSERT INTO t VALUES ({id}, '2026-02-03', '00:00:01.5', '{{{{1,2}}}}')"))
    };
    let expected = |id| json!({"id": id, "day": "2026-02-03T00:00:00Z", "time": 1_500_000, "list": {"dimensions": [1, 2], "elements": [1, 2]}});
    let mut config = server.config();
    config["advanced"] = json!({"feature_flags": "no_date_as_date, no_time_as_time,no_flatten_arrays", "source_tag": "east"});
    config["discoveryFilters"] = json!({"exclude_schemas": ["other"], "table_patterns": ["t*"]});
    let everything: Value =
        serde_yaml::from_str(&capturing(&config, &[]).read("tables.yaml")).unwrap();
    assert_eq!(
        Vec::from_iter(everything["collections"].as_object().unwrap().keys()),
        ["p/public/t"]
    );

    let project = capturing(&config, &["t"]);
    project.edit(
        "flow.yaml",
        "\"namespace\"",
        r#""advanced":{"additional_backfill_filter":"id > 1"},"namespace""#,
    );
    assert_eq!(project.flowc("check").err, "no errors in 1 collection\n");
    insert(1);
    insert(2);
    assert_eq!(documents(&project, "t"), [expected(2)]);
    insert(0);
    assert_eq!(documents(&project, "t"), [expected(0), expected(2)]);
    assert_eq!(
        project
            .sqlite("out.db")
            .sql("SELECT DISTINCT flow_document ->> '$._meta.source.tag' FROM t"),
        "east"
    );

    project.edit("flow.yaml", "source_tag", "min_backfill_xid");
    project.flowc(ONCE).failed_with("flowc does not follow `min_backfill_xid`");
}

#[test]
fn a_postgres_password_is_prepared_and_a_hosted_server_gets_its_own_hints() {
    let server = Postgres::new().unwrap();
    let password = format!("{PASSWORD}\u{a0}\u{2168}");
    server.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); CREATE PUBLICATION flow_publication FOR TABLE t;
         CREATE ROLE rds_replication; CREATE ROLE reader LOGIN PASSWORD '{password}'; GRANT SELECT ON t TO reader"
    ));
    let mut config = server.config();
    (config["user"], config["password"]) = ("reader".into(), password.into());
    let project = capturing(&config, &["t"]);
    project.flowc(ONCE).failed_with("GRANT rds_replication TO \"reader\"");
    server.sql("ALTER ROLE reader REPLICATION");
    assert_eq!(documents(&project, "t"), [json!({"id": 1})]);
}

#[test]
fn postgres18_still_takes_updates_to_a_table_with_a_generated_column() {
    let server = Postgres::of(Postgres::provide_18().unwrap()).unwrap();
    server.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int, stored int GENERATED ALWAYS AS (2 * n) STORED, virtual int GENERATED ALWAYS AS (3 * n));
         ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1)",
    );
    let project = capturing(&server.config(), &["t"]);
    let refused = project.flowc(ONCE);
    refused.failed_with("has a generated column");
    server.sql("UPDATE t SET n = 2");
    server.sql(refused.err.rsplit('`').nth(1).unwrap());
    assert_eq!(documents(&project, "t"), [json!({"id": 1, "n": 2})]);
    server.sql("UPDATE t SET n = 3");
    assert_eq!(documents(&project, "t"), [json!({"id": 1, "n": 3})]);
}
