//! Runs a program that may answer differently the next time, and remembers what it made of each row.
//!
//! In its trace a whole input row is a key. An empty row at the empty position counts its copies.
//! Its results follow, each with a note of its own key and position.

use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Evaluator, Program};
use crate::dataflow::arrangement::{Batcher, Scan, StagedTrace};
use crate::dataflow::rows::{Batch, Key, Row, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::Blame;

struct MapOnce {
    program: Evaluator,
    input: Batcher,
    results: StagedTrace,
    is_lasting: bool,
}

fn emit(stored: Update<'_>, out: &mut Port) {
    if !stored.position.is_empty() {
        let (row, note) = stored.row.split_note();
        let (hash, bytes, position) = bincode::deserialize(note).expect("the note is a result's");
        let key = Key { hash, bytes };
        out.for_owner(key).push(Update { key, position, row, diff: stored.diff });
    }
}

impl Stateful for MapOnce {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        let (trace, mut results) = (self.results.trace.pin(), Batch::default());
        for Update { row, diff, .. } in part.runs().flatten() {
            let whole_row = [&row.bytes.len().to_le_bytes(), row.bytes, row.text()].concat();
            let key = Key::new(&whole_row);
            results.clear();
            trace.updates(key).for_each(|stored| results.push(Update { diff, ..stored }));
            if results.is_empty() {
                results.push(Update { key, position: &[], row: Row::EMPTY, diff });
                for (number, made) in (0u32..).zip(self.program.rows([row, Row::EMPTY], 1).iter()) {
                    let note = bincode::serialize(&(made.key.hash, made.key.bytes, made.position));
                    let stored =
                        Update { key, position: &number.to_be_bytes(), row: made.row, diff };
                    results.push_noted(stored, &note.expect("a note can be written to memory"));
                }
            }
            for stored in results.iter() {
                emit(stored, out.only());
                self.is_lasting.then(|| self.results.staged.open().push(stored));
            }
        }
        whole.is_some().then(|| self.results.commit()).is_none()
    }
}

impl Persist for MapOnce {
    fn persist(&mut self, archive: &mut Archive) {
        self.results.trace.persist(archive);
    }
}

impl Restorable for MapOnce {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        self.results.trace.pin().visit_next(scan, |stored| emit(stored, out))
    }
}

impl<'s> Flow<'s> {
    /// As [`Flow::flat_map`], for a program that may answer differently the next time.
    /// State: each row, with what was emitted for it.
    pub fn map_once(
        &self,
        input: &Collection<'s>,
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let meter = self.next_meter("map_once");
        let storage = self.storage(&meter);
        let state = MapOnce {
            program: self.evaluator(blame, program),
            input: Batcher::new(&storage),
            results: StagedTrace::new(&storage),
            is_lasting: self.run.commits_matter,
        };
        self.stateful(meter, [input.stream()], state)
    }
}
