//! Tells each read what a table held, for its key, at the read's position.
//!
//! Input 0 is the reads. Input 1 is the entries: a row entering the table, or leaving it. Each key
//! has its events in order, and a [`Ledger`] as of some place among them. A commit sweeps forward
//! from each change only as far as it makes a difference, so a change to a window costs that window.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::batch::Batch;
use super::cells::pack;
use super::faults::Faults;
use super::keyed::{Keyed, Prefetch};
use super::ledger::{Gather, Ledger};
use super::operator::{Outputs, Route, Stateful};
use super::ordered::{Event, Ordered, POSITION};
use super::radix::ByRange;
use super::{Flow, Row, Rows, Site};
use crate::error::Error;
use crate::run::Run;
use crate::sql::{Context, Value};

const READS: u16 = 0;

#[derive(Default)]
struct Marks {
    /// How many rows the table holds after this event.
    rows: isize,
    /// For a read, the cells that it was given.
    answer: Option<SmallVec<[u8; 16]>>,
}

struct Line {
    ordered: Ordered<Marks>,
    ledger: Ledger,
    /// How many of the events the ledger reflects.
    cursor: usize,
}

impl Prefetch for Line {
    fn prefetch_for_update(&self, depth: usize) {
        self.ordered.prefetch_for_update(depth);
    }

    fn prefetch_for_settling(&self, depth: usize) {
        self.ordered.prefetch_for_settling(depth);
        self.ledger.prefetch();
    }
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
    answer: Vec<u8>,
    run: Arc<Run>,
    faults: Faults,
}

/// What one copy of an entry does to the number of rows, and its packed values.
#[inline]
fn entry<'r>(rows: &'r Batch, event: &Event<Marks>) -> (isize, &'r [u8]) {
    let mut cells = rows.row_at(event.place).cells();
    (cells.after(POSITION + 1).integer().unwrap_or_default() as isize, cells.packed)
}

/// Changes a count, and forgets it at zero.
fn count<'r>(counts: &mut HashMap<&'r [u8], isize>, values: &'r [u8], diff: isize) {
    let count = counts.remove(values).unwrap_or(0) + diff;
    counts.extend((count != 0).then_some((values, count)));
}

impl Sweeper {
    #[inline]
    fn apply(&self, ledger: &mut Ledger, rows: &Batch, event: &Event<Marks>, direction: isize) {
        if event.port != READS && event.copies != 0 {
            let (sign, values) = entry(rows, event);
            ledger.update(&self.cx, self.gather, values, direction * sign * event.copies as isize);
        }
    }

    /// Brings `ledger` from just before event `from` to just before `to`, by whichever way is shorter.
    fn seek(
        &self,
        ledger: &mut Ledger,
        rows: &Batch,
        events: &[Event<Marks>],
        [from, to]: [usize; 2],
    ) {
        let held = to.checked_sub(1).map_or(0, |last| events[last].data.rows);
        if from.abs_diff(to) <= 8 + 4 * held.unsigned_abs() {
            let (passed, direction) = if from < to { (from..to, 1) } else { (to..from, -1) };
            return events[passed]
                .iter()
                .for_each(|event| self.apply(ledger, rows, event, direction));
        }
        // Going back, an entry is still in the table unless a later one has taken it out.
        *ledger = Ledger::new(self.gather);
        let mut left = HashMap::default();
        for event in events[..to].iter().rev().filter(|event| event.port != READS) {
            if ledger.rows == held {
                break;
            }
            let (sign, values) = entry(rows, event);
            let change = sign * event.copies as isize;
            let staying = (change - left.get(values).copied().unwrap_or(0)).max(0);
            count(&mut left, values, staying - change);
            if staying > 0 {
                ledger.update(&self.cx, self.gather, values, staying);
            }
        }
    }

