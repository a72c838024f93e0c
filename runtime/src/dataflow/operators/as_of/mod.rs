//! The as-of lookup, which tells each read what a table held, for its key, at the read's position.
//!
//! One trace has the table's entries: a row enters at one position, and may leave at a later one.
//! Another has the reads, each with its answer. A commit visits only the reads that are new, or at
//! which the table differs from what it was. So an append costs one read, and a change within a
//! window costs the reads of that window.

mod answers;
mod radix;
mod summary;
mod table;

use std::sync::Arc;

use foldhash::HashMap;

pub use summary::{Gather, Total, unpack};

use super::frame::Stateful;
use super::outputs::Outputs;
use super::program::{Blame, Program};
use crate::dataflow::arrangement::{Batcher, Run, SortedBatch, StagedTrace};
use crate::dataflow::rows::{Batch, Update};
use crate::dataflow::{Collection, Flow};
use crate::sql::Context;
use answers::Answers;
use radix::ByRange;
use summary::Summary;
use table::{Snapshot, Table};

/// How many keys are settled before downstream operators get their turn.
const KEYS_IN_A_PART: usize = 128;

/// A summary that was made of fewer entries than this is cheaper to make again than to keep.
const WORTH_CACHING: usize = 8;

/// What the operator has to remember from one commit to the next.
#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Everything,
    /// No read or entry will come before one that is settled, so the table's rows are enough.
    Rows,
    Nothing,
}

/// The reads and the entries of the commit in hand, with the number of the next key of each.
struct Commit([(Option<SortedBatch>, usize); 2]);

impl Commit {
    /// The reads and the entries of the next key that has either.
    fn next_key(&mut self) -> Option<[Run<'_>; 2]> {
        let [reads, entries] = self
            .0
            .each_mut()
            .map(|(batch, next)| (batch.as_ref().and_then(|batch| batch.run(*next)), next));
        let first =
            [&reads.0, &entries.0].into_iter().flatten().min_by_key(|run| run.key)?.emptied();
        Some([reads, entries].map(|(run, next)| match run {
            Some(run) if run.key == first.key => {
                *next += 1;
                run
            }
            _ => first.clone(),
        }))
    }
}

struct AsOf {
    gather: Gather,
    memory: Memory,
    inputs: [Batcher; 2],
    commit: Option<Commit>,
    entries: StagedTrace,
    reads: StagedTrace,
    /// A cache: any of these can be made again from the traces.
    snapshots: HashMap<Box<[u8]>, Snapshot>,
    answers: Answers,
    cx: Context,
}

impl AsOf {
    fn settle(&mut self, [reads, entries]: [Run<'_>; 2], out: &mut Outputs) {
        let (key, mut fresh) = (reads.key, None);
        let snapshot = match self.snapshots.get_mut(key.bytes) {
            Some(cached) => cached,
            None => fresh.insert(Snapshot::empty(Summary::new(self.gather))),
        };
        self.cx.reset();
        let adds_reads = reads.clone().any(|read| read.diff > 0);
        let mut table = Table::new(
            snapshot,
            self.entries.trace.cursor(key),
            entries.clone(),
            self.gather,
            &self.cx,
        );
        let staged = (self.memory == Memory::Everything).then_some(&mut self.reads.staged);
        self.answers.settle(
            &mut table,
            &self.reads.trace,
            [reads, entries.clone()],
            staged,
            out.only(),
        );
        match self.memory {
            Memory::Everything => {}
            Memory::Rows => {
                table.forget_positions();
                entries.for_each(|entry| {
                    self.entries.staged.open().push(Update { position: &[], ..entry })
                });
            }
            Memory::Nothing => return,
        }
        let (work, is_empty) = (table.work, table.is_empty());
        drop(table);
        // A key that may be gone altogether must not stay in the cache.
        let may_be_gone = is_empty && (!adds_reads || self.memory == Memory::Rows);
        match fresh {
            Some(fresh) if work >= WORTH_CACHING && !may_be_gone => {
                self.snapshots.insert(key.bytes.into(), fresh);
            }
            None if may_be_gone => drop(self.snapshots.remove(key.bytes)),
            _ => {}
        }
    }
}

impl Stateful for AsOf {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.inputs[input].add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let sorted = || Commit(self.inputs.each_mut().map(|input| (input.sort(), 0)));
        let mut commit = self.commit.take().unwrap_or_else(sorted);
        for _ in 0..KEYS_IN_A_PART {
            let Some(runs) = commit.next_key() else {
                let Commit([_, (entries, _)]) = commit;
                self.entries.trace.insert(entries.filter(|_| self.memory == Memory::Everything));
                self.entries.commit();
                self.reads.commit();
                return false;
            };
            self.settle(runs, out);
        }
        self.commit = Some(commit);
        true
    }

    fn size(&self) -> usize {
        self.snapshots.len() * size_of::<(Box<[u8]>, Snapshot)>()
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each of `reads`, beside what `gather` makes of the `entries` with its
    /// key that are in the table at its position. State: both inputs, or for a log the table's rows.
    pub fn as_of(
        &self,
        [reads, entries]: [&Collection<'s>; 2],
        gather: Gather,
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let meter = self.next_meter("as_of");
        let memory = match (self.run.commits_matter, self.only_appends()) {
            (false, _) => Memory::Nothing,
            (true, true) => Memory::Rows,
            (true, false) => Memory::Everything,
        };
        let operator = AsOf {
            gather,
            memory,
            inputs: [(); 2].map(|()| Batcher::new(meter.clone())),
            commit: None,
            entries: StagedTrace::new(&meter),
            reads: StagedTrace::new(&meter),
            snapshots: HashMap::default(),
            answers: Answers::new(self.runner(blame, program)),
            cx: self.context(),
        };
        let inputs = [reads.stream(), entries.stream()];
        match memory {
            Memory::Nothing => self.stateful(meter, inputs, ByRange::new(operator)),
            _ => self.stateful(meter, inputs, operator),
        }
    }
}
