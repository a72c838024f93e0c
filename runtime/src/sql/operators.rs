//! SQL's operators: arithmetic, comparison and logic.

use std::cmp::Ordering;

use super::convert::{cast, numeric, plain_number, to_text, truth};
use super::{Affinity, Collation, Context, Value};
use crate::json::order;

/// Integers stay integers unless `on_integers` gives up, as it does on overflow.
#[inline(always)]
fn arithmetic<'a>(
    cx: &'a Context,
    operands: [Value<'a>; 2],
    sql: &str,
    on_integers: fn(i64, i64) -> Option<i64>,
    on_reals: fn(f64, f64) -> f64,
) -> Value<'a> {
    match operands {
        [Value::Integer(a), Value::Integer(b)] if let Some(result) = on_integers(a, b) => {
            Value::Integer(result)
        }
        [Value::Real(a), Value::Integer(b)] => Value::real(on_reals(a, b as f64)),
        _ => other_arithmetic(cx, operands, sql, on_integers, on_reals),
    }
}

#[inline(never)]
fn other_arithmetic<'a>(
    cx: &'a Context,
    operands: [Value<'a>; 2],
    sql: &str,
    on_integers: fn(i64, i64) -> Option<i64>,
    on_reals: fn(f64, f64) -> f64,
) -> Value<'a> {
    use Value::{Integer, Null, Real};
    match operands.map(plain_number) {
        [Some(Integer(a)), Some(Integer(b))] => {
            on_integers(a, b).map_or_else(|| Value::real(on_reals(a as f64, b as f64)), Integer)
        }
        [Some(Real(a)), Some(Real(b))] => Value::real(on_reals(a, b)),
        [Some(Real(a)), Some(Integer(b))] => Value::real(on_reals(a, b as f64)),
        [Some(Integer(a)), Some(Real(b))] => Value::real(on_reals(a as f64, b)),
        [Some(Null), _] | [_, Some(Null)] => Null,
        _ => cx.evaluate(sql, &operands),
    }
}

#[inline]
pub fn add<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    arithmetic(cx, [a, b], "SELECT ?1 + ?2", i64::checked_add, |a, b| a + b)
}

#[inline]
pub fn subtract<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    arithmetic(cx, [a, b], "SELECT ?1 - ?2", i64::checked_sub, |a, b| a - b)
}

#[inline]
pub fn multiply<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    arithmetic(cx, [a, b], "SELECT ?1 * ?2", i64::checked_mul, |a, b| a * b)
}

#[inline]
pub fn divide<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    arithmetic(cx, [a, b], "SELECT ?1 / ?2", i64::checked_div, |a, b| {
        if b == 0.0 { f64::NAN } else { a / b }
    })
}

#[inline]
pub fn remainder<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    match (a, b) {
        (Value::Integer(a), Value::Integer(b @ 1..)) => Value::Integer(a % b),
        _ => cx.evaluate("SELECT ?1 % ?2", &[a, b]),
    }
}

#[inline]
fn on_bits<'a>(
    cx: &'a Context,
    a: Value<'a>,
    b: Value<'a>,
    operation: fn(i64, i64) -> i64,
) -> Value<'a> {
    let [a, b] = [a, b].map(|operand| cast(cx, operand, Affinity::Integer).integer());
    a.zip(b).map_or(Value::Null, |(a, b)| Value::Integer(operation(a, b)))
}

pub fn bit_and<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    on_bits(cx, a, b, |a, b| a & b)
}

pub fn bit_or<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    on_bits(cx, a, b, |a, b| a | b)
}

pub fn bit_not<'a>(cx: &'a Context, value: Value<'a>) -> Value<'a> {
    on_bits(cx, value, Value::Integer(0), |a, _| !a)
}

pub fn shift_left<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    on_bits(cx, a, b, shift)
}

pub fn shift_right<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    on_bits(cx, a, b, |a, b| shift(a, b.saturating_neg()))
}

fn shift(value: i64, left: i64) -> i64 {
    let distance = left.unsigned_abs().min(64) as u32;
    if left < 0 { value.unbounded_shr(distance) } else { value.unbounded_shl(distance) }
}

#[inline]
pub fn concatenate<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    let Some((a, b)) = to_text(cx, a).zip(to_text(cx, b)) else { return Value::Null };
    Value::Text(cx.build(|out| [a, b].iter().for_each(|part| out.extend_from_slice(part))))
}

#[inline]
pub fn not<'a>(cx: &'a Context, value: Value<'a>) -> Value<'a> {
    truth(cx, value).map(|truth| !truth).into()
}

#[inline]
pub fn and<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    match (truth(cx, a), truth(cx, b)) {
        (Some(false), _) | (_, Some(false)) => false.into(),
        (a, b) => a.and(b).into(),
    }
}

#[inline]
pub fn or<'a>(cx: &'a Context, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    match (truth(cx, a), truth(cx, b)) {
        (Some(true), _) | (_, Some(true)) => true.into(),
        (a, b) => a.and(b).into(),
    }
}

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
