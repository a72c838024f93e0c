//! Full reductions: folding the documents of one key, in order, by their schema's strategies.

mod apply;
pub(crate) mod as_text;
mod combine;
mod schema_merge;
mod set;
mod sum;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use combine::combine;
pub use sum::ExactSum;

use crate::json;
use crate::schema::{Annotations, ItemKey, Strategy, Violation};

/// A value part way through a reduction. Sums stay exact until the result is asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Partial {
    Value(#[serde(with = "as_text")] Value),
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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reduction {
    state: State,
    deleted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum State {
    /// One document, as canonical text: most keys never get a second, and a tree is far larger.
    Whole(#[serde(with = "serde_bytes")] Box<[u8]>),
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
