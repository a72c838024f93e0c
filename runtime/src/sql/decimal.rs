//! Exact decimal arithmetic, with the names and the results of SQLite's decimal extension.
//!
//! Generated code calls these functions, and SQLite is given the same ones.

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, Zero};
use rusqlite::Connection;
use rusqlite::functions::{self, FunctionFlags, WindowAggregate};
use rusqlite::types::Value as Owned;

use super::{Context, Outcome, Value};
use crate::reduce::ExactSum;

pub const SUM: &str = "decimal_sum";
pub const SCALARS: [(&str, Operation); 4] = [
    ("decimal_add", add),
    ("decimal_cmp", compare),
    ("decimal_mul", multiply),
    ("decimal_sub", subtract),
];

/// A greater exponent counts as this one, so that a short text cannot fill memory with zeros.
const MAX_EXPONENT: i64 = 100_000;

type Operation = fn(BigDecimal, BigDecimal) -> Owned;

/// As in the extension, it passes over any character that has no place in a number.
fn parse(text: &[u8]) -> BigDecimal {
    let text = text.trim_ascii_start();
    let (digits, exponent) =
        text.split_at(text.iter().take_while(|byte| !b"eE".contains(byte)).count());
    let values = |part: &[u8]| {
        Vec::from_iter(part.iter().filter(|byte| byte.is_ascii_digit()).map(|byte| byte - b'0'))
    };
    let places = digits
        .iter()
        .rposition(|byte| *byte == b'.')
        .map_or(0, |point| values(&digits[point..]).len());
    let power = values(exponent)
        .into_iter()
        .fold(0, |all, digit| MAX_EXPONENT.min(all * 10 + i64::from(digit)));
    let scale = places as i64 + if exponent.get(1) == Some(&b'-') { power } else { -power };
    let sign = if text.starts_with(b"-") { Sign::Minus } else { Sign::Plus };
    let whole = BigInt::from_radix_be(sign, &values(digits), 10).expect("each is a decimal digit");
    BigDecimal::new(whole, scale).with_scale(scale.max(0))
}

/// A float counts as the shortest decimal that reads back as it.
fn of(value: Value<'_>) -> Option<BigDecimal> {
    match value {
        Value::Integer(integer) => Some(integer.into()),
        Value::Real(real) => Some(parse(format!("{real:?}").as_bytes())),
        other => other.bytes().map(parse),
    }
}

fn with_places(number: &BigDecimal, places: i64) -> Owned {
    Owned::Text(number.with_scale(places).to_plain_string())
}

fn add(a: BigDecimal, b: BigDecimal) -> Owned {
    let places = a.fractional_digit_count().max(b.fractional_digit_count());
    with_places(&(a + b), places)
}

fn subtract(a: BigDecimal, b: BigDecimal) -> Owned {
    add(a, -b)
}

/// Zeros at the end are dropped, down to the places of the shorter factor.
fn multiply(a: BigDecimal, b: BigDecimal) -> Owned {
    let fewest = a.fractional_digit_count().min(b.fractional_digit_count());
    let product = (a * b).normalized();
    let own = if product.is_zero() { 0 } else { product.fractional_digit_count() };
    with_places(&product, own.max(fewest))
}

fn compare(a: BigDecimal, b: BigDecimal) -> Owned {
    Owned::Integer(a.cmp(&b) as i64)
}

fn apply(operation: Operation, [a, b]: [Value<'_>; 2]) -> Owned {
    of(a).zip(of(b)).map_or(Owned::Null, |(a, b)| operation(a, b))
}

macro_rules! native {
    ($($name:ident: $operation:ident,)*) => {$(
        pub fn $name<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
            Ok(cx.keep((&apply($operation, [arguments[0], arguments[1]])).into()))
        }
    )*};
}

native! {
    decimal_add: add,
    decimal_cmp: compare,
    decimal_mul: multiply,
    decimal_sub: subtract,
}

/// NULL counts as zero, so the sum is NULL only if there are no rows.
pub fn add_term(sum: &mut ExactSum, term: Value<'_>, copies: isize) {
    sum.add_decimal(of(term).unwrap_or_default(), copies);
}

/// `decimal_sum`.
struct Summing;

impl functions::Aggregate<ExactSum, Option<String>> for Summing {
    fn init(&self, _: &mut functions::Context<'_>) -> rusqlite::Result<ExactSum> {
        Ok(Default::default())
    }

    fn step(
        &self,
        call: &mut functions::Context<'_>,
        state: &mut ExactSum,
    ) -> rusqlite::Result<()> {
        add_term(state, call.get_raw(0).into(), 1);
        Ok(())
    }

    fn finalize(
        &self,
        _: &mut functions::Context<'_>,
        mut state: Option<ExactSum>,
    ) -> rusqlite::Result<Option<String>> {
        self.value(state.as_mut())
    }
}

impl WindowAggregate<ExactSum, Option<String>> for Summing {
    fn value(&self, state: Option<&mut ExactSum>) -> rusqlite::Result<Option<String>> {
        Ok(state.and_then(|sum| sum.to_decimal_text()))
    }

    fn inverse(
        &self,
        call: &mut functions::Context<'_>,
        state: &mut ExactSum,
    ) -> rusqlite::Result<()> {
        add_term(state, call.get_raw(0).into(), -1);
        Ok(())
    }
}

pub fn register(connection: &mut Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8
        | FunctionFlags::SQLITE_DETERMINISTIC
        | FunctionFlags::SQLITE_INNOCUOUS;
    for (name, operation) in SCALARS {
        connection.create_scalar_function(name, 2, flags, move |call| {
            Ok(apply(operation, [0, 1].map(|index| call.get_raw(index).into())))
        })?;
    }
    connection.create_window_function(SUM, 1, flags, Summing)
}

#[cfg(test)]
mod tests {
    use crate::lambda::sandbox::open_database;

    #[test]
    fn results_are_exact_and_keep_their_places() {
        let connection = open_database().unwrap();
        for (sql, expected) in [
            ("decimal_add('0.10', 0.2)", "0.30"),
            ("decimal_add('12345678901234567890.12', 1)", "12345678901234567891.12"),
            ("decimal_sub('1.5e2', '150.00')", "0.00"),
            ("decimal_sub(' -1,000', '25e-3')", "-1000.025"),
            ("decimal_mul('1.50', '2.000')", "3.00"),
            ("decimal_mul('19.99', '0.075')", "1.49925"),
            ("decimal_mul('0.00', '10')", "0"),
            ("decimal_mul(100, 10)", "1000"),
            (
                "decimal_cmp('1.0', 1) || decimal_cmp('-2', '-1.9') || decimal_cmp('10', '9')",
                "0-11",
            ),
            ("typeof(decimal_add(NULL, 1))", "null"),
            ("decimal_sum(value) FROM json_each('[\"0.10\", null, 2, 0.125]')", "2.225"),
            ("decimal_sum(value) FROM json_each('[null]')", "0"),
            ("typeof(decimal_sum(value)) FROM json_each('[]')", "null"),
        ] {
            let found: String =
                connection.query_row(&format!("SELECT {sql}"), [], |row| row.get(0)).unwrap();
            assert_eq!(found, expected, "{sql}");
        }
    }
}
