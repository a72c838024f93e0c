//! JSON pointers, followed through trees or through canonical text.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::text;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pointer(pub Vec<String>);

impl Pointer {
    /// Reads `/a/b`. The empty string is the root.
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Pointer::default());
        }
        let tokens = text.strip_prefix('/')?.split('/');
        Some(Pointer(tokens.map(|token| token.replace("~1", "/").replace("~0", "~")).collect()))
    }

    pub fn of(tokens: &[&str]) -> Self {
        Pointer(tokens.iter().map(ToString::to_string).collect())
    }

    #[must_use]
    pub fn child(&self, token: impl ToString) -> Self {
        let mut tokens = self.0.clone();
        tokens.push(token.to_string());
        Pointer(tokens)
    }

    pub fn is(&self, tokens: &[&str]) -> bool {
        self.0 == tokens
    }

    /// The array position that a token names.
    pub fn index(token: &str) -> Option<usize> {
        token.parse().ok().filter(|index: &usize| index.to_string() == token)
    }

    pub fn get<'v>(&self, document: &'v Value) -> Option<&'v Value> {
        self.0.iter().try_fold(document, |value, token| match value {
            Value::Array(items) => items.get(Pointer::index(token)?),
            _ => value.get(token),
        })
    }

    /// Follows one token through canonical text.
    pub fn step<'t>(value: &'t [u8], token: &str) -> Option<&'t [u8]> {
        match value[0] {
            b'[' => text::items(value).nth(Pointer::index(token)?),
            b'{' => text::members(value)
                .find(|(label, _)| text::unescape(label).as_deref() == Some(token.as_bytes()))
                .map(|(_, value)| value),
            _ => None,
        }
    }

    /// Stores `value` here, making the objects and arrays that lead to it.
    pub fn set(&self, document: &mut Value, value: Value) {
        let mut place = document;
        for token in &self.0 {
            place = match Pointer::index(token).filter(|_| !place.is_object()) {
                Some(index) => {
                    let mut items = place.as_array_mut().map(std::mem::take).unwrap_or_default();
                    items.resize(items.len().max(index + 1), Value::Null);
                    *place = Value::Array(items);
                    &mut place[index]
                }
                None => {
                    if !place.is_object() {
                        *place = Value::Null;
                    }
                    &mut place[token]
                }
            };
        }
        *place = value;
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|token| write!(f, "/{}", token.replace('~', "~0").replace('/', "~1")))
    }
}
