//! Says where and why a document fails its schema.

use std::fmt;

use serde_json::Value;

use super::{Keyword, Types};
use crate::error::excerpt;
use crate::json::Pointer;

/// Where a document fails its schema, and why.
#[derive(Debug, PartialEq)]
pub struct Violation {
    pub at: Pointer,
    pub reason: String,
}

impl Violation {
    pub fn new(reason: impl Into<String>) -> Self {
        Violation { at: Pointer::default(), reason: reason.into() }
    }

    /// The same fault, seen from the parent of the value.
    #[must_use]
    pub fn within(mut self, token: impl ToString) -> Self {
        self.at.0.insert(0, token.to_string());
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.at.0.is_empty() {
            true => write!(f, "the document {}", self.reason),
            false => write!(f, "`{}` {}", self.at, self.reason),
        }
    }
}

pub(super) fn describe(keyword: &Keyword, value: &Value) -> Violation {
    let wanted = match keyword {
        Keyword::Type(Types::NONE) => return Violation::new("is not allowed by the schema"),
        Keyword::Required(names) => {
            let missing = names.iter().find(|name| value.get(name).is_none());
            return Violation::new("is required, but missing")
                .within(missing.map_or("", |name| name));
        }
        Keyword::Type(types) => format!("of type {types}"),
        Keyword::Enum(values) => format!("one of {}", excerpt(Value::from(values.clone()))),
        Keyword::Format(format) => format!("in the format `{format}`"),
        Keyword::Pattern(pattern) => format!("a match for `{}`", pattern.0),
        Keyword::MinLength(n) | Keyword::MinItems(n) | Keyword::MinProperties(n) => {
            format!("at least {n} long")
        }
        Keyword::MaxLength(n) | Keyword::MaxItems(n) | Keyword::MaxProperties(n) => {
            format!("at most {n} long")
        }
        Keyword::Minimum { limit, exclusive } => {
            format!("{} {limit}", if *exclusive { "above" } else { "at least" })
        }
        Keyword::Maximum { limit, exclusive } => {
            format!("{} {limit}", if *exclusive { "below" } else { "at most" })
        }
        Keyword::MultipleOf(step) => format!("a multiple of {step}"),
        Keyword::UniqueItems => "free of repeated items".into(),
        Keyword::Contains { .. } => "a match for `contains`".into(),
        Keyword::PropertyNames(_) => "a match for `propertyNames`".into(),
        Keyword::AnyOf(_) => "a match for a branch of `anyOf`".into(),
        Keyword::OneOf(_) => "a match for exactly one branch of `oneOf`".into(),
        _ => "something that `not` allows".into(),
    };
    Violation::new(format!("is {}, but must be {wanted}", excerpt(value)))
}
