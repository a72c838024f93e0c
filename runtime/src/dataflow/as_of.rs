//! The as-of lookup, which tells each read what a table held, for its key, at the read's position.
//!
//! Input 0 is the reads. Input 1 is the entries: a row entering the table, or leaving it. Each key
//! has both in order, and a [`Summary`] of the entries before one position. A commit visits only
//! the reads that are new, or at which the table differs from what it was. So an append costs one
//! read, and a change within a window costs the reads of that window.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::batch::Batch;
use super::cells::pack;
use super::faults::Faults;
use super::keyed::{Keyed, Prefetch};
use super::operator::{Outputs, Route, Stateful};
use super::ordered::{Event, Ordered, POSITION, Position};
use super::radix::ByRange;
use super::sorted_list::Index;
use super::summary::{Gather, Summary};
use super::{Flow, Row, Rows, Site};
use crate::error::Error;
use crate::run::Run;
use crate::sql::{Context, Value};

const READS: usize = 0;

/// The next read is usually within this many entries, which are quicker to pass than to search.
const NEAR: usize = 8;

/// Making a summary again costs about this many steps for each row that it will hold.
const REBUILD_COST: usize = 4;

#[derive(Default)]
struct Answer {
    /// How many rows the table holds at the read.
    rows: isize,
    cells: Option<SmallVec<[u8; 16]>>,
}

/// The state of one key.
struct Timeline {
    reads: Ordered<Answer>,
    entries: Ordered<()>,
    summary: Summary,
    /// The summary is of the entries before this position.
    summary_end: SmallVec<[u8; 32]>,
}

impl Timeline {
    fn new(summary: Summary) -> Timeline {
        let (reads, entries, summary_end) = Default::default();
        Timeline { reads, entries, summary, summary_end }
    }
}

impl Prefetch for Timeline {
    fn prefetch_for_update(&self, depth: usize) {
        self.reads.prefetch_for_update(depth);
        self.entries.prefetch_for_update(depth);
    }

    fn prefetch_for_settling(&self, depth: usize) {
        self.reads.prefetch_for_settling(depth);
        self.entries.prefetch_for_settling(depth);
        self.summary.prefetch();
    }
}

/// What one copy of an entry does to the number of rows, and its packed values.
#[inline]
fn unpack<'r>(entries: &'r Ordered<()>, entry: &Event<()>) -> (isize, &'r [u8]) {
    let mut cells = entries.rows.row_at(entry.place).cells();
    (cells.after(POSITION + 1).integer().unwrap_or_default() as isize, cells.packed)
}

/// Changes a count, and forgets it at zero.
fn count<'r>(counts: &mut HashMap<&'r [u8], isize>, values: &'r [u8], diff: isize) {
    let count = counts.remove(values).unwrap_or(0) + diff;
    counts.extend((count != 0).then_some((values, count)));
}

/// Moves a key's summary among its entries.
struct Cursor<'t> {
    entries: &'t Ordered<()>,
    summary: &'t mut Summary,
    /// The first entry that the summary does not reflect.
    at: Index,
    gather: Gather,
    cx: &'t Context,
}

