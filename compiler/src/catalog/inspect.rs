//! Finds what Estuary refuses in a well-formed schema: strategies that cannot work, and bad defaults.

use flowc_runtime::json::{Format, Pointer, Types};
use flowc_runtime::schema::{Keyword, Schema, Shape, Strategy};

use super::schemas::BuiltSchema;
use crate::diagnostic::{Diagnostic, Report};

pub fn inspect(built: &BuiltSchema, report: &mut Report) {
    if built.shape.types != Types::OBJECT {
        let message = format!(
            "a collection's documents must be objects, but this schema allows {}",
            built.shape.types
        );
        report.add(
            Diagnostic::error(message).at(&built.spans[Schema::ROOT]).help("add `type: object`"),
        );
    }
    inspect_location(built, &built.shape, &Pointer::default(), true, report);
    for (node, keywords) in built.schema.nodes.iter().enumerate() {
        for keyword in keywords {
            if let Keyword::Default(value) = keyword
                && let Err(violation) = built.schema.validate_at(node, value)
            {
                let message = format!(
                    "the default fails its own schema: {}",
                    violation.to_string().replacen("the document", "it", 1)
                );
                report.add(Diagnostic::error(message).at(&built.spans[node]));
            }
        }
    }
}

fn inspect_location(
    built: &BuiltSchema,
    shape: &Shape,
    at: &Pointer,
    required: bool,
    report: &mut Report,
) {
    let place = if at.0.is_empty() { "the document".to_owned() } else { format!("`{at}`") };
    let error = |shape: &Shape, message: String| {
        Diagnostic::error(message).at(&built.spans[shape.node.unwrap_or(Schema::ROOT)])
    };
    if required && shape.types == Types::NONE && !at.0.is_empty() {
        report.add(error(shape, format!("{place} is required, but no value can pass its schema")));
    }
    // A strategy that belongs to a branch may have a narrower type.
    if let [strategy] = &shape.strategies[..]
        && !shape.reduces_conditionally
        && let Some(wanted) = unmet_need(strategy, shape)
    {
        let error = error(
            shape,
            format!("`{strategy}` needs {wanted}, but {place} may be {}", shape.types),
        );
        report.add(match strategy {
            Strategy::Sum {} if shape.types.overlaps(Types::NULL) => {
                error.help("give it a `type` without null, and publish `coalesce($field, 0)`")
            }
            _ => error,
        });
    }

    let is_object = shape.types == Types::OBJECT;
    let properties = shape
        .properties
        .iter()
        .map(|(name, p)| (name.clone(), &p.shape, required && is_object && p.required));
    let tuple =
        shape.tuple.iter().enumerate().map(|(index, item)| (index.to_string(), item, false));
    let others =
        shape.items.iter().chain(&shape.additional).map(|other| ("*".to_owned(), &**other, false));
    for (token, child, required) in properties.chain(tuple).chain(others) {
        if shape.strategies.is_empty() && !child.strategies.is_empty() {
            let message = format!(
                "`{}` has a `reduce`, but {place} has none, so it would never apply",
                at.child(&token)
            );
            report.add(
                error(child, message)
                    .help(format!("add `reduce: {{ strategy: merge }}` to the schema of {place}")),
            );
        }
        inspect_location(built, child, &at.child(token), required, report);
    }
}

fn unmet_need(strategy: &Strategy, shape: &Shape) -> Option<&'static str> {
    let numeric_strings =
        if shape.format.is_some_and(Format::is_numeric) { Types::STRING } else { Types::NONE };
    let is_term = |name: &String| matches!(name.as_str(), "add" | "intersect" | "remove");
    match strategy {
        Strategy::Sum {} if !(Types::NUMBER | numeric_strings).contains(shape.types) => {
            Some("a number, or a string with a numeric `format`")
        }
        Strategy::Merge { .. } if !(Types::OBJECT | Types::ARRAY).contains(shape.types) => {
            Some("an object or an array")
        }
        Strategy::Set { .. }
            if shape.types != Types::OBJECT || !shape.properties.keys().all(is_term) =>
        {
            Some("an object of `add`, `intersect` and `remove`")
        }
        _ => None,
    }
}
