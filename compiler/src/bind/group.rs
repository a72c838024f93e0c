//! Turns a SELECT's groups and aggregate calls into one step.

use std::collections::BTreeMap;

use flowc_runtime::sql::{Aggregate, SortKey};

use super::order::sorted;
use super::scope::Scope;
use super::{Binder, Typed};
use crate::ir::{AggregateCall, Lowered, Order, Scalar, Step, Unsupported, unsupported};

/// The order that puts first the row whose value a `min` or a `max` gives.
fn extreme_first(call: &AggregateCall) -> Option<(Scalar, SortKey)> {
    let (Aggregate::Min(collation) | Aggregate::Max(collation)) = call.function else {
        return None;
    };
    let descending = call.function == Aggregate::Max(collation);
    Some((call.term(), SortKey { collation, descending, nulls_first: false }))
}

impl Binder<'_> {
    /// Aggregates `input`, and rewrites `results` to use the columns of the groups.
    pub(super) fn group(
        &mut self,
        input: Vec<Step>,
        scope: Scope,
        groups: Vec<Typed>,
        descending: &[bool],
        mut results: Vec<&mut Scalar>,
    ) -> Lowered<Step> {
        let keys = groups.into_iter().enumerate().map(|(index, group)| {
            let descending = descending.get(index) == Some(&true);
            (
                self.columns.add("group"),
                group.scalar.clone(),
                SortKey { collation: group.collation(), descending, nulls_first: !descending },
            )
        });
        let keys: Vec<_> = keys.collect();
        let mut by_size: Vec<_> =
            keys.iter().filter(|(_, key, _)| !key.free().is_disjoint(&scope.local)).collect();
        by_size.sort_by_key(|(_, key, _)| std::cmp::Reverse(key.size()));
        for (column, key, _) in by_size {
            results.iter_mut().for_each(|result| {
                result.rewrite(&mut |part| {
                    if part == key {
                        *part = (*column).into()
                    }
                })
            });
        }

        let mut calls = scope.aggregates;
        let mut extremes: Order = calls.iter().filter_map(extreme_first).collect();
        extremes.dedup();
        let (has_operators, mut order) =
            (self.is_view && input.iter().any(Step::scans), Order::new());
        if !has_operators {
            let orders: Vec<_> =
                calls.iter_mut().map(|call| std::mem::take(&mut call.order)).collect();
            order = orders.iter().find(|order| !order.is_empty()).cloned().unwrap_or_default();
            if calls.iter().zip(&orders).any(|(call, own)| call.lists_rows() && *own != order) {
                return unsupported("its aggregates are in different orders");
            }
        }
        let mut bare = BTreeMap::new();
        for column in results
            .iter()
            .flat_map(|result| result.free())
            .filter(|column| scope.local.contains(column))
        {
            if !(has_operators || extremes.is_empty() && order.is_empty()) {
                return Err(Unsupported::new(
                    "a column beside `min`, `max` or an ordered aggregate is neither grouped nor \
                     aggregated",
                )
                .rewrite("to get the row with the extreme value, use ORDER BY with LIMIT 1"));
            }
            bare.entry(column).or_insert_with(|| {
                let name = self.columns[column].name.clone();
                let first = self.columns.add(&name);
                calls.push(AggregateCall::new(first, Aggregate::First, vec![column.into()]));
                Scalar::Column(first)
            });
        }
        // Beside one `min` or `max`, a bare column is that of the row which has the extreme.
        if !bare.is_empty() && extremes.len() == 1 {
            order = extremes;
        }
        results.into_iter().for_each(|result| result.rewrite(&mut crate::ir::substitute(&bare)));
        Ok(Step::Aggregate { input: sorted(input, order), keys, calls })
    }
}
