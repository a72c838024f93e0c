//! Chooses a model for each table, and recognises the tables that mirror a source.

use std::collections::BTreeMap;
use std::rc::Rc;

use flowc_runtime::sql::{Collation, Value};

use super::matching::{Conditions, filters};
use super::{Model, Statement};
use crate::catalog::{Rowid, Table};
use crate::ir::{
    ColumnId, Function, Lowered, Present, Query, Scalar, Step, Unsupported, Write, unsupported,
};
use crate::lower::determine::origin;
use crate::lower::planner::Planner;
use crate::lower::stream::Stream;
use crate::optimize::conjuncts;

/// A table that one INSERT fills, a row for each document, without ever meeting a conflict.
pub struct Mirror {
    pub transform: usize,
    pub statement: usize,
    /// The conditions under which a document has a row.
    pub guards: Vec<Scalar>,
    pub values: Vec<Scalar>,
    pub expiry: Option<Expiry>,
}

/// A later read of the same document deletes its row.
pub struct Expiry {
    pub transform: usize,
    pub statement: usize,
    /// Of the inserting transform's columns.
    pub condition: Scalar,
}

pub fn assigned(columns: &[ColumnId], values: &[Scalar]) -> BTreeMap<ColumnId, Scalar> {
    columns.iter().copied().zip(values.iter().cloned()).collect()
}

/// True, or a failure with SQLite's message.
pub fn demand(condition: Scalar, message: String) -> Scalar {
    Scalar::choose(condition, Scalar::TRUE, Scalar::Call(Function::Fail(message), Vec::new()))
}

