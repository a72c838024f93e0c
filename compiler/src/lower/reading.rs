//! One transform's view of its source: a column for each part of a document that it uses.

use std::borrow::Cow;
use std::collections::BTreeSet;

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::schema::Shape;
use flowc_runtime::spec::{Coercion, Field, Kind, Parameter, Selector};
use flowc_runtime::sql::{Rules, Value};

use super::scope::Scope;
use crate::ir::{Attribute, Binding, Comparison, Facts, Function, Scalar, Step};
use crate::rel::RelId;

/// Whether each token such as `0` can only be a member's name, or only an item's index.
fn is_unambiguous(root: &Shape, pointer: &Pointer) -> bool {
    let mut numeric =
        pointer.0.iter().enumerate().filter(|(_, token)| Pointer::index(token).is_some());
    numeric.all(|(depth, token)| {
        root.locate(&Pointer(pointer.0[..depth].to_vec())).is_some_and(|(parent, _)| {
            !parent.types.overlaps(if parent.properties.contains_key(token) {
                Types::ARRAY
            } else {
                Types::OBJECT
            })
        })
    })
}

/// The shape that a field has in every document that a transform reads, and whether it is in all.
fn validated<'a>(
    scope: &Scope<'a>,
    transform: usize,
    pointer: &Pointer,
) -> Option<(Cow<'a, Shape>, bool)> {
    let (spec, source) = (scope.transform(transform), scope.source(transform));
    let schema = &scope.catalog.collections[spec.source].definition.read;
    let key = source.key.iter().find(|part| part.field.pointer == *pointer);
    let is_meta = pointer.0.first().is_some_and(|first| first == "_meta");
    let is_changed = match &source.derivation {
        // Redacting comes after validating, and a table's changes get a `_meta` of their own.
        Some(derivation) => derivation.redact_salt.is_some() || is_meta,
        // A row's `_meta` is edited, and what reducing makes of an update is not validated.
        None => {
            spec.reads_rows
                && (is_meta && pointer.0.len() > 1
                    || key.is_none() && scope.reduces_updates(transform))
        }
    };
    match (is_changed, source.kind == Kind::Table && !spec.reads_rows) {
        (true, _) => None,
        // Of a deletion, only the key is validated.
        (_, true) => key.and_then(|key| {
            Some((Cow::Owned(Shape::applied_at(&schema.schema, pointer)?), key.required))
        }),
        _ => schema
            .shape
            .locate(pointer)
            .filter(|_| is_unambiguous(&schema.shape, pointer))
            .map(|(shape, required)| (Cow::Borrowed(shape), required)),
    }
}

/// What holds of a field in every document that a transform reads.
fn facts(scope: &Scope, transform: usize, pointer: &Pointer) -> Facts {
    if pointer.0.is_empty() {
        return Facts { types: Types::OBJECT, certain: true, ..Facts::NONE };
    }
    let Some((shape, certain)) = validated(scope, transform, pointer) else { return Facts::NONE };
    let rest = shape.items.as_ref().map_or(Types::ANY, |items| items.types);
    let source = &scope.catalog.collections[scope.transform(transform).source];
    let declared = source.definition.read.shape.locate(pointer);
    Facts {
        types: shape.types,
        format: shape.format,
        certain,
        items: shape.tuple.iter().fold(rest, |all, item| all | item.types),
        settled: source.derive.is_none()
            && declared.is_some_and(|(shape, _)| !shape.types.overlaps(Types::FRACTION)),
    }
}

pub fn member_facts(scope: &Scope, transform: usize, name: &str) -> Facts {
    facts(scope, transform, &Pointer::of(&[name]))
}

/// A field as it is in the document, or its default.
fn defaulted(scope: &mut Scope, transform: usize, field: &Field) -> (Scalar, Facts) {
    let facts = facts(scope, transform, &field.pointer);
    let value = match field.pointer.0.split_first() {
        None => scope.column(transform, Attribute::Document).into(),
        Some((first, rest)) => {
            let member = Scalar::Column(scope.column(transform, Attribute::Member(first.clone())));
            rest.iter().fold(member, |parent, token| parent.apply(Function::Child(token.clone())))
        }
    };
    match &field.default {
        Some(default) if !facts.certain => (
            value.with(Function::Coalesce, Scalar::json(default)),
            // A default need not pass every schema of its field.
            Facts {
                types: facts.types | Types::of(default),
                format: facts.format.filter(|_| !default.is_string()),
                certain: true,
                items: Types::ANY,
                settled: facts.settled && (default.is_i64() || !default.is_number()),
            },
        ),
        _ => (value, facts),
    }
}

