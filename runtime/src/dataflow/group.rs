//! The schema's `reduce`, as aggregates that retract.
//!
//! An input row is a key, a position, and one cell for each [`Reducer`]. An output row is the key
//! and the reducers' results.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::faults::{Faults, Stage};
use super::keyed::Keyed;
use super::ledger::SqlSum;
use super::operator::{BATCH, Outputs, Stateful, Update, by_key};
use super::ordered::POSITION;
use super::pick::{Pick, invert};
use super::{Flow, Keep, Program, Row, Rows, Site};
use crate::error::Result;
use crate::json::{self, order};
use crate::publish::cannot_reduce;
use crate::reduce::{ExactSum, Reduction};
use crate::run::Run;
use crate::schema::Violation;
use crate::spec::{Collection, CollectionId};
use crate::sql::{Collation, Context, Value};

const FIRST_VALUE: usize = 2;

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
    Same(Option<Row>),
    Pick(Pick),
    Sum(Sum),
    Add(SqlSum),
    Fold(Box<Fold>),
}

#[derive(Default)]
struct Sum {
    exact: ExactSum,
    terms: isize,
    /// Strings such as "NaN", which cannot be added.
    unusable: isize,
    /// The bytewise sum of the terms whose spelling adding would change. Once a single term is
    /// left, this is its text.
    spelling: Vec<u8>,
}

impl Sum {
    #[inline]
    fn update(&mut self, term: &[u8], diff: isize) {
        self.terms += diff;
        if let Some(integer) = order::small_integer(term) {
            return self.exact.add_integer(integer.into(), diff);
        }
        if self.exact.add_json(&json::to_value(term), diff).is_err() {
            self.unusable += diff;
        }
        self.spelling.resize(self.spelling.len().max(term.len()), 0);
        for (total, byte) in self.spelling.iter_mut().zip(term) {
            *total = total.wrapping_add(byte.wrapping_mul(diff as u8));
        }
    }

    fn result<'a>(&'a self, cx: &'a Context) -> Result<Value<'a>, Violation> {
        let lone = self.spelling.split(|byte| *byte == 0).next().unwrap_or_default();
        Ok(match self.terms {
            0 => Value::Null,
            1 if !lone.is_empty() => Value::Json(lone),
            _ if self.unusable > 0 => {
                return Err(Violation::new("has a term that is not a number, but `sum` needs one"));
            }
            _ => {
                let total = self.exact.to_json()?;
                Value::Json(cx.build(|out| json::write(out, &total)))
            }
        })
    }
}

/// A position and a document.
type Placed = (Vec<u8>, Arc<[u8]>);

/// Documents in order. One that sorts last is reduced into the result so far; any other change
/// starts the reduction again.
#[derive(Default)]
struct Fold {
    folded: BTreeMap<Placed, isize>,
    pending: Vec<(Placed, isize)>,
    reduction: Option<Reduction>,
}

impl Fold {
    fn result(&mut self, collection: &Collection, append_only: bool) -> Result<Option<Arc<[u8]>>> {
        differential_dataflow::consolidation::consolidate(&mut self.pending);
        let last = self.folded.keys().next_back();
        let extends = self.pending.iter().all(|(entry, diff)| *diff > 0 && Some(entry) > last);
        let mut documents: Vec<_> =
            self.pending.iter().map(|((_, document), _)| document.clone()).collect();
        for (entry, diff) in std::mem::take(&mut self.pending).into_iter().filter(|_| !append_only)
        {
            match diff > 0 {
                true => self.folded.insert(entry, diff),
                false => self.folded.remove(&entry),
            };
        }
        if !extends {
            self.reduction = None;
            documents = self.folded.keys().map(|(_, document)| document.clone()).collect();
        }
        for document in documents {
            match &mut self.reduction {
                Some(reduction) => collection.reduce(reduction, &json::to_value(&document))?,
                None => self.reduction = Some(Reduction::new(&*document)),
            }
        }
        let result =
            self.reduction.as_ref().map(|reduction| collection.result(reduction)).transpose()?;
        Ok(result.flatten().map(Arc::from))
    }
}

struct Group {
    rows: isize,
    /// One for each cell, then one for the document.
    states: Box<[State]>,
    emitted: Option<Row>,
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
            Reducer::Same => State::Same(None),
            Reducer::Sum(_) => State::Sum(Sum::default()),
            Reducer::Add => State::Add(SqlSum::default()),
            _ => State::Pick(Pick::default()),
        });
        let document = match self.document {
            DocumentReducer::None => None,
            DocumentReducer::Last => Some(State::Pick(Pick::default())),
            DocumentReducer::Fold => Some(State::Fold(Box::default())),
        };
        Group { rows: 0, states: cells.chain(document).collect(), emitted: None }
    }
}

