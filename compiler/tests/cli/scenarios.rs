//! Captures random tables while their rows, their definitions and their publications change.
//!
//! After each run the copy equals the source, or the run has stopped and said how to go on. And flowc
//! never makes the source refuse an update. `cargo xtask scenarios` runs many.

use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::Duration;

use rand::prelude::*;
use serde_json::Value;
use testbed::{Postgres, Running, Sql, eventually};

use crate::Project;
use crate::capture::{ONCE, capturing};

/// Types, each with a value that depends on `{n}`.
const ODD_TYPES: [(&str, &str); 6] = [
    (
        "jsonb",
        "jsonb_build_object('wei', 123456789012345678901 + {n}, 'price', 1234567890123456.78)",
    ),
    ("int[]", "ARRAY[{n}, NULL]"),
    ("date", "DATE '2026-01-01' + {n}"),
    ("interval", "{n} * INTERVAL '1 hour'"),
    ("uuid", "md5({n}::text)::uuid"),
    ("feeling[]", "ARRAY[enum_first(NULL::mood)::feeling]"),
];

const WRITES: [&str; 12] = [
    "INSERT INTO t (id, n, big, felt, odd) SELECT {k}, {n}, {big}, enum_last(NULL::mood), {odd} \
     WHERE NOT EXISTS (SELECT FROM t WHERE id = {k})",
    "INSERT INTO t (id, n) SELECT max(id) + 1, {n} FROM t HAVING count(*) > 0",
    "UPDATE t SET n = {n} WHERE id % 2 = {k} % 2",
    "UPDATE t SET n = NULL, odd = {odd} WHERE id = {k}",
    "UPDATE t SET big = {big} WHERE id <= {k}",
    "UPDATE t SET id = id + 1",
    "UPDATE t SET id = 9 - id",
    "UPDATE t SET id = id + 100 WHERE id = {k} AND NOT EXISTS (SELECT FROM t WHERE id = {k} + 100)",
    "DELETE FROM t WHERE id = {k}",
    "SET CONSTRAINTS ALL DEFERRED; INSERT INTO t (id, n) VALUES ({k}, -7); \
     DELETE FROM t WHERE id = {k} AND n IS DISTINCT FROM -7; UPDATE t SET n = {n} WHERE n = -7",
    "BEGIN; DELETE FROM t; ROLLBACK",
    "TRUNCATE t; INSERT INTO t (id, n) VALUES ({k}, {n})",
];

/// In these, `{write}` stands for one of the writes.
const DISRUPTIONS: [&str; 20] = [
    "ALTER TABLE t ADD extra int DEFAULT {n}",
    "ALTER TABLE t DROP extra",
    "ALTER TABLE t ALTER n TYPE bigint USING n + 1",
    "ALTER TABLE t RENAME n TO renamed",
    "ALTER TABLE t RENAME TO away; UPDATE away SET n = {n}; ALTER TABLE away RENAME TO t",
    "ALTER TYPE mood RENAME VALUE 'glad' TO 'glad{n}'",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'sad{n}'",
    "ALTER TABLE t REPLICA IDENTITY FULL",
    "ALTER TABLE t REPLICA IDENTITY NOTHING",
    "ALTER TABLE low REPLICA IDENTITY DEFAULT",
    "TRUNCATE low",
    "ALTER TABLE t DETACH PARTITION low | UPDATE low SET n = {n} | ALTER TABLE t ATTACH \
     PARTITION low FOR VALUES FROM (MINVALUE) TO (5)",
    "ALTER TABLE t DETACH PARTITION high | DROP TABLE high | CREATE TABLE high PARTITION OF t DEFAULT | {write}",
    "CREATE TABLE fresh (LIKE t INCLUDING ALL); \
     INSERT INTO fresh SELECT * FROM t WHERE id <> {k}; DROP TABLE t; ALTER TABLE fresh RENAME TO t",
    "ALTER PUBLICATION {publication} DROP TABLE t | {write} | ALTER PUBLICATION {publication} ADD TABLE t",
    "ALTER PUBLICATION {publication} DROP TABLE t | {write}",
    "ALTER PUBLICATION {publication} SET (publish = 'insert') | {write} | ALTER PUBLICATION \
     {publication} SET (publish = 'insert, update, delete, truncate')",
    "DROP PUBLICATION {publication} | {write} | CREATE PUBLICATION {publication} FOR TABLE t",
    "DROP PUBLICATION {publication} | {write}",
    "VACUUM FULL t",
];

