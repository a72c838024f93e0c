//! Kills flowc and restarts its servers under a random workload, and then compares every table
//! with the same query on the source. Some of its runs are of several processes.
//! `FLOWC_KILLS` sets how often.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use rand::prelude::*;
use serde_json::json;
use testbed::{ClickHouse, Postgres, Running, Sql, eventually};

use crate::capture::capturing;
use crate::destinations::materialization;
use crate::followers::list_hosts;
use crate::live::comes_to;

const SCHEMA: &str = "
    CREATE TABLE accounts (id int PRIMARY KEY, name text NOT NULL, balance int NOT NULL);
    CREATE TABLE payments (id int PRIMARY KEY, account int NOT NULL, cents int NOT NULL);
    CREATE TABLE clicks (n int NOT NULL);
    ALTER TABLE clicks REPLICA IDENTITY FULL;
    INSERT INTO accounts SELECT id, 'a' || id, 0 FROM generate_series(0, 49) AS id;
    INSERT INTO payments SELECT id, id % 50, id % 997 FROM generate_series(0, 2999) AS id;";

const DERIVATIONS: &str = r#"
import: [flow.yaml]
collections:
  p/totals:
    key: [/id]
    schema: &sums
      type: object
      reduce: { strategy: merge }
      properties: { id: { type: integer }, cents: { type: integer, reduce: { strategy: sum } }, most: { type: integer, reduce: { strategy: maximize } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: p/payments, shuffle: any, lambda: "SELECT $account AS id, $cents, $cents AS most;" }]
  p/named:
    key: [/id]
    schema: { type: object, properties: { id: { type: integer }, name: { type: string } } }
    derive:
      using: { sqlite: { migrations: ["CREATE TABLE names (id INTEGER PRIMARY KEY, name TEXT);"] } }
      transforms:
        - { name: accounts, source: p/accounts, shuffle: { key: [/id] }, lambda: "INSERT OR REPLACE INTO names VALUES ($id, $name);" }
        - { name: payments, source: p/payments, shuffle: { key: [/account] }, lambda: "SELECT $id, name FROM names WHERE id = $account AND $cents > 500;" }
  p/clicked:
    key: [/id]
    schema: *sums
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: p/clicks, shuffle: any, lambda: "SELECT $n % 5 AS id, $n AS cents;" }]
  p/balance:
    key: [/id]
    schema: *sums
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: p/accounts, shuffle: any, lambda: "SELECT 0 AS id, $balance AS cents;" }]
"#;

/// A table, its columns, and what it should hold.
const TABLES: [(&str, &str, &str); 4] = [
    ("payments", "id, account, cents", "SELECT id, account, cents FROM payments"),
    (
        "totals",
        "id, cents, most",
        "SELECT account, sum(cents), max(cents) FROM payments GROUP BY 1",
    ),
    (
        "named",
        "id, name",
        "SELECT p.id, name FROM payments AS p JOIN accounts AS a ON a.id = account WHERE cents > 500",
    ),
    ("clicked", "id, cents", "SELECT n % 5, sum(n) FROM clicks GROUP BY 1"),
];

/// Transfers keep the sum of the balances at zero.
fn transaction(rng: &mut StdRng) -> String {
    let mut statement = || {
        let [id, other, account, to, cents] =
            [4000, 4000, 50, 50, 1000].map(|limit| rng.random_range(0..limit));
        match rng.random_range(0..3000) {
            0 => "TRUNCATE payments;".into(),
            1..900 => format!(
                "INSERT INTO payments VALUES ({id}, {account}, {cents}) ON CONFLICT (id) DO UPDATE SET cents = {cents};"
            ),
            900..1300 => format!(
                "UPDATE payments SET account = {account} WHERE id BETWEEN {id} AND {id} + 5;"
            ),
            1300..1700 => format!("DELETE FROM payments WHERE id = {id};"),
            1700..1900 => format!(
                "UPDATE payments SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM \
                 payments WHERE id = {other});"
            ),
            1900..2000 => format!("UPDATE accounts SET name = 'n{cents}' WHERE id = {account};"),
            2000..2500 => format!("INSERT INTO clicks VALUES ({cents});"),
            _ => format!(
                "UPDATE accounts SET balance = balance - {cents} WHERE id = {account}; \
                 UPDATE accounts SET balance = balance + {cents} WHERE id = {to};"
            ),
        }
    };
    (0..4).map(|_| statement()).collect()
}

