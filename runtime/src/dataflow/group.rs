//! The schema's `reduce`, as aggregates that retract.
//!
//! An input row is a key, a position, and one cell for each [`Reducer`]. An output row is the key
//! and the reducers' results.

use std::sync::Arc;

use super::batch::Batch;
use super::cells::{Cells, pack};
use super::faults::{Faults, Stage};
use super::fold::Fold;
use super::keyed::{Keyed, Prefetch};
use super::operator::{BATCH, Outputs, Route, Stateful};
use super::ordered::POSITION;
use super::pick::{Pick, invert};
use super::prefetch::prefetch;
use super::row::OwnedRow;
use super::sum::{SqlSum, Sum};
use super::{Flow, Program, Row, Rows, Site};
use crate::error::Result;
use crate::json::order;
use crate::publish::cannot_reduce;
use crate::rejection::Rejection;
use crate::run::Run;
use crate::spec::{Collection, CollectionId};
use crate::sql::{Collation, Context, Value};

/// How one field is reduced. Rows that lack the field do not count, unless it says so.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    /// The same in every row of a group.
    Same,
    /// The cell of the first row, even if it is NULL.
    Earliest,
    First,
    Last,
    Min,
    Max,
    /// Holds the field's name, for errors.
    Sum(&'static str),
    /// The cell of the last row, even if it is NULL.
    Latest,
    /// These three are for SQL values, and not for fields.
    Add,
    Least(Collation),
    Greatest(Collation),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DocumentReducer {
    None,
    Last,
    /// Any strategies at all, applied to whole documents in order.
    Fold,
}

#[derive(Clone, Copy)]
pub struct Reduce {
    pub collection: CollectionId,
    pub cells: &'static [Reducer],
    pub document: DocumentReducer,
}

enum State {
    /// The packed value, once there is one.
    Same(Vec<u8>),
    Pick(Pick),
    Sum(Sum),
    Add(SqlSum),
    Fold(Box<Fold>),
}

struct Group {
    rows: isize,
    /// One for each cell, then one for the document.
    states: Box<[State]>,
    emitted: Option<OwnedRow>,
    rejection: Option<Box<Rejection>>,
}

impl Prefetch for Group {
    const DEPTH: usize = 3;

    #[inline]
    fn prefetch_for_update(&self, depth: usize) {
        match depth {
            0 => prefetch(&*self.states),
            // Until a commit has ended, a pick may well have nothing behind it.
            _ if self.emitted.is_none() => {}
            _ => self.states.iter().for_each(|state| {
                if let State::Pick(pick) = state {
                    pick.prefetch(depth - 1);
                }
            }),
        }
    }

    fn prefetch_for_settling(&self, depth: usize) {
        self.prefetch_for_update(depth);
        self.emitted.iter().filter(|_| depth == 0).for_each(|emitted| emitted.row().prefetch());
    }
}

/// The groups of one worker.
struct Groups {
    spec: Reduce,
    append_only: bool,
    groups: Keyed<Group>,
    cx: Context,
    scratch: Vec<u8>,
    run: Arc<Run>,
    faults: Faults,
}

impl Reduce {
    fn start(&self) -> Group {
        let cells = self.cells.iter().map(|reducer| match reducer {
            Reducer::Same => State::Same(Vec::new()),
            Reducer::Sum(_) => State::Sum(Sum::default()),
            Reducer::Add => State::Add(SqlSum::default()),
            _ => State::Pick(Pick::default()),
        });
        let document = match self.document {
            DocumentReducer::None => None,
            DocumentReducer::Last => Some(State::Pick(Pick::default())),
            DocumentReducer::Fold => Some(State::Fold(Box::default())),
        };
        Group { rows: 0, states: cells.chain(document).collect(), emitted: None, rejection: None }
    }
}

impl Groups {
    #[inline]
    fn update(&mut self, row: Row<'_>, diff: isize) {
        let mut cells = row.cells();
        let key = cells.after(0).bytes().unwrap_or_default();
        let position = cells.after(POSITION - 1).bytes().unwrap_or_default();
        let group = self.groups.touch(key, || self.spec.start());
        group.rows += diff;
        for (state, reducer) in group.states.iter_mut().zip(self.spec.cells) {
            let (before, value) = (cells.packed, cells.after(0));
            match state {
                _ if value.is_null() && !matches!(reducer, Reducer::Earliest | Reducer::Latest) => {
                }
                State::Same(same) if same.is_empty() => pack(same, value),
                State::Same(_) | State::Fold(_) => {}
                State::Sum(sum) => sum.update(value.bytes().unwrap_or_default(), diff),
                State::Add(sum) => sum.update(value, diff),
                State::Pick(pick) => {
                    rank(*reducer, value, position, &mut self.scratch);
                    // The cell may be a part of the document.
                    let packed = &before[..before.len() - cells.packed.len()];
                    pick.update(&self.scratch, Row { packed, ..row }, diff, self.append_only);
                }
            }
        }
        match (&mut group.states[self.spec.cells.len()..], row.shared) {
            ([State::Fold(fold)], Some(document)) => fold.update(position, document, diff),
            ([State::Pick(pick)], Some(_)) => {
                pick.update(position, Row { packed: &[], ..row }, diff, self.append_only)
            }
            _ => {}
        }
    }

    /// Gives the old and the new row of up to `most` touched groups, and says whether any are left.
    /// Unless the groups are `kept`, that is the end of them.
    fn settle(
        &mut self,
        most: usize,
        kept: bool,
        mut replace: impl FnMut(Option<&OwnedRow>, Option<&OwnedRow>),
    ) -> bool {
        let collection = self.run.collection(self.spec.collection);
        self.groups.settle(most, |key, group| {
            if group.rows == 0 {
                self.run.replace_rejection(&mut group.rejection, None);
                replace(group.emitted.as_ref(), None);
                return false;
            }
            self.cx.reset();
            let id = self.spec.collection;
            let (result, rejection) = match group.result(
                &self.spec,
                collection,
                self.append_only,
                key,
                &self.cx,
                &mut self.scratch,
            ) {
                Ok(result) => (result, None),
                Err(error) => {
                    let rejection = self.run.reject_result(id, key, error);
                    (
                        None,
                        rejection
                            .map_err(|error| self.faults.add(Stage::Derivation(id), error, 1))
                            .ok(),
                    )
                }
            };
            self.run.replace_rejection(&mut group.rejection, rejection);
            replace(group.emitted.as_ref(), result.as_ref());
            group.emitted = result;
            kept
        })
    }
}

/// Bytes that are greatest for the row that `reducer` picks. Of equal extremes that is the last,
/// except that SQL's `max` keeps the first.
#[inline]
fn rank(reducer: Reducer, value: Value<'_>, position: &[u8], rank: &mut Vec<u8>) {
    rank.clear();
    match reducer {
        Reducer::Min | Reducer::Max => order::encode(value.bytes().unwrap_or_default(), rank),
        Reducer::Least(collation) | Reducer::Greatest(collation) => collation.encode(value, rank),
        _ => {}
    }
    if matches!(reducer, Reducer::Min | Reducer::Least(_)) {
        invert(rank);
    }
    let start = rank.len();
    rank.extend_from_slice(position);
    if matches!(reducer, Reducer::First | Reducer::Earliest | Reducer::Greatest(_)) {
        invert(&mut rank[start..]);
    }
}

impl Group {
    fn result(
        &mut self,
        spec: &Reduce,
        collection: &Collection,
        append_only: bool,
        key: &[u8],
        cx: &Context,
        scratch: &mut Vec<u8>,
    ) -> Result<Option<OwnedRow>> {
        let (cell_states, document_state) = self.states.split_at_mut(spec.cells.len());
        let document = match document_state {
            [State::Pick(pick)] => pick.settle().and_then(|best| best.shared.cloned()),
            [State::Fold(fold)] => match fold.result(collection, append_only)? {
                None => return Ok(None),
                document => document,
            },
            _ => None,
        };
        let mut cells = smallvec::SmallVec::<[Value; 8]>::from_elem(Value::Json(key), 1);
        for (state, reducer) in cell_states.iter_mut().zip(spec.cells) {
            cells.push(match (state, reducer) {
                (State::Sum(sum), Reducer::Sum(name)) => {
                    sum.result(cx).map_err(|violation| cannot_reduce(&violation.within(name)))?
                }
                (State::Add(sum), _) => sum.added(),
                (State::Pick(pick), _) => pick.settle().map_or(Value::Null, |best| best.cell(0)),
                (State::Same(same), _) => Cells::of(same).after(0),
                _ => Value::Null,
            });
        }
        Ok(Some(OwnedRow::new(scratch, cells, document)))
    }
}

impl Stateful for Groups {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.groups.expect(&batch);
        batch.iter().for_each(|(row, diff)| self.update(row, diff));
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.settle(BATCH, self.run.commits_matter, |old, new| out.replace(0, old, new))
    }
}

