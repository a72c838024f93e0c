//! Sorting, grouping and limiting the rows of a subquery.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashSet;

use super::convert::numeric;
use super::{Collation, Context, Failure, Outcome, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SortKey {
    pub collation: Collation,
    pub descending: bool,
    pub nulls_first: bool,
}

impl SortKey {
    pub const fn ascending(collation: Collation) -> SortKey {
        SortKey { collation, descending: false, nulls_first: true }
    }

    /// Bytes that sort as `values` do under `keys`.
    pub fn encode<'a>(cx: &'a Context, keys: &[SortKey], values: &[Value<'_>]) -> &'a [u8] {
        cx.build(|out| {
            for (key, value) in keys.iter().zip(values) {
                out.push(u8::from(value.is_null() != key.nulls_first));
                let start = out.len();
                key.collation.encode(*value, out);
                if key.descending {
                    out[start..].iter_mut().for_each(|byte| *byte = !*byte);
                }
            }
        })
    }
}

/// Bytes that are equal exactly when `values` are, or NULL if any of them is, since that equals nothing.
#[inline]
pub fn match_key<'a>(cx: &'a Context, collations: &[Collation], values: &[Value<'_>]) -> Value<'a> {
    if values.iter().any(|value| value.is_null()) {
        return Value::Null;
    }
    Value::Blob(cx.build(|out| {
        // No position starts like this, so a position can stand in for a key that is NULL.
        out.push(0xff);
        collations.iter().zip(values).for_each(|(collation, value)| collation.encode(*value, out));
    }))
}

/// Sorts rows by the bytes beside them. Ties keep their order.
pub fn sort<T>(mut rows: Vec<(&[u8], T)>) -> impl Iterator<Item = T> {
    rows.sort_by_key(|(key, _)| *key);
    rows.into_iter().map(|(_, row)| row)
}

/// The groups of a `GROUP BY`, in the order of their encoded keys.
pub type Groups<'a, T> = BTreeMap<&'a [u8], T>;

/// The encoded rows that `DISTINCT` has let through.
pub type Distinct<'a> = HashSet<&'a [u8]>;

/// The places of the rows that `LIMIT count OFFSET offset` keeps.
pub fn limit<'a>(
    cx: &'a Context,
    count: Value<'a>,
    offset: Value<'a>,
) -> Outcome<'a, Range<usize>> {
    let integer = |value| numeric(cx, value).integer().ok_or(Failure("datatype mismatch"));
    let count = usize::try_from(integer(count)?).unwrap_or(usize::MAX);
    let offset = if count == 0 { 0 } else { usize::try_from(integer(offset)?).unwrap_or(0) };
    Ok(offset..offset.saturating_add(count))
}
