//! Arrangements: differential-dataflow's traces, over batches of flowc's packed rows.
//!
//! differential-dataflow decides when batches merge, and how operators share them. A batch holds
//! no times, because only one commit is ever in flight: an operator reads the trace as it was
//! before that commit, and the commit's own batch beside it.

mod batcher;
mod builder;
mod cursor;
mod merger;
mod sorted_batch;
#[cfg(test)]
mod tests;
mod trace;

use std::rc::Rc;

use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::spine_fueled;

pub use batcher::Batcher;
pub use cursor::Cursor;
pub use sorted_batch::{Run, SortedBatch};
pub use trace::{StagedTrace, Trace};

use super::operators::to_addressee;
use super::{Collection, Flow};

type Spine = spine_fueled::Spine<Rc<SortedBatch>>;

/// A collection that is indexed by key.
#[derive(Clone)]
pub enum Arrangement<'s> {
    Trace(Arranged<'s, TraceAgent<Spine>>),
    /// A run of one commit builds no index, since its joins hash their inputs instead.
    Unindexed(Collection<'s>),
}

impl<'s> Flow<'s> {
    /// Indexes `input` by its keys, with differential-dataflow's `arrange`. State: its rows.
    pub fn arrange(&self, input: &Collection<'s>) -> Arrangement<'s> {
        let meter = self.next_meter("arrange");
        if !self.run.commits_matter {
            return Arrangement::Unindexed(self.counted(input, meter));
        }
        let batcher = |_, _| Batcher::new(meter);
        Arrangement::Trace(arrange_core(input.stream(), to_addressee(), "Arrange", batcher))
    }
}
