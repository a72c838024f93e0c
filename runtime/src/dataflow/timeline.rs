//! Tells each read what a table held, for its key, at the read's position.
//!
//! Input 0 is the reads. Input 1 is the entries: a row entering the table, or leaving it. Each key
//! has its events in order, and a [`Ledger`] as of some place among them. A commit sweeps forward
//! from each change only as far as it makes a difference, so a change to a window costs that window.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::faults::Faults;
use super::keyed::Keyed;
use super::ledger::{ENTRY_HEADER, Gather, Ledger};
use super::operator::{Outputs, Stateful, Update, by_key};
use super::ordered::{self, Event};
use super::timing::count;
use super::{Flow, Row, Rows, Site};
use crate::error::Error;
use crate::run::Run;
use crate::sql::Context;

const READS: u16 = 0;

#[derive(Default)]
struct Marks {
    /// How many rows the table holds after this event.
    rows: isize,
    /// For a read, the row that was emitted.
    emitted: Option<Row>,
}

struct Line {
    events: Vec<Event<Marks>>,
    pending: Vec<Event<Marks>>,
    ledger: Ledger,
    /// How many of the events the ledger reflects.
    cursor: usize,
}

struct Timeline {
    lines: Keyed<Line>,
    sweeper: Sweeper,
}

struct Sweeper {
    gather: Gather,
    /// No event will ever come before one that has been swept, so none need be kept.
    forgets: bool,
    site: Site,
    cx: Context,
    scratch: Vec<u8>,
    run: Arc<Run>,
    faults: Faults,
}

/// What one copy of an event does to the number of rows.
#[inline]
fn sign(event: &Event<Marks>) -> isize {
    if event.port == READS {
        0
    } else {
        event.row.cell(ENTRY_HEADER - 1).integer().unwrap_or_default() as isize
    }
}

impl Sweeper {
    fn apply(&self, ledger: &mut Ledger, event: &Event<Marks>, direction: isize) {
        if event.port != READS && event.copies != 0 {
            ledger.update(
                &self.cx,
                self.gather,
                &event.row,
                direction * sign(event) * event.copies as isize,
            );
        }
    }

    /// Brings the ledger to just before event `to`, by whichever way is shorter.
    fn seek(&self, line: &mut Line, to: usize) {
        let rows = to.checked_sub(1).map_or(0, |last| line.events[last].data.rows);
        if line.cursor.abs_diff(to) <= 8 + 4 * rows.unsigned_abs() {
            let (passed, direction) =
                if line.cursor < to { (line.cursor..to, 1) } else { (to..line.cursor, -1) };
            line.events[passed]
                .iter()
                .for_each(|event| self.apply(&mut line.ledger, event, direction));
        } else {
            // Going back, an entry is still in the table unless a later one has taken it out.
            line.ledger = Ledger::new(self.gather);
            let mut left: BTreeMap<&[u8], isize> = BTreeMap::new();
            for event in line.events[..to].iter().rev().filter(|event| event.port != READS) {
                if line.ledger.rows == rows {
                    break;
                }
                let (values, change) =
                    (event.row.packed_from(ENTRY_HEADER), sign(event) * event.copies as isize);
                let staying = (change - left.get(values).copied().unwrap_or(0)).max(0);
                count(&mut left, values, staying - change);
                if staying > 0 {
                    line.ledger.update(&self.cx, self.gather, &event.row, staying);
                }
            }
        }
        line.cursor = to;
    }

    fn settle(&mut self, line: &mut Line, out: &mut Outputs) {
        let earliest = line.pending.iter().min_by(|a, b| a.order(b));
        let start = earliest
            .map_or(0, |first| line.events.partition_point(|event| event.order(first).is_lt()));
        self.cx.reset();
        self.seek(line, start);
        let changed = ordered::merge(&mut line.events, std::mem::take(&mut line.pending));

        // The rows by which the table now differs from what it held, at the cursor, before this commit.
        let mut difference: BTreeMap<Vec<u8>, isize> = BTreeMap::new();
        let all_new = changed.len() == line.events.len() - start;
        let mut upcoming = changed.iter().copied().peekable();
        loop {
            if difference.is_empty() {
                let Some(next) = upcoming.peek() else { break };
                if *next > line.cursor {
                    self.seek(line, *next);
                }
            }
            upcoming.next_if_eq(&line.cursor);
            let Some(event) = line.events.get_mut(line.cursor) else { break };
            line.cursor += 1;
            self.apply(&mut line.ledger, event, 1);
            event.data.rows = line.ledger.rows;
            if event.port == READS {
                self.answer(event, &line.ledger, out);
            } else if event.change != 0 && !all_new {
                count(
                    &mut difference,
                    event.row.packed_from(ENTRY_HEADER).to_vec(),
                    sign(event) * event.change as isize,
                );
            }
        }

        if self.forgets {
            (line.events, line.cursor) = (Vec::new(), 0);
        } else {
            line.cursor -= changed.iter().filter(|at| line.events[**at].copies == 0).count();
            ordered::sweep_away(&mut line.events, &changed);
        }
    }

    #[inline]
    fn answer(&mut self, read: &mut Event<Marks>, ledger: &Ledger, out: &mut Outputs) {
        self.cx.reset();
        let mut cells = Vec::new();
        let answer = match ledger.report(&self.cx, self.gather, &mut cells) {
            _ if read.copies == 0 => None,
            Ok(()) => Some(read.row.extended(&mut self.scratch, cells)),
            Err(failure) => {
                let (stage, error) = self.site.blame(&self.run, &read.row, Error::new(failure.0));
                self.faults.add(stage, error, 1);
                None
            }
        };
        if answer != read.data.emitted || read.change != 0 {
            read.data
                .emitted
                .take()
                .into_iter()
                .for_each(|old| out.give(0, old, (read.change - read.copies) as isize));
            read.data.emitted = answer.clone().filter(|_| !self.forgets);
            answer.into_iter().for_each(|new| out.give(0, new, read.copies as isize));
        }
    }
}

impl Stateful for Timeline {
    type Input = Update;

    #[inline]
    fn absorb(&mut self, port: usize, (row, _, diff): Update, _: &mut Outputs) {
        let start = || Line {
            events: Vec::new(),
            pending: Vec::new(),
            ledger: Ledger::new(self.sweeper.gather),
            cursor: 0,
        };
        self.lines
            .touch(&row, start, |line| line.pending.push(Event::new(port, row.clone(), diff)));
    }

    fn flush_more(&mut self, out: &mut Outputs) -> bool {
        self.lines.settle(64, |_, line| {
            self.sweeper.settle(line, out);
            !line.events.is_empty() || line.ledger.rows != 0 && self.sweeper.run.commits_matter
        })
    }
}

impl<'s> Flow<'s> {
    /// Each row of `reads`, followed by what `gather` makes of the entries with its key that are in
    /// the table at its position. State: both inputs; for a log derivation, only the table's rows.
    pub fn timeline(
        &self,
        reads: &Rows<'s>,
        entries: &Rows<'s>,
        site: Site,
        gather: Gather,
    ) -> Rows<'s> {
        let (cx, forgets) =
            (Context::new(self.run.pipeline.clone()), self.only_appends(site.derivation()));
        let sweeper = Sweeper {
            gather,
            forgets,
            site,
            cx,
            scratch: Vec::new(),
            run: self.run.clone(),
            faults: self.faults.clone(),
        };
        self.stateful_rows(
            "Timeline",
            &[reads, entries],
            by_key,
            Timeline { lines: Keyed::default(), sweeper },
        )
    }
}
