//! Operators that decide when a transform reads a document.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use super::counts::count;
use super::frame::Stateful;
use super::outputs::Outputs;
use super::program::identity;
use crate::dataflow::rows::{Batch, Header, OwnedRow, Update};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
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
    /// Each row is beside its hash.
    rows: BTreeMap<Clock, BTreeMap<(u32, OwnedRow), isize>>,
    pending: Vec<(Clock, (u32, OwnedRow), isize)>,
    size: isize,
    /// The latest clock that had been released by the end of the last commit.
    released: Clock,
}

impl Stateful for Release {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for Update { key, row, diff, .. } in batch.iter() {
            match Header::of(row).clock.integer() {
                Some(clock) if input == 0 => {
                    self.size += diff * (size_of::<OwnedRow>() + row.bytes.len()).cast_signed();
                    self.pending.push((clock, (key.hash, row.to_owned()), diff))
                }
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
        for (clock, row, diff) in self.pending.drain(..) {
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
        for ((hash, row), diff) in changes {
            out.only().local().push(Update::unkeyed(hash, row.row(), diff));
        }
        false
    }

    fn size(&self) -> usize {
        self.size.unsigned_abs() + self.clocks.len() * size_of::<(Clock, isize)>()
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
    /// How many slots the rows of each input have.
    widths: Vec<usize>,
}

impl Stateful for Sequence {
    fn absorb(&mut self, transform: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.reads.extend(batch.iter().map(|Update { row, .. }| Read {
            transform,
            arrival: Header::of(row).arrival.expect_bytes().to_vec(),
            clock: Header::of(row).clock.integer(),
            document: row.to_owned(),
        }));
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let mut due = self.schedule.order(std::mem::take(&mut self.reads)).unwrap_or_else(|read| {
            let error = self.run.missing_clock(
                self.id,
                read.transform,
                &identity(Header::of(read.document.row()).identity),
            );
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });
        self.schedule.release(self.ending.get().now, &mut due);

        for Read { transform, arrival, clock, document: row } in due {
            let (row, clock) = (row.row(), clock.map_or(Value::Null, Value::Integer));
            let header = Header { arrival: Value::Blob(&arrival), clock, ..Header::of(row) };
            let slots = header.before(row, self.widths[transform]);
            out.ports[transform].local().push_unkeyed(1, &slots, row.document);
        }
        false
    }
}

impl<'s> Flow<'s> {
    /// The input of a delayed transform, which stops the run if a row has no clock. State: none.
    pub fn require_clock(&self, input: &Collection<'s>, transform: usize) -> Collection<'s> {
        let (run, id, faults) = (self.run.clone(), self.derivation, self.faults.clone());
        self.stateless(self.next_meter("require_clock"), input, move |batch, out| {
            let has_clock = |update: Update| !Header::of(update.row).clock.is_null();
            if batch.iter().all(has_clock) {
                return out.pass_on(batch);
            }
            for update in batch.iter() {
                if has_clock(update) {
                    out.local().push(update);
                } else {
                    let read = identity(Header::of(update.row).identity);
                    faults.add(
                        Stage::Derivation(id),
                        run.missing_clock(id, transform, &read),
                        update.diff,
                    );
                }
            }
        })
    }

    /// The rows of a delayed transform of a table derivation that are due, given `all` that the
    /// derivation reads. State: those rows, and every clock.
    pub fn release(
        &self,
        input: &Collection<'s>,
        all: &[&Collection<'s>],
        transform: usize,
    ) -> Collection<'s> {
        let release = Release {
            delay: self.run.collection(self.derivation).transforms()[transform].delay,
            ending: self.ending.clone(),
            clocks: BTreeMap::new(),
            rows: BTreeMap::new(),
            pending: Vec::new(),
            size: 0,
            released: Clock::MIN,
        };
        let inputs =
            [input].into_iter().chain(all.iter().copied()).map(Collection::on_first_worker);
        self.stateful(self.next_meter("release"), inputs, release)
    }

    /// The reads of each transform of a log derivation, once they are due. Each input comes with
    /// the number of its slots. A row's arrival becomes its place among the reads, and its clock the
    /// time of its own. State: the delayed reads.
    pub fn sequence(&self, inputs: &[(&Collection<'s>, usize)]) -> Vec<Collection<'s>> {
        let sequence = Sequence {
            run: self.run.clone(),
            id: self.derivation,
            faults: self.faults.clone(),
            ending: self.ending.clone(),
            schedule: Schedule::new(self.run.collection(self.derivation).transforms()),
            reads: Vec::new(),
            widths: inputs.iter().map(|(_, width)| *width).collect(),
        };
        let streams = inputs.iter().map(|(input, _)| input.on_first_worker()).collect();
        let meter = self.next_meter("sequence");
        self.stateful_with_outputs(meter, streams, (inputs.len(), |batch| batch.len()), sequence)
    }
}
