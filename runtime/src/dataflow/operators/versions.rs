//! The versions that a table's rows go through, as statements write them by key.
//!
//! A write's program gets the write and the row as it stands. It emits the next row, a row without
//! slots to delete it, or nothing. A trace has the writes in order, each with the row that it left.
//! After a change, a key's later writes are redone only until one leaves the row as it did before.

use std::sync::Arc;

use smallvec::SmallVec;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Evaluator, Program};
use crate::dataflow::arrangement::{Batcher, Pinned, Run, Scan, StagedTrace};
use crate::dataflow::rows::{Batch, Row, TableChange, Update, consolidate};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::Blame;
use crate::sql::Value;

/// The slot of a write that says which statement it is of.
const WRITER: usize = 0;

struct Versions {
    writers: Vec<Evaluator>,
    /// How many slots a version has.
    width: usize,
    input: Batcher,
    writes: StagedTrace,
    /// No write will come before one that has been applied, so only each key's last version is kept.
    only_appends: bool,
    is_lasting: bool,
}

/// Emits a write as a row leaving the table and another entering it. An absent row is empty.
fn emit(write: &Update<'_>, [before, after]: [&[u8]; 2], width: usize, out: &mut Port) {
    for (row, sign) in [(before, -1), (after, 1)] {
        if !row.is_empty() && before != after {
            let change =
                TableChange { position: Value::Blob(write.position), sign: Value::Integer(sign) };
            let version = (0..width).map(|index| Row::of(row).get(index));
            let slots: SmallVec<[_; 16]> = change.slots().into_iter().chain(version).collect();
            out.local().push_unkeyed(write.diff.signum(), &slots, None);
        }
    }
}

/// What a write's program makes of the row `before`. A failure counts as often as the write does.
fn apply<'w>(writers: &'w mut [Evaluator], write: &Update<'_>, before: &[u8]) -> Option<&'w [u8]> {
    let writer = write.row.get(WRITER).integer().expect("a write names its statement");
    let rows = writers[writer as usize].rows([write.row, Row::of(before)], write.diff.signum());
    Some(rows.iter().last()?.row.bytes)
}

impl Versions {
    fn settle(&mut self, trace: &Pinned, mut changes: Run<'_>, out: &mut Port) {
        let staged = &mut self.writes.staged;
        let mut old = trace.cursor(changes.key);
        while let Some(first) = changes.next_position() {
            old.seek(first);
            let last_write = old.clone().previous();
            // The row as it was before this commit, and as it is now, at the position in hand.
            let mut was = last_write.map_or(&[][..], |write| write.row.split_note().1);
            let mut row = was.to_vec();
            loop {
                let next_change = changes.next_position();
                let next =
                    old.peek().map(|write| write.position).into_iter().chain(next_change).min();
                let Some(position) = next.filter(|_| row != was || next == next_change) else {
                    break;
                };
                let mut writes = Vec::new();
                while let Some(stored) = old.next_if(|write| write.position == position) {
                    let (write, left) = stored.row.split_note();
                    let write = Update { row: write, ..stored };
                    // An unchanged row may be a failure, which is then taken back.
                    (left == was).then(|| apply(&mut self.writers, &write.negated(), was));
                    emit(&write.negated(), [was, left], self.width, out);
                    staged.open().push(stored.negated());
                    writes.push(write);
                    was = left;
                }
                writes.extend(changes.split_while(|change| change == position));
                if writes.len() > 1 {
                    writes = consolidate(writes.into_iter());
                }
                for write in writes {
                    if let Some(next) = apply(&mut self.writers, &write, &row) {
                        emit(&write, [&row, next], self.width, out);
                        next.clone_into(&mut row);
                    }
                    (!self.only_appends).then(|| staged.open().push_noted(write, &row));
                }
            }
            if self.only_appends && self.is_lasting {
                last_write.into_iter().for_each(|write| staged.open().push(write.negated()));
                let last = Update { key: changes.key, position: &[], row: Row::EMPTY, diff: 1 };
                (!row.is_empty()).then(|| staged.open().push_noted(last, &row));
            }
        }
    }
}

impl Stateful for Versions {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        let trace = self.writes.trace.pin();
        part.runs().for_each(|run| self.settle(&trace, run, out.only()));
        drop(trace);
        whole.is_some().then(|| self.writes.commit()).is_none()
    }
}

impl Persist for Versions {
    fn persist(&mut self, archive: &mut Archive) {
        self.writes.trace.persist(archive);
    }
}

impl Restorable for Versions {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let trace = self.writes.trace.pin();
        for key in trace.next_keys(scan) {
            trace.updates(key).fold(&[][..], |before, write| {
                let after = write.row.split_note().1;
                emit(&write, [before, after], self.width, out);
                after
            });
        }
        scan.has_more()
    }
}

impl<'s> Flow<'s> {
    /// A [`TableChange`] and a version of `width` slots, for each row that enters the table or leaves
    /// it. State: every write, or for a log derivation only the table's rows.
    pub fn versions(
        &self,
        writes: &[(&Collection<'s>, Blame, Program)],
        width: usize,
    ) -> Collection<'s> {
        let meter = self.next_meter("versions");
        let storage = self.storage(&meter);
        let versions = Versions {
            writers: writes
                .iter()
                .map(|(_, blame, program)| self.evaluator(*blame, *program))
                .collect(),
            width,
            input: Batcher::new(&storage),
            writes: StagedTrace::new(&storage),
            only_appends: self.only_appends(),
            is_lasting: self.run.commits_matter,
        };
        self.stateful(meter, writes.iter().map(|(input, ..)| input.stream()), versions)
    }
}
