//! Operators that decide when a transform reads a document.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use super::faults::{Faults, Stage};
use super::operator::{Outputs, Stateful, Update, to_one_worker};
use super::program::identity;
use super::row::{ARRIVAL, CLOCK, IDENTITY};
use super::{Flow, Row, Rows};
use crate::clock::Clock;
use crate::run::Run;
use crate::schedule::{Read, Schedule};
use crate::spec::CollectionId;
use crate::sql::Value;

/// Changes a count, and forgets it at zero.
pub fn count<K: Ord>(counts: &mut BTreeMap<K, isize>, key: K, diff: isize) {
    match counts.entry(key) {
        std::collections::btree_map::Entry::Occupied(entry) if *entry.get() + diff == 0 => {
            drop(entry.remove_entry())
        }
        entry => *entry.or_default() += diff,
    }
}

/// Lets a delayed transform's rows through once their time has come, and takes them back if the
/// derivation's now falls. Input 0 is those rows, and the others are all that it reads.
struct Release {
    delay: Clock,
    floor: Option<Clock>,
    clocks: BTreeMap<Clock, isize>,
    rows: BTreeMap<Clock, BTreeMap<Row, isize>>,
    pending: Vec<(Row, isize)>,
    /// The latest clock that had been released by the end of the last commit.
    released: Clock,
}

impl Stateful for Release {
    type Input = Update;

    fn absorb(&mut self, port: usize, (row, _, diff): Update, _: &mut Outputs) {
        match row.cell(CLOCK).integer() {
            Some(_) if port == 0 => self.pending.push((row, diff)),
            Some(clock) => count(&mut self.clocks, clock, diff),
            None => {}
        }
    }

    fn flush(&mut self, out: &mut Outputs) {
        let now = self.clocks.keys().next_back().copied().max(self.floor);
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
            let clock = row.cell(CLOCK).integer().unwrap_or_default();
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
        changes.into_iter().for_each(|(row, diff)| out.give(0, row, diff));
    }
}

/// Puts a log derivation's reads in order. Each input and output belongs to one transform.
struct Sequence {
    run: Arc<Run>,
    id: CollectionId,
    faults: Faults,
    ending: Rc<Cell<bool>>,
    schedule: Schedule<Row>,
    reads: Vec<Read<Row>>,
}

impl Stateful for Sequence {
    type Input = Update;

    fn absorb(&mut self, transform: usize, (row, ..): Update, _: &mut Outputs) {
        let (arrival, clock) =
            (row.cell(ARRIVAL).bytes().unwrap_or_default().to_vec(), row.cell(CLOCK).integer());
        self.reads.push(Read { transform, arrival, clock, document: row });
    }

    fn flush(&mut self, out: &mut Outputs) {
        let mut due = self.schedule.order(std::mem::take(&mut self.reads)).unwrap_or_else(|read| {
            let error = self.run.missing_clock(
                self.id,
                read.transform,
                &identity(read.document.cell(IDENTITY)),
            );
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });
        self.schedule.release(self.run.flags.input.now.filter(|_| self.ending.get()), &mut due);
        let mut scratch = Vec::new();
        for Read { transform, arrival, clock, document: row } in due {
            let stamps = [
                (ARRIVAL, Value::Blob(&arrival)),
                (CLOCK, clock.map_or(Value::Null, Value::Integer)),
            ];
            out.give(transform, row.with(&mut scratch, &stamps), 1);
        }
    }
}

impl<'s> Flow<'s> {
    /// The input of a delayed transform, which stops the run if a row has no clock. State: none.
    pub fn require_clock(&self, id: CollectionId, transform: usize, input: &Rows<'s>) -> Rows<'s> {
        let (run, faults) = (self.run.clone(), self.faults.clone());
        self.each_update("RequireClock", input, move |(row, time, diff), out| {
            match row.cell(CLOCK) {
                Value::Null => faults.add(
                    Stage::Derivation(id),
                    run.missing_clock(id, transform, &identity(row.cell(IDENTITY))),
                    diff,
                ),
                _ => out.push((row, time, diff)),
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
            floor: self.run.flags.input.now,
            clocks: BTreeMap::new(),
            rows: BTreeMap::new(),
            pending: Vec::new(),
            released: Clock::MIN,
        };
        self.stateful_rows("Release", &[&[input], all].concat(), to_one_worker, release)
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
            inputs.iter().map(|rows| rows.0.inner.clone()),
            to_one_worker,
            inputs.len(),
            sequence,
        )
    }
}
