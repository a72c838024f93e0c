//! SQLite's functions that build and read JSON.

use bumpalo::collections::Vec as ArenaVec;

use super::context::{placeholders, with_subtype};
use super::convert::{number_in, to_text};
use super::json_path::{self, Path};
use super::{Context, Outcome, Value};
use crate::json::{self as bytes, Scanner, Types, text};

/// An argument that is a JSON document, without white space. `None` leaves it to SQLite, which
/// also reads JSON5 and JSONB, and reports what is malformed.
#[inline]
pub(super) fn parse<'a>(cx: &'a Context, value: Value<'a>) -> Option<&'a [u8]> {
    match value {
        Value::Json(json) => Some(json),
        Value::Text(json)
            if Scanner::new(json).value(Types::ANY).is_some_and(|all| all.len() == json.len()) =>
        {
            Some(json)
        }
        Value::Text(json) => minify(cx, json),
        _ => None,
    }
}

fn minify<'a>(cx: &'a Context, json: &[u8]) -> Option<&'a [u8]> {
    cx.build_with(|out| bytes::canonicalize(json, out)).1.filter(|rest| rest.is_empty())?;
    Some(cx.build(|out| {
        let mut rest = json;
        while let Some(first) = rest.first() {
            let (token, after) =
                rest.split_at(if *first == b'"' { text::value_len(rest) } else { 1 });
            out.extend_from_slice(token.trim_ascii());
            rest = after;
        }
    }))
}

/// Appends text as a JSON string. SQLite and `serde_json` escape the same characters.
#[inline]
pub(super) fn quote(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    if text::is_plain(text) {
        out.push(b'"');
        out.extend_from_slice(text);
        out.push(b'"');
    } else {
        bytes::write(out, std::str::from_utf8(text).ok()?);
    }
    Some(())
}

/// An argument as the JSON that it is stored as, unless only SQLite can say.
#[inline]
pub(super) fn element<'a>(cx: &'a Context, value: Value<'a>) -> Option<&'a [u8]> {
    match value {
        Value::Null => Some(b"null"),
        Value::Json(json) => Some(json),
        Value::Integer(_) => to_text(cx, value),
        Value::Real(real) if real.is_finite() && real != 0.0 => to_text(cx, value),
        Value::Text(text) => {
            let (quoted, done) = cx.build_with(|out| quote(text, out));
            done.map(|()| quoted)
        }
        Value::Real(_) | Value::Blob(_) => None,
    }
}

/// As [`element`], for any value.
pub(super) fn any_element<'a>(cx: &'a Context, value: Value<'a>) -> Outcome<'a, &'a [u8]> {
    element(cx, value)
        .map_or_else(|| Ok(cx.call("json_quote", &[value])?.bytes().unwrap_or(b"null")), Ok)
}

/// The SQL value of a JSON one. Arrays and objects have the JSON subtype.
#[inline]
fn extract<'a>(cx: &'a Context, json: &'a [u8]) -> Option<Value<'a>> {
    Some(match json[0] {
        b'"' => Value::Text(cx.keep_text(text::unescape(json)?)),
        b'[' | b'{' => Value::Json(json),
        b'n' => Value::Null,
        b't' => true.into(),
        b'f' => false.into(),
        _ => number_in(json)?,
    })
}

fn type_name(json: &[u8]) -> Value<'static> {
    Value::Text(match json[0] {
        b'"' => b"text",
        b'[' => b"array",
        b'{' => b"object",
        b'n' => b"null",
        b't' => b"true",
        b'f' => b"false",
        _ if json.iter().any(|byte| matches!(byte, b'.' | b'e' | b'E')) => b"real",
        _ => b"integer",
    })
}

/// Joins `items` between `brackets`. In an object they alternate between labels and values.
pub(super) fn container<'a>(cx: &'a Context, [open, close]: [u8; 2], items: &[&[u8]]) -> &'a [u8] {
    cx.build(|out| {
        out.push(open);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push(if open == b'{' && index % 2 == 1 { b':' } else { b',' });
            }
            out.extend_from_slice(item);
        }
        out.push(close);
    })
}

