//! Plans the SQLite operator, and above all how little it has to replay.
//!
//! If every access to a written table is confined to the rows that hold one value in one column,
//! and that value comes from the document alone, then documents with different values never meet.

use std::collections::BTreeMap;

use flowc_runtime::spec::Kind;
use flowc_runtime::sql::{Affinity, Collation, Value};

use super::matching::{Conditions, filters, spread_equalities};
use super::{Statement, is_changes};
use crate::catalog::{Rowid, Table, quoted};
use crate::ir::{ColumnId, Function, Present, Scalar, Step, Unsupported};
use crate::lower::planner::Planner;
use crate::optimize::{conjuncts, each_list};
use crate::plan::{Members, NodeId, Op, Partitioning};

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

impl Planner<'_> {
    /// `statements` is `None` if some could not be bound.
    pub fn plan_sqlite(&mut self, statements: Option<&[Statement]>, why: Unsupported) {
        if self.checked_statements().any(|statement| statement.volatile) {
            self.result.unstable = Members::All;
        }
        self.result.fallback = Some(why);
        if self.collection().kind == Kind::Log {
            let inputs = self.open_whole_documents();
            let published = self.add("published", Op::LambdaLog, &inputs, None);
            return self.finish_published(published);
        }

        self.open_all_reads();
        let published = self.sqlite_table(statements, |_, reads| reads);
        self.finish_published(published);
    }

    /// Adds the operator of a table derivation. Each transform's reads reach it by way of `gate`.
    pub fn sqlite_table(
        &mut self,
        statements: Option<&[Statement]>,
        gate: impl Fn(&mut Self, NodeId) -> NodeId,
    ) -> NodeId {
        let writes = self.checked_statements().any(|statement| statement.writes);
        let confinement =
            statements.filter(|_| writes).and_then(|statements| self.confinement(statements));
        let inputs = self.whole_reads(|transform, position| {
            match confinement
                .as_ref()
                .map(|(found, collation)| (found.values.get(&transform), collation))
            {
                None if writes => (Value::Blob(&[]).into(), Scalar::NULL),
                Some((Some(value), collation)) => (
                    Scalar::Call(Function::MatchKey(vec![*collation]), vec![value.clone()]),
                    value.clone(),
                ),
                // Its statements touch no written table, so its partition has no rows to delete.
                _ => (position.clone(), Scalar::NULL),
            }
        });
        let inputs: Vec<_> = inputs.into_iter().map(|reads| gate(self, reads)).collect();
        let columns = confinement
            .iter()
            .flat_map(|(found, _)| &found.columns)
            .map(|(table, column)| (&self.tables()[*table], *column));
        let (names, deletes): (Vec<_>, _) = columns
            .map(|(table, column)| (&table.name, &table.columns[column].name))
            .map(|(table, column)| {
                (
                    format!("`{table}.{column}`"),
                    format!("DELETE FROM {} WHERE {} IS ?1", quoted(table), quoted(column)),
                )
            })
            .unzip();
        let (partitioning, replay) = match confinement {
            Some(_) => (
                Partitioning::ByValue(deletes),
                format!("only the documents with its value of {}", names.join(" and ")),
            ),
            None if writes && statements.is_none() => (
                Partitioning::Whole,
                "the whole derivation, since only SQLite knows which rows each document uses"
                    .into(),
            ),
            None if writes => (
                Partitioning::Whole,
                "the whole derivation, since no column confines each document to its own rows"
                    .into(),
            ),
            None => (Partitioning::ByRead, "only that document, since no lambda writes".into()),
        };
        self.note(format!("a change replays {replay}"));
        self.add("published", Op::SqliteTable(partitioning), &inputs, None)
    }

    fn confinement(&self, statements: &[Statement]) -> Option<(Confinement, Collation)> {
        let written: Vec<_> = statements
            .iter()
            .filter_map(|statement| Some(statement.write.as_ref()?.table))
            .collect();
        let is_safe = |table: &Table| !table.entangled && !table.seeded;
        // Before a lambda's first write, `changes()` tells of another document's.
        let follows_write = |statement: &Statement| {
            statements.iter().any(|other| {
                other.transform == statement.transform
                    && other.index < statement.index
                    && other.write.is_some()
            })
        };
        let is_self_contained = statements.iter().all(|statement| {
            follows_write(statement) || !statement.queries().any(|query| query.has(is_changes))
        });
        (is_self_contained && written.iter().all(|table| is_safe(&self.tables()[*table])))
            .then_some(())?;

        let uses: Vec<_> = statements
            .iter()
            .flat_map(|statement| self.uses(statement))
            .filter(|used| written.contains(&used.table))
            .collect();
        let found = self.confine(&uses, Confinement::default())?;
        let (table, column) = found.columns.first_key_value()?;
        let collation = self.tables()[*table].columns[*column].collation;
        Some((found, collation))
    }

    /// Extends `found` so that it holds for `uses`, trying each column in turn.
    fn confine(&self, uses: &[Use], found: Confinement) -> Option<Confinement> {
        let Some((used, rest)) = uses.split_first() else { return Some(found) };
        let table = &self.tables()[used.table];
        let class = |table: usize, column: usize| {
            let declared = &self.tables()[table].columns[column];
            (
                if declared.affinity == Affinity::Integer {
                    Affinity::Numeric
                } else {
                    declared.affinity
                },
                declared.collation,
            )
        };
        // A constant would confine as well as anything, and divide nothing.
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
                .then(|| self.confine(rest, found))
                .flatten()
        })
    }

    fn uses(&self, statement: &Statement) -> Vec<Use> {
        let from_document = |value: Scalar| {
            Some(self.folded(value)).filter(|value| {
                value.free().iter().all(|column| self.owner(*column).is_some())
                    && !value.may_fail()
                    && !value.is_volatile()
            })
        };
        let pinned = |table: usize, columns: &[ColumnId], conditions: &[Scalar]| {
            let found = Conditions::of(&self.tables()[table], columns, conditions.iter(), |used| {
                used.iter().all(|column| self.owner(*column).is_some())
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
            spread_equalities(self.tables(), steps);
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
            let table = &self.tables()[write.table];
            let mut values = match &write.insert {
                Some(row) => row.iter().cloned().map(from_document).collect(),
                None => pinned(
                    write.table,
                    &write.old,
                    &conjuncts(write.condition().cloned().unwrap_or(Scalar::TRUE)),
                ),
            };
            for (column, value) in values.iter_mut().enumerate() {
                let moves = matches!(&write.present, Present::Set { values: set, .. } if set[column] != Scalar::Column(write.old[column]) && Some(&set[column]) != value.as_ref());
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
}
