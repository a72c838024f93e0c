//! Finds where SQL leaves the order of rows to SQLite's planner, and a result would show it.

use flowc_runtime::spec::dataflow::Framed;
use flowc_runtime::sql::{Aggregate, Collation};

use super::scope::Scope;
use crate::ir::{
    ColumnClasses, ColumnId, Lowered, Query, Scalar, Step, Unsupported, defined, is_ordered,
};

/// Whether an aggregate meets the rows in SQLite's order. A Sort may be there for another aggregate.
pub fn is_aggregated_in_order(input: &[Step]) -> bool {
    is_ordered(input) && !input.iter().any(|step| matches!(step, Step::Sort { .. }))
}

/// What is known of the columns of tables, and of those that `query` makes of them.
pub fn column_classes(scope: &Scope, query: &Query) -> ColumnClasses {
    ColumnClasses::of_query(query, |column| scope.graph.columns[column].classes)
}

/// Refuses a query in which an open order decides a value.
pub fn check_order(scope: &Scope, query: &Query) -> Lowered<()> {
    let classes = column_classes(scope, query);
    let (mut refusals, mut takes_first) = (Vec::new(), false);
    let mut on_step = |step: &Step| refusals.extend(check_step(step, query, &classes).err());
    query.walk(&mut on_step, &mut |scalar| takes_first |= takes_any_first(scalar));
    refusals.extend(takes_first.then(|| open_order("a subquery that takes the first")));
    refusals.into_iter().next().map_or(Ok(()), Err)
}

/// Whether it is a subquery whose value depends on which of its rows comes first, in an open order.
fn takes_any_first(scalar: &Scalar) -> bool {
    let Scalar::Subquery(inner) = scalar else { return false };
    !is_ordered(&inner.steps) && !inner.outputs[0].free().is_disjoint(&defined(&inner.steps))
}

fn check_step(step: &Step, query: &Query, classes: &ColumnClasses) -> Lowered<()> {
    let varies = |value: &Scalar, input: &[Step]| {
        !value
            .free()
            .is_disjoint(&defined(&input[input.iter().position(Step::multiplies).unwrap_or(0)..]))
    };
    let is_tied = |value: &Scalar, collation: Collation, input: &[Step]| {
        varies(value, input) && classes.of(value).has_ties(collation)
    };
    match step {
        Step::Limit { input, .. } if !is_ordered(input) => Err(open_order("LIMIT")),
        Step::Window { input, calls, .. } if calls.show_ties() && !is_ordered(input) => {
            Err(open_order("a window function"))
        }
        Step::Window { input, calls, .. } => {
            let has_tied_extreme = calls.0.iter().any(|(_, call)| {
                matches!(call.function, Framed::Total(Aggregate::Min(order) | Aggregate::Max(order)) if is_tied(&call.value, order, input))
            });
            if has_tied_extreme { Err(open_tie("a window function")) } else { Ok(()) }
        }
        Step::Recursive { initial, branches, columns, distinct: Some(keys) }
            if !initial.iter().chain(branches).all(|each| is_ordered(&each.steps))
                && columns
                    .iter()
                    .zip(keys)
                    .any(|(column, key)| classes.has_ties(&(*column).into(), key.collation)) =>
        {
            Err(open_tie("UNION"))
        }
        Step::Distinct { input, values }
            if !is_ordered(input)
                && values.iter().any(|(value, key)| is_tied(value, key.collation, input)) =>
        {
            Err(open_tie("DISTINCT"))
        }
        Step::Aggregate { input, keys, calls } if !is_aggregated_in_order(input) => {
            let is_used = |column: ColumnId| query.has(|part| part.column() == Some(column));
            if keys.iter().any(|(column, value, key)| {
                is_used(*column) && is_tied(value, key.collation, input)
            }) {
                return Err(open_tie("GROUP BY"));
            }
            let mut varying = calls
                .iter()
                .filter(|call| call.arguments.iter().any(|argument| varies(argument, input)));
            varying.try_for_each(|call| match call.function {
                Aggregate::GroupConcat | Aggregate::JsonArray | Aggregate::JsonObject
                    if !is_ordered(input) =>
                {
                    Err(open_order("an aggregate that lists them"))
                }
                Aggregate::First if !is_ordered(input) => {
                    Err(open_order("a column that is neither grouped nor aggregated"))
                }
                _ if classes.shows_ties(call) => Err(open_tie("an aggregate")),
                _ => Ok(()),
            })
        }
        _ => Ok(()),
    }
}

fn open_tie(user: &str) -> Unsupported {
    let reason = format!(
        "of values that are equal but differ, such as 1 and 1.0, {user} keeps the one that \
         SQLite's plan meets first"
    );
    Unsupported::new(reason)
        .rewrite("keep the values in a column of type INTEGER, REAL or TEXT, without a collation")
}

pub fn open_order(user: &str) -> Unsupported {
    Unsupported::new(format!("SQL leaves the order of some rows open, and {user} would show it"))
        .rewrite("add an ORDER BY that leaves no ties")
}
