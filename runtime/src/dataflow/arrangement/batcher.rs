//! Gathers a commit's updates, and sorts them into a batch.

use std::sync::Arc;

use differential_dataflow::batcher::{self, Extract};
use timely::progress::frontier::AntichainRef;

use super::SortedBatch;
use super::builder::Builder;
use crate::dataflow::Time;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Batch, consolidate, prefetch};

/// How many updates ahead their bytes are asked for, as they are copied in sorted order.
const AHEAD: usize = 8;

pub struct Batcher {
    sealed: Vec<Arc<Batch>>,
    open: Batch,
    meter: Meter,
}

impl Batcher {
    pub fn new(meter: Meter) -> Batcher {
        Batcher { sealed: Vec::new(), open: Batch::default(), meter }
    }

    pub fn add(&mut self, batch: Arc<Batch>) {
        self.sealed.push(batch);
    }

    /// The batch that takes the next update.
    #[inline]
    pub fn open(&mut self) -> &mut Batch {
        if self.open.is_full() {
            self.sealed.push(Arc::new(self.open.seal()));
        }
        &mut self.open
    }

    /// Takes the net effect of the updates so far, unless there is none.
    pub fn sort(&mut self) -> Option<SortedBatch> {
        if self.sealed.is_empty() && self.open.is_empty() {
            return None;
        }
        let batches = self.sealed.iter().map(|batch| &**batch).chain([&self.open]);
        let updates = consolidate(batches.flat_map(Batch::iter));
        let mut builder = Builder::new(self.meter.clone());
        for (index, update) in updates.iter().enumerate() {
            if let Some(later) = updates.get(index + AHEAD) {
                prefetch(later.row.bytes);
                later.row.text().first().into_iter().for_each(prefetch);
            }
            builder.push(*update);
        }
        self.sealed.clear();
        self.open.clear();
        builder.finish()
    }
}

impl batcher::Batcher<Vec<(usize, Arc<Batch>)>> for Batcher {
    fn insert(&mut self, batches: &mut Vec<(usize, Arc<Batch>)>) {
        for (_, batch) in batches.drain(..) {
            self.meter.add_rows_in(batch.len());
            self.add(batch);
        }
    }
}

impl Extract for Batcher {
    type Time = Time;
    type Output = SortedBatch;

    /// Every update that it holds belongs to the one commit in flight, so none is kept back.
    fn extract(&mut self, _: AntichainRef<Time>) -> (Option<SortedBatch>, AntichainRef<'_, Time>) {
        let meter = self.meter.clone();
        let _timer = meter.start();
        let batch = self.sort().inspect(|batch| meter.add_rows_out(batch.len()));
        (batch, AntichainRef::new(&[]))
    }
}
