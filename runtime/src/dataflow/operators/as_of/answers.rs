//! Answers the reads of one key that a commit adds, takes back or affects.

use std::collections::BTreeMap;

use super::table::Table;
use crate::dataflow::arrangement::{Batcher, Cursor, Pinned, Run};
use crate::dataflow::operators::counts::count;
use crate::dataflow::operators::outputs::Port;
use crate::dataflow::operators::program::Runner;
use crate::dataflow::rows::{Row, Update, consolidate};
use crate::error::Error;

/// The note that a read has in its trace.
#[derive(Clone, Copy)]
pub struct Answer<'n>(&'n [u8]);

impl<'n> Answer<'n> {
    /// Takes a read of the trace apart.
    #[inline]
    fn of(stored: Update<'n>) -> (Update<'n>, Answer<'n>) {
        let (row, note) = stored.row.split_note();
        (Update { row, ..stored }, Answer(note))
    }

    /// How many rows the table holds at the read.
    fn rows(self) -> isize {
        u32::from_le_bytes(*self.0.first_chunk().expect("an answer is whole")) as isize
    }

    /// What the read is told, unless a sum has overflowed.
    #[inline]
    fn row(self) -> Option<Row<'n>> {
        (self.0[4] == 0).then(|| Row::of(&self.0[5..]))
    }
}

pub struct Answers {
    runner: Runner,
    /// Holds the answer that is being given.
    note: Vec<u8>,
}

impl Answers {
    pub fn new(runner: Runner) -> Answers {
        Answers { runner, note: Vec::new() }
    }

    /// Emits what a read of the trace was told.
    pub fn repeat(&mut self, stored: Update<'_>, out: &mut Port) {
        let (read, answer) = Answer::of(stored);
        Output { runner: &mut self.runner, staged: None, out }.emit(read, answer);
    }

    /// Emits what `reads` and `entries` change, given the `trace` of earlier reads. The changes to
    /// that trace are `staged`, if it is kept.
    #[inline]
    pub fn settle<'t>(
        &mut self,
        table: &mut Table<'t>,
        trace: &'t Pinned,
        [mut reads, mut entries]: [Run<'t>; 2],
        staged: Option<&mut Batcher>,
        out: &mut Port,
    ) {
        let (key, mut output) = (reads.key, Output { runner: &mut self.runner, staged, out });
        let mut old = OldReads::new(trace.cursor(key), [&reads, &entries]);
        // The rows by which the table differs, at the read in hand, from what it held before.
        let mut difference = BTreeMap::new();
        let mut last_moved_to = None;
        loop {
            let (next_new, next_entry) = (reads.next_position(), entries.next_position());
            let affected = match next_entry {
                _ if !difference.is_empty() => old.next_position(),
                Some(entry) if next_new.is_none_or(|read| entry < read) => old.first_from(entry),
                _ => None,
            };
            let Some(position) = affected.into_iter().chain(next_new).min() else { return };
            let first_old = old.first_at(position);
            if old.next_position().is_some() {
                let passed = entries.split_while(|entry| entry < position);
                passed.for_each(|entry| count(&mut difference, entry.row, entry.diff));
            }
            let changes = reads.split_while(|read| read == position);

            let answer = match first_old {
                Some(answer) if difference.is_empty() => answer,
                _ => {
                    table
                        .move_to(position, || landmark(trace.cursor(key), position, last_moved_to));
                    last_moved_to = Some(position);
                    self.note.clear();
                    table.write_answer(&mut self.note);
                    Answer(&self.note)
                }
            };
            match first_old {
                Some(before) if before.0 != answer.0 => {
                    output.answer_again(old.take_at(position), changes, [before, answer])
                }
                _ => {
                    for read in changes {
                        output.emit(read, answer);
                        output.stage(read, answer);
                    }
                    old.skip(position);
                }
            }
        }
    }
}

/// Finds the last read of earlier commits before `position`. Returns its position, and how many
/// rows the table holds there. That count may be out of date if the summary has already reached
/// that read.
fn landmark<'t>(
    mut reads: Cursor<'t>,
    position: &[u8],
    last_moved_to: Option<&[u8]>,
) -> Option<(&'t [u8], isize)> {
    reads.seek(position);
    let Some((read, answer)) = reads.previous().map(Answer::of) else { return Some((&[], 0)) };
    (Some(read.position) > last_moved_to).then(|| (read.position, answer.rows()))
}

/// Goes forward through the reads of earlier commits.
struct OldReads<'t> {
    cursor: Cursor<'t>,
    next: Option<Update<'t>>,
}

impl<'t> OldReads<'t> {
    /// Starts at the first of a commit's `changes`.
    #[inline]
    fn new(mut cursor: Cursor<'t>, changes: [&Run<'t>; 2]) -> Self {
        changes
            .into_iter()
            .filter_map(Run::next_position)
            .min()
            .inspect(|first| cursor.seek(first));
        OldReads { next: cursor.peek(), cursor }
    }

    #[inline]
    fn next_position(&self) -> Option<&'t [u8]> {
        self.next.map(|read| read.position)
    }

    #[inline]
    fn first_from(&mut self, position: &[u8]) -> Option<&'t [u8]> {
        if self.next_position()? < position {
            self.cursor.seek(position);
            self.next = self.cursor.peek();
        }
        self.next_position()
    }

    /// The answer at `position`, which all the reads there share, if there are any.
    #[inline]
    fn first_at(&mut self, position: &[u8]) -> Option<Answer<'t>> {
        self.first_from(position).filter(|first| *first == position)?;
        self.next.map(|read| Answer::of(read).1)
    }

    /// Passes the reads at `position`, without visiting each.
    #[inline]
    fn skip(&mut self, position: &[u8]) {
        if self.next_position() == Some(position) {
            self.first_from(&[position, &[0]].concat());
        }
    }

    fn take_at(&mut self, position: &[u8]) -> Vec<Update<'t>> {
        let reads = std::iter::from_fn(|| self.cursor.next_if(|read| read.position == position));
        let reads = reads.map(|read| Answer::of(read).0).collect();
        self.next = self.cursor.peek();
        reads
    }
}

/// Where answered reads go.
struct Output<'o> {
    runner: &'o mut Runner,
    staged: Option<&'o mut Batcher>,
    out: &'o mut Port,
}

impl Output<'_> {
    #[inline]
    fn emit(&mut self, Update { key, row, diff, .. }: Update<'_>, answer: Answer<'_>) {
        match answer.row() {
            Some(found) => drop(self.runner.rows((key.hash, [row, found]), diff, self.out)),
            None => self.runner.fail(row, Error::new("integer overflow"), diff),
        }
    }

    #[inline]
    fn stage(&mut self, read: Update<'_>, answer: Answer<'_>) {
        if let Some(staged) = &mut self.staged {
            staged.open().push_noted(read, answer.0);
        }
    }

    /// Takes back the `old` reads of one position, and answers those that `changes` leave there.
    fn answer_again<'r>(
        &mut self,
        old: Vec<Update<'r>>,
        changes: Run<'r>,
        [before, after]: [Answer<'_>; 2],
    ) {
        // The number of rows may have changed, and not what a read is told.
        let is_visible = before.row() != after.row();
        for read in old.iter().map(|read| read.negated()) {
            self.stage(read, before);
            is_visible.then(|| self.emit(read, before));
        }
        changes.clone().filter(|_| !is_visible).for_each(|read| self.emit(read, after));
        let live = match changes.len() {
            0 => old,
            _ => consolidate(old.into_iter().chain(changes)),
        };
        for read in live {
            self.stage(read, after);
            is_visible.then(|| self.emit(read, after));
        }
    }
}
