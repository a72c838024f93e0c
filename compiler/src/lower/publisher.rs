//! A statement that publishes, and the code that checks what it publishes.

use std::collections::BTreeMap;

use flowc_runtime::json::Types;
use flowc_runtime::schema::{Keyword, Schema};

use super::determine::Known;
use super::order::check_order;
use super::reads::{self, Position};
use super::scope::Scope;
use super::statement::Statement;
use super::stream;
use super::template::{Template, key_parts, member, passed_through, template};
use crate::ir::{
    Check, Classes, Column, ColumnId, ColumnSet, Facts, Function, Lowered, Part, Query, Scalar,
    Step, asserts,
};
use crate::rel::{Graph, RelId, StatementId};

pub struct Publisher {
    pub statement: StatementId,
    pub stream: RelId,
    /// The steps that run on each row of the stream. None of them touches a table.
    pub steps: Vec<Step>,
    pub template: Template,
    /// The arrival and the time of the read that first publishes, if it is not the transform's own.
    pub cause: Option<[Scalar; 2]>,
    /// The position of the read that publishes, if that is not the transform's own read.
    pub read_at: Option<Scalar>,
    /// True if this publisher replaces the statements of several transforms.
    pub is_merged: bool,
    /// Columns that tell apart the rows of one read, if any are known to.
    pub row_key: Option<Vec<ColumnId>>,
}

impl Publisher {
    /// Whether the documents of one read come in an order that SQL fixes.
    pub fn is_ordered(&self, graph: &Graph) -> bool {
        let multiplies = self.steps.iter().any(Step::multiplies);
        let loops_are_nested = !multiplies || stream::ordinals(graph, self.stream).is_empty();
        !self.is_merged
            && stream::is_ordered(graph, self.stream)
            && crate::ir::is_ordered(&self.steps)
            && loops_are_nested
    }
}

/// A publisher's steps, followed by those that name its fields.
pub struct Named {
    pub steps: Vec<Step>,
    pub template: Template,
}

pub fn publisher(
    scope: &mut Scope,
    statement: &Statement,
    stream: RelId,
    query: Query,
) -> Lowered<Publisher> {
    let (transform, statement) = (statement.transform, statement.index);
    check_order(scope, &query)?;
    let mut template =
        template(scope, &scope.transform(transform).statements[statement].shape, &query.outputs);
    if scope.redacts() {
        template = Template::whole(template.document().apply(Function::Accept(scope.id)));
    }
    Ok(Publisher {
        statement: (transform, statement),
        stream,
        steps: query.steps,
        template,
        cause: None,
        read_at: None,
        is_merged: false,
        row_key: None,
    })
}

/// What is the same in all the documents with one key that one read publishes.
pub fn known_within_read(scope: &mut Scope, publisher: &Publisher) -> Known {
    let key = key_parts(scope, &publisher.template);
    let read = if publisher.is_merged {
        ColumnSet::new()
    } else {
        scope.columns_of(publisher.statement.0)
    };
    stream::dependencies(scope.graph, publisher.stream).given(&key, read)
}

/// Gives each field of the template a column, so that it is computed once however it is used.
fn name_fields(scope: &mut Scope, mut steps: Vec<Step>, template: &Template) -> Named {
    let mut template = template.clone();
    let mut columns: BTreeMap<Scalar, ColumnId> = BTreeMap::new();
    let names: Vec<String> = template
        .base
        .iter()
        .map(|_| "base".to_owned())
        .chain(template.members.keys().cloned())
        .collect();
    for (name, field) in names
        .iter()
        .zip(template.scalars_mut())
        .filter(|(_, field)| !matches!(field, Scalar::Column(_) | Scalar::Literal(_)))
    {
        let known = columns.get(field).copied().filter(|_| !field.is_volatile());
        let column = known.unwrap_or_else(|| {
            let facts = Some(facts_of(scope, field));
            let column = scope.graph.columns.add_column(Column { facts, ..Column::named(name) });
            steps.push(Step::Let { column, value: field.clone(), eager: true });
            column
        });
        columns.insert(std::mem::replace(field, column.into()), column);
    }
    Named { steps, template }
}

pub fn facts_of(scope: &Scope, field: &Scalar) -> Facts {
    match field {
        Scalar::Column(column) => scope.graph.columns[*column].facts.unwrap_or(Facts::NONE),
        Scalar::Literal(literal) => {
            match literal.value().bytes().map(flowc_runtime::json::to_value) {
                Some(value) => Facts { types: Types::of(&value), certain: true, ..Facts::NONE },
                None => Facts { types: Types::NONE, certain: false, ..Facts::NONE },
            }
        }
        Scalar::Call(Function::Publish | Function::Embed, arguments) => {
            let classes = arguments[0].classes();
            let null = if classes.overlaps(Classes::NULL) { Types::NULL } else { Types::NONE };
            Facts {
                types: if classes.within(Classes::INTEGER) {
                    Types::INTEGER | null
                } else {
                    Types::ANY
                },
                certain: true,
                ..Facts::NONE
            }
        }
        Scalar::Call(Function::Rounded, field) => {
            let facts = facts_of(scope, &field[0]);
            // A fraction may round to a whole number.
            Facts { types: facts.types | Types::INTEGER, ..facts }
        }
        Scalar::Call(Function::Coalesce, alternatives) => alternatives
            .iter()
            .map(|field| facts_of(scope, field))
            .fold(Facts { types: Types::NONE, certain: false, ..Facts::NONE }, |all, next| Facts {
                types: all.types | next.types,
                format: if all.types.overlaps(Types::STRING) {
                    all.format.filter(|_| !next.types.overlaps(Types::STRING))
                } else {
                    next.format
                },
                certain: all.certain || next.certain,
                ..Facts::NONE
            }),
        _ => Facts::NONE,
    }
}

