//! The `set` strategy: members are taken out by `remove` or `intersect`, then put in by `add`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::apply::{merge_items, merge_members, wrong_type};
use super::{ItemKey, Partial};
use crate::schema::{Annotations, Violation};

const SHAPE: &str = "`add` and at most one of `intersect` and `remove`, all objects or all arrays";

pub(super) fn reduce(
    left: Option<Partial>,
    right: &Value,
    key: &ItemKey,
    annotations: &Annotations,
) -> Result<Partial, Violation> {
    let malformed = || wrong_type("set", SHAPE, right);
    let terms = right.as_object().ok_or_else(malformed)?;
    let (add, intersect, remove) = (terms.get("add"), terms.get("intersect"), terms.get("remove"));
    let known = add.iter().chain(&intersect.or(remove)).count();
    if known != terms.len() {
        return Err(malformed());
    }
    // A member stays if being named by the filter equals `keep_named`.
    let (filter, keep_named) = (intersect.or(remove), intersect.is_some());

    let present = match left.map(Partial::into_members) {
        None => None,
        Some(Ok(mut terms)) => terms.remove("add"),
        Some(Err(other)) => return Err(wrong_type("set", SHAPE, &other.to_value()?)),
    };
    let members = match (terms.values().next(), present) {
        (None, None) => return Ok(Partial::Object(BTreeMap::new())),
        (None, Some(present)) => Ok(present),
        (Some(Value::Array(_)), present) if terms.values().all(Value::is_array) => {
            let [add, filter] = [add, filter]
                .map(|term| term.and_then(Value::as_array).map_or(&[][..], Vec::as_slice));
            let mut kept = Vec::new();
            for item in
                present.map_or(Ok(Vec::new()), Partial::into_items).map_err(|_| malformed())?
            {
                let value = item.to_value()?;
                if filter.iter().any(|named| key.compare(&value, named).is_eq()) == keep_named {
                    kept.push(item);
                }
            }
            merge_items(kept, add, |a, b| key.compare(a, b), annotations)
        }
        (Some(_), present) if terms.values().all(Value::is_object) => {
            let mut kept = present
                .map_or(Ok(BTreeMap::new()), Partial::into_members)
                .map_err(|_| malformed())?;
            kept.retain(|name, _| {
                filter.is_some_and(|filter| filter.get(name).is_some()) == keep_named
            });
            merge_members(kept, add.and_then(Value::as_object).unwrap_or(&Map::new()), annotations)
        }
        (Some(_), _) => return Err(malformed()),
    };
    let members = members.map_err(|violation| violation.within("add"))?;
    Ok(Partial::Object(BTreeMap::from([("add".to_owned(), members)])))
}
