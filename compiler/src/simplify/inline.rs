//! Flattens subqueries, left joins and unions, so that other rewrites see through them.

use std::collections::BTreeMap;

use super::filters::conjuncts;
use super::lists::each_list;
use crate::ir::{ColumnId, ColumnSet, Comparison, Function, Query, Scalar, Step, substitute};

/// A value up to this size is cheaper to repeat than to hide from the other rewrites.
const SMALL: usize = 40;

/// A left join is an inner one if a later comparison would drop its padded row.
fn make_joins_inner(steps: &mut Vec<Step>) {
    for at in (0..steps.len()).rev() {
        let Step::Optional(inner) = &steps[at] else { continue };
        let padded = crate::ir::defined(inner);
        let is_padded =
            |value: &Scalar| value.column().is_some_and(|column| padded.contains(&column));
        let drops_padding = |condition: Scalar| match condition {
            Scalar::Call(Function::Compare(comparison, _), sides)
                if comparison != Comparison::Is =>
            {
                sides.iter().any(is_padded)
            }
            Scalar::Call(Function::Not, inner) => match &inner[0] {
                Scalar::Call(Function::IsNull, tested) => is_padded(&tested[0]),
                Scalar::Call(Function::Compare(Comparison::Is, _), sides) => {
                    is_padded(&sides[0]) && sides[1] == Scalar::NULL
                }
                _ => false,
            },
            _ => false,
        };
        let is_inner = |step: &Step| {
            let Step::Filter(test) = step else { return false };
            conjuncts(test.clone()).into_iter().any(drops_padding)
        };
        if steps[at + 1..].iter().any(is_inner) {
            steps.splice(at..=at, inner.clone());
        }
    }
}

/// A left join with at most one row, which is just some conditions and values, is those values or NULLs.
fn flatten_left_joins(steps: &mut Vec<Step>) {
    for step in std::mem::take(steps) {
        let flattened = if let Step::Optional(inner) = &step { padded_values(inner) } else { None };
        steps.extend(flattened.unwrap_or_else(|| vec![step]));
    }
}

fn padded_values(inner: &[Step]) -> Option<Vec<Step>> {
    let (mut values, mut conditions) = (BTreeMap::new(), Vec::new());
    for step in inner {
        let (Step::Filter(value) | Step::Let { value, eager: false, .. }) = step else {
            return None;
        };
        (is_cheap(value) && !value.may_fail()).then_some(())?;
        let value =
            Some(value.clone().substituted(&values)).filter(|value| value.is_within(4 * SMALL))?;
        match step {
            Step::Let { column, .. } => drop(values.insert(*column, value)),
            _ => conditions.push(value),
        }
    }
    let padded = |(column, value)| Step::Let {
        column,
        value: Scalar::choose(Scalar::all(conditions.clone()), value, Scalar::NULL),
        eager: false,
    };
    Some(values.into_iter().map(padded).collect())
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
        // A value waits for those that it uses, since only then is its size known.
        let (mut unsettled, mut used) = (ColumnSet::new(), ColumnSet::new());
        // Under a left join, a column is NULL for a padded row whatever its value would be.
        each_list(query, &mut |steps, around| {
            steps.retain(|step| match step {
                Step::Let { column, value, eager: false } if !around.padded && is_cheap(value) => {
                    let free = value.free();
                    let is_ready = !used.contains(column)
                        && found
                            .get(column)
                            .map_or(free.is_disjoint(&unsettled), |known| known == value);
                    unsettled.insert(*column);
                    if is_ready {
                        found.insert(*column, value.clone());
                        used.extend(free);
                    }
                    !is_ready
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
    value.is_within(SMALL) && !value.is_volatile() && !value.has_subquery()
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