pub fn parameter(scope: &mut Scope, transform: usize, parameter: &Parameter) -> Scalar {
    let (field, coercion) = match parameter {
        Parameter::Field(field, coercion) => (field, *coercion),
        Parameter::Constant(value) => {
            return Scalar::json(value).apply(Function::Bind(Binding {
                coercion: Coercion::None,
                pointer: "/".into(),
                facts: Facts::NONE,
            }));
        }
        Parameter::PublishedAt => {
            return defaulted(
                scope,
                transform,
                &Field { pointer: Pointer::of(&["_meta", "uuid"]), default: None },
            )
            .0
            .apply(Function::PublishedAt);
        }
    };
    let (value, facts) = defaulted(scope, transform, field);
    value.apply(Function::Bind(Binding { coercion, pointer: field.pointer.to_string(), facts }))
}

/// For each parameter that could be too large to bind, a step that fails if it is.
pub fn binding_guards(scope: &mut Scope, transform: usize) -> Vec<Step> {
    let (mut guards, mut met) = (Vec::new(), BTreeSet::new());
    for parameter in
        scope.transform(transform).statements.iter().flat_map(|statement| &statement.parameters)
    {
        let Parameter::Field(field, _) = parameter else { continue };
        let bounded =
            field.default.as_ref().is_none_or(|default| default.is_i64() || !default.is_u64())
                && validated(scope, transform, &field.pointer).is_some_and(|(shape, _)| {
                    shape.maximum.as_ref().is_some_and(serde_json::Number::is_i64)
                });
        let (value, facts) = defaulted(scope, transform, field);
        let guard = value.apply(Function::Bindable(field.pointer.to_string()));
        if facts.types.overlaps(Types::INTEGER) && !bounded && met.insert(&field.pointer) {
            guards.push(Step::Filter(guard));
        }
    }
    guards
}

/// The roots that fail if a document has a parameter that cannot be bound.
pub fn binding_checks(scope: &mut Scope) -> Vec<RelId> {
    let transforms = 0..scope.transforms().len();
    let check = |transform| {
        let (guards, name) = (
            binding_guards(scope, transform),
            format!("{}_bindable", scope.transform(transform).name),
        );
        (!guards.is_empty())
            .then(|| scope.check((&name, None), scope.rows(transform), vec![guards]))
    };
    Vec::from_iter(transforms.filter_map(check))
}

/// The fields whose values identify a row, if the transform reads rows.
pub fn source_key(scope: &mut Scope, transform: usize) -> Option<Vec<Scalar>> {
    let parts = scope
        .source(transform)
        .key
        .iter()
        .map(|part| defaulted(scope, transform, &part.field).0)
        .collect();
    scope.transform(transform).reads_rows.then_some(parts)
}

/// The condition under which a transform reads a document.
pub fn selection(scope: &mut Scope, transform: usize) -> Scalar {
    let Selector { include, exclude, not_before, not_after } = &scope.transform(transform).selector;
    let mut conditions = Vec::new();
    for ((field, values), wanted) in
        include.iter().map(|entry| (entry, true)).chain(exclude.iter().map(|entry| (entry, false)))
    {
        let key = defaulted(scope, transform, field).0.apply(Function::Key);
        let keys = values.iter().map(|value| {
            let mut text = Vec::new();
            flowc_runtime::semantics::key::write(
                &mut text,
                [&flowc_runtime::json::to_text(value)[..]],
            );
            key.clone().equals(Value::Json(&text).into())
        });
        conditions.push(Scalar::any(keys).apply(Function::Is(wanted)));
    }
    for (bound, refused) in
        [(not_before, Comparison::Less), (not_after, Comparison::GreaterOrEqual)]
    {
        if let Some(bound) = bound {
            let outside = Scalar::Column(scope.column(transform, Attribute::Clock))
                .with(Function::Compare(refused, Rules::PLAIN), Scalar::integer(*bound));
            conditions.push(outside.apply(Function::Is(true)).apply(Function::Not));
        }
    }
    Scalar::all(conditions)
}
