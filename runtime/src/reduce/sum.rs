//! Sums that are exact, so that a term can be taken back without a trace.

use std::collections::BTreeMap;

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, ToPrimitive, Zero};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::apply::wrong_type;
use super::as_text;
use crate::json::{decimal, number};
use crate::schema::Violation;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactSum {
    integers: i128,
    other: Option<Box<NonIntegers>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct NonIntegers {
    float_count: isize,
    floats: Binary,
    #[serde(with = "as_text")]
    decimals: BigDecimal,
    /// How many decimal strings have each number of places. The result has the most.
    places: BTreeMap<i64, isize>,
}

/// `mantissa` times two to the `exponent`, which is never positive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Binary {
    #[serde(with = "as_text")]
    mantissa: BigInt,
    exponent: i64,
}

impl Binary {
    fn add(&mut self, mantissa: BigInt, exponent: i64) {
        if exponent < self.exponent {
            self.mantissa <<= self.exponent - exponent;
            self.exponent = exponent;
        }
        self.mantissa += mantissa << (exponent - self.exponent);
    }

    /// The nearest float, ties to even.
    fn round(&self) -> f64 {
        let magnitude = self.mantissa.magnitude();
        let dropped = magnitude.bits().saturating_sub(64);
        // Whatever is dropped can only break a tie, so one low bit stands for it.
        let inexact = magnitude.trailing_zeros().is_some_and(|zeros| zeros < dropped);
        let top = (magnitude >> dropped).to_u64().unwrap_or_default() | u64::from(inexact);
        // In two steps, since the whole power may be out of range when the result is not.
        let power = (self.exponent + dropped as i64) as i32;
        let rounded = top as f64 * 2f64.powi(power / 2) * 2f64.powi(power - power / 2);
        if self.mantissa.sign() == Sign::Minus { -rounded } else { rounded }
    }

    fn to_decimal(&self) -> BigDecimal {
        let places = -self.exponent;
        BigDecimal::new(&self.mantissa * BigInt::from(5).pow(places as u32), places).normalized()
    }
}

impl ExactSum {
    #[inline]
    pub fn add_integer(&mut self, term: i128, copies: isize) {
        self.integers += term * copies as i128;
    }

    /// Adds a finite float.
    pub fn add_float(&mut self, term: f64, copies: isize) {
        let other = self.other.get_or_insert_default();
        other.float_count += copies;
        if term != 0.0 {
            let (bits, sign) = (term.to_bits(), term.signum() as i128);
            let (biased, fraction) = ((bits >> 52 & 0x7ff) as i64, bits & ((1 << 52) - 1));
            let mantissa = fraction | u64::from(biased > 0) << 52;
            other
                .floats
                .add((sign * i128::from(mantissa) * copies as i128).into(), biased.max(1) - 1075);
        }
    }

    pub fn add_json(&mut self, term: &Value, copies: isize) -> Result<(), Violation> {
        if let Some(integer) = term.as_number().and_then(number::integer) {
            self.add_integer(integer, copies);
        } else if let Some(float) = term.as_f64() {
            self.add_float(float, copies);
        } else {
            let number = term
                .as_str()
                .and_then(decimal)
                .ok_or_else(|| wrong_type("sum", "a number", term))?;
            self.add_decimal(number, copies);
        }
        Ok(())
    }

    pub fn add_decimal(&mut self, term: BigDecimal, copies: isize) {
        let other = self.other.get_or_insert_default();
        *other.places.entry(term.fractional_digit_count().max(0)).or_default() += copies;
        other.places.retain(|_, count| *count != 0);
        other.decimals += term * BigInt::from(copies);
    }

    /// Forgets what terms that have left did to its form, so that equal sums are stored alike.
    pub fn normalize(&mut self) {
        self.other.take_if(|other| other.float_count == 0 && other.places.is_empty());
        if let Some(NonIntegers { floats, decimals, .. }) = self.other.as_deref_mut() {
            let spare = floats.exponent.unsigned_abs();
            let zeros = floats.mantissa.trailing_zeros().map_or(spare, |zeros| zeros.min(spare));
            floats.mantissa >>= zeros;
            floats.exponent += zeros.cast_signed();
            *decimals = decimals.normalized();
        }
    }

    /// The total with as many places as its longest decimal term, if it has one.
    pub fn to_decimal_text(&self) -> Option<String> {
        let other = self.other.as_ref()?;
        let mut places = *other.places.keys().next_back()?;
        let mut total = &other.decimals + BigInt::from(self.integers);
        if !other.floats.mantissa.is_zero() {
            let floats = other.floats.to_decimal();
            places = places.max(floats.fractional_digit_count());
            total += floats;
        }
        Some(total.with_scale(places).to_plain_string())
    }

    /// The total, if every term is an integer.
    #[inline]
    pub fn to_integer(&self) -> Option<i128> {
        let only_integers = self
            .other
            .as_ref()
            .is_none_or(|other| other.float_count == 0 && other.places.is_empty());
        only_integers.then_some(self.integers)
    }

    /// The total of the integers and floats, rounded once.
    pub fn to_float(&self) -> f64 {
        let mut total = self.other.as_ref().map(|other| other.floats.clone()).unwrap_or_default();
        total.add(self.integers.into(), 0);
        total.round()
    }

    /// The total as the `sum` strategy gives it: a string if any term is one, else a float if any is.
    pub fn to_json(&self) -> Result<Value, Violation> {
        let overflow = || Violation::new("is a sum too large for a 64-bit number");
        if let Some(integer) = self.to_integer() {
            return number::of_integer(integer).map(Value::Number).ok_or_else(overflow);
        }
        let float = || serde_json::Number::from_f64(self.to_float()).map(Value::Number);
        // Estuary writes the sum without the zeros that end its fraction.
        let shortest = |text: String| match text.contains('.') {
            true => text.trim_end_matches('0').trim_end_matches('.').into(),
            false => text,
        };
        self.to_decimal_text().map(shortest).map(Value::String).or_else(float).ok_or_else(overflow)
    }
}
