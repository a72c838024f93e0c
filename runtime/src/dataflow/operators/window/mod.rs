//! Window functions over one partitioning and one order. No two rows of a partition share a position.
//!
//! One trace has the rows. Another has each row's results, with the state of its frames and its
//! *horizon*: the first row after all that those have taken in. A change is met by going on from
//! the last row whose horizon is before it, until results and state are again what they were. So an
//! append costs one row, and a change within sliding frames costs those frames.

mod frame;

use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Program, Runner};
use crate::dataflow::arrangement::{Batcher, Pinned, Run, Scan, StagedTrace, Trace};
use crate::dataflow::rows::{Batch, Key, Row, Update, pack};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::{Blame, WindowCall};
use crate::sql::{Context, Value};
use frame::{Slider, State, slide};

/// The horizon of a row whose frames reach the end of the partition. No position starts like it.
const END: &[u8] = &[0xff];

/// The least position after `position`, or the least of all.
fn just_after(position: Option<&[u8]>) -> Vec<u8> {
    position.map_or(Vec::new(), |position| [position, &[0]].concat())
}

fn horizon_of(stored: Update<'_>) -> &[u8] {
    bincode::deserialize(stored.row.split_note().1).expect("the note starts with a horizon")
}

fn states_of(stored: Update<'_>) -> Vec<State> {
    let note = bincode::deserialize::<(&[u8], _)>(stored.row.split_note().1);
    note.expect("the note is a window's").1
}

struct Window {
    calls: &'static [WindowCall],
    input: Batcher,
    rows: Trace,
    results: StagedTrace,
    runner: Runner,
    cx: Context,
}

impl Window {
    fn emit(&mut self, row: Row<'_>, results: Update<'_>, diff: isize, out: &mut Port) {
        self.runner.rows((results.key.hash, [row, results.row.split_note().0]), diff, out);
    }

    fn store(&mut self, results: Update<'_>) {
        self.runner.run.commits_matter.then(|| self.results.staged.open().push(results));
    }

    /// Recomputes the results around the first of the `pending` changes, and any later ones that it
    /// reaches on the way. `run` has all the changes to the partition. Returns the changes that are
    /// left.
    fn repair<'c>(
        &mut self,
        run: &Run<'_>,
        mut pending: &'c [Update<'c>],
        [rows, results]: &[Pinned; 2],
        out: &mut Port,
    ) -> &'c [Update<'c>] {
        let (key, changes) = (run.key, pending);
        let taken_back = |position: &[u8]| {
            let at = changes.partition_point(|each| each.position < position);
            changes[at..]
                .iter()
                .take_while(|each| each.position == position)
                .find(|each| each.diff < 0)
                .map(|each| each.row)
        };
        let rows_after = |position: Option<&[u8]>| {
            let mut cursor = rows.cursor(key);
            cursor.include(run.clone());
            cursor.seek(&just_after(position));
            cursor
        };
        let mut stored = results.cursor(key);
        stored.seek(changes[0].position);
        let unaffected = std::iter::from_fn(|| stored.previous())
            .find(|each| horizon_of(*each) < changes[0].position);
        let mut previous = unaffected.map(|each| each.position);
        stored.seek(&just_after(previous));
        let states = unaffected
            .map_or_else(|| self.calls.iter().map(|_| State::default()).collect(), states_of);
        let mut sliders: Vec<_> = self
            .calls
            .iter()
            .zip(states)
            .map(|(call, state)| Slider::new(*call, state, rows_after))
            .collect();

        let (mut upcoming, mut values, mut noted) = (rows_after(previous), Vec::new(), Vec::new());
        loop {
            let current = upcoming.next();
            while let Some(gone) =
                stored.next_if(|old| current.is_none_or(|row| old.position < row.position))
            {
                self.emit(
                    taken_back(gone.position).expect("a row has gone by a change"),
                    gone,
                    -1,
                    out,
                );
                self.store(gone.negated());
            }
            let Some(Update { position, row, .. }) = current else { return &[] };
            self.cx.reset();
            values.clear();
            slide(&mut sliders, (previous.replace(position), row), &self.cx, &mut values);
            let horizon = sliders
                .iter_mut()
                .map(|slider| slider.horizon().unwrap_or(END))
                .fold(position, Ord::max);
            let note = |note: &mut Vec<u8>| {
                let states = Vec::from_iter(
                    sliders
                        .iter()
                        .map(|slider| &slider.state)
                        .filter(|_| self.runner.run.commits_matter),
                );
                bincode::serialize_into(note, &(serde_bytes::Bytes::new(horizon), states))
                    .expect("a note can be written to memory")
            };
            let new = Update {
                key,
                position,
                row: Row::of(&values).with_note(&mut noted, note),
                diff: 1,
            };
            let (old, old_row) = (
                stored.next_if(|old| old.position == position),
                taken_back(position).unwrap_or(row),
            );
            if old.is_none_or(|old| (old_row, old.row.split_note().0) != (row, Row::of(&values))) {
                old.into_iter().for_each(|old| self.emit(old_row, old, -1, out));
                self.emit(row, new, 1, out);
            }
            if old.is_none_or(|old| old.row != new.row) {
                old.into_iter().for_each(|old| self.store(old.negated()));
                self.store(new);
                continue;
            }
            let is_behind = |each: &&Update| {
                each.position <= position
                    && sliders.iter().all(|slider| slider.has_passed(each.position))
            };
            pending = &pending[pending.iter().take_while(is_behind).count()..];
            if pending.first().is_none_or(|next| next.position > horizon) {
                return pending;
            }
        }
    }
}

