//! Makes a group's output row, or accounts for why it has none.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Group;
use super::pick::{Candidates, Recorder};
use crate::dataflow::Flow;
use crate::dataflow::arrangement::{Batcher, Pinned};
use crate::dataflow::operators::Port;
use crate::dataflow::rows::{Document, Key, Row, Update, pack};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::spec::CollectionId;
use crate::spec::dataflow::Reduce;
use crate::sql::{Context, Value};

pub struct Results {
    pub spec: Reduce,
    /// The keys whose results are set aside.
    rejections: BTreeMap<Vec<u8>, Rejection>,
    path: Vec<u8>,
    /// The last row that was made.
    packed: Vec<u8>,
    document: Option<Document>,
    cx: Context,
    run: Arc<Run>,
    derivation: CollectionId,
    faults: Faults,
    /// How often a failure counts. It is negative while a row is being taken back.
    pub copies: isize,
}

impl Persist for Results {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.rejections);
    }
}

/// A group that has no result has an empty row.
#[inline]
pub fn emit(hash: u32, row: Row<'_>, diff: isize, out: &mut Port) {
    if !row.bytes.is_empty() {
        out.local().push(Update::unkeyed(hash, row, diff));
    }
}

impl Results {
    pub fn new(flow: &Flow, spec: Reduce) -> Results {
        let (rejections, path, packed, document) = Default::default();
        let (run, derivation, faults) = (flow.run.clone(), flow.derivation, flow.faults.clone());
        let cx = flow.context();
        Results { spec, rejections, path, packed, document, cx, run, derivation, faults, copies: 1 }
    }

    /// Applies `update` to its `group`. Its candidates are `staged`, if they are kept.
    #[inline]
    pub fn update(&mut self, group: &mut Group, update: Update<'_>, staged: Option<&mut Batcher>) {
        let mut recorder = Recorder { key: update.key, path: &mut self.path, staged };
        group.update(&self.spec, update, &mut recorder);
    }

    /// The row of `key`, once its `group` has had every update and the `trace` every candidate.
    pub fn row(&mut self, key: Key<'_>, group: &mut Group, trace: Option<&Pinned>) -> Row<'_> {
        self.packed.clear();
        self.document = None;
        self.cx.reset();
        self.rejections.remove(key.bytes).into_iter().for_each(|old| self.run.set_aside(old, -1));
        if group.is_empty() {
            return Row::EMPTY;
        }
        let mut candidates = Candidates { key, path: &mut self.path, trace };
        let mut slots = SmallVec::<[Value; 8]>::from_elem(Value::Json(key.bytes), 1);
        let collection = self.run.collection(self.derivation);
        match group.result(&self.spec, collection, &mut candidates, &self.cx, &mut slots) {
            Ok(Some(document)) => {
                pack(&mut self.packed, &slots, &[]);
                self.document = document;
            }
            Ok(None) => {}
            Err(error) => match self.run.reject_result(self.derivation, key.bytes, error) {
                Ok(rejection) => {
                    self.run.set_aside(rejection.clone(), 1);
                    self.rejections.insert(key.bytes.to_vec(), rejection);
                }
                Err(error) => {
                    self.faults.add(Stage::Derivation(self.derivation), error, self.copies)
                }
            },
        }
        Row { bytes: &self.packed, document: self.document.as_ref() }
    }
}
