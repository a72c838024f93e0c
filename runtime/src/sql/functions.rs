//! The SQL functions that are written in Rust. SQLite has already checked the argument counts.

use super::convert::to_text;
pub use super::decimal::{decimal_add, decimal_cmp, decimal_mul, decimal_sub};
pub use super::json::{
    arrow, arrow_value, json, json_array, json_array_length, json_extract, json_object, json_type,
};
pub use super::json_edit::{json_insert, json_patch, json_remove, json_replace, json_set};
use super::{Context, Outcome, Value};

/// Each SQL name, with the function here that implements it.
pub const NATIVE: &[(&str, &str)] = &[
    ("->", "arrow"),
    ("->>", "arrow_value"),
    ("abs", "abs"),
    ("char", "char"),
    ("date", "date"),
    ("datetime", "datetime"),
    ("decimal_add", "decimal_add"),
    ("decimal_cmp", "decimal_cmp"),
    ("decimal_mul", "decimal_mul"),
    ("decimal_sub", "decimal_sub"),
    ("json", "json"),
    ("json_array", "json_array"),
    ("json_array_length", "json_array_length"),
    ("json_extract", "json_extract"),
    ("json_insert", "json_insert"),
    ("json_object", "json_object"),
    ("json_patch", "json_patch"),
    ("json_remove", "json_remove"),
    ("json_replace", "json_replace"),
    ("json_set", "json_set"),
    ("json_type", "json_type"),
    ("length", "length"),
    ("like", "like"),
    ("lower", "lower"),
    ("round", "round"),
    ("substr", "substr"),
    ("substring", "substr"),
    ("trim", "trim"),
    ("typeof", "type_of"),
    ("upper", "upper"),
];

/// Text whose characters SQLite counts as Rust does: UTF-8 without a NUL.
#[inline]
fn ordinary_text(value: Value<'_>) -> Option<&str> {
    value.text().filter(|text| !text.contains(&0)).and_then(|text| std::str::from_utf8(text).ok())
}

#[inline]
pub fn abs<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    match *arguments {
        [Value::Null] => Ok(Value::Null),
        [Value::Integer(integer)] if integer != i64::MIN => Ok(Value::Integer(integer.abs())),
        [Value::Real(real)] => Ok(Value::Real(real.abs())),
        _ => cx.call("abs", arguments),
    }
}

/// SQLite rounds the decimal digits. Scaling agrees with that except very near a tie.
#[inline]
pub fn round<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let (real, places) = match *arguments {
        [Value::Null, ..] => return Ok(Value::Null),
        [Value::Integer(integer)] => (integer as f64, 0),
        [Value::Real(real)] => (real, 0),
        [Value::Real(real), Value::Integer(places @ 0..=8)] => (real, places as u32),
        _ => return cx.call("round", arguments),
    };
    let scale = f64::from(10u32.pow(places));
    let scaled = real * scale;
    let rounded = scaled.round();
    let clear_of_a_tie = places == 0 || (scaled - rounded).abs() < 0.499;
    if scaled.abs() < 1e12 && clear_of_a_tie && (rounded != 0.0 || real.is_sign_positive()) {
        return Ok(Value::Real(rounded / scale));
    }
    cx.call("round", arguments)
}

pub fn type_of<'a>(_: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    Ok(Value::Text(match arguments[0] {
        Value::Null => b"null",
        Value::Integer(_) => b"integer",
        Value::Real(_) => b"real",
        Value::Text(_) | Value::Json(_) => b"text",
        Value::Blob(_) => b"blob",
    }))
}

pub fn length<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    match ordinary_text(arguments[0]) {
        Some(text) => Ok(Value::Integer(text.chars().count() as i64)),
        None if arguments[0].is_null() => Ok(Value::Null),
        None => cx.call("length", arguments),
    }
}

fn map_bytes<'a>(cx: &'a Context, value: Value<'a>, map: fn(&u8) -> u8) -> Value<'a> {
    to_text(cx, value).map_or(Value::Null, |text| {
        Value::Text(cx.arena.alloc_slice_fill_iter(text.iter().map(map)))
    })
}

