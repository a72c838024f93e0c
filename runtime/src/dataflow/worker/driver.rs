//! One worker's loop: reads a commit, lets the dataflow settle, and writes it if all is well.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

use super::Compiled;
use super::all_gather::AllGather;
use super::dispatcher::{Assignment, Dispatcher, InputProgress};
use super::faults::{FaultCounts, Faults, Stage};
use crate::dataflow::checkpoint::{KeptState, Phase, Recovery};
use crate::dataflow::sink::Sink;
use crate::dataflow::source::{ParsedChunk, Reader};
use crate::dataflow::storage::Cache;
use crate::dataflow::{Flow, Time};
use crate::error::{Error, Result};
use crate::input::chunk::{Chunk, Ending, Step};
use crate::input::feed::Feed;
use crate::input::origin::Origin;
use crate::input::{Discards, Rejected};
use crate::output::Output;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::state::Draft;

/// How many chunks for each worker may be read ahead of the slowest. This bounds the memory in transit.
const LEAD: u64 = 8;

/// What the workers of one process share.
pub struct Shared {
    pub run: Arc<Run>,
    pub workers: usize,
    pub dispatcher: Dispatcher,
    pub output: Output,
    pub recovery: Arc<Recovery>,
    /// Whether the workers are to save their state, as the first of them has last decided.
    pub is_checkpoint_due: AtomicBool,
    pub discards: Mutex<Discards>,
    pub rejected: Mutex<Vec<(Origin, Rejected)>>,
}

pub struct Driver<'w> {
    worker: &'w mut Worker,
    shared: &'w Shared,
    reader: Reader,
    chunk: Chunk,
    input: InputHandle<Time, CapacityContainerBuilder<Vec<(usize, ParsedChunk)>>>,
    /// How many chunks this worker's part of the sources has taken in.
    applied: Rc<Cell<u64>>,
    probe: ProbeHandle<Time>,
    faults: Faults,
    ending: Rc<Cell<Ending>>,
    sinks: Vec<Sink>,
    kept: KeptState,
    on_faults: AllGather<FaultCounts>,
    on_input: AllGather<InputProgress>,
}

impl<'w> Driver<'w> {
    pub fn new(worker: &'w mut Worker, compiled: Compiled, shared: &'w Shared) -> Self {
        let run = &shared.run;
        let (mut input, applied) = (InputHandle::new(), Rc::<Cell<u64>>::default());
        let cache =
            Cache::new(run.memory.clone(), run.folder.clone(), run.watch.clone(), shared.workers);
        let kept = KeptState::new(&shared.recovery, worker.index());
        let (probe, faults, ending, sinks, kept) = worker.dataflow(|scope| {
            let mut flow = Flow::new(scope, run.clone(), cache, kept);
            // An input alone would leave chunks in the exchange's buffers until the commit ends.
            let chunks = input.to_stream(scope).map(|chunk| chunk);
            flow.sources((compiled.sources)(), chunks, applied.clone());
            (compiled.build)(&mut flow);
            flow.kept.forget_saved();
            (flow.probe(), flow.faults, flow.ending, flow.sinks, flow.kept)
        });
        Driver {
            reader: Reader::new(run.clone(), (compiled.sources)(), worker.index(), worker.peers()),
            chunk: Chunk::default(),
            on_faults: AllGather::new(worker),
            on_input: AllGather::new(worker),
            worker,
            shared,
            input,
            applied,
            probe,
            faults,
            ending,
            sinks,
            kept,
        }
    }

    pub fn leads_process(&self) -> bool {
        self.worker.index().is_multiple_of(self.shared.workers)
    }

    /// Every worker takes the same path through this, since all see the same faults.
    pub fn replay(&mut self) -> Result<()> {
        let run = &self.shared.run;
        loop {
            match self.read_commit() {
                Step::Commit(ending) => self.commit(ending)?,
                Step::Pause => {
                    self.settle();
                    self.agree()?;
                    self.once_per_process(|shared| shared.decide_on_checkpoint(false))?;
                }
                Step::Chunk | Step::End => break,
            }
            self.save_if_due()?;
        }
        self.agree()?;
        self.once_per_process(|shared| shared.decide_on_checkpoint(true))?;
        self.save_if_due()?;
        self.once_per_process(|shared| shared.run.write_measurements())?;
        if run.flags.output.changes {
            return Ok(());
        }
        self.write(None)?;
        self.once_per_process(|shared| shared.output.flush())
    }

    /// Runs the dataflow until it has taken in all that has been read.
    fn settle(&mut self) {
        self.input.advance_to(self.input.time() + 1);
        while self.probe.less_than(self.input.time()) {
            self.worker.step_or_park(None);
        }
    }

    fn commit(&mut self, ending: Ending) -> Result<()> {
        self.ending.set(ending);
        if ending.is_checkpoint {
            self.kept.phase.set(Phase::Dumping);
            self.settle();
            self.kept.phase.set(Phase::Running);
        } else {
            self.settle();
        }
        self.pool_discards();
        self.agree()?;
        self.once_per_process(Shared::accept)?;
        if self.shared.run.writes_commits() {
            self.write(Some(&ending))?;
        }
        self.once_per_process(|shared| {
            shared.output.end_commit(&ending)?;
            shared.dispatcher.with_feed(Feed::published)?;
            shared.decide_on_checkpoint(false)
        })?;
        if !ending.last {
            self.sinks.iter_mut().filter(|sink| !sink.of_changes).for_each(Sink::compact);
        }
        Ok(())
    }

