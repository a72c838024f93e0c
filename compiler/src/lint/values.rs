//! Lints for what is published: booleans, sums of NULL, extremes of names, nested documents, and floats as text.

use std::collections::BTreeSet;

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::schema::{Schema, Shape, Strategy};
use flowc_runtime::semantics::publish::boolean_help;
use flowc_runtime::spec::{Kind, RowShape};
use flowc_runtime::sql::{Affinity, Aggregate};

use super::fields::Fields;
use super::{Use, field_of};
use crate::catalog::Definition;
use crate::diagnostic::{Diagnostic, Span};
use crate::ir::{Binding, Classes, Function, Literal, Operator, Query, Scalar, Step};

pub fn find(definition: &Definition, uses: &[Use], fields: &Fields) -> Vec<Diagnostic> {
    let (written, mut warnings) = (definition.written(), Vec::new());
    maximized_names(&written.shape, &Pointer::default(), &written.spans, &mut warnings);
    warnings.extend(misnamed(&written.shape, uses));
    for statement in uses {
        warnings.extend(quoted_json(statement, fields));
        warnings.extend(float_as_text(statement, fields).filter(|_| !definition.is_view));
        let query = statement.query();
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
                    Diagnostic::warning("beside other columns, the document is nested under this \
                        one's name, and not spread")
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
            .help("for the latest, use `lastWriteWins`"),
        );
    }
    for (name, property) in &shape.properties {
        maximized_names(&property.shape, &at.child(name), spans, warnings);
    }
}

/// The top-level members that a statement publishes, each with its value if that is known.
pub fn members<'q>(statement: &Use, query: Option<&'q Query>) -> Vec<(String, Option<&'q Scalar>)> {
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
pub fn defined<'q>(scalar: &'q Scalar, query: &'q Query) -> &'q Scalar {
    let definition = query.steps.iter().find_map(|step| match step {
        Step::Let { column, value, .. } if scalar.column() == Some(*column) => Some(value),
        _ => None,
    });
    definition.map_or(scalar, |value| defined(value, query))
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
            Diagnostic::warning(format!("the boolean `{name}` comes out as 1 or 0"))
                .at(statement.span_of(field))
                .help(boolean_help(if field.is_some() { "$field" } else { "condition" }))
        },
    )
}

/// Whether a value can obviously be NULL. If a source field is the cause, that field is returned.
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
        .at(statement.span_of(field))
        .help("publish `coalesce(value, 0)`"),
    )
}

/// A member that is published but not declared, beside one that is declared but never published.
fn misnamed(schema: &Shape, uses: &[Use]) -> Option<Diagnostic> {
    let mut published = Vec::new();
    for statement in uses.iter().filter(|statement| !statement.written.columns.is_empty()) {
        let is_built = |query: &Query| {
            defined(&query.outputs[0], query)
                .call_of(&Function::Sql("json_object".into()))
                .is_some()
        };
        (statement.resolved.parameters.len() == statement.written.parameters.len()).then_some(())?;
        (statement.resolved.shape != RowShape::Document || statement.query().is_some_and(is_built))
            .then_some(())?;
        published.extend(
            members(statement, statement.query()).into_iter().map(|(name, _)| (name, statement)),
        );
    }
    let (names, strangers): (BTreeSet<_>, Vec<_>) = (
        published.iter().map(|(name, _)| name).collect(),
        published
            .iter()
            .filter(|(name, _)| name != "_meta" && !schema.properties.contains_key(name))
            .collect(),
    );
    let missing = schema.properties.iter().filter(|(name, declared)| {
        *name != "_meta" && !names.contains(name) && declared.shape.default.is_none()
    });
    let pairs = missing
        .take(100)
        .flat_map(|(name, _)| strangers.iter().take(100).map(move |stranger| (name, stranger)));
    let (declared, (stranger, statement)) =
        pairs.max_by_key(|(name, (stranger, _))| (strsim::jaro(name, stranger) * 100.0) as u8)?;
    let warning = statement.warning(format!(
        "this publishes `{stranger}`, which the schema does not declare, and nothing publishes \
         its `{declared}`"
    ));
    Some(
        warning.help(format!(
            "if they are the same, name it `{declared}`; if not, declare `{stranger}`"
        )),
    )
}

/// JSON that loses its subtype on leaving a subquery, and is then embedded as a string.
fn quoted_json(statement: &Use, fields: &Fields) -> Option<Diagnostic> {
    let is_json = |value: &Scalar| match value {
        Scalar::Column(column) => {
            matches!(fields.aggregate(*column), Some(Aggregate::JsonArray | Aggregate::JsonObject))
        }
        _ => value.classes() == Classes::JSON,
    };
    let has_lost_subtype = |value: &Scalar| {
        let plain = fields.resolved(value).call_of(&Function::Plain);
        plain.is_some_and(|inner| is_json(fields.resolved(&inner[0])))
    };
    let embeds = |scalar: &Scalar| {
        let Scalar::Call(Function::Sql(name), arguments) = scalar else { return false };
        let documents = match name.as_str() {
            "json_array" | "json_object" => 0,
            "json_insert" | "json_replace" | "json_set" => 1,
            _ => return false,
        };
        arguments.iter().skip(documents).any(has_lost_subtype)
    };
    statement.queries().iter().any(|query| query.has(embeds)).then(|| {
        statement
            .warning(
                "JSON from a subquery is embedded here as a string, where older versions of \
                 SQLite embed the array or the object",
            )
            .help("wrap it in `json(…)`, outside the subquery")
    })
}

/// The result of a division or of other arithmetic on floats, which is then turned into text.
fn float_as_text(statement: &Use, fields: &Fields) -> Option<Diagnostic> {
    let is_computed_float = |value: &Scalar| {
        let value = fields.resolved(value);
        matches!(value, Scalar::Call(Function::Operator(_), _))
            && value.classes().overlaps(Classes::FRACTION)
            && value.has(|part| {
                part.classes() != Classes::NULL
                    && part.classes().within(Classes::REAL | Classes::NULL)
                    || field_of(part)
                        .is_some_and(|field| field.facts.types - Types::NULL == Types::NUMBER)
            })
    };
    let makes_text = |scalar: &Scalar| match scalar {
        Scalar::Call(
            Function::Operator(Operator::Concatenate) | Function::Cast(Affinity::Text),
            parts,
        ) => parts.iter().any(is_computed_float),
        _ => false,
    };
    statement.queries().iter().any(|query| query.has(makes_text)).then(|| {
        statement
            .warning("a float is turned into text here, with up to 17 digits, where Estuary's older SQLite writes 15")
            .help("say how many are wanted, with `round(value, 2)` or `format('%.2f', value)`")
    })
}
