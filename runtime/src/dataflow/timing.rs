//! Operators that decide when a transform reads a document.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use super::batch::Batch;
use super::counts::count;
use super::faults::{Faults, Stage};
use super::operator::{Outputs, Route, Stateful};
use super::program::identity;
use super::row::{ARRIVAL, CLOCK, IDENTITY, OwnedRow};
use super::{Flow, Rows};
use crate::input::chunk::Ending;
use crate::run::Run;
use crate::semantics::clock::Clock;
use crate::semantics::schedule::{Read, Schedule};
use crate::spec::CollectionId;
use crate::sql::Value;

/// Lets a delayed transform's rows through once their time has come, and takes them back if the
/// derivation's now falls. Input 0 is those rows, and the others are all that it reads.
struct Release {
    delay: Clock,
    ending: Rc<Cell<Ending>>,
    clocks: BTreeMap<Clock, isize>,
    rows: BTreeMap<Clock, BTreeMap<OwnedRow, isize>>,
    pending: Vec<(OwnedRow, isize)>,
    /// The latest clock that had been released by the end of the last commit.
    released: Clock,
}

impl Stateful for Release {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for (row, diff) in batch.iter() {
            match row.cell(CLOCK).integer() {
                Some(_) if port == 0 => self.pending.push((row.to_owned(), diff)),
                Some(clock) => count(&mut self.clocks, clock, diff),
                None => {}
            }
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let now = self.clocks.keys().next_back().copied().max(self.ending.get().floor);
        let (before, after) =
            (self.released, now.map_or(Clock::MIN, |now| now.saturating_sub(self.delay)));
        self.released = after;
        let crossed = self
            .rows
            .range((Bound::Excluded(before.min(after)), Bound::Included(before.max(after))));
        let sign = if after > before { 1 } else { -1 };
        let mut changes: Vec<_> = crossed
            .flat_map(|(_, rows)| rows)
            .map(|(row, copies)| (row.clone(), sign * copies))
            .collect();
        for (row, diff) in self.pending.drain(..) {
            let clock = row.row().cell(CLOCK).integer().unwrap_or_default();
            if clock <= after {
                changes.push((row.clone(), diff));
            }
            let rows = self.rows.entry(clock).or_default();
            count(rows, row, diff);
            if rows.is_empty() {
                self.rows.remove(&clock);
            }
        }
        consolidate(&mut changes);
        changes.into_iter().for_each(|(row, diff)| out.to(0).push(row.row(), diff));
        false
    }
}

/// Puts a log derivation's reads in order. Each input and output belongs to one transform.
struct Sequence {
    run: Arc<Run>,
    id: CollectionId,
    faults: Faults,
    ending: Rc<Cell<Ending>>,
    schedule: Schedule<OwnedRow>,
    reads: Vec<Read<OwnedRow>>,
}

impl Stateful for Sequence {
    fn absorb(&mut self, transform: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.reads.extend(batch.iter().map(|(row, _)| Read {
            transform,
            arrival: row.cell(ARRIVAL).bytes().unwrap_or_default().to_vec(),
            clock: row.cell(CLOCK).integer(),
            document: row.to_owned(),
        }));
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let mut due = self.schedule.order(std::mem::take(&mut self.reads)).unwrap_or_else(|read| {
            let error = self.run.missing_clock(
                self.id,
                read.transform,
                &identity(read.document.row().cell(IDENTITY)),
            );
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });
        self.schedule.release(self.ending.get().now, &mut due);

        for Read { transform, arrival, clock, document: row } in due {
            let stamps = [
                (ARRIVAL, Value::Blob(&arrival)),
                (CLOCK, clock.map_or(Value::Null, Value::Integer)),
            ];
            let row = row.row();
            out.to(transform).push_with(1, row.shared.cloned(), |out| row.pack_with(out, &stamps));
        }
        false
    }
}

impl<'s> Flow<'s> {
    /// The input of a delayed transform, which stops the run if a row has no clock. State: none.
    pub fn require_clock(&self, id: CollectionId, transform: usize, input: &Rows<'s>) -> Rows<'s> {
        let (run, faults) = (self.run.clone(), self.faults.clone());
        self.each_batch("RequireClock", input, move |batch, out| {
            if batch.iter().all(|(row, _)| !row.cell(CLOCK).is_null()) {
                return out.pass_on(0, batch);
            }
            for (row, diff) in batch.iter() {
                match row.cell(CLOCK) {
                    Value::Null => faults.add(
                        Stage::Derivation(id),
                        run.missing_clock(id, transform, &identity(row.cell(IDENTITY))),
                        diff,
                    ),
                    _ => out.to(0).push(row, diff),
                }
            }
        })
    }

    /// The rows of a delayed transform of a table derivation that are due, given all that the
    /// derivation reads. State: those rows, and every clock.
    pub fn release(
        &self,
        id: CollectionId,
        transform: usize,
        input: &Rows<'s>,
        all: &[&Rows<'s>],
    ) -> Rows<'s> {
        let release = Release {
            delay: self.run.collection(id).transforms()[transform].delay,
            ending: self.ending.clone(),
            clocks: BTreeMap::new(),
            rows: BTreeMap::new(),
            pending: Vec::new(),
            released: Clock::MIN,
        };
        self.stateful_rows("Release", &[&[input], all].concat(), Route::ToFirstWorker, release)
    }

    /// The reads of each transform of a log derivation, once they are due. A row's arrival becomes
    /// its place among them, and its clock the time of the read. State: the delayed reads.
    pub fn sequence(&self, id: CollectionId, inputs: &[&Rows<'s>]) -> Vec<Rows<'s>> {
        let sequence = Sequence {
            run: self.run.clone(),
            id,
            faults: self.faults.clone(),
            ending: self.ending.clone(),
            schedule: Schedule::new(self.run.collection(id).transforms()),
            reads: Vec::new(),
        };
        self.stateful(
            "Sequence",
            inputs.iter().map(|rows| self.routed(rows, Route::ToFirstWorker)),
            inputs.len(),
            sequence,
        )
    }
}
