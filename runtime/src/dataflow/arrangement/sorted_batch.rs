//! An immutable batch of updates, sorted by key, then position, then row.

use std::ops::Range;
use std::rc::Rc;

use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Document, Key, Row, Update, prefetch};

/// How many updates a page holds, and how many documents a block.
pub(super) const PAGE: usize = 256;

/// Where an update's parts start in its page. Its row ends where the next update starts.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    pub position: u32,
    pub row: u32,
    /// One more than the number of the row's document, or 0 if it has none.
    pub document: u32,
    pub diff: i32,
}

/// Pages are alike in size, so a merge can reuse the memory that the last one freed.
#[derive(Clone, Default)]
pub(super) struct Page {
    /// The last of them only marks the end of the bytes.
    pub entries: Vec<Entry>,
    pub bytes: Vec<u8>,
}

/// Where a key's bytes start, and where its updates do.
#[derive(Clone, Copy, Default)]
pub(super) struct KeyStart {
    pub bytes: usize,
    pub updates: usize,
}

#[derive(Default)]
pub struct SortedBatch {
    pub(super) hashes: Vec<u32>,
    /// The last of them only marks the end of the keys.
    pub(super) starts: Vec<KeyStart>,
    pub(super) keys: Vec<u8>,
    pub(super) pages: Vec<Page>,
    /// A merge can take over whole blocks, and so need not touch each document's count.
    pub(super) documents: Vec<Rc<[Document]>>,
    pub(super) len: usize,
    /// How many more documents its updates add than they take back.
    pub(super) net_documents: isize,
    /// No position in it starts with greater bytes, so a seek past them can leave it unread.
    pub(super) last_position: u64,
    /// The bytes that it has added to its operator's `meter`.
    pub(super) size: usize,
    pub(super) meter: Meter,
}

impl Drop for SortedBatch {
    fn drop(&mut self) {
        self.meter.add_state(-self.size.cast_signed());
    }
}

impl SortedBatch {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The updates of key number `index`.
    #[inline]
    pub fn run(&self, index: usize) -> Option<Run<'_>> {
        let (hash, [start, end]) = (*self.hashes.get(index)?, self.starts[index..].first_chunk()?);
        let key = Key { hash, bytes: &self.keys[start.bytes..end.bytes] };
        Some(Run { batch: self, key, range: start.updates..end.updates })
    }

    pub fn runs(&self) -> impl Iterator<Item = Run<'_>> {
        (0..).map_while(|index| self.run(index))
    }

    /// The updates of `key`, if it has any.
    #[inline]
    pub fn find(&self, key: Key<'_>) -> Option<Run<'_>> {
        // Hashes are spread evenly, so a hash all but gives its own place.
        let guess = ((u128::from(key.hash) * self.hashes.len() as u128) >> 32) as usize;
        let first = gallop(0..self.hashes.len(), guess, |index| self.hashes[index] < key.hash);
        let colliding = (first..).take_while(|index| self.hashes.get(*index) == Some(&key.hash));
        colliding.filter_map(|index| self.run(index)).find(|run| run.key == key)
    }

    #[inline(always)]
    pub(super) fn entry(&self, index: usize) -> (Entry, &[u8]) {
        let Page { entries, bytes } = &self.pages[index / PAGE];
        let (entry, next) = (entries[index % PAGE], entries[index % PAGE + 1]);
        (entry, &bytes[entry.position as usize..next.position as usize])
    }

    #[inline(always)]
    pub(super) fn position(&self, index: usize) -> &[u8] {
        let Page { entries, bytes } = &self.pages[index / PAGE];
        let entry = entries[index % PAGE];
        &bytes[entry.position as usize..entry.row as usize]
    }

    #[inline(always)]
    pub(super) fn document(&self, entry: Entry) -> Option<&Document> {
        let number = (entry.document as usize).checked_sub(1)?;
        Some(&self.documents[number / PAGE][number % PAGE])
    }
}

/// Consecutive updates of one key, in one batch.
#[derive(Clone)]
pub struct Run<'b> {
    pub(super) batch: &'b SortedBatch,
    pub key: Key<'b>,
    pub(super) range: Range<usize>,
}

impl<'b> Run<'b> {
    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Update<'b> {
        let (entry, bytes) = self.batch.entry(index);
        let (position, bytes) = bytes.split_at((entry.row - entry.position) as usize);
        let row = Row { bytes, document: self.batch.document(entry) };
        Update { key: self.key, position, row, diff: entry.diff as isize }
    }

    /// A run of the same key, with no updates.
    #[inline]
    #[must_use]
    pub fn emptied(&self) -> Run<'b> {
        Run { range: 0..0, ..*self }
    }

    #[inline]
    pub fn peek(&self) -> Option<Update<'b>> {
        (!self.range.is_empty()).then(|| self.get(self.range.start))
    }

    #[inline]
    pub fn next_position(&self) -> Option<&'b [u8]> {
        (!self.range.is_empty()).then(|| self.batch.position(self.range.start))
    }

    /// Takes off the front of the run the updates whose positions pass `test`.
    #[inline]
    pub fn split_while(&mut self, test: impl Fn(&[u8]) -> bool) -> Run<'b> {
        let start = self.range.start;
        while self.next_position().is_some_and(&test) {
            self.range.start += 1;
        }
        Run { range: start..self.range.start, ..*self }
    }

    /// Prefetches where its last update is recorded, which is where most seeks start.
    #[inline]
    pub fn prefetch(&self) {
        let last = self.range.end - 1;
        prefetch(&self.batch.pages[last / PAGE].entries[last % PAGE]);
    }
}

impl<'b> Iterator for Run<'b> {
    type Item = Update<'b>;

    #[inline(always)]
    fn next(&mut self) -> Option<Update<'b>> {
        self.range.next().map(|index| self.get(index))
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.range.size_hint()
    }
}

impl ExactSizeIterator for Run<'_> {}

/// The first index in `range` that is not `is_before`, or the range's end. The nearer that is to
/// `guess`, the sooner it is found.
#[inline]
pub(super) fn gallop(
    range: Range<usize>,
    guess: usize,
    is_before: impl Fn(usize) -> bool,
) -> usize {
    let (Range { start: mut low, end: mut high }, mut step) = (range, 1);
    if guess < high && is_before(guess) {
        low = guess + 1;
        while low + step <= high && is_before(low + step - 1) {
            (low, step) = (low + step, 2 * step);
        }
        high = high.min(low + step - 1);
    } else {
        high = guess;
        while low + step <= high && !is_before(high - step) {
            (high, step) = (high - step, 2 * step);
        }
        low = low.max((high + 1).saturating_sub(step));
    }
    while low < high {
        let middle = low.midpoint(high);
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}
