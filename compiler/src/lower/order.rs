//! Finds where SQL leaves the order of rows to SQLite's planner, and a result would show it.

use std::collections::BTreeMap;

use flowc_runtime::sql::{Aggregate, Collation};

use super::scope::Scope;
use crate::ir::{
    AggregateCall, Classes, ColumnId, Lowered, Query, Scalar, Step, Unsupported, defined,
};

/// The classes of some columns. Any other may have any.
#[derive(Clone, Default)]
pub struct ColumnClasses(pub BTreeMap<ColumnId, Classes>);

impl ColumnClasses {
    pub fn of(&self, value: &Scalar) -> Classes {
        value.classes_given(&|column| self.0.get(&column).copied().unwrap_or(Classes::ANY))
    }

    /// Whether the result of `call` depends on which of several equal values comes first.
    pub fn shows_ties(&self, call: &AggregateCall) -> bool {
        let collation = match (call.function, call.distinct) {
            (Aggregate::Min(collation) | Aggregate::Max(collation), _) => collation,
            (Aggregate::Count, _) | (_, None) => return false,
            (_, Some(collation)) => collation,
        };
        self.of(&call.arguments[0]).has_ties(collation)
    }
}

/// Whether the rows come in the order in which generated code makes them.
pub fn is_ordered(steps: &[Step]) -> bool {
    let loops: Vec<_> = steps.iter().enumerate().filter(|(_, step)| step.multiplies()).collect();
    // A loop cannot be moved outside one whose rows it is made from, nor can a left join.
    let nested = loops.array_windows().all(|[(_, outer), (at, inner)]| {
        let own = defined(std::slice::from_ref(inner));
        let stays_left = matches!(inner, Step::Optional(_))
            && steps[at + 1..]
                .iter()
                .all(|later| !matches!(later, Step::Filter(_)) || later.free().is_disjoint(&own));
        stays_left
            || matches!(inner, Step::Each { .. })
                && outer.defines().iter().any(|column| inner.free().contains(column))
    });
    nested
        && loops.iter().all(|(_, step)| match step {
            Step::Each { .. } | Step::Aggregate { .. } => true,
            Step::Scan { .. } => false,
            Step::Unpack { ordered, .. } => *ordered,
            _ => step.parts().1.into_iter().all(|input| is_ordered(input)),
        })
}

/// Whether an aggregate meets the rows in SQLite's order. A Sort may be there for another aggregate.
pub fn is_aggregated_in_order(input: &[Step]) -> bool {
    is_ordered(input) && !input.iter().any(|step| matches!(step, Step::Sort { .. }))
}

/// What is known of the columns of tables, and of those that `query` makes of them.
pub fn column_classes(scope: &Scope, query: &Query) -> ColumnClasses {
    let mut values = BTreeMap::new();
    let mut on_step = |step: &Step| match step {
        Step::Let { column, value, .. } => drop(values.insert(*column, value.clone())),
        Step::Aggregate { keys, calls, .. } => {
            values.extend(keys.iter().map(|(column, key, _)| (*column, key.clone())));
            values.extend(calls.iter().filter_map(|call| match call.function {
                Aggregate::Count => Some((call.column, Scalar::TRUE)),
                Aggregate::Min(_) | Aggregate::Max(_) | Aggregate::First => {
                    Some((call.column, call.arguments[0].clone()))
                }
                _ => None,
            }));
        }
        _ => {}
    };
    query.walk(&mut on_step, &mut |_| ());
    let mut classes = ColumnClasses::default();
    let mut declare = |part: &Scalar| {
        classes.0.extend(part.column().map(|column| (column, scope.graph.columns[column].classes)))
    };
    query.walk(&mut |_| (), &mut declare);
    for (column, value) in values {
        classes.0.insert(column, classes.of(&value) | Classes::NULL);
    }
    classes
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
