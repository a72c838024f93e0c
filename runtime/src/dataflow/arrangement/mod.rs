//! Arrangements: differential-dataflow's traces, over batches of flowc's packed rows.
//!
//! differential-dataflow decides when batches merge, and how operators share them. A batch holds
//! no times, because only one commit is ever in flight: an operator reads the trace as it was
//! before that commit, and the commit's own batch beside it.

mod batcher;
mod builder;
mod cursor;
mod lookahead;
mod merger;
mod page;
mod pinned;
mod restored;
mod sorted_batch;
mod stored;
#[cfg(test)]
mod tests;
mod trace;
mod unsorted;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::batcher::Extract;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::spine_fueled;
use timely::progress::frontier::AntichainRef;

pub use batcher::{Batcher, Part};
pub use builder::Builder;
pub use cursor::Cursor;
pub use pinned::{Pinned, Scan};
pub use restored::Restored;
pub use sorted_batch::{Merging, Run, SortedBatch};
pub use stored::StoredBatch;
pub use trace::{StagedTrace, Trace};

use super::checkpoint::Gate;
use super::meter::Meter;
use super::operators::to_addressee;
use super::rows::Batch;
use super::storage::{Archive, Persist};
use super::{Collection, Flow, Time};

type Spine = spine_fueled::Spine<StoredBatch>;

/// A collection that is indexed by key.
#[derive(Clone)]
pub struct Arrangement<'s> {
    pub(super) arranged: Arranged<'s, TraceAgent<Spine>>,
    pub(super) restored: Rc<RefCell<Restored>>,
}

/// The batcher of `arrange`.
struct Arranger {
    batcher: Batcher,
    gate: Gate,
    meter: Meter,
}

impl differential_dataflow::batcher::Batcher<Vec<(usize, Arc<Batch>)>> for Arranger {
    fn insert(&mut self, batches: &mut Vec<(usize, Arc<Batch>)>) {
        for (_, batch) in batches.drain(..).filter(|_| self.gate.is_open()) {
            self.meter.add_rows_in(batch.len());
            self.batcher.add(batch);
        }
    }
}

impl Extract for Arranger {
    type Time = Time;
    type Output = StoredBatch;

    /// Every update that it holds belongs to the one commit in flight, so none is kept back.
    fn extract(&mut self, _: AntichainRef<Time>) -> (Option<StoredBatch>, AntichainRef<'_, Time>) {
        let _timer = self.meter.start();
        let batch = self.batcher.sort().inspect(|batch| self.meter.add_rows_out(batch.len()));
        (batch, AntichainRef::new(&[]))
    }
}

/// Reads an arrangement for checkpoints.
struct Saver {
    trace: TraceAgent<Spine>,
    restored: Rc<RefCell<Restored>>,
}

impl Persist for Saver {
    fn persist(&mut self, archive: &mut Archive) {
        let mut recent = Vec::new();
        self.trace.map_spans(|span| recent.extend(span.inner.clone()));
        self.restored.borrow_mut().persist_with(recent, archive);
    }
}

impl<'s> Flow<'s> {
    /// Indexes `input` by its keys, with differential-dataflow's `arrange`. State: its rows.
    pub fn arrange(&self, input: &Collection<'s>) -> Arrangement<'s> {
        let meter = self.next_meter("arrange");
        let storage = self.storage(&meter);
        let arranger = Arranger { batcher: Batcher::new(&storage), gate: self.gate(), meter };
        let arranged = arrange_core(input.stream(), to_addressee(), "Arrange", |_, _| arranger);
        let restored = Rc::new(RefCell::new(Restored::new(&storage)));
        let mut trace: TraceAgent<Spine> = Arranged::clone(&arranged).trace;
        // This reader must not hold merges back.
        trace.set_physical_compaction(AntichainRef::new(&[]));
        self.keep(Saver { trace, restored: restored.clone() });
        Arrangement { arranged, restored }
    }
}
