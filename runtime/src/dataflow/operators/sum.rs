//! Sums from which a term can be taken back: the schema's, and SQL's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::counts::count;
use crate::error::Result;
use crate::json::{self, order};
use crate::reduce::ExactSum;
use crate::schema::Violation;
use crate::sql::{Aggregate, Context, OVERFLOW, Value, decimal, integer_text};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sum {
    exact: ExactSum,
    terms: isize,
    /// Terms such as null and "NaN", which cannot be added.
    unusable: BTreeMap<Vec<u8>, isize>,
    /// The bytewise sum of the terms whose spelling adding would change. Once a single term is
    /// left, this is its text.
    #[serde(with = "serde_bytes")]
    spelling: Vec<u8>,
}

impl Sum {
    #[inline]
    pub fn update(&mut self, term: &[u8], diff: isize) {
        self.terms += diff;
        if let Some(integer) = order::small_integer(term) {
            return self.exact.add_integer(integer.into(), diff);
        }
        if self.exact.add_json(&json::to_value(term), diff).is_err() {
            count(&mut self.unusable, term.to_vec(), diff);
        }
        self.spelling.resize(self.spelling.len().max(term.len()), 0);
        for (total, byte) in self.spelling.iter_mut().zip(term) {
            *total = total.wrapping_add(byte.wrapping_mul(diff as u8));
        }
    }

    pub fn result<'a>(&'a self, cx: &'a Context) -> Result<Value<'a>, Violation> {
        // Once one term is left, the bytes past its end have all returned to zero.
        let lone = &self.spelling[..self.spelling.iter().take_while(|byte| **byte != 0).count()];
        Ok(match self.terms {
            0 => Value::Null,
            1 if !lone.is_empty() => Value::Json(lone),
            _ => {
                if let Some(term) = self.unusable.keys().next() {
                    ExactSum::default().add_json(&json::to_value(term), 1)?;
                }

                if let Some(Ok(integer)) = self.exact.to_integer().map(i64::try_from) {
                    return Ok(Value::Json(integer_text(cx, integer)));
                }
                let total = self.exact.to_json()?;
                Value::Json(cx.build(|out| json::write(out, &total)))
            }
        })
    }
}

/// SQL's sum, from which a term can be taken back.
#[derive(Default, Serialize, Deserialize)]
pub struct SqlSum {
    exact: ExactSum,
    terms: isize,
    /// How many terms are plus infinity, and how many minus.
    infinities: [isize; 2],
}

impl SqlSum {
    /// Adds copies of what is not NULL to a count or a sum. It is a number, unless the sum is decimal.
    #[inline]
    pub fn update_as(&mut self, function: Aggregate, term: Value<'_>, diff: isize) {
        match function {
            Aggregate::Count => self.terms += diff,
            Aggregate::DecimalSum => decimal::add_term(&mut self.exact, term, diff),
            _ => self.update(term, diff),
        }
    }

    /// What `function` gives for its terms, or [`OVERFLOW`].
    #[inline]
    pub fn result<'a>(&self, function: Aggregate, cx: &'a Context) -> Value<'a> {
        match function {
            Aggregate::Count => Value::Integer(self.terms as i64),
            Aggregate::DecimalSum => self
                .exact
                .to_decimal_text()
                .map(|text| Value::Text(cx.copy(text.as_bytes())))
                .into(),
            Aggregate::Total => self.to_real(1),
            _ if self.terms == 0 => Value::Null,
            Aggregate::Average => self.to_real(self.terms),
            _ => self.to_integer().map_or_else(
                |real| real,
                |total| total.try_into().map_or(OVERFLOW, Value::Integer),
            ),
        }
    }

    pub fn normalize(&mut self) {
        self.exact.normalize();
    }

    #[inline]
    pub fn update(&mut self, term: Value<'_>, diff: isize) {
        match term {
            Value::Integer(integer) => self.exact.add_integer(integer.into(), diff),
            Value::Real(real) if real.is_finite() => self.exact.add_float(real, diff),
            Value::Real(infinite) => self.infinities[usize::from(infinite < 0.0)] += diff,
            _ => return,
        }
        self.terms += diff;
    }

    fn to_real(&self, divisor: isize) -> Value<'static> {
        match self.infinities.map(|count| count > 0) {
            [true, true] => Value::Null,
            [true, false] => Value::Real(f64::INFINITY),
            [false, true] => Value::Real(f64::NEG_INFINITY),
            [false, false] => Value::Real(self.exact.to_float() / divisor as f64),
        }
    }

    /// The total as an integer if every term is one, or else `Err` of it as a float.
    #[inline]
    fn to_integer(&self) -> Result<i128, Value<'static>> {
        self.exact.to_integer().filter(|_| self.infinities == [0, 0]).ok_or_else(|| self.to_real(1))
    }

    /// The total as `+` gives it, which turns to a float rather than overflow.
    pub fn added(&self) -> Value<'static> {
        self.to_integer()
            .and_then(|total| total.try_into().map_err(|_| self.to_real(1)))
            .map_or_else(|real| real, Value::Integer)
    }
}
