//! One step of a reduction: an earlier value, if there is one, and a later one.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{ExactSum, ItemKey, Partial, Strategy, schema_merge, set};
use crate::error::excerpt;
use crate::json::order;
use crate::schema::{Annotations, Violation};

pub(super) struct Reduced {
    pub value: Partial,
    pub deleted: bool,
}

pub(super) fn reduce(
    left: Option<Partial>,
    right: &Value,
    annotations: &Annotations,
) -> Result<Reduced, Violation> {
    let strategy = annotations.strategy(right)?;
    let take_right = || Partial::Value(right.clone());
    let value = match (strategy, left) {
        (Strategy::Merge { key, .. }, left) => merge(left, right, key, annotations)?,
        (Strategy::Set { key }, left) => set::reduce(left, right, key, annotations)?,
        (Strategy::Sum {}, left) => sum(left, right)?,
        (Strategy::Append {}, left) => append(left, right)?,
        (Strategy::LastWriteWins { .. }, _) | (_, None) => take_right(),
        (Strategy::FirstWriteWins {}, Some(left)) => left,
        (Strategy::JsonSchemaMerge {}, Some(left)) => {
            Partial::Value(schema_merge::merge(&left.to_value()?, right)?)
        }
        (Strategy::Minimize { key } | Strategy::Maximize { key }, Some(left)) => {
            let minimize = matches!(strategy, Strategy::Minimize { .. });
            match key.compare(&left.to_value()?, right) {
                Ordering::Equal if !key.0.is_empty() && (right.is_object() || right.is_array()) => {
                    merge(Some(left), right, &ItemKey::default(), annotations)?
                }
                Ordering::Less if minimize => left,
                Ordering::Greater if !minimize => left,
                _ => take_right(),
            }
        }
    };
    let deleted = matches!(
        strategy,
        Strategy::LastWriteWins { delete: true, .. } | Strategy::Merge { delete: true, .. }
    );
    Ok(Reduced { value, deleted })
}

impl ItemKey {
    /// A missing part sorts before null.
    pub(super) fn compare(&self, left: &Value, right: &Value) -> Ordering {
        if self.0.is_empty() {
            return order::compare(left, right);
        }
        order::first_difference(self.0.iter().map(|pointer| {
            match (pointer.get(left), pointer.get(right)) {
                (Some(a), Some(b)) => order::compare(a, b),
                (a, b) => a.is_some().cmp(&b.is_some()),
            }
        }))
    }
}

pub(super) fn wrong_type(strategy: &str, wanted: &str, found: &Value) -> Violation {
    Violation::new(format!("is {}, but `{strategy}` needs {wanted}", excerpt(found)))
}

fn sum(left: Option<Partial>, right: &Value) -> Result<Partial, Violation> {
    let mut sum = match left {
        Some(Partial::Sum(sum)) => sum,
        Some(first) => {
            let mut sum = Box::<ExactSum>::default();
            sum.add_json(&first.to_value()?, 1)?;
            sum
        }
        // A lone term keeps its spelling.
        None => return Ok(Partial::Value(right.clone())),
    };
    sum.add_json(right, 1)?;
    Ok(Partial::Sum(sum))
}

fn append(left: Option<Partial>, right: &Value) -> Result<Partial, Violation> {
    let Value::Array(more) = right else { return Err(wrong_type("append", "an array", right)) };
    let mut items = match left.map(Partial::into_items) {
        None => Vec::new(),
        Some(Ok(items)) => items,
        Some(Err(null @ Partial::Value(Value::Null))) => return Ok(null),
        Some(Err(other)) => return Err(wrong_type("append", "an array", &other.to_value()?)),
    };
    items.extend(more.iter().cloned().map(Partial::Value));
    Ok(Partial::Array(items))
}

fn merge(
    left: Option<Partial>,
    right: &Value,
    key: &ItemKey,
    annotations: &Annotations,
) -> Result<Partial, Violation> {
    match right {
        Value::Object(members) => {
            let left = left.and_then(|left| left.into_members().ok()).unwrap_or_default();
            merge_members(left, members, annotations)
        }
        Value::Array(items) => {
            let left = left.and_then(|left| left.into_items().ok()).unwrap_or_default();
            // Without a key, the next items always match, which is merging by index.
            let place = |a: &Value, b: &Value| {
                if key.0.is_empty() { Ordering::Equal } else { key.compare(a, b) }
            };
            merge_items(left, items, place, annotations)
        }
        _ => Err(wrong_type("merge", "an object or an array", right)),
    }
}

pub(super) fn merge_members(
    mut members: BTreeMap<String, Partial>,
    right: &Map<String, Value>,
    annotations: &Annotations,
) -> Result<Partial, Violation> {
    for (name, value) in right {
        let reduced =
            reduce(members.remove(name), value, annotations).map_err(|e| e.within(name))?;
        if !reduced.deleted {
            members.insert(name.clone(), reduced.value);
        }
    }
    Ok(Partial::Object(members))
}

/// Merges two lists that are sorted by `place`, reducing the items that match.
pub(super) fn merge_items(
    left: Vec<Partial>,
    right: &[Value],
    place: impl Fn(&Value, &Value) -> Ordering,
    annotations: &Annotations,
) -> Result<Partial, Violation> {
    let mut merged = Vec::with_capacity(left.len().max(right.len()));
    let mut left = left.into_iter().peekable();
    for (index, item) in right.iter().enumerate() {
        let mut matching = None;
        while let Some(next) = left.peek() {
            match place(&next.to_value()?, item) {
                Ordering::Less => merged.extend(left.next()),
                Ordering::Equal => {
                    matching = left.next();
                    break;
                }
                Ordering::Greater => break,
            }
        }
        let reduced = reduce(matching, item, annotations).map_err(|e| e.within(index))?;
        if !reduced.deleted {
            merged.push(reduced.value);
        }
    }
    merged.extend(left);
    Ok(Partial::Array(merged))
}
