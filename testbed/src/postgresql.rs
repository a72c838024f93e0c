//! A temporary PostgreSQL cluster with `wal_level = logical`.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result};
use postgres::{Client, NoTls, SimpleQueryMessage};
use tempfile::TempDir;

use crate::{PASSWORD, Sql, free_port, install, run};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    programs: PathBuf,
    folder: TempDir,
    owner: Option<u32>,
    pub port: u16,
    /// Logging in takes longer than most queries.
    idle: Mutex<Option<Client>>,
}

fn find() -> Option<PathBuf> {
    let debian = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"));
    let on_path =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    on_path.into_iter().chain(debian).find(|folder| {
        ["initdb", "pg_ctl", "pgbench"].iter().all(|name| folder.join(name).exists())
    })
}

impl Postgres {
    pub fn provide() -> Result<PathBuf> {
        if find().is_none() {
            install("postgresql")
                .context("install PostgreSQL 13 or later, and put its `initdb` on PATH")?;
        }
        find().context("PostgreSQL's `initdb` is not on PATH")
    }

    /// Version 18 from conda-forge. It is not kept in `target`, which its user may be unable to reach.
    pub fn provide_18() -> Result<PathBuf> {
        let folder = std::env::temp_dir().join("flowc-postgres-18");
        if !folder.join("bin/initdb").exists() {
            run(Command::new("micromamba")
                .args(["create", "--yes", "--channel", "conda-forge", "postgresql=18", "--prefix"])
                .arg(&folder))
            .context("install micromamba, which fetches PostgreSQL 18")?;
        }
        Ok(folder.join("bin"))
    }

    pub fn new() -> Result<Postgres> {
        Postgres::of(
            find().context("PostgreSQL is not installed; `cargo xtask test --all` installs it")?,
        )
    }

    /// The version whose programs are in that folder.
    pub fn of(programs: PathBuf) -> Result<Postgres> {
        let folder = TempDir::with_prefix("flowc-postgres-")?;
        let owner = (folder.path().metadata()?.uid() == 0).then_some(NOBODY);
        std::os::unix::fs::chown(folder.path(), owner, owner)?;
        let server =
            Postgres { programs, folder, owner, port: free_port(), idle: Mutex::default() };
        server.put_file("password", PASSWORD)?;
        run(server.program("initdb").args([
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
            "--username=postgres",
            "--auth=scram-sha-256",
            "--pwfile=password",
            "data",
        ]))?;
        let settings = format!(
            "port = {}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical\n",
            server.port
        );
        server.put_file("data/postgresql.conf", &settings)?;
        server.start()?;
        Ok(server)
    }

    /// Writes a file that only the server can read, and gives its path.
    pub fn put_file(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text)?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        std::os::unix::fs::chown(&path, self.owner, self.owner)?;
        Ok(path)
    }

    /// One of PostgreSQL's programs, set to connect to this server.
    pub fn program(&self, name: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.current_dir(self.folder.path());
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &self.port.to_string()),
            ("PGUSER", "postgres"),
            ("PGPASSWORD", PASSWORD),
        ]);
        if let Some(owner) = self.owner {
            command.uid(owner).gid(owner);
        }
        command
    }

    pub fn start(&self) -> Result<()> {
        run(self.program("pg_ctl").args(["start", "--wait", "--pgdata=data", "--log=log"]))
            .map(drop)
    }

    /// `mode` is `fast`, or `immediate` for a crash.
    pub fn stop(&self, mode: &str) -> Result<()> {
        self.idle.lock().into_iter().for_each(|mut idle| *idle = None);
        run(self.program("pg_ctl").args(["stop", "--wait", "--pgdata=data", "--mode", mode]))
            .map(drop)
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::configure()
            .host("127.0.0.1")
            .port(self.port)
            .user("postgres")
            .password(PASSWORD)
            .connect(NoTls)?)
    }

    /// The `config` of a capture or a materialization.
    pub fn config(&self) -> serde_json::Value {
        serde_json::json!({"address": format!("127.0.0.1:{}", self.port), "user": "postgres", "password": PASSWORD})
    }
}

impl Sql for Postgres {
    fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        let text = |message| match message {
            SimpleQueryMessage::Row(row) => Some(
                Vec::from_iter((0..row.len()).map(|at| row.get(at).unwrap_or_default())).join("|"),
            ),
            _ => None,
        };
        let idle = self.idle.lock().ok().and_then(|mut idle| idle.take());
        let mut client = idle.map_or_else(|| self.client(), Ok)?;
        let rows = client.simple_query(sql);
        self.idle
            .lock()
            .into_iter()
            .zip([client])
            .for_each(|(mut idle, client)| *idle = Some(client));
        Ok(rows?.into_iter().filter_map(text).collect())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        drop(self.stop("immediate"));
    }
}
