//! Chooses a model for each table, from the statements that write it.

use std::collections::BTreeMap;

use super::matching::{Conditions, filters};
use super::mirror::{Mirror, mirror};
use super::seeds::{self, Seeds};
use super::versions::{Versions, versions};
use crate::catalog::Table;
use crate::ir::{
    Classes, ColumnId, Function, Lowered, Present, Query, Scalar, Step, Unsupported, Write,
    unsupported,
};
use crate::lower::publisher::Publisher;
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::rel::{Rel, RelId};
use crate::simplify::conjuncts;

/// What a table holds at each position.
pub enum Model {
    /// Nothing writes it.
    Empty,
    /// Only the migrations write the table.
    Seeded(Seeds),
    Mirror(Mirror),
    Versions(Versions),
}

/// The model of each table. One is missing only while the tables that its writes read are modelled.
pub struct Models {
    all: Vec<Option<Model>>,
    /// The classes of each column of each table's seeds.
    seeded: Vec<Vec<Classes>>,
}

impl Models {
    pub fn of(&self, table: usize) -> Option<&Model> {
        self.all[table].as_ref()
    }

    /// The table's model, if it is a mirror whose rows never expire.
    pub fn lasting_mirror(&self, table: usize) -> Option<&Mirror> {
        match self.of(table) {
            Some(Model::Mirror(mirror)) if mirror.expiry.is_none() => Some(mirror),
            _ => None,
        }
    }

    /// The classes that a column of a table can have, or NULL for a row that is not there.
    pub fn stored_classes(&self, table: usize, column: usize) -> Classes {
        let values: Vec<Option<&Scalar>> = match self.of(table) {
            Some(Model::Mirror(mirror)) => vec![mirror.values.get(column)],
            Some(Model::Versions(versions)) => {
                let rows = versions.writes.iter().flat_map(|own| {
                    own.write.rows().map(|row| row.get(column)).filter(|value| {
                        value.is_none_or(|value| value.column() != Some(own.write.old[column]))
                    })
                });
                rows.collect()
            }
            _ => Vec::new(),
        };
        let classes = values.into_iter().map(|value| value.map_or(Classes::BLOB, Scalar::classes));
        let seeded = self.seeded[table].get(column).copied().unwrap_or(Classes::NONE);
        classes.fold(Classes::NULL | seeded, |all, own| all | own) - Classes::JSON
    }

    /// Whether a column of a table's key is never NULL.
    pub fn is_never_null(&self, table: usize, column: usize) -> bool {
        match self.of(table) {
            Some(Model::Mirror(mirror)) => {
                is_never_null(&mirror.values[column], mirror.guards.iter())
            }
            Some(Model::Versions(versions)) => versions.writes.iter().all(|own| {
                own.write
                    .insert
                    .as_ref()
                    .is_none_or(|row| is_never_null(&row[column], filters(&own.steps)))
            }),
            Some(Model::Seeded(_)) => true,
            _ => false,
        }
    }
}

pub fn assigned(columns: &[ColumnId], values: &[Scalar]) -> BTreeMap<ColumnId, Scalar> {
    columns.iter().copied().zip(values.iter().cloned()).collect()
}

/// Whether `guards` show that `value` is not NULL.
pub fn is_never_null<'g>(value: &Scalar, mut guards: impl Iterator<Item = &'g Scalar>) -> bool {
    let unstored =
        if let Scalar::Call(Function::Store(_), inner) = value { &inner[0] } else { value };
    !value.may_be_null()
        || guards.any(|guard| {
            [value, unstored].iter().any(|tested| *guard == (*tested).clone().not_null())
        })
}

pub fn model_tables(scope: &mut Scope, statements: &[Statement]) -> Lowered<Models> {
    let mut writers: BTreeMap<usize, Vec<(&Statement, Write)>> = BTreeMap::new();
    for statement in statements {
        let never_applies = |write: &&Write| {
            write.to_query().is_empty()
                || write.insert.is_none()
                    && write
                        .condition()
                        .is_some_and(|c| conjuncts(c.clone()).contains(&Scalar::FALSE))
        };
        if let Some(write) = statement.write.as_ref().filter(|write| !never_applies(write)) {
            writers
                .entry(write.table)
                .or_default()
                .push((statement, absorb_existence_test(scope, write.clone())));
        }
    }
    let tables = scope.tables();
    let unwritten = |(id, table)| {
        (!writers.contains_key(&id))
            .then(|| seeds::seeds(scope, table).map_or(Model::Empty, Model::Seeded))
    };
    let seeded = |table: &Table| {
        (0..table.columns.len()).map(|column| seeds::classes(table, column)).collect()
    };
    let mut models = Models {
        all: tables.iter().enumerate().map(unwritten).collect(),
        seeded: tables.iter().map(seeded).collect(),
    };
    while let Some((_, waiting)) = writers.first_key_value() {
        let is_ready = |(_, write): &(&Statement, Write)| {
            write.to_query().tables().iter().all(|table| models.of(*table).is_some())
        };
        let Some(table) =
            writers.iter().find(|(_, writes)| writes.iter().all(is_ready)).map(|(table, _)| *table)
        else {
            let (statement, _) =
                waiting.iter().find(|write| !is_ready(write)).unwrap_or(&waiting[0]);
            return Err(statement.blame(Unsupported::new(
                "what it writes depends on the rows that earlier writes left, which is a \
                 decision by order",
            )));
        };
        let writes = writers.remove(&table).unwrap_or_default();
        let model = match mirror(scope, &scope.tables()[table], &writes)? {
            Some(mirror) => Model::Mirror(mirror),
            None => Model::Versions(versions(scope, &models, table, writes)?),
        };
        models.all[table] = Some(model);
    }
    Ok(models)
}

