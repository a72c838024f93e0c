//! The versions that a table's rows go through, as statements write them by key.
//!
//! Each input is one statement's writes: a key, a position and whatever its program needs. The
//! program gets the write followed by the row as it stands, and emits the next row, a row without
//! cells to delete it, or nothing. After a change, a key's later writes are redone only until one
//! leaves the row as it did before.

use smallvec::SmallVec;

use super::keyed::Keyed;
use super::operator::{Outputs, Stateful, Update, by_key};
use super::ordered::{self, Event, POSITION};
use super::program::Runner;
use super::{Flow, Keep, Program, Row, Rows, Site};
use crate::sql::Value;

#[derive(Default)]
struct Applied {
    /// The row before the write and after it.
    before: Option<Row>,
    after: Option<Row>,
}

#[derive(Default)]
struct History {
    events: Vec<Event<Applied>>,
    pending: Vec<Event<Applied>>,
    /// The row before the first event that is kept.
    initial: Option<Row>,
}

struct Versions {
    histories: Keyed<History>,
    writers: Vec<Runner>,
    /// No write will ever come before one that has been applied, so none need be kept.
    forgets: bool,
    scratch: Vec<u8>,
}

/// Emits a write as a row leaving the table and another entering it.
fn emit(event: &Event<Applied>, diff: isize, scratch: &mut Vec<u8>, out: &mut Outputs) {
    let Applied { before, after } = &event.data;
    for (row, sign) in [(before, -1), (after, 1)].into_iter().filter(|_| before != after) {
        if let Some(row) = row {
            let header = [event.row.cell(POSITION), Value::Integer(sign)];
            out.give(0, Row::new(scratch, header.into_iter().chain(row.iter()), None), diff);
        }
    }
}

impl Stateful for Versions {
    type Input = Update;

    fn absorb(&mut self, port: usize, (row, _, diff): Update, _: &mut Outputs) {
        self.histories.touch(&row, History::default, |history| {
            history.pending.push(Event::new(port, row.clone(), diff))
        });
    }

    fn flush_more(&mut self, out: &mut Outputs) -> bool {
        self.histories.settle(256, |_, History { events, pending, initial }| {
            let changed = ordered::merge(events, std::mem::take(pending));
            let mut at = 0;
            for &first in &changed {
                at = at.max(first);
                let mut row =
                    at.checked_sub(1).map_or(&*initial, |last| &events[last].data.after).clone();
                while let Some(event) =
                    events.get_mut(at).filter(|event| event.change != 0 || event.data.before != row)
                {
                    emit(event, -1, &mut self.scratch, out);
                    let before = row.clone();
                    if event.copies > 0 {
                        let current: SmallVec<[_; 8]> = before.iter().flat_map(Row::iter).collect();
                        let input = event.row.extended(&mut self.scratch, current);
                        self.writers[usize::from(event.port)].rows(&input, 1, |next| {
                            row = next.iter().next().is_some().then_some(next)
                        });
                    }
                    event.data = Applied { before, after: row.clone() };
                    emit(event, 1, &mut self.scratch, out);
                    at += 1;
                }
            }
            if self.forgets {
                *initial =
                    std::mem::take(events).pop().map_or(initial.take(), |last| last.data.after);
            } else {
                ordered::sweep_away(events, &changed);
            }
            !events.is_empty() || initial.is_some()
        })
    }
}

impl<'s> Flow<'s> {
    /// A position, 1 or -1, and a row's cells, for each row that enters the table or leaves it.
    /// State: every write; for a log derivation, only the table's rows.
    pub fn versions(&self, writes: &[(&Rows<'s>, Site, Program)]) -> Rows<'s> {
        let writers = writes
            .iter()
            .map(|(_, site, program)| self.runner(*site, *program, Keep::All))
            .collect();
        let forgets = writes.iter().all(|(_, site, _)| self.only_appends(site.derivation()));
        let inputs: Vec<_> = writes.iter().map(|(rows, ..)| *rows).collect();
        self.stateful_rows(
            "Versions",
            &inputs,
            by_key,
            Versions { histories: Keyed::default(), writers, forgets, scratch: Vec::new() },
        )
    }
}
