//! Tells when the order in which SQLite scans a table does not depend on its plan.

use super::access::Scan;
use super::matching::Conditions;
use super::model::{Model, Models};
use crate::catalog::{Rowid, Table};
use crate::ir::{ColumnId, Function, Scalar};
use crate::lower::scope::Scope;
use crate::simplify::Surroundings;

/// What sorts as the rowid does, if SQLite is certain to scan in that order: the scan is the
/// only loop, and every index either has all its columns pinned or is of no use.
pub fn rowid_order(
    scope: &Scope,
    models: &Models,
    table: &Table,
    scan: &Scan,
    enclosing: &Surroundings,
    written_at: ColumnId,
) -> Option<Scalar> {
    let Conditions { inner, others, matched, equalities, .. } = &scan.conditions;
    let mentions = |conditions: &[Scalar], column: usize| {
        conditions.iter().any(|condition| condition.free().contains(&scan.columns[column]))
    };
    let sorts_by = |column: usize| {
        enclosing.sort.iter().any(|(key, _)| key.free().contains(&scan.columns[column]))
    };
    let is_constrained = |column: usize| {
        [inner, others, matched].iter().any(|conditions| mentions(conditions, column))
            || sorts_by(column)
    };
    let is_pinned = |index: &Vec<Option<usize>>| {
        index
            .iter()
            .all(|column| column.is_some_and(|column| scan.conditions.pinned(column).is_some()))
    };
    // An index that holds every column in use may be read instead of the table.
    let has_all = |index: &Vec<Option<usize>>| {
        (0..table.columns.len()).all(|column| {
            index.contains(&Some(column))
                || table.rowid == Rowid::Column(column)
                || !enclosing.used.contains(&scan.columns[column])
        })
    };
    let is_useless = |index: &Vec<Option<usize>>| {
        index.iter().all(Option::is_some)
            && index[0].is_some_and(|first| !is_constrained(first))
            && !has_all(index)
    };
    let has_alternatives = inner.iter().chain(others).any(|condition| {
        condition.has(|part| matches!(part, Scalar::Call(Function::Or, _) | Scalar::Subquery(_)))
    });
    let is_correlated = equalities
        .iter()
        .flat_map(|equality| equality.outer.free())
        .chain(others.iter().flat_map(Scalar::free))
        .any(|column| scope.owner(column).is_none() && !scan.columns.contains(&column));
    if !enclosing.is_only_loop
        || has_alternatives
        || is_correlated
        || !table.indexes.iter().all(|index| is_pinned(index) || is_useless(index))
    {
        return None;
    }
    match (table.rowid, models.of(scan.table)) {
        (Rowid::Column(column), _) => Some(scan.columns[column].into()),
        (Rowid::Hidden, Some(Model::Mirror(_) | Model::Seeded(_))) => Some(written_at.into()),
        _ => None,
    }
}
