//! SQLite's values and functions, for generated code.
//!
//! Each function does the usual inputs itself and hands any other to SQLite in a scalar call, so
//! an odd input is slower but never different.

mod aggregate;
mod compare;
mod context;
mod convert;
pub mod decimal;
pub mod document;
pub mod functions;
mod json;
mod json_edit;
mod json_path;
mod operators;
mod recursion;
mod rows;

use serde::{Deserialize, Serialize};

pub use aggregate::{Accumulator, Aggregate, OVERFLOW, summand, summed};
pub use compare::{Rules, greatest, least, null_if};
pub use context::Context;
pub(crate) use convert::integer_text;
pub use convert::{cast, is_false, is_true, store, truth};
pub use json::{json_each, json_table};
pub use operators::*;
pub use recursion::{Recursion, endless_recursion};
pub use rows::{Distinct, Groups, SortKey, limit, match_key, sort};

/// A value that borrows from a row or from the [`Context`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Integer(i64),
    /// Never NaN.
    Real(f64),
    /// Not always UTF-8: a blob can be cast to text.
    Text(&'a [u8]),
    /// Text with SQLite's JSON subtype. It is well formed and has no white space.
    Json(&'a [u8]),
    Blob(&'a [u8]),
}

impl<'a> Value<'a> {
    #[inline]
    pub fn is_null(self) -> bool {
        matches!(self, Value::Null)
    }

    /// The bytes of text or of a blob.
    #[inline]
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Text(bytes) | Value::Json(bytes) | Value::Blob(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The bytes of a value that the plan guarantees to be text or a blob.
    #[inline]
    #[track_caller]
    pub(crate) fn expect_bytes(self) -> &'a [u8] {
        self.bytes().expect("the plan puts text or a blob here")
    }

    #[inline]
    pub fn integer(self) -> Option<i64> {
        if let Value::Integer(integer) = self { Some(integer) } else { None }
    }

    #[inline]
    fn text(self) -> Option<&'a [u8]> {
        if let Value::Text(text) | Value::Json(text) = self { Some(text) } else { None }
    }

    #[inline]
    fn real(real: f64) -> Self {
        if real.is_nan() { Value::Null } else { Value::Real(real) }
    }

    /// The value once it has left a subquery or been stored, which drops the JSON subtype.
    #[inline]
    #[must_use]
    pub fn plain(self) -> Self {
        if let Value::Json(text) = self { Value::Text(text) } else { self }
    }
}

impl From<bool> for Value<'_> {
    #[inline]
    fn from(truth: bool) -> Self {
        Value::Integer(truth.into())
    }
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    #[inline]
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::Null, Into::into)
    }
}

/// Why a lambda failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure<'a>(pub &'a str);

impl From<Failure<'_>> for crate::error::Error {
    fn from(failure: Failure<'_>) -> Self {
        Self::from_report(failure.0)
    }
}

pub type Outcome<'a, T = Value<'a>> = Result<T, Failure<'a>>;

/// True, for a value that matters only if computing it fails.
pub fn evaluated(_: Value<'_>) -> Value<'static> {
    true.into()
}

pub fn fail(reason: &'static str) -> Outcome<'static> {
    Err(Failure(reason))
}

/// The type that a column or a cast prefers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Affinity {
    Blob,
    Text,
    Numeric,
    Integer,
    Real,
}

impl Affinity {
    /// The affinity of a declared type, by SQLite's rules.
    pub fn of_type(name: &str) -> Affinity {
        let name = name.to_ascii_uppercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if has(&["INT"]) {
            Affinity::Integer
        } else if has(&["CHAR", "CLOB", "TEXT"]) {
            Affinity::Text
        } else if has(&["BLOB"]) || name.is_empty() {
            Affinity::Blob
        } else if has(&["REAL", "FLOA", "DOUB"]) {
            Affinity::Real
        } else {
            Affinity::Numeric
        }
    }

    pub fn is_numeric(self) -> bool {
        self >= Affinity::Numeric
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Collation {
    #[default]
    Binary,
    NoCase,
    RTrim,
}

impl Collation {
    pub fn named(name: &str) -> Option<Collation> {
        [("binary", Collation::Binary), ("nocase", Collation::NoCase), ("rtrim", Collation::RTrim)]
            .into_iter()
            .find_map(|(known, collation)| name.eq_ignore_ascii_case(known).then_some(collation))
    }
}

#[cfg(test)]
mod tests;
