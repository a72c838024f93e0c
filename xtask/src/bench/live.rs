//! The benchmark of a live run: PostgreSQL under pgbench, to each destination that is the real thing.

use std::fmt::Write;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{ClickHouse, PASSWORD, Postgres, Running, Sql, SqliteFile, eventually};

use super::contenders::with;
use super::measure::{Cost, once, quantile, race};
use super::report::{machine, rounded, times};

const ROWS: u32 = 1_000_000;
/// How many rows are updated while flowc is stopped, a thousand to a transaction.
const BACKLOG: u32 = 500_000;
const PGBENCH_SECONDS: u32 = 30;
const TABLES: [&str; 4] = ["accounts", "balances", "turnover", "probes"];

struct Destination<'d> {
    label: &'static str,
    connector: &'static str,
    config: Value,
    database: &'d dyn Sql,
    /// What a query puts before and after a table's name.
    around: (&'static str, &'static str),
}

pub fn table() -> Result<String> {
    testbed::SERVERS[..2].iter().try_for_each(|(_, provide)| provide().map(drop))?;
    let (postgres, clickhouse, folder) = (Postgres::new()?, ClickHouse::new()?, TempDir::new()?);
    let sqlite = SqliteFile(folder.path().join("out.db"));
    let destinations = [
        Destination {
            label: "SQLite",
            connector: "sqlite",
            config: json!({}),
            database: &sqlite,
            around: ("", ""),
        },
        Destination {
            label: "PostgreSQL",
            connector: "postgres",
            config: postgres.config(),
            database: &postgres,
            around: ("", ""),
        },
        Destination {
            label: "ClickHouse",
            connector: "clickhouse",
            config: clickhouse.config(),
            database: &clickhouse,
            around: ("flow.", " FINAL"),
        },
    ];
    let mut text = format!(
        "PostgreSQL {}; {}, shared by flowc, the servers and pgbench.\n\n",
        postgres.sql("SELECT split_part(version(), ' ', 2)"),
        machine()
    );
    text += "| Destination | Snapshot, rows/s | Against `COPY` | Backlog, events/s | Against `pg_recvlogical` | Restart | Lag when quiet | \
        pgbench, transactions/s | Lag under pgbench | Peak memory \
        |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n";
    for destination in &destinations {
        eprintln!("timing a live run to {}", destination.label);
        writeln!(
            text,
            "| {} | {} |",
            destination.label,
            measure(destination, &folder)?.join(" | ")
        )?;
    }
    Ok(text)
}

