//! A trace that belongs to one operator, as the output trace of differential-dataflow's `reduce` does.

use std::cell::Cell;
use std::rc::Rc;

use differential_dataflow::trace::implementations::spine_fueled::Merger as _;
use differential_dataflow::trace::{Description, Span, Trace as _, TraceReader};
use timely::dataflow::operators::generic::OperatorInfo;
use timely::progress::Antichain;
use timely::progress::frontier::AntichainRef;

use super::merger::Merger;
use super::{Batcher, Cursor, SortedBatch, Spine};
use crate::dataflow::Time;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Key, Update};

pub struct Trace {
    spine: Spine,
    /// How many batches the spine has been given, which is its time.
    upper: Time,
    /// The spine's batches, oldest first.
    batches: Vec<Rc<SortedBatch>>,
    /// How many updates cursors have read since the last full merge, only to find that they cancel.
    wasted: Cell<usize>,
}

impl Default for Trace {
    fn default() -> Trace {
        let spine = Spine::new(OperatorInfo::new(0, 0, Rc::from([])), None, None);
        Trace { spine, upper: 0, batches: Vec::new(), wasted: Cell::new(0) }
    }
}

impl Trace {
    #[inline]
    pub fn cursor<'t>(&'t self, key: Key<'t>) -> Cursor<'t> {
        Cursor::new(&self.batches, key, Some(&self.wasted))
    }

    /// The row of `key`, in a trace that never has more than one for a key.
    #[inline]
    pub fn only_row(&self, key: Key<'_>) -> Option<Update<'_>> {
        self.batches.iter().rev().find_map(|batch| batch.find(key))?.find(|update| update.diff > 0)
    }

    pub fn insert(&mut self, batch: Option<SortedBatch>) {
        let Some(batch) = batch else { return };
        self.push(Rc::new(batch));
        // The spine merges by size alone, so cursors could pass the same cancelled rows for ever.
        if self.wasted.get() > self.batches.iter().map(|batch| batch.len()).sum() {
            let batches = std::mem::take(self).batches.into_iter().rev();
            let merged = batches.fold(None, |newer, older| match newer {
                Some(newer) => merge(&older, &newer).map(Rc::new),
                None => Some(older),
            });
            merged.into_iter().for_each(|batch| self.push(batch));
        }
    }

    fn push(&mut self, batch: Rc<SortedBatch>) {
        let [lower, upper, since] = [self.upper, self.upper + 1, 0].map(Antichain::from_elem);
        self.upper += 1;
        self.spine.insert(Span::new(Description::new(lower, upper, since), Some(batch)));
        self.spine.set_physical_compaction(AntichainRef::new(&[self.upper]));
        self.batches.clear();
        self.spine.map_spans(|span| self.batches.extend(span.inner.clone()));
    }
}

fn merge(older: &SortedBatch, newer: &Rc<SortedBatch>) -> Option<SortedBatch> {
    let (mut merger, mut fuel) = (Merger::new(older, newer, AntichainRef::new(&[])), isize::MAX);
    merger.work(older, newer, &mut fuel);
    merger.done()
}

/// A trace, with the updates that the commit in hand has for it.
pub struct StagedTrace {
    pub trace: Trace,
    pub staged: Batcher,
}

impl StagedTrace {
    pub fn new(meter: &Meter) -> StagedTrace {
        StagedTrace { trace: Trace::default(), staged: Batcher::new(meter.clone()) }
    }

    /// Makes the staged updates a part of the trace.
    pub fn commit(&mut self) {
        self.trace.insert(self.staged.sort());
    }
}
