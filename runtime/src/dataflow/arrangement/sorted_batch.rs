//! An immutable batch of updates, sorted by key, then position, then row.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::page::{Block, DOCUMENTS, HASHES, KEYS, UPDATES, entries};
use crate::dataflow::rows::{Document, Key, Row, Update};
use crate::dataflow::storage::{Archive, Bytes, Pages, Persist, Storage};

/// A document's number has its shelf in the bits above these.
pub(super) const SHELF_SHIFT: u32 = 27;
pub(super) const MOST_SHELVES: usize = 32;
/// How many hashes around a guess are compared at once.
const NEAR: usize = 16;

/// What happens where two batches have the same key.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Merging {
    /// The differences of equal rows add up.
    #[default]
    Adds,
    /// A key has one row, and the newer replaces the older. An empty row deletes the key. The
    /// difference says by how much the number of keys changes.
    Replaces,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub merging: Merging,
    pub keys: usize,
    pub updates: usize,
    pub shelves: usize,
    /// How many more documents its updates add than they take back.
    pub net_documents: isize,
    /// The leading bytes of the greatest position in the batch. A seek past them can leave the
    /// batch unread.
    pub last_position: u64,
}

pub struct SortedBatch {
    pub(super) summary: Summary,
    /// Each key's hash.
    pub(super) hashes: Pages<Bytes>,
    /// Each key, whose entry goes on with the number of its first update, in two words.
    pub(super) keys: Pages<Bytes>,
    /// Each position and row. The entry goes on with the row's start, its document and the difference.
    pub(super) updates: Pages<Bytes>,
    /// The documents, in arrays that are called shelves. A merge takes over whole shelves, so it
    /// neither copies documents nor writes them again.
    pub(super) shelves: Vec<Pages<Block>>,
    pub(super) storage: Storage,
}

impl Persist for SortedBatch {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.summary);
        self.shelves.resize_with(self.summary.shelves, || Pages::new(&self.storage.cache));
        for pages in [&mut self.hashes, &mut self.keys, &mut self.updates] {
            pages.persist(archive);
        }
        self.shelves.iter_mut().for_each(|shelf| shelf.persist(archive));
    }
}

impl SortedBatch {
    pub(super) fn empty(storage: Storage) -> SortedBatch {
        let [hashes, keys, updates] = [(); 3].map(|()| Pages::new(&storage.cache));
        let (summary, shelves) = (Summary::default(), Vec::new());
        SortedBatch { summary, hashes, keys, updates, shelves, storage }
    }

    /// The bytes that each of its arrays has, and that it has in memory. The shelves count as one.
    pub(super) fn array_sizes(&self) -> [(usize, usize); 4] {
        let [hashes, keys, updates] =
            [&self.hashes, &self.keys, &self.updates].map(|pages| (pages.size(), pages.resident()));
        let add =
            |(size, resident), shelf: &Pages<_>| (size + shelf.size(), resident + shelf.resident());
        [hashes, keys, updates, self.shelves.iter().fold((0, 0), add)]
    }

    pub(super) fn evict(&mut self, array: usize) {
        match [&mut self.hashes, &mut self.keys, &mut self.updates].into_iter().nth(array) {
            Some(pages) => pages.evict(),
            None => self.shelves.iter_mut().for_each(Pages::evict),
        }
    }

