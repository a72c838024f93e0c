//! Between documents and SQL, for generated code.
//!
//! A *field* is a JSON value as a [`Value::Json`] of canonical text, or NULL where there is none.

use base64::prelude::*;

use super::convert::{integer_text, number_in, plain_decimal};
use super::json::{any_element, quote};
use super::{Context, Failure, Outcome, Value};
use crate::error::Error;
use crate::json::order::small_integer;
use crate::json::{self, MAX_DEPTH, Pointer, Scanner, Types, text};
use crate::lambda;
use crate::schema::Schema;
use crate::semantics::{arrival, clock};
use crate::spec::{Coercion, CollectionId};

/// Scans one value, and gives its text if it passes a schema. Generated from that schema.
pub type Check = for<'a> fn(&mut Scanner<'a>, &Schema) -> Option<&'a [u8]>;

/// The member or item `token` of a field.
#[inline]
pub fn child<'a>(field: Value<'a>, token: &str) -> Value<'a> {
    field.bytes().and_then(|json| Pointer::step(json, token)).map_or(Value::Null, Value::Json)
}

/// The items of a bound array, as fields. NULL has none.
#[inline]
pub fn items(array: Value<'_>) -> impl Iterator<Item = Value<'_>> {
    text::items(array.bytes().unwrap_or(b"[]")).map(Value::Json)
}

/// The value that a string, a number or a boolean is bound as, so that a slot can hold that.
/// Any other field is left for [`bind`], and so stays apart from an absent one.
#[inline]
pub fn decode<'a>(cx: &'a Context, field: Value<'a>, coercion: Coercion) -> Value<'a> {
    let Value::Json(json) = field else { return field };
    let decoded = match json[0] {
        b'"' => Some(string(cx, json, coercion)).filter(|value| !value.is_null()),
        b'[' | b'{' | b'n' => None,
        b't' => Some(true.into()),
        b'f' => Some(false.into()),
        _ => number_in(json),
    };
    decoded.unwrap_or(field)
}

#[inline]
fn string<'a>(cx: &'a Context, json: &'a [u8], coercion: Coercion) -> Value<'a> {
    coerce(cx, cx.keep_text(text::unescape(json).expect("a field is valid JSON")), coercion)
}

/// The value that a field is bound to a parameter as. The field may have been [`decode`]d.
#[inline(always)]
pub fn bind<'a>(
    cx: &'a Context,
    field: Value<'a>,
    coercion: Coercion,
    pointer: &str,
) -> Outcome<'a> {
    match field {
        Value::Json(json) => bind_field(cx, json, coercion, pointer),
        decoded => Ok(decoded),
    }
}

fn bind_field<'a>(
    cx: &'a Context,
    json: &'a [u8],
    coercion: Coercion,
    pointer: &str,
) -> Outcome<'a> {
    Ok(match (json[0], decode(cx, Value::Json(json), coercion)) {
        (b'[' | b'{', _) => Value::Text(json),
        // A string can be coerced to NaN, which SQLite binds as NULL.
        (b'n' | b'"', Value::Json(_)) => Value::Null,
        (_, Value::Json(_)) => bind_long_number(cx, json, pointer)?,
        (_, decoded) => decoded,
    })
}

/// As [`bind`], for a field that is null or a string whose format allows no escape.
#[inline(always)]
pub fn unquote(field: Value<'_>) -> Value<'_> {
    match field {
        Value::Json([b'"', text @ .., b'"']) => Value::Text(text),
        _ => Value::Null,
    }
}

/// Whether a field is absent or plainly has one of `types`. An unusual number has none.
#[inline(always)]
pub fn has_type(field: Value<'_>, types: Types) -> Value<'static> {
    let Value::Json(json) = field else { return true.into() };
    Value::from(match json[0] {
        b'"' => types.overlaps(Types::STRING),
        b'[' => types.overlaps(Types::ARRAY),
        b'{' => types.overlaps(Types::OBJECT),
        b'n' => types.overlaps(Types::NULL),
        b't' | b'f' => types.overlaps(Types::BOOLEAN),
        _ if types.contains(Types::NUMBER) => true,
        _ => {
            types.overlaps(Types::INTEGER)
                && json.len() <= 18
                && json[1..].iter().all(u8::is_ascii_digit)
        }
    })
}

/// True, or the failure of binding this field. SQLite is given every parameter, used or not.
#[inline]
pub fn bindable<'a>(cx: &'a Context, field: Value<'a>, pointer: &str) -> Outcome<'a> {
    if let Value::Json(number @ [b'1'..=b'9', ..]) = field
        && number.len() > 18
    {
        bind_long_number(cx, number, pointer)?;
    }
    Ok(true.into())
}

#[cold]
fn bind_long_number<'a>(cx: &'a Context, json: &[u8], pointer: &str) -> Outcome<'a> {
    let number = json::to_value(json);
    let bound = match number.as_number().and_then(json::number::integer) {
        Some(integer) => integer.try_into().ok().map(Value::Integer),
        None => number.as_f64().map(Value::Real),
    };
    bound.ok_or_else(|| cx.fail(Error::new(lambda::too_large(number)).at(format!("`{pointer}`"))))
}

