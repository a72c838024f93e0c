//! A trace that belongs to one operator, as the output trace of differential-dataflow's `reduce` does.

use std::cell::Cell;
use std::rc::Rc;

use differential_dataflow::trace::{Description, Span, Trace as _, TraceReader};
use timely::dataflow::operators::generic::OperatorInfo;
use timely::progress::Antichain;
use timely::progress::frontier::AntichainRef;

use super::merger::merge;
use super::{Batcher, Pinned, Restored, Spine, StoredBatch};
use crate::dataflow::Time;
use crate::dataflow::storage::{Archive, Persist, Storage};

pub struct Trace {
    restored: Restored,
    spine: Spine,
    /// How many batches the spine has been given, which is its time.
    upper: Time,
    /// How many updates cursors have read since the last full merge, only to find that they cancel.
    wasted: Rc<Cell<usize>>,
}

impl Trace {
    pub fn new(storage: &Storage) -> Trace {
        let spine = Spine::new(OperatorInfo::new(0, 0, Rc::from([])), None, None);
        Trace { restored: Restored::new(storage), spine, upper: 0, wasted: Rc::default() }
    }

    /// The spine's batches, oldest first.
    fn recent(&self) -> Vec<StoredBatch> {
        let mut batches = Vec::new();
        self.spine.map_spans(|span| batches.extend(span.inner.clone()));
        batches
    }

    pub fn pin(&self) -> Pinned {
        let mut batches = Vec::with_capacity(16);
        batches.extend(self.restored.batches.iter().map(StoredBatch::pin));
        self.spine.map_spans(|span| batches.extend(span.inner.as_ref().map(StoredBatch::pin)));
        Pinned { batches, wasted: Some(self.wasted.clone()) }
    }

    pub fn insert(&mut self, batch: Option<StoredBatch>) {
        let Some(batch) = batch else { return };
        let [lower, upper, since] = [self.upper, self.upper + 1, 0].map(Antichain::from_elem);
        self.upper += 1;
        self.spine.insert(Span::new(Description::new(lower, upper, since), Some(batch)));
        self.spine.set_physical_compaction(AntichainRef::new(&[self.upper]));
        // The spine merges by size alone, so cursors could pass the same cancelled rows for ever.
        let len = || self.restored.batches.iter().chain(&self.recent()).map(StoredBatch::len).sum();
        if self.wasted.get() > 0 && self.wasted.get() > len() {
            let merged = self.take_merged();
            self.insert(merged);
        }
    }

    /// Takes all of it, as one batch.
    pub(super) fn take_merged(&mut self) -> Option<StoredBatch> {
        let old = std::mem::replace(self, Trace::new(&self.restored.storage));
        let batches = [old.restored.batches.clone(), old.recent()].concat();
        drop(old);
        batches.into_iter().rev().fold(None, |newer, older| match newer {
            Some(newer) => merge(&older, &newer),
            None => Some(older),
        })
    }
}

impl Persist for Trace {
    fn persist(&mut self, archive: &mut Archive) {
        self.restored.persist_with(self.recent(), archive);
    }
}

/// A trace, with the updates that the commit in hand has for it.
pub struct StagedTrace {
    pub trace: Trace,
    pub staged: Batcher,
}

impl StagedTrace {
    pub fn new(storage: &Storage) -> StagedTrace {
        StagedTrace { trace: Trace::new(storage), staged: Batcher::new(storage) }
    }

    /// Makes the staged updates a part of the trace.
    pub fn commit(&mut self) {
        self.trace.insert(self.staged.sort());
    }
}
