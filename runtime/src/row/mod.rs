//! The one row type: typed slots at fixed offsets, and a document that many rows can share.
//!
//! A slot is four bytes, and its low three bits say what it holds. A small integer is in the slot
//! itself. Text is a span, either of the bytes that follow the slots or of the row's document.

mod layouts;
mod list;
mod prefetch;

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use layouts::{Header, OpaqueRead, Publication, TableChange};
pub use list::{list_of, push_listed, unpack};
pub use prefetch::prefetch;

use crate::sql::Value;

pub type Document = Arc<[u8]>;

const SLOT_BYTES: usize = 4;
const TAG_BITS: u32 = 3;
/// A span has its start in the slot's upper half, and its length below that.
const MAX_START: usize = 0xffff;
const MAX_LENGTH: usize = 0xffff >> TAG_BITS;

const NULL: u32 = 0;
const INTEGER: u32 = 1;
/// The slot holds the offset of a tag and eight bytes: a number, or the length of what follows them.
const WIDE: u32 = 2;
const JSON: u32 = 3;
const TEXT: u32 = 4;
const BLOB: u32 = 5;
const JSON_IN_DOCUMENT: u32 = 6;
const TEXT_IN_DOCUMENT: u32 = 7;
/// This tag occurs only behind a wide slot.
const REAL: u32 = 8;

/// Rows compare by content, so a row that is computed again cancels its earlier self.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) document: Option<&'a Document>,
}

impl<'a> Row<'a> {
    /// Every slot of this row is NULL.
    pub(crate) const EMPTY: Row<'static> = Row::of(&[]);

    /// A row that was packed without a document.
    #[inline]
    pub(crate) const fn of(bytes: &'a [u8]) -> Self {
        Row { bytes, document: None }
    }

    /// The value in slot number `index`.
    #[inline(always)]
    pub fn get(self, index: usize) -> Value<'a> {
        let Some(slot) = self.bytes.as_chunks::<SLOT_BYTES>().0.get(index) else {
            return Value::Null;
        };
        let slot = u32::from_le_bytes(*slot);
        let span = |bytes: &'a [u8]| {
            let start = (slot >> 16) as usize;
            &bytes[start..start + (slot >> TAG_BITS) as usize % (MAX_LENGTH + 1)]
        };
        match slot % (1 << TAG_BITS) {
            NULL => Value::Null,
            INTEGER => Value::Integer((slot.cast_signed() >> TAG_BITS).into()),
            JSON => Value::Json(span(self.bytes)),
            TEXT => Value::Text(span(self.bytes)),
            BLOB => Value::Blob(span(self.bytes)),
            JSON_IN_DOCUMENT => Value::Json(span(self.text())),
            TEXT_IN_DOCUMENT => Value::Text(span(self.text())),
            _ => wide_value(&self.bytes[(slot >> TAG_BITS) as usize..]),
        }
    }

    #[inline]
    pub fn document(self) -> Value<'a> {
        self.document.map_or(Value::Null, |document| Value::Json(document))
    }

    /// The text of the document, which is empty if the row has none.
    #[inline]
    pub(crate) fn text(self) -> &'a [u8] {
        self.document.map_or(&[], |document| document)
    }

    /// The row with the note that `write` appends, in `buffer`.
    #[inline]
    pub(crate) fn with_note(
        self,
        buffer: &'a mut Vec<u8>,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> Row<'a> {
        buffer.clear();
        self.write_noted(buffer, write);
        Row { bytes: buffer, ..self }
    }

    #[inline]
    pub(super) fn write_noted(self, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        out.extend_from_slice(self.bytes);
        write(out);
        out.extend_from_slice(&(self.bytes.len() as u32).to_le_bytes());
    }

    /// Splits a row that a trace holds into the row itself and the note that its operator added.
    #[inline]
    pub(crate) fn split_note(self) -> (Row<'a>, &'a [u8]) {
        let (rest, length) = self.bytes.split_last_chunk().expect("the row has a note");
        let (bytes, note) = rest.split_at(u32::from_le_bytes(*length) as usize);
        (Row { bytes, ..self }, note)
    }

    #[inline]
    pub(crate) fn prefetch(self) {
        prefetch(self.bytes);
        prefetch(self.text());
    }

    #[inline]
    pub(crate) fn to_owned(self) -> OwnedRow {
        OwnedRow { bytes: self.bytes.into(), document: self.document.cloned() }
    }
}

