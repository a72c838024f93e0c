//! The operators with which a pipeline goes on after a lambda fails, under `--rejects`.
//!
//! A read that uses no table is *screened*: it is tried first, and dropped if it fails. A read that
//! uses tables has to be undone, and only SQLite can do that. So such a derivation is *attempted* on
//! its compiled operators, and for as long as those have a fault, the SQLite operator stands in.

use std::sync::Arc;

use timely::dataflow::operators::vec::Map;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Program, identity};
use crate::dataflow::arrangement::{Batcher, Scan, Trace};
use crate::dataflow::rows::{Batch, Row, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::error::{Error, Result};
use crate::json;
use crate::lambda::Database;
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::spec::CollectionId;
use crate::spec::dataflow::Blame;

/// The faults that were raised before an attempt, and that count again after it.
pub struct Attempt(Faults);

/// Emits one row for each fault of an attempt, and takes it back with the fault.
struct FaultCount(Faults);

impl Stateful for FaultCount {
    fn absorb(&mut self, _: usize, _: Arc<Batch>, _: &mut Outputs) {}

    fn flush(&mut self, out: &mut Outputs) -> bool {
        match self.0.take().total() {
            0 => {}
            change => out.only().local().push(Update::unkeyed(0, Row::EMPTY, change)),
        }
        false
    }
}

/// Lets its first input through, or holds it back, by whether its second has any rows.
struct Valve {
    opens_on_faults: bool,
    is_open: bool,
    faults: isize,
    /// The updates of earlier commits, and how far it has got with letting them through or taking them back.
    held: Trace,
    turning: Option<Scan>,
    fresh: Batcher,
    is_lasting: bool,
}

impl Stateful for Valve {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        match input {
            0 => self.fresh.hold(batch),
            _ => self.faults += batch.iter().map(|update| update.diff).sum::<isize>(),
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let (is_open, out) = ((self.faults > 0) == self.opens_on_faults, out.only());
        if std::mem::replace(&mut self.is_open, is_open) != is_open {
            self.turning = Some(Scan::default());
        }
        if let Some(mut scan) = self.turning.take() {
            let turn =
                |update: Update| out.local().push(if is_open { update } else { update.negated() });
            self.turning = self.held.pin().visit_next(&mut scan, turn).then_some(scan);
            return true;
        }
        if !self.is_lasting
            && let Some(batches) = self.fresh.take_unsorted()
        {
            batches.iter().filter(|_| is_open).for_each(|batch| out.pass_on(batch));
        }
        let Some((part, whole)) = self.fresh.next_part() else { return false };
        part.runs().filter(|_| is_open).flatten().for_each(|update| out.local().push(update));
        let is_left = whole.is_none();
        self.held.insert(whole.filter(|_| self.is_lasting));
        is_left
    }
}

impl Persist for Valve {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.is_open);
        archive.value(&mut self.faults);
        self.held.persist(archive);
    }
}

impl Restorable for Valve {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        self.is_open && self.held.pin().visit_next(scan, |update| out.local().push(update))
    }
}

/// A read can fail in several ways, so the reason is SQLite's, as it is in the interpreter.
fn rejection(
    (run, derivation): (&Run, CollectionId),
    blame: Blame,
    database: &mut Option<Database>,
    row: Row<'_>,
    error: Error,
) -> Result<Rejection> {
    let (transform, read) = match blame {
        Blame::Read { transform, identity: slot } => (transform, identity(row.get(slot))),
        Blame::Result { key } => {
            return run.reject_result(derivation, row.get(key).expect_bytes(), error);
        }
        Blame::Derivation => return Err(error),
    };
    let opened = database.take().map_or_else(|| run.database(derivation), Ok)?;
    let document = json::to_value(row.text());
    let outcome = run.read(derivation, transform, database.insert(opened), &document)?;
    run.reject_read(derivation, transform, (&read, row.text()), outcome.err().unwrap_or(error))
}

impl<'s> Flow<'s> {
    /// The rows on which `program` does not fail. The others are set aside. State: none.
    pub fn screen(&self, input: &Collection<'s>, blame: Blame, program: Program) -> Collection<'s> {
        let (run, id, faults) = (self.run.clone(), self.derivation, self.faults.clone());
        let (mut program, mut database) = (self.evaluator(blame, program), None);
        self.stateless(self.next_meter("screen"), input, move |batch, out| {
            for update @ Update { row, diff, .. } in batch.iter() {
                let outcome = program.try_rows([row, Row::EMPTY]);
                match outcome
                    .map_err(|error| rejection((&run, id), blame, &mut database, row, error))
                {
                    Ok(_) => out.local().push(update),
                    Err(Ok(rejection)) => run.set_aside(rejection, diff),
                    Err(Err(error)) => faults.add(Stage::Derivation(id), error, diff),
                }
            }
        })
    }

    /// The faults of the operators that are added from now until [`Flow::faults_of`] do not end the run.
    pub fn attempt(&mut self) -> Attempt {
        self.next_meter("attempt");
        Attempt(std::mem::take(&mut self.faults))
    }

    /// A row for each fault of an attempt, whose last operators give `ends`. State: none.
    pub fn faults_of(&mut self, attempt: Attempt, ends: &[&Collection<'s>]) -> Collection<'s> {
        let count = FaultCount(std::mem::replace(&mut self.faults, attempt.0));
        self.per_commit(self.next_meter("faults_of"), ends.iter().map(|end| end.stream()), count)
    }

    /// The rows of `input` while there are `faults` or, unless it `opens_on_faults`, while there are
    /// none. State: the rows of `input`.
    pub fn valve(
        &self,
        [input, faults]: [&Collection<'s>; 2],
        opens_on_faults: bool,
    ) -> Collection<'s> {
        let workers = self.scope.peers();
        let to_all = move |(_, batch): (usize, Arc<Batch>)| {
            (0..workers).map(move |worker| (worker, batch.clone()))
        };
        let inputs = [input.stream(), faults.stream().flat_map(to_all)];
        let meter = self.next_meter("valve");
        let storage = self.storage(&meter);
        let valve = Valve {
            opens_on_faults,
            is_open: !opens_on_faults,
            faults: 0,
            held: Trace::new(&storage),
            turning: None,
            fresh: Batcher::new(&storage),
            is_lasting: self.run.commits_matter,
        };
        self.stateful(meter, inputs, valve)
    }
}
