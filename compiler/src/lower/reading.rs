//! One transform's view of its source: a column for each part of a document that it uses.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::schema::Shape;
use flowc_runtime::spec::{self, Coercion, Field, Kind, Parameter, Selector};
use flowc_runtime::sql::{Rules, Value};

use super::planner::Planner;
use crate::ir::{Binding, Column, ColumnId, ColumnSet, Comparison, Facts, Function, Need, Scalar};

/// The first readings are the transforms' own, and have their numbers. A join adds one more.
pub struct Reading {
    pub transform: usize,
    columns: BTreeMap<Need, ColumnId>,
}

impl Reading {
    pub fn new(transform: usize) -> Reading {
        Reading { transform, columns: BTreeMap::new() }
    }

    pub fn columns(&self) -> ColumnSet {
        self.columns.values().copied().collect()
    }
}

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

impl<'a> Planner<'a> {
    pub fn transform(&self, reading: usize) -> &'a spec::Transform {
        &self.collection().transforms()[self.readings[reading].transform]
    }

    pub fn source(&self, reading: usize) -> &'a spec::Collection {
        &self.catalog.pipeline.collections[self.transform(reading).source]
    }

    /// Another document of `transform`'s, with columns of its own.
    pub fn add_reading(&mut self, transform: usize) -> usize {
        self.readings.push(Reading::new(transform));
        self.readings.len() - 1
    }

    /// An expression over one reading, as the same expression over another of the same source.
    pub fn moved(&mut self, scalar: Scalar, from: usize, to: usize) -> Scalar {
        let used = scalar
            .free()
            .into_iter()
            .filter_map(|column| Some((self.plan.columns[column].need.clone()?, column)));
        let used: Vec<_> = used
            .filter(|(need, column)| self.readings[from].columns.get(need) == Some(column))
            .collect();
        scalar.substituted(
            &used.into_iter().map(|(need, column)| (column, self.need(to, need).into())).collect(),
        )
    }

    /// The reading whose document a column is part of.
    pub fn owner(&self, column: ColumnId) -> Option<usize> {
        let need = self.plan.columns[column].need.as_ref()?;
        self.readings.iter().position(|reading| reading.columns.get(need) == Some(&column))
    }

    pub fn need(&mut self, transform: usize, need: Need) -> ColumnId {
        if let Some(column) = self.readings[transform].columns.get(&need) {
            return *column;
        }
        let (name, facts) = match &need {
            Need::Identity => ("identity", None),
            Need::Arrival => ("arrival", None),
            Need::Clock => ("clock", None),
            Need::Document => ("source", None),
            Need::Member(name) => {
                (name.as_str(), Some(self.facts(transform, &Pointer::of(&[name]))))
            }
        };
        let column = self.plan.columns.add_column(Column {
            name: name.to_owned(),
            need: Some(need.clone()),
            facts,
        });
        self.readings[transform].columns.insert(need, column);
        column
    }

    /// The shape that a field has in every document that a transform reads, and whether it is in all.
    fn validated(&self, transform: usize, pointer: &Pointer) -> Option<(Cow<'a, Shape>, bool)> {
        let (spec, source) = (self.transform(transform), self.source(transform));
        let schema = &self.catalog.collections[spec.source].definition.read;
        let key = source.key.iter().find(|part| part.field.pointer == *pointer);
        let is_meta = pointer.0.first().is_some_and(|first| first == "_meta");
        let is_changed = match &source.derivation {
            // Redacting comes after validating, and a table's changes get a `_meta` of their own.
            Some(derivation) => derivation.redact_salt.is_some() || is_meta,
            // A row's `_meta` is edited, and what reducing makes of an update is not validated.
            None => {
                spec.reads_rows
                    && (is_meta && pointer.0.len() > 1
                        || key.is_none()
                            && self.reduces_updates[self.readings[transform].transform])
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
    fn facts(&self, transform: usize, pointer: &Pointer) -> Facts {
        if pointer.0.is_empty() {
            return Facts { types: Types::OBJECT, certain: true, ..Facts::NONE };
        }
        let Some((shape, certain)) = self.validated(transform, pointer) else { return Facts::NONE };
        let rest = shape.items.as_ref().map_or(Types::ANY, |items| items.types);
        let source = &self.catalog.collections[self.transform(transform).source];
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

    /// A field as it is in the document, or its default.
    pub fn field(&mut self, transform: usize, field: &Field) -> (Scalar, Facts) {
        let facts = self.facts(transform, &field.pointer);
        let value = match field.pointer.0.split_first() {
            None => self.need(transform, Need::Document).into(),
            Some((first, rest)) => {
                let member = Scalar::Column(self.need(transform, Need::Member(first.clone())));
                rest.iter()
                    .fold(member, |parent, token| parent.apply(Function::Child(token.clone())))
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

    pub fn parameter(&mut self, transform: usize, parameter: &Parameter) -> Scalar {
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
                return self
                    .field(
                        transform,
                        &Field { pointer: Pointer::of(&["_meta", "uuid"]), default: None },
                    )
                    .0
                    .apply(Function::PublishedAt);
            }
        };
        let (value, facts) = self.field(transform, field);
        value.apply(Function::Bind(Binding { coercion, pointer: field.pointer.to_string(), facts }))
    }

    /// For each parameter that could be too large to bind, a condition that fails if it is.
    pub fn binding_guards(&mut self, transform: usize) -> Vec<Scalar> {
        let (mut guards, mut met) = (Vec::new(), BTreeSet::new());
        for parameter in
            self.transform(transform).statements.iter().flat_map(|statement| &statement.parameters)
        {
            let Parameter::Field(field, _) = parameter else { continue };
            let bounded =
                field.default.as_ref().is_none_or(|default| default.is_i64() || !default.is_u64())
                    && self.validated(transform, &field.pointer).is_some_and(|(shape, _)| {
                        shape.maximum.as_ref().is_some_and(serde_json::Number::is_i64)
                    });
            let (value, facts) = self.field(transform, field);
            let guard = value.apply(Function::Bindable(field.pointer.to_string()));
            if facts.types.overlaps(Types::INTEGER) && !bounded && met.insert(&field.pointer) {
                guards.push(guard);
            }
        }
        guards
    }

    /// The fields whose values identify a row, if the transform reads rows.
    pub fn source_key(&mut self, transform: usize) -> Option<Vec<Scalar>> {
        let parts = self
            .source(transform)
            .key
            .iter()
            .map(|part| self.field(transform, &part.field).0)
            .collect();
        self.transform(transform).reads_rows.then_some(parts)
    }

    /// The condition under which a transform reads a document.
    pub fn selection(&mut self, transform: usize) -> Scalar {
        let Selector { include, exclude, not_before, not_after } =
            &self.transform(transform).selector;
        let mut conditions = Vec::new();
        for ((field, values), wanted) in include
            .iter()
            .map(|entry| (entry, true))
            .chain(exclude.iter().map(|entry| (entry, false)))
        {
            let key = self.field(transform, field).0.apply(Function::Key);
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
                let outside = Scalar::Column(self.need(transform, Need::Clock))
                    .with(Function::Compare(refused, Rules::PLAIN), Scalar::integer(*bound));
                conditions.push(outside.apply(Function::Is(true)).apply(Function::Not));
            }
        }
        Scalar::all(conditions)
    }
}
