//! Flattens subqueries, left joins and unions, so that other rewrites see through them.

use std::collections::BTreeMap;

use super::filters::conjuncts;
use super::lists::each_list;
use crate::ir::{ColumnId, Comparison, Function, Query, Scalar, Step, substitute};

/// A value up to this size is cheaper to repeat than to hide from the other rewrites.
const SMALL: usize = 40;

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