/// The roots that fail wherever a write would. A grouped aggregate stands in for the `totalled` table.
pub fn checks(
    scope: &mut Scope,
    models: &Models,
    publishers: &[Publisher],
    totalled: Option<usize>,
) -> Vec<RelId> {
    let mut checks = Vec::new();
    for model in models.all.iter().flatten() {
        match model {
            Model::Mirror(mirror) => checks.extend(mirror.check),
            Model::Versions(versions)
                if Some(versions.table) != totalled && versions.may_fail(scope) =>
            {
                checks.push(scope.graph.add(
                    "writable",
                    None,
                    Rel::Check { input: versions.changes },
                ))
            }
            _ => {}
        }
    }
    let used =
        scope.graph.order(publishers.iter().map(|each| each.stream).chain(checks.iter().copied()));
    for model in models.all.iter().flatten() {
        if let Model::Versions(versions) = model
            && used.contains(&versions.changes)
        {
            scope.note(format!(
                "`{}` is written by key, and {}",
                scope.tables()[versions.table].name,
                versions.describe()
            ));
        }
    }
    checks
}

/// Turns `INSERT … WHERE NOT EXISTS (a row with this key)` into an insert that ignores conflicts.
fn absorb_existence_test(scope: &Scope, mut write: Write) -> Write {
    let table = &scope.tables()[write.table];
    let (Some(row), [key]) = (&write.insert, &table.keys[..]) else { return write };
    let tests_key = |step: &Step| {
        let Step::Filter(condition) = step else { return false };
        let exists = condition
            .call_of(&Function::Not)
            .and_then(|inner| inner[0].call_of(&Function::Coalesce));
        let Some([Scalar::Subquery(test), _]) = exists else { return false };
        let [Step::Scan { table: scanned, columns }, conditions @ ..] = &test.steps[..] else {
            return false;
        };
        let found = Conditions::of(table, columns, filters(conditions), |_| true);
        let same_key = key.iter().all(|column| {
            found.pinned(*column).is_some_and(|value| scope.folded(value.clone()) == row[*column])
        });
        *scanned == write.table
            && test.outputs == [Scalar::TRUE]
            && conditions.len() == key.len()
            && same_key
    };
    // The test also keeps a duplicate from being checked for NULLs.
    let can_fail = table.columns.iter().zip(row).any(|(column, value)| {
        value.may_fail()
            || column.not_null
                && !write.ignores_null
                && !is_never_null(value, filters(&write.steps))
    });
    if let Some(at) =
        write.steps.iter().position(tests_key).filter(|_| {
            !can_fail && !table.has_checks() && !write.steps.iter().any(Step::multiplies)
        })
    {
        write.steps.remove(at);
        write.present = Present::Keep;
    }
    write
}

/// The rows that a statement returns, as a query over the tables.
pub fn returned_rows(
    scope: &mut Scope,
    models: &Models,
    statement: &Statement,
) -> Lowered<Option<Query>> {
    let (Some(write), Some(mut query)) = (&statement.write, statement.query.clone()) else {
        return Ok(statement.query.clone());
    };
    let Some(Step::Scan { table, mut columns }) = query.steps.pop() else {
        return unsupported("its RETURNING has an unknown form");
    };
    match models.of(table) {
        Some(Model::Mirror(mirror))
            if (mirror.transform, mirror.statement) == (statement.transform, statement.index) =>
        {
            query.steps = mirror.guards.iter().cloned().map(Step::Filter).collect();
            query.rewrite(&mut crate::ir::substitute(&assigned(&columns, &mirror.values)));
        }
        Some(Model::Versions(versions)) => {
            let Some(own) = versions.writes.iter().find(|own| {
                (own.transform, own.statement) == (statement.transform, statement.index)
            }) else {
                return Ok(None);
            };
            if matches!(write.present, Present::Delete { .. })
                || own.stream != scope.rows(statement.transform)
                || own.steps.iter().any(Step::multiplies)
            {
                return unsupported(
                    "it returns rows that it deletes, or that come from another query",
                );
            }
            // Each version knows the position of the write that made it.
            let written = scope.new_column("written_at");
            columns.push(written);
            query.steps = vec![
                Step::Scan { table, columns },
                Step::Filter(Scalar::Column(written).equals(own.position.clone())),
            ];
        }
        _ => return Ok(None),
    }
    crate::simplify::simplify(&mut query, scope.constants);
    Ok(Some(query))
}
