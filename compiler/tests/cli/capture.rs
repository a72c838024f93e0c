//! What the PostgreSQL capture makes of a database, and what it says when it cannot.

use serde_json::{Value, json};
use testbed::{PASSWORD, Postgres, Sql};

use crate::Project;

pub const ONCE: &str = "run --engine sqlite --live --once --state state --to out.db";

/// A catalog that captures each of `tables` into `p/<table>`, as `flowc discover` writes that.
pub fn capturing(config: &Value, tables: &[&str]) -> Project {
    let project = Project::new(&[]);
    bind(&project, config, tables);
    project
}

fn bind(project: &Project, config: &Value, tables: &[&str]) {
    let binding = |table| json!({"resource": {"namespace": "public", "stream": table}, "target": format!("p/{table}")});
    let endpoint =
        json!({"connector": {"image": "ghcr.io/estuary/source-postgres:v3", "config": config}});
    let capture =
        json!({"endpoint": endpoint, "bindings": Vec::from_iter(tables.iter().map(binding))});
    project.write(
        "flow.yaml",
        json!({"import": ["tables.yaml"], "captures": {"p/capture": capture}}).to_string(),
    );
    project.write("tables.yaml", project.ok("discover"));
}

pub fn documents(project: &Project, table: &str) -> Vec<Value> {
    project.ok(ONCE);
    let rows = project
        .sqlite("out.db")
        .try_rows(&format!("SELECT json_remove(flow_document, '$._meta') FROM {table} ORDER BY id"))
        .unwrap();
    rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[test]
fn postgres_types_are_the_same_in_a_snapshot_and_in_the_stream() {
    let values = [
        ("bool", "true", json!(true)),
        ("int8", "-9223372036854775808", json!(i64::MIN)),
        ("oid", "4000000000", json!(4_000_000_000_u32)),
        ("numeric", "12345678901234567890.10", json!("12345678901234567890.10")),
        ("numeric", "NaN", json!("NaN")),
        ("float8", "1e-7", json!(1e-7)),
        ("float4", "-Infinity", json!("-Infinity")),
        ("timestamptz", "2026-02-03 04:05:06.5+01", json!("2026-02-03T03:05:06.5Z")),
        ("timestamp", "infinity", json!("9999-12-31T23:59:59Z")),
        ("timestamp", "0044-03-15 BC", json!("0000-01-01T00:00:00Z")),
        ("date", "2026-02-03", json!("2026-02-03")),
        ("time", "24:00", json!("23:59:59.999999Z")),
        ("timetz", "04:05:06-03", json!("04:05:06-03:00")),
        (
            "uuid",
            "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11",
            json!("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ),
        ("bytea", "\\x00ff", json!("AP8=")),
        ("json", "{\"b\": [1,\n 2], \"a\": null}", json!({"a": null, "b": [1, 2]})),
        ("text", "a \"b\"\n\\ é", json!("a \"b\"\n\\ é")),
        ("int4[]", "[0:1][1:2]={{1,2},{NULL,4}}", json!([1, 2, null, 4])),
        ("text[]", r#"{"a,b","NULL","\"",NULL,""}"#, json!(["a,b", "NULL", "\"", null, ""])),
        ("box[]", "{(1,1),(0,0);(2,2),(0,0)}", json!(["(1,1),(0,0)", "(2,2),(0,0)"])),
        ("mood", "glad", json!("glad")),
        ("count", "3", json!(3)),
        ("pair", "(1,x)", json!("(1,x)")),
        ("interval", "1 day 2 hours", json!("1 day 02:00:00")),
        ("interval", "1 year 2 mons 6.5 s", json!("14 mon 00:00:06.500000")),
        ("int4range", "[1,3]", json!("[1,4)")),
        ("tstzrange", "[2026-02-03 04:05+01,)", json!("[2026-02-03T03:05:00Z,)")),
        ("inet", "10.0.0.1", json!("10.0.0.1/32")),
        ("timestamp", "20260-01-01", json!("0000-01-01T00:00:00Z")),
        ("json", r#"["\ud800"]"#, json!(["\u{fffd}"])),
    ];
    let server = Postgres::new().unwrap();
    let columns: String =
        values.iter().enumerate().map(|(at, (kind, ..))| format!(", \"C{at}\" {kind}")).collect();
    server.sql(&format!(
        "ALTER DATABASE postgres SET DateStyle = German; ALTER DATABASE postgres SET TimeZone = 'Asia/Kolkata';
         CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN count AS int; CREATE TYPE pair AS (a int, b text);
         CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * id) STORED {columns})"
    ));
    let insert = |id: u8| {
        server.sql(&format!(
            "INSERT INTO t VALUES ({id}, DEFAULT {})",
            String::from_iter(values.iter().map(|(_, text, _)| format!(", '{text}'")))
        ))
    };
    let expected = |id: u8| {
        Value::from_iter(
            values
                .iter()
                .enumerate()
                .map(|(at, (.., value))| (format!("C{at}"), value.clone()))
                .chain([("id".into(), json!(id))]),
        )
    };
    insert(1);
    let project = capturing(&server.config(), &["t"]);
    assert_eq!(documents(&project, "t"), [expected(1)]);
    insert(2);
    assert_eq!(documents(&project, "t"), [expected(1), expected(2)]);
}

#[test]
fn postgres_tables_are_followed_through_every_kind_of_change() {
    let (server, tables) = (Postgres::new().unwrap(), ["plain", "whole", "replaced", "parted"]);
    server.sql(
        "CREATE TABLE plain (id int PRIMARY KEY, n int, big text); ALTER TABLE plain ALTER big SET STORAGE EXTERNAL;
         CREATE TABLE whole (LIKE plain INCLUDING ALL); ALTER TABLE whole REPLICA IDENTITY FULL;
         CREATE TABLE replaced (LIKE plain INCLUDING ALL);
         CREATE TABLE parted (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (100); CREATE TABLE high \
         PARTITION OF parted DEFAULT;",
    );
    let project = capturing(&server.config(), &tables);
    // An update that replaces would lose the large value that it leaves out.
    let mut specs: Value = serde_yaml::from_str(&project.read("tables.yaml")).unwrap();
    specs["collections"]["p/replaced"]["schema"]["allOf"][0] =
        json!({"properties": {"_meta": {"properties": {"op": {}}}}});
    project.write("tables.yaml", specs.to_string());

    let follow = |sql: &str| {
        server.sql(&if sql.contains('@') {
            String::from_iter(tables.map(|table| sql.replace('@', table) + ";"))
        } else {
            sql.into()
        });
        for table in tables {
            let rows = server
                .try_rows(&format!(
                    "SELECT jsonb_strip_nulls(to_jsonb(t)) FROM {table} AS t ORDER BY id"
                ))
                .unwrap();
            let mut captured = documents(&project, table);
            captured
                .iter_mut()
                .for_each(|row| row.as_object_mut().unwrap().retain(|_, value| !value.is_null()));
            assert!(
                captured
                    == Vec::from_iter(
                        rows.iter().map(|row| serde_json::from_str::<Value>(row).unwrap())
                    ),
                "{table} after {sql}"
            );
        }
    };
    follow("INSERT INTO @ SELECT id, id, repeat(id::text, 3000) FROM generate_series(1, 6) AS id");
    follow("UPDATE @ SET n = NULL WHERE id = 1; DELETE FROM @ WHERE id = 2");
    follow(
        "UPDATE @ SET id = id + 10 WHERE id < 5; UPDATE @ SET id = 500 WHERE id = 13; INSERT INTO @ VALUES (3)",
    );
    follow("ALTER TABLE @ ADD extra int DEFAULT 7; UPDATE @ SET extra = 8 WHERE id = 5");
    follow("ALTER TABLE @ ALTER extra TYPE int USING extra * 2, DROP big");
    follow("TRUNCATE high");
    follow("INSERT INTO @ VALUES (20); TRUNCATE @; INSERT INTO @ VALUES (5, 50)");
    server.sql("DROP TABLE plain; CREATE TABLE plain (id int PRIMARY KEY, n int); INSERT INTO plain VALUES (8, 8)");
    follow("INSERT INTO @ VALUES (9, 9)");
    follow("DELETE FROM @ WHERE id = 9");
}

#[test]
fn postgres_history_has_each_change_once_and_a_table_can_be_added() {
    let server = Postgres::new().unwrap();
    server.sql(
        "CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE events (id int); ALTER \
        TABLE events REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 1); INSERT INTO events VALUES (1), (1)",
    );
    let project = capturing(&server.config(), &["t"]);
    let audit = r#"
import: [flow.yaml]
collections:
  p/audit:
    key: [/one]
    schema: { type: object, reduce: { strategy: merge }, properties: { one: { type: integer }, seen: { type: array, reduce: { strategy: append } } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: all, source: p/t, shuffle: any, lambda: "SELECT 1 AS one, json_array($_meta$op || $id) AS seen;" }]
"#;
    project.write("audit.yaml", audit);
    project.write("flowc.toml", "[derivations.\"p/audit\"]\nhistory = [\"all\"]");
    let history = || project.ok("run audit.yaml --engine sqlite --live --once --state state");
    history();
    server.sql("UPDATE t SET n = 2; UPDATE t SET id = 2; INSERT INTO events VALUES (2)");
    bind(&project, &server.config(), &["t", "events"]);
    history();
    server.sql("TRUNCATE t; INSERT INTO events VALUES (3), (3)");
    assert_eq!(
        history(),
        "[\"p/audit\",{\"one\":1,\"seen\":[\"c1\",\"u1\",\"d1\",\"c2\",\"d2\"]}]\n"
    );
    assert_eq!(documents(&project, "events"), [1, 1, 2, 3, 3].map(|id| json!({"id": id})));
}

#[test]
fn postgres_faults_come_with_their_fix() {
    let server = Postgres::new().unwrap();
    server.sql(&format!(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); \
         CREATE ROLE flow_capture LOGIN PASSWORD '{PASSWORD}'"
    ));
    server.sql("SELECT pg_create_logical_replication_slot('flow_slot', 'pgoutput')");
    let theirs = || {
        server.sql(
            "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'flow_slot'",
        )
    };
    let (before, mut config) = (theirs(), server.config());
    (config["user"], config["advanced"]) =
        (json!("flow_capture"), json!({"slotName": "flow_slot"}));
    let project = capturing(&config, &["t"]);

    let wrong = crate::Outcome::of(
        project.command(ONCE).env("FLOWC_SECRET_P_CAPTURE", "hunter2").output().unwrap(),
    );
    wrong.failed_with("password authentication failed");
    assert!(!wrong.err.contains("hunter2"));
    project.write("flowc.toml", "[captures.\"p/capture\"]\nslot = \"flow_slot\"");
    // Each message has the statement that mends it.
    let mend = |words: &str| {
        let outcome = project.flowc(ONCE);
        outcome.failed_with(words);
        server.sql(outcome.err.rsplit('`').nth(1).unwrap());
    };
    mend("may not read");
    project.flowc(ONCE).failed_with("this state did not create it");
    project.write("flowc.toml", "");
    mend("as the tables' owner");
    mend("ALTER ROLE \"flow_capture\" REPLICATION");
    assert_eq!(documents(&project, "t"), [json!({"id": 1})]);

    let earlier = std::fs::read(project.path("state/state.db")).unwrap();
    assert!(!earlier.windows(PASSWORD.len()).any(|window| window == PASSWORD.as_bytes()));
    server.sql("INSERT INTO t VALUES (2)");
    project.ok(ONCE);
    project.write("state/state.db", earlier);
    project.flowc(ONCE).failed_with("has been read further than this state goes");
    testbed::eventually(|| {
        server.try_rows(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE \
             slot_name <> 'flow_slot'",
        )
    })
    .unwrap();
    server.sql("DELETE FROM t WHERE id = 1");
    project.flowc(ONCE).failed_with("run once with --recapture");
    project.ok(&format!("{ONCE} --recapture"));
    assert_eq!((documents(&project, "t"), theirs()), (vec![json!({"id": 2})], before));

    server.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    server.sql("ALTER SYSTEM SET wal_level = replica");
    server.stop("fast").and_then(|()| server.start()).unwrap();
    project.flowc(ONCE).failed_with("ALTER SYSTEM SET wal_level = logical");
}

#[test]
fn postgres_tls_follows_sslmode() {
    let server = Postgres::new().unwrap();
    server.sql("CREATE TABLE t (id int PRIMARY KEY)");
    let project = capturing(&server.config(), &["t"]);
    let catalog = project.read("flow.yaml");
    let run = |mode: &str, authority: &str| {
        project.write(
            "flow.yaml",
            catalog.replace(
                "\"address\"",
                &format!("\"advanced\":{{\"sslmode\":\"{mode}\"}},\"address\""),
            ),
        );
        crate::Outcome::of(
            project
                .command("run --engine sqlite --live --once")
                .env("PGSSLROOTCERT", authority)
                .output()
                .unwrap(),
        )
    };
    let certificate = |name: &str| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let own = certificate("127.0.0.1");
    project.write("own.pem", own.cert.pem());
    project.write("other.pem", certificate("127.0.0.1").cert.pem());
    run("require", "own.pem").failed_with("does not support TLS");

    server.put_file("data/server.crt", &own.cert.pem()).unwrap();
    server.put_file("data/server.key", &own.signing_key.serialize_pem()).unwrap();
    server.sql("ALTER SYSTEM SET ssl = on");
    server.put_file("data/pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256").unwrap();
    server.stop("fast").and_then(|()| server.start()).unwrap();
    run("disable", "own.pem").failed_with("pg_hba.conf must let it in");
    for (mode, authority) in [
        ("prefer", "other.pem"),
        ("require", "other.pem"),
        ("verify-ca", "own.pem"),
        ("verify-full", "own.pem"),
    ] {
        assert_eq!(run(mode, authority).status, 0, "{mode}");
    }
    for mode in ["verify-ca", "verify-full"] {
        run(mode, "other.pem").failed_with("PGSSLROOTCERT");
    }
    project.edit("flow.yaml", "127.0.0.1", "localhost");
    let misnamed = project
        .command("run --engine sqlite --live --once")
        .env("PGSSLROOTCERT", "own.pem")
        .output();
    crate::Outcome::of(misnamed.unwrap()).failed_with("not valid for name");
}

#[test]
fn postgres_discovery_without_bindings_lists_every_table() {
    let server = Postgres::new().unwrap();
    server.sql(
        "CREATE SCHEMA \"My Shop\"; CREATE TABLE \"My Shop\".\"it's\" (a text, \"b/c\" int, \
         PRIMARY KEY (\"b/c\", a))",
    );
    let project = capturing(&server.config(), &[]);
    let specs: Value = serde_yaml::from_str(&project.read("tables.yaml")).unwrap();
    assert_eq!(specs["collections"]["p/my_shop/it_s"]["key"], json!(["/b~1c", "/a"]));
    assert!(project.flowc("discover").err.contains("stream: it's"));
    assert_eq!(project.flowc("check").err, "no errors in 1 collection\n");
}