#[inline]
fn coerce<'a>(cx: &'a Context, text: &'a [u8], coercion: Coercion) -> Value<'a> {
    fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
        std::str::from_utf8(text).ok()?.parse().ok()
    }
    let coerced = match coercion {
        Coercion::None => None,
        Coercion::Integer => small_integer(text).or_else(|| parse(text)).map(Value::Integer),
        Coercion::Real => plain_decimal(text).or_else(|| parse(text)).map(Value::real),
        Coercion::Base64 => {
            BASE64_STANDARD.decode(text).ok().map(|bytes| Value::Blob(cx.copy(&bytes)))
        }
    };
    coerced.unwrap_or(Value::Text(text))
}

/// As [`bind`], for the document argument of a JSON function, which then need not check it again.
#[inline]
pub fn bind_json<'a>(
    cx: &'a Context,
    field: Value<'a>,
    coercion: Coercion,
    pointer: &str,
) -> Outcome<'a> {
    match field {
        Value::Json([b'[' | b'{', ..]) => Ok(field),
        _ => bind(cx, field, coercion, pointer),
    }
}

/// `$flow_published_at`, from the field `_meta.uuid`.
pub fn published_at<'a>(cx: &'a Context, uuid: Value<'a>) -> Value<'a> {
    uuid_clock(uuid.bytes())
        .map_or(Value::Null, |clock| Value::Text(cx.copy(clock::to_rfc3339(clock).as_bytes())))
}

pub(crate) fn uuid_clock(field: Option<&[u8]>) -> Option<clock::Clock> {
    clock::of_uuid(field?.strip_prefix(b"\"")?.strip_suffix(b"\"")?)
}

/// A field as binding and then publishing it would leave it: a long number becomes a float.
#[inline]
pub fn rounded<'a>(cx: &'a Context, field: Value<'a>) -> Value<'a> {
    match field {
        Value::Json(number @ [b'-' | b'0'..=b'9', ..]) if number.len() > 15 => {
            round_long_number(cx, number)
        }
        _ => field,
    }
}

fn round_long_number<'a>(cx: &'a Context, text: &'a [u8]) -> Value<'a> {
    if small_integer(text).is_some() {
        return Value::Json(text);
    }
    let value = json::to_value(text);
    let long = value.as_number().filter(|number| json::number::is_long(number));
    Value::Json(
        long.and_then(json::number::nearest_float)
            .map_or(text, |float| cx.copy(float.as_str().as_bytes())),
    )
}

/// The document that a statement's only column is published as.
pub fn publish_document<'a>(cx: &'a Context, value: Value<'a>) -> Outcome<'a> {
    publish_other(cx, value, MAX_DEPTH)
}

/// The field that a result column is published as.
#[inline]
pub fn publish<'a>(cx: &'a Context, value: Value<'a>) -> Outcome<'a> {
    match value {
        Value::Integer(integer) => Ok(Value::Json(integer_text(cx, integer))),
        _ => publish_other(cx, value, MAX_DEPTH - 1),
    }
}

fn publish_other<'a>(cx: &'a Context, value: Value<'a>, depth: usize) -> Outcome<'a> {
    let (field, done) = cx.build_with(|out| match value {
        Value::Text(text @ ([b'{', .., b'}'] | [b'[', .., b']']))
        | Value::Json(text @ [b'{' | b'[', ..]) => {
            json::canonicalize(text, out).filter(|rest| rest.is_empty()).map(drop)
        }
        Value::Text(text) | Value::Json(text) => quote(text, out),
        Value::Integer(integer) => serde_json::to_writer(out, &integer).ok(),
        Value::Real(real) if real.is_finite() => serde_json::to_writer(out, &real).ok(),
        Value::Null => serde_json::to_writer(out, &()).ok(),
        Value::Real(_) | Value::Blob(_) => None,
    });
    if done.is_some() {
        return Ok(Value::Json(field));
    }
    let tree = lambda::to_json(value.into(), depth).map_err(|error| cx.fail(error))?;
    Ok(Value::Json(cx.copy(&json::to_text(&tree))))
}

/// The field that a value becomes inside `json_object` or `json_set`, once that is published.
#[inline]
pub fn embed<'a>(cx: &'a Context, value: Value<'a>) -> Outcome<'a> {
    match value {
        Value::Null | Value::Integer(_) => publish(cx, value),
        Value::Real(real) if real.is_normal() => publish(cx, value),
        Value::Text(text) => {
            let (field, done) = cx.build_with(|out| quote(text, out));
            done.map(|()| Value::Json(field)).ok_or(Failure(lambda::NOT_UTF8))
        }
        _ => canonical(cx, any_element(cx, value)?),
    }
}

