//! Lints for those who think of a lambda as a view. It is run once for each document, on the rows
//! that came before, and what it has published stays.

use flowc_runtime::sql::Aggregate;

use super::fields::Fields;
use super::meant::Meant;
use super::values::{defined, members};
use super::{Use, field_of};
use crate::catalog::{Definition, Table};
use crate::diagnostic::Diagnostic;
use crate::ir::{self, Comparison, Function, Operator, Query, Scalar, Step};
use crate::sql::{self, Token};

pub fn find(
    definition: &Definition,
    tables: &[Table],
    meant: &Meant,
    fields: &Fields,
) -> Vec<Diagnostic> {
    let uses = meant.uses;
    let key: Vec<&str> = definition
        .key
        .iter()
        .filter_map(|part| Some(part.field.pointer.0.first()?.as_str()))
        .collect();
    let publishers = || uses.iter().filter(|statement| !statement.written.columns.is_empty());
    let deletes = publishers().any(|statement| {
        members(statement, statement.query()).iter().any(|(name, _)| name == "_meta")
    });
    let mut warnings = Vec::new();
    for statement in publishers() {
        let is_written = |table: &&Table| {
            uses.iter().any(|other| other.written.access.writes.contains(&table.name))
        };
        let mut read = tables
            .iter()
            .filter(|table| statement.written.access.reads.contains(&table.name))
            .filter(is_written)
            .peekable();
        if read.peek().is_none() {
            continue;
        } else if is_keyed_by_document(statement, &key, fields) {
            warnings.extend(read.find_map(|table| partial_total(statement, table, meant, fields)));
        } else if !deletes {
            warnings.extend(
                lapsing_condition(statement, meant, fields)
                    .or_else(|| moving_key(statement, meant, &key)),
            );
        }
    }
    warnings
}

/// Whether no other document's read publishes the same key.
fn is_keyed_by_document(statement: &Use, key: &[&str], fields: &Fields) -> bool {
    let query = statement.query();
    let published = members(statement, query);
    let has = |pointer: String, member: &str| {
        let value = published
            .iter()
            .find(|(name, _)| name == member)
            .and_then(|(_, value)| value.zip(query));
        match value.map(|(value, query)| (defined(value, query), query)) {
            Some((value, _)) if let Some(field) = field_of(value) => field.pointer == pointer,
            Some((value, query)) if is_limited(value, query) => false,
            Some((value, _))
                if let Some(stored) = fields.find(value, |_| true, |_| false)
                    && stored.pointer != pointer =>
            {
                false
            }
            _ => pointer[1..] == *member && !is_alias_of_extreme(&statement.written.sql, member),
        }
    };
    statement
        .source
        .key
        .iter()
        .all(|part| key.iter().any(|member| has(part.field.pointer.to_string(), member)))
}

/// Whether a value is that of the first few of a table's rows, in some order.
fn is_limited(value: &Scalar, query: &Query) -> bool {
    query.steps.iter().any(|step| {
        let Step::Limit { input, .. } = step else { return false };
        let is_pinned = |part: &Scalar| match part {
            Scalar::Call(Function::Compare(Comparison::Equal, _), sides) => sides.contains(value),
            _ => false,
        };
        matches!(input[..], [Step::Sort { .. }])
            && !step.tables().is_empty()
            && !value.free().is_disjoint(&ir::defined(input))
            && !step.has_scalar(is_pinned)
    })
}

/// A condition on an aggregate that holds at one read, and may not once more rows have come.
fn lapsing_condition(statement: &Use, meant: &Meant, fields: &Fields) -> Option<Diagnostic> {
    let can_lapse = |step: &Step| {
        let Step::Filter(Scalar::Call(Function::Compare(comparison, _), sides)) = step else {
            return false;
        };
        let is_bound = |side: usize| matches!(sides[side], Scalar::Literal(_));
        (0..2).filter(|side| is_bound(1 - side)).any(|side| {
            let wants_more = match comparison {
                Comparison::Greater | Comparison::GreaterOrEqual => Some(side == 0),
                Comparison::Less | Comparison::LessOrEqual => Some(side == 1),
                _ => None,
            };
            match fields.aggregate_of(&sides[side]) {
                Some(Aggregate::Count | Aggregate::Sum | Aggregate::Total | Aggregate::Max(_)) => {
                    wants_more != Some(true)
                }
                Some(Aggregate::Min(_)) => wants_more != Some(false),
                other => other == Some(Aggregate::Average),
            }
        })
    };
    statement.query()?.steps.iter().any(can_lapse).then(|| {
        meant.help(
            statement,
            statement.warning("this condition can hold at one read and not at a later one, and what the earlier read published stays"),
            "publish every time, with the condition as a column, and filter on that in a second derivation",
        )
    })
}

