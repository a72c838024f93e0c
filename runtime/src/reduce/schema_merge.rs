//! The `jsonSchemaMerge` strategy: the narrowest shape that admits what either schema does.

use serde_json::{Map, Value, json};

use crate::json::{Types, order};
use crate::schema::{self, Location, Shape, Standalone, Violation};

const GENERATION: &str = "x-collection-generation-id";

/// Objects beyond this many locations, breadth first, keep their type and lose their properties.
const MAX_LOCATIONS: usize = 1000;

pub(super) fn merge(left: &Value, right: &Value) -> Result<Value, Violation> {
    let [earlier, later] =
        [left, right].map(|schema| schema.get(GENERATION).and_then(Value::as_str));
    let mut shape = match earlier.zip(later).map(|(earlier, later)| earlier.cmp(later)) {
        Some(std::cmp::Ordering::Less) => shape_of(right)?,
        Some(std::cmp::Ordering::Greater) => shape_of(left)?,
        _ => shape_of(left)?.union(shape_of(right)?),
    };
    cap(&mut shape);
    let mut merged = keywords(&shape);
    merged.insert("$schema".into(), json!("https://json-schema.org/draft/2019-09/schema"));
    merged.extend(earlier.max(later).map(|generation| (GENERATION.into(), json!(generation))));
    Ok(Value::Object(merged))
}

fn shape_of(value: &Value) -> Result<Shape, Violation> {
    match schema::build(&mut Standalone(value), &Location::default(), value) {
        Ok((schema, _)) => Ok(Shape::infer(&schema)),
        Err(errors) => Err(Violation::new(format!("is not a schema: {}", errors[0].message))),
    }
}

fn cap(root: &mut Shape) {
    let mut budget = MAX_LOCATIONS;
    let mut pending = std::collections::VecDeque::from([root]);
    while let Some(shape) = pending.pop_front() {
        match budget.checked_sub(shape.properties.len()) {
            Some(left) => budget = left,
            None => (shape.properties, shape.additional) = Default::default(),
        }
        pending.extend(shape.properties.values_mut().map(|property| &mut property.shape));
        pending.extend(
            shape
                .tuple
                .iter_mut()
                .chain(shape.items.as_deref_mut())
                .chain(shape.additional.as_deref_mut()),
        );
    }
}

fn to_schema(shape: &Shape) -> Value {
    if shape.types == Types::NONE { Value::Bool(false) } else { Value::Object(keywords(shape)) }
}

fn keywords(shape: &Shape) -> Map<String, Value> {
    let types = match shape.types.names().as_slice() {
        _ if shape.types == Types::ANY => Value::Null,
        [only] => json!(only),
        several => json!(several),
    };
    let mut values = shape.values.clone();
    values.iter_mut().for_each(|values| values.sort_by(order::compare));
    let properties: Map<_, _> =
        shape.properties.iter().map(|(name, p)| (name.clone(), to_schema(&p.shape))).collect();
    let required: Vec<_> =
        shape.properties.iter().filter(|(_, p)| p.required).map(|(name, _)| name).collect();
    let tuple: Vec<_> = shape.tuple.iter().map(to_schema).collect();
    let rest = if tuple.is_empty() { "items" } else { "additionalItems" };
    let positive = |count: usize| (count > 0).then_some(count);
    let keywords = [
        (Types::ANY, "type", types),
        (Types::ANY, "enum", json!(values)),
        (Types::ANY, "default", json!(shape.default)),
        (Types::STRING, "format", json!(shape.format)),
        (Types::STRING, "contentEncoding", json!(shape.base64.then_some("base64"))),
        (Types::STRING, "minLength", json!(positive(shape.min_length))),
        (Types::STRING, "maxLength", json!(shape.max_length)),
        (Types::NUMBER, "minimum", json!(shape.minimum)),
        (Types::NUMBER, "maximum", json!(shape.maximum)),
        (Types::ARRAY, "items", json!((!tuple.is_empty()).then_some(tuple))),
        (Types::ARRAY, rest, json!(shape.items.as_deref().map(to_schema))),
        (Types::ARRAY, "minItems", json!(positive(shape.min_items))),
        (Types::ARRAY, "maxItems", json!(shape.max_items)),
        (Types::OBJECT, "properties", json!((!properties.is_empty()).then_some(properties))),
        (Types::OBJECT, "required", json!((!required.is_empty()).then_some(required))),
        (Types::OBJECT, "additionalProperties", json!(shape.additional.as_deref().map(to_schema))),
    ];
    let stated = keywords
        .into_iter()
        .filter(|(types, _, value)| shape.types.overlaps(*types) && !value.is_null());
    stated.map(|(_, name, value)| (name.to_owned(), value)).collect()
}
