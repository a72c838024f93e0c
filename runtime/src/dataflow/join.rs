//! Joins, and putting a join's rows back on the workers that own their keys.

use std::sync::Arc;

use differential_dataflow::AsCollection;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::{Exchange, Operator};

use super::batch::{Batch, net};
use super::keyed::Keyed;
use super::operator::{Outputs, Route, Stateful};
use super::program::evaluate;
use super::row::OwnedRow;
use super::{Flow, Program, Row, Rows, row};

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

/// Matches each row with those that came before it on the other side.
#[derive(Default)]
struct HashJoin {
    keys: Keyed<[Batch; 2]>,
    is_one_commit: bool,
    /// Which sides will never have another row.
    ended: [bool; 2],
}

fn cancel_retractions(side: &mut Batch) {
    *side = net(std::iter::once(&*side)).into_iter().collect();
}

impl Stateful for HashJoin {
    fn exhausted(&mut self, port: usize) {
        self.ended[port] = self.is_one_commit;
    }

    fn absorb(&mut self, port: usize, batch: Arc<Batch>, out: &mut Outputs) {
        for (row, diff) in batch.iter() {
            let (key, row) = (row.key(), without_key(row));
            let matches = if self.ended[1 - port] {
                let Some(sides) = self.keys.get(key) else { continue };
                &sides[1 - port]
            } else {
                let sides = self.keys.touch(key, Default::default);
                sides[port].push(row, diff);
                if sides[1 - port].retractions() > 0 {
                    cancel_retractions(&mut sides[1 - port]);
                }
                &sides[1 - port]
            };
            for (other, copies) in matches.iter() {
                let pair = if port == 0 { [row, other] } else { [other, row] };
                push_pair(out.to(0), pair, diff * copies);
            }
        }
    }

    fn flush(&mut self, _: &mut Outputs) -> bool {
        self.keys.settle(usize::MAX, |_, sides| {
            for side in sides.iter_mut().filter(|side| 4 * side.retractions() > side.len()) {
                cancel_retractions(side);
            }
            !self.is_one_commit && !sides.iter().all(Batch::is_empty)
        })
    }
}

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

impl<'s> Flow<'s> {
    /// Each pair of rows with equal first cells, as the other cells of the left and then of the
    /// right. It has the left's document, or else the right's. State: both inputs.
    pub fn join(&self, left: &Rows<'s>, right: &Rows<'s>) -> Rows<'s> {
        if self.run.commits_matter && std::env::var_os("DD").is_some() {
            return self.arranged_join(left, right);
        }
        let join = HashJoin { is_one_commit: !self.run.commits_matter, ..HashJoin::default() };
        self.stateful_rows("Join", &[left, right], Route::ByKey, join)
    }

    fn arranged_join(&self, left: &Rows<'s>, right: &Rows<'s>) -> Rows<'s> {
        let keyed = |rows: &Rows<'s>| {
            let updates = rows.stream().unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(
                Pipeline,
                "Unpack",
                |_, _| {
                    move |input, output| {
                        input.for_each(|capability, batches| {
                            let (time, mut session) =
                                (*capability.least().unwrap(), output.session(&capability));
                            for (row, diff) in batches.iter().flat_map(|(_, batch)| batch.iter()) {
                                let key =
                                    Key { hash: row::hash(row.key()), bytes: row.key().into() };
                                let value =
                                    (row::hash(row.packed), Arc::new(without_key(row).to_owned()));
                                session.give(((key, value), time, diff));
                            }
                        });
                    }
                },
            );
            updates.as_collection()
        };
        let pairs =
            keyed(left).join_map(keyed(right), |_, left, right| [left.1.clone(), right.1.clone()]);
        let worker = self.scope.index();
        self.collection_of(pairs.inner.unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(
            Pipeline,
            "Pack",
            |_, _| {
                let mut batch = Batch::default();
                move |input, output| {
                    input.for_each(
                        |capability, pairs: &mut Vec<([Arc<OwnedRow>; 2], _, isize)>| {
                            for ([left, right], _, diff) in pairs.drain(..) {
                                push_pair(&mut batch, [left.row(), right.row()], diff);
                            }
                            output.session(&capability).give((worker, Arc::new(batch.seal())));
                        },
                    );
                }
            },
        ))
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
