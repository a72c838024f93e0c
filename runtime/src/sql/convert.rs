//! Conversions between storage classes: casts, affinity and truth.

use super::{Affinity, Context, Value};
use crate::json::order::small_integer;

/// The value of `-12.34` and the like. With up to 15 digits, one division rounds correctly.
#[inline]
pub(super) fn plain_decimal(text: &[u8]) -> Option<f64> {
    const POWERS: [f64; 16] =
        [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    if unsigned.len() > 15 || !unsigned.first()?.is_ascii_digit() {
        return None;
    }
    let (mut digits, mut places) = (0u64, None);
    for (index, byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if places.is_none() => places = Some(unsigned.len() - index - 1),
            _ => return None,
        }
    }
    let magnitude = digits as f64 / POWERS[places.unwrap_or(0)];
    Some(if unsigned.len() < text.len() { -magnitude } else { magnitude })
}

/// A number, or text that is plainly one, as arithmetic reads it.
#[inline]
pub(super) fn plain_number(value: Value<'_>) -> Option<Value<'static>> {
    match value {
        Value::Null => Some(Value::Null),
        Value::Integer(integer) => Some(Value::Integer(integer)),
        Value::Real(real) => Some(Value::Real(real)),
        Value::Text(text) | Value::Json(text) | Value::Blob(text) => number_in(text),
    }
}

#[inline]
pub(super) fn number_in(text: &[u8]) -> Option<Value<'static>> {
    match small_integer(text) {
        // `-0` keeps its sign in some of SQLite's conversions.
        Some(0) if text[0] == b'-' => None,
        Some(integer) => Some(Value::Integer(integer)),
        None => plain_decimal(text).map(Value::Real),
    }
}

/// The text of any value but NULL.
#[inline]
pub(super) fn to_text<'a>(cx: &'a Context, value: Value<'a>) -> Option<&'a [u8]> {
    match value {
        Value::Integer(integer) => Some(integer_text(cx, integer)),
        Value::Real(real) => Some(real_text(cx, real)),
        _ => value.bytes(),
    }
}

pub(crate) fn integer_text(cx: &Context, integer: i64) -> &[u8] {
    cx.arena.alloc(itoa::Buffer::new()).format(integer).as_bytes()
}

/// SQLite prints 17 digits, unless a run of zeros or nines shows that fewer will do. For a short
/// decimal that run is certain, except when it starts with 9 and the float is at its coarsest.
fn real_text(cx: &Context, real: f64) -> &[u8] {
    if (1e-4..1e12).contains(&real.abs()) {
        let text = cx.build(|out| crate::json::write(out, &real));
        if text.len() <= 12 && text.iter().find(|byte| matches!(byte, b'1'..=b'9')) != Some(&b'9') {
            return text;
        }
    }
    cx.evaluate("SELECT CAST(?1 AS TEXT)", &[Value::Real(real)]).bytes().unwrap_or_default()
}

#[inline]
pub fn cast<'a>(cx: &'a Context, value: Value<'a>, to: Affinity) -> Value<'a> {
    match (to, value) {
        (_, Value::Null)
        | (Affinity::Text, Value::Json(_))
        | (Affinity::Integer | Affinity::Numeric, Value::Integer(_))
        | (Affinity::Real | Affinity::Numeric, Value::Real(_)) => value,
        (Affinity::Integer, Value::Real(real)) => Value::Integer(real as i64),
        (Affinity::Real, Value::Integer(integer)) => Value::Real(integer as f64),
        (Affinity::Text, _) => to_text(cx, value).map_or(Value::Null, Value::Text),
        (Affinity::Blob, _) => to_text(cx, value).map_or(Value::Null, Value::Blob),
        (_, Value::Text(text) | Value::Json(text) | Value::Blob(text)) => cast_text(cx, text, to),
    }
}

fn cast_text<'a>(cx: &'a Context, text: &'a [u8], to: Affinity) -> Value<'a> {
    let (plain, sql) = match to {
        Affinity::Real => (plain_decimal(text).map(Value::Real), "SELECT CAST(?1 AS REAL)"),
        Affinity::Integer => {
            (small_integer(text).map(Value::Integer), "SELECT CAST(?1 AS INTEGER)")
        }
        _ => (
            number_in(text).filter(|number| number.integer().is_some()),
            "SELECT CAST(?1 AS NUMERIC)",
        ),
    };
    plain.unwrap_or_else(|| cx.evaluate(sql, &[Value::Text(text)]))
}

/// The value that a column of this affinity stores.
#[inline]
pub fn store<'a>(cx: &'a Context, value: Value<'a>, affinity: Affinity) -> Value<'a> {
    match (affinity, value.plain()) {
        (Affinity::Text, number @ (Value::Integer(_) | Value::Real(_))) => {
            cast(cx, number, Affinity::Text)
        }
        (Affinity::Blob | Affinity::Text, stored)
        | (_, stored @ (Value::Null | Value::Blob(_))) => stored,
        (Affinity::Real, value) => match numeric(cx, value) {
            Value::Integer(integer) => Value::Real(integer as f64),
            other => other,
        },
        (_, value) => numeric(cx, value),
    }
}

/// Applies numeric affinity.
#[inline]
pub(super) fn numeric<'a>(cx: &'a Context, value: Value<'a>) -> Value<'a> {
    let by_sqlite = || {
        cx.evaluate("REPLACE INTO stored (rowid, value) VALUES (1, ?1) RETURNING value", &[value])
    };
    match value {
        Value::Null | Value::Integer(_) | Value::Blob(_) => value,
        Value::Text(text) | Value::Json(text) if is_plainly_not_a_number(text) => value,
        _ => match plain_number(value) {
            Some(Value::Real(real)) if real.fract() != 0.0 => Value::Real(real),
            Some(Value::Real(real)) if real.abs() < 1e15 && real.to_bits() != (-0f64).to_bits() => {
                Value::Integer(real as i64)
            }
            Some(integer @ Value::Integer(_)) => integer,
            _ => by_sqlite(),
        },
    }
}

#[inline]
fn is_plainly_not_a_number(text: &[u8]) -> bool {
    let mut previous = b' ';
    for &byte in text {
        match byte {
            // SQLite stops reading at a NUL.
            0 => return false,
            b'-' if previous.is_ascii_digit() => return true,
            b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E' | b' ' | b'\t'..=b'\r' => {
                previous = byte
            }
            _ => return true,
        }
    }
    text.is_empty()
}

#[inline]
pub fn truth(cx: &Context, value: Value<'_>) -> Option<bool> {
    match value {
        Value::Null => None,
        Value::Integer(integer) => Some(integer != 0),
        _ => Some(cast(cx, value, Affinity::Real) != Value::Real(0.0)),
    }
}

#[inline]
pub fn is_true(cx: &Context, value: Value<'_>) -> bool {
    truth(cx, value) == Some(true)
}

#[inline]
pub fn is_false(cx: &Context, value: Value<'_>) -> bool {
    truth(cx, value) == Some(false)
}
