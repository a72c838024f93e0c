//! Lowers as a view's subquery what no lookup can serve, such as a recursion or a full join of tables.
//!
//! A scan becomes the rows that the table mirrors, with a condition that they were written before the read.

use flowc_runtime::sql::Rules;

use super::access::{Access, is_loaded_before};
use super::model::Model;
use super::seeds;
use crate::ir::{ColumnId, Comparison, Function, Lowered, Query, Scalar, Step};
use crate::lower::order::check_order;
use crate::lower::reads::{position, position_of};
use crate::lower::scope::Scope;
use crate::lower::view;
use crate::rel::RelId;
use crate::simplify::each_list;

/// Whether the tables that `query` scans never lose a row, and the derivation can take results back.
pub fn is_possible(scope: &Scope, access: &Access, query: &Query) -> bool {
    let keeps_rows = |table: &usize| {
        access.models.lasting_mirror(*table).is_some()
            || matches!(access.models.of(*table), Some(Model::Seeded(_)))
    };
    scope.is_table() && access.statement.write.is_none() && query.tables().iter().all(keeps_rows)
}

/// The relation that stands for a table, and the steps that make its `columns` of that.
fn rows_of(
    scope: &mut Scope,
    access: &Access,
    table: usize,
    columns: Vec<ColumnId>,
) -> (RelId, Vec<Step>) {
    let reader = access.statement.transform;
    let (rows, conditions, values): (_, _, Vec<Scalar>) = match access.models.lasting_mirror(table)
    {
        None => {
            let declared = &scope.tables()[table];
            let own = seeds::seeds(scope, declared).expect("a table that is no mirror is seeded");
            own.columns.iter().enumerate().for_each(|(at, column)| {
                scope.graph.columns.narrow(*column, seeds::classes(declared, at))
            });
            (own.rows, Vec::new(), own.columns.into_iter().map(Scalar::Column).collect())
        }
        Some(mirror) => {
            let alias = scope.add_reading(mirror.transform);
            let [mut guards, values] = [&mirror.guards, &mirror.values].map(|all| {
                Vec::from_iter(
                    all.iter().map(|each| scope.moved(each.clone(), mirror.transform, alias)),
                )
            });
            if !is_loaded_before(scope, mirror, reader) {
                let written_at = position_of(scope, mirror.transform, alias)
                    .written_by(mirror.statement)
                    .scalar();
                let read_at = position(scope, reader).read_by(access.statement.index).scalar();
                guards.push(
                    written_at.with(Function::Compare(Comparison::Less, Rules::PLAIN), read_at),
                );
            }
            (scope.rows(alias), guards, values)
        }
    };
    let lets = columns.into_iter().zip(values).map(|(column, value)| Step::lazy(column, value));
    (rows, conditions.into_iter().map(Step::Filter).chain(lets).collect())
}

pub fn decorrelate(
    scope: &mut Scope,
    access: &Access,
    mut query: Query,
) -> Lowered<(RelId, Query)> {
    let mut scanned = Vec::new();
    let mut read = |step: Step| {
        let Step::Scan { table, columns } = step else { return vec![step] };
        let (rows, mut steps) = rows_of(scope, access, table, columns);
        steps.insert(
            0,
            Step::Scan {
                table: scanned.len(),
                columns: Vec::from_iter(scope.graph.columns_of(rows)),
            },
        );
        scanned.push(rows);
        steps
    };
    each_list(&mut query, &mut |steps, _| {
        *steps = std::mem::take(steps).into_iter().flat_map(&mut read).collect()
    });
    check_order(scope, &query)?;
    scope.note(format!(
        "the query of `{}` is kept up to date for each read, as a view is",
        scope.transform(access.statement.transform).name
    ));
    view::for_each_row(scope, access.stream, &scanned, query)
}
