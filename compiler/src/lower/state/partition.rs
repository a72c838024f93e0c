//! Finds how little the SQLite operator has to replay.
//!
//! If every access to a written table is confined to the rows that hold one value in one column,
//! and that value comes from the document alone, then documents with different values never meet.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::{PartitionedTable, Partitioning};
use flowc_runtime::sql::{Affinity, Collation, Value};

use super::matching::{Conditions, filters, spread_equalities};
use crate::catalog::{Rowid, Table, quoted};
use crate::ir::{ColumnId, Function, Present, Scalar, Step};
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::simplify::{conjuncts, each_list};

/// One use of a table: the value that it confines each column to, where it does.
struct Use {
    transform: usize,
    table: usize,
    values: Vec<Option<Scalar>>,
}

/// A column of each written table, and a value for each transform.
#[derive(Clone, Default)]
struct Confinement {
    columns: BTreeMap<usize, usize>,
    values: BTreeMap<usize, Scalar>,
}

/// How a derivation's reads are divided.
pub struct Partitions {
    pub partitioning: Partitioning,
    /// What a change replays, in words.
    pub replayed: String,
    confinement: Option<(Confinement, Collation)>,
}

impl Partitions {
    /// The key of the partition of a transform's read at `position`, and the value that confines it.
    pub fn of_read(&self, transform: usize, position: &Scalar) -> (Scalar, Scalar) {
        match self
            .confinement
            .as_ref()
            .map(|(found, collation)| (found.values.get(&transform), collation))
        {
            None if self.partitioning == Partitioning::Whole => {
                (Value::Blob(&[]).into(), Scalar::NULL)
            }
            Some((Some(value), collation)) => {
                (value.clone().apply(Function::MatchKey(vec![*collation])), value.clone())
            }
            // Its statements touch no written table, so its partition has no rows to delete.
            _ => (position.clone(), Scalar::NULL),
        }
    }
}

/// `statements` is `None` if some could not be bound.
pub fn partitions(scope: &Scope, statements: Option<&[Statement]>) -> Partitions {
    let writes = scope.checked_statements().any(|statement| statement.writes);
    let confinement =
        statements.filter(|_| writes).and_then(|statements| confinement(scope, statements));
    let columns = confinement
        .iter()
        .flat_map(|(found, _)| &found.columns)
        .map(|(table, column)| (&scope.tables()[*table], *column));
    let name = |(table, column): (&Table, usize)| {
        format!("`{}.{}`", table.name, table.columns[column].name)
    };
    let (names, tables): (Vec<_>, _) =
        columns.map(|own| (name(own), statements_for(own.0, own.1))).unzip();
    let (partitioning, replayed) = match confinement {
        Some(_) => (
            Partitioning::ByValue(tables),
            format!("only the documents with its value of {}", names.join(" and ")),
        ),
        None if writes && statements.is_none() => (
            Partitioning::Whole,
            "the whole derivation, since only SQLite knows which rows each document uses".into(),
        ),
        None if writes => (
            Partitioning::Whole,
            "the whole derivation, since no column confines each document to its own rows".into(),
        ),
        None => (Partitioning::ByRead, "only that document, since no lambda writes".into()),
    };
    Partitions { partitioning, replayed, confinement }
}

fn statements_for(table: &Table, column: usize) -> PartitionedTable {
    let rows =
        format!("FROM {} WHERE {} IS ?1", quoted(&table.name), quoted(&table.columns[column].name));
    let order = if table.rowid == Rowid::Hidden { " ORDER BY _rowid_" } else { "" };
    PartitionedTable {
        width: table.columns.len(),
        delete: format!("DELETE {rows}"),
        select: format!("SELECT * {rows}{order}"),
        insert: format!(
            "INSERT INTO {} VALUES ({})",
            quoted(&table.name),
            vec!["?"; table.columns.len()].join(", ")
        ),
    }
}

fn confinement(scope: &Scope, statements: &[Statement]) -> Option<(Confinement, Collation)> {
    let written: Vec<_> =
        statements.iter().filter_map(|statement| Some(statement.write.as_ref()?.table)).collect();
    let is_safe = |table: &Table| !table.entangled && table.seeds.is_empty();
    // Before a lambda's first write, `changes()` reports on the previous document's write.
    let follows_write = |statement: &Statement| {
        statements.iter().any(|other| {
            other.transform == statement.transform
                && other.index < statement.index
                && other.write.is_some()
        })
    };
    let is_self_contained =
        statements.iter().all(|statement| follows_write(statement) || !statement.counts_changes());
    (is_self_contained && written.iter().all(|table| is_safe(&scope.tables()[*table])))
        .then_some(())?;

    let uses: Vec<_> = statements
        .iter()
        .flat_map(|statement| uses(scope, statement))
        .filter(|used| written.contains(&used.table))
        .collect();
    let found = confine(scope, &uses, Confinement::default())?;
    let (table, column) = found.columns.first_key_value()?;
    let collation = scope.tables()[*table].columns[*column].collation;
    Some((found, collation))
}

