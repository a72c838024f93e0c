//! Rewrites lists of steps: inlines columns and places filters.

use std::collections::BTreeMap;

use super::fold::as_json_document;
use crate::ir::{ColumnId, Function, Literal, Query, Scalar, Step, substitute};

/// A value up to this size is cheaper to repeat than to hide from the other rewrites.
const SMALL: usize = 24;

/// Applies `change` to every list of steps within `query`, innermost first. It is also told whether
/// the list is the right side of a left join.
fn each_list(query: &mut Query, change: &mut dyn FnMut(&mut Vec<Step>, bool)) {
    fn visit(steps: &mut Vec<Step>, optional: bool, change: &mut dyn FnMut(&mut Vec<Step>, bool)) {
        for step in steps.iter_mut() {
            let padded = match step {
                Step::Optional(_) => true,
                Step::Aggregate { .. } | Step::Union { .. } => false,
                _ => optional,
            };
            step.parts_mut().1.into_iter().for_each(|input| visit(input, padded, change));
        }
        change(steps, optional);
    }
    query.rewrite(&mut |scalar| {
        if let Scalar::Subquery(inner) = scalar {
            visit(&mut inner.steps, false, change);
        }
    });
    visit(&mut query.steps, false, change);
}

/// Replaces the columns of subqueries by their values, as SQLite's flattening does.
pub fn inline(query: &mut Query) {
    each_list(query, &mut |steps, _| hoist_common_outputs(steps));
    loop {
        let mut found: BTreeMap<ColumnId, Scalar> = BTreeMap::new();
        // Under a left join, a column is NULL for a padded row whatever its value would be.
        each_list(query, &mut |steps, optional| {
            steps.retain(|step| match step {
                Step::Let { column, value, eager: false } if !optional && is_cheap(value) => {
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
        Scalar::Call(Function::And, parts) => parts.into_iter().flat_map(conjuncts).collect(),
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
