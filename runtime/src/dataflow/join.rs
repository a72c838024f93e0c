//! Joins, and putting a join's rows back on the workers that own their keys.

use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::VecCollection;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::{ValBatcher, ValSpine};
use foldhash::fast::FixedState;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Exchange, Operator};

use super::batch::Batch;
use super::keyed::{Keyed, Prefetch};
use super::operator::{BATCH, Outputs, Route, Stateful, to_addressee};
use super::prefetch::prefetch;
use super::program::evaluate;
use super::row::OwnedRow;
use super::{Flow, Program, Row, Rows, Time, row};

/// Adds the row that two rows join to. Neither has its key any more.
#[inline]
fn push_pair(out: &mut Batch, [left, right]: [Row<'_>; 2], diff: isize) {
    out.push_with(diff, left.shared.or(right.shared).cloned(), |out| {
        out.extend_from_slice(left.packed);
        out.extend_from_slice(right.packed);
    });
}

#[inline]
fn without_key(row: Row<'_>) -> Row<'_> {
    Row { packed: row.packed_from(1), ..row }
}

/// The join of a run that has one commit. It matches each row with those that came before it on
/// the other side, and keeps it only if more of those may come.
#[derive(Default)]
struct HashJoin {
    keys: Keyed<[Batch; 2]>,
    ended: [bool; 2],
}

impl Prefetch for [Batch; 2] {
    #[inline]
    fn prefetch_for_update(&self, _: usize) {
        self.iter().filter(|side| !side.is_empty()).for_each(|side| side.prefetch_from(0));
    }
}

impl Stateful for HashJoin {
    fn exhausted(&mut self, port: usize) {
        self.ended[port] = true;
    }

    fn absorb(&mut self, port: usize, batch: Arc<Batch>, out: &mut Outputs) {
        self.keys.expect(&batch);
        for (row, diff) in batch.iter() {
            let (key, row) = (row.key(), without_key(row));
            let matches = if self.ended[1 - port] {
                let Some(sides) = self.keys.get(key) else { continue };
                &sides[1 - port]
            } else {
                let sides = self.keys.touch(key, Default::default);
                sides[port].push(row, diff);
                &sides[1 - port]
            };
            for (other, copies) in matches.iter() {
                let pair = if port == 0 { [row, other] } else { [other, row] };
                push_pair(out.to(0), pair, diff * copies);
            }
        }
    }

    fn flush(&mut self, _: &mut Outputs) -> bool {
        self.keys = Keyed::default();
        false
    }
}

/// A row in an arrangement. Merges copy it many times, so it is small, its count is not atomic, and
/// it sorts by a hash.
type Held = (u64, Rc<OwnedRow>);

/// Rows by the hashes of their keys.
type Arrangement<'s> = Arranged<'s, TraceAgent<ValSpine<u64, Held, Time, isize>>>;

type Updates<D> = CapacityContainerBuilder<Vec<(D, Time, isize)>>;

impl<'s> Flow<'s> {
    /// Each pair of rows with equal first cells, as the other cells of the left and then of the
    /// right. It has the left's document, or else the right's. State: both inputs.
    pub fn join(&self, left: &Rows<'s>, right: &Rows<'s>) -> Rows<'s> {
        if !self.run.commits_matter {
            return self.stateful_rows("Join", &[left, right], Route::ByKey, HashJoin::default());
        }
        let pair = |_: &u64, left: &Held, right: &Held| Some([left.1.clone(), right.1.clone()]);
        self.pack_pairs(self.arrange(left).join_core(self.arrange(right), pair))
    }

    fn arrange(&self, rows: &Rows<'s>) -> Arrangement<'s> {
        let updates = self.routed(rows, Route::ByKey).unary::<Updates<_>, _, _, _>(
            to_addressee(),
            "Unpack",
            |_, _| {
                |input, output| {
                    input.for_each(|capability, batches| {
                        let Some(&time) = capability.least() else { return };
                        let mut session = output.session(&capability);
                        for (row, diff) in batches.iter().flat_map(|(_, batch)| batch.iter()) {
                            let held =
                                (FixedState::default().hash_one(row), Rc::new(row.to_owned()));
                            session.give(((row::hash(row.key()), held), time, diff));
                        }
                    });
                }
            },
        );
        arrange_core(updates, Pipeline, "Arrange", ValBatcher::new)
    }

    /// Joins each pair of rows, unless it was only the hashes of their keys that were equal.
    fn pack_pairs(&self, pairs: VecCollection<'s, Time, [Rc<OwnedRow>; 2]>) -> Rows<'s> {
        let (worker, mut batch) = (self.scope.index(), Batch::default());
        let pack =
            pairs.inner.unary::<CapacityContainerBuilder<_>, _, _, _>(Pipeline, "Pack", |_, _| {
                move |input, output| {
                    input.for_each(|capability, pairs| {
                        let mut session = output.session(&capability);
                        for pairs in pairs.chunks(BATCH) {
                            pairs
                                .iter()
                                .flat_map(|(pair, ..)| pair)
                                .for_each(|row| prefetch(&**row));
                            pairs
                                .iter()
                                .flat_map(|(pair, ..)| pair)
                                .for_each(|row| row.row().prefetch());
                            for ([left, right], _, diff) in pairs {
                                if left.row().key() == right.row().key() {
                                    push_pair(
                                        &mut batch,
                                        [left.row(), right.row()].map(without_key),
                                        *diff,
                                    );
                                }
                            }
                            session.give((worker, Arc::new(batch.seal())));
                        }
                    });
                }
            });
        self.collection_of(pack)
    }

    /// Sends each row to the worker of the key that `program` emits for it, so that the old and
    /// the new row of a key meet. State: none.
    pub fn regroup(&self, input: &Rows<'s>, program: Program) -> Rows<'s> {
        if !self.run.commits_matter || self.scope.peers() == 1 {
            return input.clone();
        }
        let (mut cx, mut keys) = (self.context(), Batch::default());
        let addressed = self.partition(input, move |row| {
            keys.clear();
            // A row whose key fails is reported by what comes next, on any worker.
            drop(evaluate(&mut cx, program, (row, 1), &mut keys));
            keys.iter().next().map_or(0, |(emitted, _)| row::hash(emitted.key()))
        });
        self.collection_of(addressed.exchange(|(worker, _)| *worker as u64))
    }
}
