//! Full reductions: folding the documents of one key, in order, by their schema's strategies.

mod apply;
mod combine;
mod schema_merge;
mod set;
mod sum;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

pub use combine::combine;
pub use sum::ExactSum;

use crate::json::{self, Pointer};
use crate::schema::{Annotations, Violation};

/// A `reduce` annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "strategy", rename_all = "camelCase", deny_unknown_fields)]
pub enum Strategy {
    Append {},
    FirstWriteWins {},
    JsonSchemaMerge {},
    LastWriteWins {
        #[serde(default)]
        delete: bool,
        #[serde(default = "yes")]
        associative: bool,
    },
    Maximize {
        #[serde(default)]
        key: ItemKey,
    },
    Merge {
        #[serde(default)]
        key: ItemKey,
        #[serde(default)]
        delete: bool,
    },
    Minimize {
        #[serde(default)]
        key: ItemKey,
    },
    Set {
        #[serde(default)]
        key: ItemKey,
    },
    Sum {},
}

fn yes() -> bool {
    true
}

impl Strategy {
    /// What applies where the schema says nothing.
    pub const REPLACE: Strategy = Strategy::LastWriteWins { delete: false, associative: true };
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = serde_json::to_value(self).map_err(|_| fmt::Error)?;
        f.write_str(value["strategy"].as_str().unwrap_or_default())?;
        f.write_str(if value["delete"] == true { " with delete" } else { "" })
    }
}

/// The parts of a value by which a strategy orders it. With none, the whole value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ItemKey(pub Vec<Pointer>);

impl Serialize for ItemKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Pointer::to_string))
    }
}

impl<'de> Deserialize<'de> for ItemKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: String| {
            Pointer::parse(&text)
                .ok_or_else(|| serde::de::Error::custom(format!("`{text}` must start with `/`")))
        };
        Vec::deserialize(deserializer)?
            .into_iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(ItemKey)
    }
}

/// A value part way through a reduction. Sums stay exact until the result is asked for.
#[derive(Clone, Debug)]
enum Partial {
    Value(Value),
    Object(BTreeMap<String, Partial>),
    Array(Vec<Partial>),
    Sum(Box<ExactSum>),
}

impl Partial {
    fn to_value(&self) -> Result<Value, Violation> {
        match self {
            Partial::Value(value) => Ok(value.clone()),
            Partial::Object(members) => members
                .iter()
                .map(|(name, v)| Ok((name.clone(), v.to_value().map_err(|e| e.within(name))?)))
                .collect(),
            Partial::Array(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| item.to_value().map_err(|e| e.within(index)))
                .collect(),
            Partial::Sum(sum) => sum.to_json(),
        }
    }

    fn into_members(self) -> Result<BTreeMap<String, Partial>, Partial> {
        match self {
            Partial::Object(members) => Ok(members),
            Partial::Value(Value::Object(members)) => {
                Ok(members.into_iter().map(|(name, value)| (name, Partial::Value(value))).collect())
            }
            other => Err(other),
        }
    }

    fn into_items(self) -> Result<Vec<Partial>, Partial> {
        match self {
            Partial::Array(items) => Ok(items),
            Partial::Value(Value::Array(items)) => {
                Ok(items.into_iter().map(Partial::Value).collect())
            }
            other => Err(other),
        }
    }
}

/// The reduction of one key's documents so far.
#[derive(Clone, Debug)]
pub struct Reduction {
    state: State,
    deleted: bool,
}

#[derive(Clone, Debug)]
enum State {
    /// One document, as canonical text: most keys never get a second, and a tree is far larger.
    Whole(Box<[u8]>),
    Combined(Partial),
}

impl Reduction {
    /// Starts with a key's first document, which is taken as it is.
    pub fn new(first: impl Into<Box<[u8]>>) -> Self {
        Reduction { state: State::Whole(first.into()), deleted: false }
    }

    /// Reduces `document` into this. `annotations` come from validating it.
    pub fn push(&mut self, document: &Value, annotations: &Annotations) -> Result<(), Violation> {
        if let Strategy::LastWriteWins { delete, .. } = annotations.strategy(document)? {
            *self =
                Reduction { state: State::Whole(json::to_text(document).into()), deleted: *delete };
            return Ok(());
        }
        let left = match std::mem::replace(
            &mut self.state,
            State::Combined(Partial::Value(Value::Null)),
        ) {
            State::Whole(text) => Partial::Value(json::to_value(&text)),
            State::Combined(partial) => partial,
        };
        let reduced = apply::reduce(Some(left), document, annotations)?;
        *self = Reduction { state: State::Combined(reduced.value), deleted: reduced.deleted };
        Ok(())
    }

    /// Whether the last reduction was a `delete: true`.
    pub fn is_deleted(&self) -> bool {
        self.deleted
    }

    /// The result, if it is a single document, which has therefore been validated.
    pub fn whole(&self) -> Option<&[u8]> {
        match &self.state {
            State::Whole(text) => Some(text),
            State::Combined(_) => None,
        }
    }

    pub fn to_value(&self) -> Result<Value, Violation> {
        match &self.state {
            State::Whole(text) => Ok(json::to_value(text)),
            State::Combined(partial) => partial.to_value(),
        }
    }
}

#[cfg(test)]
mod tests;
