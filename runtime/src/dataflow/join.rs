//! Joins, and putting a join's rows back on the workers that own their keys.

use differential_dataflow::consolidation::consolidate;
use serde::{Deserialize, Serialize};
use timely::dataflow::operators::vec::Map;

use super::operator::{Outputs, Stateful};
use super::program::evaluate;
use super::{Flow, Keep, Program, Row, Rows, row};
use crate::sql::Context;

/// Sorts by its hash, so that arranging seldom has to look at the bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Key {
    hash: u64,
    bytes: smallvec::SmallVec<[u8; 48]>,
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}

#[derive(Default)]
struct Regroup(Vec<(Row, isize)>);

impl Stateful for Regroup {
    type Input = (u64, Row, isize);

    fn absorb(&mut self, _: usize, (_, row, diff): Self::Input, _: &mut Outputs) {
        self.0.push((row, diff));
    }

    fn flush(&mut self, out: &mut Outputs) {
        consolidate(&mut self.0);
        self.0.drain(..).for_each(|(row, diff)| out.give(0, row, diff));
    }
}

impl<'s> Flow<'s> {
    /// Each pair of rows with equal first cells, as the other cells of the left and then of the
    /// right. It has the left's document, or else the right's. State: both inputs.
    pub fn join(&self, left: &Rows<'s>, right: &Rows<'s>) -> Rows<'s> {
        let keyed = |rows: &Rows<'s>| {
            rows.0
                .clone()
                .map(|row| (Key { hash: row::hash(row.key()), bytes: row.key().into() }, row))
        };
        let mut scratch = Vec::new();
        Rows(keyed(left).join_map(keyed(right), move |_, left, right| {
            Row::new(
                &mut scratch,
                left.iter().skip(1).chain(right.iter().skip(1)),
                left.document.clone().or_else(|| right.document.clone()),
            )
        }))
    }

    /// Sends each row to the worker of the key that `program` emits for it, and cancels the rows
    /// that came and went within a commit. State: one commit's rows.
    pub fn regroup(&self, input: &Rows<'s>, program: Program) -> Rows<'s> {
        if !self.run.commits_matter {
            return input.clone();
        }
        let mut cx = Context::new(self.run.pipeline.clone());
        let routed = input.0.inner.clone().map(move |(row, _, diff)| {
            cx.reset();
            // A row whose key fails is reported by what comes next, on any worker.
            let hash = evaluate(&cx, program, Keep::All, &row)
                .ok()
                .and_then(|records| Some(row::hash(records.first()?.key())));
            (row::route(hash.unwrap_or(0)), row, diff)
        });
        self.stateful("Regroup", [routed], |(route, ..)| *route, 1, Regroup::default()).remove(0)
    }
}
