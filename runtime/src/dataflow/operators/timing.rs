//! Operators that decide when a transform reads a document.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::identity;
use crate::dataflow::arrangement::{Pinned, Scan, StagedTrace};
use crate::dataflow::rows::{
    Batch, Header, Key, OwnedRow, Row, Update, consolidate, leading_bytes,
};
use crate::dataflow::storage::{Archive, Persist};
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
    /// This trace and the next use a single key. Their positions are clocks, followed for a row by
    /// its hash.
    clocks: StagedTrace,
    rows: StagedTrace,
    /// The latest clock that had been released by the end of the last commit.
    released: Clock,
}

const ONLY_KEY: Key = Key { hash: 0, bytes: &[] };

fn position_of(clock: Clock) -> [u8; 8] {
    (clock ^ Clock::MIN).to_be_bytes()
}

fn clock_at(position: &[u8]) -> Clock {
    leading_bytes(position).cast_signed() ^ Clock::MIN
}

/// The rows of `trace` whose clocks are after `from` and not after `to`, as they came.
fn between(trace: &Pinned, from: Clock, to: Clock) -> impl Iterator<Item = Update<'_>> {
    let mut cursor = trace.cursor(ONLY_KEY);
    cursor.seek(&position_of(from.saturating_add(1)));
    cursor.take_while(move |stored| clock_at(stored.position) <= to).map(|stored| {
        let hash = stored.position.last_chunk().expect("the position ends in a hash");
        Update::unkeyed(u32::from_be_bytes(*hash), stored.row, stored.diff)
    })
}

impl Stateful for Release {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for Update { key, row, diff, .. } in batch.iter() {
            let Some(clock) = Header::of(row).clock.integer().map(position_of) else { continue };
            let (trace, position, row) = match input {
                0 => (&mut self.rows, &[&clock[..], &key.hash.to_be_bytes()].concat()[..], row),
                _ => (&mut self.clocks, &clock[..], Row::EMPTY),
            };
            trace.staged.open().push(Update { key: ONLY_KEY, position, row, diff });
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.clocks.commit();
        let clocks = self.clocks.trace.pin();
        let latest = clocks.cursor(ONLY_KEY).previous().map(|last| clock_at(last.position));
        let now = latest.max(self.ending.get().floor);
        let after = now.map_or(Clock::MIN, |now| now.saturating_sub(self.delay));
        let before = std::mem::replace(&mut self.released, after);

        let fresh = self.rows.staged.sort();
        let (old, new) = (self.rows.trace.pin(), Pinned::new(fresh.as_slice()));
        let crossed = between(&old, before.min(after), before.max(after));
        let crossed = crossed.map(|row| if after > before { row } else { row.negated() });
        for change in consolidate(crossed.chain(between(&new, Clock::MIN, after))) {
            out.only().local().push(change);
        }
        self.rows.trace.insert(fresh);
        false
    }
}

impl Persist for Release {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.released);
        self.clocks.trace.persist(archive);
        self.rows.trace.persist(archive);
    }
}

impl Restorable for Release {
    fn dump(&mut self, _: &mut Scan, out: &mut Port) -> bool {
        let trace = self.rows.trace.pin();
        between(&trace, Clock::MIN, self.released).for_each(|row| out.local().push(row));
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
    /// How many slots the rows of each input have.
    widths: Vec<usize>,
}

impl Persist for Sequence {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.schedule);
    }
}

impl Restorable for Sequence {}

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
        let meter = self.next_meter("release");
        let storage = self.storage(&meter);
        let release = Release {
            delay: self.run.collection(self.derivation).transforms()[transform].delay,
            ending: self.ending.clone(),
            clocks: StagedTrace::new(&storage),
            rows: StagedTrace::new(&storage),
            released: Clock::MIN,
        };
        let inputs =
            [input].into_iter().chain(all.iter().copied()).map(Collection::on_first_worker);
        self.stateful(meter, inputs, release)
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
        self.operator(meter, streams, (inputs.len(), |batch| batch.len()), self.restored(sequence))
    }
}
