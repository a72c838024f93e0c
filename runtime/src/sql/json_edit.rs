//! SQLite's functions that edit JSON. Members keep their order, and new ones go last.

use super::json::{container, element, parse};
use super::json_path::{self, Step, plain_name};
use super::{Context, Outcome, Value};
use crate::json::text;

#[derive(Clone, Copy)]
struct Edit<'a> {
    /// `None` removes.
    value: Option<&'a [u8]>,
    replaces: bool,
    creates: bool,
}

/// Gives `None` where only SQLite can say, as when the path's parents must be made too.
fn edit<'a>(
    cx: &'a Context,
    json: &'a [u8],
    path: &[Step<'a>],
    change: Edit<'a>,
) -> Option<&'a [u8]> {
    let (step, rest) = path.split_first()?;
    let (brackets, width) = match (step, json[0]) {
        (Step::Member(_), b'{') => (*b"{}", 2),
        (Step::Item(_) | Step::End, b'[') => (*b"[]", 1),
        _ => return Some(json),
    };
    let mut items: Vec<_> = text::items(json).collect();
    let at = match *step {
        Step::Member(name) => position(&items, name)?,
        Step::Item(index) => index,
        Step::End => items.len(),
    };
    match (items.get(at + width - 1).copied(), change.value) {
        (Some(child), _) if !rest.is_empty() => {
            items[at + width - 1] = edit(cx, child, rest, change)?
        }
        (Some(_), Some(value)) if change.replaces => items[at + width - 1] = value,
        (Some(_), None) => drop(items.drain(at..at + width)),
        (None, Some(_)) if change.creates && !rest.is_empty() => return None,
        (None, Some(value)) if change.creates && at == items.len() => {
            if let Step::Member(name) = *step {
                items.push(element(cx, Value::Text(name))?);
            }
            items.push(value);
        }
        _ => return Some(json),
    }
    Some(container(cx, brackets, &items))
}

/// Where the label of `name` is among an object's items, or else their end.
fn position(items: &[&[u8]], name: &[u8]) -> Option<usize> {
    for at in (0..items.len()).step_by(2) {
        if plain_name(items[at])? == name {
            return Some(at);
        }
    }
    Some(items.len())
}

fn put<'a>(
    cx: &'a Context,
    name: &str,
    arguments: &[Value<'a>],
    replaces: bool,
    creates: bool,
) -> Outcome<'a> {
    let native = || {
        let (json, pairs) = arguments.split_first()?;
        pairs.chunks(2).try_fold(parse(cx, *json)?, |json, pair| {
            let change = Edit { value: Some(element(cx, *pair.get(1)?)?), replaces, creates };
            edit(cx, json, &json_path::parse(pair[0])?, change)
        })
    };
    native().map_or_else(|| cx.call(name, arguments), |json| Ok(Value::Json(json)))
}

pub fn json_set<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    put(cx, "json_set", arguments, true, true)
}

pub fn json_insert<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    put(cx, "json_insert", arguments, false, true)
}

pub fn json_replace<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    put(cx, "json_replace", arguments, true, false)
}

pub fn json_remove<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let native = || {
        let (json, paths) = arguments.split_first()?;
        let change = Edit { value: None, replaces: false, creates: false };
        paths.iter().try_fold(parse(cx, *json)?, |json, path| {
            edit(cx, json, &json_path::parse(*path)?, change)
        })
    };
    native().map_or_else(|| cx.call("json_remove", arguments), |json| Ok(Value::Json(json)))
}

pub fn json_patch<'a>(cx: &'a Context, arguments: &[Value<'a>]) -> Outcome<'a> {
    let native = || patch(cx, parse(cx, arguments[0])?, parse(cx, arguments[1])?);
    native().map_or_else(|| cx.call("json_patch", arguments), |json| Ok(Value::Json(json)))
}

/// RFC 7396.
fn patch<'a>(cx: &'a Context, target: &'a [u8], changes: &'a [u8]) -> Option<&'a [u8]> {
    if changes[0] != b'{' {
        return Some(changes);
    }
    let mut items: Vec<_> =
        if target[0] == b'{' { text::items(target).collect() } else { Vec::new() };
    for (label, value) in text::members(changes) {
        let at = position(&items, plain_name(label)?)?;
        match (at < items.len(), value == b"null") {
            (true, true) => drop(items.drain(at..at + 2)),
            (true, false) => items[at + 1] = patch(cx, items[at + 1], value)?,
            (false, true) => {}
            (false, false) => items.extend([label, patch(cx, b"null", value)?]),
        }
    }
    Some(container(cx, *b"{}", &items))
}