fn passes(scope: &mut Scope, name: &str, check: &Check, field: Scalar) -> Scalar {
    let facts = facts_of(scope, &field);
    if check.asks_only_type_of(facts) {
        let is_known = check.types.contains(facts.types);
        return if is_known { Scalar::TRUE } else { field.apply(Function::HasType(check.types)) };
    }
    let entry = (name.to_owned(), check.clone());
    let index = scope.graph.checks.iter().position(|known| *known == entry).unwrap_or_else(|| {
        scope.graph.checks.push(entry);
        scope.graph.checks.len() - 1
    });
    field.apply(Function::Passes(scope.id, index))
}

/// A step that stops the run unless the document is valid. The general validator, which `full`
/// calls, is asked only if a quick check of the fields fails.
pub fn validation(scope: &mut Scope, template: &Template, full: Function) -> Option<Step> {
    let root = Check::of(scope.collection().write_schema());
    let opaque = template.base.as_ref().filter(|_| passed_through(scope, template).is_none());
    let has_stranger = || {
        template.base.is_some()
            || template.members.keys().any(|name| !root.properties.contains_key(name))
    };
    let quick = if let Some(base) = opaque {
        passes(scope, "document", &root, base.clone())
    } else if !root.general.is_empty() || root.values.is_some() || !root.open && has_stranger() {
        Scalar::FALSE
    } else {
        let mut conditions = Vec::new();
        for (name, (check, required)) in &root.properties {
            let field = member(scope, template, name);
            conditions.extend(
                (*required && !facts_of(scope, &field).certain).then(|| field.clone().not_null()),
            );
            conditions.push(passes(scope, name, check, field));
        }
        Scalar::all(conditions)
    };
    let valid = scope.folded(quick.with(Function::Or, template.document().apply(full).not_null()));
    (valid != Scalar::TRUE).then_some(Step::Filter(valid))
}

/// A publisher's steps, up to a document that is known to be valid.
pub fn checked(scope: &mut Scope, steps: Vec<Step>, template: &Template) -> Named {
    let mut named = name_fields(scope, steps, template);
    if !scope.redacts() {
        named.steps.extend(validation(scope, &named.template, Function::Accept(scope.id)));
    }
    named
}

/// A step that checks a document against the read schema, if that asks for more and is ever used.
pub fn readability(scope: &Scope, template: &Template) -> Option<Step> {
    let definition = &scope.catalog.collections[scope.id].definition;
    let (read, write) = (&definition.read, definition.write.as_ref()?);
    let written: Vec<_> = write
        .schema
        .unconditional(&[Schema::ROOT])
        .into_iter()
        .map(|node| &write.locations[node])
        .collect();
    let constrains = |keyword: &Keyword| {
        let mut within = keyword.in_place().into_iter().chain(keyword.children());
        !matches!(keyword, Keyword::Ref(_) | Keyword::AllOf(_))
            && (asserts(keyword) || within.any(|node| read.schema.any_keyword(node, asserts)))
    };
    let is_new = |node: usize| {
        !written.contains(&&read.locations[node]) && read.schema.nodes[node].iter().any(constrains)
    };
    let is_read = scope.readers.exist();
    let differs =
        scope.redacts() || read.schema.unconditional(&[Schema::ROOT]).into_iter().any(is_new);
    (is_read && differs).then(|| {
        Step::Filter(template.document().apply(Function::CheckReadable(scope.id)).not_null())
    })
}

/// Where a document comes among all that the derivation publishes. Numbers the rows of `steps`.
pub fn position(scope: &mut Scope, publisher: &Publisher, steps: &mut Vec<Step>) -> Scalar {
    let read = match &publisher.read_at {
        Some(position) => Position::default().then(Part::Bytes, position.clone()),
        None => reads::position(scope, publisher.statement.0).number(publisher.statement.1),
    };
    let mut ordinals: Vec<_> = stream::ordinals(scope.graph, publisher.stream)
        .into_iter()
        .chain(scope.number_rows(steps))
        .map(Scalar::Column)
        .collect();
    ordinals.resize(ordinals.len().max(1), Scalar::integer(0));
    ordinals
        .into_iter()
        .fold(read, |position, ordinal| position.then(Part::Number, ordinal))
        .scalar()
}

/// The arrival and the time of the read that publishes.
pub fn cause(scope: &mut Scope, publisher: &Publisher) -> [Scalar; 2] {
    publisher.cause.clone().unwrap_or_else(|| reads::arrival_and_time(scope, publisher.statement.0))
}
