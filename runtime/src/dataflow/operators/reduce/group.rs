//! The accumulators of one key.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::fold::Fold;
use super::pick::{Candidates, Pick, Recorder};
use super::reducer::{State, Term};
use crate::dataflow::rows::{Document, Prefetch, Row, Update, prefetch};
use crate::error::Result;
use crate::semantics::arrival::push_number;
use crate::semantics::publish::cannot_reduce;
use crate::spec::Collection;
use crate::spec::dataflow::{DocumentReducer, Reduce};
use crate::sql::{Context, Value};

#[derive(Serialize, Deserialize)]
enum Documents {
    Last(Pick),
    Fold(Fold),
}

#[derive(Serialize, Deserialize)]
pub struct Group {
    rows: isize,
    slots: Vec<State>,
    documents: Option<Box<Documents>>,
}

impl Prefetch for Group {
    #[inline]
    fn prefetch(&self) {
        prefetch(&*self.slots);
        self.documents.as_deref().into_iter().for_each(prefetch);
    }
}

/// Starts the path of the candidates of slot number `index`. Those of the documents come last.
#[inline]
fn start_path(path: &mut Vec<u8>, index: usize) {
    path.clear();
    push_number(path, index as u64);
}

impl Group {
    pub fn new(spec: &Reduce) -> Group {
        let documents = match spec.document {
            DocumentReducer::None => None,
            DocumentReducer::Last => Some(Documents::Last(Pick::default())),
            DocumentReducer::Fold => Some(Documents::Fold(Fold::default())),
        };
        let slots = spec.slots.iter().map(|(_, reducer)| reducer.start()).collect();
        Group { rows: 0, slots, documents: documents.map(Box::new) }
    }

    /// Reads the note of the group's `stored` row.
    pub fn load(stored: Row<'_>) -> Group {
        let note = stored.split_note().1;
        let mut group: Group = bincode::deserialize(note).expect("the note is a group's");
        if let Some(Documents::Last(pick)) = group.documents.as_deref_mut() {
            pick.document = stored.document.cloned();
        }
        group
    }

    pub fn store(&self, note: &mut Vec<u8>) {
        bincode::serialize_into(note, self).expect("a group can be written to memory");
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    #[inline]
    pub fn update(&mut self, spec: &Reduce, update: Update<'_>, recorder: &mut Recorder) {
        let Update { position, row, diff, .. } = update;
        self.rows += diff;
        for (index, (state, (_, reducer))) in self.slots.iter_mut().zip(&spec.slots).enumerate() {
            start_path(recorder.path, index);
            state.update(reducer, Term { value: row.get(index), position, diff }, recorder);
        }
        if let Some((documents, document)) = self.documents.as_deref_mut().zip(row.document) {
            start_path(recorder.path, spec.slots.len());
            let start = recorder.path.len();
            recorder.path.extend_from_slice(position);
            recorder.record(Value::Null, Some(document), diff);
            match documents {
                Documents::Fold(fold) => fold.update(position, document, diff),
                Documents::Last(pick) => {
                    pick.update(&recorder.path[start..], Value::Null, Some(document), diff)
                }
            }
        }
    }

    /// Adds the reducers' results to `slots`, and gives the document that goes with them, if any.
    /// Gives `None` if the reduction has deleted the key.
    pub fn result<'a>(
        &'a mut self,
        spec: &Reduce,
        collection: &Collection,
        candidates: &mut Candidates,
        cx: &'a Context,
        slots: &mut SmallVec<[Value<'a>; 8]>,
    ) -> Result<Option<Option<Document>>> {
        // Every accumulator is brought up to date first, since it is stored whatever the outcome.
        for (index, (state, (_, reducer))) in self.slots.iter_mut().zip(&spec.slots).enumerate() {
            start_path(candidates.path, index);
            state.settle(reducer, candidates);
        }
        start_path(candidates.path, spec.slots.len());
        let document = match self.documents.as_deref_mut() {
            None => None,
            Some(Documents::Last(pick)) => {
                pick.settle(candidates);
                pick.document.clone()
            }
            Some(Documents::Fold(fold)) => match fold.result(collection, candidates)? {
                None => return Ok(None),
                document => document,
            },
        };
        for (state, (name, reducer)) in self.slots.iter().zip(&spec.slots) {
            slots.push(
                state.result(reducer, cx).map_err(|fault| cannot_reduce(&fault.within(name)))?,
            );
        }
        Ok(Some(document))
    }
}