impl Cursor<'_> {
    #[inline]
    fn apply(&mut self, direction: isize) {
        let entry = &self.entries.events[self.at];
        if entry.copies != 0 {
            let (sign, values) = unpack(self.entries, entry);
            let diff = direction * sign * entry.copies as isize;
            self.summary.update(self.cx, self.gather, values, diff);
        }
    }

    #[inline]
    fn step(&mut self) {
        self.apply(1);
        self.at = self.entries.events.after(self.at);
    }

    /// Passes at most `limit` entries on the way forward to `target`, and says whether it is there.
    #[inline]
    fn advance(&mut self, target: Position<'_>, limit: usize) -> bool {
        let entries = self.entries;
        let is_before =
            |at| entries.events.get(at).is_some_and(|entry| entries.is_before(entry, target));
        if entries.events.before(self.at).is_some_and(|passed| !is_before(passed)) {
            return false;
        }
        for _ in 0..limit {
            if !is_before(self.at) {
                return true;
            }
            self.step();
        }
        false
    }

    /// Goes to the read `to`, from where it is or from the read before that, whichever is shorter.
    fn seek(&mut self, reads: &Ordered<Answer>, to: Index) {
        let entry_at = |read: &Event<Answer>| self.entries.first_from(reads.position(read));
        let target = entry_at(&reads.events[to]);
        let earlier = std::iter::successors(reads.events.before(to), |at| reads.events.before(*at));
        let previous = earlier.map(|at| &reads.events[at]).find(|read| read.copies > 0);
        let (start, rows) =
            previous.map_or((Index::FIRST, 0), |read| (entry_at(read), read.data.rows));
        if REBUILD_COST * rows.unsigned_abs() + start.distance(target) < self.at.distance(target) {
            self.rebuild(start, rows);
        }
        while self.at < target {
            self.step();
        }
        while let Some(earlier) = self.entries.events.before(self.at).filter(|_| self.at > target) {
            self.at = earlier;
            self.apply(-1);
        }
    }

    /// Makes the summary again for the place `at`, where the table is known to hold `rows` rows.
    fn rebuild(&mut self, at: Index, rows: isize) {
        (*self.summary, self.at) = (Summary::new(self.gather), at);
        // Going back, a row is still in the table unless a later entry has taken it out.
        let (events, mut taken_out) = (&self.entries.events, HashMap::default());
        for entry in std::iter::successors(events.before(at), |at| events.before(*at)) {
            if self.summary.rows == rows {
                break;
            }
            let (sign, values) = unpack(self.entries, &events[entry]);
            let change = sign * events[entry].copies as isize;
            let staying = (change - taken_out.get(values).copied().unwrap_or(0)).max(0);
            count(&mut taken_out, values, staying - change);
            if staying > 0 {
                self.summary.update(self.cx, self.gather, values, staying);
            }
        }
    }
}

/// What all the keys of one operator share.
struct Lookup {
    gather: Gather,
    /// No event will ever come before one that has been settled, so none need be kept.
    forgets: bool,
    site: Site,
    run: Arc<Run>,
    faults: Faults,
}

impl Lookup {
    fn settle(
        &self,
        timeline: &mut Timeline,
        cx: &Context,
        scratch: &mut Vec<u8>,
        out: &mut Outputs,
    ) {
        let Timeline { reads, entries, summary, summary_end } = timeline;
        let (read_changes, entry_changes) = (reads.take_changes(), entries.take_changes());
        let (gather, end) = (self.gather, Position::new(summary_end));
        for entry in entry_changes.iter().take_while(|entry| entries.is_before(entry, end)) {
            let (sign, values) = unpack(entries, entry);
            summary.update(cx, gather, values, sign * entry.change as isize);
        }
        let affects_old_reads = (entry_changes.first().zip(reads.events.last()))
            .is_some_and(|(entry, read)| entries.is_before(entry, reads.position(read)));
        let (changed_reads, changed_entries) =
            (reads.merge(read_changes), entries.merge(entry_changes));

        let mut cursor = Cursor { entries, summary, at: entries.first_from(end), gather, cx };
        let mut upcoming_reads = changed_reads.iter().copied().peekable();
        let upcoming_entries = if affects_old_reads { &changed_entries[..] } else { &[] };
        let mut upcoming_entries =
            upcoming_entries.iter().map(|at| &entries.events[*at]).peekable();
        // The rows by which the table differs, at the read in hand, from what it held before this commit.
        let mut difference = HashMap::default();
        let (mut at, mut last_answered) = (Index::FIRST, None);
        loop {
            if difference.is_empty() {
                let affected =
                    upcoming_entries.peek().map(|entry| reads.first_from(entries.position(entry)));
                let next = affected.into_iter().chain(upcoming_reads.peek().copied()).min();
                let Some(next) = next else { break };
                at = at.max(next);
            }
            let Some(read) = reads.events.get(at) else { break };
            let position = reads.position(read);
            while let Some(entry) =
                upcoming_entries.next_if(|entry| entries.is_before(entry, position))
            {
                let (sign, values) = unpack(entries, entry);
                count(&mut difference, values, sign * entry.change as isize);
            }
            if upcoming_reads.next_if_eq(&at).is_some() || !difference.is_empty() {
                if read.copies != 0 {
                    if !cursor.advance(position, if self.forgets { usize::MAX } else { NEAR }) {
                        cursor.seek(reads, at);
                    }
                    last_answered = Some(at);
                }
                if let Some(read) = reads.events.get_mut(at) {
                    self.answer(reads.rows.row_at(read.place), read, cursor.summary, scratch, out);
                }
            }
            at = reads.events.after(at);
        }
        drop(difference);

        if self.forgets {
            while self.run.commits_matter && cursor.entries.events.get(cursor.at).is_some() {
                cursor.step();
            }
            (*reads, *entries) = Default::default();
            return;
        }
        if let Some(last) = last_answered {
            *summary_end = SmallVec::from_slice(reads.position(&reads.events[last]).bytes);
        }
        reads.end_commit(&changed_reads);
        entries.end_commit(&changed_entries);
    }

