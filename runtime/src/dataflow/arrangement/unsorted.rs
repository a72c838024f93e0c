//! Updates that wait to be sorted. Once they are many, they wait by ranges of their keys' hashes, so
//! that each range can be sorted within the processor's cache.

use std::sync::Arc;

use super::Builder;
use crate::dataflow::rows::{Batch, consolidate, prefetch};

/// Up to this many batches are sorted together.
const MANY: usize = 256;
const RANGE_BITS: u32 = 8;
/// Small enough that the open batches of all the ranges fit in cache together.
const RANGE_ROWS: usize = 64;
/// How many updates ahead of the current one are prefetched, as they are copied in sorted order.
const AHEAD: usize = 8;

#[derive(Clone, Default)]
struct Range {
    sealed: Vec<Batch>,
    open: Batch,
}

#[derive(Default)]
pub struct Unsorted {
    pub batches: Vec<Arc<Batch>>,
    ranges: Vec<Range>,
}

fn sort<'b>(batches: impl Iterator<Item = &'b Batch>, builder: &mut Builder) {
    let updates = consolidate(batches.flat_map(Batch::iter));
    for (index, update) in updates.iter().enumerate() {
        if let Some(later) = updates.get(index + AHEAD) {
            prefetch(later.row.bytes);
            later.row.text().first().into_iter().for_each(prefetch);
        }
        builder.push(*update);
    }
}

impl Unsorted {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.ranges.is_empty()
    }

    /// Moves the batches' updates to their ranges, if they are many.
    pub fn divide(&mut self) {
        if self.batches.len() <= MANY && self.ranges.is_empty() {
            return;
        }
        self.ranges.resize(1 << RANGE_BITS, Range::default());
        for batch in self.batches.drain(..) {
            for update in batch.iter() {
                let Range { sealed, open } =
                    &mut self.ranges[(update.key.hash >> (32 - RANGE_BITS)) as usize];
                open.push(update);
                if open.len() == RANGE_ROWS || open.is_full() {
                    sealed.push(open.seal());
                }
            }
        }
    }

    /// Gives `builder` the net effect of all the updates.
    pub fn sort_into(mut self, builder: &mut Builder) {
        self.divide();
        sort(self.batches.iter().map(|batch| &**batch), builder);
        for Range { sealed, open } in self.ranges {
            sort(sealed.iter().chain([&open]), builder);
        }
    }
}
