//! `flowc status`: how far a state's sources and destinations have got.

use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::DecimalBytes;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::run::watch::status::{PERIOD, PeerPulse, Pulse, ask};
use crate::semantics::clock::{self, Clock, TICKS_PER_SECOND};
use crate::state::State;
use crate::state::store::is_in_use;

/// How long `--wait` gives a run to start, unless it has a timeout.
const START_TIME: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct Status {
    format: i64,
    running: bool,
    commit: u64,
    caught_up: bool,
    lag_seconds: f64,
    input_bytes: u64,
    sources: Vec<Peer>,
    destinations: Vec<Peer>,
    checkpoint: Option<Checkpoint>,
    /// As of the checkpoint.
    collections: Vec<Collection>,
}

#[derive(Serialize)]
struct Peer {
    name: String,
    /// `None` while no run has tried it.
    reachable: Option<bool>,
    down_since: Option<String>,
    caught_up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    slot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    commit: Option<u64>,
}

#[derive(Serialize)]
struct Checkpoint {
    commit: u64,
    time: String,
    bytes: u64,
}

#[derive(Serialize)]
struct Collection {
    name: String,
    bytes: u64,
}

fn to_second(time: Clock) -> String {
    clock::to_rfc3339(time - time % TICKS_PER_SECOND)
}

impl Peer {
    fn new(name: &str, pulse: PeerPulse, caught_up: bool) -> Peer {
        let (name, down_since) = (name.to_owned(), pulse.down_since.map(to_second));
        Peer { name, reachable: pulse.is_up, down_since, caught_up, slot: None, commit: None }
    }
}

pub fn status(folder: &Path) -> Result<Status> {
    let (state, running) = (State::open_to_read(folder)?.demand_whole()?, is_in_use(folder));
    let (mut pulse, head) =
        (running.then(|| Pulse::read(folder)).flatten().unwrap_or_default(), &state.head);
    for (name, _) in state.captures().filter(|_| !running) {
        pulse.captures.entry(name.clone()).or_default();
    }
    for name in state.last_run().destinations.into_iter().filter(|_| !running) {
        pulse
            .destinations
            .insert(name, PeerPulse { commit: head.delivered, ..PeerPulse::default() });
    }
    let source = |(name, own): (&String, &PeerPulse)| {
        let checkpoint = state.captures().find(|(known, _)| *known == name);
        Peer {
            slot: checkpoint.and_then(|(_, note)| Some(note["slot"].as_str()?.to_owned())),
            ..Peer::new(name, *own, own.is_up == Some(true) && own.delivered_to.is_some())
        }
    };
    let destination = |(name, own): (&String, &PeerPulse)| Peer {
        commit: Some(own.commit),
        ..Peer::new(name, *own, own.commit >= head.commit)
    };
    let sources: Vec<_> = pulse.captures.iter().map(source).collect();
    let destinations: Vec<_> = pulse.destinations.iter().map(destination).collect();
    let record = state.checkpoints.current.as_ref();
    let lag = pulse.behind_since.map_or(0, |since| (clock::wall() - since).max(0));
    Ok(Status {
        format: state.store.format(),
        running,
        commit: head.commit,
        caught_up: (!running || !sources.is_empty())
            && sources.iter().chain(&destinations).all(|peer| peer.caught_up),
        lag_seconds: lag as f64 / TICKS_PER_SECOND as f64,
        input_bytes: head.bytes,
        sources,
        destinations,
        checkpoint: record.map(|record| Checkpoint {
            commit: record.commit,
            time: to_second(record.time),
            bytes: record.bytes(),
        }),
        collections: Vec::from_iter(
            record
                .iter()
                .flat_map(|record| &record.sizes)
                .map(|(name, bytes)| Collection { name: name.clone(), bytes: *bytes }),
        ),
    })
}

/// Returns once every destination has all that the sources have committed by now. A run on files
/// has that when it ends.
pub fn wait(folder: &Path, timeout: Option<Duration>) -> Result<()> {
    let (now, started, mut has_asked) = (clock::wall(), Instant::now(), false);
    let (shown, mut last_seen) = (folder.display(), started);
    loop {
        if is_in_use(folder) {
            last_seen = Instant::now();
            if !std::mem::replace(&mut has_asked, true) {
                ask(folder).map_err(|cause| Error::io(format!("write to `{shown}`"), &cause))?;
            }
            let captures = Pulse::read(folder).unwrap_or_default().captures;
            if captures.values().map(|each| each.delivered_to).min().flatten() >= Some(now) {
                return Ok(());
            }
        } else if status(folder).is_ok_and(|found| found.caught_up && found.commit > 0) {
            return Ok(());
        } else if timeout.is_none() && last_seen.elapsed() > START_TIME {
            status(folder)?;
            return Err(Error::new(format!(
                "no run has the state in `{shown}` open, so it will not catch up"
            ))
            .hint("start the run first, or wait longer for it with --timeout"));
        }
        if let Some(timeout) = timeout.filter(|timeout| started.elapsed() > *timeout) {
            return Err(Error::new(format!(
                "the state in `{shown}` has not caught up in {} s",
                timeout.as_secs()
            ))
            .hint("`flowc status` shows what is behind"));
        }
        std::thread::sleep(PERIOD);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`: ", self.name.escape_debug())?;
        match (self.reachable, &self.down_since) {
            (_, Some(since)) => write!(f, "unreachable since {since}")?,
            (Some(_), None) => write!(f, "reachable")?,
            (None, None) => write!(f, "not connected")?,
        }
        write!(f, ", {}", if self.caught_up { "caught up" } else { "not caught up" })?;
        self.slot.iter().try_for_each(|slot| write!(f, ", slot {}", slot.escape_debug()))?;
        self.commit.iter().try_for_each(|commit| write!(f, ", at commit {commit}"))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Status { commit, lag_seconds, input_bytes, .. } = self;
        match self.running {
            true => write!(f, "running at commit {commit}, with a lag of {lag_seconds:.1} s")?,
            false => write!(f, "stopped at commit {commit}")?,
        }
        writeln!(f, "\nstored input: {}", DecimalBytes(*input_bytes))?;
        self.sources.iter().try_for_each(|source| writeln!(f, "source {source}"))?;
        self.destinations
            .iter()
            .try_for_each(|destination| writeln!(f, "destination {destination}"))?;
        let Some(Checkpoint { commit, time, bytes }) = &self.checkpoint else {
            return writeln!(f, "no checkpoint");
        };
        writeln!(f, "checkpoint of commit {commit}, made at {time}: {}", DecimalBytes(*bytes))?;
        self.collections.iter().try_for_each(|Collection { name, bytes }| {
            writeln!(f, "  {:>10}  {}", DecimalBytes(*bytes).to_string(), name.escape_debug())
        })
    }
}
