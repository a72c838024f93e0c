//! The schema's `reduce`, and grouped totals, as aggregates that retract.
//!
//! An input row has a slot for each reducer, and an output row has the key and their results.
//! One trace has each key's output row, with its accumulators as a note. Sums need no more. For the
//! reducers that must fall back when a row goes, another trace has the candidates, in order of rank.

mod fold;
mod group;
mod hashed;
mod pick;
mod reducer;
mod results;
mod sorted;

use super::program::Program;
use crate::dataflow::rows::{KeyMap, Row, Update};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::{Blame, DocumentReducer, Reduce};
use group::Group;
use hashed::HashedGroups;
use results::Results;
use sorted::SortedGroups;

impl<'s> Flow<'s> {
    /// One row for each key of `input`. State: that row with its accumulators, and the candidates
    /// of each reducer that is no sum, unless nothing is ever taken back.
    pub fn reduce(&self, input: &Collection<'s>, spec: Reduce) -> Collection<'s> {
        let meter = self.next_meter("reduce");
        // A fold needs its documents in order, so it would hold them all anyway.
        let can_hash = !self.run.commits_matter && spec.document != DocumentReducer::Fold;
        let sorted = SortedGroups::new(self, Results::new(self, spec), &self.storage(&meter));
        match can_hash {
            true => self.per_commit(meter, [input.stream()], HashedGroups::new(self, sorted)),
            false => self.stateful(meter, [input.stream()], sorted),
        }
    }

    /// Reduces what `program` emits for each row, where no two rows share a key. State: none.
    pub fn map_and_reduce(
        &self,
        input: &Collection<'s>,
        spec: Reduce,
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let (mut program, mut results) = (self.evaluator(blame, program), Results::new(self, spec));
        self.stateless(self.next_meter("map_and_reduce"), input, move |batch, out| {
            for Update { key: source, row, diff, .. } in batch.iter() {
                let mut groups = KeyMap::default();
                results.copies = diff;
                for part in program.rows([row, Row::EMPTY], diff).iter() {
                    let group = groups.get_or_insert_with(part.key, || Group::new(&results.spec));
                    results.update(group, part, None);
                }
                groups.into_entries().visit(usize::MAX, |key, mut group| {
                    let row = results.row(key, &mut group, None);
                    results::emit(source.hash, row, diff, out);
                });
            }
        })
    }
}
