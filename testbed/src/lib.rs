//! Throwaway servers on loopback, and networks. Each is stopped, and its files removed, when it is dropped.

mod network;
mod postgresql;
mod python;

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rusqlite::types::ValueRef;

pub use network::Network;
pub use postgresql::Postgres;
pub use python::{ClickHouse, Snowflake, deno};

/// What every server here takes.
pub const PASSWORD: &str = "only-for-loopback";

/// Finds a server's programs, or installs them.
pub type Provider = fn() -> Result<PathBuf>;

/// Each by the word that is in the name of every test that needs it.
pub const SERVERS: [(&str, Provider); 5] = [
    ("postgres", Postgres::provide),
    ("clickhouse", ClickHouse::provide),
    ("snowflake", Snowflake::provide),
    ("deno", deno),
    ("namespaces", Network::provide),
];

pub trait Sql {
    /// Each row as text, with `|` between values and NULL as nothing.
    fn try_rows(&self, sql: &str) -> Result<Vec<String>>;

    /// The rows, one a line.
    #[track_caller]
    fn sql(&self, sql: &str) -> String {
        match self.try_rows(sql) {
            Ok(rows) => rows.join("\n"),
            Err(error) => panic!("{sql}: {error:#}"),
        }
    }
}

pub struct SqliteFile(pub PathBuf);

impl Sql for SqliteFile {
    fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        let connection = rusqlite::Connection::open(&self.0)?;
        let mut statement = connection.prepare(sql)?;
        let width = statement.column_count();
        let text = |value: ValueRef| match value {
            ValueRef::Null => String::new(),
            ValueRef::Integer(number) => number.to_string(),
            ValueRef::Real(number) => number.to_string(),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
        };
        let rows = statement.query_map([], |row| {
            Ok(Vec::from_iter((0..width).map(|at| text(row.get_ref_unwrap(at)))).join("|"))
        });
        Ok(rows?.collect::<Result<_, _>>()?)
    }
}

/// A process that is killed when it is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

/// It is below the ports that the system gives to clients, so it stays free while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let start = 10_000 + (std::process::id() % 100) as u16 * 200;
    let candidates = std::iter::repeat_with(|| start + TAKEN.fetch_add(1, Relaxed));
    candidates
        .take(1000)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("a free port")
}

/// Tries `attempt` until it works, for up to two minutes.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(error) if started.elapsed() > Duration::from_secs(120) => {
                bail!("still, after two minutes: {error:#}")
            }
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}

/// Gives its standard output.
fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let ended = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(
        ended.status.success(),
        "{name} ended with {}: {}",
        ended.status,
        String::from_utf8_lossy(&ended.stderr)
    );
    Ok(String::from_utf8_lossy(&ended.stdout).into())
}