impl Groups {
    #[inline]
    fn update(&mut self, row: &Row, diff: isize) {
        let mut cells = row.iter().skip(POSITION);
        let position = cells.next().and_then(Value::bytes).unwrap_or_default();
        let values =
            self.spec.cells.iter().copied().zip(cells).chain([(Reducer::Last, row.document())]);
        self.groups.touch(
            row,
            || self.spec.start(),
            |group| {
                group.rows += diff;
                for (state, (reducer, value)) in group.states.iter_mut().zip(values) {
                    match state {
                        _ if value.is_null()
                            && !matches!(reducer, Reducer::Earliest | Reducer::Latest) => {}
                        State::Same(Some(_)) => {}
                        State::Same(same) => *same = Some(row.clone()),
                        State::Sum(sum) => sum.update(value.bytes().unwrap_or_default(), diff),
                        State::Add(sum) => sum.update(value, diff),
                        State::Fold(fold) => fold.pending.extend(
                            row.document.clone().map(|text| ((position.to_vec(), text), diff)),
                        ),
                        State::Pick(pick) => {
                            rank(reducer, value, position, &mut self.scratch);
                            pick.update(&self.scratch, row, diff, self.append_only);
                        }
                    }
                }
            },
        );
    }

    /// Gives the old and the new row of up to `most` touched groups, and says whether any are left.
    fn flush(&mut self, most: usize, mut replace: impl FnMut(Option<Row>, Option<&Row>)) -> bool {
        let collection = self.run.collection(self.spec.collection);
        self.groups.settle(most, |row, group| {
            if group.rows == 0 {
                replace(group.emitted.take(), None);
                return false;
            }
            self.cx.reset();
            match group.result(
                &self.spec,
                collection,
                self.append_only,
                row.key(),
                &self.cx,
                &mut self.scratch,
            ) {
                Ok(result) => {
                    replace(std::mem::replace(&mut group.emitted, result), group.emitted.as_ref())
                }
                Err(error) => self.faults.add(
                    Stage::Derivation(self.spec.collection),
                    error.at(collection.at_key(row.key())),
                    1,
                ),
            }
            true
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
    ) -> Result<Option<Row>> {
        let (cell_states, document_state) = self.states.split_at_mut(spec.cells.len());
        let document = match document_state {
            [State::Pick(pick)] => {
                pick.settle();
                pick.best().and_then(|row| row.document.clone())
            }
            [State::Fold(fold)] => match fold.result(collection, append_only)? {
                None => return Ok(None),
                document => document,
            },
            _ => None,
        };
        let mut cells = smallvec::SmallVec::<[Value; 8]>::from_elem(Value::Json(key), 1);
        for (index, (state, reducer)) in cell_states.iter_mut().zip(spec.cells).enumerate() {
            let picked = match (state, reducer) {
                (State::Sum(sum), Reducer::Sum(name)) => {
                    cells.push(
                        sum.result(cx)
                            .map_err(|violation| cannot_reduce(&violation.within(name)))?,
                    );
                    continue;
                }
                (State::Add(sum), _) => {
                    cells.push(sum.added());
                    continue;
                }
                (State::Pick(pick), _) => {
                    pick.settle();
                    pick.best()
                }
                (State::Same(row), _) => row.as_ref(),
                _ => None,
            };
            cells.push(picked.map_or(Value::Null, |row| row.cell(FIRST_VALUE + index)));
        }
        Ok(Some(Row::new(scratch, cells, document)))
    }
}

impl Stateful for Groups {
    type Input = Update;

    #[inline]
    fn absorb(&mut self, _: usize, (row, _, diff): Update, _: &mut Outputs) {
        self.update(&row, diff);
    }

    fn flush_more(&mut self, out: &mut Outputs) -> bool {
        Groups::flush(self, BATCH, |old, new| out.replace(0, old, new))
    }
}

impl<'s> Flow<'s> {
    fn groups(&self, spec: Reduce, append_only: bool) -> Groups {
        Groups {
            spec,
            append_only,
            groups: Keyed::default(),
            cx: Context::new(self.run.pipeline.clone()),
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
            by_key,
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
        let (mut runner, mut groups) =
            (self.runner(site, program, Keep::All), self.groups(spec, true));
        self.each_update("MapAndReduce", input, move |(row, time, diff), out| {
            runner.rows(&row, diff, |part| groups.update(&part, 1));
            groups.flush(usize::MAX, |_, new| out.extend(new.map(|new| (new.clone(), time, diff))));
            groups.groups.clear();
        })
    }
}
