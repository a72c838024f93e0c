//! Removes a GROUP BY that can only make one group, so that its totals can be kept up to date.

use flowc_runtime::sql::Aggregate;

use super::Model;
use super::access::{Access, Scan};
use crate::ir::{AggregateCall, ColumnId, Scalar, Step};
use crate::lower::planner::Planner;
use crate::optimize::Surroundings;

impl Planner<'_> {
    /// Rewrites `WHERE g = $g GROUP BY g` as an aggregate without keys, which is dropped if it is empty.
    pub(super) fn ungroup(
        &mut self,
        access: &mut Access,
        steps: &mut Vec<Step>,
        _: &Surroundings,
    ) -> bool {
        for at in 0..steps.len() {
            let Step::Aggregate { input, keys, calls } = &steps[at] else { continue };
            let Some(scan) = self.lone_scan(input, &access.local).filter(|_| !keys.is_empty())
            else {
                continue;
            };
            let (table, classes) = (&self.tables()[scan.table], self.scanned_classes(&scan));
            let pinned = keys.iter().map(|(key, value, order)| {
                let column = scan.columns.iter().position(|own| value.column() == Some(*own))?;
                scan.conditions.pinned(column)?;
                // Every row then has the very same value, and not only an equal one.
                let collation = table.columns.get(column)?.collation;
                (order.collation == collation && !classes.of(value).has_ties(collation))
                    .then_some((*key, column))
            });
            let Some((pinned, _)) =
                pinned.collect::<Option<Vec<_>>>().zip(self.terms_of(&scan, calls))
            else {
                continue;
            };

            let (input, mut calls) = (input.clone(), calls.clone());
            let mut add = |column: ColumnId, function, arguments| {
                calls.push(AggregateCall {
                    column,
                    function,
                    arguments,
                    distinct: None,
                    filter: Scalar::TRUE,
                });
            };
            let mut rest = Vec::new();
            if let Some(own_row) = self.own_row_in(access, &scan) {
                let [_, key] = scan.conditions.keys();
                let conditions = scan.conditions.outer.iter().cloned().chain([key.not_null()]);
                rest.extend(conditions.map(Step::Filter));
                rest.extend(pinned.into_iter().map(|(column, stored)| Step::Let {
                    column,
                    value: own_row[stored].clone(),
                    eager: false,
                }));
            } else {
                let rows = self.plan.columns.add("rows");
                add(rows, Aggregate::Count, Vec::new());
                rest.push(Step::Filter(rows.into()));
                for (key, stored) in pinned {
                    add(
                        key,
                        Aggregate::Min(table.columns[stored].collation),
                        vec![scan.columns[stored].into()],
                    );
                }
            }
            let aggregate = Step::Aggregate { input, keys: Vec::new(), calls };
            steps.splice(at..=at, [aggregate].into_iter().chain(rest));
            return true;
        }
        false
    }

    /// The row that the document has just inserted, if the scan finds it whenever it finds any.
    fn own_row_in(&self, access: &Access, scan: &Scan) -> Option<Vec<Scalar>> {
        let Some(Model::Mirror(mirror)) = &self.models[scan.table] else { return None };
        let is_inserted = mirror.transform == access.statement.transform
            && mirror.statement < access.statement.index
            && mirror.guards.iter().all(|guard| scan.conditions.outer.contains(guard));
        let is_found = scan.conditions.inner.is_empty()
            && scan.conditions.equalities.iter().all(|equality| {
                equality.column.and_then(|column| mirror.values.get(column))
                    == Some(&equality.outer)
            });
        (is_inserted && is_found).then(|| mirror.values.clone())
    }
}
