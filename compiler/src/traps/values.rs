//! Traps in what is published: booleans, sums of NULL, extremes of names, and nested documents.

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::schema::{Schema, Shape, Strategy};
use flowc_runtime::spec::{Kind, Parameter, RowShape};

use super::Use;
use crate::catalog::Definition;
use crate::diagnostic::{Diagnostic, Span};
use crate::ir::{Binding, Classes, Function, Literal, Query, Scalar, Step};

pub fn find(definition: &Definition, uses: &[Use]) -> Vec<Diagnostic> {
    let (written, mut warnings) = (definition.written(), Vec::new());
    maximized_names(&written.shape, &Pointer::default(), &written.spans, &mut warnings);
    for statement in uses {
        let query = statement.bound.as_ref().and_then(|bound| bound.query.as_ref());
        let is_row = matches!(statement.resolved.shape, RowShape::Properties(_));
        for (name, value) in members(statement, query) {
            let declared = written.shape.properties.get(&name).map(|property| &property.shape);
            let value = value.zip(query).map(|(value, query)| defined(value, query));
            warnings.extend(boolean(statement, &name, value, declared, is_row));
            if declared.is_some_and(|shape| shape.strategies.contains(&Strategy::Sum {})) {
                warnings.extend(
                    value
                        .zip(query)
                        .and_then(|(value, query)| null_term(statement, &name, value, query)),
                );
            }
            if is_row && name.to_lowercase().replace(' ', "") == "json($flow_document)" {
                warnings.push(
                    Diagnostic::warning("beside other columns, the document is nested under this one's name, and not spread")
                        .at(&statement.written.span)
                        .help("select it alone, and add fields with `json_set($flow_document, '$.name', value)`"),
                );
            }
        }
    }
    warnings
}

fn maximized_names(shape: &Shape, at: &Pointer, spans: &[Span], warnings: &mut Vec<Diagnostic>) {
    let by_value =
        |strategy: &Strategy| matches!(strategy, Strategy::Maximize { key } if key.0.is_empty());
    if shape.types.overlaps(Types::STRING)
        && !shape.types.overlaps(Types::NUMBER)
        && shape.format.is_none()
        && shape.strategies.iter().any(by_value)
    {
        warnings.push(
            Diagnostic::warning(format!(
                "`maximize` keeps the `{at}` that sorts last, which need not be the latest"
            ))
            .at(&spans[shape.node.unwrap_or(Schema::ROOT)])
            .help("for the latest, use `lastWriteWins`; if it is a time, give it a `format`"),
        );
    }
    for (name, property) in &shape.properties {
        maximized_names(&property.shape, &at.child(name), spans, warnings);
    }
}

/// The top-level members that a statement publishes, each with its value if that is known.
fn members<'q>(statement: &Use, query: Option<&'q Query>) -> Vec<(String, Option<&'q Scalar>)> {
    if let RowShape::Properties(names) = &statement.resolved.shape {
        return names
            .iter()
            .enumerate()
            .map(|(at, name)| (name.clone(), query.map(|query| &query.outputs[at])))
            .collect();
    }
    let mut members = Vec::new();
    query.inspect(|query| add_members(defined(&query.outputs[0], query), &mut members));
    members
}

fn add_members<'q>(document: &'q Scalar, members: &mut Vec<(String, Option<&'q Scalar>)>) {
    let Scalar::Call(Function::Sql(function), arguments) = document else { return };
    let (documents, pairs) = arguments.split_at(match function.as_str() {
        "json_object" => 0,
        "json_insert" | "json_replace" | "json_set" => arguments.len().min(1),
        "json" | "json_patch" => arguments.len(),
        _ => return,
    });
    documents.iter().for_each(|document| add_members(document, members));
    for [label, value] in pairs.as_chunks().0 {
        if let Scalar::Literal(Literal::Text(label)) = label {
            members.push((
                String::from_utf8_lossy(label).trim_start_matches("$.").to_owned(),
                Some(value),
            ));
        }
    }
}

