//! Rewrites lists of steps: inlines columns and places filters.

use std::collections::BTreeMap;

use super::fold::as_json_document;
use crate::ir::{
    ColumnId, ColumnSet, Comparison, Function, Literal, Query, Scalar, Step, substitute,
};
use flowc_runtime::sql::SortKey;
use std::rc::Rc;

/// A value up to this size is cheaper to repeat than to hide from the other rewrites.
const SMALL: usize = 40;

/// What surrounds a list of steps.
#[derive(Clone, Default)]
pub struct Surroundings {
    /// It is the right side of a left join.
    pub padded: bool,
    /// The order that its rows are put in.
    pub sort: Vec<(Scalar, SortKey)>,
    /// The count and the offset of the only rows, in that order, that are used.
    pub limit: Option<[Scalar; 2]>,
    /// Nothing that is joined with it can have several rows.
    pub is_only_loop: bool,
    /// Every column that the query uses.
    pub used: Rc<ColumnSet>,
}

/// Applies `change` to every list of steps within `query`, innermost first.
pub fn each_list(query: &mut Query, change: &mut dyn FnMut(&mut Vec<Step>, &Surroundings)) {
    let mut used = ColumnSet::new();
    query.walk(&mut |_| (), &mut |scalar| used.extend(scalar.column()));
    let top = Surroundings { is_only_loop: true, used: Rc::new(used), ..Surroundings::default() };
    query.rewrite(&mut |scalar| {
        if let Scalar::Subquery(inner) = scalar {
            visit(
                &mut inner.steps,
                &Surroundings { limit: Some([Scalar::TRUE, Scalar::integer(0)]), ..top.clone() },
                change,
            );
        }
    });
    visit(&mut query.steps, &top, change);
}

fn visit(
    steps: &mut Vec<Step>,
    around: &Surroundings,
    change: &mut dyn FnMut(&mut Vec<Step>, &Surroundings),
) {
    let (is_alone, loops) =
        (steps.len() == 1, steps.iter().filter(|step| step.multiplies()).count());
    for step in steps.iter_mut() {
        let is_only_loop = around.is_only_loop && loops == usize::from(step.multiplies());
        let inner = Surroundings { sort: Vec::new(), limit: None, is_only_loop, ..around.clone() };
        let inner = match step {
            Step::Optional(_) => Surroundings { padded: true, is_only_loop: false, ..inner },
            Step::Aggregate { keys, .. } => {
                Surroundings { padded: false, is_only_loop: keys.is_empty(), ..inner }
            }
            Step::Union { .. } => Surroundings { padded: false, ..inner },
            Step::Distinct { .. } => Surroundings { is_only_loop: false, ..inner },
            Step::Sort { keys, .. } => Surroundings {
                sort: keys.clone(),
                limit: around.limit.clone().filter(|_| is_alone && around.sort.is_empty()),
                ..inner
            },
            Step::Limit { count, offset, .. } => Surroundings {
                limit: Some([count.clone(), offset.clone()]),
                is_only_loop: true,
                ..inner
            },
            _ => inner,
        };
        step.parts_mut().1.into_iter().for_each(|input| visit(input, &inner, change));
    }
    change(steps, around);
}

/// A left join is an inner one if a later comparison would drop its padded row.
fn make_joins_inner(steps: &mut Vec<Step>) {
    for at in (0..steps.len()).rev() {
        let Step::Optional(inner) = &steps[at] else { continue };
        let padded = crate::ir::defined(inner);
        let drops_padding = |condition: Scalar| match condition {
            Scalar::Call(Function::Compare(comparison, _), sides)
                if comparison != Comparison::Is =>
            {
                sides
                    .iter()
                    .any(|side| side.column().is_some_and(|column| padded.contains(&column)))
            }
            _ => false,
        };
        if steps[at + 1..].iter().any(|step| matches!(step, Step::Filter(condition) if conjuncts(condition.clone()).into_iter().any(drops_padding))) {
            steps.splice(at..=at, inner.clone());
        }
    }
}

/// A left join with at most one row, which is just some conditions and values, is those values or NULLs.
fn flatten_left_joins(steps: &mut Vec<Step>) {
    for step in std::mem::take(steps) {
        let is_simple = |inner: &Step| match inner {
            Step::Filter(value) | Step::Let { value, eager: false, .. } => {
                is_cheap(value) && !value.may_fail()
            }
            _ => false,
        };
        let Step::Optional(inner) = &step else {
            steps.push(step);
            continue;
        };
        if !inner.iter().all(is_simple) {
            steps.push(step);
            continue;
        }
        let (mut values, mut conditions) = (BTreeMap::new(), Vec::new());
        for inner in inner {
            match inner {
                Step::Let { column, value, .. } => {
                    drop(values.insert(*column, value.clone().substituted(&values)))
                }
                Step::Filter(condition) => conditions.push(condition.clone().substituted(&values)),
                _ => {}
            }
        }
        let padded = |value| Scalar::choose(Scalar::all(conditions.clone()), value, Scalar::NULL);
        steps.extend(values.into_iter().map(|(column, value)| Step::Let {
            column,
            value: padded(value),
            eager: false,
        }));
    }
}

