//! Operators that run a program on each row.

use foldhash::HashSet;
use timely::dataflow::operators::Exchange;

use super::program::Program;
use crate::dataflow::rows::{Batch, Header, Row, Update};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::{Blame, Keep};

/// Says which of `keys` are followed by an equal one, unless none is.
#[inline]
pub fn superseded<'k>(keys: impl Iterator<Item = &'k [u8]>) -> Option<Vec<bool>> {
    let keys: smallvec::SmallVec<[_; 24]> = keys.collect();
    // One row's keys tend to differ at the end, and are too few to be worth hashing.
    let same = |a: &[u8], b: &[u8]| a.last_chunk::<8>() == b.last_chunk::<8>() && a == b;
    let repeats = |at: usize| keys[..at].iter().any(|other| same(other, keys[at]));
    (keys.spilled() || (1..keys.len()).any(repeats)).then(|| {
        let mut seen = HashSet::default();
        let mut superseded: Vec<_> = keys.iter().rev().map(|key| !seen.insert(*key)).collect();
        superseded.reverse();
        superseded
    })
}

/// Of the last `count` rows of `batch`, keeps the last with each identity.
fn keep_last_per_key(batch: &mut Batch, count: usize) {
    let made = (batch.len() - count..batch.len()).map(|index| batch.get(index));
    let identities = made.clone().map(|update| Header::of(update.row).identity.expect_bytes());
    if let Some(gone) = superseded(identities) {
        let kept: Batch = made.zip(gone).filter(|(_, gone)| !gone).map(|(kept, _)| kept).collect();
        (0..count).for_each(|_| batch.pop());
        kept.iter().for_each(|update| batch.push(update));
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each row. State: none; taking a row back runs the program again.
    pub fn flat_map(
        &self,
        input: &Collection<'s>,
        keep: Keep,
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let mut runner = self.runner(blame, program);
        self.stateless(self.next_meter("flat_map"), input, move |batch, out| {
            for Update { key, row, diff, .. } in batch.iter() {
                let count = runner.rows((key.hash, [row, Row::EMPTY]), diff, out);
                if keep == Keep::LastPerKey && count > 1 {
                    keep_last_per_key(&mut out.open[out.worker], count);
                }
            }
        })
    }

    /// The rows for which `program` emits something. State: none.
    pub fn filter(&self, input: &Collection<'s>, program: Program) -> Collection<'s> {
        let mut program = self.evaluator(Blame::Derivation, program);
        self.stateless(self.next_meter("filter"), input, move |batch, out| {
            for update in batch.iter() {
                if !program.rows([update.row, Row::EMPTY], update.diff).is_empty() {
                    out.local().push(update);
                }
            }
        })
    }

    /// Moves each row to the worker that its program [routed](super::Emitter::route) it to. State: none.
    pub fn exchange(&self, input: &Collection<'s>) -> Collection<'s> {
        let input = self.counted(input, self.next_meter("exchange"));
        if !self.run.commits_matter || self.scope.peers() == 1 {
            return input;
        }
        self.collection_of(input.stream().exchange(|(worker, _)| *worker as u64))
    }
}
