//! Keeps destinations' tables equal to collections. Each destination has a thread, and a queue that
//! holds the engine back when it is full.

mod cells;
mod changes;
mod checkpoint;
mod database;
mod keys;
mod sqlite;
mod update;
mod writer;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use cells::Row;
pub(crate) use changes::Changes;
pub use database::{Database, Dialer, MARK, OpenDestination, Schedule, VERSION, list};
pub use keys::{nearest_microsecond, shared_form};

use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::semantics::clock::{self, Clock};
use crate::spec::CollectionId;
use crate::spec::task::{Connector, DestinationTable, Materialization};
use crate::state::{CheckpointRecord, Digests};
use changes::{Commit, HELD_BYTES};
use writer::DestinationWriter;

/// How much may wait for one destination.
const QUEUE_BYTES: usize = 32 << 20;
/// How often a destination that waits for its schedule checks whether anyone is waiting for it.
const POLL: Duration = Duration::from_millis(100);

struct Queue {
    sender: Sender<Arc<Commit>>,
    bytes: Arc<AtomicUsize>,
    thread: JoinHandle<()>,
}

pub(crate) struct Delivery {
    run: Arc<Run>,
    /// The changes of the commit in hand.
    gathered: Mutex<Commit>,
    /// The digest of each collection as of the last commit.
    digests: Mutex<BTreeMap<CollectionId, u64>>,
    /// Each collection's digest at the run's checkpoint, if all its tables can resume from there.
    resumable: BTreeMap<CollectionId, Option<u64>>,
    queues: Mutex<Vec<Queue>>,
}

impl Delivery {
    /// Returns once every destination has been reached, and has no table that is in the way.
    /// A `checkpoint` comes with the number of the state's last commit.
    pub fn start(run: &Arc<Run>, checkpoint: Option<(&CheckpointRecord, u64)>) -> Result<Delivery> {
        let (mut queues, mut resumable) = (Vec::new(), BTreeMap::new());
        for task in &run.destinations {
            let endpoint = task.endpoint.clone()?;
            let (dialer, schedule) = match (endpoint.connector, endpoint.overrides.file) {
                (Connector::Sqlite, Some(file)) => {
                    run.files.protect(&file).map(|()| (sqlite::dialer(file), None))?
                }
                (Connector::Sqlite, None) => {
                    return Err(Error::new(format!("`{}` has no file to write", task.name))
                        .hint("give --to FILE.db, or --state DIR"));
                }
                _ => (run.connectors.destination)(task, run.flags.live.catalog.as_deref())?,
            };
            let mut writer = DestinationWriter::new(run.clone(), task, dialer);
            for (id, digest) in writer.survey(checkpoint)? {
                let of_all = resumable.entry(id).or_insert(digest);
                *of_all = digest.filter(|_| *of_all == digest);
            }
            run.watch.tally().destinations.entry(task.name.clone()).or_default();
            let ((sender, receiver), bytes) = (mpsc::channel(), Arc::<AtomicUsize>::default());
            let (queued, watch) = (bytes.clone(), run.watch.clone());
            let thread = std::thread::spawn(move || {
                deliver(writer, schedule, &receiver, &queued)
                    .unwrap_or_else(|error| watch.fail(error))
            });
            queues.push(Queue { sender, bytes, thread });
        }
        let (gathered, digests) = Default::default();
        Ok(Delivery { run: run.clone(), gathered, digests, resumable, queues: Mutex::new(queues) })
    }

    pub fn needs_all_rows(&self, id: CollectionId) -> bool {
        self.resumable.get(&id) == Some(&None)
    }

    /// Has the tables go on from the checkpoint, but for those of the collections that are `written` whole.
    pub fn resume(&self, written: &[bool]) {
        let resumed = self.resumable.iter().filter(|(id, _)| !written[**id]);
        lock(&self.gathered).resumed =
            resumed.filter_map(|(id, digest)| Some((*id, (*digest)?))).collect();
    }

    /// What a checkpoint of the last commit has to know.
    pub fn digests(&self) -> Digests {
        let digests = lock(&self.digests);
        let of_table = |table: &DestinationTable| {
            Some((table.name.clone(), *digests.get(&self.run.pipeline.find(&table.feed)?)?))
        };
        let of_task = |task: &Materialization| {
            (task.name.clone(), task.bindings.iter().filter_map(of_table).collect())
        };
        self.run.destinations.iter().map(of_task).collect()
    }

    pub fn add(&self, changes: BTreeMap<CollectionId, Changes>) -> Result<()> {
        let mut sorted = changes.into_iter().map(|(id, changes)| (id, changes.into_pages()));
        sorted.try_for_each(|(id, pages)| lock(&self.gathered).add(id, pages, &self.run.folder))
    }

    pub fn send(&self, ending: &Ending) -> Result<()> {
        let commit = Arc::new(std::mem::take(&mut *lock(&self.gathered)).ended(ending));
        for id in self.resumable.keys() {
            let mut digests = lock(&self.digests);
            let digest = digests.entry(*id).or_default();
            *digest = commit.digest(*id, *digest);
        }
        for queue in lock(&self.queues).iter() {
            while queue.bytes.load(Relaxed) > QUEUE_BYTES && !queue.thread.is_finished() {
                std::thread::sleep(Duration::from_millis(2));
            }
            queue.bytes.fetch_add(commit.bytes, Relaxed);
            drop(queue.sender.send(commit.clone()));
        }
        self.run.watch.check()
    }

    /// Waits until every destination has every commit.
    pub fn finish(&self) -> Result<()> {
        let threads: Vec<_> = lock(&self.queues).drain(..).map(|queue| queue.thread).collect();
        if threads.into_iter().any(|thread| thread.join().is_err()) {
            return Err(
                Error::new("internal error in a destination").hint("this is a bug in flowc")
            );
        }
        self.run.watch.check()
    }
}

/// Writes all the commits that are waiting as one, until the queue closes.
fn deliver(
    mut writer: DestinationWriter,
    schedule: Option<Schedule>,
    queue: &Receiver<Arc<Commit>>,
    queued: &AtomicUsize,
) -> Result<()> {
    let (mut commits, mut not_before) = (Vec::<Arc<Commit>>::new(), Instant::now());
    let mut due = Clock::MIN;
    while let Ok(first) = queue.recv() {
        let (mut next, mut bytes) = (Some(first), 0);
        while let Some(commit) = next {
            // Only the first of several commits is written without being read into memory.
            if commit.bytes > HELD_BYTES && commits.last().is_some_and(|last| !last.more_is_stored)
            {
                writer.write(&std::mem::take(&mut commits))?;
            }
            bytes += commit.bytes;
            commits.push(commit);
            next = None;
            while next.is_none() && bytes < QUEUE_BYTES {
                let is_early = clock::wall() < due && !writer.is_awaited();
                let wait = if is_early {
                    POLL
                } else {
                    not_before.saturating_duration_since(Instant::now())
                };
                match queue.recv_timeout(wait) {
                    Ok(commit) => next = Some(commit),
                    Err(RecvTimeoutError::Timeout) if is_early => {}
                    Err(_) => break,
                }
            }
        }
        queued.fetch_sub(bytes, Relaxed);
        // A table can only be compared with all that the state holds.
        if commits.last().is_some_and(|commit| !commit.more_is_stored) {
            not_before = Instant::now() + writer.pace();
            writer.write(&std::mem::take(&mut commits))?;
            due = schedule.as_ref().map_or(due, |next_after| next_after(clock::wall()));
        }
    }
    writer.finish()
}
