//! The order of JSON values: null, false, true, numbers, strings, arrays, objects.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use super::{block, text};

pub fn compare(left: &Value, right: &Value) -> Ordering {
    let rank = |value: &Value| match value {
        Value::Null => 0,
        Value::Bool(truth) => 1 + u8::from(*truth),
        Value::Number(_) => 3,
        Value::String(_) => 4,
        Value::Array(_) => 5,
        Value::Object(_) => 6,
    };
    match (left, right) {
        (Value::Number(a), Value::Number(b)) => compare_numbers(a, b),
        (Value::String(a), Value::String(b)) => a.cmp(b),
        (Value::Array(a), Value::Array(b)) => {
            first_difference(a.iter().zip(b).map(|(a, b)| compare(a, b)))
                .then(a.len().cmp(&b.len()))
        }
        (Value::Object(a), Value::Object(b)) => {
            let members =
                a.iter().zip(b).map(|(a, b)| a.0.cmp(b.0).then_with(|| compare(a.1, b.1)));
            first_difference(members).then(a.len().cmp(&b.len()))
        }
        _ => rank(left).cmp(&rank(right)),
    }
}

pub fn first_difference(mut orders: impl Iterator<Item = Ordering>) -> Ordering {
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

pub fn compare_numbers(left: &Number, right: &Number) -> Ordering {
    number_rank(left).cmp(&number_rank(right))
}

fn number_rank(number: &Number) -> (u64, u16) {
    match super::number::integer(number) {
        Some(integer) => integer_rank(integer),
        None => float_rank(number.as_f64().unwrap_or_default()),
    }
}

/// The nearest float, then the distance from it, which is at most 1024 for 64 bits.
#[inline]
pub fn integer_rank(integer: i128) -> (u64, u16) {
    if let Ok(small) = i32::try_from(integer) {
        return float_rank(small.into());
    }
    let nearest = integer as f64;
    (float_rank(nearest).0, (integer - nearest as i128 + 0x8000) as u16)
}

#[inline]
pub fn float_rank(float: f64) -> (u64, u16) {
    // Adding zero turns -0.0 into 0.0.
    let bits = (float + 0.0).to_bits();
    (if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }, 0x8000)
}

/// Appends bytes that sort as canonical `value` does. No encoding is a prefix of another.
pub fn encode(value: &[u8], out: &mut Vec<u8>) {
    match value[0] {
        b'n' => out.push(1),
        b'f' => out.push(2),
        b't' => out.push(3),
        b'"' => {
            out.push(5);
            encode_bytes(&text::unescape(value).unwrap_or_default(), out);
        }
        // An object's items alternate between labels and values, which is just how it sorts.
        bracket @ (b'[' | b'{') => {
            out.push(if bracket == b'[' { 6 } else { 7 });
            text::items(value).for_each(|item| encode(item, out));
            out.push(0);
        }
        _ => {
            let rank = match small_integer(value) {
                Some(integer) => integer_rank(integer.into()),
                None => super::to_value(value).as_number().map(number_rank).unwrap_or_default(),
            };
            out.push(4);
            encode_rank(rank, out);
        }
    }
}

#[inline]
pub fn encode_rank((nearest, distance): (u64, u16), out: &mut Vec<u8>) {
    out.extend_from_slice(&nearest.to_be_bytes());
    out.extend_from_slice(&distance.to_be_bytes());
}

/// Appends bytes that sort as `bytes` do, and mark their own end.
pub fn encode_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    if block::contains(bytes, 0) {
        bytes
            .iter()
            .for_each(|byte| out.extend([*byte].into_iter().chain((*byte == 0).then_some(0xff))));
    } else {
        out.extend_from_slice(bytes);
    }
    out.extend_from_slice(&[0, 1]);
}

/// The value of an optional minus and 1 to 18 digits.
#[inline]
pub fn small_integer(text: &[u8]) -> Option<i64> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let magnitude = digits.iter().try_fold(0, |total, digit| {
        digit.is_ascii_digit().then(|| total * 10 + i64::from(digit - b'0'))
    })?;
    Some(if digits.len() < text.len() { -magnitude } else { magnitude })
}
