//! The processes of a run with `--hosts`, and the connections between them.
//!
//! In a plain replay all are alike: each reads the whole input and writes its share of the output.
//! A run with a state or connectors has a *leader*, process 0, which alone deals with the world
//! outside. The others are its *followers*, and only compute.

mod channel;
mod connect;
mod socket;

use std::fs::{File, TryLockError};
use std::net::ToSocketAddrs;
use std::path::Path;
use std::time::Duration;

pub use channel::{Channel, Followers};
pub use connect::{Connections, Link};
pub use socket::Socket;

use crate::error::{Error, Result, counted, excerpt};
use crate::run::Run;
use crate::run::connectors::TlsStarter;
use crate::run::flags::RunFlags;

/// Whoever can connect can test guesses of the secret at leisure.
const SHORTEST_SECRET: usize = 16;

#[derive(Clone)]
pub struct Cluster {
    addresses: Vec<String>,
    process: usize,
    timeout: Duration,
    tls: Option<TlsStarter>,
}

fn read_text(path: &Path) -> Result<String> {
    let read = |file| std::io::read_to_string(crate::input::decode(file));
    File::open(path)
        .and_then(read)
        .map_err(|cause| Error::io(format!("read `{}`", path.display()), &cause))
}

fn read_secret(path: &Path) -> Result<String> {
    let (secret, shown) = (read_text(path)?.trim().to_owned(), path.display());
    if secret.len() < SHORTEST_SECRET {
        let message = format!("the secret in `{shown}` has under {SHORTEST_SECRET} characters");
        return Err(Error::new(message)
            .hint("make one with `openssl rand -hex 32`, and copy the file to every host"));
    }
    Ok(secret)
}

fn read_hosts(path: &Path) -> Result<Vec<String>> {
    let mut addresses = Vec::new();
    for (number, line) in (1..).zip(read_text(path)?.lines()) {
        let address = line.split('#').next().unwrap_or_default().trim().to_owned();
        let has_port = |(host, port): (&str, &str)| {
            !host.is_empty() && port.parse().is_ok_and(|port: u16| port > 0)
        };
        let fault = match address.rsplit_once(':').is_some_and(has_port) {
            _ if address.is_empty() => continue,
            false => "is not HOST:PORT",
            true if addresses.contains(&address) => "is listed twice",
            true => {
                addresses.push(address);
                continue;
            }
        };
        return Err(Error::new(format!("`{}` {fault}", excerpt(address)))
            .at(format_args!("{}:{number}", path.display()))
            .hint("give each process an address of its own, one a line, such as 10.0.0.1:2101"));
    }
    Ok(addresses)
}

fn is_loopback(address: &str) -> bool {
    address.to_socket_addrs().is_ok_and(|mut all| all.all(|each| each.ip().is_loopback()))
}

impl Cluster {
    pub fn new(run: &Run) -> Result<Option<Cluster>> {
        let flags = &run.flags.cluster;
        let (Some(path), Some(process)) = (&flags.hosts, flags.process) else { return Ok(None) };
        let (addresses, shown) = (read_hosts(path)?, path.display());
        if process >= addresses.len() {
            let listed = counted(addresses.len(), "host");
            return Err(Error::new(format!(
                "there is no process {process}: `{shown}` lists {listed}"
            ))
            .hint("--process counts from 0"));
        }
        let secret = flags.hosts_secret.as_deref().map(read_secret).transpose()?;
        if run.flags.has_leader()
            && secret.is_none()
            && let Some(open) = addresses.iter().find(|address| !is_loopback(address))
        {
            return Err(Error::new(format!(
                "`{shown}` lists {}, but without a secret a run with state or connectors listens only on loopback",
                excerpt(open)
            ))
            .hint("make one with `openssl rand -hex 32 > secret`, and give every process --hosts-secret secret"));
        }
        let timeout = Duration::from_secs(flags.hosts_timeout.unwrap_or(20).into());
        let tls = secret.as_deref().map(run.connectors.tls).transpose()?;
        Ok(Some(Cluster { addresses, process, timeout, tls }))
    }

    fn describe(&self, process: usize) -> String {
        format!("process {process} at {}", self.addresses[process])
    }

    pub fn lost(&self, process: usize) -> Error {
        Error::new(format!("lost the connection to {}", self.describe(process)))
            .hint("it has stopped or cannot be reached; see its own messages, and start all the processes again")
    }
}

/// Locks the places that this process writes to, so that a peer given the same ones cannot
/// overwrite its share.
pub fn claim_outputs(flags: &RunFlags) -> Result<Vec<File>> {
    let mut locks = Vec::new();
    for (flag, path) in [("--out", &flags.output.out), ("--rejects", &flags.input.rejects)] {
        let Some(path) = path.as_ref().filter(|path| path.is_dir() || path.is_file()) else {
            continue;
        };
        let Ok(file) = File::open(path) else { continue };
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::new(format!(
                "another process is writing its share to `{}`",
                path.display()
            ))
            .hint(format!("give each process its own {flag}")));
        }
        locks.push(file);
    }
    Ok(locks)
}
