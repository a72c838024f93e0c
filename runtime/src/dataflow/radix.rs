//! Feeds an operator a huge commit one range of keys at a time, so that its state stays in cache.

use std::sync::Arc;

use super::batch::Batch;
use super::operator::{Outputs, Stateful};
use super::row::hash;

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
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for (row, diff) in batch.iter() {
            let Range { open, sealed } = &mut self.ranges[(hash(row.key()) >> 56) as usize];
            open[port].push(row, diff);
            if open[port].len() == ROWS {
                sealed.push((port, Arc::new(open[port].seal())));
            }
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        while !self.is_flushing {
            let Some(Range { open, sealed }) = self.ranges.pop() else { return false };
            let rest = open.into_iter().map(Arc::new).enumerate();
            for (port, batch) in sealed.into_iter().chain(rest).filter(|(_, rows)| !rows.is_empty())
            {
                self.operator.absorb(port, batch, out);
                self.is_flushing = true;
            }
        }
        self.is_flushing = self.operator.flush(out);
        true
    }
}