    #[inline(always)]
    pub(super) fn hash(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.hashes.get(index / HASHES).as_chunks().0[index % HASHES])
    }

    /// The updates of key number `index`.
    #[inline]
    pub fn run(&self, index: usize) -> Option<Run<'_>> {
        (index < self.summary.keys).then_some(())?;
        let page = self.keys.get(index / KEYS);
        let [(start, first), (end, next)] =
            entries(page, index % KEYS).map(|[bytes, low, high]| {
                (bytes as usize, (u64::from(high) << 32 | u64::from(low)) as usize)
            });
        let key = Key { hash: self.hash(index), bytes: &page[start..end] };
        Some(Run { batch: self, key, range: first..next })
    }

    /// The runs of the keys from number `first` on.
    pub fn runs_from(&self, first: usize) -> impl Iterator<Item = Run<'_>> + Clone {
        (first..).map_while(|index| self.run(index))
    }

    /// The hashes of the keys from number `first` on.
    pub fn hashes_from(&self, first: usize) -> impl Iterator<Item = u32> {
        (first..self.summary.keys).map(|index| self.hash(index))
    }

    /// The number of the first key whose hash is at least `hash`.
    #[inline]
    pub(super) fn first_from(&self, hash: u32) -> usize {
        let guess = (0..2).fold(self.first_guess(hash), |guess, _| self.better_guess(guess, hash));
        self.first_near(guess, hash)
    }

    /// About how many keys lie between two hashes, given that hashes are spread evenly.
    #[inline(always)]
    fn distance(&self, from: u32, to: u32) -> isize {
        (((i128::from(to) - i128::from(from)) * self.summary.keys as i128) >> 32) as isize
    }

    #[inline(always)]
    pub(super) fn first_guess(&self, hash: u32) -> usize {
        self.distance(0, hash).cast_unsigned()
    }

    #[inline(always)]
    pub(super) fn better_guess(&self, guess: usize, hash: u32) -> usize {
        let distance = self.distance(self.hash(guess), hash);
        guess.saturating_add_signed(distance).min(self.summary.keys - 1)
    }

    /// As [`Self::first_from`], for a key that is near number `guess`.
    #[inline(always)]
    pub(super) fn first_near(&self, guess: usize, hash: u32) -> usize {
        // Counting takes no branches, so it is quicker than a search of these few.
        let start = (guess % HASHES).saturating_sub(NEAR / 2);
        let near = self.hashes.get(guess / HASHES).as_chunks().0[start..].first_chunk::<NEAR>();
        let is_before = |own: &[u8; 4]| u32::from(u32::from_le_bytes(*own) < hash);
        match near.map_or(0, |near| near.iter().map(is_before).sum::<u32>()) as usize {
            before @ 1..NEAR => guess - guess % HASHES + start + before,
            _ => gallop(0..self.summary.keys, guess, |index| self.hash(index) < hash),
        }
    }

    /// The updates of `key`, if it has any.
    #[inline]
    pub fn find(&self, key: Key<'_>) -> Option<Run<'_>> {
        let later = self.first_from(key.hash)..self.summary.keys;
        let colliding = later.take_while(|index| self.hash(*index) == key.hash);
        colliding.filter_map(|index| self.run(index)).find(|run| run.key == key)
    }

    #[inline(always)]
    pub(super) fn position(&self, index: usize) -> &[u8] {
        let page = self.updates.get(index / UPDATES);
        let [[start, row, _, _], _] = entries(page, index % UPDATES);
        &page[start as usize..row as usize]
    }

    #[inline(always)]
    pub(super) fn position_and_row(&self, index: usize) -> &[u8] {
        let page = self.updates.get(index / UPDATES);
        let [[start, ..], [end, ..]] = entries::<4>(page, index % UPDATES);
        &page[start as usize..end as usize]
    }

    /// The document that an entry's `word` refers to. The word is the document's number plus one,
    /// or 0 for none.
    #[inline(always)]
    pub(super) fn document(&self, word: u32) -> Option<&Document> {
        let number = (word as usize).checked_sub(1)?;
        let (shelf, place) = (&self.shelves[number >> SHELF_SHIFT], number % (1 << SHELF_SHIFT));
        Some(&shelf.get(place / DOCUMENTS)[place % DOCUMENTS])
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
        let page = self.batch.updates.get(index / UPDATES);
        let [[start, row, document, diff], [end, ..]] = entries(page, index % UPDATES);
        let (before, bytes) = page[..end as usize].split_at(row as usize);
        let row = Row { bytes, document: self.batch.document(document) };
        let diff = diff.cast_signed() as isize;
        Update { key: self.key, position: &before[start as usize..], row, diff }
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

    /// The difference of its first update, which it must have.
    #[inline]
    pub(super) fn next_diff(&self) -> isize {
        let page = self.batch.updates.get(self.range.start / UPDATES);
        let [[_, _, _, diff], _] = entries(page, self.range.start % UPDATES);
        diff.cast_signed() as isize
    }

    pub fn has_retractions(&self) -> bool {
        self.range.clone().any(|index| Run { range: index..index + 1, ..*self }.next_diff() < 0)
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
}

impl<'b> Iterator for Run<'b> {
    type Item = Update<'b>;

    #[inline(always)]
    fn next(&mut self) -> Option<Update<'b>> {
        self.range.next().map(|index| self.get(index))
    }

    #[inline]
    fn nth(&mut self, skipped: usize) -> Option<Update<'b>> {
        self.range.nth(skipped).map(|index| self.get(index))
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