fn canonical<'a>(cx: &'a Context, json: &'a [u8]) -> Outcome<'a> {
    if Scanner::new(json).value(Types::ANY).is_some() {
        return Ok(Value::Json(json));
    }
    match cx.build_with(|out| json::canonicalize(json, out)) {
        (field, Some(_)) => Ok(Value::Json(field)),
        (_, None) => {
            let tree = lambda::nested_json(json, MAX_DEPTH - 1).map_err(|error| cx.fail(error))?;
            let tree = tree.ok_or(Failure("the published document is not valid JSON"))?;
            Ok(Value::Json(cx.copy(&json::to_text(&tree))))
        }
    }
}

/// As [`embed`], in the second argument of `json_patch`, where null removes a member.
#[inline]
pub fn unless_null(field: Value<'_>) -> Value<'_> {
    if field == Value::Json(b"null") { Value::Null } else { field }
}

/// The object `base`, with the sorted `labels` set to `fields`.
#[inline]
pub fn splice<'a>(
    cx: &'a Context,
    base: Value<'a>,
    labels: &'static [&'static [u8]],
    fields: &[Value<'a>],
) -> Value<'a> {
    let Value::Json(object @ [b'{', ..]) = base else { return base };
    let (found_for, gaps) = &mut *cx.gaps.borrow_mut();
    let wanted = (object.as_ptr().addr(), labels.as_ptr().addr(), labels.len());
    if std::mem::replace(found_for, wanted) != wanted {
        gaps.find(object, labels);
    }
    let values = fields.iter().map(|field| field.bytes());
    Value::Json(cx.build(|out| gaps.fill(out, object, labels, values)))
}

/// The key with these parts.
#[inline]
pub fn key<'a>(cx: &'a Context, parts: &[Value<'a>]) -> Value<'a> {
    Value::Json(cx.build(|out| {
        crate::semantics::key::write(out, parts.iter().map(|part| part.bytes().unwrap_or(b"null")))
    }))
}

/// Whether a field of collection `id` is absent or passes `check`.
#[inline]
pub fn passes<'a>(cx: &'a Context, id: CollectionId, check: Check, field: Value<'a>) -> Value<'a> {
    let schema = cx.pipeline.collections[id].write_schema();
    field.bytes().is_none_or(|json| check(&mut Scanner::new(json), schema).is_some()).into()
}

/// Validates a published document in full, and gives it redacted.
pub fn accept<'a>(cx: &'a Context, id: CollectionId, document: Value<'a>) -> Outcome<'a> {
    let accepted =
        cx.pipeline.collections[id].accept(tree(document)).map_err(|error| cx.fail(error))?;
    Ok(Value::Json(cx.copy(&json::to_text(&accepted))))
}

/// True, unless a view's key has more `rows` than one.
pub fn only_row<'a>(cx: &'a Context, rows: Value<'a>) -> Outcome<'a> {
    if rows == Value::Integer(1) { Ok(rows) } else { Err(cx.fail(lambda::view::repeated_key())) }
}

pub fn check_reduced<'a>(cx: &'a Context, id: CollectionId, document: Value<'a>) -> Outcome<'a> {
    cx.pipeline.collections[id]
        .check_reduced(&tree(document))
        .map(|()| document)
        .map_err(|error| cx.fail(error))
}

pub fn check_readable<'a>(cx: &'a Context, id: CollectionId, document: Value<'a>) -> Outcome<'a> {
    cx.pipeline.collections[id]
        .check_readable(&tree(document))
        .map(|()| document)
        .map_err(|error| cx.fail(error))
}

fn tree(document: Value<'_>) -> serde_json::Value {
    document.bytes().and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
}

/// Bytes that sort as `parts` do: whole numbers, clocks with NULL first, and arrivals.
#[inline(always)]
pub fn position<'a>(cx: &'a Context, parts: &[Part<'a>]) -> Value<'a> {
    Value::Blob(cx.build(|out| {
        for part in parts {
            match *part {
                Part::Number(number) => {
                    arrival::push_number(out, number.integer().unwrap_or_default().cast_unsigned())
                }
                Part::Time(time) => out.extend(
                    (time.integer().unwrap_or(i64::MIN).cast_unsigned() ^ 1 << 63).to_be_bytes(),
                ),
                Part::Bytes(bytes) => out.extend_from_slice(bytes.bytes().unwrap_or_default()),
            }
        }
    }))
}

#[derive(Clone, Copy)]
pub enum Part<'a> {
    Number(Value<'a>),
    Time(Value<'a>),
    Bytes(Value<'a>),
}

/// The arrival of a derived row. The key is NULL if no tie can need it.
pub fn row_arrival<'a>(cx: &'a Context, cause: Value<'a>, key: Value<'a>) -> Value<'a> {
    Value::Blob(
        cx.build(|out| arrival::push_row(out, cause.bytes().unwrap_or_default(), key.bytes())),
    )
}
