//! JSON as bytes.
//!
//! Compiled pipelines hold every JSON value as *canonical text*: what `serde_json` writes for it,
//! so compact, with members sorted and unique. That is also how Estuary binds a document to a
//! parameter, so reading a field is slicing, and writing a document is copying.

mod block;
mod canonical;
mod format;
pub mod number;
pub mod order;
mod pointer;
mod scan;
pub mod text;
mod types;

use serde::de::Error;
use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) use block::places_of;
pub use canonical::canonicalize;
pub use format::Format;
pub(crate) use format::decimal;
pub use pointer::Pointer;
pub use scan::{Members, Object, Scanner};
pub use types::Types;

/// How deep a document may nest. It is `serde_json`'s limit.
pub const MAX_DEPTH: usize = 127;

/// Parses any JSON, and gives each number its canonical form.
pub fn parse(text: &[u8]) -> serde_json::Result<Value> {
    let mut value = serde_json::from_slice(text)?;
    settle_numbers(&mut value)?;
    Ok(value)
}

/// Parses `["collection", {document}]`. The brackets do not count towards the document's depth.
pub fn parse_entry(line: &[u8]) -> serde_json::Result<(String, Value)> {
    let (name, mut document) = serde_json::from_slice(line).or_else(|error| {
        let (name, document): (String, &RawValue) = serde_json::from_slice(line).or(Err(error))?;
        serde_json::from_str(document.get()).map(|document| (name, document))
    })?;
    settle_numbers(&mut document)?;
    Ok((name, document))
}

/// Gives each number within a value that `serde_json` has parsed its canonical form.
pub fn settle_numbers(value: &mut Value) -> serde_json::Result<()> {
    match value {
        Value::Number(written) if written.as_u64().is_none() => {
            *written =
                number::canonical(written).ok_or_else(|| Error::custom("number out of range"))?;
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(settle_numbers),
        Value::Object(members) => members.values_mut().try_for_each(settle_numbers),
        _ => Ok(()),
    }
}

/// How many arrays and objects enclose the innermost part of `value`.
pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Appends the canonical text of `value`.
pub fn write(out: &mut Vec<u8>, value: &(impl serde::Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("JSON values can be written to memory");
}

/// The canonical text of `value`.
pub fn to_text(value: &Value) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    write(&mut out, value);
    out
}

/// Parses text that this crate wrote or checked.
pub fn to_value(text: &[u8]) -> Value {
    serde_json::from_slice(text).expect("canonical text is valid JSON")
}

#[cfg(test)]
pub(crate) mod tests;
