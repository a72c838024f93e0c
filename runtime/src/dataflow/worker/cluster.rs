//! Connects the processes of a cluster, and checks that they mean to do the same run.
//!
//! timely's own way of connecting waits for ever, so it is given sockets that are ready.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

use crate::error::{Error, Result, counted, excerpt};
use crate::run::flags::{ClusterFlags, RunFlags};

const RETRY: Duration = Duration::from_millis(25);
/// How long a caller has to say who it is.
const GREETING_TIME: Duration = Duration::from_secs(2);
/// How long a host may be silent before it counts as gone.
const SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Cluster {
    pub addresses: Vec<String>,
    pub process: usize,
    timeout: Duration,
}

/// The first line that each end of a connection sends.
#[derive(Serialize, Deserialize)]
struct Greeting {
    process: usize,
    build: String,
    /// Each flag that all must share, with its value.
    flags: Vec<(String, String)>,
}

fn read_hosts(path: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| Error::io(format!("read `{}`", path.display()), &cause))?;
    let mut addresses = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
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

impl Cluster {
    pub fn new(flags: &ClusterFlags) -> Result<Option<Cluster>> {
        let (Some(path), Some(process)) = (&flags.hosts, flags.process) else { return Ok(None) };
        let addresses = read_hosts(path)?;
        if process >= addresses.len() {
            let listed = counted(addresses.len(), "host");
            return Err(Error::new(format!(
                "there is no process {process}: `{}` lists {listed}",
                path.display()
            ))
            .hint("--process counts from 0"));
        }
        let timeout = Duration::from_secs(flags.hosts_timeout.unwrap_or(20).into());
        Ok(Some(Cluster { addresses, process, timeout }))
    }

    fn describe(&self, process: usize) -> String {
        format!("process {process} at {}", self.addresses[process])
    }

    pub fn lost(&self, process: usize) -> Error {
        Error::new(format!("lost the connection to {}", self.describe(process)))
            .hint("it has stopped or cannot be reached; see its own messages, and start all the processes again")
    }

    fn greeting(&self, build: &str, flags: &RunFlags, workers: usize) -> Greeting {
        let RunFlags { input, output, .. } = flags;
        let inputs: Vec<_> = input.input.iter().map(|(collection, _)| collection).collect();
        let names = std::collections::BTreeSet::from_iter(&input.names);
        let flags = [
            ("--hosts", counted(self.addresses.len(), "host")),
            ("--workers", workers.to_string()),
            ("--input", format!("{inputs:?}")),
            ("--commit-every", input.commit_every.map_or("none".into(), |count| count.to_string())),
            ("--rejects", input.rejects.is_some().to_string()),
            ("--now", input.now.map_or("none".into(), crate::semantics::clock::to_rfc3339)),
            ("--name", format!("{names:?}")),
            ("--changes", output.changes.to_string()),
        ];
        let flags = flags.map(|(flag, value)| (flag.to_owned(), value)).into();
        Greeting { process: self.process, build: build.to_owned(), flags }
    }

    /// A socket to each other process. Each calls those before it, and answers those after it.
    pub fn connect(
        &self,
        build: &str,
        flags: &RunFlags,
        workers: usize,
    ) -> Result<Vec<Option<TcpStream>>> {
        let own = &self.addresses[self.process];
        let listener = TcpListener::bind(own)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .map_err(|cause| {
                Error::io(format!("listen on {own}"), &cause)
                    .hint("--process must name this machine's line of the hosts file, with a port that is free")
            })?;
        let (greeting, deadline) =
            (self.greeting(build, flags, workers), Instant::now() + self.timeout);
        let mut peers: Vec<Option<(TcpStream, Greeting)>> =
            self.addresses.iter().map(|_| None).collect();
        // One that differs is reported only after meeting the rest, so that they all hear of it.
        while let Some(absent) =
            (0..peers.len()).find(|peer| *peer != self.process && peers[*peer].is_none())
        {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                peers
                    .iter()
                    .flatten()
                    .try_for_each(|(_, theirs)| self.compare(&greeting, theirs))?;
                let (absent, seconds) = (self.describe(absent), self.timeout.as_secs());
                return Err(Error::new(format!("{absent} did not answer within {seconds} s"))
                    .hint("start every process with the same hosts file, or allow longer with --hosts-timeout"));
            }
            let met = match absent < self.process {
                true => call(&self.addresses[absent], left)
                    .and_then(|socket| greet(socket, &greeting, left)),
                false => listener
                    .accept()
                    .and_then(|(socket, _)| greet(socket, &greeting, GREETING_TIME)),
            };
            match met {
                Ok((socket, theirs))
                    if theirs.process < peers.len() && theirs.process != self.process =>
                {
                    let process = theirs.process;
                    peers[process] = Some((socket, theirs));
                }
                _ => std::thread::sleep(RETRY),
            }
        }
        peers.iter().flatten().try_for_each(|(_, theirs)| self.compare(&greeting, theirs))?;
        Ok(peers.into_iter().map(|peer| peer.map(|(socket, _)| socket)).collect())
    }

    fn compare(&self, own: &Greeting, theirs: &Greeting) -> Result<()> {
        let peer = self.describe(theirs.process);
        if own.build != theirs.build {
            return Err(Error::new(format!("{peer} runs another build")).hint(
                "build the pipeline once with `flowc build -o`, and copy that binary to every host",
            ));
        }
        match own.flags.iter().zip(&theirs.flags).find(|(own, theirs)| own != theirs) {
            None => Ok(()),
            Some(((flag, here), (_, there))) => Err(Error::new(format!(
                "{peer} differs in {flag}: {} there, {here} here",
                excerpt(there)
            ))
            .hint(format!("give every process the same {flag}"))),
        }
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

fn call(address: &str, within: Duration) -> io::Result<TcpStream> {
    let mut sockets =
        address.to_socket_addrs()?.map(|each| TcpStream::connect_timeout(&each, within));
    sockets.find(Result::is_ok).unwrap_or_else(|| Err(io::ErrorKind::ConnectionRefused.into()))
}

fn greet(
    mut socket: TcpStream,
    own: &Greeting,
    within: Duration,
) -> io::Result<(TcpStream, Greeting)> {
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(within))?;
    writeln!(socket, "{}", serde_json::to_string(own)?)?;
    // A byte at a time, since what follows the line is timely's.
    let mut line = String::new();
    BufReader::with_capacity(1, (&socket).take(1 << 20)).read_line(&mut line)?;
    socket.set_read_timeout(None)?;

    let probes = TcpKeepalive::new().with_time(SILENCE / 6).with_interval(SILENCE / 10);
    SockRef::from(&socket).set_tcp_keepalive(&probes)?;
    #[cfg(target_os = "linux")]
    SockRef::from(&socket).set_tcp_user_timeout(Some(SILENCE))?;
    Ok((socket, serde_json::from_str(&line)?))
}