struct Scenario<'s> {
    server: &'s Postgres,
    rng: StdRng,
    odd: &'static str,
    publication: &'static str,
    /// All that has been done, to show if it fails.
    steps: Vec<String>,
    /// The table's owner has changed something since flowc last looked.
    is_disrupted: bool,
    stops: usize,
}

impl Scenario<'_> {
    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        *from.choose(&mut self.rng).unwrap()
    }

    /// Many statements do not fit the table at hand. But no publication of flowc's may refuse one.
    fn execute(&mut self, template: &str) {
        let template = template.replace("{write}", self.pick(&WRITES)).replace("{odd}", self.odd);
        let big = self.pick(&["'small'", "repeat(md5({n}::text), 200)"]);
        let [k, n] = [9, 100].map(|limit| self.rng.random_range(1..limit).to_string());
        let text = template
            .replace("{big}", big)
            .replace("{k}", &k)
            .replace("{n}", &n)
            .replace("{publication}", self.publication);
        for sql in text.split(" | ") {
            let refusal = self.server.try_rows(sql).err().map(|error| format!("{error:#}"));
            self.server.sql("ROLLBACK");
            self.steps.push(format!("{sql}; -- {}", refusal.as_deref().unwrap_or("done")));
            let may_refuse = self.is_disrupted || self.publication == "flow_publication";
            assert!(
                may_refuse || !refusal.is_some_and(|why| why.contains("replica identity")),
                "{}",
                self.steps.join("\n")
            );
        }
    }

    /// The catalog is that of a table with a primary key, whatever becomes of that.
    fn create(&mut self) -> Project {
        let (odd_type, odd) = self.pick(&ODD_TYPES);
        let is_partitioned = self.rng.random_bool(0.4);
        self.odd = odd;
        self.execute(&format!(
            "CREATE TYPE mood AS ENUM ('glad', 'sad'); CREATE DOMAIN feeling AS mood;
             CREATE TABLE t (id int CONSTRAINT by_id PRIMARY KEY, n int, big text, felt feeling, \
             odd {odd_type}){}; ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
            if is_partitioned { " PARTITION BY RANGE (id)" } else { "" }
        ));
        self.execute(
            "CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (5); \
             CREATE TABLE high PARTITION OF t DEFAULT",
        );
        let project = capturing(&self.server.config(), &["t"]);
        let key = self.pick(&[
            "",
            "",
            "",
            "ADD PRIMARY KEY (id) DEFERRABLE",
            "ADD PRIMARY KEY (id) DEFERRABLE INITIALLY DEFERRED",
            "ADD CONSTRAINT by_id UNIQUE (id)",
            "ALTER id SET NOT NULL",
        ]);
        if !key.is_empty() {
            self.execute(&format!("ALTER TABLE t DROP CONSTRAINT by_id; ALTER TABLE t {key}"));
        }
        let identity = self.pick(&[
            "DEFAULT",
            "DEFAULT",
            "FULL",
            "FULL",
            "FULL",
            "USING INDEX by_id",
            "NOTHING",
        ]);
        for table in
            self.pick(&[&["t"][..], &["t", "low", "high"], &["t", "low", "high"], &["low", "high"]])
        {
            self.execute(&format!("ALTER TABLE {table} REPLICA IDENTITY {identity}"));
        }
        self.execute(
            "INSERT INTO t SELECT id, id, {big}, 'glad', {odd} FROM generate_series(1, 7) AS id",
        );
        let theirs = self.pick(&[
            "",
            "",
            "",
            "FOR TABLE t",
            "FOR TABLE t WITH (publish_via_partition_root)",
            "FOR ALL TABLES",
        ]);
        if !theirs.is_empty() {
            self.publication = "flow_publication";
            self.execute(&format!("CREATE PUBLICATION flow_publication {theirs}"));
        }
        project
    }

    fn change(&mut self, pause: Duration) {
        for _ in 0..self.rng.random_range(1..5) {
            let disrupts = self.rng.random_bool(0.3);
            self.is_disrupted |= disrupts;
            let template = if disrupts { self.pick(&DISRUPTIONS) } else { self.pick(&WRITES) };
            self.execute(template);
            std::thread::sleep(pause.mul_f64(self.rng.random()));
        }
    }

    fn change_while_running(&mut self, project: &Project) {
        let mut running = Running(
            project.command(&ONCE.replace("--once", "")).stderr(Stdio::null()).spawn().unwrap(),
        );
        self.steps.push("-- a run starts".into());
        std::thread::sleep(Duration::from_millis(self.rng.random_range(50..400)));
        self.change(Duration::from_millis(100));
        let signal = self.pick(&["-TERM", "-KILL"]);
        Command::new("sh")
            .args(["-c", &format!("kill {signal} {}", running.0.id())])
            .status()
            .unwrap();
        self.steps.push(format!("-- it ends: {}", running.0.wait().unwrap()));
    }

    fn settle(&mut self, project: &Project) {
        let mut outcome = project.flowc(ONCE);
        self.steps.push(format!("-- a run ends with {}: {}", outcome.status, outcome.err));
        self.is_disrupted = false;
        self.execute("UPDATE t SET big = big WHERE false");
        if outcome.status != 0 {
            assert!(
                outcome.status == 1 && outcome.err.contains("help: "),
                "{}",
                self.steps.join("\n")
            );
            self.stops += 1;
            self.execute(
                "ALTER TABLE t RENAME renamed TO n | ALTER TABLE t REPLICA IDENTITY FULL | ALTER \
                 TABLE low REPLICA IDENTITY FULL | ALTER TABLE high REPLICA IDENTITY FULL",
            );
            outcome = project.flowc(&format!("{ONCE} --recapture"));
            assert_eq!(outcome.status, 0, "{}\n{}", self.steps.join("\n"), outcome.err);
        }
        let rows = |database: &dyn Sql, sql: &str| -> Vec<Value> {
            let mut rows: Vec<Value> = database
                .try_rows(sql)
                .unwrap()
                .iter()
                .map(|row| serde_json::from_str(row).unwrap())
                .collect();
            rows.iter_mut().for_each(|row| {
                row.as_object_mut()
                    .unwrap()
                    .retain(|name, value| name != "_meta" && !value.is_null())
            });
            rows
        };
        let source = rows(self.server, "SELECT to_jsonb(t) FROM t ORDER BY id");
        let copy = rows(&project.sqlite("out.db"), "SELECT flow_document FROM t ORDER BY id");
        let differing =
            (0..source.len().max(copy.len())).find(|at| source.get(*at) != copy.get(*at));
        let shown = differing
            .map(|at| [&source, &copy].map(|rows| rows.get(at).map(flowc_runtime::error::excerpt)));
        assert_eq!(shown, None, "{}\n{}", self.steps.join("\n"), outcome.err);
    }
}

