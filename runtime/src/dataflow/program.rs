//! Runs generated code on each row of a collection.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::batch::{Batch, net};
use super::cells::pack_beside;
use super::faults::{Faults, Stage};
use super::operator::{Outputs, Route, Stateful};
use super::row::{Document, OwnedRow};
use super::{Flow, Row, Rows};
use crate::error::Error;
use crate::input::origin::Origin;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;
use crate::sql::{Context, Outcome, Value};

/// Turns one row into any number of others.
pub type Program = for<'a> fn(&'a Context, Row<'a>, &mut Emitted) -> Outcome<'a, ()>;

/// What a program is a part of, for its error messages.
#[derive(Clone, Copy)]
pub enum Site {
    /// A transform's lambda. The cell holds the identity of the document that it reads.
    Read { derivation: CollectionId, transform: usize, cell: usize },
    /// The result of one key.
    Result(CollectionId),
}

impl Site {
    pub(super) fn derivation(self) -> CollectionId {
        let (Site::Read { derivation: id, .. } | Site::Result(id)) = self;
        id
    }

    pub(super) fn blame(self, run: &Run, row: Row<'_>, error: Error) -> (Stage, Error) {
        match self {
            Site::Read { derivation, transform, cell } => (
                Stage::Derivation(derivation),
                error.at(run.at_read(derivation, transform, &identity(row.cell(cell)))),
            ),
            Site::Result(id) => {
                (Stage::Derivation(id), error.at(run.collection(id).at_key(row.key())))
            }
        }
    }
}

pub(super) fn identity(cell: Value<'_>) -> Identity {
    match cell {
        Value::Integer(origin) => Identity::Line(Origin(origin)),
        key => Identity::Key(key.bytes().unwrap_or_default().into()),
    }
}

/// Which of the rows that a program emits for one input count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    All,
    LastPerKey,
}

/// Takes the rows that a program makes of one input.
pub struct Emitted<'b> {
    batch: &'b mut Batch,
    diff: isize,
    input: Option<&'b Document>,
}

impl Emitted<'_> {
    /// If the document is the input's, it is shared rather than copied.
    pub fn row(&mut self, cells: &[Value<'_>], document: Value<'_>) {
        let shared = document.bytes().map(|text| {
            let input = self.input.filter(|input| std::ptr::eq(&***input, text));
            input.map_or_else(|| Arc::from(text), Arc::clone)
        });
        let document = document.bytes().unwrap_or_default();
        self.batch.push_with(self.diff, shared, |out| {
            cells.iter().for_each(|cell| pack_beside(out, *cell, document))
        });
    }
}

/// Adds what `program` makes of an update to `batch`, or nothing if it fails.
#[inline]
pub(super) fn evaluate(
    cx: &mut Context,
    program: Program,
    (row, diff): (Row<'_>, isize),
    batch: &mut Batch,
) -> Result<(), Error> {
    cx.reset();
    let start = batch.end();
    program(cx, row, &mut Emitted { batch, diff, input: row.shared }).map_err(|failure| {
        batch.split_off(start);
        Error::from(failure)
    })
}

/// Says which of `keys` are followed by an equal one, unless none is.
#[inline]
pub(super) fn superseded<'k>(keys: impl Iterator<Item = &'k [u8]>) -> Option<Vec<bool>> {
    let keys: smallvec::SmallVec<[_; 24]> = keys.collect();
    // One row's keys tend to differ at the end, and are too few to be worth hashing.
    let same = |a: &[u8], b: &[u8]| a.last_chunk::<8>() == b.last_chunk::<8>() && a == b;
    let repeats = |at: usize| keys[..at].iter().any(|other| same(other, keys[at]));
    (keys.spilled() || (1..keys.len()).any(repeats)).then(|| {
        let mut seen = HashSet::default();
        let mut superseded: Vec<_> = keys.iter().rev().map(|key| !seen.insert(*key)).collect();
        superseded.reverse();
        superseded
    })
}

/// A program, with what it needs to report faults.
pub(super) struct Runner {
    cx: Context,
    run: Arc<Run>,
    faults: Faults,
    site: Site,
    program: Program,
}

impl Runner {
    #[inline]
    pub fn rows(&mut self, row: Row<'_>, diff: isize, batch: &mut Batch) {
        if let Err(error) = evaluate(&mut self.cx, self.program, (row, diff), batch) {
            let (stage, error) = self.site.blame(&self.run, row, error);
            self.faults.add(stage, error, diff);
        }
    }
}

/// Remembers what a program made of each row.
struct MapOnce {
    runner: Runner,
    pending: Vec<Arc<Batch>>,
    remembered: HashMap<OwnedRow, (Batch, isize)>,
}

impl Stateful for MapOnce {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.pending.push(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        for (row, diff) in net(self.pending.iter().map(|batch| &**batch)) {
            let (results, copies) = self.remembered.entry(row.to_owned()).or_insert_with(|| {
                let mut results = Batch::default();
                self.runner.rows(row, 1, &mut results);
                (results, 0)
            });
            results.iter().for_each(|(result, _)| out.to(0).push(result, diff));
            *copies += diff;
            if *copies == 0 {
                self.remembered.remove(&row.to_owned());
            }
        }
        self.pending.clear();
        false
    }
}

impl<'s> Flow<'s> {
    pub(super) fn context(&self) -> Context {
        Context::new(self.run.pipeline.clone())
    }

    pub(super) fn runner(&self, site: Site, program: Program) -> Runner {
        let (run, faults) = (self.run.clone(), self.faults.clone());
        Runner { cx: self.context(), run, faults, site, program }
    }

    /// What `program` emits for each row. State: none; taking a row back runs the program again.
    pub fn map(&self, input: &Rows<'s>, site: Site, keep: Keep, program: Program) -> Rows<'s> {
        let mut runner = self.runner(site, program);
        self.each_batch("Map", input, move |batch, out| {
            for (row, diff) in batch.iter() {
                let results = out.to(0);
                let start = results.end();
                runner.rows(row, diff, results);
                if keep == Keep::LastPerKey
                    && let Some(gone) = superseded(results.since(start).map(|made| made.1.key()))
                {
                    let made = results.split_off(start);
                    let kept = made.iter().zip(gone).filter(|(_, gone)| !gone);
                    kept.for_each(|((row, diff), _)| results.push(row, diff));
                }
            }
        })
    }

    /// The rows for which `program` emits something. State: none.
    pub fn filter(&self, input: &Rows<'s>, program: Program) -> Rows<'s> {
        let (mut cx, mut results) = (self.context(), Batch::default());
        self.each_batch("Filter", input, move |batch, out| {
            for update in batch.iter() {
                results.clear();
                if evaluate(&mut cx, program, update, &mut results).is_ok() && !results.is_empty() {
                    out.to(0).push(update.0, update.1);
                }
            }
        })
    }

    /// As [`Flow::map`], for a program that may answer differently the next time.
    /// State: each row, with what was emitted for it.
    pub fn map_once(&self, input: &Rows<'s>, site: Site, program: Program) -> Rows<'s> {
        let runner = self.runner(site, program);
        let state = MapOnce { runner, pending: Vec::new(), remembered: HashMap::default() };
        self.stateful_rows("MapOnce", &[input], Route::Stay, state)
    }
}