impl Stateful for Window {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        let traces = [self.rows.pin(), self.results.trace.pin()];
        for run in part.runs() {
            let changes = Vec::from_iter(run.clone());
            let mut pending = &changes[..];
            while !pending.is_empty() {
                pending = self.repair(&run, pending, &traces, out.only());
            }
        }
        drop((traces, part));
        let Some(whole) = whole else { return true };
        self.rows.insert(Some(whole).filter(|_| self.runner.run.commits_matter));
        self.results.commit();
        false
    }
}

impl Persist for Window {
    fn persist(&mut self, archive: &mut Archive) {
        self.rows.persist(archive);
        self.results.trace.persist(archive);
    }
}

impl Restorable for Window {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let (rows, results) = (self.rows.pin(), self.results.trace.pin());
        for key in rows.next_keys(scan) {
            rows.updates(key)
                .zip(results.updates(key))
                .for_each(|(own, results)| self.emit(own.row, results, 1, out));
        }
        scan.has_more()
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each row, with a row of the results of `calls`. A row's key is its
    /// partition. State: the rows, and each one's results.
    pub fn window(
        &self,
        input: &Collection<'s>,
        calls: &'static [WindowCall],
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let meter = self.next_meter("window");
        let storage = self.storage(&meter);
        let window = Window {
            calls,
            input: Batcher::new(&storage),
            rows: Trace::new(&storage),
            results: StagedTrace::new(&storage),
            runner: self.runner(blame, program),
            cx: self.context(),
        };
        self.stateful(meter, [input.stream()], window)
    }
}

/// Computes window functions within one row's program. Each of `rows` has its partition, its slots
/// and the values that it carries. Peers keep their order.
pub fn window_over<'a, T, const SLOTS: usize, const CALLS: usize>(
    cx: &'a Context,
    calls: &[WindowCall; CALLS],
    mut rows: Vec<(&[u8], [Value<'a>; SLOTS], T)>,
) -> impl Iterator<Item = (T, [Value<'a>; CALLS])> + use<'a, T, SLOTS, CALLS> {
    rows.sort_by_key(|(partition, slots, _)| (*partition, slots[0].expect_bytes()));
    let mut results = Vec::with_capacity(rows.len());
    for partition in rows.chunk_by(|a, b| a.0 == b.0) {
        let update = |(number, (_, slots, _)): (u64, &(_, [Value<'a>; SLOTS], _))| {
            let position = cx.copy(&[slots[0].expect_bytes(), &number.to_be_bytes()].concat());
            Update {
                key: Key::hash_only(0),
                position,
                row: Row::of(cx.build(|out| pack(out, slots, &[]))),
                diff: 1,
            }
        };
        let (updates, mut previous) = (Vec::from_iter((0..).zip(partition).map(update)), None);
        let mut sliders =
            calls.map(|call| Slider::new(call, State::default(), |_| updates.iter().copied()));
        for Update { position, row, .. } in updates.iter().copied() {
            let values =
                cx.build(|out| slide(&mut sliders, (previous.replace(position), row), cx, out));
            results.push(std::array::from_fn(|index| Row::of(values).get(index)));
        }
    }
    Vec::from_iter(rows.into_iter().map(|(.., carried)| carried)).into_iter().zip(results)
}