#[inline(never)]
fn wide_value(bytes: &[u8]) -> Value<'_> {
    let ([tag, word @ ..], rest) = bytes.split_first_chunk::<9>().expect("a wide value is whole");
    let span = || &rest[..u64::from_le_bytes(*word) as usize];
    match u32::from(*tag) {
        INTEGER => Value::Integer(i64::from_le_bytes(*word)),
        REAL => Value::Real(f64::from_le_bytes(*word)),
        JSON => Value::Json(span()),
        TEXT => Value::Text(span()),
        _ => Value::Blob(span()),
    }
}

/// Appends a row with a slot for each of `values`. Text that lies within `document` is not copied.
pub fn pack(out: &mut Vec<u8>, values: &[Value<'_>], document: &[u8]) {
    let base = out.len();
    out.resize(base + SLOT_BYTES * values.len(), 0);
    for (index, value) in values.iter().enumerate() {
        let slot = match *value {
            Value::Null => continue,
            Value::Integer(integer) => match i32::try_from(integer.saturating_mul(1 << TAG_BITS)) {
                Ok(shifted) => shifted.cast_unsigned() | INTEGER,
                Err(_) => pack_wide(out, base, INTEGER, integer.to_le_bytes()),
            },
            Value::Real(real) => pack_wide(out, base, REAL, real.to_le_bytes()),
            Value::Json(text) => span_in(document, text, JSON_IN_DOCUMENT)
                .unwrap_or_else(|| pack_bytes(out, base, JSON, text)),
            Value::Text(text) => span_in(document, text, TEXT_IN_DOCUMENT)
                .unwrap_or_else(|| pack_bytes(out, base, TEXT, text)),
            Value::Blob(blob) => pack_bytes(out, base, BLOB, blob),
        };
        out[base + SLOT_BYTES * index..][..SLOT_BYTES].copy_from_slice(&slot.to_le_bytes());
    }
}

#[inline(always)]
fn span_slot(start: usize, length: usize, tag: u32) -> Option<u32> {
    (start <= MAX_START && length <= MAX_LENGTH)
        .then_some((start as u32) << 16 | (length as u32) << TAG_BITS | tag)
}

#[inline(always)]
fn span_in(document: &[u8], part: &[u8], tag: u32) -> Option<u32> {
    let start = part.as_ptr().addr().wrapping_sub(document.as_ptr().addr());
    span_slot(start, part.len(), tag)
        .filter(|_| start < document.len() && start + part.len() <= document.len())
}

#[inline(always)]
fn pack_bytes(out: &mut Vec<u8>, base: usize, tag: u32, bytes: &[u8]) -> u32 {
    let slot = span_slot(out.len() - base, bytes.len(), tag)
        .unwrap_or_else(|| pack_wide(out, base, tag, (bytes.len() as u64).to_le_bytes()));
    out.extend_from_slice(bytes);
    slot
}

#[inline]
fn pack_wide(out: &mut Vec<u8>, base: usize, tag: u32, word: [u8; 8]) -> u32 {
    let slot = u32::try_from((out.len() - base) << TAG_BITS).expect("a row is under 512 MiB");
    let mut wide = [tag as u8; 9];
    wide[1..].copy_from_slice(&word);
    out.extend_from_slice(&wide);
    slot | WIDE
}

impl Ord for Row<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes.cmp(other.bytes).then_with(|| match std::ptr::eq(self.text(), other.text()) {
            true => Ordering::Equal,
            false => self.text().cmp(other.text()),
        })
    }
}

impl PartialOrd for Row<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Row<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Row<'_> {}

/// A row that is kept outside any batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnedRow {
    pub bytes: Box<[u8]>,
    pub document: Option<Document>,
}

impl OwnedRow {
    #[inline]
    pub fn row(&self) -> Row<'_> {
        Row { bytes: &self.bytes, document: self.document.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_at_every_boundary_of_the_encoding() {
        let document: Document = (0..70_000).map(|at| (at % 251) as u8).collect();
        let spans = [0..0, 0..8191, 1..8193, 65_535..65_600, 65_536..65_600, 0..70_000, 5..9];
        let mut values = vec![Value::Null, Value::Real(-0.5)];
        let edge = 1 << 28;
        values.extend([0, -1, edge - 1, edge, -edge, -edge - 1, i64::MIN].map(Value::Integer));
        for bytes in spans.map(|span| &document[span]) {
            values.extend([Value::Json(bytes), Value::Text(bytes), Value::Blob(bytes)]);
        }
        for document in [Some(&document), None] {
            let mut bytes = vec![7; 3];
            pack(&mut bytes, &values, Row { bytes: &[], document }.text());
            let row = Row { bytes: &bytes[3..], document };
            assert!((0..values.len()).map(|index| row.get(index)).eq(values.iter().copied()));
        }
    }
}
