//! How values are packed: a tag, a length, and that many bytes.

use crate::sql::Value;

const NULL: u8 = 0;
const SMALL_INTEGER: u8 = 1;
const INTEGER: u8 = 2;
const REAL: u8 = 3;
const TEXT: u8 = 4;
const JSON: u8 = 5;
const BLOB: u8 = 6;
/// JSON that lies within the row's own document, as its start and its length.
const PART: u8 = 7;

/// Stands for a length that follows in four bytes.
const LONG: u8 = u8::MAX;

/// Appends `value` to the cells of a row that has no document.
#[inline]
pub fn pack(out: &mut Vec<u8>, value: Value<'_>) {
    pack_beside(out, value, &[]);
}

/// Appends `value` to the cells of a row that has `document`.
#[inline(always)]
pub fn pack_beside(out: &mut Vec<u8>, value: Value<'_>, document: &[u8]) {
    let (tag, bytes) = match value {
        Value::Null => return out.extend_from_slice(&[NULL, 0]),
        Value::Integer(integer) => {
            return match i32::try_from(integer) {
                Ok(small) => pack_word::<4, 6>(out, SMALL_INTEGER, small.to_le_bytes()),
                Err(_) => pack_word::<8, 10>(out, INTEGER, integer.to_le_bytes()),
            };
        }
        Value::Real(real) => return pack_word::<8, 10>(out, REAL, real.to_le_bytes()),
        Value::Json(json) => {
            let start = json.as_ptr().addr().wrapping_sub(document.as_ptr().addr());
            if start < document.len() && start + json.len() <= document.len().min(0xffff) {
                let span = (json.len() << 16 | start) as u32;
                return pack_word::<4, 6>(out, PART, span.to_le_bytes());
            }
            (JSON, json)
        }
        Value::Text(text) => (TEXT, text),
        Value::Blob(blob) => (BLOB, blob),
    };
    if bytes.len() < usize::from(LONG) {
        out.extend_from_slice(&[tag, bytes.len() as u8]);
    } else {
        out.extend_from_slice(&[tag, LONG]);
        let length = u32::try_from(bytes.len()).expect("a value is under 4 GiB");
        out.extend_from_slice(&length.to_le_bytes());
    }
    out.extend_from_slice(bytes);
}

#[inline(always)]
fn pack_word<const N: usize, const CELL: usize>(out: &mut Vec<u8>, tag: u8, word: [u8; N]) {
    let mut cell = [tag; CELL];
    cell[1] = N as u8;
    cell[2..].copy_from_slice(&word);
    out.extend_from_slice(&cell);
}

/// Packed values, from first to last.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    pub(super) packed: &'a [u8],
    pub(super) document: &'a [u8],
}

impl<'a> Cells<'a> {
    /// Values that were packed without a document.
    #[inline]
    pub(super) fn of(packed: &'a [u8]) -> Self {
        Cells { packed, document: &[] }
    }

    #[inline(always)]
    fn split(&mut self) -> Option<(u8, &'a [u8])> {
        let (&[tag, length], mut rest) = self.packed.split_first_chunk()?;
        let mut length = usize::from(length);
        if length == usize::from(LONG) {
            std::hint::cold_path();
            let (long, after) = rest.split_first_chunk()?;
            (length, rest) = (u32::from_le_bytes(*long) as usize, after);
        }
        let bytes;
        (bytes, self.packed) = rest.split_at_checked(length)?;
        Some((tag, bytes))
    }

    /// Passes over `count` values without decoding them.
    #[inline(always)]
    pub(super) fn pass(&mut self, count: usize) {
        for _ in 0..count {
            self.split();
        }
    }

    /// The value that comes after the next `skipped`, or NULL if there is none.
    #[inline(always)]
    pub fn after(&mut self, skipped: usize) -> Value<'a> {
        self.pass(skipped);
        self.next().unwrap_or(Value::Null)
    }
}

impl<'a> Iterator for Cells<'a> {
    type Item = Value<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        let (tag, bytes) = self.split()?;
        Some(match tag {
            JSON => Value::Json(bytes),
            PART => {
                let span = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
                Value::Json(self.document.get(span & 0xffff..(span & 0xffff) + (span >> 16))?)
            }
            BLOB => Value::Blob(bytes),
            TEXT => Value::Text(bytes),
            SMALL_INTEGER => Value::Integer(i32::from_le_bytes(*bytes.first_chunk()?).into()),
            INTEGER => Value::Integer(i64::from_le_bytes(*bytes.first_chunk()?)),
            REAL => Value::Real(f64::from_le_bytes(*bytes.first_chunk()?)),
            _ => Value::Null,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_at_every_boundary_of_the_encoding() {
        let document: Vec<u8> = (0..70_000).map(|at| (at % 251) as u8).collect();
        let spans = [0..0, 0..254, 1..256, 7..300, 65_500..65_535, 65_500..65_536, 0..70_000];
        let mut values = vec![Value::Null, Value::Real(-0.5)];
        values.extend([0, -1, i32::MAX.into(), 1 << 31, i64::MIN].map(Value::Integer));
        for bytes in spans.map(|span| &document[span]) {
            values.extend([Value::Json(bytes), Value::Text(bytes), Value::Blob(bytes)]);
        }
        for document in [&document[..], &document[..200], &[]] {
            let mut packed = Vec::new();
            values.iter().for_each(|value| pack_beside(&mut packed, *value, document));
            assert!(Cells { packed: &packed, document }.eq(values.iter().copied()));
        }
    }
}
