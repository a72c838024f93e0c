//! JSON as bytes.
//!
//! Compiled pipelines hold every JSON value as *canonical text*: what `serde_json` writes for it,
//! so compact, with members sorted and unique. That is also how Estuary binds a document to a
//! parameter, so reading a field is slicing, and writing a document is copying.

mod block;
mod canonical;
mod format;
pub mod order;
mod pointer;
mod scan;
pub mod text;
mod types;

pub use canonical::canonicalize;
pub use format::Format;
pub(crate) use format::decimal;
pub use pointer::Pointer;
pub use scan::{Object, Scanner};
pub use types::Types;

/// Appends the canonical text of `value`.
pub fn write(out: &mut Vec<u8>, value: &(impl serde::Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("JSON values can be written to memory");
}

/// The canonical text of `value`.
pub fn to_text(value: &serde_json::Value) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    write(&mut out, value);
    out
}

/// Parses text that this crate wrote or checked.
pub fn to_value(text: &[u8]) -> serde_json::Value {
    serde_json::from_slice(text).expect("canonical text is valid JSON")
}

#[cfg(test)]
pub(crate) mod tests;
