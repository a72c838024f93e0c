//! Estuary's partial reduction: one value that has the effect of two, whatever came before them.

use std::cmp::Ordering;

use serde_json::{Map, Value};

use super::{ItemKey, Partial, Strategy, apply};
use crate::schema::Annotations;

/// `None` if no value does, or if reducing them is an error, which is then met in full later.
pub fn combine(left: &Value, right: &Value, annotations: &Annotations) -> Option<Value> {
    match annotations.strategy(right).ok()? {
        Strategy::LastWriteWins { associative, .. } => {
            (*associative || left == right).then(|| right.clone())
        }
        Strategy::Merge { key, .. } => {
            // Without a key, the next items always match, which is merging by index.
            let place = |a: &Value, b: &Value| {
                if key.0.is_empty() { Ordering::Equal } else { key.compare(a, b) }
            };
            unite(left, right, &place, &|left, right| combine(left, right, annotations))
        }
        Strategy::Set { key } => {
            combine_sets(left.as_object()?, right.as_object()?, key, annotations)
        }
        _ => apply::reduce(Some(Partial::Value(left.clone())), right, annotations)
            .ok()?
            .value
            .to_value()
            .ok(),
    }
}

/// Two objects by member, or two arrays that are sorted by `place`.
fn unite(
    left: &Value,
    right: &Value,
    place: &dyn Fn(&Value, &Value) -> Ordering,
    both: &dyn Fn(&Value, &Value) -> Option<Value>,
) -> Option<Value> {
    let join = |left: Option<&Value>, right: &Value| {
        left.map_or_else(|| Some(right.clone()), |left| both(left, right))
    };
    if let (Value::Object(left), Value::Object(right)) = (left, right) {
        let mut members = left.clone();
        for (name, value) in right {
            members.insert(name.clone(), join(left.get(name), value)?);
        }
        return Some(members.into());
    }
    let (mut left, mut items) = (left.as_array()?.iter().peekable(), Vec::new());
    for item in right.as_array()? {
        items
            .extend(std::iter::from_fn(|| left.next_if(|next| place(next, item).is_lt())).cloned());
        items.push(join(left.next_if(|next| place(next, item).is_eq()), item)?);
    }
    Some(items.into_iter().chain(left.cloned()).collect())
}

/// The members of `term` that `filter` names, or else those that it does not.
fn select(term: &Value, filter: &Value, named: bool, key: &ItemKey) -> Option<Value> {
    if let (Value::Object(members), Value::Object(filter)) = (term, filter) {
        let kept = members.iter().filter(|(name, _)| filter.contains_key(*name) == named);
        return Some(kept.map(|(name, value)| (name.clone(), value.clone())).collect());
    }
    let (items, filter) = (term.as_array()?, filter.as_array()?);
    let is_kept =
        |item: &&Value| filter.iter().any(|other| key.compare(item, other).is_eq()) == named;
    Some(items.iter().filter(is_kept).cloned().collect())
}

/// A set's `intersect`, with true, or its `remove`.
fn filter_of(set: &Map<String, Value>) -> Option<(&Value, bool)> {
    set.get("intersect").map(|term| (term, true)).or_else(|| Some((set.get("remove")?, false)))
}

fn combine_sets(
    left: &Map<String, Value>,
    right: &Map<String, Value>,
    key: &ItemKey,
    annotations: &Annotations,
) -> Option<Value> {
    let place = |a: &Value, b: &Value| key.compare(a, b);
    let kept = match (left.get("add"), filter_of(right)) {
        (Some(added), Some((filter, named))) => Some(select(added, filter, named, key)?),
        (added, _) => added.cloned(),
    };
    let add = match (kept, right.get("add")) {
        (Some(kept), Some(added)) => {
            Some(unite(&kept, added, &place, &|a, b| combine(a, b, annotations))?)
        }
        (kept, added) => kept.or_else(|| added.cloned()),
    };
    // What came before both must still be filtered by both.
    let pending = match (filter_of(left), filter_of(right)) {
        (Some((a, false)), Some((b, false))) => {
            Some((unite(a, b, &place, &|_, b| Some(b.clone()))?, false))
        }
        (Some((kept, true)), Some((filter, named)))
        | (Some((filter, named)), Some((kept, true))) => {
            Some((select(kept, filter, named, key)?, true))
        }
        (one, other) => one.or(other).map(|(term, named)| (term.clone(), named)),
    };
    let pending = pending.map(|(term, named)| (if named { "intersect" } else { "remove" }, term));
    Some(add.map(|add| ("add", add)).into_iter().chain(pending).collect())
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::reduce::Reduction;
    use crate::schema::Schema;

    fn schema() -> Schema {
        let counts = json!({
            "reduce": {"strategy": "lastWriteWins"},
            "additionalProperties": {"reduce": {"strategy": "sum"}},
        });
        Schema::of(&json!({"reduce": {"strategy": "merge"}, "properties": {
            "named": {"reduce": {"strategy": "set"}, "additionalProperties": counts},
            "listed": {"reduce": {"strategy": "set"}},
            "sorted": {"reduce": {"strategy": "merge", "key": [""]}},
            "event": {"reduce": {"strategy": "lastWriteWins", "associative": false}},
        }}))
    }

    fn random_document(rng: &mut StdRng) -> Value {
        let mut names = || Vec::from_iter(["a", "b", "c"].into_iter().filter(|_| rng.random()));
        let [added, filtered, sorted, choice] = [(); 4].map(|()| names());
        let counts = |names: &[&str]| Value::from_iter(names.iter().map(|name| (*name, 1)));
        let filter = if choice.len().is_multiple_of(2) { "remove" } else { "intersect" };
        json!({
            "named": {"add": counts(&added), filter: counts(&filtered)},
            "listed": {"add": added, filter: filtered},
            "sorted": sorted,
        })
    }

    #[test]
    fn combining_two_documents_first_changes_no_result() {
        let (schema, mut rng) = (schema(), StdRng::seed_from_u64(1));
        let reduced = |documents: &[&Value]| {
            let mut reduction = Reduction::new(crate::json::to_text(documents[0]));
            documents[1..]
                .iter()
                .for_each(|each| reduction.push(each, &schema.validate(each).unwrap()).unwrap());
            reduction.to_value().unwrap()
        };
        for _ in 0..2000 {
            let [a, b, c] = [(); 3].map(|()| random_document(&mut rng));
            let both = combine(&b, &c, &schema.validate(&c).unwrap()).unwrap();
            assert_eq!(reduced(&[&a, &both]), reduced(&[&a, &b, &c]), "{a} {b} {c}");
        }
    }

    #[test]
    fn what_is_not_associative_stays_apart() {
        let (schema, later) = (schema(), json!({"event": 2, "sorted": []}));
        let combined = |earlier| combine(&earlier, &later, &schema.validate(&later).unwrap());
        assert_eq!([json!({"event": 1}), json!({"sorted": null})].map(combined), [None, None]);
        assert_eq!(combined(json!({"event": 2})), Some(later.clone()));
    }
}
