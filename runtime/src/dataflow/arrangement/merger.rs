//! Merges two sorted batches, a little at a time, as differential-dataflow's spine asks.

use std::cmp::Ordering;

use differential_dataflow::trace::implementations::spine_fueled::{self, SpineBatch};
use timely::progress::frontier::AntichainRef;

use super::builder::Builder;
use super::sorted_batch::{PAGE, Run, SortedBatch, gallop};
use crate::dataflow::Time;

impl SpineBatch for SortedBatch {
    type Time = Time;
    type Merger = Merger;

    fn len(&self) -> usize {
        self.len
    }
}

/// How far a merge has got in one of its sources.
#[derive(Clone, Copy)]
struct Progress {
    key: usize,
    update: usize,
    /// Where the source's blocks of documents start in the result, if they were taken over.
    first_block: Option<usize>,
}

impl Progress {
    /// What is left of the source's next key.
    #[inline]
    fn rest<'b>(&mut self, source: &'b SortedBatch) -> Option<Run<'b>> {
        self.key += usize::from(source.starts.get(self.key + 1)?.updates == self.update);
        source.run(self.key).map(|run| Run { range: self.update..run.range.end, ..run })
    }

    /// Copies the first `count` updates of `run`, which is what is left of the source's next key.
    #[inline]
    fn copy(&mut self, run: &mut Run<'_>, count: usize, builder: &mut Builder) {
        self.update += count;
        builder.copy(run.batch, run.range.start..self.update, self.first_block);
        run.range.start = self.update;
    }
}

pub struct Merger {
    builder: Builder,
    older: Progress,
    newer: Progress,
}

impl Merger {
    /// Merges two runs of one key until either ends, or for about `most` updates.
    fn interleave<'b>(&mut self, mut older: Run<'b>, mut newer: Run<'b>, most: usize) {
        let (limit, mut has_key) = (self.older.update + self.newer.update + most, false);
        let mut heads = [&older, &newer].map(|run| run.get(run.range.start));
        loop {
            let [a, b] = heads;
            let order = (a.position, a.row).cmp(&(b.position, b.row));
            let is_cancelled = order.is_eq() && a.diff + b.diff == 0;
            if !is_cancelled && !std::mem::replace(&mut has_key, true) {
                self.builder.set_key(a.key);
            }
            if order.is_eq() {
                if !is_cancelled {
                    self.builder.copy(
                        older.batch,
                        older.range.start..older.range.start + 1,
                        self.older.first_block,
                    );
                    self.builder.add_to_last(b.diff);
                }
                (older.range.start, newer.range.start) =
                    (older.range.start + 1, newer.range.start + 1);
                (self.older.update, self.newer.update) = (older.range.start, newer.range.start);
            } else {
                let (progress, run, bound) = match order {
                    Ordering::Less => (&mut self.older, &mut older, b),
                    _ => (&mut self.newer, &mut newer, a),
                };
                // Rows mostly come in the order of their positions, so long stretches move at once.
                let rest = run.range.start + 1..run.range.end.min(run.range.start + most);
                let end = gallop(rest.clone(), rest.start, |index| {
                    let update = run.get(index);
                    (update.position, update.row) < (bound.position, bound.row)
                });
                progress.copy(run, end - run.range.start, &mut self.builder);
            }
            match (older.peek(), newer.peek()) {
                (Some(a), Some(b)) if self.older.update + self.newer.update < limit => {
                    heads = [a, b]
                }
                _ => return,
            }
        }
    }

    /// Merges for about `most` updates, and says whether there are more.
    fn step(&mut self, older: &SortedBatch, newer: &SortedBatch, most: usize) -> bool {
        let (progress, mut run) = match (self.older.rest(older), self.newer.rest(newer)) {
            (None, None) => return false,
            (Some(a), None) => (&mut self.older, a),
            (None, Some(b)) => (&mut self.newer, b),
            (Some(a), Some(b)) => match a.key.cmp(&b.key) {
                Ordering::Less => (&mut self.older, a),
                Ordering::Greater => (&mut self.newer, b),
                Ordering::Equal => {
                    self.interleave(a, b, most);
                    return true;
                }
            },
        };
        self.builder.set_key(run.key);
        let count = run.len().min(most);
        progress.copy(&mut run, count, &mut self.builder);
        true
    }
}

impl spine_fueled::Merger<SortedBatch> for Merger {
    fn new(older: &SortedBatch, newer: &SortedBatch, _: AntichainRef<Time>) -> Self {
        // Blocks keep the documents of cancelled rows alive, so sparse ones are not taken over.
        let room = (older.documents.len() + newer.documents.len()) * PAGE;
        let takes_blocks =
            5 * (older.net_documents + newer.net_documents) >= 3 * room.cast_signed();
        let start =
            |block| Progress { key: 0, update: 0, first_block: takes_blocks.then_some(block) };
        Merger {
            builder: Builder::merging([older, newer], takes_blocks),
            older: start(0),
            newer: start(older.documents.len()),
        }
    }

    /// The spine takes a merge that leaves some `fuel` to be complete.
    fn work(&mut self, older: &SortedBatch, newer: &SortedBatch, fuel: &mut isize) {
        let _timer = older.meter.start();
        while *fuel > 0 {
            let before = self.older.update + self.newer.update;
            if !self.step(older, newer, fuel.unsigned_abs().min(1 << 30)) {
                return;
            }
            *fuel -= (self.older.update + self.newer.update - before).cast_signed();
        }
    }

    fn done(self) -> Option<SortedBatch> {
        self.builder.finish()
    }
}
