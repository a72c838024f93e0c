//! Recognises the tables that mirror a source.

use flowc_runtime::sql::Collation;

use super::constraints::{OfInsert, of_insert};
use super::matching::{Conditions, filters};
use super::model::assigned;
use crate::catalog::Table;
use crate::ir::{Function, Lowered, Present, Scalar, Step, Write};
use crate::lower::determine::origin;
use crate::lower::reading::source_key;
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::rel::RelId;
use crate::simplify::conjuncts;

/// A table that one INSERT fills, a row for each document, without ever meeting a conflict.
pub struct Mirror {
    pub transform: usize,
    pub statement: usize,
    /// The conditions under which a document has a row.
    pub guards: Vec<Scalar>,
    pub values: Vec<Scalar>,
    pub expiry: Option<Expiry>,
    /// The root that fails if a row cannot be inserted, if any may not be.
    pub check: Option<RelId>,
}

/// A later read of the same document deletes its row.
pub struct Expiry {
    pub transform: usize,
    pub statement: usize,
    /// When the row is deleted, as a condition on the inserting transform's columns.
    pub condition: Scalar,
}

/// Whether two live rows of a transform's source always differ in one of `values`.
fn tells_rows_apart(scope: &mut Scope, transform: usize, values: &[(&Scalar, Collation)]) -> bool {
    let is_kept = |part: &Scalar| {
        values.iter().any(|(value, collation)| {
            *collation == Collation::Binary && origin(value) == origin(part)
        })
    };
    source_key(scope, transform).is_some_and(|key| key.iter().all(is_kept))
}

pub fn mirror(
    scope: &mut Scope,
    table: &Table,
    writes: &[(&Statement, Write)],
) -> Lowered<Option<Mirror>> {
    let (inserts, others): (Vec<_>, Vec<_>) =
        writes.iter().partition(|(_, write)| write.insert.is_some());
    let ([(statement, write @ Write { insert: Some(values), .. })], [] | [_]) =
        (&inserts[..], &others[..])
    else {
        return Ok(None);
    };
    let transform = statement.transform;
    let is_plain = write.steps.iter().all(|step| matches!(step, Step::Filter(_)))
        && write.to_query().tables().is_empty();
    let key_values = |key: &Vec<usize>| {
        key.iter()
            .map(|column| (&values[*column], table.columns[*column].collation))
            .collect::<Vec<_>>()
    };
    if !is_plain
        || !table.seeds.is_empty()
        || !table.keys.iter().all(|key| tells_rows_apart(scope, transform, &key_values(key)))
    {
        return Ok(None);
    }
    let OfInsert { guards: skips, checks, checks_if_new } =
        of_insert(table, write, values).map_err(|why| statement.blame(why))?;
    let mut mirror = Mirror {
        transform,
        statement: statement.index,
        guards: filters(&write.steps).cloned().chain(skips).collect(),
        values: values.clone(),
        expiry: None,
        check: None,
    };
    if let Some((statement, delete)) = others.first() {
        mirror.expiry = expiry(scope, table, &mirror, statement, delete);
        if mirror.expiry.is_none() {
            return Ok(None);
        }
    }

    // A row that nothing ever reads can still fail to be inserted.
    let evaluated = values
        .iter()
        .filter(|value| value.may_fail())
        .map(|value| value.clone().apply(Function::Evaluate));
    let checks: Vec<_> = evaluated.chain(checks).chain(checks_if_new).collect();
    if !checks.is_empty() || mirror.guards.iter().any(Scalar::may_fail) {
        let steps = mirror.guards.iter().cloned().chain(checks).map(Step::Filter).collect();
        let name = format!("{}_insertable", table.name);
        mirror.check = Some(scope.check(
            (&name, Some((transform, mirror.statement))),
            scope.rows(transform),
            vec![steps],
        ));
    }
    let source = &scope.source(transform).name;
    scope.note(match &mirror.expiry {
        None => format!("`{}` mirrors `{source}`", table.name),
        Some(expiry) => {
            let seconds = (scope.transform(expiry.transform).delay
                - scope.transform(transform).delay)
                / flowc_runtime::semantics::clock::TICKS_PER_SECOND;
            format!(
                "`{}` is a sliding window of {} over `{source}`",
                table.name,
                humantime::format_duration(std::time::Duration::from_secs(seconds.unsigned_abs()))
            )
        }
    });
    Ok(Some(mirror))
}

/// Recognises a DELETE that can only ever remove the row of the document that it is reading.
fn expiry(
    scope: &mut Scope,
    table: &Table,
    mirror: &Mirror,
    statement: &Statement,
    delete: &Write,
) -> Option<Expiry> {
    let Present::Delete { condition } = &delete.present else { return None };
    let (adder, remover) =
        (scope.transform(mirror.transform), scope.transform(statement.transform));
    let same_documents = adder.source == remover.source
        && adder.reads_rows == remover.reads_rows
        && adder.selector == remover.selector;
    // Then a deletion that is not yet due comes after every read that is.
    let is_last =
        scope.collection().transforms().iter().all(|other| other.priority >= remover.priority);
    let follows = is_last && adder.priority == remover.priority && adder.delay < remover.delay;
    (same_documents
        && follows
        && statement.query.is_none()
        && delete.to_query().tables().is_empty()
        && !condition.may_fail())
    .then_some(())?;

    let condition = scope.moved(condition.clone(), statement.transform, mirror.transform);
    let parts = conjuncts(condition.clone());
    let found = Conditions::of(table, &delete.old, parts.iter(), |_| true);
    let own = (0..table.columns.len()).filter(|column| {
        found
            .pinned(*column)
            .is_some_and(|value| scope.folded(value.clone()) == mirror.values[*column])
    });
    let own: Vec<_> =
        own.map(|column| (&mirror.values[column], table.columns[column].collation)).collect();
    tells_rows_apart(scope, mirror.transform, &own).then(|| Expiry {
        transform: statement.transform,
        statement: statement.index,
        condition: scope.folded(condition.substituted(&assigned(&delete.old, &mirror.values))),
    })
}
