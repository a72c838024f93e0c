//! Gathers an operator's updates into batches, each addressed to the worker that is to take it.
//!
//! A keyed update is addressed as it is made, so exchanging it copies nothing.

use std::sync::Arc;

use crate::dataflow::rows::{Batch, Key};

/// One output of an operator.
#[derive(Clone)]
pub struct Port {
    pub(super) worker: usize,
    /// A batch for each worker.
    pub(super) open: Vec<Batch>,
    sealed: Vec<(usize, Arc<Batch>)>,
}

impl Port {
    pub fn new(worker: usize, workers: usize) -> Port {
        Port { worker, open: vec![Batch::default(); workers], sealed: Vec::new() }
    }

    #[inline]
    pub(super) fn seal_if_full(&mut self, worker: usize) {
        if self.open[worker].is_full() {
            self.sealed.push((worker, Arc::new(self.open[worker].seal())));
        }
    }

    /// The batch that takes the next update that stays on this worker.
    #[inline]
    pub fn local(&mut self) -> &mut Batch {
        self.seal_if_full(self.worker);
        &mut self.open[self.worker]
    }

    /// The batch that takes the next update for the worker that owns `key`.
    #[inline]
    pub fn for_owner(&mut self, key: Key<'_>) -> &mut Batch {
        let worker = key.worker(self.open.len());
        self.seal_if_full(worker);
        &mut self.open[worker]
    }

    /// Emits a batch as it is.
    pub fn pass_on(&mut self, batch: &Arc<Batch>) {
        self.sealed.push((self.worker, batch.clone()));
    }

    pub(super) fn take(&mut self) -> Vec<(usize, Arc<Batch>)> {
        let open = self.open.iter_mut().enumerate().filter(|(_, batch)| !batch.is_empty());
        self.sealed.extend(open.map(|(worker, batch)| (worker, Arc::new(batch.seal()))));
        std::mem::take(&mut self.sealed)
    }
}

/// All the outputs of a stateful operator.
pub struct Outputs {
    pub ports: Vec<Port>,
}

impl Outputs {
    /// The output of an operator that has only one.
    #[inline]
    pub fn only(&mut self) -> &mut Port {
        &mut self.ports[0]
    }
}