/// A key that is taken from whichever rows come first or last so far.
fn moving_key(statement: &Use, meant: &Meant, key: &[&str]) -> Option<Diagnostic> {
    let query = statement.query();
    let published = members(statement, query);
    let is_among_first = |member: &str| {
        published.iter().any(|(name, value)| {
            name == member
                && value
                    .zip(query)
                    .is_some_and(|(value, query)| is_limited(defined(value, query), query))
        })
    };
    let member = key.iter().find(|member| {
        is_among_first(member) || is_alias_of_extreme(&statement.written.sql, member)
    })?;
    let message = format!(
        "the key `{member}` depends on the rows so far, and what an earlier read published under another value stays"
    );
    let help = "publish one document for each group, with its rows in an array, and flatten that in a second derivation";
    Some(meant.help(statement, statement.warning(message), help))
}

/// Whether `sql` has `min(…) AS name`. This goes by tokens, to see into any subquery.
fn is_alias_of_extreme(sql: &str, name: &str) -> bool {
    let tokens: Vec<Token> = sql::tokenize(sql).collect();
    let mut calls = Vec::new();
    (0..tokens.len()).any(|at| {
        let is =
            |index: usize, word: &str| tokens.get(index).is_some_and(|token| token.is(sql, word));
        match &sql[tokens[at].range.clone()] {
            "(" => calls.push(["min", "max"].iter().any(|word| is(at.wrapping_sub(1), word))),
            // With several arguments, it is no aggregate.
            "," => calls.last_mut().into_iter().for_each(|is_extreme| *is_extreme = false),
            ")" => return calls.pop() == Some(true) && is(at + 1, "AS") && is(at + 2, name),
            _ => {}
        }
        false
    })
}

/// A total that is meant to be of all the source's rows, but is only of those so far.
fn partial_total(
    statement: &Use,
    table: &Table,
    meant: &Meant,
    fields: &Fields,
) -> Option<Diagnostic> {
    let uses = meant.uses;
    let writers: Vec<_> =
        uses.iter().filter(|other| other.written.access.writes.contains(&table.name)).collect();
    let ([writer], query) = (&writers[..], statement.query()?) else { return None };
    let (reading, loading) = (statement.reading, writer.reading);
    (reading.reads_rows
        && loading.source == reading.source
        && loading.priority <= reading.priority
        && reading.delay == 0)
        .then_some(())?;
    let is_total = |value: &Scalar| {
        matches!(fields.aggregate_of(value), Some(Aggregate::Sum | Aggregate::Total))
    };
    let is_share = |part: &Scalar| match part.call_of(&Function::Operator(Operator::Divide)) {
        Some([own, all]) => is_total(all) && !own.has(|part| fields.aggregate_of(part).is_some()),
        _ => false,
    };
    let only_loads = uses
        .iter()
        .all(|other| !std::ptr::eq(other.reading, loading) || other.written.columns.is_empty());
    let aggregates = query.has(|part| fields.aggregate_of(part).is_some());
    (query.has(is_share) || only_loads && aggregates).then(|| {
        let fix = match only_loads {
            true => format!("give `{}`", loading.name),
            false => "load them in a transform of their own, and give that".into(),
        };
        let message = format!(
            "each read sees only the rows of `{}` that came before it, so this is not a total of them all",
            table.name
        );
        meant.help(statement, statement.warning(message), &format!("to see all the rows, {fix} a higher `priority`"))
    })
}