/// Extends `found` so that it holds for `uses`, trying each column in turn.
fn confine(scope: &Scope, uses: &[Use], found: Confinement) -> Option<Confinement> {
    let Some((used, rest)) = uses.split_first() else { return Some(found) };
    let table = &scope.tables()[used.table];
    let class = |table: usize, column: usize| {
        let declared = &scope.tables()[table].columns[column];
        (
            if declared.affinity == Affinity::Integer {
                Affinity::Numeric
            } else {
                declared.affinity
            },
            declared.collation,
        )
    };
    // A constant would be a valid partition value, but would put every read in one partition.
    let mut candidates: Vec<_> = used
        .values
        .iter()
        .enumerate()
        .filter_map(|(column, value)| Some((column, value.as_ref()?)))
        .collect();
    candidates.sort_by_key(|(_, value)| value.free().is_empty());
    candidates.into_iter().find_map(|(column, value)| {
        let mut found = found.clone();
        let alike = found
            .columns
            .iter()
            .all(|(other, its)| class(*other, *its) == class(used.table, column));
        let agrees = *found.columns.entry(used.table).or_insert(column) == column
            && found.values.entry(used.transform).or_insert(value.clone()) == value;
        // Two rows that a unique constraint compares must be in one partition.
        (alike && agrees && table.keys.iter().all(|key| key.contains(&column)))
            .then(|| confine(scope, rest, found))
            .flatten()
    })
}

fn uses(scope: &Scope, statement: &Statement) -> Vec<Use> {
    let from_document = |value: Scalar| {
        Some(scope.folded(value)).filter(|value| {
            value.free().iter().all(|column| scope.owner(*column).is_some())
                && !value.may_fail()
                && !value.is_volatile()
        })
    };
    let pinned = |table: usize, columns: &[ColumnId], conditions: &[Scalar]| {
        let found = Conditions::of(&scope.tables()[table], columns, conditions.iter(), |used| {
            used.iter().all(|column| scope.owner(*column).is_some())
        });
        (0..columns.len())
            .map(|column| from_document(found.pinned(column)?.clone()))
            .collect::<Vec<_>>()
    };
    let mut found = Vec::new();
    // A RETURNING has only the rows that its statement wrote.
    let reads = statement
        .write
        .as_ref()
        .map(crate::ir::Write::to_query)
        .or_else(|| statement.query.clone());
    each_list(&mut reads.unwrap_or_default(), &mut |steps, _| {
        spread_equalities(scope.tables(), steps);
        let conditions: Vec<_> = filters(steps).cloned().collect();
        found.extend(steps.iter().filter_map(|step| {
            if let Step::Scan { table, columns } = step {
                Some((*table, pinned(*table, columns, &conditions)))
            } else {
                None
            }
        }));
    });
    if let Some(write) = &statement.write {
        let table = &scope.tables()[write.table];
        let mut values = match &write.insert {
            Some(row) => row.iter().cloned().map(from_document).collect(),
            None => pinned(
                write.table,
                &write.old,
                &conjuncts(write.condition().cloned().unwrap_or(Scalar::TRUE)),
            ),
        };
        for (column, value) in values.iter_mut().enumerate() {
            let is_other = |set: &Scalar| {
                *set != Scalar::Column(write.old[column]) && Some(set) != value.as_ref()
            };
            let moves =
                matches!(&write.present, Present::Set { values, .. } if is_other(&values[column]));
            // In place of a NULL, SQLite chooses a rowid, and `ON CONFLICT REPLACE` takes the default.
            let declared = &table.columns[column];
            let replaces_null =
                table.obstacle.is_some() && declared.not_null && declared.default.is_some();
            let is_chosen = write.insert.is_some()
                && (table.rowid == Rowid::Column(column) || replaces_null)
                && value.as_ref().is_some_and(Scalar::may_be_null);
            value.take_if(|_| moves || is_chosen);
        }
        found.push((write.table, values));
    }
    found
        .into_iter()
        .map(|(table, values)| Use { transform: statement.transform, table, values })
        .collect()
}
