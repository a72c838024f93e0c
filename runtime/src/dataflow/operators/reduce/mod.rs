//! The schema's `reduce`, and grouped totals, as aggregates that retract.
//!
//! An input row has a slot for each [`Reducer`], and an output row has the key and their results.
//! One trace has each key's output row, with its accumulators as a note. Sums need no more. For the
//! reducers that must fall back when a row goes, another trace has the candidates, in order of rank.

mod fold;
mod group;
mod pick;
mod reducer;

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

pub use reducer::Reducer;

use super::frame::Stateful;
use super::outputs::{Outputs, Port};
use super::program::{Blame, Program};
use crate::dataflow::arrangement::StagedTrace;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Batch, Key, KeyMap, Row, Update, pack};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::spec::CollectionId;
use crate::sql::{Context, Value};
use group::Group;
use pick::{Candidates, Recorder};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DocumentReducer {
    None,
    Last,
    /// Any strategies at all, applied to whole documents in order.
    Fold,
}

#[derive(Clone)]
pub struct Reduce {
    /// The name and the reducer of each slot.
    pub slots: Vec<(String, Reducer)>,
    pub document: DocumentReducer,
}

/// The groups of one worker.
struct Groups {
    spec: Reduce,
    /// Nothing will ever be taken back, so no candidates are kept.
    only_appends: bool,
    /// Whether a group can get more rows once it has been settled.
    is_lasting: bool,
    /// The groups that the commit in hand has touched.
    touched: KeyMap<Group>,
    results: StagedTrace,
    candidates: StagedTrace,
    rejections: BTreeMap<Vec<u8>, Rejection>,
    path: Vec<u8>,
    scratch: [Vec<u8>; 2],
    cx: Context,
    run: Arc<Run>,
    derivation: CollectionId,
    faults: Faults,
}

impl Groups {
    #[inline]
    fn update(&mut self, update: Update<'_>) {
        let group = self.touched.get_or_insert_with(update.key, || {
            let stored = self.results.trace.only_row(update.key);
            stored.map_or_else(|| Group::new(&self.spec), |stored| Group::load(stored.row))
        });
        let staged = (!self.only_appends).then_some(&mut self.candidates.staged);
        group.update(
            &self.spec,
            update,
            &mut Recorder { key: update.key, path: &mut self.path, staged },
        );
    }

    /// Emits the changes of up to `most` touched groups, `copies` times, and says whether any are
    /// left. If there is a `hash`, the rows get it in place of their keys'.
    fn settle(
        &mut self,
        most: usize,
        (hash, copies): (Option<u32>, isize),
        out: &mut Port,
    ) -> bool {
        let mut touched = std::mem::take(&mut self.touched);
        let is_left = touched.drain(most, |key, group| {
            self.settle_group(key, group, |row, diff| {
                out.local().push(Update::unkeyed(hash.unwrap_or(key.hash), row, diff * copies))
            })
        });
        self.touched = touched;
        is_left
    }

    fn settle_group(
        &mut self,
        key: Key<'_>,
        mut group: Group,
        mut emit: impl FnMut(Row<'_>, isize),
    ) {
        let [packed, note] = &mut self.scratch;
        packed.clear();
        self.cx.reset();
        self.rejections.remove(key.bytes).into_iter().for_each(|old| self.run.set_aside(old, -1));
        let mut document = None;
        if !group.is_empty() {
            let trace = (!self.only_appends).then_some(&self.candidates.trace);
            let mut candidates = Candidates { key, path: &mut self.path, trace };
            let mut slots = SmallVec::<[Value; 8]>::from_elem(Value::Json(key.bytes), 1);
            let collection = self.run.collection(self.derivation);
            match group.result(&self.spec, collection, &mut candidates, &self.cx, &mut slots) {
                Ok(Some(result)) => {
                    pack(packed, &slots, &[]);
                    document = result;
                }
                Ok(None) => {}
                Err(error) => match self.run.reject_result(self.derivation, key.bytes, error) {
                    Ok(rejection) => {
                        self.run.set_aside(rejection.clone(), 1);
                        self.rejections.insert(key.bytes.to_vec(), rejection);
                    }
                    Err(error) => self.faults.add(Stage::Derivation(self.derivation), error, 1),
                },
            }
        }

        // A group that has no result is stored with an empty row.
        let (stored, new) =
            (self.results.trace.only_row(key), Row { bytes: packed, document: document.as_ref() });
        let old = stored.map_or(Row::EMPTY, |stored| stored.row.split_note().0);
        for (row, diff) in [(old, -1), (new, 1)].into_iter().filter(|_| old != new) {
            (!row.bytes.is_empty()).then(|| emit(row, diff));
        }
        if self.is_lasting {
            stored.into_iter().for_each(|stored| self.results.staged.open().push(stored.negated()));
            if !group.is_empty() {
                group.store(note);
                self.results
                    .staged
                    .open()
                    .push_noted(Update { key, position: &[], row: new, diff: 1 }, note);
            }
        }
    }
}

impl Stateful for Groups {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.touched.expect(&batch);
        batch.iter().for_each(|update| self.update(update));
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.candidates.commit();
        let is_left = self.settle(Batch::ROWS, (None, 1), out.only());
        if !is_left {
            self.results.commit();
        }
        is_left
    }
}

impl<'s> Flow<'s> {
    fn groups(&self, spec: Reduce, meter: &Meter) -> Groups {
        Groups {
            spec,
            only_appends: self.only_appends(),
            is_lasting: self.run.commits_matter,
            touched: KeyMap::default(),
            results: StagedTrace::new(meter),
            candidates: StagedTrace::new(meter),
            rejections: BTreeMap::new(),
            path: Vec::new(),
            scratch: Default::default(),
            cx: self.context(),
            run: self.run.clone(),
            derivation: self.derivation,
            faults: self.faults.clone(),
        }
    }

    /// One row for each key of `input`. State: that row with its accumulators, and the candidates
    /// of each reducer that is no sum, unless nothing is ever taken back.
    pub fn reduce(&self, input: &Collection<'s>, spec: Reduce) -> Collection<'s> {
        let meter = self.next_meter("reduce");
        let groups = self.groups(spec, &meter);
        self.stateful(meter, [input.stream()], groups)
    }

    /// Reduces what `program` emits for each row, where no two rows share a key. State: none.
    pub fn map_and_reduce(
        &self,
        input: &Collection<'s>,
        spec: Reduce,
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let (meter, mut program) =
            (self.next_meter("map_and_reduce"), self.evaluator(blame, program));
        let mut groups =
            Groups { only_appends: true, is_lasting: false, ..self.groups(spec, &meter) };
        self.stateless(meter, input, move |batch, out| {
            for Update { key, row, diff, .. } in batch.iter() {
                program.rows([row, Row::EMPTY], diff).iter().for_each(|part| groups.update(part));
                groups.settle(usize::MAX, (Some(key.hash), diff), out);
            }
        })
    }
}
