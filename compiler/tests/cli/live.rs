//! A run that goes on: its clock, its metrics, and how it stops.

use std::io::{Read, Write};
use std::process::Command;

use anyhow::{Context, ensure};
use testbed::{Postgres, Running, Sql, eventually, free_port};

use crate::capture::capturing;

const RECENT: &str = r#"
import: [flow.yaml]
collections:
  p/recent:
    key: [/one]
    schema: { type: object, reduce: { strategy: merge }, properties: { one: { type: integer }, n: { type: integer, reduce: { strategy: sum } }, ended: { type: integer } } }
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: add, source: p/t, shuffle: any, lambda: "SELECT 1 AS one, $n;" }
        - { name: expire, source: p/t, shuffle: any, readDelay: 2s, lambda: "SELECT 1 AS one, -$n AS n, $id AS ended;" }
"#;

#[track_caller]
pub fn comes_to(database: &dyn Sql, sql: &str, expected: &str) {
    eventually(|| {
        let found = database.try_rows(sql)?.join("\n");
        ensure!(found == expected, "{sql} gives\n{found}\nand not\n{expected}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn postgres_is_followed_by_the_wall_clock_until_a_signal() {
    let server = Postgres::new().unwrap();
    server.sql("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL); INSERT INTO t VALUES (1, 5)");
    let (project, port) = (capturing(&server.config(), &["t"]), free_port());
    project.write("recent.yaml", RECENT);
    for (id, engine, state) in [(2, "native", "--state state"), (3, "sqlite", "")] {
        let flags = format!(
            "run recent.yaml --engine {engine} --live {state} --to {engine}.db --metrics 127.0.0.1:{port}"
        );
        project.ok(&format!("{flags} --once"));
        let (mut running, file) = (
            Running(project.command(&flags).spawn().unwrap()),
            project.sqlite(&format!("{engine}.db")),
        );
        comes_to(&file, "SELECT n, ended FROM recent", &format!("0|{}", id - 1));
        server.stop("fast").and_then(|()| server.start()).unwrap();
        server.sql(&format!("INSERT INTO t VALUES ({id}, 7)"));
        comes_to(&file, "SELECT n, ended FROM recent", &format!("0|{id}"));

        let (mut socket, mut metrics) =
            (std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut metrics).unwrap();
        for name in ["events_total", "commits_total", "retries_total", "state_bytes", "caught_up"] {
            assert!(
                metrics.contains(&format!("\nflowc_{name} "))
                    && !metrics.contains(&format!("\nflowc_{name} 0\n")),
                "{metrics}"
            );
        }
        let is_source_count = |line: &&str| {
            line.starts_with("flowc_operator_rows_in_total{") && line.contains("\"source\"")
        };
        let counted = metrics.lines().filter(is_source_count).any(|line| !line.ends_with(" 0"));
        assert_eq!(counted, engine == "native", "{metrics}");
        assert!(metrics.contains("# TYPE flowc_lag_seconds gauge"), "{metrics}");

        Command::new("sh")
            .args(["-c", &format!("kill -TERM {}", running.0.id())])
            .status()
            .unwrap();
        assert!(running.0.wait().unwrap().success());
    }
    // Only the run with a state leaves a slot.
    comes_to(&server, "SELECT count(*) FROM pg_replication_slots", "1");
}

#[test]
fn postgres_rows_are_redacted_before_they_are_stored() {
    let server = Postgres::new().unwrap();
    server.sql("CREATE TABLE t (id int PRIMARY KEY, card text); INSERT INTO t VALUES (1, '4111')");
    let project = capturing(&server.config(), &["t"]);
    project.edit("tables.yaml", "card:\n", "card:\n              redact: { strategy: sha256 }\n");
    project.ok("run --engine sqlite --live --once --to out.db");
    assert_eq!(
        project
            .sqlite("out.db")
            .sql("SELECT substr(card, 1, 7), instr(flow_document, '\"4111') FROM t"),
        "sha256:|0"
    );
}

#[test]
fn postgres_status_waits_for_the_present_and_retiring_drops_the_slot() {
    let server = Postgres::new().unwrap();
    server.sql("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL); INSERT INTO t VALUES (1, 5)");
    let project = capturing(&server.config(), &["t"]);
    project.write("recent.yaml", RECENT.split("        - { name: expire").next().unwrap());
    let flags = "run recent.yaml --live --state state --to out.db --checkpoint-every 1";
    let status = |more: &str| -> serde_json::Value {
        serde_json::from_str(&project.ok(&format!("status --state state --format json {more}")))
            .unwrap()
    };
    project.ok(&format!("{flags} --once"));
    let running = Running(project.command(flags).spawn().unwrap());
    for count in [1000, 2000] {
        server.sql(&format!("INSERT INTO t SELECT generate_series({}, {count}), 1", count - 998));
        let found = status("--wait");
        assert_eq!(
            project.sqlite("out.db").sql("SELECT n FROM recent"),
            server.sql("SELECT sum(n) FROM t")
        );
        assert_eq!(
            found["sources"][0]["slot"],
            server.sql("SELECT slot_name FROM pg_replication_slots")
        );
        assert!(
            found["sources"][0]["caught_up"] == true
                && found["destinations"][0]["reachable"] == true
        );
    }
    let commit = status("")["commit"].as_u64();
    eventually(|| {
        (status("")["checkpoint"]["commit"].as_u64() >= commit).then_some(()).context("not yet")
    })
    .unwrap();
    assert!(project.ok("show p/t --state state --key 2000").contains("\"id\":2000"));

    server.stop("fast").unwrap();
    eventually(|| {
        project
            .ok("status --state state")
            .contains("unreachable since")
            .then_some(())
            .context("not yet")
    })
    .unwrap();
    project.flowc("status --state state --wait --timeout 1").failed_with("has not caught up");
    drop(running);
    project.flowc("state retire --state state").failed_with("make sure that the server is up");
    server.start().unwrap();
    assert!(project.ok("state retire --state state").contains("dropped the slot"));
    assert_eq!(server.sql("SELECT count(*) FROM pg_replication_slots"), "0");
    assert!(project.ok("state retire --state state").contains("already gone"));
}
