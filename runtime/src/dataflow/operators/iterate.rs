//! A recursive CTE that reads tables, on differential-dataflow's `iterate`.
//!
//! Within the loop an update has a round as well as a commit, which flowc's own batches have no room
//! for. So the loop uses differential-dataflow's own joins and traces, which are only in memory.

use std::cell::Cell;
use std::rc::Rc;

use differential_dataflow::operators::Iterate;
use differential_dataflow::{AsCollection, VecCollection};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::{Filter, Map};
use timely::order::Product;

use super::program::Program;
use crate::dataflow::rows::{Row, Update, hash};
use crate::dataflow::worker::Stage;
use crate::dataflow::{Collection, Flow, Time};
use crate::spec::dataflow::Blame;
use crate::sql::endless_recursion;

const MAX_ROUNDS: u64 = 10_000;
/// One commit may take so many bytes of rows round the loop on each worker, and a multiple of its input.
const MAX_BYTES: usize = 512 << 20;
const TIMES_INPUT: usize = 64;
/// The estimated overhead of a row, beside its own bytes.
const ROW_BYTES: usize = 64;

/// A key, and a row without a document.
type Keyed = (Vec<u8>, Vec<u8>);
type Looping<'i> = VecCollection<'i, Product<Time, u64>, Keyed>;

/// One recursive SELECT. Its last program gives the next rows, keyed as the first rows are.
pub struct Branch<'b, 's> {
    /// The program that runs first, on a row of the CTE.
    pub first: Program,
    pub hops: &'b [Hop<'b, 's>],
}

/// A join of the keyed rows so far with `other`, and the program that takes each pair.
pub struct Hop<'b, 's> {
    pub other: &'b Collection<'s>,
    pub is_left_join: bool,
    pub program: Program,
}

/// One row for each key.
fn first_of_each(rows: Looping<'_>) -> Looping<'_> {
    rows.reduce(|_, rows, first| first.push((rows[0].0.clone(), 1)))
}

/// The pairs of rows with equal keys.
fn pairs<'i>(left: Looping<'i>, right: Looping<'i>) -> Looping<'i> {
    left.join_map(right, |_, left, right| (left.clone(), right.clone()))
}

impl<'s> Flow<'s> {
    /// Adds the size of its rows to `input_bytes`.
    fn unpacked(
        &self,
        input: &Collection<'s>,
        input_bytes: Rc<Cell<usize>>,
    ) -> VecCollection<'s, Time, Keyed> {
        let stream = input.stream().unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(
            Pipeline,
            "Unpack",
            |_, _| {
                move |input, output| {
                    input.for_each(|capability, batches| {
                        let commit = *capability.least().expect("a batch belongs to a commit");
                        let mut session = output.session(&capability);
                        for Update { key, row, diff, .. } in
                            batches.iter().flat_map(|(_, batch)| batch.iter())
                        {
                            input_bytes.update(|bytes| bytes + ROW_BYTES + row.bytes.len());
                            session.give(((key.bytes.to_vec(), row.bytes.to_vec()), commit, diff));
                        }
                    });
                }
            },
        );
        stream.as_collection()
    }

    fn packed(&self, rows: VecCollection<'s, Time, Keyed>) -> Collection<'s> {
        let (mut port, meter) = (self.port(), self.next_meter("iterate"));
        self.collection_of(rows.inner.unary::<CapacityContainerBuilder<_>, _, _, _>(
            Pipeline,
            "Pack",
            |_, _| {
                move |input, output| {
                    input.for_each(|capability, updates| {
                        meter.add_rows_out(updates.len());
                        for ((_, row), _, diff) in updates.drain(..) {
                            port.local().push(Update::unkeyed(hash(&row), Row::of(&row), diff));
                        }
                        output.session(&capability).give_container(&mut port.take());
                    });
                }
            },
        ))
    }

    /// What `program` makes of each pair of rows.
    fn mapped<'i>(&self, pairs: Looping<'i>, program: Program) -> Looping<'i> {
        let mut program = self.evaluator(Blame::Derivation, program);
        let results = pairs.inner.flat_map(move |((left, right), time, diff)| {
            let made = program.rows([Row::of(&left), Row::of(&right)], diff).iter();
            Vec::from_iter(
                made.map(|each| ((each.key.bytes.to_vec(), each.row.bytes.to_vec()), time, diff)),
            )
        });
        results.as_collection()
    }

    /// Ends the loop with a fault, if it goes past the limits.
    fn limited<'i>(&self, rows: Looping<'i>, input_bytes: Rc<Cell<usize>>) -> Looping<'i> {
        let (faults, stage) = (self.faults.clone(), Stage::Derivation(self.derivation));
        let error = endless_recursion().at(self.run.collection(self.derivation).at_query());
        let (mut commit, mut bytes, mut has_failed) = (0, 0usize, false);
        let allowed = rows.inner.filter(move |((_, row), time, diff)| {
            if std::mem::replace(&mut commit, time.outer) != time.outer {
                bytes = 0;
            }
            bytes =
                bytes.saturating_add((ROW_BYTES + row.len()).saturating_mul(diff.unsigned_abs()));
            let is_past =
                time.inner >= MAX_ROUNDS || bytes > MAX_BYTES + TIMES_INPUT * input_bytes.get();
            if is_past && !std::mem::replace(&mut has_failed, true) {
                faults.add(stage, error.clone(), 1);
            }
            !has_failed
        });
        allowed.as_collection()
    }

    /// The rows of `initial`, and those that `branches` make of each row, until there are no more.
    /// If it `is_distinct`, one row for each key counts. State: every input, and every row.
    pub fn iterate(
        &self,
        initial: &Collection<'s>,
        branches: &[Branch<'_, 's>],
        is_distinct: bool,
    ) -> Collection<'s> {
        let input_bytes = Rc::<Cell<usize>>::default();
        let initial = self.unpacked(initial, input_bytes.clone());
        let rows = self.scope.iterate(|scope, previous: Looping| {
            let mut next = initial.enter(scope);
            for Branch { first, hops } in branches {
                let mut rows =
                    self.mapped(previous.clone().map(|(_, row)| (row, Vec::new())), *first);
                for Hop { other, is_left_join, program } in *hops {
                    let other = self.unpacked(other, input_bytes.clone()).enter(scope);
                    let mut matched = pairs(rows.clone(), other.clone());
                    if *is_left_join {
                        let keys = first_of_each(other.map(|(key, _)| (key, Vec::new())));
                        let all = rows.clone().map(|(_, row)| (row, Vec::new()));
                        matched = matched.concat(all).concat(pairs(rows, keys).negate());
                    }
                    rows = self.mapped(matched, *program);
                }
                next = next.concat(rows);
            }
            let next = if is_distinct { first_of_each(next) } else { next.consolidate() };
            self.limited(next, input_bytes.clone())
        });
        self.packed(rows.consolidate())
    }
}
