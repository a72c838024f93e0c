//! Makes a sorted batch of updates that come in order.

use std::ops::Range;

use super::page::{Block, DOCUMENTS, HASHES, KEYS, SlottedPage, UPDATES, entries};
use super::sorted_batch::{SHELF_SHIFT, SortedBatch};
use super::{Merging, StoredBatch};
use crate::dataflow::rows::{Document, Key, Update, leading_bytes};
use crate::dataflow::storage::{Pages, Storage};

/// Builds a batch. It starts a new page only when there is more to add, so the last key and update
/// can still be edited.
pub struct Builder {
    batch: SortedBatch,
    hashes: Vec<[u8; 4]>,
    keys: SlottedPage<3>,
    updates: SlottedPage<4>,
    block: Vec<Document>,
    documents: usize,
}

fn difference(diff: isize) -> u32 {
    i32::try_from(diff).expect("a row has under 2^31 copies").cast_unsigned()
}

impl Builder {
    pub fn new(storage: &Storage, merging: Merging) -> Builder {
        let mut batch = SortedBatch::empty(storage.clone());
        batch.summary.merging = merging;
        let (hashes, keys, updates, block) = Default::default();
        Builder { batch, hashes, keys, updates, block, documents: 0 }
    }

    /// The updates that are added next have this key. At least one must follow.
    #[inline]
    pub(super) fn set_key(&mut self, key: Key<'_>) {
        let SlottedPage { bytes, entries } = &self.keys;
        if self.hashes.last() == Some(&key.hash.to_le_bytes())
            && entries.last().is_some_and(|[start, ..]| bytes[*start as usize..] == *key.bytes)
        {
            return;
        }
        if entries.len() == KEYS {
            self.turn_keys();
        }
        if self.hashes.len() == HASHES {
            self.turn_hashes();
        }
        self.hashes.push(key.hash.to_le_bytes());
        self.keys.entries.push(self.next_key());
        self.keys.bytes.extend_from_slice(key.bytes);
        self.batch.summary.keys += 1;
    }

    #[inline]
    fn next_key(&self) -> [u32; 3] {
        let first = self.batch.summary.updates as u64;
        [self.keys.end(), first as u32, (first >> 32) as u32]
    }

    fn turn_hashes(&mut self) {
        self.batch.hashes.push(self.hashes.as_flattened().into());
        self.hashes.clear();
    }

    fn turn_keys(&mut self) {
        self.batch.keys.push(self.keys.turn(self.next_key()));
    }

    fn turn_updates(&mut self) {
        self.batch.updates.push(self.updates.turn([self.updates.end(), 0, 0, 0]));
    }

    #[inline]
    fn make_room(&mut self) {
        if self.updates.entries.len() == UPDATES {
            self.turn_updates();
            for (array, (_, resident)) in self.batch.array_sizes().into_iter().enumerate() {
                if self.batch.storage.cache.is_crowded_by(resident) {
                    self.batch.evict(array);
                }
            }
        }
    }

    #[inline]
    pub fn push(&mut self, Update { key, position, row, diff }: Update<'_>) {
        self.set_key(key);
        self.make_room();
        let last = &mut self.batch.summary.last_position;
        *last = leading_bytes(position).max(*last);
        let (start, document) = (self.updates.end(), self.number(row.document));
        self.updates.bytes.extend_from_slice(position);
        self.add_entry([start, self.updates.end(), document, difference(diff)]);
        self.updates.bytes.extend_from_slice(row.bytes);
    }

    /// Adds all of `source`, whose keys come after its own.
    pub fn append(&mut self, source: &SortedBatch) {
        self.take_last_position(source);
        for run in source.runs_from(0) {
            self.set_key(run.key);
            self.copy(source, run.range, None);
        }
    }

    fn take_last_position(&mut self, source: &SortedBatch) {
        let last = &mut self.batch.summary.last_position;
        *last = source.summary.last_position.max(*last);
    }

    /// Copies some updates of `source`. If its shelves will be taken over, they start at `first_shelf`.
    #[inline]
    pub(super) fn copy(
        &mut self,
        source: &SortedBatch,
        mut range: Range<usize>,
        first_shelf: Option<usize>,
    ) {
        while !range.is_empty() {
            self.make_room();
            let (page, first) = (source.updates.get(range.start / UPDATES), range.start % UPDATES);
            let count = range.len().min(UPDATES - first).min(UPDATES - self.updates.entries.len());
            let [[start, ..], _] = entries::<4>(page, first);
            let (shift, mut end) = (self.updates.end().wrapping_sub(start), start);
            for index in first..first + count {
                let [[position, row, document, diff], next] = entries(page, index);
                let document = match first_shelf {
                    _ if document == 0 => 0,
                    Some(shelf) => document + ((shelf as u32) << SHELF_SHIFT),
                    None => self.number(source.document(document)),
                };
                self.add_entry([
                    position.wrapping_add(shift),
                    row.wrapping_add(shift),
                    document,
                    diff,
                ]);
                end = next[0];
            }
            self.updates.bytes.extend_from_slice(&page[start as usize..end as usize]);
            range.start += count;
        }
    }

    #[inline(always)]
    fn add_entry(&mut self, entry @ [_, _, document, diff]: [u32; 4]) {
        let summary = &mut self.batch.summary;
        summary.net_documents += isize::from(document > 0) * diff.cast_signed().signum() as isize;
        summary.updates += 1;
        self.updates.entries.push(entry);
    }

    /// Gives the last update another difference.
    pub(super) fn set_last_diff(&mut self, diff: isize) {
        let [start, row, document, old] = self.updates.entries.pop().expect("it has an update");
        let summary = &mut self.batch.summary;
        summary.net_documents -= isize::from(document > 0) * old.cast_signed().signum() as isize;
        summary.updates -= 1;
        self.add_entry([start, row, document, difference(diff)]);
    }

    /// Stores `document`, and returns the number by which an entry refers to it.
    #[inline]
    fn number(&mut self, document: Option<&Document>) -> u32 {
        let Some(document) = document else { return 0 };
        if self.block.len() == DOCUMENTS {
            self.turn_block();
        }
        self.block.push(document.clone());
        self.documents += 1;
        self.documents.try_into().expect("a batch has under 2^32 documents")
    }

    fn turn_block(&mut self) {
        let (shelf, SortedBatch { shelves, storage, .. }) =
            ((self.documents - 1) >> SHELF_SHIFT, &mut self.batch);
        shelves.resize_with(shelf + 1, || Pages::new(&storage.cache));
        shelves[shelf].push(Block::from_iter(self.block.drain(..)));
    }

    /// Ends the merge of `sources`. If it `takes_shelves`, theirs become its own.
    pub(super) fn finish_merge(
        mut self,
        sources: [&SortedBatch; 2],
        takes_shelves: bool,
    ) -> Option<StoredBatch> {
        for source in sources {
            self.take_last_position(source);
            self.batch.shelves.extend(source.shelves.iter().filter(|_| takes_shelves).cloned());
        }
        self.finish()
    }

    /// Gives the batch, unless it has no updates.
    pub fn finish(mut self) -> Option<StoredBatch> {
        (self.batch.summary.updates > 0).then_some(())?;
        self.turn_hashes();
        self.turn_keys();
        self.turn_updates();
        if !self.block.is_empty() {
            self.turn_block();
        }
        self.batch.summary.shelves = self.batch.shelves.len();
        Some(StoredBatch::new(self.batch))
    }
}
