//! The as-of lookup, which tells each read what a table held, for its key, at the read's position.
//!
//! One trace has the table's entries: a row enters at one position, and may leave at a later one.
//! Another has the reads, each with its answer. A commit visits only the reads that are new, or at
//! which the table differs from what it was. So an append costs one read, and a change within a
//! window costs the reads of that window.

mod answers;
mod summary;
mod table;

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

pub use summary::Gather;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::Program;
use crate::dataflow::arrangement::{
    Batcher, Pinned, Run, Scan, SortedBatch, StagedTrace, StoredBatch,
};
use crate::dataflow::rows::{Batch, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::run::memory::Charge;
use crate::spec::dataflow::Blame;
use crate::sql::Context;
use answers::Answers;
use summary::Summary;
use table::{Snapshot, Table};

/// Downstream operators get their turn after this many updates. A key counts as several more.
const PART_WORK: usize = 4096;
const KEY_WORK: usize = 24;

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

/// The estimated size of a cached summary, apart from its listed rows.
const SNAPSHOT_BYTES: usize = 512;

/// The reads or the entries of the commit in hand, with the number of their next key.
type Sorted = (Option<StoredBatch>, usize);

/// The reads and the entries of the next key that has either. `next` moves past it.
fn next_key<'b>(
    batches: &'b [Option<Rc<SortedBatch>>; 2],
    next: [&mut usize; 2],
) -> Option<[Run<'b>; 2]> {
    let runs = [0, 1].map(|side| batches[side].as_ref().and_then(|batch| batch.run(*next[side])));
    let first = runs.iter().flatten().min_by_key(|run| run.key)?.emptied();
    Some([0, 1].map(|side| match &runs[side] {
        Some(run) if run.key == first.key => {
            *next[side] += 1;
            run.clone()
        }
        _ => first.clone(),
    }))
}

struct AsOf {
    gather: Gather,
    memory: Memory,
    inputs: [Batcher; 2],
    commit: Option<[Sorted; 2]>,
    entries: StagedTrace,
    reads: StagedTrace,
    /// A cache: any of these can be made again from the traces.
    snapshots: HashMap<Box<[u8]>, Snapshot>,
    charge: Charge,
    answers: Answers,
    cx: Context,
}

impl AsOf {
    fn settle(
        &mut self,
        [old_reads, old_entries]: &[Pinned; 2],
        [reads, entries]: [Run<'_>; 2],
        out: &mut Outputs,
    ) {
        let (key, mut fresh) = (reads.key, None);
        let snapshot = match self.snapshots.get_mut(key.bytes) {
            Some(cached) => cached,
            None => fresh.insert(Snapshot::empty(Summary::new(self.gather))),
        };
        self.cx.reset();
        let adds_reads = reads.clone().any(|read| read.diff > 0);
        let mut table =
            Table::new(snapshot, old_entries.cursor(key), entries.clone(), self.gather, &self.cx);
        let staged = (self.memory == Memory::Everything).then_some(&mut self.reads.staged);
        self.answers.settle(&mut table, old_reads, [reads, entries.clone()], staged, out.only());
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
                self.charge.add(SNAPSHOT_BYTES);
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
        let sorted = || self.inputs.each_mut().map(|input| (input.sort(), 0));
        let mut commit = self.commit.take().unwrap_or_else(sorted);
        let batches = commit.each_ref().map(|(batch, _)| batch.as_ref().map(StoredBatch::pin));
        let (traces, mut work) = ([self.reads.trace.pin(), self.entries.trace.pin()], 0);
        while let Some(runs) = next_key(&batches, commit.each_mut().map(|(_, next)| next)) {
            work += KEY_WORK + runs[0].len() + runs[1].len();
            self.settle(&traces, runs, out);
            if work > PART_WORK {
                self.commit = Some(commit);
                return true;
            }
        }
        drop((batches, traces));
        let [_, (entries, _)] = commit;
        self.entries.trace.insert(entries.filter(|_| self.memory == Memory::Everything));
        self.entries.commit();
        self.reads.commit();
        if self.charge.is_excessive() {
            self.snapshots = HashMap::default();
            self.charge.clear();
        }
        false
    }

    fn size(&self) -> usize {
        self.snapshots.len() * size_of::<(Box<[u8]>, Snapshot)>()
    }
}

impl Persist for AsOf {
    fn persist(&mut self, archive: &mut Archive) {
        self.entries.trace.persist(archive);
        self.reads.trace.persist(archive);
    }
}

impl Restorable for AsOf {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        self.reads.trace.pin().visit_next(scan, |read| self.answers.repeat(read, out))
    }
}

impl<'s> Flow<'s> {
    /// Looks up each of `reads` in a table, and runs `program` on the read and its answer. The
    /// answer is what `gather` makes of the `entries` that have the read's key and are in the table
    /// at its position. State: both inputs, or for a log the table's rows.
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
        let storage = self.storage(&meter);
        let operator = AsOf {
            gather,
            memory,
            inputs: [(); 2].map(|()| Batcher::new(&storage)),
            commit: None,
            entries: StagedTrace::new(&storage),
            reads: StagedTrace::new(&storage),
            snapshots: HashMap::default(),
            charge: Charge::new(&self.run.memory),
            answers: Answers::new(self.runner(blame, program)),
            cx: self.context(),
        };
        self.stateful(meter, [reads.stream(), entries.stream()], operator)
    }
}
