//! The versions that a table's rows go through, as statements write them by key.
//!
//! Each input is one statement's writes: a key, a position and whatever its program needs. The
//! program gets the write followed by the row as it stands, and emits the next row, a row without
//! cells to delete it, or nothing. After a change, a key's later writes are redone only until one
//! leaves the row as it did before.

use std::sync::Arc;

use super::batch::Batch;
use super::cells::pack;
use super::keyed::{Keyed, Prefetch};
use super::operator::{Outputs, Route, Stateful};
use super::ordered::{Ordered, POSITION};
use super::program::Runner;
use super::sorted_list::Index;
use super::{Flow, Program, Row, Rows, Site};
use crate::sql::Value;

/// The packed cells of a table's row.
type Version = Option<Box<[u8]>>;

#[derive(Default)]
struct Applied {
    /// The row before the write and after it.
    before: Version,
    after: Version,
}

#[derive(Default)]
struct History {
    writes: Ordered<Applied>,
    /// The row before the first write that is kept.
    initial: Version,
}

struct Versions {
    histories: Keyed<History>,
    writers: Vec<Runner>,
    /// No write will ever come before one that has been applied, so none need be kept.
    forgets: bool,
}

/// Emits a write as a row leaving the table and another entering it.
fn emit(write: Row<'_>, Applied { before, after }: &Applied, diff: isize, out: &mut Outputs) {
    for (row, sign) in [(before, -1), (after, 1)].into_iter().filter(|_| before != after) {
        if let Some(row) = row {
            out.to(0).push_with(diff, None, |out| {
                pack(out, write.cell(POSITION));
                pack(out, Value::Integer(sign));
                out.extend_from_slice(row);
            });
        }
    }
}

impl Prefetch for History {
    fn prefetch_for_update(&self, depth: usize) {
        self.writes.prefetch_for_update(depth);
    }
}

impl Stateful for Versions {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.histories.expect(&batch);
        for (row, diff) in batch.iter() {
            self.histories.touch(row.key(), History::default).writes.push(port, row, diff);
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let (mut input, mut results) = (Vec::new(), Batch::default());
        self.histories.settle(256, |_, History { writes, initial }| {
            let changes = writes.take_changes();
            let changed = writes.merge(changes);
            let Ordered { rows, events, .. } = writes;
            let mut at = Index::FIRST;
            for &first in &changed {
                at = at.max(first);
                let mut row =
                    events.before(at).map_or(&*initial, |last| &events[last].data.after).clone();
                while let Some(event) =
                    events.get_mut(at).filter(|event| event.change != 0 || event.data.before != row)
                {
                    let (write, before) = (rows.row_at(event.place), row.clone());
                    emit(write, &event.data, -1, out);
                    if event.copies > 0 {
                        input.clear();
                        input.extend_from_slice(write.packed);
                        input.extend_from_slice(before.as_deref().unwrap_or_default());
                        results.clear();
                        let writer = &mut self.writers[usize::from(event.port)];
                        writer.rows(Row { packed: &input, ..write }, 1, &mut results);
                        if let Some((next, _)) = results.iter().last() {
                            row = (!next.packed.is_empty()).then(|| next.packed.into());
                        }
                    }
                    event.data = Applied { before, after: row.clone() };
                    emit(write, &event.data, 1, out);
                    at = events.after(at);
                }
            }
            if self.forgets {
                let writes = std::mem::take(writes);
                *initial =
                    writes.events.last().map_or(initial.take(), |last| last.data.after.clone());
            } else {
                writes.end_commit(&changed);
            }
            !writes.events.is_empty() || initial.is_some()
        })
    }
}

impl<'s> Flow<'s> {
    /// A position, 1 or -1, and a row's cells, for each row that enters the table or leaves it.
    /// State: every write; for a log derivation, only the table's rows.
    pub fn versions(&self, writes: &[(&Rows<'s>, Site, Program)]) -> Rows<'s> {
        let writers =
            writes.iter().map(|(_, site, program)| self.runner(*site, *program)).collect();
        let forgets = writes.iter().all(|(_, site, _)| self.only_appends(site.derivation()));
        let inputs: Vec<_> = writes.iter().map(|(rows, ..)| *rows).collect();
        self.stateful_rows(
            "Versions",
            &inputs,
            Route::ByKey,
            Versions { histories: Keyed::default(), writers, forgets },
        )
    }
}
