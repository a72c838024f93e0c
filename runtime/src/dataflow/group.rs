//! The schema's `reduce`, as aggregates that retract.
//!
//! An input row is a key, a position, and one cell for each [`Reducer`]. An output row is the key
//! and the reducers' results.

use std::sync::Arc;

use super::batch::Batch;
use super::faults::{Faults, Stage};
use super::fold::Fold;
use super::keyed::{Keyed, Prefetch};
use super::operator::{BATCH, Outputs, Route, Stateful};
use super::ordered::POSITION;
use super::pick::Pick;
use super::prefetch::prefetch;
use super::reducer::{Reducer, State, Term};
use super::row::OwnedRow;
use super::{Flow, Program, Row, Rows, Site};
use crate::error::Result;
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::semantics::publish::cannot_reduce;
use crate::spec::{Collection, CollectionId};
use crate::sql::{Context, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DocumentReducer {
    None,
    Last,
    /// Any strategies at all, applied to whole documents in order.
    Fold,
}

#[derive(Clone)]
pub struct Reduce {
    pub collection: CollectionId,
    /// Each cell's name and reducer.
    pub cells: Vec<(String, Reducer)>,
    pub document: DocumentReducer,
}

enum Documents {
    Last(Pick),
    Fold(Fold),
}

struct Group {
    rows: isize,
    cells: Box<[State]>,
    documents: Option<Box<Documents>>,
    emitted: Option<OwnedRow>,
    rejection: Option<Box<Rejection>>,
}

impl Prefetch for Group {
    const DEPTH: usize = 3;

    #[inline]
    fn prefetch_for_update(&self, depth: usize) {
        match depth {
            0 => {
                prefetch(&*self.cells);
                self.documents.as_deref().into_iter().for_each(prefetch);
            }
            // Until a commit has ended, a pick may well have nothing behind it.
            _ if self.emitted.is_none() => {}
            _ => {
                for state in &self.cells {
                    if let State::Pick(pick) = state {
                        pick.prefetch(depth - 1);
                    }
                }
                if let Some(Documents::Last(pick)) = self.documents.as_deref() {
                    pick.prefetch(depth - 1);
                }
            }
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
        let cells = self.cells.iter().map(|(_, reducer)| reducer.start()).collect();
        let documents = match self.document {
            DocumentReducer::None => None,
            DocumentReducer::Last => Some(Documents::Last(Pick::default())),
            DocumentReducer::Fold => Some(Documents::Fold(Fold::default())),
        };
        Group { rows: 0, cells, documents: documents.map(Box::new), emitted: None, rejection: None }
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
        for (state, (_, reducer)) in group.cells.iter_mut().zip(&self.spec.cells) {
            let (before, value) = (cells.packed, cells.after(0));
            // The cell may be a part of the document.
            let cell = Row { packed: &before[..before.len() - cells.packed.len()], ..row };
            let term = Term { value, cell, position, diff, append_only: self.append_only };
            state.update(reducer, term, &mut self.scratch);
        }
        match (group.documents.as_deref_mut(), row.shared) {
            (Some(Documents::Fold(fold)), Some(document)) => fold.update(position, document, diff),
            (Some(Documents::Last(pick)), Some(_)) => {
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
        let document = match self.documents.as_deref_mut() {
            Some(Documents::Last(pick)) => pick.settle().and_then(|best| best.shared.cloned()),
            Some(Documents::Fold(fold)) => match fold.result(collection, append_only)? {
                None => return Ok(None),
                document => document,
            },
            None => None,
        };
        let mut cells = smallvec::SmallVec::<[Value; 8]>::from_elem(Value::Json(key), 1);
        for (state, (name, reducer)) in self.cells.iter_mut().zip(&spec.cells) {
            cells.push(
                state.result(reducer, cx).map_err(|fault| cannot_reduce(&fault.within(name)))?,
            );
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
        let append_only = self.only_appends(spec.collection);
        self.stateful_rows("Reduce", &[input], Route::ByKey, self.groups(spec, append_only))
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
