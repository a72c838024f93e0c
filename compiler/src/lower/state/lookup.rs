//! Lookups, which attach to each row of a stream what a scan would find as of that read: one row,
//! some totals, or a list.

use flowc_runtime::spec::dataflow::Total;
use flowc_runtime::sql::{Aggregate, Collation, SortKey, Value};

use super::access::{Access, Scan, is_loaded_before, read_position, scans};
use super::matching::filters;
use super::model::{Model, Models, assigned};
use super::scan_order::rowid_order;
use crate::catalog::Rowid;
use crate::ir::ColumnClasses;
use crate::ir::{
    AggregateCall, ColumnId, ColumnSet, Comparison, Function, Literal, Query, Scalar, Step, defined,
};
use crate::lower::reads::{position, position_of};
use crate::lower::scope::Scope;
use crate::rel::{AsOf, Gather, Rel, RelId, StatementId};
use crate::simplify::{self, Surroundings};

/// The rows of a table, each time that one enters or leaves it.
struct Entries {
    stream: RelId,
    /// The statement that inserts them, if only one does.
    statement: Option<StatementId>,
    guards: Vec<Scalar>,
    /// The values of the table's columns, followed by the position at which the row was written.
    values: Vec<Scalar>,
    /// Each time that the row enters or leaves the table: a condition, a position and a sign.
    changes: Vec<[Scalar; 3]>,
    /// True if every row is in the table before any read, whatever the order of arrival.
    always: bool,
}

fn entries(scope: &mut Scope, models: &Models, table: usize, reader: usize) -> Option<Entries> {
    let enters = |position| [Scalar::TRUE, position, Scalar::integer(1)];
    match models.of(table)? {
        Model::Empty => None,
        Model::Seeded(seeds) => Some(Entries {
            stream: seeds.rows,
            statement: None,
            guards: Vec::new(),
            values: seeds
                .columns
                .iter()
                .chain([&seeds.place])
                .copied()
                .map(Scalar::Column)
                .collect(),
            changes: vec![enters(super::seeds::position())],
            always: scope.is_table(),
        }),
        Model::Versions(versions) => {
            let values = versions.columns.iter().chain([&versions.written_at]);
            Some(Entries {
                stream: versions.changes,
                statement: None,
                guards: Vec::new(),
                values: values.copied().map(Scalar::Column).collect(),
                changes: vec![[
                    Scalar::TRUE,
                    versions.change.position.into(),
                    versions.change.sign.into(),
                ]],
                always: false,
            })
        }
        Model::Mirror(mirror) => {
            let (transform, always) = (mirror.transform, is_loaded_before(scope, mirror, reader));
            let written_at = position(scope, transform).written_by(mirror.statement).scalar();
            let mut changes =
                vec![enters(if always { Value::Blob(&[0]).into() } else { written_at.clone() })];
            if let Some(expiry) = &mirror.expiry {
                let position = position_of(scope, expiry.transform, transform)
                    .written_by(expiry.statement)
                    .scalar();
                changes.push([expiry.condition.clone(), position, Scalar::integer(-1)]);
            }
            let values = mirror.values.iter().cloned().chain([written_at]).collect();
            Some(Entries {
                stream: scope.rows(transform),
                statement: Some((transform, mirror.statement)),
                guards: mirror.guards.clone(),
                values,
                changes,
                always,
            })
        }
    }
}

