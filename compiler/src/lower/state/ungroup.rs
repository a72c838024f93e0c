//! Removes a GROUP BY that can only make one group, so that its totals can be kept up to date.

use flowc_runtime::sql::Aggregate;

use super::access::{Access, Scan};
use super::lookup::{lone_scan, scanned_classes, terms_of};
use super::model::Model;
use crate::ir::{AggregateCall, ColumnId, Scalar, Step};
use crate::lower::scope::Scope;
use crate::simplify::Surroundings;

/// Rewrites `WHERE g = $g GROUP BY g` as an aggregate without keys, which is dropped if it is empty.
pub fn ungroup(
    scope: &mut Scope,
    access: &mut Access,
    steps: &mut Vec<Step>,
    _: &Surroundings,
) -> bool {
    for at in 0..steps.len() {
        let Step::Aggregate { input, keys, calls } = &steps[at] else { continue };
        let Some(scan) = lone_scan(scope, input, &access.local).filter(|_| !keys.is_empty()) else {
            continue;
        };
        let (table, classes) = (&scope.tables()[scan.table], scanned_classes(access.models, &scan));
        let pinned = keys.iter().map(|(key, value, order)| {
            let column = scan.columns.iter().position(|own| value.column() == Some(*own))?;
            scan.conditions.pinned(column)?;
            // Every row then has the very same value, and not only an equal one.
            let collation = table.columns.get(column)?.collation;
            (order.collation == collation && !classes.of(value).has_ties(collation))
                .then_some((*key, column))
        });
        let Some((pinned, _)) =
            pinned.collect::<Option<Vec<_>>>().zip(terms_of(access.models, &scan, calls))
        else {
            continue;
        };

        let (input, mut calls) = (input.clone(), calls.clone());
        let mut add = |column: ColumnId, function, arguments| {
            calls.push(AggregateCall::new(column, function, arguments));
        };
        let mut rest = Vec::new();
        if let Some(own_row) = own_row_in(access, &scan) {
            let [_, key] = scan.conditions.keys();
            let conditions = scan.conditions.outer.iter().cloned().chain([key.not_null()]);
            rest.extend(conditions.map(Step::Filter));
            rest.extend(pinned.into_iter().map(|(column, stored)| Step::Let {
                column,
                value: own_row[stored].clone(),
                eager: false,
            }));
        } else {
            let rows = scope.new_column("rows");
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
fn own_row_in(access: &Access, scan: &Scan) -> Option<Vec<Scalar>> {
    let Some(Model::Mirror(mirror)) = access.models.of(scan.table) else { return None };
    let is_inserted = mirror.transform == access.statement.transform
        && mirror.statement < access.statement.index
        && mirror.guards.iter().all(|guard| scan.conditions.outer.contains(guard));
    let is_found = scan.conditions.inner.is_empty()
        && scan.conditions.equalities.iter().all(|equality| {
            equality.column.and_then(|column| mirror.values.get(column)) == Some(&equality.outer)
        });
    (is_inserted && is_found).then(|| mirror.values.clone())
}
