//! PgBouncer in front of a PostgreSQL, pooling by transaction.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{PASSWORD, Postgres, Running, free_port, install, serve};

pub struct PgBouncer {
    _running: Running,
    pub port: u16,
}

fn find() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("pgbouncer")).find(|program| program.exists())
}

impl PgBouncer {
    pub fn provide() -> Result<PathBuf> {
        find().map_or_else(|| install("pgbouncer"), |_| Ok(())).context("install PgBouncer")?;
        find().context("`pgbouncer` is not on PATH")
    }

    /// Each transaction gets a connection that has forgotten all of the one before.
    pub fn new(server: &Postgres) -> Result<PgBouncer> {
        let port = free_port();
        server.put_file("users", &format!("\"postgres\" \"{PASSWORD}\"\n"))?;
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n\
             pool_mode = transaction\nserver_reset_query_always = 1\n",
            server.port
        );
        let settings = server.put_file("pgbouncer.ini", &settings)?;
        let running = serve(server.program(PgBouncer::provide()?).arg(settings), port)?;
        Ok(PgBouncer { _running: running, port })
    }
}
