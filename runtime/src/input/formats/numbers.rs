//! Numbers as people and programs write them.

use std::borrow::Cow;

use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::BigInt;

use crate::run::flags::DecimalMark;

/// Whether JSON would take it for a number that has no exponent.
#[inline]
pub fn is_plain(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (whole == 1 || whole > 1 && unsigned[0] != b'0')
        && match &unsigned[whole..] {
            [] => true,
            [b'.', fraction @ ..] => is_digits(fraction),
            _ => false,
        }
}

fn is_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// The number as JSON writes it, with every digit, if `text` is one that has this `mark`.
pub fn with_mark(text: &str, mark: DecimalMark) -> Option<Cow<'_, str>> {
    let (point, separator) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    if is_plain(text) && (point == '.' || !text.contains('.')) {
        return Some(text.into());
    }
    let (sign, unsigned) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => ("-", rest),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (mantissa, exponent) =
        unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = mantissa.split_once(point).unwrap_or((mantissa, ""));
    let groups: Vec<_> = whole.split([separator, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
    let is_grouped = |first: &str, rest: &[&str]| {
        (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && rest.iter().all(|group| group.len() == 3)
    };
    let (whole, power) = (groups.concat(), exponent.get(1..).unwrap_or("0"));
    let is_number = (groups.len() == 1 || is_grouped(groups[0], &groups[1..]))
        && is_digits(format!("{whole}{fraction}").as_bytes())
        && is_digits(power.strip_prefix(['+', '-']).unwrap_or(power).as_bytes());
    let whole = Some(whole.trim_start_matches('0')).filter(|rest| !rest.is_empty()).unwrap_or("0");
    let point = if fraction.is_empty() { "" } else { "." };
    is_number.then(|| format!("{sign}{whole}{point}{fraction}{exponent}").into())
}

/// The mark that `text` shows, if it has one that cannot be a separator of thousands.
pub fn mark_shown(text: &str) -> Option<DecimalMark> {
    match [DecimalMark::Point, DecimalMark::Comma].map(|mark| with_mark(text, mark).is_some()) {
        [true, false] if text.contains('.') => Some(DecimalMark::Point),
        [false, true] if text.contains(',') => Some(DecimalMark::Comma),
        _ => None,
    }
}

/// A decimal that is stored as a big-endian integer in two's complement, and a number of places.
pub fn decimal_text(unscaled: &[u8], scale: i32) -> Option<String> {
    // A damaged scale must not have a billion zeros written out.
    (scale.unsigned_abs() <= 16_383 && unscaled.len() <= 1 << 16).then(|| {
        BigDecimal::new(BigInt::from_signed_bytes_be(unscaled), scale.into()).to_plain_string()
    })
}
