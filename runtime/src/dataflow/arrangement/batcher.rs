//! Gathers a commit's updates, and sorts them into a batch. If they outgrow memory, it sorts on disk.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::unsorted::Unsorted;
use super::{Builder, Merging, Pinned, Run, SortedBatch, StoredBatch, Trace};
use crate::dataflow::rows::Batch;
use crate::dataflow::storage::Storage;
use crate::run::memory::Charge;

/// A part ends at this many keys, or once it has this many updates.
const PART_KEYS: usize = 256;
const PART_UPDATES: usize = 4096;

pub struct Batcher {
    sealed: Unsorted,
    open: Batch,
    charge: Charge,
    /// The updates that have been sorted already.
    sorted: Option<Box<Trace>>,
    /// The batch that is being given out in parts, and the number of its next key.
    parts: Option<(StoredBatch, usize)>,
    storage: Storage,
    merging: Merging,
}

/// Some consecutive keys of a batch. Downstream operators and the cache get a turn between parts.
pub struct Part {
    batch: Rc<SortedBatch>,
    keys: Range<usize>,
}

impl Part {
    /// The part of `batch` that starts at key number `next`, which moves past it.
    pub fn take(batch: &StoredBatch, next: &mut usize) -> Part {
        let (batch, first, mut updates) = (batch.pin(), *next, 0);
        let fits = |run: &Run| {
            updates += run.len();
            updates - run.len() < PART_UPDATES
        };
        *next += batch.runs_from(first).take(PART_KEYS).take_while(fits).count();
        Part { batch, keys: first..*next }
    }

    pub fn runs(&self) -> impl Iterator<Item = Run<'_>> + Clone {
        self.batch.runs_from(self.keys.start).take(self.keys.len())
    }

    pub fn hashes(&self) -> impl Iterator<Item = u32> {
        self.batch.hashes_from(self.keys.start).take(self.keys.len())
    }

    pub fn is_last(&self) -> bool {
        self.keys.end == self.batch.summary.keys
    }
}

impl Batcher {
    pub fn new(storage: &Storage) -> Batcher {
        Batcher::with(storage, Merging::Adds)
    }

    /// If rows replace each other, a key may be added only once between calls of [`Batcher::spill`].
    pub fn with(storage: &Storage, merging: Merging) -> Batcher {
        let (charge, storage) = (Charge::new(&storage.cache.memory), storage.clone());
        let (sealed, open, sorted, parts) = Default::default();
        Batcher { sealed, open, charge, sorted, parts, storage, merging }
    }

    pub fn add(&mut self, batch: Arc<Batch>) {
        self.hold(batch);
        self.sealed.divide();
    }

    /// As [`Batcher::add`], for batches that will most likely be taken unsorted.
    pub fn hold(&mut self, batch: Arc<Batch>) {
        self.charge.add(batch.size_with_documents());
        self.sealed.batches.push(batch);
        if self.charge.is_excessive() {
            self.spill();
        }
    }

    /// The batch that takes the next update.
    #[inline]
    pub fn open(&mut self) -> &mut Batch {
        if self.open.is_full() {
            let full = Arc::new(self.open.seal());
            self.add(full);
        }
        &mut self.open
    }

    /// Sorts the updates so far into a trace, where they cancel and from where they can go to disk.
    pub fn spill(&mut self) {
        let batch = self.sort_rest();
        self.sorted.get_or_insert_with(|| Trace::new(&self.storage).into()).insert(batch);
        self.storage.cache.relieve();
    }

    pub fn clear(&mut self) {
        *self = Batcher::with(&self.storage, self.merging);
    }

    /// What it has spilled, if anything.
    pub fn spilled(&self) -> Option<Pinned> {
        self.sorted.as_deref().map(Trace::pin)
    }

    /// Takes the batches that it holds, unless some have been spilled.
    pub fn take_unsorted(&mut self) -> Option<Vec<Arc<Batch>>> {
        self.sorted.is_none().then(|| {
            self.charge.clear();
            std::mem::take(&mut self.sealed.batches)
        })
    }

    fn sort_rest(&mut self) -> Option<StoredBatch> {
        if !self.open.is_empty() {
            self.sealed.batches.push(Arc::new(self.open.seal()));
        }
        (!self.sealed.is_empty()).then_some(())?;
        let mut builder = Builder::new(&self.storage, self.merging);
        std::mem::take(&mut self.sealed).sort_into(&mut builder);
        self.charge.clear();
        builder.finish()
    }

    /// Takes the net effect of the updates so far, unless there is none.
    pub fn sort(&mut self) -> Option<StoredBatch> {
        let rest = self.sort_rest();
        let Some(mut sorted) = self.sorted.take() else { return rest };
        sorted.insert(rest);
        sorted.take_merged()
    }

    /// Returns the next part of the sorted updates. The last part comes with the whole batch, and
    /// the batcher then starts afresh.
    pub fn next_part(&mut self) -> Option<(Part, Option<StoredBatch>)> {
        let (batch, mut next) = self.parts.take().or_else(|| Some((self.sort()?, 0)))?;
        let part = Part::take(&batch, &mut next);
        if part.is_last() {
            return Some((part, Some(batch)));
        }
        self.parts = Some((batch, next));
        Some((part, None))
    }
}