/// Attaches to the stream what `gather` makes of the rows that pass `inner`. The `payload` has each
/// column to attach, with its value in a row.
fn look_up(
    scope: &mut Scope,
    access: &mut Access,
    scan: &Scan,
    inner: &[Scalar],
    mut gather: Gather,
    payload: Vec<(ColumnId, Scalar)>,
) -> bool {
    let reader = access.statement.transform;
    let Some(entries) = entries(scope, access.models, scan.table, reader) else { return false };
    let values = assigned(&scan.columns, &entries.values);
    let [inner_key, outer_key] = scan.conditions.keys();
    let [key_column, position_column, sign, rank] =
        ["key", "position", "sign", "rank"].map(|name| scope.new_column(name));
    let rank_value = match &mut gather {
        Gather::List { rank: value, .. } => std::mem::replace(value, rank.into()),
        _ => Scalar::NULL,
    };
    let copy =
        |(column, _): &(ColumnId, _)| scope.new_column(&scope.graph.columns[*column].name.clone());
    let stored: Vec<_> = payload.iter().map(copy).collect();
    let of_entry = |scalar: &Scalar| scope.folded(scalar.clone().substituted(&values));
    let (key, conditions) =
        (of_entry(&inner_key), entries.guards.iter().cloned().chain(inner.iter().map(of_entry)));
    let conditions: Vec<_> = conditions.chain([scope.folded(key.clone().not_null())]).collect();
    let change = |[condition, position, sign]: [Scalar; 3]| {
        let steps = conditions
            .iter()
            .cloned()
            .chain([condition])
            .flat_map(simplify::conjuncts)
            .map(Step::Filter)
            .collect();
        Query {
            steps,
            outputs: [key.clone(), position, sign, of_entry(&rank_value)]
                .into_iter()
                .chain(payload.iter().map(|(_, value)| of_entry(value)))
                .collect(),
        }
    };
    let branches = entries.changes.into_iter().map(change).collect();
    let (table, columns) = (
        &scope.tables()[scan.table].name,
        [&[key_column, position_column, sign, rank], &stored[..]].concat(),
    );
    let rows = scope.project(
        (&format!("{table}_entries"), entries.statement),
        entries.stream,
        branches,
        columns,
    );
    // A read whose own conditions fail is given no rows.
    let guard = Scalar::all(
        scan.conditions.outer.iter().filter(|condition| !condition.may_fail()).cloned(),
    );
    let position =
        if entries.always { Value::Blob(&[1]).into() } else { read_position(scope, access, scan) };
    let lookup = AsOf {
        reads: access.stream,
        entries: rows,
        table: table.clone(),
        key: [scope.folded(Scalar::choose(guard, outer_key, Scalar::NULL)), key_column.into()],
        position: [position, position_column.into()],
        sign: sign.into(),
        values: payload
            .iter()
            .zip(stored)
            .map(|((column, _), value)| (*column, value.into()))
            .collect(),
        gather,
    };
    access.stream = scope.graph.add(
        format!("with_{table}"),
        Some(access.statement.id()),
        Rel::AsOf(Box::new(lookup)),
    );
    true
}

pub fn scanned_classes(models: &Models, scan: &Scan) -> ColumnClasses {
    let columns = scan.columns.iter().enumerate();
    ColumnClasses(
        columns
            .map(|(index, column)| (*column, models.stored_classes(scan.table, index)))
            .collect(),
    )
}

/// A scan by a whole key becomes that row's columns, which are NULL if there is none.
pub fn look_up_row(
    scope: &mut Scope,
    access: &mut Access,
    steps: &mut Vec<Step>,
    _: &Surroundings,
) -> bool {
    let Some(scan) = scans(scope, steps, &access.local)
        .into_iter()
        .find(|scan| scan.conditions.are_unique(&scope.tables()[scan.table]))
    else {
        return false;
    };
    let names: Vec<_> = ["found".to_owned()]
        .into_iter()
        .chain(scan.columns.iter().map(|column| scope.graph.columns[*column].name.clone()))
        .collect();
    let attached: Vec<_> = names.iter().map(|name| scope.new_column(name)).collect();
    let payload: Vec<_> = [Scalar::TRUE]
        .into_iter()
        .chain(scan.columns.iter().copied().map(Scalar::Column))
        .collect();
    let value = |index: usize| {
        Scalar::Column(attached[index + 1])
            .apply(Function::Within(access.models.stored_classes(scan.table, index)))
    };
    let lets: Vec<_> = scan
        .columns
        .iter()
        .enumerate()
        .map(|(index, column)| Step::Let { column: *column, value: value(index), eager: false })
        .collect();
    steps.splice(
        scan.at..=scan.at,
        [Step::Filter(Scalar::Column(attached[0]).not_null())].into_iter().chain(lets),
    );
    steps.retain(|step| !matches!(step, Step::Filter(condition) if scan.conditions.matched.contains(condition)));
    look_up(scope, access, &scan, &[], Gather::One, attached.into_iter().zip(payload).collect())
}

/// The only scan of a list that has nothing else but conditions, none of which mixes rows.
pub fn lone_scan(scope: &Scope, steps: &[Step], local: &ColumnSet) -> Option<Scan> {
    let scan =
        scans(scope, steps, local).pop().filter(|_| filters(steps).count() + 1 == steps.len())?;
    (scan.conditions.others.is_empty()
        && !scan.conditions.inner.iter().chain(&scan.conditions.outer).any(Scalar::may_fail))
    .then_some(scan)
}

/// What each row adds to each of `calls`, if they can all be kept up to date.
pub fn terms_of(models: &Models, scan: &Scan, calls: &[AggregateCall]) -> Option<Vec<Scalar>> {
    let own: ColumnSet = scan.columns.iter().copied().collect();
    let classes = scanned_classes(models, scan);
    let payload = calls.iter().map(|call| {
        let is_total = matches!(
            call.function,
            Aggregate::Count
                | Aggregate::Sum
                | Aggregate::Total
                | Aggregate::Average
                | Aggregate::DecimalSum
                | Aggregate::Min(_)
                | Aggregate::Max(_)
        );
        let value = call.term();
        (is_total
            && !classes.shows_ties(call)
            && value.free().is_subset(&own)
            && !value.has_subquery())
        .then_some(value)
    });
    payload.collect()
}