fn keep_changing(source: &Postgres, stop: &AtomicBool) {
    let mut rng = StdRng::seed_from_u64(1);
    while !stop.load(Relaxed) {
        let Ok(mut client) = source.client() else {
            std::thread::sleep(Duration::from_millis(50));
            continue;
        };
        while !stop.load(Relaxed) && client.batch_execute(&transaction(&mut rng)).is_ok() {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Applies the list of changes to the totals. It panics if one is missing, or is there twice.
fn totals_after_changes(database: &dyn Sql, schema: &str) -> anyhow::Result<String> {
    let columns = r#""_meta/op", id, cents, most"#;
    let query = format!("SELECT {columns} FROM {schema}totals_changes ORDER BY flowc_version");
    let mut totals = BTreeMap::new();
    for change in database.try_rows(&query)? {
        let (op, row) = change.split_once('|').unwrap();
        let id: u32 = row.split('|').next().unwrap().parse().unwrap();
        let before = if op == "d" { totals.remove(&id) } else { totals.insert(id, row.to_owned()) };
        let follows = before.is_none() == (op == "c") && before.as_deref() != Some(row);
        assert!(follows, "{change} after {before:?}");
    }
    Ok(Vec::from_iter(totals.into_values()).join("\n"))
}

struct StopOnDrop<'s>(&'s AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn postgres_sqlite_and_clickhouse_end_equal_to_the_source() {
    let kills = std::env::var("FLOWC_KILLS").map_or(8, |kills| kills.parse().unwrap());
    let (source, postgres, mut clickhouse) =
        (Postgres::new().unwrap(), Postgres::new().unwrap(), ClickHouse::new().unwrap());
    source.sql(SCHEMA);
    let project = capturing(&source.config(), &["accounts", "payments", "clicks"]);
    let standard = TABLES
        .map(|(table, ..)| json!({"source": format!("p/{table}"), "resource": {"table": table}}));
    let deltas = ["totals", "balance"].map(|table| json!({"source": format!("p/{table}"), "resource": {"table": format!("{table}_changes"), "delta_updates": true}}));
    let task = |connector, config| {
        materialization(connector, &config, json!([&standard[..], &deltas].concat()))
    };
    let tasks = json!({"p/postgres": task("postgres", postgres.config()), "p/clickhouse": task("clickhouse", clickhouse.config()), "p/sqlite": task("sqlite", json!({}))});
    project.write("all.yaml", format!("{DERIVATIONS}materializations: {tasks}"));
    project.ok("build all.yaml -o pipeline");
    let start = |processes: usize| {
        list_hosts(&project, processes);
        let start_one = |process: usize| {
            let mut command = std::process::Command::new(project.path("pipeline"));
            let flags = "--live --to out.db --workers 2 --source all.yaml --checkpoint-every 0";
            command.args(flags.split(' ')).arg(format!("--state=state{process}"));
            if processes > 1 {
                command.args(["--hosts=hosts".into(), format!("--process={process}")]);
            }
            Running(command.current_dir(project.path("")).spawn().unwrap())
        };
        Vec::from_iter((0..processes).map(start_one))
    };
    let all_run =
        |all: &mut [Running]| all.iter_mut().all(|one| one.0.try_wait().unwrap().is_none());

    let (stop, mut rng) = (AtomicBool::new(false), StdRng::seed_from_u64(2));
    let mut running = std::thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        scope.spawn(|| keep_changing(&source, &stop));
        let mut running = start(1);
        for round in 0..kills {
            let mut pause =
                |longest| std::thread::sleep(Duration::from_millis(rng.random_range(0..longest)));
            pause(1500);
            match round % 8 {
                2 | 5 => source
                    .stop(if round % 8 == 2 { "immediate" } else { "fast" })
                    .and_then(|()| source.start())
                    .unwrap(),
                3 => postgres.stop("immediate").and_then(|()| postgres.start()).unwrap(),
                6 => {
                    clickhouse.kill();
                    clickhouse.start().unwrap();
                }
                _ => {}
            }
            pause(1500);
            assert!(all_run(&mut running), "it ended by itself in round {round}");
            running.shuffle(&mut rng);
            drop(running);
            running = start([1, 1, 1, 3, 3, 1, 2, 2][round % 8]);
        }
        running
    });

    let destinations: [(&dyn Sql, _, _); 3] = [
        (&postgres, "", ""),
        (&project.sqlite("out.db"), "", ""),
        (&clickhouse, "flow.", " FINAL"),
    ];
    for (database, schema, last) in destinations {
        for (table, columns, query) in TABLES {
            comes_to(
                database,
                &format!("SELECT {columns} FROM {schema}{table}{last} ORDER BY id"),
                &source.sql(&format!("{query} ORDER BY 1")),
            );
        }
        // ClickHouse has no transactions, so its lists of changes can lag behind the tables above.
        let totals = source.sql(&format!("{} ORDER BY 1", TABLES[1].2));
        eventually(|| {
            let listed = totals_after_changes(database, schema)?;
            ensure!(listed == totals, "the changes lead to\n{listed}\nand not\n{totals}");
            Ok(())
        })
        .unwrap();
        // The balance never moves, unless a transaction was split.
        comes_to(
            database,
            &format!("SELECT \"_meta/op\", cents FROM {schema}balance_changes"),
            "c|0",
        );
    }
    assert!(all_run(&mut running));
    // A signal to any process stops them all.
    let signal = format!("kill -TERM {}", running.last().unwrap().0.id());
    std::process::Command::new("sh").args(["-c", &signal]).status().unwrap();
    assert!(running.iter_mut().all(|one| one.0.wait().unwrap().success()));
    eprintln!("{kills} kills, {} clicks", source.sql("SELECT count(*) FROM clicks"));
}
