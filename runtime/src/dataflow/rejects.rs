//! The operators with which a pipeline goes on after a lambda fails, under `--rejects`.
//!
//! A read that uses no table is *screened*: it is tried first, and dropped if it fails. A read that
//! uses tables has to be undone, and only SQLite can do that. So such a derivation is *attempted* on
//! its compiled operators, and for as long as those have a fault, the SQLite operator stands in.

use std::sync::Arc;

use timely::dataflow::operators::vec::Map;

use super::batch::{Batch, compact, net};
use super::faults::{Faults, Stage};
use super::operator::{Outputs, Route, Stateful};
use super::program::{evaluate, identity};
use super::{Flow, Program, Row, Rows, Site};
use crate::error::{Error, Result};
use crate::json;
use crate::lambda::Database;
use crate::run::Run;
use crate::run::rejection::Rejection;

/// The faults that were raised before an attempt, and that count again after it.
pub struct Attempt(Faults);

/// Emits one row for each fault of an attempt, and takes it back with the fault.
struct FaultCount(Faults);

impl Stateful for FaultCount {
    fn absorb(&mut self, _: usize, _: Arc<Batch>, _: &mut Outputs) {}

    fn flush(&mut self, out: &mut Outputs) -> bool {
        match self.0.take().total() {
            0 => {}
            change => out.to(0).push_with(change, None, |_| ()),
        }
        false
    }
}

/// Lets its first input through, or holds it back, by whether its second has any rows.
#[derive(Default)]
struct Valve {
    opens_on_faults: bool,
    is_open: bool,
    faults: isize,
    /// The updates of earlier commits, and how many batches their last compaction left.
    held: Vec<Arc<Batch>>,
    compacted: usize,
    fresh: Vec<Arc<Batch>>,
}

impl Stateful for Valve {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        match port {
            0 => self.fresh.push(batch),
            _ => self.faults += batch.iter().map(|(_, diff)| diff).sum::<isize>(),
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let is_open = (self.faults > 0) == self.opens_on_faults;
        if std::mem::replace(&mut self.is_open, is_open) != is_open {
            let sign = if is_open { 1 } else { -1 };
            net(self.held.iter().map(|batch| &**batch))
                .into_iter()
                .for_each(|(row, diff)| out.to(0).push(row, sign * diff));
        }
        self.fresh.iter().filter(|_| is_open).for_each(|batch| out.pass_on(0, batch));
        compact(&mut self.held, &mut self.compacted);
        self.held.append(&mut self.fresh);
        false
    }
}

/// A read can fail in several ways, so the reason is SQLite's, as it is in the interpreter.
fn rejection(
    run: &Run,
    site: Site,
    database: &mut Option<Database>,
    row: Row<'_>,
    error: Error,
) -> Result<Rejection> {
    let Site::Read { derivation, transform, cell } = site else {
        return run.reject_result(site.derivation(), row.key(), error);
    };
    let opened = database.take().map_or_else(|| run.database(derivation), Ok)?;
    let document = row.text().unwrap_or(b"{}");
    let outcome =
        run.read(derivation, transform, database.insert(opened), &json::to_value(document))?;
    run.reject_read(
        derivation,
        transform,
        (&identity(row.cell(cell)), document),
        outcome.err().unwrap_or(error),
    )
}

impl<'s> Flow<'s> {
    /// The rows on which `program` does not fail. The others are set aside. State: none.
    pub fn screen(&self, input: &Rows<'s>, site: Site, program: Program) -> Rows<'s> {
        let (run, faults) = (self.run.clone(), self.faults.clone());
        let (mut cx, mut results, mut database) = (self.context(), Batch::default(), None);
        self.each_batch("Screen", input, move |batch, out| {
            for (row, diff) in batch.iter() {
                results.clear();
                let outcome = evaluate(&mut cx, program, (row, diff), &mut results);
                match outcome.map_err(|error| rejection(&run, site, &mut database, row, error)) {
                    Ok(()) => out.to(0).push(row, diff),
                    Err(Ok(rejection)) => run.set_aside(rejection, diff),
                    Err(Err(error)) => {
                        faults.add(Stage::Derivation(site.derivation()), error, diff)
                    }
                }
            }
        })
    }

    /// The faults of the operators that are added from now until [`Flow::faults_of`] do not end the run.
    pub fn attempt(&mut self) -> Attempt {
        Attempt(std::mem::take(&mut self.faults))
    }

    /// A row for each fault of an attempt, whose last operators give `ends`. State: none.
    pub fn faults_of(&mut self, attempt: Attempt, ends: &[&Rows<'s>]) -> Rows<'s> {
        let count = FaultCount(std::mem::replace(&mut self.faults, attempt.0));
        self.stateful_rows("FaultCount", ends, Route::Stay, count)
    }

    /// The rows of `input` while there are `faults` or, unless it `opens_on_faults`, while there are
    /// none. State: the rows of `input`.
    pub fn valve(&self, input: &Rows<'s>, faults: &Rows<'s>, opens_on_faults: bool) -> Rows<'s> {
        let workers = self.scope.peers();
        let to_all = move |(_, batch): (usize, Arc<Batch>)| {
            (0..workers).map(move |worker| (worker, batch.clone()))
        };
        let inputs = [input.stream(), faults.stream().flat_map(to_all)];
        self.stateful("Valve", inputs, 1, Valve { opens_on_faults, ..Valve::default() }).remove(0)
    }
}
