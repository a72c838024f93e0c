//! SQL's operators: arithmetic, bits, text and logic.

use super::convert::{cast, plain_number, to_text, truth};
use super::{Affinity, Context, Value};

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