/// Counts, sums and extremes over a key's rows are kept up to date, and never computed from the rows.
pub fn look_up_totals(
    scope: &mut Scope,
    access: &mut Access,
    steps: &mut Vec<Step>,
    _: &Surroundings,
) -> bool {
    for at in 0..steps.len() {
        let Step::Aggregate { input, keys, calls } = &steps[at] else { continue };
        let Some(scan) = lone_scan(scope, input, &access.local).filter(|_| keys.is_empty()) else {
            continue;
        };
        let Some(payload) = terms_of(access.models, &scan, calls) else { continue };
        let calls = calls.clone();
        let attached: Vec<_> = calls
            .iter()
            .map(|call| scope.new_column(&scope.graph.columns[call.column].name.clone()))
            .collect();
        steps.splice(
            at..=at,
            calls.iter().zip(&attached).map(|(call, value)| Step::Let {
                column: call.column,
                value: (*value).into(),
                eager: false,
            }),
        );

        let total = |call: &AggregateCall| match call.distinct {
            Some(collation) => Total::Distinct(call.function, collation),
            None => Total::All(call.function),
        };
        let gather = Gather::Totals(calls.iter().map(total).collect());
        return look_up(
            scope,
            access,
            &scan,
            &scan.conditions.inner,
            gather,
            attached.into_iter().zip(payload).collect(),
        );
    }
    false
}

/// Any other scan becomes a loop over a list of the key's rows.
pub fn look_up_list(
    scope: &mut Scope,
    access: &mut Access,
    steps: &mut Vec<Step>,
    enclosing: &Surroundings,
) -> bool {
    let own_list = defined(steps);
    // A scan that is joined to another of its list by an equality would be a whole table for each read.
    let is_served = |scan: &Scan| {
        let joined = |condition: &Scalar| {
            matches!(condition, Scalar::Call(Function::Compare(Comparison::Equal, _), _))
                && scan.columns.iter().any(|c| condition.free().contains(c))
        };
        !scan.conditions.equalities.is_empty() || !scan.conditions.others.iter().any(joined)
    };
    let Some(scan) = scans(scope, steps, &access.local).into_iter().find(is_served) else {
        return false;
    };
    let table = &scope.tables()[scan.table];
    let is_lone = lone_scan(scope, steps, &access.local).is_some();
    let inner: Vec<_> =
        scan.conditions.inner.iter().filter(|condition| !condition.may_fail()).cloned().collect();

    let written_at = scope.new_column("written_at");
    let by_rowid = rowid_order(scope, access.models, table, &scan, enclosing, written_at)
        .filter(|_| own_list.len() == scan.columns.len());
    let sort = enclosing.sort.iter().filter(|_| {
        is_lone
            && enclosing
                .sort
                .iter()
                .all(|(key, _)| key.free().is_subset(&own_list) && !key.may_fail())
    });
    let order: Vec<(Scalar, SortKey)> = sort
        .cloned()
        .chain(by_rowid.clone().map(|rowid| (rowid, SortKey::ascending(Collation::Binary))))
        .collect();
    let is_sorted = order.len() >= enclosing.sort.len() + usize::from(by_rowid.is_some());
    let limit = match &enclosing.limit {
        Some(
            [
                Scalar::Literal(Literal::Integer(count @ 0..)),
                Scalar::Literal(Literal::Integer(offset @ 0..)),
            ],
        ) if is_lone && is_sorted => count.checked_add(*offset),
        _ => None,
    };
    let is_fixed = |column: usize| {
        let sorted = enclosing.sort.iter().any(|(key, order)| {
            key.column() == Some(scan.columns[column])
                && order.collation == table.columns[column].collation
        });
        scan.conditions.pinned(column).is_some()
            || sorted
                && (table.columns[column].not_null
                    || table.rowid == Rowid::Column(column)
                    || access.models.is_never_null(scan.table, column))
    };
    let ordered = by_rowid.is_some()
        || table.keys.iter().any(|key| key.iter().all(|column| is_fixed(*column)));

    for (column, classes) in scanned_classes(access.models, &scan).0 {
        scope.graph.columns.narrow(column, classes);
    }
    let list = scope.new_column(&table.name);
    steps[scan.at] = Step::Unpack { list: list.into(), columns: scan.columns.clone(), ordered };
    let is_applied = |condition: &Scalar| {
        scan.conditions.matched.contains(condition) || inner.contains(condition)
    };
    steps.retain(|step| !matches!(step, Step::Filter(condition) if is_applied(condition)));
    let (values, keys) = order.into_iter().unzip();
    let payload = scan.columns.iter().map(|column| (*column, (*column).into())).collect();
    let scan = Scan { columns: scan.columns.iter().copied().chain([written_at]).collect(), ..scan };
    let (rank, limit) = (
        Scalar::Call(Function::SortKey(keys), values),
        limit.and_then(|limit| usize::try_from(limit).ok()),
    );
    look_up(scope, access, &scan, &inner, Gather::List { column: list, rank, limit }, payload)
}
