//! The one row type: packed cells, and a document that many rows can share.

use std::hash::BuildHasher;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::sql::Value;

/// The first cell of a row that a lambda reads: its key, or its line if it comes from a log.
pub const IDENTITY: usize = 0;
pub const ARRIVAL: usize = 1;
pub const CLOCK: usize = 2;

const NULL: u8 = 0;
const INTEGER: u8 = 1;
const REAL: u8 = 2;
const TEXT: u8 = 3;
const JSON: u8 = 4;
const BLOB: u8 = 5;

/// Rows compare by content, so a row computed again cancels its earlier self.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Row {
    cells: Arc<[u8]>,
    pub(super) document: Option<Arc<[u8]>>,
}

impl Row {
    /// Packs `cells`, by way of `scratch`.
    #[inline]
    pub(super) fn new<'v>(
        scratch: &mut Vec<u8>,
        cells: impl IntoIterator<Item = Value<'v>>,
        document: Option<Arc<[u8]>>,
    ) -> Row {
        scratch.clear();
        Row::finish(scratch, cells, document)
    }

    /// A copy with more cells at the end.
    #[inline]
    pub(super) fn extended<'v>(
        &self,
        scratch: &mut Vec<u8>,
        cells: impl IntoIterator<Item = Value<'v>>,
    ) -> Row {
        scratch.clear();
        scratch.extend_from_slice(&self.cells);
        Row::finish(scratch, cells, self.document.clone())
    }

    /// The cells from `index` on, as they are packed.
    #[inline]
    pub(super) fn packed_from(&self, index: usize) -> &[u8] {
        let mut cells = self.iter();
        cells.by_ref().take(index).for_each(drop);
        cells.0
    }

    #[inline]
    fn finish<'v>(
        scratch: &mut Vec<u8>,
        cells: impl IntoIterator<Item = Value<'v>>,
        document: Option<Arc<[u8]>>,
    ) -> Row {
        for cell in cells {
            let (tag, bytes) = match cell {
                Value::Null => {
                    scratch.push(NULL);
                    continue;
                }
                Value::Integer(integer) => {
                    push_word(scratch, INTEGER, integer.to_le_bytes());
                    continue;
                }
                Value::Real(real) => {
                    push_word(scratch, REAL, real.to_le_bytes());
                    continue;
                }
                Value::Text(bytes) => (TEXT, bytes),
                Value::Json(bytes) => (JSON, bytes),
                Value::Blob(bytes) => (BLOB, bytes),
            };
            push_word(
                scratch,
                tag,
                u32::try_from(bytes.len()).expect("a value is under 4 GiB").to_le_bytes(),
            );
            scratch.extend_from_slice(bytes);
        }
        Row { cells: Arc::from(&scratch[..]), document }
    }

    #[inline]
    pub(super) fn iter(&self) -> Cells<'_> {
        Cells(&self.cells)
    }

    /// The first `N` cells.
    #[inline]
    pub fn cells<const N: usize>(&self) -> [Value<'_>; N] {
        let mut cells = self.iter();
        std::array::from_fn(|_| cells.next().unwrap_or(Value::Null))
    }

    #[inline]
    pub(super) fn cell(&self, index: usize) -> Value<'_> {
        self.iter().nth(index).unwrap_or(Value::Null)
    }

    /// The bytes of the first cell, by which rows are grouped and joined.
    #[inline]
    pub(super) fn key(&self) -> &[u8] {
        self.cell(IDENTITY).bytes().unwrap_or_default()
    }

    #[inline]
    pub fn document(&self) -> Value<'_> {
        self.document.as_deref().map_or(Value::Null, Value::Json)
    }

    /// A copy with some cells replaced.
    pub(super) fn with(&self, scratch: &mut Vec<u8>, changes: &[(usize, Value<'_>)]) -> Row {
        let cell = |(index, old)| {
            changes.iter().find(|(changed, _)| *changed == index).map_or(old, |(_, new)| *new)
        };
        Row::new(scratch, self.iter().enumerate().map(cell), self.document.clone())
    }
}

#[inline]
fn push_word<const N: usize>(out: &mut Vec<u8>, tag: u8, word: [u8; N]) {
    out.push(tag);
    out.extend_from_slice(&word);
}

pub struct Cells<'a>(pub &'a [u8]);

impl<'a> Cells<'a> {
    #[inline]
    fn word<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*word)
    }
}

impl<'a> Iterator for Cells<'a> {
    type Item = Value<'a>;

    #[inline]
    fn next(&mut self) -> Option<Value<'a>> {
        Some(match self.word()? {
            [NULL] => Value::Null,
            [INTEGER] => Value::Integer(i64::from_le_bytes(self.word()?)),
            [REAL] => Value::Real(f64::from_le_bytes(self.word()?)),
            [tag] => {
                let length = u32::from_le_bytes(self.word()?) as usize;
                let bytes = self.0.split_off(..length)?;
                match tag {
                    TEXT => Value::Text(bytes),
                    JSON => Value::Json(bytes),
                    _ => Value::Blob(bytes),
                }
            }
        })
    }
}

/// The same on every worker.
#[inline]
pub fn hash(key: &[u8]) -> u64 {
    foldhash::fast::FixedState::default().hash_one(key)
}

/// Picks a worker by bits of the hash that a hash table does not rely on.
#[inline]
pub fn route(hash: u64) -> u64 {
    hash >> 32 & 0xff_ffff
}
