//! Updates, packed one after another in one buffer: how rows travel, and how most are kept.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::cells::pack;
use super::prefetch::{prefetch, prefetch_after};
use super::row::{Document, Row, hash};
use crate::sql::Value;

/// Before each row: the length of its cells, the number of its document, and its difference.
const HEADER: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Batch {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    documents: Vec<Document>,
    len: usize,
    retractions: usize,
}

impl Batch {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many of the updates take a row back.
    #[inline]
    pub fn retractions(&self) -> usize {
        self.retractions
    }

    /// The place that the next update will have.
    #[inline]
    pub fn end(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn prefetch_from(&self, place: usize) {
        prefetch(&self.bytes[place..]);
    }

    /// Prefetches where the next update will go.
    #[inline]
    pub fn prefetch_end(&self) {
        prefetch_after(&self.bytes);
    }

    /// Adds a row whose cells `pack` appends.
    #[inline(always)]
    pub fn push_with(
        &mut self,
        diff: isize,
        document: Option<Document>,
        pack: impl FnOnce(&mut Vec<u8>),
    ) {
        let number = document.map_or(0, |document| {
            self.documents.push(document);
            self.documents.len() as u32
        });
        let header = u128::from(number) << 32 | u128::from((diff as i64).cast_unsigned()) << 64;
        self.bytes.extend_from_slice(&header.to_le_bytes());
        let start = self.bytes.len();
        pack(&mut self.bytes);
        let length = u32::try_from(self.bytes.len() - start).expect("a row is under 4 GiB");
        self.bytes[start - HEADER..][..4].copy_from_slice(&length.to_le_bytes());
        self.len += 1;
        self.retractions += usize::from(diff < 0);
    }

    /// Adds a row whose cells are no part of its document.
    #[inline]
    pub fn push_cells(&mut self, diff: isize, document: Document, cells: &[Value<'_>]) {
        self.push_with(diff, Some(document), |out| cells.iter().for_each(|cell| pack(out, *cell)));
    }

    #[inline]
    pub fn push(&mut self, row: Row<'_>, diff: isize) {
        self.push_with(diff, row.shared.cloned(), |out| out.extend_from_slice(row.packed));
    }

    #[inline(always)]
    fn read(&self, place: usize) -> Option<(Row<'_>, isize)> {
        let (header, rest) = self.bytes.get(place..)?.split_first_chunk()?;
        let header = u128::from_le_bytes(*header);
        let shared = self.documents.get(((header >> 32) as u32 as usize).wrapping_sub(1));
        Some((Row { packed: &rest[..header as u32 as usize], shared }, (header >> 64) as isize))
    }

    #[inline(always)]
    pub fn row_at(&self, place: usize) -> Row<'_> {
        self.read(place).expect("a row starts there").0
    }

    /// The updates from `place` on, each with its own place.
    #[inline]
    pub fn since(&self, mut place: usize) -> impl Iterator<Item = (usize, Row<'_>, isize)> {
        std::iter::from_fn(move || {
            let (row, diff) = self.read(place)?;
            let next = place + HEADER + row.packed.len();
            Some((std::mem::replace(&mut place, next), row, diff))
        })
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Row<'_>, isize)> {
        self.since(0).map(|(_, row, diff)| (row, diff))
    }

    /// Removes the updates from `place` on, and gives them.
    pub fn split_off(&mut self, place: usize) -> Batch {
        let tail: Batch = self.since(place).map(|(_, row, diff)| (row, diff)).collect();
        self.bytes.truncate(place);
        self.documents.truncate(self.documents.len() - tail.documents.len());
        self.len -= tail.len;
        self.retractions -= tail.retractions;
        tail
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.documents.clear();
        (self.len, self.retractions) = (0, 0);
    }

    /// Moves the updates to a batch with no room to spare, and keeps the buffer for more.
    pub fn seal(&mut self) -> Batch {
        let sealed =
            Batch { bytes: self.bytes.clone(), documents: self.documents.split_off(0), ..*self };
        self.clear();
        sealed
    }
}

impl<'a> FromIterator<(Row<'a>, isize)> for Batch {
    fn from_iter<I: IntoIterator<Item = (Row<'a>, isize)>>(updates: I) -> Batch {
        let mut batch = Batch::default();
        updates.into_iter().for_each(|(row, diff)| batch.push(row, diff));
        batch
    }
}

/// The updates that are left once each retraction has cancelled an addition of its row. Additions
/// come first, in their order. Only retractions are hashed, since they are usually few.
pub fn net<'b>(batches: impl Iterator<Item = &'b Batch> + Clone) -> Vec<(Row<'b>, isize)> {
    let updates = || batches.clone().flat_map(Batch::iter);
    let mut owed: HashMap<Row, isize> = HashMap::default();
    owed.reserve(batches.clone().map(Batch::retractions).sum());
    for (row, diff) in updates().filter(|(_, diff)| *diff < 0) {
        *owed.entry(row).or_default() -= diff;
    }
    // Most additions differ from every retraction before their documents need be read.
    let suspects: HashSet<u64> = owed.keys().map(|row| hash(row.packed)).collect();
    let mut left = Vec::with_capacity(batches.clone().map(Batch::len).sum());
    for (row, diff) in updates().filter(|(_, diff)| *diff > 0) {
        let owed = suspects.contains(&hash(row.packed)).then(|| owed.get_mut(&row));
        let cancelled = owed.flatten().map_or(0, |owed| {
            let cancelled = diff.min(*owed);
            *owed -= cancelled;
            cancelled
        });
        left.extend((diff > cancelled).then_some((row, diff - cancelled)));
    }
    left.extend(owed.into_iter().filter(|(_, owed)| *owed > 0).map(|(row, owed)| (row, -owed)));
    left
}

/// Cancels retractions once there are twice as many `batches` as the last compaction left.
pub fn compact(batches: &mut Vec<std::sync::Arc<Batch>>, left: &mut usize) {
    if batches.len() > 2 * *left {
        let rows = net(batches.iter().map(|batch| &**batch));
        let chunks = rows.chunks(super::operator::BATCH);
        *batches = chunks.map(|rows| std::sync::Arc::new(rows.iter().copied().collect())).collect();
        *left = batches.len();
    }
}
