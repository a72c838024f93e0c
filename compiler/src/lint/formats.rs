//! Lints for strings that stand for something else: decimals added as floats, and times ordered as text.

use flowc_runtime::json::{Format, Pointer};
use flowc_runtime::schema::{NodeId, Schema, Shape, Strategy};
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::{Affinity, Aggregate};

use super::Use;
use super::fields::Fields;
use super::values::members;
use crate::catalog::Definition;
use crate::diagnostic::Diagnostic;
use crate::ir::{Binding, Comparison, Function, Operator, Present, Scalar, Step};

const AS_TEXT: &str =
    "as text, in which `10:00:00.5Z` comes before `10:00:00Z` and an offset counts for nothing";

pub fn find(definition: &Definition, uses: &[Use], fields: &Fields) -> Vec<Diagnostic> {
    let (written, mut warnings) = (definition.written(), Vec::new());
    // Times that every lambda has formatted all have the same width, so they sort correctly as
    // text.
    let is_formatted = |name: &str| {
        let published = uses
            .iter()
            .flat_map(|statement| members(statement, statement.query()))
            .filter(|(own, _)| own == name);
        let mut values =
            published.map(|(_, value)| value.map(|value| fields.resolved(value))).peekable();
        values.peek().is_some()
            && values.all(|value| {
                value.is_some_and(
                |value| matches!(value, Scalar::Call(Function::Sql(name), _) if name == "strftime"),
            )
            })
    };
    let mut times = Vec::new();
    reduced_times(&written.shape, &Pointer::default(), &mut times);
    for (strategy, pointer, node) in times
        .into_iter()
        .filter(|(_, pointer, _)| !pointer.0.first().is_some_and(|name| is_formatted(name)))
    {
        warnings.push(
            Diagnostic::warning(format!("`{strategy}` orders the date-time `{pointer}` {AS_TEXT}"))
                .at(&written.spans[node])
                .help("publish it with one width, as `strftime('%Y-%m-%dT%H:%M:%fZ', $time)`"),
        );
    }
    for statement in uses {
        warnings.extend(summed_decimal(statement, &written.shape, fields));
        warnings.extend(ordered_time(statement, fields));
    }
    warnings
}

fn summed_decimal(statement: &Use, schema: &Shape, fields: &Fields) -> Option<Diagnostic> {
    let is_summed = |name: &String| {
        schema
            .properties
            .get(name)
            .is_some_and(|member| member.shape.strategies.contains(&Strategy::Sum {}))
    };
    let published =
        members(statement, statement.query()).into_iter().filter(|(name, _)| is_summed(name));
    let mut terms: Vec<Scalar> = published.filter_map(|(_, value)| value.cloned()).collect();
    let mut on_step = |step: &Step| {
        let Step::Aggregate { calls, .. } = step else { return };
        let sums =
            calls.iter().filter(|call| matches!(call.function, Aggregate::Sum | Aggregate::Total));
        terms.extend(sums.map(|call| call.arguments[0].clone()));
    };
    statement.queries().iter().for_each(|query| query.walk(&mut on_step, &mut |_| ()));
    if let Some(write) = statement.bound.as_ref().and_then(|bound| bound.write.as_ref())
        && let Present::Set { values, .. } = &write.present
    {
        let adds_to = |value: &Scalar, old| {
            value.has(|part| {
                matches!(
                    part,
                    Scalar::Call(Function::Operator(Operator::Add | Operator::Subtract), _)
                ) && part.free().contains(old)
            })
        };
        terms.extend(
            values
                .iter()
                .zip(&write.old)
                .filter(|(value, old)| adds_to(value, *old))
                .map(|(value, _)| value.clone()),
        );
    }
    let keeps_fraction = |function: &Function| match function {
        Function::Operator(operator) => matches!(
            operator,
            Operator::Add | Operator::Subtract | Operator::Multiply | Operator::Divide
        ),
        Function::Sql(name) => name == "abs",
        other => *other == Function::Cast(Affinity::Real),
    };
    let field = terms.iter().find_map(|term| {
        fields.find(term, |field| field.coercion == Coercion::Real, keeps_fraction)
    })?;
    Some(
        Diagnostic::warning(format!(
            "the decimal `{}` is added up as a float, so 0.10 and 0.20 make 0.30000000000000004",
            field.pointer
        ))
        .at(statement.span_of(Some(field)))
        .help(
            "add whole cents, `CAST(round($field * 100) AS INTEGER)`; \
             or publish the string, `$flow_document ->> 'field'`, to a `sum` with `type: string` \
             and `format: number`",
        ),
    )
}

fn ordered_time(statement: &Use, fields: &Fields) -> Option<Diagnostic> {
    let time = |value: &Scalar| {
        fields.find(value, |field| field.facts.format == Some(Format::DateTime), |_| false).cloned()
    };
    let (mut sorted, mut compared): (Option<Binding>, Option<Binding>) = (None, None);
    let mut on_step = |step: &Step| {
        let found = match step {
            Step::Sort { keys, .. } => keys.iter().find_map(|(key, _)| time(key)),
            Step::Aggregate { calls, .. } => {
                let mut extremes = calls
                    .iter()
                    .filter(|call| matches!(call.function, Aggregate::Min(_) | Aggregate::Max(_)));
                extremes.find_map(|call| time(&call.arguments[0]))
            }
            _ => None,
        };
        sorted = sorted.take().or(found);
    };
    let mut on_scalar = |scalar: &Scalar| {
        let Scalar::Call(function, sides) = scalar else { return };
        let orders = match function {
            Function::Compare(comparison, _) => {
                !matches!(comparison, Comparison::Equal | Comparison::NotEqual | Comparison::Is)
            }
            other => matches!(other, Function::Least(_) | Function::Greatest(_)),
        };
        if orders && compared.is_none() {
            compared = sides.iter().filter_map(time).nth(1);
        }
    };
    statement.queries().iter().for_each(|query| query.walk(&mut on_step, &mut on_scalar));
    let field = sorted.or(compared)?;
    Some(
        statement
            .warning(format!("this orders the date-time `{}` {AS_TEXT}", field.pointer))
            .help("order by `unixepoch(time, 'subsec')`"),
    )
}

/// Finds each strategy that compares date-times, with their location and its own schema.
fn reduced_times<'s>(
    shape: &'s Shape,
    at: &Pointer,
    found: &mut Vec<(&'s Strategy, Pointer, NodeId)>,
) {
    for strategy in &shape.strategies {
        let (Strategy::Maximize { key } | Strategy::Minimize { key }) = strategy else { continue };
        let itself = [Pointer::default()];
        let parts = if key.0.is_empty() { &itself[..] } else { &key.0 }.iter();
        let times = parts.filter(|part| {
            shape.locate(part).is_some_and(|(shape, _)| shape.format == Some(Format::DateTime))
        });
        found.extend(times.map(|part| {
            (strategy, Pointer([&at.0[..], &part.0].concat()), shape.node.unwrap_or(Schema::ROOT))
        }));
    }
    for (name, property) in &shape.properties {
        reduced_times(&property.shape, &at.child(name), found);
    }
}