fn measure(destination: &Destination, folder: &TempDir) -> Result<[String; 9]> {
    let source = Postgres::new()?;
    once(
        source.program("pgbench").args([
            "--initialize",
            "--quiet",
            &format!("--scale={}", ROWS / 100_000),
        ]),
        None,
    )?;
    source.try_rows(
        "ALTER TABLE pgbench_history REPLICA IDENTITY FULL; \
         CREATE TABLE probes (aid int PRIMARY KEY); CHECKPOINT",
    )?;
    let binary = build(destination, &source, folder)?;
    let pipeline = |flags: &[&str]| {
        let mut command = Command::new(&binary);
        command
            .args(["--live", "--source", "flow.yaml", "--state", destination.connector])
            .args(flags);
        command.current_dir(folder).env("FLOWC_SECRET_PGBENCH_CAPTURE", PASSWORD);
        command
    };
    let copying = ["--command", "COPY pgbench_accounts TO STDOUT"];
    let [copy] = race(3, [with(source.program("psql"), copying)])?;
    let snapshot = once(&mut pipeline(&["--once"]), None)?;
    let restart = once(&mut pipeline(&["--once"]), None)?;
    let mut client = source.client()?;
    source.try_rows("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')")?;
    for first in (0..BACKLOG).step_by(1000) {
        client.batch_execute(&format!(
            "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid > {first} AND aid <= \
             {first} + 1000"
        ))?;
    }
    let drain = drain(&source)?;
    let backlog = once(&mut pipeline(&["--once"]), None)?;
    let backlog = Cost { seconds: backlog.seconds - restart.seconds, ..backlog };

    let _running = Running(pipeline(&[]).spawn()?);
    let (mut number, (before, after)) = (0, destination.around);
    let mut probe = || -> Result<f64> {
        std::thread::sleep(Duration::from_millis(rand::random_range(0..200)));
        number += 1;
        client.batch_execute(&format!("INSERT INTO probes VALUES ({number})"))?;
        let committed = Instant::now();
        eventually(|| {
            destination
                .database
                .try_rows(&format!("SELECT aid FROM {before}probes WHERE aid = {number}"))?
                .pop()
                .context("the probe has not come")
        })?;
        Ok(committed.elapsed().as_secs_f64())
    };
    probe()?;
    let quiet = (0..50).map(|_| probe()).collect::<Result<Vec<_>>>()?;
    let mut pgbench = source
        .program("pgbench")
        .args(["--no-vacuum", "--client=4", &format!("--time={PGBENCH_SECONDS}")])
        .stdout(Stdio::null())
        .spawn()?;
    let mut busy = Vec::new();
    while pgbench.try_wait()?.is_none() {
        busy.push(probe()?);
    }
    probe()?;

    for (table, query) in [
        ("balances", "SELECT bid, sum(abalance) FROM pgbench_accounts"),
        ("turnover", "SELECT tid, sum(abs(delta)) FROM pgbench_history"),
    ] {
        let written = destination
            .database
            .try_rows(&format!("SELECT id, total FROM {before}{table}{after} ORDER BY id"))?;
        ensure!(
            written == source.try_rows(&format!("{query} GROUP BY 1 ORDER BY 1"))?,
            "`{table}` differs from the source"
        );
    }
    let rate =
        |count: f64, seconds: f64| format!("{:.0}", (count / seconds / 100.0).round() * 100.0);
    let lag = |seconds: &[f64]| {
        let [median, worst] =
            [0.5, 0.99].map(|share| quantile(seconds.iter().copied(), share) * 1e3);
        format!("{median:.0} ms ({worst:.0})")
    };
    Ok([
        rate(ROWS.into(), snapshot.seconds),
        format!("{} its {} s", times(snapshot, copy), rounded(copy.seconds)),
        rate(BACKLOG.into(), backlog.seconds),
        format!("{} its {} s", times(backlog, drain), rounded(drain.seconds)),
        format!("{} s", rounded(restart.seconds)),
        lag(&quiet),
        rate(source.sql("SELECT count(*) FROM pgbench_history").parse()?, PGBENCH_SECONDS.into()),
        lag(&busy),
        format!("{:.0} MB", snapshot.megabytes.max(backlog.megabytes)),
    ])
}

/// Has `pg_recvlogical` read all that the slot `peer` has, and drops that.
fn drain(source: &Postgres) -> Result<Cost> {
    let (end, publication) = (
        source.sql("SELECT pg_current_wal_lsn()"),
        source.sql("SELECT pubname FROM pg_publication"),
    );
    let mut peer = source.program("pg_recvlogical");
    peer.args(["--dbname=postgres", "--slot=peer", "--start", "--no-loop", "--file=-"]);
    peer.args(["--option=proto_version=1", &format!("--option=publication_names={publication}")]);
    let cost = once(peer.args(["--endpos", &end]), None)?;
    eventually(|| source.try_rows("SELECT pg_drop_replication_slot('peer')")).map(|_| cost)
}

fn build(
    destination: &Destination,
    source: &Postgres,
    folder: &TempDir,
) -> Result<std::path::PathBuf> {
    let bindings = TABLES
        .map(|table| json!({"source": format!("pgbench/{table}"), "resource": {"table": table}}));
    let connector = json!({"image": format!("materialize-{}", destination.connector), "config": destination.config});
    let tasks = json!({"pgbench/to": {"endpoint": {"connector": connector}, "bindings": bindings}});
    let catalog = include_str!("../../bench/pgbench.flow.yaml")
        .replace("localhost:5432", &format!("127.0.0.1:{}", source.port));
    fs::write(folder.path().join("flow.yaml"), format!("{catalog}materializations: {tasks}\n"))?;
    fs::write(
        folder.path().join("flowc.toml"),
        "[materializations.\"pgbench/to\"]\nfile = \"out.db\"\n",
    )?;
    crate::run(
        crate::flowc().args(["build", "-o", "pipeline"]).current_dir(folder).stdout(Stdio::null()),
    )?;
    Ok(folder.path().join("pipeline"))
}
