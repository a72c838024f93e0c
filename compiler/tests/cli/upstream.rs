//! After a change upstream, a capture's copy equals its source, or the run stops with the way on.

use std::io::{Read, Write};

use testbed::{Postgres, Running, Sql, eventually, free_port};

use crate::Project;
use crate::capture::{ONCE, capturing};

/// Makes the table `t` anew, and captures it once.
fn start(server: &Postgres, sql: &str) -> Project {
    eventually(|| {
        server.try_rows("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    })
    .unwrap();
    server.sql(
        "DROP PUBLICATION IF EXISTS flow_publication, flowc_p_capture; \
         DROP SCHEMA public CASCADE; CREATE SCHEMA public",
    );
    server.sql(sql);
    capturing(&server.config(), &["t"])
}

#[track_caller]
fn copied(project: &Project, columns: &str) -> String {
    project.ok(ONCE);
    project.sqlite("out.db").sql(&format!("SELECT {columns} FROM t ORDER BY 1")).replace('\n', " ")
}

const PLAIN: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";

#[test]
fn postgres_keys_names_and_types_are_followed() {
    let server = Postgres::new().unwrap();
    let project = start(
        &server,
        "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, n int); \
         ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)",
    );
    project.ok(ONCE);
    server.sql("UPDATE t SET id = id + 1");
    assert_eq!(copied(&project, "id, n"), "2|1 3|2 4|3");
    server.sql(
        "ALTER TABLE t RENAME TO u; UPDATE u SET n = 0 WHERE id = 2; ALTER TABLE u RENAME TO t",
    );
    assert_eq!(copied(&project, "id, n"), "2|0 3|2 4|3");

    let project = start(
        &server,
        "CREATE TYPE size AS ENUM ('S'); CREATE DOMAIN fit AS size; \
         CREATE TABLE t (id int PRIMARY KEY, fit fit); INSERT INTO t VALUES (1, 'S')",
    );
    project.ok(ONCE);
    server.sql("ALTER TYPE size RENAME VALUE 'S' TO 'small'");
    assert_eq!(copied(&project, "fit"), "small");

    let project = start(
        &server,
        "CREATE TABLE t (id date PRIMARY KEY); INSERT INTO t VALUES ('infinity'), ('9999-12-31')",
    );
    project.flowc(ONCE).failed_with("infinity");
}

#[test]
fn postgres_still_takes_updates_to_a_partition_without_an_identity() {
    let server = Postgres::new().unwrap();
    let project = start(
        &server,
        "CREATE TABLE t (id int) PARTITION BY HASH (id); CREATE TABLE \
        part PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)",
    );
    let refused = project.flowc(ONCE);
    refused.failed_with("\"part\" has no replica identity");
    server.sql("UPDATE t SET id = 2");
    server.sql(refused.err.rsplit('`').nth(1).unwrap());
    assert_eq!(copied(&project, "id"), "2");
}

#[test]
fn postgres_changes_that_were_not_sent_are_made_good() {
    let server = Postgres::new().unwrap();
    let project =
        start(&server, &format!("{PLAIN}; CREATE PUBLICATION flow_publication FOR TABLE t"));
    project.ok(ONCE);
    let gaps = [
        [
            "ALTER PUBLICATION flow_publication DROP TABLE t",
            "ALTER PUBLICATION flow_publication ADD TABLE t",
        ],
        ["DROP PUBLICATION flow_publication", "CREATE PUBLICATION flow_publication FOR TABLE t"],
    ];
    for (n, [before, after]) in (7..).zip(gaps) {
        [before, &format!("UPDATE t SET n = {n} WHERE id = 1"), after]
            .iter()
            .for_each(|sql| drop(server.sql(sql)));
        project.flowc(&format!("{ONCE} --recapture")).noted("corrected 1 row");
        assert_eq!(copied(&project, "id, n"), format!("1|{n} 2|2"));
    }
    project.flowc(&format!("{ONCE} --recapture")).noted("corrected 0 rows");
}

#[test]
fn postgres_stops_before_publishing_without_a_column_that_is_read() {
    let server = Postgres::new().unwrap();
    let project = start(&server, PLAIN);
    let big = crate::derived("big", "", "", &["SELECT $id WHERE $n > 1;"]).replace("a/in", "p/t");
    project.write("big.yaml", format!("import: [flow.yaml]\ncollections:\n{big}"));
    let run = || project.flowc(&ONCE.replace("run", "run big.yaml"));
    run().noted("");
    server.sql("ALTER TABLE t RENAME n TO amount; UPDATE t SET amount = amount + 1");
    run().failed_with("has no column `n`, which `a/big` reads; it has been renamed to `amount`");
    assert_eq!(project.sqlite("out.db").sql("SELECT id FROM big"), "2");
    server.sql("ALTER TABLE t RENAME amount TO n");
    run().noted("");
    assert_eq!(project.sqlite("out.db").sql("SELECT count(*) FROM big"), "2");
}

#[test]
fn postgres_values_keep_their_digits_and_offsets_or_draw_a_warning() {
    let server = Postgres::new().unwrap();
    let project = start(
        &server,
        r#"CREATE TABLE t (id int PRIMARY KEY, exact jsonb, opens timetz, "Name" text, name text, _meta text, half json);
        INSERT INTO t VALUES (1, '[98765432109876543210987, 9876543210987654.32]', '09:00-05', 'A', 'b', 'mine', '["\ud800"]'), (2, 'null', '09:00+00', '', '', '', NULL)"#,
    );
    let endpoint = serde_json::json!({"connector": {"image": "materialize-postgres", "config": server.config()}});
    project.write(
        "copy.yaml",
        format!(
            "import: [flow.yaml]\nmaterializations: {{ p/copy: {{ endpoint: {endpoint}, \
             bindings: [{{ source: p/t, resource: {{ table: copy }} }}] }} }}"
        ),
    );
    let outcome = project.flowc("run copy.yaml --engine sqlite --live --once --state state");
    ["`_meta_`", "`half`", "`exact`"].iter().for_each(|words| outcome.noted(words));
    assert_eq!(
        server.sql("SELECT exact, opens, \"Name\", name, _meta_ FROM copy WHERE id = 1"),
        "[98765432109876543210987, 9876543210987654.32]|09:00:00-05|A|b|mine"
    );
}

#[test]
fn postgres_being_down_shows_in_the_metrics() {
    let (server, port) = (Postgres::new().unwrap(), free_port());
    let project = start(&server, PLAIN);
    let _running = Running(
        project
            .command(&ONCE.replace("--once", &format!("--metrics 127.0.0.1:{port}")))
            .spawn()
            .unwrap(),
    );
    let come_to = |lines: &[&str]| {
        eventually(|| {
            let (mut socket, mut metrics) =
                (std::net::TcpStream::connect(("127.0.0.1", port))?, String::new());
            socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            socket.read_to_string(&mut metrics)?;
            anyhow::ensure!(lines.iter().all(|line| metrics.contains(line)), "{metrics}");
            Ok(())
        })
        .unwrap();
    };
    come_to(&["\nflowc_source_up{capture=\"p/capture\"} 1\n", "\nflowc_caught_up 1\n"]);
    server.stop("fast").unwrap();
    come_to(&[
        "\nflowc_source_up{capture=\"p/capture\"} 0\n",
        "\nflowc_caught_up 0\n",
        "\nflowc_source_down_since_seconds{capture=\"p/capture\"} 1",
    ]);
}
