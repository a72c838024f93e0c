//! Moves the summary of one key's rows from one position of its table to another.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::summary::{Gather, Summary};
use crate::dataflow::arrangement::{Cursor, Run};
use crate::dataflow::operators::counts::count;
use crate::sql::Context;

/// Passing this many entries is quicker than looking for a shorter way.
const NEAR: usize = 32;

/// Making a summary again costs about this many steps for each row that it will hold.
const REBUILD_COST: usize = 4;

/// The summary of the entries before a position.
pub struct Snapshot {
    summary: Summary,
    position: SmallVec<[u8; 32]>,
}

impl Snapshot {
    pub fn empty(summary: Summary) -> Snapshot {
        Snapshot { summary, position: SmallVec::new() }
    }
}

/// One key of a table, with the changes of the commit in hand.
pub struct Table<'t> {
    snapshot: &'t mut Snapshot,
    entries: Cursor<'t>,
    /// The cursor goes to the snapshot's position only once something needs it.
    is_placed: bool,
    gather: Gather,
    cx: &'t Context,
    /// How many entries it has applied to the summary.
    pub work: usize,
}

impl<'t> Table<'t> {
    pub fn new(
        snapshot: &'t mut Snapshot,
        mut entries: Cursor<'t>,
        changes: Run<'t>,
        gather: Gather,
        cx: &'t Context,
    ) -> Self {
        for entry in changes.clone().split_while(|position| position < &snapshot.position) {
            snapshot.summary.update(cx, gather, entry.row, entry.diff);
        }
        entries.include(changes);
        Table { snapshot, entries, is_placed: false, gather, cx, work: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.snapshot.summary.rows == 0
    }

    fn place_cursor(&mut self) {
        if !std::mem::replace(&mut self.is_placed, true) {
            self.entries.seek(&self.snapshot.position);
        }
    }

    /// Brings the summary to `position`. If that is far, `landmark` is asked for an earlier position,
    /// and for how many rows the table is known to hold there.
    #[inline]
    pub fn move_to<'p>(
        &mut self,
        position: &[u8],
        landmark: impl FnOnce() -> Option<(&'p [u8], isize)>,
    ) {
        self.place_cursor();
        if !self.pass_to(position, NEAR) {
            if let Some((start, rows)) = landmark() {
                let mut from_start = self.entries.clone();
                from_start.seek(start);
                let cost = REBUILD_COST * rows.unsigned_abs() + from_start.distance_to(position);
                if cost < self.entries.distance_to(position) {
                    self.entries = from_start;
                    self.rebuild(rows);
                }
            }
            self.pass_to(position, usize::MAX);
        }
        self.snapshot.position.clear();
        self.snapshot.position.extend_from_slice(position);
    }

    #[inline]
    fn pass_to(&mut self, position: &[u8], most: usize) -> bool {
        self.entries.pass_to(position, most, |entry| {
            self.work += 1;
            self.snapshot.summary.update(self.cx, self.gather, entry.row, entry.diff);
        })
    }

    /// Makes the summary again for the cursor's place, where the table holds `rows` rows.
    fn rebuild(&mut self, rows: isize) {
        let summary = &mut self.snapshot.summary;
        *summary = Summary::new(self.gather);
        // Going back, a row is still in the table unless a later entry has taken it out.
        let (mut earlier, mut taken_out) = (self.entries.clone(), BTreeMap::new());
        while summary.rows != rows {
            let entry = earlier.previous().expect("the table holds that many rows");
            let staying = (entry.diff - taken_out.get(&entry.row).copied().unwrap_or(0)).max(0);
            count(&mut taken_out, entry.row, staying - entry.diff);
            if staying > 0 {
                summary.update(self.cx, self.gather, entry.row, staying);
            }
            self.work += 1;
        }
    }

    /// Applies every entry, for a trace in which they will all have the empty position.
    pub fn forget_positions(&mut self) {
        // A summary that has never moved is not kept, so it need not be made.
        if self.is_placed || !self.snapshot.position.is_empty() {
            self.place_cursor();
            let (summary, cx, gather) = (&mut self.snapshot.summary, self.cx, self.gather);
            self.entries.pass_rest(|entry| summary.update(cx, gather, entry.row, entry.diff));
            self.snapshot.position = SmallVec::from_slice(&[0]);
        }
    }

    /// Appends what a read is told here, as [`Answer`](super::answers::Answer) has it.
    #[inline]
    pub fn write_answer(&self, out: &mut Vec<u8>) {
        let summary = &self.snapshot.summary;
        out.extend_from_slice(&(summary.rows as u32).to_le_bytes());
        out.push(0);
        let flag = out.len() - 1;
        out[flag] = summary.report(self.cx, self.gather, out).is_none().into();
    }
}