fn build<'a>(cx: &'a Context, brackets: [u8; 2], arguments: &[Value<'a>]) -> Outcome<'a> {
    let items = cx
        .arena
        .alloc_slice_try_fill_iter(arguments.iter().map(|argument| any_element(cx, *argument)))?;
    Ok(Value::Json(container(cx, brackets, items)))
}

pub fn json_array<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    build(cx, *b"[]", arguments)
}

pub fn json_object<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let well_formed = arguments.chunks(2).all(|pair| matches!(pair, [Value::Text(_), _]));
    if well_formed { build(cx, *b"{}", arguments) } else { cx.call("json_object", arguments) }
}

/// A function of the part of its first argument at a path. A missing part gives NULL.
#[inline]
fn at_path<'a>(
    cx: &'a Context,
    name: &str,
    arguments: &[Value<'a>],
    parse_path: fn(Value<'a>) -> Option<Path<'a>>,
    result: impl FnOnce(&'a [u8]) -> Option<Value<'a>>,
) -> Outcome<'a> {
    let native = || {
        let (json, path) = match *arguments {
            [Value::Null, ..] => return Some(Value::Null),
            [json] if name != "json_extract" => (json, Path::new()),
            [json, path] => (json, parse_path(path)?),
            _ => return None,
        };
        json_path::find(parse(cx, json)?, &path)?.map_or(Some(Value::Null), result)
    };
    native().map_or_else(|| cx.call(name, arguments), Ok)
}

#[inline]
pub fn json<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    at_path(cx, "json", arguments, json_path::parse, |json| Some(Value::Json(json)))
}

pub fn json_extract<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    at_path(cx, "json_extract", arguments, json_path::parse, |json| extract(cx, json))
}

pub fn arrow<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    at_path(cx, "->", arguments, json_path::parse_operand, |json| Some(Value::Json(json)))
}

pub fn arrow_value<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    at_path(cx, "->>", arguments, json_path::parse_operand, |json| {
        extract(cx, json).map(Value::plain)
    })
}

pub fn json_type<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    at_path(cx, "json_type", arguments, json_path::parse, |json| Some(type_name(json)))
}

pub fn json_array_length<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let length = |json: &[u8]| if json[0] == b'[' { text::items(json).count() as i64 } else { 0 };
    at_path(cx, "json_array_length", arguments, json_path::parse, |json| {
        Some(Value::Integer(length(json)))
    })
}

/// The rows of `json_each`, with its first four columns: key, value, type and atom.
#[inline]
pub fn json_each<'a>(
    cx: &'a Context,
    arguments: &[Value<'a>],
) -> Outcome<'a, &'a [[Value<'a>; 4]]> {
    let native = || {
        let mut rows = ArenaVec::with_capacity_in(12, &cx.arena);
        let json = match *arguments {
            [Value::Null] => None,
            [json] => Some(parse(cx, json)?),
            [json, path] => json_path::find(parse(cx, json)?, &json_path::parse(path)?)?,
            _ => return None,
        };
        let mut push = |key, json: &'a [u8]| {
            let value = extract(cx, json)?;
            rows.push([
                key,
                value,
                type_name(json),
                if matches!(value, Value::Json(_)) { Value::Null } else { value },
            ]);
            Some(())
        };
        match json {
            None => {}
            Some(array @ [b'[', ..]) => (0..)
                .zip(text::items(array))
                .try_for_each(|(i, item)| push(Value::Integer(i), item))?,
            Some(object @ [b'{', ..]) => {
                text::members(object).try_for_each(|(label, v)| push(extract(cx, label)?, v))?
            }
            Some(_) => return None,
        }
        Some(rows.into_bump_slice())
    };
    native().map_or_else(|| json_table(cx, "json_each", arguments), Ok)
}

/// The rows of `json_each` or `json_tree` from SQLite, with their first `N` columns.
pub fn json_table<'a, const N: usize>(
    cx: &'a Context,
    function: &str,
    arguments: &[Value<'a>],
) -> Outcome<'a, &'a [[Value<'a>; N]]> {
    let rows = cx.query(
        &format!("SELECT *, subtype(value) FROM {function}({})", placeholders(arguments)),
        arguments,
    )?;
    let columns = |row: &[Value<'a>]| {
        std::array::from_fn(|at| if at == 1 { with_subtype(row[1], row[8]) } else { row[at] })
    };
    Ok(cx.arena.alloc_slice_fill_iter(rows.into_iter().map(columns)))
}
