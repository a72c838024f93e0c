//! Feeds an operator a huge commit one range of keys at a time, so that its state stays in cache.

use std::sync::Arc;

use crate::dataflow::operators::{Outputs, Stateful};
use crate::dataflow::rows::Batch;

const RANGES: usize = 256;
/// Small enough that the open batches of all the ranges fit in cache together.
const ROWS: usize = 64;

#[derive(Clone, Default)]
struct Range {
    open: [Batch; 2],
    sealed: Vec<(usize, Arc<Batch>)>,
}

/// For a run of one commit, and an operator of two inputs whose keys do not affect each other.
pub struct ByRange<S> {
    ranges: Vec<Range>,
    operator: S,
    is_flushing: bool,
}

impl<S> ByRange<S> {
    pub fn new(operator: S) -> Self {
        ByRange { ranges: vec![Range::default(); RANGES], operator, is_flushing: false }
    }
}

impl<S: Stateful> Stateful for ByRange<S> {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for update in batch.iter() {
            let Range { open, sealed } = &mut self.ranges[(update.key.hash >> 24) as usize];
            open[input].push(update);
            if open[input].len() == ROWS || open[input].is_full() {
                sealed.push((input, Arc::new(open[input].seal())));
            }
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        while !self.is_flushing {
            let Some(Range { open, sealed }) = self.ranges.pop() else { return false };
            let rest = open.into_iter().map(Arc::new).enumerate();
            for (input, batch) in
                sealed.into_iter().chain(rest).filter(|(_, rows)| !rows.is_empty())
            {
                self.operator.absorb(input, batch, out);
                self.is_flushing = true;
            }
        }
        self.is_flushing = self.operator.flush(out);
        true
    }
}
