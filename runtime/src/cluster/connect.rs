//! Connects the processes of a cluster, and checks that they mean to do the same run.
//!
//! timely's own way of connecting waits for ever, so it is given sockets that are ready.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Channel, Cluster, Socket};
use crate::error::{Error, Result, counted, excerpt};
use crate::run::Run;
use crate::run::flags::RunFlags;
use crate::semantics::clock;

const RETRY: Duration = Duration::from_millis(25);
/// How long a caller has to say who it is.
const GREETING_TIME: Duration = Duration::from_secs(2);

/// What a connection is for. The leader and a follower have all three, and other pairs the first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Purpose {
    #[default]
    Dataflow,
    Requests,
    Checkpoints,
}

/// The first line that each end of a connection sends.
#[derive(Clone, Serialize, Deserialize)]
struct Greeting {
    process: usize,
    build: String,
    /// Each flag that all must share, with its value.
    flags: Vec<(String, String)>,
    /// What the connection is for, as the calling end declares.
    #[serde(default)]
    purpose: Purpose,
}

/// One end of what joins the leader and a follower.
pub struct Link {
    /// The follower asks for input and hands in output, and the leader replies.
    pub requests: Channel,
    /// The follower says what it has saved, and the leader whether that counts.
    pub checkpoints: Channel,
}

pub struct Connections {
    /// For timely, a socket to each process but this one.
    pub dataflow: Vec<Option<Socket>>,
    /// The leader has one to each follower, in order, and a follower one to the leader.
    pub links: Vec<Link>,
}

impl Connections {
    pub fn none() -> Connections {
        Connections { dataflow: vec![None], links: Vec::new() }
    }
}

type Met = BTreeMap<(usize, Purpose), (Socket, Greeting)>;

fn shared_flags(flags: &RunFlags, hosts: usize, workers: usize) -> Vec<(String, String)> {
    let RunFlags { input, output, live, .. } = flags;
    let collections = Vec::from_iter(input.input.iter().map(|(collection, _)| collection));
    let mut shared = vec![
        ("--hosts", counted(hosts, "host")),
        ("--workers", workers.to_string()),
        ("--state", live.state.is_some().to_string()),
        ("--live", live.live.to_string()),
        ("--materialize", live.materialize.to_string()),
        ("--to", live.to.is_some().to_string()),
        ("--input", format!("{collections:?}")),
        ("--input-format, --date-order or --decimal-mark", format!("{:?}", input.files)),
        ("--replace", live.replace.to_string()),
        ("--commit-every", input.commit_every.map_or("none".into(), |count| count.to_string())),
        ("--rejects", input.rejects.is_some().to_string()),
        ("--now", input.now.map_or("none".into(), clock::to_rfc3339)),
        ("--name", format!("{:?}", BTreeSet::from_iter(&input.names))),
        ("--changes", output.changes.to_string()),
    ];
    if flags.has_leader() {
        // Only the leader's input is read, so another that a follower is given must not go unnoticed.
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        let files = Vec::from_iter(input.input.iter().map(|(_, path)| name(path)));
        shared.extend([
            ("--fixture", input.fixture.as_deref().map_or("none".into(), name)),
            ("--input", files.join(", ")),
            ("--out", output.out.is_some().to_string()),
            ("--sorted", output.is_sorted().to_string()),
        ]);
    }
    shared.into_iter().map(|(flag, value)| (flag.to_owned(), value)).collect()
}