/// Gives how many runs were compared, and how many of them had stopped first.
fn play(server: &Postgres, seed: u64) -> (usize, usize) {
    const ROUNDS: usize = 3;
    eventually(|| {
        server.try_rows("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    })
    .unwrap();
    server.sql(
        "DROP PUBLICATION IF EXISTS flow_publication, flowc_p_capture; \
         DROP SCHEMA public CASCADE; CREATE SCHEMA public",
    );
    let steps = vec![format!("-- seed {seed}")];
    let mut scenario = Scenario {
        server,
        rng: StdRng::seed_from_u64(seed),
        odd: "",
        publication: "flowc_p_capture",
        steps,
        is_disrupted: false,
        stops: 0,
    };
    let project = scenario.create();
    scenario.settle(&project);
    for _ in 0..ROUNDS {
        match scenario.rng.random_bool(0.3) {
            true => scenario.change_while_running(&project),
            false => scenario.change(Duration::ZERO),
        }
        scenario.settle(&project);
    }
    (ROUNDS + 1, scenario.stops)
}

fn seeds() -> Range<u64> {
    let given = std::env::var("FLOWC_SCENARIOS").unwrap_or("0..12".into());
    let (first, end) = given.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn postgres_scenarios_end_equal_to_the_source_or_stop() {
    let server = Postgres::new().unwrap();
    // Logging in would take most of the time.
    server.put_file("data/pg_hba.conf", "host all all 127.0.0.1/32 trust").unwrap();
    server.sql("ALTER SYSTEM SET fsync = off");
    server.sql("SELECT pg_reload_conf()");
    let (mut runs, mut stops, mut failed) = (0, 0, Vec::new());
    for seed in seeds() {
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| play(&server, seed))) {
            Ok(own) => (runs, stops) = (runs + own.0, stops + own.1),
            Err(_) => failed.push(seed),
        }
    }
    println!(
        "{} scenarios, {runs} runs compared, {stops} of them after a stop and --recapture",
        seeds().count()
    );
    assert!(failed.is_empty(), "the seeds {failed:?} failed");
    assert!(stops * 2 < runs, "{stops} of {runs} runs stopped");
}
