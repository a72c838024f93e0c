//! Throwaway servers on loopback, and networks. Each is stopped, and its files removed, when it is dropped.

mod network;
mod pgbouncer;
mod postgresql;
mod python;

use std::ffi::OsStr;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rusqlite::types::ValueRef;

pub use network::Network;
pub use pgbouncer::PgBouncer;
pub use postgresql::Postgres;
pub use python::{ClickHouse, DuckDb, Snowflake, deno};

/// The password of every server here.
pub const PASSWORD: &str = "only-for-loopback";

/// Finds a server's programs, or installs them.
pub type Provider = fn() -> Result<PathBuf>;

/// Each server with its provider. A test that needs a server has the server's word in its name.
pub const SERVERS: [(&str, Provider); 8] = [
    ("postgres", Postgres::provide),
    ("clickhouse", ClickHouse::provide),
    ("snowflake", Snowflake::provide),
    ("postgres18", Postgres::provide_18),
    ("pgbouncer", PgBouncer::provide),
    ("duckdb", DuckDb::provide),
    ("deno", deno),
    ("namespaces", Network::provide),
];

/// The cache in which tests build their pipelines.
///
/// Building is most of what a test costs. So this folder has settings for cargo that optimise the
/// runtime only lightly, and generated code not at all.
pub fn quick_cache() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/test-cache");
        std::fs::create_dir_all(folder.join(".cargo")).expect("a folder in `target`");
        let settings = tempfile::NamedTempFile::new_in(&folder).expect("a temporary file");
        std::fs::write(&settings, include_str!("../quick-builds.toml")).expect("room on the disk");
        settings.persist(folder.join(".cargo/config.toml")).expect("a file in `target`");
        folder
    });
    &FOLDER
}

/// The variables that have flowc use that cache, and keep all of it.
pub fn cache_settings() -> [(&'static str, &'static OsStr); 2] {
    [("FLOWC_CACHE", quick_cache().as_os_str()), ("FLOWC_CACHE_LIMIT", OsStr::new("1TiB"))]
}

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

/// Finds a free port below those that the system gives to clients, so that it stays free while its
/// server restarts.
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

/// Installs one of Debian's packages.
fn install(package: &str) -> Result<()> {
    let apt = || {
        let mut command = Command::new("apt-get");
        command.arg("-qy").env("DEBIAN_FRONTEND", "noninteractive");
        command
    };
    run(apt().arg("update")).and_then(|_| run(apt().args(["install", package]))).map(drop)
}

/// Starts a server, and waits until it listens.
fn serve(command: &mut Command, port: u16) -> Result<Running> {
    let mut running = Running(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    let listens = eventually(|| {
        Ok(running.0.try_wait()?.is_none()
            && TcpStream::connect(("127.0.0.1", port)).map(|_| true)?)
    })?;
    ensure!(listens, "{command:?} ended at once; run it to see why");
    Ok(running)
}

/// Runs `command`, and returns its standard output.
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
