//! What the threads of a run tell each other: how far each has got, and when to stop.

mod metrics;
mod operators;
mod retry;
pub(crate) mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, mpsc};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};

pub(crate) use operators::Counters;
pub use operators::Measurement;
pub use retry::{Attempt, Failure};

use crate::error::{Error, Result};
use crate::output::FileEnd;
use crate::run::flags::RunFlags;
use crate::run::mutex::lock;
use crate::semantics::clock::{self, Clock, TICKS_PER_SECOND};

pub struct Watch {
    /// The run goes on until it is stopped.
    is_endless: bool,
    stop: Arc<AtomicBool>,
    fault: Mutex<Option<Error>>,
    tally: Mutex<Tally>,
    /// Takes the error that ends the run at once.
    pub(crate) alarm: OnceLock<mpsc::Sender<Result<()>>>,
    /// The engine's estimate of how many more documents a compaction would keep because of the
    /// current commit.
    pub(crate) lasting_documents: AtomicIsize,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub events: u64,
    pub commits: u64,
    pub retries: u64,
    pub state_bytes: u64,
    pub is_caught_up: bool,
    /// The last commit that has left the engine.
    pub published: u64,
    /// By path, where each file of `--changes --out` ends after that commit.
    pub file_ends: BTreeMap<String, FileEnd>,
    pub captures: BTreeMap<String, Captured>,
    pub destinations: BTreeMap<String, Delivered>,
    /// When `flowc status --wait` last asked the captures to catch up.
    pub asked_at: Clock,
    /// Each capture and destination, with the time since when it cannot be reached, if it cannot.
    pub outages: BTreeMap<Peer, Option<Clock>>,
    /// The commits on their way, each with the time of its first upstream transaction.
    pub in_flight: VecDeque<(u64, Clock)>,
    /// Each operator's kind and counters, by its collection and its number.
    operators: BTreeMap<(String, usize), (&'static str, Arc<Counters>)>,
}

#[derive(Default)]
pub(crate) struct Delivered {
    pub commit: u64,
    pub rows: u64,
    /// The tables that have had a key which the destination could confuse with another.
    pub tables_with_shared_keys: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct Captured {
    /// Commits, each with a time before which it has all that the source had committed.
    pub reached: VecDeque<(u64, Clock)>,
    /// The latest such time whose commit every destination has.
    pub delivered_to: Option<Clock>,
}

/// A server that the run depends on, by the name of its task.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peer {
    Source(String),
    Destination(String),
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Peer::Source(name) => write!(f, "capture `{name}`"),
            Peer::Destination(name) => write!(f, "destination `{name}`"),
        }
    }
}

impl Tally {
    /// The last commit that every destination has.
    pub fn delivered(&self) -> u64 {
        self.destinations.values().map(|each| each.commit).fold(self.published, u64::min)
    }

    pub fn forget_delivered(&mut self) {
        let delivered = self.delivered();
        while self.in_flight.pop_front_if(|(commit, _)| *commit <= delivered).is_some() {}
        for Captured { reached, delivered_to } in self.captures.values_mut() {
            while let Some((_, time)) = reached.pop_front_if(|(commit, _)| *commit <= delivered) {
                *delivered_to = Some(time);
            }
        }
    }

    /// The age in seconds of the oldest change that some destination lacks.
    pub fn lag(&mut self) -> f64 {
        self.forget_delivered();
        let age = self.in_flight.front().map_or(0, |(_, time)| clock::wall() - time);
        age.max(0) as f64 / TICKS_PER_SECOND as f64
    }
}

impl Watch {
    /// Also starts what the flags ask for: the metrics, the status line and a clean stop.
    pub(crate) fn start(run: &RunFlags) -> Result<Arc<Watch>> {
        let flags = &run.live;
        let watch = Arc::new(Watch {
            is_endless: flags.live && !flags.once,
            stop: Arc::default(),
            fault: Mutex::default(),
            tally: Mutex::default(),
            alarm: OnceLock::new(),
            lasting_documents: 0.into(),
        });
        if let Some(address) = &flags.metrics {
            metrics::serve(watch.clone(), address)?;
        }
        if flags.live {
            for signal in [SIGINT, SIGTERM] {
                // The first signal sets the flag, and so a second ends the process.
                signal_hook::flag::register_conditional_default(signal, watch.stop.clone())
                    .and_then(|_| signal_hook::flag::register(signal, watch.stop.clone()))
                    .map_err(|cause| Error::io("handle signals", &cause))?;
            }
            if !run.is_follower() {
                metrics::show_status(watch.clone());
            }
        }
        Ok(watch)
    }

    pub(crate) fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.tally)
    }

    pub(crate) fn mark_up(&self, peer: &Peer) {
        self.tally().outages.insert(peer.clone(), None);
    }

    fn mark_down(&self, peer: &Peer) {
        self.tally().outages.entry(peer.clone()).or_default().get_or_insert_with(clock::wall);
    }

    fn count_retry(&self) {
        self.tally().retries += 1;
    }

    pub(crate) fn stop(&self) {
        self.stop.store(true, Relaxed);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Sleeps for `pause`, unless the run is stopping. Returns whether it is stopping.
    fn rest(&self, pause: Duration) -> bool {
        let started = Instant::now();
        while started.elapsed() < pause && !self.is_stopping() {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.is_stopping()
    }

    /// Ends the run from another thread than the engine's.
    pub(crate) fn fail(&self, error: Error) {
        lock(&self.fault).get_or_insert(error);
    }

    /// Ends the run from a worker that cannot even finish its commit.
    pub(crate) fn halt(&self, error: Error) -> ! {
        let alarm =
            self.alarm.get().unwrap_or_else(|| panic!("nothing waits for the workers: {error}"));
        drop(alarm.send(Err(error)));
        loop {
            std::thread::park();
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        lock(&self.fault).clone().map_or(Ok(()), Err)
    }
}
