//! A table's first reading, which is in pieces and goes on after a failure.

use testbed::{PASSWORD, Postgres, Running, Sql};

use crate::Project;
use crate::capture::{ONCE, capturing};
use crate::live::comes_to;

const ROWS: &str = "SELECT id, part, note FROM t ORDER BY id, part";
const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'advisory'";

/// A table whose snapshot waits at its row 700 for as long as the test has a lock.
fn stalling(server: &Postgres) -> Project {
    server.sql(
        r"CREATE TABLE t (id int, part text, note text, PRIMARY KEY (id, part));
        INSERT INTO t SELECT n / 2, 'p' || chr(39) || n % 2, E'a\t\\b\n' || n FROM generate_series(2001, 2, -1) AS n;
        CREATE FUNCTION passes(id int) RETURNS bool LANGUAGE sql
            AS 'SELECT CASE WHEN id = 700 THEN pg_advisory_xact_lock_shared(1) IS NOT NULL ELSE true END'",
    );
    let mut config = server.config();
    config["advanced"]["backfill_chunk_size"] = 100.into();
    let project = capturing(&config, &["t"]);
    let filter = r#""advanced":{"additional_backfill_filter":"passes(id)"},"namespace""#;
    project.edit("flow.yaml", "\"namespace\"", filter);
    project
}

const CHANGES: &str = "UPDATE t SET note = 'new' WHERE id % 50 = 0; DELETE FROM t WHERE id BETWEEN 20 AND 130; \
    UPDATE t SET id = -id WHERE id = 200; INSERT INTO t VALUES (300, 'more', NULL)";

#[test]
fn a_postgres_snapshot_goes_on_after_a_kill() {
    let server = Postgres::new().unwrap();
    let (project, mut holder) = (stalling(&server), server.client().unwrap());
    holder.batch_execute("SELECT pg_advisory_lock(1)").unwrap();
    let running = Running(project.command(&format!("{ONCE} --workers 3")).spawn().unwrap());
    comes_to(&server, &format!("SELECT count(*) > 0 {WAITING}"), "t");
    let readers = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'COPY (%'";
    comes_to(&server, readers, "3");
    drop((running, holder));
    server.sql(CHANGES);
    project.flowc(ONCE).noted("went on with the snapshot of \"public\".\"t\"");
    assert!(project.sqlite("out.db").sql(ROWS) == server.sql(ROWS));
    let left = std::fs::read_dir(project.path("state")).unwrap().flatten();
    assert!(
        left.into_iter().all(|file| !file.file_name().to_string_lossy().starts_with("capture"))
    );
}

#[test]
fn a_postgres_snapshot_goes_on_after_a_lost_connection() {
    let server = Postgres::new().unwrap();
    let (project, mut holder) = (stalling(&server), server.client().unwrap());
    holder.batch_execute("SELECT pg_advisory_lock(1)").unwrap();
    std::thread::scope(|scope| {
        let run = scope.spawn(|| project.flowc(&format!("{ONCE} --workers 1")));
        comes_to(&server, &format!("SELECT count(*) {WAITING}"), "1");
        server.sql(CHANGES);
        server.sql(&format!("SELECT pg_terminate_backend(pid) {WAITING}"));
        drop(holder);
        run.join().unwrap().noted("had been read already");
    });
    project.ok(ONCE);
    assert!(project.sqlite("out.db").sql(ROWS) == server.sql(ROWS));
}

#[test]
fn a_postgres_table_without_a_key_or_spare_connections_is_read_whole() {
    let server = Postgres::new().unwrap();
    server.sql(&format!(
        "CREATE ROLE few LOGIN REPLICATION PASSWORD '{PASSWORD}' CONNECTION LIMIT 5;
        CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t SELECT n % 700 FROM generate_series(1, 1000) AS n;
        GRANT SELECT ON t TO few; CREATE PUBLICATION flow_publication FOR TABLE t"
    ));
    let mut config = server.config();
    (config["user"], config["advanced"]["backfill_chunk_size"]) = ("few".into(), 30.into());
    let project = capturing(&config, &["t"]);
    project.ok(&format!("{ONCE} --workers 8"));
    let ids = "SELECT id FROM t ORDER BY id";
    assert!(project.sqlite("out.db").sql(ids) == server.sql(ids));
}

#[test]
fn a_postgres_snapshot_that_was_refused_is_not_fetched_again() {
    let server = Postgres::new().unwrap();
    server.sql("CREATE TABLE t (id int PRIMARY KEY, part int, note text); INSERT INTO t SELECT n, n, 'a' FROM generate_series(1, 1000) AS n");
    let mut config = server.config();
    config["advanced"]["backfill_chunk_size"] = 100.into();
    let project = capturing(&config, &["t"]);
    project.edit("tables.yaml", " part:\n", " part:\n              maximum: 999\n");
    project.flowc(ONCE).failed_with("invalid document");
    server.sql("UPDATE t SET part = 0 WHERE id = 1000");
    project.flowc(ONCE).noted("of which 999 rows had been read already");
    assert!(project.sqlite("out.db").sql(ROWS) == server.sql(ROWS));
}
