//! JSON numbers: 64-bit integers, floats, and *long* numbers, which neither can hold.
//!
//! A long number keeps its digits while it is only carried. Arithmetic takes the nearest float.

use bigdecimal::{BigDecimal, ToPrimitive};
use serde_json::{Number, Value};

/// The most digits that a program needs to write a float.
const FLOAT_DIGITS: usize = 17;

/// The value of a number that is written without a point or an exponent, and fits in 64 bits.
pub fn integer(number: &Number) -> Option<i128> {
    number.as_i64().map(i128::from).or_else(|| number.as_u64().map(i128::from))
}

/// The number that `integer` is, if it fits in 64 bits.
pub fn of_integer(integer: i128) -> Option<Number> {
    let signed = i64::try_from(integer).map(Number::from);
    signed.or_else(|_| u64::try_from(integer).map(Number::from)).ok()
}

/// The integer that a number such as `500.0` or `1e3` equals, if that fits in 64 bits.
pub fn whole(number: &Number) -> Option<Number> {
    let float = number.as_f64().filter(|float| float.fract() == 0.0)?;
    let is_inexact = float.abs() >= 2f64.powi(53) && number.as_str().len() < 64;
    let written = is_inexact.then(|| number.as_str().parse::<BigDecimal>().ok()).flatten();
    of_integer(written.map_or(Some(float as i128), |written| written.to_i128())?)
}

/// The nearest float, in its shortest form. `None` if the number is beyond a float's range.
pub fn nearest_float(number: &Number) -> Option<Number> {
    Number::from_f64(number.as_f64()?)
}

/// The one way in which `number` is written. `None` if it is beyond a float's range.
pub fn canonical(number: &Number) -> Option<Number> {
    match integer(number) {
        // An integer would lose the sign.
        Some(0) if number.as_str() == "-0" => nearest_float(number),
        Some(integer) => of_integer(integer),
        None if is_long(number) => Some(number.clone()),
        None => nearest_float(number),
    }
}

/// Whether reading it as a 64-bit integer or as a float would lose digits.
pub fn is_long(number: &Number) -> bool {
    // Fifteen digits always survive.
    if number.as_str().len() <= 15 || integer(number).is_some() {
        return false;
    }
    let Some(float) = number.as_f64().filter(|float| float.is_normal()) else { return false };
    // Most floats are written in their shortest form, which spares comparing their digits.
    let Some(shortest) = Number::from_f64(float).filter(|shortest| shortest != number) else {
        return false;
    };
    let digits = significant_digits(number.as_str());
    digits != significant_digits(shortest.as_str()) && !is_full_spelling(&digits, float)
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

/// Whether `digits` are those of `float` to 17 places, as C and SQLite write it. SQLite may round
/// the last one either way.
fn is_full_spelling(digits: &str, float: f64) -> bool {
    let to_20_places = |digits: &str| format!("{digits:0<20}").parse::<u128>().ok();
    let exact = to_20_places(&significant_digits(&format!("{float:.19e}")));
    digits.len() <= FLOAT_DIGITS
        && to_20_places(digits).zip(exact).is_some_and(|(own, exact)| own.abs_diff(exact) <= 1000)
}

/// Whether `test` holds for some number within `value`.
pub fn any(value: &Value, test: &impl Fn(&Number) -> bool) -> bool {
    match value {
        Value::Number(number) => test(number),
        Value::Array(items) => items.iter().any(|item| any(item, test)),
        Value::Object(members) => members.values().any(|member| any(member, test)),
        _ => false,
    }
}

/// Whether it is a whole number that is written as a float, such as `500.0`.
pub fn is_whole_float(number: &Number) -> bool {
    integer(number).is_none() && number.as_f64().is_some_and(|float| float.fract() == 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_digits_that_a_float_would_lose_are_kept() {
        for (written, expected) in [
            ("1.50", "1.5"),
            ("1e2", "100.0"),
            ("-0", "-0.0"),
            ("0.10000000000000001", "0.1"),
            ("0.0046489718173923379", "0.004648971817392338"),
            ("2.500000000000000000000", "2.5"),
            ("18446744073709551615", "18446744073709551615"),
            ("123456789012345678901", "123456789012345678901"),
            ("1234567890123456.78", "1234567890123456.78"),
            ("9007199254740993.0", "9007199254740993.0"),
        ] {
            assert_eq!(canonical(&written.parse().unwrap()).unwrap().as_str(), expected);
        }
        assert_eq!(canonical(&"1e400".parse().unwrap()), None);
    }

    #[test]
    fn a_whole_number_is_read_exactly() {
        let whole = |text: &str| whole(&text.parse().unwrap()).map(|number| number.to_string());
        assert_eq!(whole("9007199254740993.0").as_deref(), Some("9007199254740993"));
        assert_eq!(whole("-0.0").as_deref(), Some("0"));
        assert_eq!([whole("0.5"), whole("1e20")], [None, None]);
    }
}