/// Replaces the columns of subqueries by their values, as SQLite's flattening does.
pub fn inline(query: &mut Query) {
    each_list(query, &mut |steps, _| {
        hoist_common_outputs(steps);
        make_joins_inner(steps);
        flatten_left_joins(steps);
    });
    loop {
        let mut found: BTreeMap<ColumnId, Scalar> = BTreeMap::new();
        // Under a left join, a column is NULL for a padded row whatever its value would be.
        each_list(query, &mut |steps, around| {
            steps.retain(|step| match step {
                Step::Let { column, value, eager: false } if !around.padded && is_cheap(value) => {
                    let independent = found.get(column) == Some(value)
                        || !found.contains_key(column)
                            && found.keys().all(|other| !value.free().contains(other));
                    let unused_by_others =
                        found.values().all(|other| !other.free().contains(column));
                    !(independent && unused_by_others && {
                        found.insert(*column, value.clone());
                        true
                    })
                }
                _ => true,
            });
        });
        if found.is_empty() {
            return;
        }
        query.rewrite(&mut substitute(&found));
    }
}

fn is_cheap(value: &Scalar) -> bool {
    value.size() <= SMALL && !value.is_volatile() && !value.has_subquery()
}

/// A column that is the same expression in every branch of a union does not depend on the branch.
fn hoist_common_outputs(steps: &mut Vec<Step>) {
    for mut step in std::mem::take(steps) {
        let mut hoisted = Vec::new();
        if let Step::Union { branches, columns } = &mut step {
            for index in (0..columns.len()).rev() {
                let value = branches[0].outputs[index].clone();
                if is_cheap(&value)
                    && branches.len() > 1
                    && branches.iter().all(|branch| {
                        branch.outputs[index] == value
                            && value.free().is_disjoint(&crate::ir::defined(&branch.steps))
                    })
                {
                    branches.iter_mut().for_each(|branch| drop(branch.outputs.remove(index)));
                    hoisted.push(Step::Let { column: columns.remove(index), value, eager: false });
                }
            }
        }
        steps.push(step);
        steps.extend(hoisted);
    }
}

/// The conditions that must all be true for `condition` to be.
pub fn conjuncts(condition: Scalar) -> Vec<Scalar> {
    match condition {
        Scalar::Call(Function::And | Function::Between, parts) => {
            parts.into_iter().flat_map(conjuncts).collect()
        }
        // Where only truth matters, `IN` need not tell NULL from false.
        Scalar::Call(Function::Case, mut parts)
            if parts[1..].len() == 4
                && parts[1] == Scalar::TRUE
                && parts[3..] == [Scalar::NULL, Scalar::FALSE] =>
        {
            conjuncts(parts.remove(0))
        }
        Scalar::Literal(Literal::Null) => vec![Scalar::FALSE],
        Scalar::Literal(Literal::Integer(integer)) if integer != 0 => Vec::new(),
        other => vec![other],
    }
}

/// Tests each condition as soon as its columns are known, as SQLite does, so that a row which is
/// filtered out cannot fail later. Conditions with subqueries go after the others.
pub fn place_filters(query: &mut Query) {
    each_list(query, &mut |steps, _| {
        for step in std::mem::take(steps) {
            let Step::Filter(condition) = step else {
                let mut step = step;
                if let Step::Each { arguments, tree: false, .. } = &mut step {
                    as_json_document(&mut arguments[0]);
                }
                steps.push(step);
                continue;
            };
            for condition in conjuncts(condition) {
                let free = condition.free();
                let needed = steps.iter().rposition(|step| {
                    condition.is_volatile()
                        || step.defines().iter().any(|column| free.contains(column))
                });
                let mut at = needed.map_or(0, |last| last + 1);
                while matches!(steps.get(at), Some(Step::Filter(earlier)) if condition.has_subquery() || !earlier.has_subquery())
                {
                    at += 1;
                }
                if condition.is_volatile() || !steps.contains(&Step::Filter(condition.clone())) {
                    steps.insert(at, Step::Filter(condition));
                }
            }
        }
    });
}
