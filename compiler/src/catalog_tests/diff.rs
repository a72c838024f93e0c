//! Compares what a collection holds with what a verify step expects.

use std::collections::BTreeMap;

use flowc_runtime::error::{counted, excerpt};
use flowc_runtime::json::{self, Pointer, order};
use flowc_runtime::reduce::Reduction;
use flowc_runtime::semantics::publish::cannot_reduce;
use flowc_runtime::spec::{Collection, Kind};
use serde_json::Value;

use super::engine::FinalState;
use super::script::sort_key;
use crate::catalog::{Catalog, Node, Step, observer_of, partition_selector};
use crate::diagnostic::{Diagnostic, Report, Span};

const MOST_SHOWN: usize = 20;

/// The documents that a verify sees, in key order.
pub fn documents_of(
    catalog: &Catalog,
    step: &Step,
    output: &FinalState,
) -> Result<Vec<Value>, Diagnostic> {
    let rows_of =
        |name: String| output.iter().filter(move |(own, _)| *own == name).map(|(_, row)| row);
    let observer = observer_of(&step.collection);
    let Some(id) = catalog.find(&step.collection).filter(|_| catalog.find(&observer).is_some())
    else {
        return Ok(rows_of(step.collection.clone()).cloned().collect());
    };
    let collection = &catalog.pipeline.collections[id];
    let selector = partition_selector(
        step.partitions.as_ref(),
        &catalog.collections[id].definition,
        &mut Report::default(),
    );
    let documents = rows_of(observer).filter_map(|row| row["documents"].as_array()).flatten();

    let mut by_key: BTreeMap<_, Reduction> = BTreeMap::new();
    for document in documents.filter(|document| selector.selects(document, None)) {
        let key = sort_key(collection, document);
        match by_key.get_mut(&key) {
            Some(reduction) if collection.kind == Kind::Log => {
                collection.reduce(reduction, document)?
            }
            _ => drop(by_key.insert(key, Reduction::new(json::to_text(document)))),
        }
    }
    by_key
        .values()
        .map(|reduction| Ok(reduction.to_value().map_err(|violation| cannot_reduce(&violation))?))
        .collect()
}

pub fn compare(catalog: &Catalog, step: &Step, held: &[Value]) -> Result<(), Diagnostic> {
    let Some(id) = catalog.find(&step.collection) else { return Ok(()) };
    let collection = &catalog.pipeline.collections[id];
    let mut faults: Vec<(Span, String)> = Vec::new();
    for pair in paired(collection, &step.documents, held) {
        let named = |document: &Value| {
            format!("key {}", excerpt(String::from_utf8_lossy(&collection.key_of(document))))
        };
        match pair {
            (Some(expected), Some(actual)) => {
                let mut fields = Vec::new();
                mismatches(expected, Some(actual), &Pointer::default(), &mut fields);
                faults.extend(
                    fields
                        .into_iter()
                        .map(|(span, how)| (span, format!("{}: {how}", named(actual)))),
                );
            }
            (Some(expected), None) => faults.push((
                expected.span(),
                format!(
                    "{}: missing, expected {}",
                    named(expected.value()),
                    excerpt(expected.value())
                ),
            )),
            (None, actual) => faults.extend(actual.map(|actual| {
                (
                    step.span.clone(),
                    format!(
                        "{}: not expected, found {}",
                        named(actual),
                        excerpt(without_meta(actual))
                    ),
                )
            })),
        }
    }
    let Some((first, _)) = faults.first() else { return Ok(()) };
    let summary =
        format!("expected {}, and found {}", counted(step.documents.len(), "document"), held.len());
    let more =
        (faults.len() > MOST_SHOWN).then(|| format!("and {} more", faults.len() - MOST_SHOWN));
    let notes = faults.iter().take(MOST_SHOWN).map(|(_, how)| how.clone()).chain(more).collect();
    Err(Diagnostic { notes, ..Diagnostic::error(summary).at(first) })
}

fn without_meta(document: &Value) -> Value {
    let members = document.as_object().into_iter().flatten().filter(|(name, _)| *name != "_meta");
    members.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Pairs documents by position, as Estuary does. If the counts differ, the test fails anyway, and
/// pairing by key gives a clearer report.
fn paired<'d>(
    collection: &Collection,
    expected: &'d [Node],
    held: &'d [Value],
) -> Vec<(Option<&'d Node>, Option<&'d Value>)> {
    let has_key = |node: &Node| {
        collection.key.iter().all(|part| part.field.pointer.get(node.value()).is_some())
    };
    let by_key = expected.len() != held.len() && expected.iter().all(has_key);
    let (mut pairs, mut held) = (Vec::new(), held.iter().peekable());
    for node in expected {
        let place =
            |actual: &Value| sort_key(collection, actual).cmp(&sort_key(collection, node.value()));
        while let Some(extra) = held.next_if(|actual| by_key && place(actual).is_lt()) {
            pairs.push((None, Some(extra)));
        }
        pairs.push((Some(node), held.next_if(|actual| !by_key || place(actual).is_eq())));
    }
    pairs.extend(held.map(|extra| (None, Some(extra))));
    pairs
}

/// An expected object may leave members out. All else must be there in full.
fn mismatches(
    expected: &Node,
    actual: Option<&Value>,
    at: &Pointer,
    found: &mut Vec<(Span, String)>,
) {
    let mut within = |token: String, actual: Option<&Value>| {
        mismatches(&expected.at(expected.pointer.child(&token)), actual, &at.child(&token), found)
    };
    match (expected.value(), actual) {
        (Value::Object(members), Some(Value::Object(actual))) => {
            members.keys().for_each(|name| within(name.clone(), actual.get(name)))
        }
        (Value::Array(items), Some(Value::Array(actual))) if items.len() == actual.len() => actual
            .iter()
            .enumerate()
            .for_each(|(index, item)| within(index.to_string(), Some(item))),
        (wanted, Some(actual)) if is_equal(wanted, actual) => {}
        // Estuary's tests write these for the UUID that it gives every document.
        (wanted, _) if at.is(&["_meta", "uuid"]) && *wanted == "flow-uuid" => {}
        (wanted, None)
            if at.is(&["_meta"]) && *wanted == serde_json::json!({"uuid": "flow-uuid"}) => {}
        (wanted, actual) => {
            let actual = actual.map_or("missing".into(), excerpt);
            found.push((
                expected.span(),
                format!("`{at}` is {actual}, expected {}", excerpt(wanted)),
            ));
        }
    }
}

fn is_equal(a: &Value, b: &Value) -> bool {
    match a.as_f64().zip(b.as_f64()) {
        Some((x, y)) if a.is_f64() && b.is_f64() => {
            (x - y).abs() <= f64::EPSILON * x.abs().max(y.abs()).max(1.0)
        }
        _ => order::compare(a, b).is_eq(),
    }
}
