//! How SQL compares values: by affinity, and then by collation.

use std::cmp::Ordering;

use super::convert::{cast, numeric};
use super::{Affinity, Collation, Context, Value};
use crate::json::order;

/// How the operands of a comparison are converted, and how text is ordered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rules {
    /// `Blob` converts nothing.
    pub affinity: Affinity,
    pub collation: Collation,
}

impl Rules {
    pub const PLAIN: Rules = Rules { affinity: Affinity::Blob, collation: Collation::Binary };
    pub const TEXT: Rules = Rules { affinity: Affinity::Text, collation: Collation::Binary };
    pub const NUMERIC: Rules = Rules { affinity: Affinity::Numeric, collation: Collation::Binary };

    #[must_use]
    pub const fn collate(self, collation: Collation) -> Rules {
        Rules { collation, ..self }
    }

    /// The order of two values, NULL first.
    #[inline]
    pub fn order<'a>(self, cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Ordering {
        let has_text = a.text().is_some() || b.text().is_some();
        let convert = |value: Value<'a>| match (self.affinity, value) {
            (Affinity::Text, Value::Integer(_) | Value::Real(_)) if has_text => {
                cast(cx, value, Affinity::Text)
            }
            (affinity, Value::Text(_) | Value::Json(_)) if affinity.is_numeric() => {
                numeric(cx, value)
            }
            _ => value,
        };
        self.collation.order(convert(a), convert(b))
    }

    /// The outcome of `=`, `<` and the like: whether the order passes `test`, or NULL.
    #[inline(always)]
    pub fn compare<'a>(
        self,
        cx: &'a Context,
        a: Value<'a>,
        test: fn(Ordering) -> bool,
        b: Value<'a>,
    ) -> Value<'a> {
        let is_bytewise = !self.affinity.is_numeric() && self.collation == Collation::Binary;
        match (a, b) {
            (Value::Null, _) | (_, Value::Null) => Value::Null,
            (Value::Integer(a), Value::Integer(b)) => test(a.cmp(&b)).into(),
            (Value::Text(a), Value::Text(b)) if is_bytewise => test(a.cmp(b)).into(),
            _ => test(self.order(cx, a, b)).into(),
        }
    }

    /// `a IS b`.
    #[inline]
    pub fn is<'a>(self, cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
        self.order(cx, a, b).is_eq().into()
    }
}

impl Collation {
    /// The order of two values as they are: NULL, numbers, text, blobs.
    #[inline]
    pub fn order(self, a: Value<'_>, b: Value<'_>) -> Ordering {
        use Value::{Blob, Integer, Json, Null, Real, Text};
        let class = |value| match value {
            Null => 0,
            Integer(_) | Real(_) => 1,
            Text(_) | Json(_) => 2,
            Blob(_) => 3,
        };
        match (a, b) {
            (Integer(a), Integer(b)) => a.cmp(&b),
            (Integer(_) | Real(_), Integer(_) | Real(_)) => rank(a).cmp(&rank(b)),
            (Text(a) | Json(a), Text(b) | Json(b)) => match self {
                Collation::Binary => a.cmp(b),
                Collation::RTrim => without_trailing_spaces(a).cmp(without_trailing_spaces(b)),
                Collation::NoCase => folded(a).cmp(folded(b)),
            },
            (Blob(a), Blob(b)) => a.cmp(b),
            _ => class(a).cmp(&class(b)),
        }
    }

    /// Appends bytes that sort as `value` does, and are equal for equal values.
    #[inline]
    pub fn encode(self, value: Value<'_>, out: &mut Vec<u8>) {
        match value {
            Value::Null => out.push(0),
            Value::Integer(_) | Value::Real(_) => {
                out.push(1);
                order::encode_rank(rank(value), out);
            }
            Value::Text(text) | Value::Json(text) => {
                out.push(2);
                match self {
                    Collation::Binary => order::encode_bytes(text, out),
                    Collation::RTrim => order::encode_bytes(without_trailing_spaces(text), out),
                    Collation::NoCase => {
                        order::encode_bytes(&folded(text).collect::<Vec<_>>(), out)
                    }
                }
            }
            Value::Blob(blob) => {
                out.push(3);
                order::encode_bytes(blob, out);
            }
        }
    }
}

#[inline]
fn rank(number: Value<'_>) -> (u64, u16) {
    match number {
        Value::Real(real) => order::float_rank(real),
        _ => order::integer_rank(number.integer().unwrap_or_default().into()),
    }
}

fn without_trailing_spaces(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| *byte != b' ').map_or(0, |last| last + 1)]
}

/// Text as NOCASE sees it: ASCII in lower case, and past a NUL only its length.
fn folded(text: &[u8]) -> impl Iterator<Item = u8> {
    text.iter().scan(false, |ended, byte| {
        *ended |= *byte == 0;
        Some(if *ended { 0 } else { byte.to_ascii_lowercase() })
    })
}

pub fn null_if<'a>(collation: Collation, arguments: &[Value<'a>]) -> Value<'a> {
    if collation.order(arguments[0], arguments[1]).is_eq() { Value::Null } else { arguments[0] }
}

/// The scalar `min`. Of equal values, the last.
pub fn least<'a>(collation: Collation, arguments: &[Value<'a>]) -> Value<'a> {
    arguments.iter().rev().copied().min_by(|a, b| collation.order(*a, *b)).unwrap_or(Value::Null)
}

/// The scalar `max`. Of equal values, the first.
pub fn greatest<'a>(collation: Collation, arguments: &[Value<'a>]) -> Value<'a> {
    let greatest = arguments.iter().rev().copied().max_by(|a, b| collation.order(*a, *b));
    greatest.filter(|_| !arguments.contains(&Value::Null)).unwrap_or(Value::Null)
}