    fn settle(&mut self, Line { ordered, ledger, cursor }: &mut Line, out: &mut Outputs) {
        let changes = ordered.take_changes();
        if changes.is_empty() {
            return ordered.sweep_away(&[]);
        }
        let start = ordered.before(&changes);
        self.cx.reset();
        self.seek(
            ledger,
            &ordered.rows,
            &ordered.events,
            [std::mem::replace(cursor, start), start],
        );
        let changed = ordered.merge(changes);
        let Ordered { rows, events, .. } = ordered;

        // The rows by which the table now differs from what it held, at the cursor, before this commit.
        let mut difference = HashMap::default();
        let all_new = changed.len() == events.len() - start;
        let mut upcoming = changed.iter().copied().peekable();
        loop {
            if difference.is_empty() {
                let Some(&next) = upcoming.peek() else { break };
                if next > *cursor {
                    self.seek(ledger, rows, events, [std::mem::replace(cursor, next), next]);
                }
            }
            upcoming.next_if_eq(cursor);
            let Some(event) = events.get_mut(*cursor) else { break };
            *cursor += 1;
            self.apply(ledger, rows, event, 1);
            event.data.rows = ledger.rows;
            if event.port == READS {
                self.answer(rows.row_at(event.place), event, ledger, out);
            } else if event.change != 0 && !all_new {
                let (sign, values) = entry(rows, event);
                count(&mut difference, values, sign * event.change as isize);
            }
        }
        drop(difference);

        if self.forgets {
            (*ordered, *cursor) = (Ordered::default(), 0);
        } else {
            *cursor -= changed.iter().filter(|at| events[**at].copies == 0).count();
            ordered.sweep_away(&changed);
        }
    }

    #[inline]
    fn answer(
        &mut self,
        row: Row<'_>,
        read: &mut Event<Marks>,
        ledger: &Ledger,
        out: &mut Outputs,
    ) {
        self.answer.clear();
        let answer = match ledger.report(self.gather, &mut self.answer) {
            _ if read.copies == 0 => None,
            Ok(()) => Some(&self.answer[..]),
            Err(failure) => {
                let (stage, error) = self.site.blame(&self.run, row, Error::from(failure));
                self.faults.add(stage, error, 1);
                None
            }
        };
        let earlier = read.data.answer.as_deref();
        if answer == earlier && read.change == 0 {
            return;
        }
        for (answer, diff) in [(earlier, read.change - read.copies), (answer, read.copies)] {
            let Some(answer) = answer else { continue };
            out.to(0).push_with(diff as isize, row.shared.cloned(), |out| {
                // Nothing downstream reads the key or the position.
                (0..=POSITION).for_each(|_| pack(out, Value::Null));
                out.extend_from_slice(row.packed_from(POSITION + 1));
                out.extend_from_slice(answer);
            });
        }
        read.data.answer = answer.filter(|_| !self.forgets).map(SmallVec::from_slice);
    }
}

impl Stateful for Timeline {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        let gather = self.sweeper.gather;
        let start = || Line { ordered: Ordered::default(), ledger: Ledger::new(gather), cursor: 0 };
        self.lines.expect(&batch);
        for (row, diff) in batch.iter() {
            self.lines.touch(row.key(), start).ordered.push(port, row, diff);
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let commits_matter = self.sweeper.run.commits_matter;
        self.lines.settle(128, |_, line| {
            self.sweeper.settle(line, out);
            !line.ordered.events.is_empty() || line.ledger.rows != 0 && commits_matter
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
        let (cx, forgets) = (self.context(), self.only_appends(site.derivation()));
        let sweeper = Sweeper {
            gather,
            forgets,
            site,
            cx,
            answer: Vec::new(),
            run: self.run.clone(),
            faults: self.faults.clone(),
        };
        let (inputs, timeline) = ([reads, entries], Timeline { lines: Keyed::default(), sweeper });
        match self.run.commits_matter {
            true => self.stateful_rows("Timeline", &inputs, Route::ByKey, timeline),
            false => self.stateful_rows("Timeline", &inputs, Route::ByKey, ByRange::new(timeline)),
        }
    }
}
