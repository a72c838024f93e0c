//! Takes the scans out of a query, one at a time, by adding to the stream that the query runs on.
//!
//! A scan at the top of the query becomes a join. Any other becomes a lookup.

use flowc_runtime::sql::Rules;

use super::decorrelate;
use super::lookup::{look_up_list, look_up_row, look_up_totals};
use super::matching::{Conditions, filters, spread_equalities};
use super::mirror::Mirror;
use super::model::{Model, Models, assigned};
use super::ungroup::ungroup;
use crate::ir::{
    ColumnId, ColumnSet, Comparison, Function, Lowered, Query, Scalar, Step, Unsupported,
    substitute,
};
use crate::lower::order::check_order;
use crate::lower::reads::{position, position_of};
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::lower::stream;
use crate::rel::RelId;
use crate::simplify::{self, Surroundings, each_list};

/// A query while its scans are being taken out.
pub struct Access<'s> {
    pub statement: &'s Statement,
    pub models: &'s Models,
    pub stream: RelId,
    /// The columns that the query does not define, and so gets from the stream.
    pub local: ColumnSet,
}

/// A scan, and what its list of steps asks of its rows.
pub struct Scan {
    pub at: usize,
    pub table: usize,
    pub columns: Vec<ColumnId>,
    pub conditions: Conditions,
}

fn all_defined(query: &Query) -> ColumnSet {
    let mut columns = ColumnSet::new();
    query.walk(&mut |step| columns.extend(step.defines()), &mut |_| ());
    columns
}

/// Gives a stream, and a query without scans that has the same rows on it.
pub fn read_tables(
    scope: &mut Scope,
    models: &Models,
    statement: &Statement,
    mut query: Query,
) -> Lowered<(RelId, Query)> {
    read_own_rows(scope, models, statement, &mut query);
    let mut access = Access {
        statement,
        models,
        stream: scope.rows(statement.transform),
        local: ColumnSet::new(),
    };
    while let Some(table) = query.tables().first().copied() {
        let leading = query.steps.iter().take_while(|step| step.tables().is_empty()).count();
        if leading > 0 {
            let mut steps: Vec<_> = query.steps.drain(..leading).collect();
            check_order(scope, &Query { steps: steps.clone(), outputs: Vec::new() })?;
            scope.number_rows(&mut steps);
            let name = format!("{}_steps", scope.transform(statement.transform).name);
            access.stream = scope.extend(&name, Some(statement.id()), access.stream, steps);
        }
        // What a write's expressions use of the row that they change is not known to the stream.
        access.local = all_defined(&query)
            .into_iter()
            .chain(statement.write.iter().flat_map(|write| write.old.clone()))
            .collect();
        let found = join(scope, &mut access, &mut query)
            || rewrite_first(scope, &mut access, &mut query, look_up_row)
            || rewrite_first(scope, &mut access, &mut query, ungroup)
            || rewrite_first(scope, &mut access, &mut query, look_up_totals)
            || rewrite_first(scope, &mut access, &mut query, look_up_list);
        if !found && decorrelate::is_possible(scope, &access, &query) {
            return decorrelate::decorrelate(scope, &access, query);
        } else if !found {
            return Err(Unsupported::new(format!(
                "it looks rows of `{}` up by a value that only a subquery or another row knows",
                scope.tables()[table].name
            ))
            .rewrite("join the tables in the statement's own FROM"));
        }
        simplify::simplify(&mut query, scope.constants);
    }
    Ok((access.stream, query))
}

/// For a query that has at most a row for each row of one scan, the parts of that table's key which
/// it does not pin.
pub fn row_key(scope: &Scope, models: &Models, query: &Query) -> Option<Vec<ColumnId>> {
    let (mut steps, mut conditions, local) = (&query.steps, Vec::new(), all_defined(query));
    let (id, columns) = loop {
        conditions.extend(filters(steps));
        match Vec::from_iter(steps.iter().filter(|step| step.multiplies()))[..] {
            [Step::Scan { table, columns }] => break (*table, columns),
            [Step::Window { input, .. } | Step::Sort { input, .. } | Step::Limit { input, .. }] => {
                steps = input
            }
            _ => return None,
        }
    };
    let table = &scope.tables()[id];
    let found =
        Conditions::of(table, columns, conditions.into_iter(), |used| used.is_disjoint(&local));
    let free = table.keys.first()?.iter().filter(|part| found.pinned(**part).is_none());
    free.map(|part| {
        (table.columns[*part].not_null || models.is_never_null(id, *part)).then_some(columns[*part])
    })
    .collect()
}

/// Applies `rewrite` to the first list of steps that it has a use for.
fn rewrite_first(
    scope: &mut Scope,
    access: &mut Access,
    query: &mut Query,
    rewrite: fn(&mut Scope, &mut Access, &mut Vec<Step>, &Surroundings) -> bool,
) -> bool {
    let mut done = false;
    each_list(query, &mut |steps, enclosing| {
        done = done || rewrite(scope, access, steps, enclosing)
    });
    done
}

pub fn scans(scope: &Scope, steps: &[Step], local: &ColumnSet) -> Vec<Scan> {
    let scan = |(at, step): (usize, &Step)| {
        let Step::Scan { table, columns } = step else { return None };
        let mut conditions =
            Conditions::of(&scope.tables()[*table], columns, filters(steps), |used| {
                used.is_disjoint(local)
            });
        conditions
            .equalities
            .iter_mut()
            .for_each(|equality| equality.outer = scope.folded(equality.outer.clone()));
        Some(Scan { at, table: *table, columns: columns.clone(), conditions })
    };
    steps.iter().enumerate().filter_map(scan).collect()
}

