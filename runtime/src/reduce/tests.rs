use serde_json::{Value, json};

use super::*;
use crate::schema::Schema;

/// Reduces `values`, each as the member `v` of a merged document.
fn fold(schema: Value, values: Value) -> Result<Value, String> {
    let schema = Schema::of(&json!({"reduce": {"strategy": "merge"}, "properties": {"v": schema}}));
    let mut documents = values.as_array().unwrap().iter().map(|value| json!({"v": value}));
    let mut reduction = Reduction::new(json::to_text(&documents.next().unwrap()));
    for document in documents {
        reduction
            .push(&document, &schema.validate(&document).unwrap())
            .map_err(|e| e.to_string())?;
    }
    Ok(reduction.to_value().map_err(|e| e.to_string())?["v"].take())
}

fn by(strategy: &str) -> Value {
    json!({"reduce": {"strategy": strategy}})
}

#[test]
fn sums_are_exact_and_rounded_once() {
    let sum = |values| fold(by("sum"), values).map(|total| total.to_string());
    assert_eq!(sum(json!([1e16, 1.0, -1e16])).unwrap(), "1.0");
    assert_eq!(sum(json!([1e38, 1e-39, -1e38])).unwrap(), "1e-39");
    assert_eq!(sum(json!([5e-324, 5e-324])).unwrap(), "1e-323");
    assert_eq!(sum(json!([9007199254740992.0, 1, 1e-300])).unwrap(), "9007199254740994.0");
    assert_eq!(sum(json!([i64::MAX, i64::MAX, -1])).unwrap(), "18446744073709551613");
    assert_eq!(sum(json!(["0.10", 1, 0.5])).unwrap(), r#""1.6""#);
    assert!(sum(json!([u64::MAX, 1])).unwrap_err().contains("too large"));
    assert!(sum(json!([1e308, 1e308])).unwrap_err().contains("too large"));
    assert_eq!(sum(json!([1, null])).unwrap_err(), "`/v` is null, but `sum` needs a number");
}

#[test]
fn a_term_taken_back_leaves_no_trace() {
    let mut sum = ExactSum::default();
    for (term, copies) in [
        (json!(2), 1),
        (json!(0.1), 1),
        (json!("1.500"), 1),
        (json!(0.1), -1),
        (json!("1.500"), -1),
    ] {
        sum.add_json(&term, copies).unwrap();
    }
    assert_eq!(sum.to_json().unwrap().to_string(), "2");
}

#[test]
fn simple_strategies() {
    assert_eq!(fold(by("firstWriteWins"), json!([null, 1])), Ok(json!(null)));
    assert_eq!(fold(by("append"), json!([[1], [], [2, 3]])), Ok(json!([1, 2, 3])));
    assert_eq!(fold(by("append"), json!([null, [2]])), Ok(json!(null)));
    assert_eq!(fold(by("minimize"), json!([2, null, 1])), Ok(json!(null)));
    assert_eq!(fold(by("maximize"), json!([2, "a", 3])), Ok(json!("a")));
    assert_eq!(fold(by("maximize"), json!([1, 1.0])), Ok(json!(1.0)));
}

#[test]
fn a_tie_by_key_merges() {
    let schema =
        json!({"reduce": {"strategy": "maximize", "key": ["/k"]}, "properties": {"n": by("sum")}});
    let values = json!([{"k": 1, "n": 5}, {"k": 2, "n": 1}, {"n": 9}, {"k": 2, "n": 2}]);
    assert_eq!(fold(schema, values), Ok(json!({"k": 2, "n": 3})));
}

#[test]
fn arrays_merge_by_key_and_delete_removes_a_child() {
    let schema = json!({"reduce": {"strategy": "merge", "key": ["/k"]}, "items": {
        "if": {"required": ["gone"]},
        "then": {"reduce": {"strategy": "merge", "delete": true}},
        "else": by("merge"),
    }});
    let values =
        json!([[{"k": 1, "a": 1}, {"k": 3}], [{"k": 1, "b": 2}, {"k": 2}, {"k": 3, "gone": true}]]);
    assert_eq!(fold(schema, values), Ok(json!([{"k": 1, "a": 1, "b": 2}, {"k": 2}])));
}

#[test]
fn sets_remove_and_then_add() {
    let values =
        json!([{"add": [1, 2, 3]}, {"remove": [2], "add": [4]}, {"intersect": [1, 4], "add": [0]}]);
    assert_eq!(fold(by("set"), values), Ok(json!({"add": [0, 1, 4]})));
    let counts = json!({"reduce": {"strategy": "set"}, "additionalProperties": {"additionalProperties": by("sum")}});
    let values = json!([{"add": {"a": 1, "b": 1}}, {"remove": {"b": 0}, "add": {"a": 1, "b": 5}}]);
    assert_eq!(fold(counts, values), Ok(json!({"add": {"a": 2, "b": 5}})));
}

#[test]
fn schemas_merge_into_their_union() {
    let values = json!([{"type": "integer", "minimum": 3, "maximum": 4}, {"type": "integer", "minimum": 4, "maximum": 9}, {"type": "null"}]);
    let merged = fold(by("jsonSchemaMerge"), values).unwrap();
    assert_eq!(
        [&merged["type"], &merged["minimum"], &merged["maximum"]],
        [&json!(["integer", "null"]), &json!(3), &json!(9)]
    );
}

#[test]
fn a_reduce_beside_a_ref_wins_but_two_at_once_conflict() {
    let beside = json!({"$defs": {"n": by("sum")}, "$ref": "#/properties/v/$defs/n", "reduce": {"strategy": "maximize"}});
    assert_eq!(fold(beside, json!([2, 1])), Ok(json!(2)));
    let both = fold(json!({"allOf": [by("sum"), by("maximize")]}), json!([2, 1]));
    assert_eq!(both.unwrap_err(), "`/v` has two strategies, `sum` and `maximize`");
}
