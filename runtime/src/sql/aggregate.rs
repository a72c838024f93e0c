//! SQL's aggregate functions, over rows that are given once and in order.

use super::convert::{plain_number, to_text};
use super::json::{any_element, container};
use super::{Collation, Context, Distinct, Failure, Outcome, Value, decimal};
use crate::reduce::ExactSum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Aggregate {
    /// With no argument, `count(*)`.
    Count,
    Sum,
    Total,
    Average,
    DecimalSum,
    Min(Collation),
    Max(Collation),
    GroupConcat,
    JsonArray,
    JsonObject,
    /// A column that is neither grouped nor aggregated, which SQLite takes from the first row.
    First,
}

pub struct Accumulator<'a> {
    function: Aggregate,
    count: i64,
    sum: Sum,
    decimals: ExactSum,
    kept: Value<'a>,
    parts: Vec<&'a [u8]>,
    distinct: Option<(Collation, Distinct<'a>)>,
}

impl<'a> Accumulator<'a> {
    #[inline]
    pub fn new(function: Aggregate) -> Self {
        Accumulator {
            function,
            count: 0,
            sum: Sum::default(),
            decimals: ExactSum::default(),
            kept: Value::Null,
            parts: Vec::new(),
            distinct: None,
        }
    }

    /// Makes it take each value once.
    #[must_use]
    pub fn distinct(self, collation: Collation) -> Self {
        Accumulator { distinct: Some((collation, Distinct::default())), ..self }
    }

    #[inline]
    pub fn step(&mut self, cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a, ()> {
        let value = arguments.first().copied().unwrap_or(Value::Integer(1));
        if let Some((collation, seen)) = &mut self.distinct
            && !seen.insert(cx.build(|out| collation.encode(value, out)))
        {
            return Ok(());
        }
        let first = self.count == 0;
        match self.function {
            Aggregate::First if first => self.kept = value,
            Aggregate::First => {}
            Aggregate::JsonArray => self.parts.push(any_element(cx, value)?),
            Aggregate::DecimalSum => decimal::add_term(&mut self.decimals, value, 1),
            _ if value.is_null() => return Ok(()),
            Aggregate::Count => {}
            Aggregate::Sum | Aggregate::Total | Aggregate::Average => {
                self.sum.add(summand(cx, value))
            }
            Aggregate::Min(collation) if first || collation.order(value, self.kept).is_lt() => {
                self.kept = value
            }
            Aggregate::Max(collation) if first || collation.order(value, self.kept).is_gt() => {
                self.kept = value
            }
            Aggregate::Min(_) | Aggregate::Max(_) => {}
            Aggregate::GroupConcat => {
                let separator =
                    arguments.get(1).map_or(Some(&b","[..]), |separator| to_text(cx, *separator));
                self.parts
                    .extend(separator.filter(|_| !first).into_iter().chain(to_text(cx, value)));
            }
            Aggregate::JsonObject => {
                let name = to_text(cx, value).and_then(|name| name.split(|byte| *byte == 0).next());
                self.parts.extend([
                    any_element(cx, Value::Text(name.unwrap_or_default()))?,
                    any_element(cx, arguments[1])?,
                ]);
            }
        }
        self.count += 1;
        Ok(())
    }

    #[inline]
    pub fn finish(&self, cx: &'a Context) -> Outcome<'a> {
        Ok(match self.function {
            Aggregate::Count => Value::Integer(self.count),
            Aggregate::Total => Value::real(self.sum.to_real()),
            Aggregate::JsonArray => Value::Json(container(cx, *b"[]", &self.parts)),
            Aggregate::JsonObject => Value::Json(container(cx, *b"{}", &self.parts)),
            _ if self.count == 0 => Value::Null,
            Aggregate::Sum if self.sum.overflowed => return summed(OVERFLOW),
            Aggregate::Sum if self.sum.real.is_none() => Value::Integer(self.sum.integer),
            Aggregate::Sum => Value::real(self.sum.to_real()),
            Aggregate::Average => Value::real(self.sum.to_real() / self.count as f64),
            Aggregate::DecimalSum => self
                .decimals
                .to_decimal_text()
                .map(|text| Value::Text(cx.copy(text.as_bytes())))
                .into(),
            Aggregate::GroupConcat => Value::Text(cx.copy(&self.parts.concat())),
            Aggregate::Min(_) | Aggregate::Max(_) | Aggregate::First => self.kept,
        })
    }
}

/// What an operator gives for a sum of integers that does not fit. It fails only where it is used.
pub const OVERFLOW: Value<'static> = Value::Blob(&[]);

#[inline]
pub fn summed(sum: Value<'_>) -> Outcome<'_> {
    if let Value::Blob(_) = sum { Err(Failure("integer overflow")) } else { Ok(sum) }
}

/// The number that `sum` adds for a value.
#[inline]
pub fn summand<'a>(cx: &'a Context, value: Value<'a>) -> Value<'a> {
    let plain = plain_number(value).filter(|_| !matches!(value, Value::Blob(_)));
    plain.unwrap_or_else(|| cx.evaluate("SELECT sum(?1)", &[value]))
}

/// An integer until a term is not one, and then a compensated float sum, as in SQLite.
#[derive(Default)]
struct Sum {
    integer: i64,
    /// The sum, and the rounding error that it has lost.
    real: Option<(f64, f64)>,
    overflowed: bool,
}

impl Sum {
    #[inline]
    fn add(&mut self, term: Value<'_>) {
        match term {
            Value::Integer(term)
                if self.real.is_none()
                    && let Some(sum) = self.integer.checked_add(term) =>
            {
                self.integer = sum
            }
            Value::Integer(term) => {
                self.overflowed |= self.real.is_none();
                let (high, low) = split(term);
                self.add_real(high);
                self.add_real(low);
            }
            Value::Real(term) => {
                self.overflowed = false;
                self.add_real(term);
            }
            _ => {}
        }
    }

    fn add_real(&mut self, term: f64) {
        let (sum, error) = self.real.unwrap_or_else(|| split(self.integer));
        let next = sum + term;
        let lost = if sum.abs() > term.abs() { (sum - next) + term } else { (term - next) + sum };
        self.real = Some((next, error + lost));
    }

    fn to_real(&self) -> f64 {
        self.real.map_or(
            self.integer as f64,
            |(sum, error)| if error.is_finite() { sum + error } else { sum },
        )
    }
}

/// An integer as two floats that hold it exactly.
fn split(integer: i64) -> (f64, f64) {
    let low = if integer.unsigned_abs() < 1 << 52 { 0 } else { integer % 16384 };
    ((integer - low) as f64, low as f64)
}