    /// Emits the step from what `read` was last told to what `summary` tells it.
    #[inline]
    fn answer(
        &self,
        row: Row<'_>,
        read: &mut Event<Answer>,
        summary: &Summary,
        cells: &mut Vec<u8>,
        out: &mut Outputs,
    ) {
        cells.clear();
        let answer = match (read.copies != 0).then(|| summary.report(self.gather, cells)) {
            None => None,
            Some(Ok(())) => Some(&cells[..]),
            Some(Err(failure)) => {
                let (stage, error) = self.site.blame(&self.run, row, Error::from(failure));
                self.faults.add(stage, error, 1);
                None
            }
        };
        read.data.rows = summary.rows;
        let earlier = read.data.cells.as_deref();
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
        read.data.cells = answer.filter(|_| !self.forgets).map(SmallVec::from_slice);
    }
}

struct AsOf {
    timelines: Keyed<Timeline>,
    lookup: Lookup,
    cx: Context,
    scratch: Vec<u8>,
}

impl Stateful for AsOf {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.timelines.expect(&batch);
        for (row, diff) in batch.iter() {
            let start = || Timeline::new(Summary::new(self.lookup.gather));
            let timeline = self.timelines.touch(row.key(), start);
            match port {
                READS => timeline.reads.push(port, row, diff),
                _ => timeline.entries.push(port, row, diff),
            }
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.timelines.settle(128, |_, timeline| {
            self.cx.reset();
            self.lookup.settle(timeline, &self.cx, &mut self.scratch, out);
            let has_events =
                !timeline.reads.events.is_empty() || !timeline.entries.events.is_empty();
            has_events || timeline.summary.rows != 0 && self.lookup.run.commits_matter
        })
    }
}

impl<'s> Flow<'s> {
    /// Each row of `reads`, followed by what `gather` makes of the entries with its key that are in
    /// the table at its position. State: both inputs; for a log derivation, only the table's rows.
    pub fn as_of(
        &self,
        reads: &Rows<'s>,
        entries: &Rows<'s>,
        site: Site,
        gather: Gather,
    ) -> Rows<'s> {
        let (run, faults) = (self.run.clone(), self.faults.clone());
        let lookup =
            Lookup { gather, forgets: self.only_appends(site.derivation()), site, run, faults };
        let operator =
            AsOf { timelines: Keyed::default(), lookup, cx: self.context(), scratch: Vec::new() };
        let inputs = [reads, entries];
        match self.run.commits_matter {
            true => self.stateful_rows("AsOf", &inputs, Route::ByKey, operator),
            false => self.stateful_rows("AsOf", &inputs, Route::ByKey, ByRange::new(operator)),
        }
    }
}
