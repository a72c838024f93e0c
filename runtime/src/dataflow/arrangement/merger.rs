//! Merges two sorted batches, a little at a time, as differential-dataflow's spine asks.

use std::cmp::Ordering;

use differential_dataflow::trace::implementations::spine_fueled::{self, Merger as _, SpineBatch};
use timely::progress::frontier::AntichainRef;

use super::page::DOCUMENTS;
use super::sorted_batch::{MOST_SHELVES, Run, gallop};
use super::{Builder, Merging, SortedBatch, StoredBatch};
use crate::dataflow::Time;

/// How many updates are merged before the pages that were read may be evicted again.
const STRETCH: usize = 4096;

impl SpineBatch for StoredBatch {
    type Time = Time;
    type Merger = Merger;

    fn len(&self) -> usize {
        StoredBatch::len(self)
    }
}

/// Merges two batches at once.
pub fn merge(older: &StoredBatch, newer: &StoredBatch) -> Option<StoredBatch> {
    let (mut merger, mut fuel) = (Merger::new(older, newer, AntichainRef::new(&[])), isize::MAX);
    merger.work(older, newer, &mut fuel);
    merger.done()
}

/// How far a merge has got in one of its sources.
struct Progress {
    source: StoredBatch,
    key: usize,
    update: usize,
    /// Where the source's shelves start in the result, if they are taken over.
    first_shelf: Option<usize>,
}

impl Progress {
    /// What is left of the source's next key.
    #[inline]
    fn rest<'b>(&self, source: &'b SortedBatch) -> Option<Run<'b>> {
        source.run(self.key).map(|run| Run { range: self.update..run.range.end, ..run })
    }

    /// Passes the first `count` updates of `run`, which is what is left of the source's next key.
    #[inline]
    fn skip(&mut self, run: &mut Run<'_>, count: usize) {
        self.update += count;
        run.range.start = self.update;
        self.key += usize::from(run.range.is_empty());
    }

    #[inline]
    fn copy(&mut self, run: &mut Run<'_>, count: usize, builder: &mut Builder) {
        builder.set_key(run.key);
        builder.copy(run.batch, self.update..self.update + count, self.first_shelf);
        self.skip(run, count);
    }
}

pub struct Merger {
    builder: Builder,
    older: Progress,
    newer: Progress,
}

impl Merger {
    fn updates_passed(&self) -> usize {
        self.older.update + self.newer.update
    }

    /// Passes the next update of each run, and keeps the newer with `diff` if there is one.
    #[inline]
    fn combine(&mut self, [older, newer]: [&mut Run<'_>; 2], diff: Option<isize>) {
        self.older.skip(older, 1);
        let Some(diff) = diff else { return self.newer.skip(newer, 1) };
        self.newer.copy(newer, 1, &mut self.builder);
        self.builder.set_last_diff(diff);
    }

    /// Merges two runs of one key until either ends, or until `limit` updates have been passed.
    fn interleave<'b>(&mut self, older: &mut Run<'b>, newer: &mut Run<'b>, limit: usize) {
        while self.updates_passed() < limit
            && let (Some(a), Some(b)) = (older.next_position(), newer.next_position())
        {
            // Rows are read only if their positions tie, since their documents may be on disk.
            let heads = || [older.get(older.range.start), newer.get(newer.range.start)];
            match a.cmp(b).then_with(|| heads()[0].row.cmp(&heads()[1].row)) {
                Ordering::Equal => {
                    let diff = older.next_diff() + newer.next_diff();
                    self.combine([older, newer], (diff != 0).then_some(diff));
                }
                Ordering::Less => self.older.copy(older, stretch(older, b), &mut self.builder),
                Ordering::Greater => self.newer.copy(newer, stretch(newer, a), &mut self.builder),
            }
        }
    }

    /// Merges until about `limit` updates have been passed, and says whether there are more.
    fn advance(&mut self, [older, newer]: [&SortedBatch; 2], limit: usize) -> bool {
        let (mut a, mut b) = (self.older.rest(older), self.newer.rest(newer));
        while self.updates_passed() < limit {
            let builder = &mut self.builder;
            match (&mut a, &mut b) {
                (None, None) => return false,
                (Some(a), Some(b)) if a.key == b.key => match newer.summary.merging {
                    Merging::Adds => self.interleave(a, b, limit),
                    Merging::Replaces => {
                        let diff = a.next_diff() + b.next_diff();
                        let is_gone = diff == 0 && b.next_diff() < 0;
                        self.combine([a, b], (!is_gone).then_some(diff));
                    }
                },
                (Some(a), b) if b.as_ref().is_none_or(|b| a.key < b.key) => {
                    self.older.copy(a, a.len().min(STRETCH), builder)
                }
                (_, b) => {
                    b.iter_mut().for_each(|b| self.newer.copy(b, b.len().min(STRETCH), builder))
                }
            }
            for (run, progress, source) in
                [(&mut a, &self.older, older), (&mut b, &self.newer, newer)]
            {
                if run.as_ref().is_some_and(|run| run.range.is_empty()) {
                    *run = progress.rest(source);
                }
            }
        }
        true
    }
}

/// How many updates of `run` can move at once: its first, and those before the position `bound`.
#[inline]
fn stretch(run: &Run<'_>, bound: &[u8]) -> usize {
    let rest = run.range.start + 1..run.range.end.min(run.range.start + STRETCH);
    gallop(rest.clone(), rest.start, |index| run.batch.position(index) < bound) - run.range.start
}

impl spine_fueled::Merger<StoredBatch> for Merger {
    fn new(older: &StoredBatch, newer: &StoredBatch, _: AntichainRef<Time>) -> Self {
        let [a, b] = [older.pin(), newer.pin()];
        // Shelves keep the documents of cancelled rows alive, so sparse ones are not taken over.
        let room: usize = a.shelves.iter().chain(&b.shelves).map(|shelf| shelf.len()).sum();
        let live = a.summary.net_documents + b.summary.net_documents;
        let takes_shelves = a.shelves.len() + b.shelves.len() < MOST_SHELVES
            && 5 * live >= 3 * (room * DOCUMENTS).cast_signed();
        let start = |source: &StoredBatch, shelf| {
            let (source, first_shelf) = (source.clone(), takes_shelves.then_some(shelf));
            Progress { source, key: 0, update: 0, first_shelf }
        };
        Merger {
            builder: Builder::new(&b.storage, b.summary.merging),
            older: start(older, 0),
            newer: start(newer, a.shelves.len()),
        }
    }

    /// The spine takes a merge that leaves some `fuel` to be complete.
    fn work(&mut self, older: &StoredBatch, newer: &StoredBatch, fuel: &mut isize) {
        let storage = older.pin().storage.clone();
        let _timer = storage.meter.start();
        while *fuel > 0 {
            let before = self.updates_passed();
            let limit = before + fuel.unsigned_abs().min(STRETCH);
            if !self.advance([&older.pin(), &newer.pin()], limit) {
                return;
            }
            *fuel -= (self.updates_passed() - before).cast_signed();
            storage.cache.relieve();
        }
    }

    fn done(self) -> Option<StoredBatch> {
        let sources = [&*self.older.source.pin(), &*self.newer.source.pin()];
        self.builder.finish_merge(sources, self.older.first_shelf.is_some())
    }
}
