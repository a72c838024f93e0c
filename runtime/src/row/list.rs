//! A list of rows as one value. Each row follows its length, and its first slot is only for sorting.

use smallvec::SmallVec;

use super::{Row, pack};
use crate::sql::{Context, Value};

pub fn push_listed(list: &mut Vec<u8>, row: &[u8]) {
    list.extend_from_slice(&(row.len() as u32).to_le_bytes());
    list.extend_from_slice(row);
}

/// The list of one row. Its bytes are equal only for values that are the very same.
pub fn list_of<'a>(cx: &'a Context, values: &[Value<'_>]) -> Value<'a> {
    let slots: SmallVec<[_; 8]> = [Value::Null].into_iter().chain(values.iter().copied()).collect();
    let row = cx.build(|out| pack(out, &slots, &[]));
    Value::Blob(cx.build(|list| push_listed(list, row)))
}

/// The rows of a list, each of `N` values. NULL has none.
#[inline]
pub fn unpack<const N: usize>(list: Value<'_>) -> impl Iterator<Item = [Value<'_>; N]> {
    let mut rest = list.bytes().unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, rows) = rest.split_first_chunk()?;
        let row;
        (row, rest) = rows.split_at(u32::from_le_bytes(*length) as usize);
        Some(std::array::from_fn(|index| Row::of(row).get(1 + index)))
    })
}