pub fn null_failure(table: &Table, column: usize) -> String {
    format!("NOT NULL constraint failed: {}.{}", table.name, table.columns[column].name)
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

impl Planner<'_> {
    pub(super) fn model_tables(&mut self, statements: &[Statement]) -> Lowered<()> {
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
                    .push((statement, self.absorb_existence_test(write.clone())));
            }
        }
        self.models = (0..self.tables().len())
            .map(|table| (!writers.contains_key(&table)).then_some(Model::Empty))
            .collect();
        while let Some((_, waiting)) = writers.first_key_value() {
            let is_ready = |(_, write): &(&Statement, Write)| {
                write.to_query().tables().iter().all(|table| self.models[*table].is_some())
            };
            let Some(table) = writers
                .iter()
                .find(|(_, writes)| writes.iter().all(is_ready))
                .map(|(table, _)| *table)
            else {
                let (statement, _) =
                    waiting.iter().find(|write| !is_ready(write)).unwrap_or(&waiting[0]);
                return Err(statement.blame(Unsupported::new("what it writes depends on the rows that earlier writes left, which is a decision by order")));
            };
            let writes = writers.remove(&table).unwrap_or_default();
            let model = match self.mirror(&self.tables()[table], &writes)? {
                Some(mirror) => Model::Mirror(Rc::new(mirror)),
                None => Model::Versions(Rc::new(self.versions(table, writes)?)),
            };
            self.models[table] = Some(model);
        }
        Ok(())
    }

    /// Turns `INSERT … WHERE NOT EXISTS (a row with this key)` into an insert that ignores conflicts.
    fn absorb_existence_test(&self, mut write: Write) -> Write {
        let table = &self.tables()[write.table];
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
                found
                    .pinned(*column)
                    .is_some_and(|value| self.folded(value.clone()) == row[*column])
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
        if let Some(at) = write
            .steps
            .iter()
            .position(tests_key)
            .filter(|_| !can_fail && !write.steps.iter().any(Step::multiplies))
        {
            write.steps.remove(at);
            write.present = Present::Keep;
        }
        write
    }

    /// The conditions that an inserted row must meet: those that skip it, and those that stop the run.
    pub(super) fn constraints(
        &self,
        table: &Table,
        write: &Write,
        row: &[Scalar],
    ) -> Lowered<[Vec<Scalar>; 2]> {
        let (mut guards, mut checks) = (Vec::new(), Vec::new());
        for (index, (column, value)) in table.columns.iter().zip(row).enumerate() {
            let never_null = is_never_null(value, filters(&write.steps));
            if table.rowid == Rowid::Column(index) {
                if !never_null {
                    return Err(Unsupported::new(format!("SQLite chooses `{}.{}` when it is given no value", table.name, column.name))
                        .rewrite("insert a value that the source's schema requires, or add `WHERE … IS NOT NULL`"));
                }
                let class = value.clone().apply(Function::Sql("typeof".into()));
                checks.push(demand(
                    class.equals(Value::Text(b"integer").into()),
                    "datatype mismatch".into(),
                ));
            } else if column.not_null && !never_null && write.ignores_null {
                guards.push(value.clone().not_null());
            } else if column.not_null && !never_null {
                checks.push(demand(value.clone().not_null(), null_failure(table, index)));
            }
        }
        Ok([guards, checks])
    }

    /// Whether two live rows of a transform's source always differ in one of `values`.
    fn tells_rows_apart(&mut self, transform: usize, values: &[(&Scalar, Collation)]) -> bool {
        let is_kept = |part: &Scalar| {
            values.iter().any(|(value, collation)| {
                *collation == Collation::Binary && origin(value) == origin(part)
            })
        };
        self.source_key(transform).is_some_and(|key| key.iter().all(is_kept))
    }

    fn mirror(&mut self, table: &Table, writes: &[(&Statement, Write)]) -> Lowered<Option<Mirror>> {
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
            || !table.keys.iter().all(|key| self.tells_rows_apart(transform, &key_values(key)))
        {
            return Ok(None);
        }
        let [skips, checks] =
            self.constraints(table, write, values).map_err(|why| statement.blame(why))?;
        let mut mirror = Mirror {
            transform,
            statement: statement.index,
            guards: filters(&write.steps).cloned().chain(skips).collect(),
            values: values.clone(),
            expiry: None,
        };
        if let Some((statement, delete)) = others.first() {
            mirror.expiry = self.expiry(table, &mirror, statement, delete);
            if mirror.expiry.is_none() {
                return Ok(None);
            }
        }

        // A row that nothing ever reads can still fail to be inserted.
        let evaluated = values
            .iter()
            .filter(|value| value.may_fail())
            .map(|value| value.clone().apply(Function::Evaluate));
        let checks: Vec<_> = evaluated.chain(checks).collect();
        if !checks.is_empty() || mirror.guards.iter().any(Scalar::may_fail) {
            let steps = mirror.guards.iter().cloned().chain(checks).map(Step::Filter).collect();
            self.checks.push((
                format!("{}_insertable", table.name),
                transform,
                Query { steps, outputs: Vec::new() },
            ));
        }
        let source = &self.source(transform).name;
        self.note(match &mirror.expiry {
            None => format!("`{}` mirrors `{source}`", table.name),
            Some(expiry) => {
                let seconds = (self.transform(expiry.transform).delay
                    - self.transform(transform).delay)
                    / flowc_runtime::semantics::clock::TICKS_PER_SECOND;
                format!(
                    "`{}` is a sliding window of {} over `{source}`",
                    table.name,
                    humantime::format_duration(std::time::Duration::from_secs(
                        seconds.unsigned_abs()
                    ))
                )
            }
        });
        Ok(Some(mirror))
    }

    /// Recognises a DELETE that can only ever remove the row of the document that it is reading.
    fn expiry(
        &mut self,
        table: &Table,
        mirror: &Mirror,
        statement: &Statement,
        delete: &Write,
    ) -> Option<Expiry> {
        let Present::Delete { condition } = &delete.present else { return None };
        let (adder, remover) =
            (self.transform(mirror.transform), self.transform(statement.transform));
        let same_documents = adder.source == remover.source
            && adder.reads_rows == remover.reads_rows
            && adder.selector == remover.selector;
        // Then a deletion that is not yet due comes after every read that is.
        let is_last =
            self.collection().transforms().iter().all(|other| other.priority >= remover.priority);
        let follows = is_last && adder.priority == remover.priority && adder.delay < remover.delay;
        (same_documents
            && follows
            && statement.query.is_none()
            && delete.to_query().tables().is_empty()
            && !condition.may_fail())
        .then_some(())?;

        let condition = self.moved(condition.clone(), statement.transform, mirror.transform);
        let parts = conjuncts(condition.clone());
        let found = Conditions::of(table, &delete.old, parts.iter(), |_| true);
        let own = (0..table.columns.len()).filter(|column| {
            found
                .pinned(*column)
                .is_some_and(|value| self.folded(value.clone()) == mirror.values[*column])
        });
        let own: Vec<_> =
            own.map(|column| (&mirror.values[column], table.columns[column].collation)).collect();
        self.tells_rows_apart(mirror.transform, &own).then(|| Expiry {
            transform: statement.transform,
            statement: statement.index,
            condition: self.folded(condition.substituted(&assigned(&delete.old, &mirror.values))),
        })
    }

    /// The rows that a statement returns, as a query over the tables.
    pub(super) fn returned_rows(&mut self, statement: &Statement) -> Lowered<Option<Query>> {
        let (Some(write), Some(mut query)) = (&statement.write, statement.query.clone()) else {
            return Ok(statement.query.clone());
        };
        let Some(Step::Scan { table, mut columns }) = query.steps.pop() else {
            return unsupported("its RETURNING has an unknown form");
        };
        match self.models[table].clone() {
            Some(Model::Mirror(mirror))
                if (mirror.transform, mirror.statement)
                    == (statement.transform, statement.index) =>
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
                    || own.stream != Stream::Read(statement.transform)
                    || own.steps.iter().any(Step::multiplies)
                {
                    return unsupported(
                        "it returns rows that it deletes, or that come from another query",
                    );
                }
                // Each version knows the position of the write that made it.
                let written = self.plan.columns.add("written_at");
                columns.push(written);
                query.steps = vec![
                    Step::Scan { table, columns },
                    Step::Filter(Scalar::Column(written).equals(own.position.clone())),
                ];
            }
            _ => return Ok(None),
        }
        crate::optimize::simplify(&mut query, self.constants);
        Ok(Some(query))
    }
}
