//! One worker's loop: reads a commit, lets the dataflow settle, and writes it if all is well.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

use super::Compiled;
use super::all_gather::AllGather;
use super::dispatcher::{Assignment, InputProgress};
use super::faults::{FaultCounts, Faults, Stage};
use super::role::{Role, Unused};
use crate::dataflow::checkpoint::{KeptState, Phase, Recovery};
use crate::dataflow::rows::Batch;
use crate::dataflow::sink::Sink;
use crate::dataflow::source::{ParsedChunk, Reader};
use crate::dataflow::storage::Cache;
use crate::dataflow::{Flow, Time};
use crate::error::{Error, Result};
use crate::input::chunk::{Chunk, Ending, Step};
use crate::run::Run;

/// How many chunks for each worker may be read ahead of the slowest. This bounds the memory in transit.
const LEAD: u64 = 8;

type Input<M> = InputHandle<Time, CapacityContainerBuilder<Vec<(usize, M)>>>;

/// What the workers of one process share.
pub struct Shared {
    pub run: Arc<Run>,
    pub role: Arc<dyn Role>,
    pub recovery: Arc<Recovery>,
}

pub struct Driver<'w> {
    worker: &'w mut Worker,
    shared: &'w Shared,
    reader: Reader,
    chunk: Chunk,
    input: Input<ParsedChunk>,
    commits: Input<Arc<Batch>>,
    /// How many chunks this worker's part of the sources has taken in.
    applied: Rc<Cell<u64>>,
    probe: ProbeHandle<Time>,
    faults: Faults,
    ending: Rc<Cell<Ending>>,
    sinks: Vec<Sink>,
    kept: KeptState,
    /// Each worker also says whether a checkpoint is due, which only the leader knows.
    on_faults: AllGather<(FaultCounts, bool)>,
    on_input: AllGather<InputProgress>,
}

impl<'w> Driver<'w> {
    pub fn new(worker: &'w mut Worker, compiled: Compiled, shared: &'w Shared) -> Self {
        let run = &shared.run;
        let (mut input, mut commits) = (InputHandle::new(), InputHandle::new());
        let applied = Rc::<Cell<u64>>::default();
        let cache =
            Cache::new(run.memory.clone(), run.folder.clone(), run.watch.clone(), run.workers());
        let kept = KeptState::new(&shared.recovery, worker.index() % run.workers());
        let (probe, faults, ending, sinks, kept) = worker.dataflow(|scope| {
            let mut flow = Flow::new(commits.to_stream(scope), run.clone(), cache, kept);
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
            commits,
            applied,
            probe,
            faults,
            ending,
            sinks,
            kept,
        }
    }

    pub fn is_first_of_process(&self) -> bool {
        self.worker.index().is_multiple_of(self.shared.run.workers())
    }

    /// Every worker takes the same path through this, since all see the same faults.
    pub fn replay(&mut self) -> Result<()> {
        loop {
            match self.read_commit() {
                Step::Commit(ending) => self.commit(ending)?,
                Step::Pause => {
                    self.settle();
                    self.agree()?;
                    self.save_if_due(false)?;
                }
                Step::Chunk | Step::End => break,
            }
        }
        self.agree()?;
        self.save_if_due(true)?;
        self.once_per_process(|shared| shared.run.write_measurements())?;
        if self.shared.run.flags.output.changes {
            return Ok(());
        }
        self.write(None)?;
        self.once_per_process(|shared| shared.role.publish(None))
    }

    /// Runs the dataflow until it has taken in all that has been read.
    fn settle(&mut self) {
        self.input.advance_to(self.input.time() + 1);
        self.commits.advance_to(*self.input.time());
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
        let (rejected, unknown) = (&mut self.reader.rejected, &mut self.reader.unknown);
        let unused =
            Unused { rejected: std::mem::take(rejected), unknown: std::mem::take(unknown) };
        self.note(self.shared.role.discard(unused));
        self.agree()?;
        self.once_per_process(|shared| shared.role.accept())?;
        if self.shared.run.writes_commits() {
            self.write(Some(&ending))?;
        }
        if self.is_first_of_process() {
            self.note(self.shared.role.publish(Some(&ending)));
        }
        if !ending.last {
            self.sinks.iter_mut().filter(|sink| !sink.of_changes).for_each(Sink::compact);
        }
        self.save_if_due(false)
    }

    /// Takes what the operators hold between two commits, if the leader says so. The files are
    /// written in the background.
    fn save_if_due(&mut self, is_last: bool) -> Result<()> {
        let is_due = self.is_first_of_process() && self.shared.role.is_checkpoint_due(is_last);
        if !self.vote(is_due)? {
            return Ok(());
        }
        self.kept.save(&self.shared.recovery.saver, self.worker.index());
        self.agree()?;
        let ending = self.ending.get();
        self.once_per_process(|Shared { run, role, recovery }| {
            role.begin_checkpoint(recovery.saver.draft(run), ending)
        })
    }

    fn read_commit(&mut self) -> Step {
        loop {
            match self.shared.role.take(*self.input.time(), &mut self.chunk) {
                Assignment::Chunk(sequence) => {
                    self.wait_for_room(sequence);
                    if let Err((origin, error)) = self.reader.read(&self.chunk) {
                        self.faults.add(Stage::Line(origin), error, 1);
                        self.shared.role.stop_after(sequence + 1);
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
                return self.shared.role.stop_after(sequence + 1);
            }
            if sequence <= self.applied.get() + LEAD * self.worker.peers() as u64 {
                return;
            }
            self.worker.step_or_park(None);
        }
    }

    /// What ends the commit, which is a fault unless every process has read the same.
    fn compare_input(&mut self, own: InputProgress) -> Step {
        if self.worker.peers() == self.shared.run.workers() || self.shared.run.flags.has_leader() {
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

    /// Makes a failure to write known to all, when they next agree.
    fn note(&self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.faults.add(Stage::Writing, error, 1));
    }

    /// Waits for the other workers, and fails if any of them has a fault.
    fn agree(&mut self) -> Result<()> {
        self.vote(false).map(drop)
    }

    /// As [`Self::agree`], and also returns whether any worker `is_in_favour`.
    fn vote(&mut self, is_in_favour: bool) -> Result<bool> {
        let all = self.on_faults.poll(self.worker, (self.faults.take(), is_in_favour));
        let (faults, votes): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let errors = FaultCounts::errors(faults);
        let Some(first) = errors.first() else { return Ok(votes.contains(&true)) };
        if let Some(path) =
            self.shared.run.flags.live.faults.as_ref().filter(|_| self.is_first_of_process())
        {
            std::fs::write(path, serde_json::json!(errors).to_string())
                .map_err(|cause| Error::io("list the faults", &cause))?;
        }
        Err(first.clone())
    }

    /// The other workers wait for it, so none is reading the input meanwhile.
    fn once_per_process(&mut self, task: impl FnOnce(&Shared) -> Result<()>) -> Result<()> {
        if self.is_first_of_process() {
            self.note(task(self.shared));
        }
        self.agree()
    }

    /// Writes the changes of the commit that `ending` ends, or without one the final state.
    fn write(&mut self, ending: Option<&Ending>) -> Result<()> {
        let mut writer = self.shared.role.writer();
        let mut sinks = self.sinks.iter_mut().filter(|sink| sink.of_changes == ending.is_some());
        let written = sinks.try_for_each(|sink| sink.write(&self.shared.run, ending, &mut writer));
        self.note(written.and_then(|()| writer.finish()));
        self.agree()
    }
}
