//! SQLite's JSON paths, in their plain forms: `$.a.b`, `$[0]` and `$[#]`.

use smallvec::SmallVec;

use super::Value;
use crate::json::order::small_integer;
use crate::json::text;

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Member(&'a [u8]),
    Item(usize),
    /// Just past the last item.
    End,
}

pub type Path<'a> = SmallVec<[Step<'a>; 4]>;

/// Gives `None` for any other form, which is left to SQLite.
pub fn parse(path: Value<'_>) -> Option<Path<'_>> {
    let mut rest = path.text().filter(|path| text::is_plain(path))?.strip_prefix(b"$")?;
    let mut steps = Path::new();
    while let Some((first, after)) = rest.split_first() {
        let length =
            after.iter().position(|byte| matches!(byte, b'.' | b'[')).unwrap_or(after.len());
        steps.push(match (first, &after[..length]) {
            (b'.', name @ [_, ..]) => Step::Member(name),
            (b'[', b"#]") => Step::End,
            (b'[', [digits @ .., b']']) if digits.len() < 9 && digits.first()?.is_ascii_digit() => {
                Step::Item(small_integer(digits)? as usize)
            }
            _ => return None,
        });
        rest = &after[length..];
    }
    Some(steps)
}

/// The right operand of `->` and `->>`, which may also be a bare name or position.
pub fn parse_operand(path: Value<'_>) -> Option<Path<'_>> {
    match path {
        Value::Integer(index @ 0..100_000_000) => {
            Some(Path::from_elem(Step::Item(index as usize), 1))
        }
        Value::Text(name @ [_, ..])
            if name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_') =>
        {
            Some(Path::from_elem(Step::Member(name), 1))
        }
        _ => parse(path),
    }
}

/// The name that a label spells, unless it has escapes.
pub fn plain_name(label: &[u8]) -> Option<&[u8]> {
    Some(&label[1..label.len() - 1]).filter(|name| !name.contains(&b'\\'))
}

/// The value at `path`, if any. The outer `None` means that only SQLite can say.
pub fn find<'j>(json: &'j [u8], path: &[Step]) -> Option<Option<&'j [u8]>> {
    let Some((step, rest)) = path.split_first() else { return Some(Some(json)) };
    let mut found = None;
    match (step, json[0]) {
        (Step::Item(index), b'[') => found = text::items(json).nth(*index),
        (Step::Member(name), b'{') => {
            for (label, value) in text::members(json) {
                if plain_name(label)? == *name {
                    found = Some(value);
                    break;
                }
            }
        }
        _ => {}
    }
    found.map_or(Some(None), |value| find(value, rest))
}
