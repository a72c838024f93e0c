//! The one row type: packed cells, and a document that many rows can share.

use std::hash::BuildHasher;
use std::sync::Arc;

use super::cells::{Cells, pack_beside};
use super::prefetch::prefetch;
use crate::sql::Value;

/// The first cell of a row that a lambda reads: its key, or its line if it comes from a log.
pub const IDENTITY: usize = 0;
pub const ARRIVAL: usize = 1;
pub const CLOCK: usize = 2;

pub type Document = Arc<[u8]>;

/// A row within a batch. Rows compare by content, so a row computed again cancels its earlier self.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row<'a> {
    pub(super) packed: &'a [u8],
    pub(super) shared: Option<&'a Document>,
}

/// A row that is kept by itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnedRow {
    packed: Box<[u8]>,
    shared: Option<Document>,
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn cells(self) -> Cells<'a> {
        Cells { packed: self.packed, document: self.text().unwrap_or_default() }
    }

    #[inline(always)]
    pub fn document(self) -> Value<'a> {
        self.text().map_or(Value::Null, Value::Json)
    }

    #[inline(always)]
    pub(super) fn text(self) -> Option<&'a [u8]> {
        self.shared.map(|document| &**document)
    }

    #[inline(always)]
    pub(super) fn cell(self, index: usize) -> Value<'a> {
        self.cells().after(index)
    }

    /// The cells from `index` on, as they are packed. They stay valid beside the same document.
    #[inline(always)]
    pub(super) fn packed_from(self, index: usize) -> &'a [u8] {
        let mut cells = self.cells();
        cells.pass(index);
        cells.packed
    }

    /// The bytes of the first cell, by which rows are grouped and joined.
    #[inline(always)]
    pub(super) fn key(self) -> &'a [u8] {
        self.cell(IDENTITY).bytes().unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn prefetch(self) {
        prefetch(self.packed);
        self.text().into_iter().for_each(prefetch);
    }

    /// Packs the cells, with some of them replaced.
    pub(super) fn pack_with(self, out: &mut Vec<u8>, changes: &[(usize, Value<'_>)]) {
        for (index, old) in self.cells().enumerate() {
            let changed = changes.iter().find(|(changed, _)| *changed == index);
            pack_beside(out, changed.map_or(old, |(_, new)| *new), self.text().unwrap_or_default());
        }
    }

    #[inline]
    pub(super) fn to_owned(self) -> OwnedRow {
        OwnedRow { packed: self.packed.into(), shared: self.shared.cloned() }
    }
}

impl OwnedRow {
    /// Packs `cells`, by way of `scratch`.
    #[inline]
    pub fn new<'v>(
        scratch: &mut Vec<u8>,
        cells: impl IntoIterator<Item = Value<'v>>,
        shared: Option<Document>,
    ) -> OwnedRow {
        scratch.clear();
        let document = shared.as_deref().unwrap_or_default();
        cells.into_iter().for_each(|cell| pack_beside(scratch, cell, document));
        OwnedRow { packed: scratch[..].into(), shared }
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        Row { packed: &self.packed, shared: self.shared.as_ref() }
    }

    #[inline]
    pub fn into_parts(self) -> (Box<[u8]>, Option<Document>) {
        (self.packed, self.shared)
    }
}

/// The same on every worker.
#[inline]
pub fn hash(key: &[u8]) -> u64 {
    foldhash::fast::FixedState::default().hash_one(key)
}

/// Picks one of `workers` by bits of the hash that a hash table does not rely on.
#[inline]
pub fn route(hash: u64, workers: usize) -> usize {
    (((hash >> 32 & 0xff_ffff) * workers as u64) >> 24) as usize
}