    /// Takes what the operators hold between two commits. The files are written in the background.
    fn save_if_due(&mut self) -> Result<()> {
        if !self.shared.is_checkpoint_due.load(Relaxed) {
            return Ok(());
        }
        self.kept.save(&self.shared.recovery.saver, self.worker.index());
        self.agree()?;
        self.once_per_process(Shared::begin_checkpoint)
    }

    fn read_commit(&mut self) -> Step {
        loop {
            match self.shared.dispatcher.take(
                *self.input.time(),
                self.shared.workers,
                &mut self.chunk,
            ) {
                Assignment::Chunk(sequence) => {
                    self.wait_for_room(sequence);
                    if let Err((origin, error)) = self.reader.read(&self.chunk) {
                        self.faults.add(Stage::Line(origin), error, 1);
                        self.shared.dispatcher.stop_after(sequence + 1);
                    }
                    self.input.send_batch(&mut self.reader.parts(sequence));
                    self.worker.step();
                }
                Assignment::Done(progress, error) => {
                    error.into_iter().for_each(|error| self.faults.add(Stage::Reading, error, 1));
                    return self.compare_input(progress);
                }
            }
        }
    }

    fn wait_for_room(&mut self, sequence: u64) {
        loop {
            // A process whose commit has ended before this chunk has a fault, or other input.
            let ended = self.on_input.so_far().iter().map(|progress| progress.chunks).min();
            if ended.is_some_and(|chunks| chunks <= sequence) {
                return self.shared.dispatcher.stop_after(sequence + 1);
            }
            if sequence <= self.applied.get() + LEAD * self.worker.peers() as u64 {
                return;
            }
            self.worker.step_or_park(None);
        }
    }

    /// What ends the commit, which is a fault unless every process has read the same.
    fn compare_input(&mut self, own: InputProgress) -> Step {
        if self.worker.peers() == self.shared.workers {
            return own.ended_by;
        }
        // Only a file can be known to have ended at its last commit, so a pipe may differ in that.
        let ending = |progress: &InputProgress| match progress.ended_by {
            Step::Commit(ending) => Some(ending.last && self.shared.run.end_matters()),
            _ => None,
        };
        let all = self.on_input.poll(self.worker, own);
        if all
            .iter()
            .all(|progress| (progress.digest, ending(progress)) == (own.digest, ending(&own)))
        {
            return own.ended_by;
        }
        let error = Error::new("the processes were given different input")
            .hint("give each process the whole input; it takes its own share");
        self.faults.add(Stage::Sharing, error, 1);
        Step::abandoned()
    }

    fn pool_discards(&mut self) {
        lock(&self.shared.rejected).append(&mut self.reader.rejected);
        for (collection, documents) in std::mem::take(&mut self.reader.unknown) {
            lock(&self.shared.discards).skip(collection, documents);
        }
    }

    /// Waits for the other workers, and fails if any of them has a fault.
    fn agree(&mut self) -> Result<()> {
        let errors = FaultCounts::errors(self.on_faults.poll(self.worker, self.faults.take()));
        let Some(first) = errors.first() else { return Ok(()) };
        if let Some(path) =
            self.shared.run.flags.live.faults.as_ref().filter(|_| self.leads_process())
        {
            std::fs::write(path, serde_json::json!(errors).to_string())
                .map_err(|cause| Error::io("list the faults", &cause))?;
        }
        Err(first.clone())
    }

    /// The other workers wait for it, so none is reading the input meanwhile.
    fn once_per_process(&mut self, task: impl FnOnce(&Shared) -> Result<()>) -> Result<()> {
        if self.leads_process()
            && let Err(error) = task(self.shared)
        {
            self.faults.add(Stage::Writing, error, 1);
        }
        self.agree()
    }

    /// Writes the changes of the commit that `ending` ends, or without one the final state.
    fn write(&mut self, ending: Option<&Ending>) -> Result<()> {
        let mut writer = self.shared.output.writer();
        let mut sinks = self.sinks.iter_mut().filter(|sink| sink.of_changes == ending.is_some());
        let written = sinks.try_for_each(|sink| sink.write(&self.shared.run, ending, &mut writer));
        if let Err(error) = written.and_then(|()| writer.finish()) {
            self.faults.add(Stage::Writing, error, 1);
        }
        self.agree()
    }
}

impl Shared {
    fn decide_on_checkpoint(&self, is_last: bool) -> Result<()> {
        let is_due = self.dispatcher.with_feed(|feed| feed.is_checkpoint_due(is_last));
        self.is_checkpoint_due.store(is_due, Relaxed);
        Ok(())
    }

    fn begin_checkpoint(&self) -> Result<()> {
        let draft = Draft {
            digests: self.output.delivery.digests(),
            ..self.recovery.saver.draft(&self.run)
        };
        self.dispatcher.with_feed(|feed| feed.begin_checkpoint(draft))
    }

    fn accept(&self) -> Result<()> {
        let (mut rejected, mut discards) =
            (std::mem::take(&mut *lock(&self.rejected)), lock(&self.discards));
        rejected.sort_by_key(|(origin, _)| *origin);
        discards.reject(&self.run, rejected.into_iter().map(|(_, line)| line))?;
        self.dispatcher.with_feed(|feed| feed.accept(&mut discards))
    }
}