impl Cluster {
    /// Each process calls those before it, and answers those after it.
    pub fn connect(&self, build: &str, run: &Run) -> Result<Connections> {
        let (hosts, has_leader) = (self.addresses.len(), run.flags.has_leader());
        let (flags, purpose) = (shared_flags(&run.flags, hosts, run.workers()), Purpose::Dataflow);
        let own = Greeting { process: self.process, build: build.to_owned(), flags, purpose };
        let (listener, mut met) = (self.listen()?, Met::new());
        let deadline = Instant::now() + self.timeout;
        let others = || (0..hosts).filter(|peer| *peer != self.process);
        let linked = || others().filter(|peer| has_leader && self.process.min(*peer) == 0);

        // A peer whose build or flags differ is reported only after meeting the rest, so that they
        // all hear of it.
        let wanted = Vec::from_iter(others().map(|peer| (peer, Purpose::Dataflow)));
        let outcome = self.meet(&wanted, (&listener, &own), deadline, &mut met);
        met.values().try_for_each(|(_, theirs)| self.compare(&own, theirs))?;
        outcome?;
        let of_link = |peer| [Purpose::Requests, Purpose::Checkpoints].map(|each| (peer, each));
        let wanted = Vec::from_iter(linked().flat_map(of_link));
        self.meet(&wanted, (&listener, &own), deadline + GREETING_TIME, &mut met)?;

        let mut take = |place| met.remove(&place).map(|(socket, _)| socket);
        let dataflow = (0..hosts).map(|peer| take((peer, Purpose::Dataflow))).collect();
        let link = |peer| {
            let [requests, checkpoints] = of_link(peer)
                .map(|place| Channel::new(take(place).expect("it was met"), self.lost(peer)));
            Link { requests, checkpoints }
        };
        Ok(Connections { dataflow, links: linked().map(link).collect() })
    }

    fn listen(&self) -> Result<TcpListener> {
        let own = &self.addresses[self.process];
        TcpListener::bind(own)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .map_err(|cause| {
                Error::io(format!("listen on {own}"), &cause)
                    .hint("--process must name this machine's line of the hosts file, with a port that is free")
            })
    }

    /// Adds the `wanted` connections to `met`.
    fn meet(
        &self,
        wanted: &[(usize, Purpose)],
        (listener, own): (&TcpListener, &Greeting),
        deadline: Instant,
        met: &mut Met,
    ) -> Result<()> {
        let mut has_met_stranger = false;
        while let Some(&(absent, purpose)) = wanted.iter().find(|each| !met.contains_key(each)) {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Err(self.absent(absent, has_met_stranger));
            }
            let (own, is_caller) = (Greeting { purpose, ..own.clone() }, absent < self.process);
            let greeted = match is_caller {
                true => call(&self.addresses[absent], left)
                    .and_then(|tcp| self.greet(tcp, true, &own, left)),
                false => listener
                    .accept()
                    .and_then(|(tcp, _)| self.greet(tcp, false, &own, GREETING_TIME)),
            };
            match greeted {
                Ok((socket, theirs)) => {
                    let purpose = if is_caller { purpose } else { theirs.purpose };
                    if theirs.process < self.addresses.len() && theirs.process != self.process {
                        met.insert((theirs.process, purpose), (socket, theirs));
                    }
                }
                // A caller that fails must not end the run, since anyone may be calling.
                Err(cause) => {
                    has_met_stranger |= cause.kind() == io::ErrorKind::InvalidData;
                    std::thread::sleep(RETRY);
                }
            }
        }
        Ok(())
    }

    fn absent(&self, process: usize, has_met_stranger: bool) -> Error {
        let (absent, seconds) = (self.describe(process), self.timeout.as_secs());
        match has_met_stranger {
            true => Error::new(format!(
                "{absent} did not join within {seconds} s, and a peer was refused for not having the same secret"
            ))
            .hint("give every process a copy of the same file, with --hosts-secret"),
            false => Error::new(format!("{absent} did not answer within {seconds} s")).hint(
                "start every process with the same hosts file, or allow longer with --hosts-timeout",
            ),
        }
    }

    /// Fails with `InvalidData` if the two ends differ in their secrets.
    fn greet(
        &self,
        tcp: TcpStream,
        is_caller: bool,
        own: &Greeting,
        patience: Duration,
    ) -> io::Result<(Socket, Greeting)> {
        let mut socket = Socket::new(tcp, self.tls.as_ref().map(|tls| (tls, is_caller)), patience)?;
        socket.write_all(format!("{}\n", serde_json::json!(own)).as_bytes())?;
        // A byte at a time, since what follows the line is for another reader.
        let mut line = Vec::new();
        BufReader::with_capacity(1, (&mut socket).take(1 << 20)).read_until(b'\n', &mut line)?;
        socket.wait_for_ever()?;
        Ok((socket, serde_json::from_slice(&line)?))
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

fn call(address: &str, within: Duration) -> io::Result<TcpStream> {
    let mut sockets =
        address.to_socket_addrs()?.map(|each| TcpStream::connect_timeout(&each, within));
    sockets.find(Result::is_ok).unwrap_or_else(|| Err(io::ErrorKind::ConnectionRefused.into()))
}
