//! Updates, packed one after another in one buffer.

use serde::{Deserialize, Serialize};

use crate::row::{Document, Row, pack};
use crate::sql::Value;

/// A key's hash, which is the same in every process and every release.
#[inline]
pub fn hash(key: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(key) as u32
}

/// A key carries its hash, by which it is routed, looked up and sorted. A row that goes to no
/// stateful operator has only a hash, which it shares with the row that replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key<'a> {
    pub hash: u32,
    pub bytes: &'a [u8],
}

impl<'a> Key<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Key { hash: hash(bytes), bytes }
    }

    #[inline]
    pub fn hash_only(hash: u32) -> Self {
        Key { hash, bytes: &[] }
    }

    /// Picks one of `workers` by the low bits, since sorted batches rely on the high ones.
    #[inline]
    pub fn worker(self, workers: usize) -> usize {
        (usize::from(self.hash as u16) * workers) >> 16
    }
}

/// A change in how many copies of a row there are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update<'a> {
    pub key: Key<'a>,
    /// Bytes that order the rows of one key.
    pub position: &'a [u8],
    pub row: Row<'a>,
    pub diff: isize,
}

impl<'a> Update<'a> {
    #[inline]
    pub fn unkeyed(hash: u32, row: Row<'a>, diff: isize) -> Self {
        Update { key: Key::hash_only(hash), position: &[], row, diff }
    }

    #[inline]
    #[must_use]
    pub fn negated(self) -> Self {
        Update { diff: -self.diff, ..self }
    }
}

/// Where the parts of one update start. Its row ends where the next update starts.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Entry {
    hash: u32,
    key: u32,
    position: u32,
    row: u32,
    /// One more than the number of the row's document, or 0 if it has none.
    document: u32,
    diff: i32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Batch {
    entries: Vec<Entry>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    documents: Vec<Document>,
}

impl Batch {
    /// How many updates travel together: enough to amortise a message, few enough to stay in cache.
    pub const ROWS: usize = 256;
    /// Large rows travel in smaller batches, which also keeps offsets within 32 bits.
    const BYTES: usize = 1 << 20;

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= Batch::ROWS || self.bytes.len() >= Batch::BYTES
    }

    pub fn has_retractions(&self) -> bool {
        self.entries.iter().any(|entry| entry.diff < 0)
    }

    /// The bytes that it takes, with those of the documents that it shares.
    pub fn size_with_documents(&self) -> usize {
        let documents =
            self.documents.iter().map(|document| size_of::<Document>() + document.len());
        size_of_val(&*self.entries) + self.bytes.len() + documents.sum::<usize>()
    }

    /// Adds an update whose row `write` appends.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        (key, position): (Key<'_>, &[u8]),
        diff: isize,
        document: Option<Document>,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = self.bytes.len();
        let row = u32::try_from(start + key.bytes.len() + position.len());
        self.entries.push(Entry {
            hash: key.hash,
            key: start as u32,
            position: (start + key.bytes.len()) as u32,
            row: row.expect("a batch is under 4 GiB"),
            document: document.map_or(0, |document| {
                self.documents.push(document);
                self.documents.len() as u32
            }),
            diff: diff.try_into().expect("a row has under 2^31 copies"),
        });
        for part in [key.bytes, position] {
            if !part.is_empty() {
                self.bytes.extend_from_slice(part);
            }
        }
        write(&mut self.bytes);
    }

    #[inline]
    pub fn push(&mut self, Update { key, position, row, diff }: Update<'_>) {
        let write = |out: &mut Vec<u8>| out.extend_from_slice(row.bytes);
        self.push_with((key, position), diff, row.document.cloned(), write);
    }

    /// Adds an update whose row has a slot for each of `values`.
    #[inline]
    pub fn push_values(
        &mut self,
        place: (Key<'_>, &[u8]),
        diff: isize,
        values: &[Value<'_>],
        document: Option<&Document>,
    ) {
        let text = Row { bytes: &[], document }.text();
        self.push_with(place, diff, document.cloned(), |out| pack(out, values, text));
    }

    /// As [`Batch::push_values`], for a row that no operator will look up or pair with another.
    #[inline]
    pub fn push_unkeyed(&mut self, diff: isize, values: &[Value<'_>], document: Option<&Document>) {
        self.push_values((Key::hash_only(0), &[]), diff, values, document);
    }

    /// Adds an update with a `note` after its row, which [`Row::split_note`] takes off again.
    #[inline]
    pub fn push_noted(&mut self, Update { key, position, row, diff }: Update<'_>, note: &[u8]) {
        self.push_with((key, position), diff, row.document.cloned(), |out| {
            row.write_noted(out, |out| out.extend_from_slice(note))
        });
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Update<'_> {
        let Entry { hash, key, position, row, document, diff } = self.entries[index];
        let end = self.entries.get(index + 1).map_or(self.bytes.len(), |next| next.key as usize);
        let (before, bytes) = self.bytes[..end].split_at(row as usize);
        let (before, position) = before.split_at(position as usize);
        Update {
            key: Key { hash, bytes: &before[key as usize..] },
            position,
            row: Row { bytes, document: self.documents.get((document as usize).wrapping_sub(1)) },
            diff: diff as isize,
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Update<'_>> + Clone {
        (0..self.len()).map(|index| self.get(index))
    }

    #[inline]
    pub fn hashes(&self) -> impl Iterator<Item = u32> {
        self.entries.iter().map(|entry| entry.hash)
    }

    /// Removes the last update.
    pub fn pop(&mut self) {
        if let Some(last) = self.entries.pop() {
            self.bytes.truncate(last.key as usize);
            self.documents.pop_if(|_| last.document > 0);
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.bytes.clear();
        self.documents.clear();
    }

    /// Moves the updates to a batch with no room to spare, and keeps the buffers for more.
    pub fn seal(&mut self) -> Batch {
        let mut documents = Vec::with_capacity(self.documents.len());
        documents.append(&mut self.documents);
        let sealed = Batch { entries: self.entries.clone(), bytes: self.bytes.clone(), documents };
        self.clear();
        sealed
    }
}

impl<'a> FromIterator<Update<'a>> for Batch {
    fn from_iter<I: IntoIterator<Item = Update<'a>>>(updates: I) -> Batch {
        let mut batch = Batch::default();
        updates.into_iter().for_each(|update| batch.push(update));
        batch
    }
}