/// Replaces scans of a table that is empty, and those that can only find the document's own row.
pub fn read_own_rows(scope: &mut Scope, models: &Models, statement: &Statement, query: &mut Query) {
    query.separate_subqueries(&mut scope.graph.columns);
    each_list(query, &mut |steps, _| spread_equalities(scope.tables(), steps));
    let local = all_defined(query);
    each_list(query, &mut |steps, _| {
        for Scan { at, table, columns, conditions } in scans(scope, steps, &local).into_iter().rev()
        {
            let (guards, values) = match models.of(table) {
                Some(Model::Empty) => (vec![Scalar::FALSE], vec![Scalar::NULL; columns.len()]),
                Some(Model::Mirror(mirror)) if mirror.transform == statement.transform => {
                    let is_own = |key: &Vec<usize>| {
                        key.iter().all(|column| {
                            conditions.pinned(*column) == Some(&mirror.values[*column])
                        })
                    };
                    if !scope.tables()[table].keys.iter().any(is_own) {
                        continue;
                    }
                    (
                        if mirror.statement < statement.index {
                            mirror.guards.clone()
                        } else {
                            vec![Scalar::FALSE]
                        },
                        mirror.values.clone(),
                    )
                }
                _ => continue,
            };
            let lets = columns.into_iter().zip(values).map(|(column, value)| Step::Let {
                column,
                value,
                eager: false,
            });
            steps.splice(at..=at, guards.into_iter().map(Step::Filter).chain(lets));
        }
    });
    simplify::simplify(query, scope.constants);
}

/// Whether every row of a mirror is written before any read of `reader`.
pub fn is_loaded_before(scope: &Scope, mirror: &Mirror, reader: usize) -> bool {
    scope.is_table() && mirror.expiry.is_none() && scope.rank(mirror.transform) < scope.rank(reader)
}

/// A statement reads before it writes, and its RETURNING after.
pub fn read_position(scope: &mut Scope, access: &Access, scan: &Scan) -> Scalar {
    let Statement { transform, index, .. } = *access.statement;
    let is_returning = scan.conditions.pinned(scope.tables()[scan.table].columns.len()).is_some();
    position(scope, transform).read_by(index + usize::from(is_returning)).scalar()
}

/// Joins the stream with a mirror that is scanned at the top of the query.
fn join(scope: &mut Scope, access: &mut Access, query: &mut Query) -> bool {
    let scans = scans(scope, &query.steps, &access.local);
    let is_keyed = |scan: &Scan| {
        scan.conditions.equalities.iter().any(|equality| !equality.outer.free().is_empty())
    };
    // Without a key to join by, every row meets every other. That is left to the last scan.
    let candidates = scans
        .iter()
        .filter(|scan| is_keyed(scan) || query.tables().len() == 1)
        .filter_map(|scan| Some((scan, access.models.lasting_mirror(scan.table)?)));
    let Some((scan, mirror)) =
        candidates.min_by_key(|(scan, _)| !scan.conditions.are_unique(&scope.tables()[scan.table]))
    else {
        return false;
    };

    let (reader, table) = (access.statement.transform, &scope.tables()[scan.table]);
    let alias = scope.add_reading(mirror.transform);
    let values: Vec<_> = mirror
        .values
        .iter()
        .map(|value| scope.moved(value.clone(), mirror.transform, alias))
        .collect();
    let values = assigned(&scan.columns, &values);
    let guards: Vec<_> = mirror
        .guards
        .iter()
        .map(|guard| scope.moved(guard.clone(), mirror.transform, alias))
        .collect();
    let is_safe = |condition: &&Scalar| !condition.may_fail();
    let inner = scan
        .conditions
        .inner
        .iter()
        .filter(is_safe)
        .map(|condition| scope.folded(condition.clone().substituted(&values)));
    let steps = guards.into_iter().chain(inner).map(Step::Filter).collect();
    let [inner, outer] = scan.conditions.keys();
    let inserted = Some((mirror.transform, mirror.statement));
    let right = scope.extend(&table.name, inserted, scope.rows(alias), steps);
    let sides = [(access.stream, outer), (right, scope.folded(inner.substituted(&values)))];
    let is_unique = scan.conditions.are_unique(table);
    access.stream = stream::join(scope.graph, Some(access.statement.id()), sides, is_unique);

    let restriction = (!is_loaded_before(scope, mirror, reader)).then(|| {
        let written_at =
            position_of(scope, mirror.transform, alias).written_by(mirror.statement).scalar();
        Step::Filter(written_at.with(
            Function::Compare(Comparison::Less, Rules::PLAIN),
            read_position(scope, access, scan),
        ))
    });
    let how = if restriction.is_some() {
        "as it stands at each read"
    } else {
        "as a whole, whichever side came first"
    };
    scope.note(format!("`{}` joins `{}` {how}", scope.transform(reader).name, table.name));
    query.steps.remove(scan.at);
    let Conditions { matched, inner, .. } = &scan.conditions;
    let is_applied = |condition: &Scalar| {
        matched.contains(condition) || is_safe(&condition) && inner.contains(condition)
    };
    query.steps.retain(|step| !matches!(step, Step::Filter(condition) if is_applied(condition)));
    query.steps.splice(0..0, restriction);
    query.rewrite(&mut substitute(&values));
    true
}