impl<'s> Flow<'s> {
    fn groups(&self, spec: Reduce, append_only: bool) -> Groups {
        Groups {
            spec,
            append_only,
            groups: Keyed::default(),
            cx: self.context(),
            scratch: Vec::new(),
            run: self.run.clone(),
            faults: self.faults.clone(),
        }
    }

    /// One row for each key of `input`. State: one total per key for a sum. The other reducers
    /// keep their input, unless it is a log or there is only one commit.
    pub fn reduce(&self, input: &Rows<'s>, spec: Reduce) -> Rows<'s> {
        self.stateful_rows(
            "Reduce",
            &[input],
            Route::ByKey,
            self.groups(spec, self.only_appends(spec.collection)),
        )
    }

    /// Reduces what `program` emits for each row, where no two rows share a key. State: none.
    pub fn map_and_reduce(
        &self,
        input: &Rows<'s>,
        site: Site,
        program: Program,
        spec: Reduce,
    ) -> Rows<'s> {
        let (mut runner, mut groups) = (self.runner(site, program), self.groups(spec, true));
        let mut parts = Batch::default();
        self.each_batch("MapAndReduce", input, move |batch, out| {
            for (row, diff) in batch.iter() {
                parts.clear();
                runner.rows(row, diff, &mut parts);
                parts.iter().for_each(|(part, _)| groups.update(part, 1));
                groups.settle(usize::MAX, false, |_, new| {
                    new.into_iter().for_each(|new| out.to(0).push(new.row(), diff))
                });
            }
        })
    }
}