pub fn lower<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    Ok(map_bytes(cx, arguments[0], u8::to_ascii_lowercase))
}

pub fn upper<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    Ok(map_bytes(cx, arguments[0], u8::to_ascii_uppercase))
}

pub fn trim<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    match *arguments {
        [Value::Null] => Ok(Value::Null),
        [value] if let Some(text) = ordinary_text(value) => {
            Ok(Value::Text(text.trim_matches(' ').as_bytes()))
        }
        _ => cx.call("trim", arguments),
    }
}

pub fn substr<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let (text, first, count) = match *arguments {
        [Value::Null, ..] => return Ok(Value::Null),
        [text, Value::Integer(first @ 1..)] => (ordinary_text(text), first, i64::MAX),
        [text, Value::Integer(first @ 1..), Value::Integer(count @ 0..)] => {
            (ordinary_text(text), first, count)
        }
        _ => (None, 0, 0),
    };
    let Some(text) = text else { return cx.call("substr", arguments) };
    let offset = |text: &str, characters: i64| {
        text.char_indices().nth(characters as usize).map_or(text.len(), |(at, _)| at)
    };
    let rest = &text[offset(text, first - 1)..];
    Ok(Value::Text(&rest.as_bytes()[..offset(rest, count)]))
}

pub fn char<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let character = |code: &Value| std::primitive::char::from_u32(code.integer()?.try_into().ok()?);
    match arguments.iter().map(character).collect::<Option<String>>() {
        Some(text) => Ok(Value::Text(cx.copy(text.as_bytes()))),
        None => cx.call("char", arguments),
    }
}

/// Takes the pattern first, as SQLite's function does.
pub fn like<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    // SQLite refuses a very long pattern.
    let is_simple =
        |pattern: &&str| pattern.len() < 1000 && pattern.is_ascii() && !pattern.contains('_');
    match *arguments {
        [pattern, text]
            if let Some((pattern, text)) =
                ordinary_text(pattern).filter(is_simple).zip(ordinary_text(text)) =>
        {
            Ok(matches_wildcards(pattern, text.as_bytes()).into())
        }
        _ => cx.call("like", arguments),
    }
}

fn matches_wildcards(pattern: &str, mut text: &[u8]) -> bool {
    let mut parts = pattern.split('%').map(str::as_bytes);
    let first = parts.next().unwrap_or_default();
    let Some(last) = parts.next_back() else { return text.eq_ignore_ascii_case(first) };
    let Some(inner) = text.len().checked_sub(first.len() + last.len()) else { return false };
    if !text[..first.len()].eq_ignore_ascii_case(first)
        || !text[first.len() + inner..].eq_ignore_ascii_case(last)
    {
        return false;
    }
    text = &text[first.len()..][..inner];
    parts.filter(|part| !part.is_empty()).all(|part| {
        let found = text.windows(part.len()).position(|window| window.eq_ignore_ascii_case(part));
        found.map(|at| text = &text[at + part.len()..]).is_some()
    })
}

/// The date and the time of a lone argument in the form `2026-01-31T09:00:00Z`.
fn utc_parts<'a>(arguments: &[Value<'a>]) -> Option<(&'a [u8], &'a [u8])> {
    let [Value::Text(text @ [.., b'Z'])] = *arguments else { return None };
    crate::semantics::clock::parse_rfc3339(text)?;
    (text[10] == b'T' && text[17] != b'6').then_some((&text[..10], &text[11..19]))
}

pub fn date<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    utc_parts(arguments)
        .map_or_else(|| cx.call_with_time("date", 0, arguments), |(date, _)| Ok(Value::Text(date)))
}

pub fn datetime<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    match utc_parts(arguments) {
        Some((date, time)) => Ok(Value::Text(cx.copy(&[date, b" ", time].concat()))),
        None => cx.call_with_time("datetime", 0, arguments),
    }
}