/// The expression that a column of the query stands for.
fn defined<'q>(scalar: &'q Scalar, query: &'q Query) -> &'q Scalar {
    let definition = query.steps.iter().find_map(|step| match step {
        Step::Let { column, value, .. } if scalar.column() == Some(*column) => Some(value),
        _ => None,
    });
    definition.map_or(scalar, |value| defined(value, query))
}

fn span_of<'u>(statement: &'u Use, field: Option<&Binding>) -> &'u Span {
    let is_field = |parameter: &Parameter| matches!((parameter, field), (Parameter::Field(own, _), Some(field)) if own.pointer.to_string() == field.pointer);
    let mut parameters = statement.written.parameters.iter().zip(&statement.resolved.parameters);
    parameters
        .find(|(_, parameter)| is_field(parameter))
        .map_or(&statement.written.span, |((_, span), _)| span)
}

fn boolean(
    statement: &Use,
    name: &str,
    value: Option<&Scalar>,
    declared: Option<&Shape>,
    is_row: bool,
) -> Option<Diagnostic> {
    let wanted = declared.map_or(Types::ANY, |shape| shape.types);
    let is_boolean = |types: Types| types - Types::NULL == Types::BOOLEAN;
    let field = match value {
        Some(Scalar::Call(Function::Bind(field), _)) if is_boolean(field.facts.types) => {
            Some(field)
        }
        _ => None,
    };
    // Only JSON text can hold `true`, so a column never does.
    let is_number = value.map_or(is_row, |value| {
        *value != Scalar::NULL && (is_row || value.classes().within(Classes::NUMBER))
    });
    (field.is_some() && wanted.overlaps(Types::BOOLEAN) || is_boolean(wanted) && is_number).then(
        || {
            let fix = format!(
                "json(iif({}, 'true', 'false'))",
                if field.is_some() { "$field" } else { "condition" }
            );
            Diagnostic::warning(format!(
                "the boolean `{name}` comes out as 1 or 0, since SQLite has no booleans"
            ))
            .at(span_of(statement, field))
            .help(format!("build the document with `json_object`, and give it `{fix}`"))
        },
    )
}

/// Whether a value is plainly NULL at times. If a field is the cause, it is given.
fn null_source<'q>(
    statement: &Use,
    value: &'q Scalar,
    query: &'q Query,
) -> Option<Option<&'q Binding>> {
    let within = |part| null_source(statement, part, query);
    match defined(value, query) {
        Scalar::Literal(Literal::Null) => Some(None),
        bound @ Scalar::Call(Function::Bind(field), _) => {
            // A captured column is optional only because a delete lacks it.
            let may_be_absent = !field.facts.certain && statement.source.kind == Kind::Log;
            let is_nullable = field.facts.types != Types::ANY
                && (field.facts.types.overlaps(Types::NULL) || may_be_absent);
            let is_tested = query
                .steps
                .iter()
                .any(|step| matches!(step, Step::Filter(test) if test.has(|part| part == bound)));
            (is_nullable && !is_tested).then_some(Some(field))
        }
        Scalar::Call(Function::Case, parts) => {
            parts.last().filter(|last| **last == Scalar::NULL).map(|_| None)
        }
        Scalar::Call(Function::Operator(_) | Function::Cast(_) | Function::Plain, parts) => {
            parts.iter().find_map(within)
        }
        Scalar::Call(Function::Sql(name), parts) if name == "round" || name == "abs" => {
            within(&parts[0])
        }
        _ => None,
    }
}

fn null_term(statement: &Use, name: &str, value: &Scalar, query: &Query) -> Option<Diagnostic> {
    let field = null_source(statement, value, query)?;
    let cause = field.map_or("its value".into(), |field| format!("`{}`", field.pointer));
    Some(
        Diagnostic::warning(format!(
            "`{name}` is reduced by `sum`, which stops the run at a null, and {cause} can be null"
        ))
        .at(span_of(statement, field))
        .help("publish `coalesce(value, 0)`"),
    )
}
