//! Binds INSERT, UPDATE and DELETE to one form: what happens to a row that is there, and to one that is not.

use flowc_runtime::sql::Affinity;
use sqlparser::ast::{
    self, AssignmentTarget, OnConflictAction, OnInsert, SqliteOnConflict, TableFactor,
};

use super::from::ROWID;
use super::scope::{Item, Named, Scope};
use super::{Binder, Bound, Subtype, Typed, name_of};
use crate::catalog::{Rowid, TableColumn};
use crate::ir::{
    ColumnId, Function, Lowered, Present, Query, Scalar, Step, Unsupported, Write, unsupported,
};

/// INTEGER and NUMERIC affinity store alike.
pub fn stored(value: Scalar, affinity: Affinity) -> Scalar {
    value.apply(Function::Store(if affinity == Affinity::Integer {
        Affinity::Numeric
    } else {
        affinity
    }))
}

/// A value as a comparison under `affinity` takes it.
pub fn converted(value: &Scalar, affinity: Affinity) -> Scalar {
    if affinity == Affinity::Blob { value.clone() } else { stored(value.clone(), affinity) }
}

fn typed(column: &TableColumn, scalar: Scalar, subtype: Subtype) -> Typed {
    Typed {
        scalar,
        affinity: Some(column.affinity),
        collation: Some((column.collation, false)),
        subtype,
    }
}

impl Binder<'_> {
    pub(super) fn find_table(&self, name: &str) -> Lowered<usize> {
        let found = self
            .tables
            .iter()
            .position(|table| table.name == name)
            .filter(|table| !self.tables[*table].columns.is_empty());
        found.ok_or_else(|| Unsupported::new(format!("`{name}` is not an ordinary table")))
    }

    /// A table as an item of a scope, and the ids of its columns.
    pub(super) fn table_item(
        &mut self,
        table: usize,
        alias: Option<String>,
    ) -> (Item, Vec<ColumnId>) {
        let table = &self.tables[table];
        let ids: Vec<_> =
            table.columns.iter().map(|column| self.columns.add(&column.name)).collect();
        let columns = table.columns.iter().zip(&ids).map(|(column, id)| Named {
            is_hidden: column.is_hidden,
            ..Named::new(&column.name, typed(column, (*id).into(), Subtype::Never))
        });
        (
            Item {
                name: alias.or(Some(table.name.clone())),
                columns: columns.collect(),
                opaque: ROWID,
            },
            ids,
        )
    }

    pub(super) fn write(&mut self, statement: &ast::Statement) -> Lowered<Bound> {
        let (write, returning, has_json) = match statement {
            ast::Statement::Insert(insert) => {
                let (write, has_json) = self.insert(insert)?;
                (write, &insert.returning, has_json)
            }
            ast::Statement::Update(update)
                if update.from.is_none() && update.or.is_none() && update.limit.is_none() =>
            {
                let mut write = self.open_target(&update.table)?;
                let (values, has_json) = self.assignments(&write, &update.assignments)?;
                write.present = Present::Set {
                    values,
                    condition: self.close_target(update.selection.as_ref())?,
                };
                (write, &update.returning, has_json)
            }
            ast::Statement::Delete(delete)
                if let ast::FromTable::WithFromKeyword(from) = &delete.from =>
            {
                let mut write = self.open_target(&from[0])?;
                write.present =
                    Present::Delete { condition: self.close_target(delete.selection.as_ref())? };
                (write, &delete.returning, false)
            }
            _ => return unsupported("it is not a plain SELECT, INSERT, UPDATE or DELETE"),
        };
        let Some(returning) = returning else {
            return Ok(Bound { write: Some(write), query: None });
        };

        let (mut item, columns) = self.table_item(write.table, None);
        // RETURNING sees the values before they are stored, so with any subtype that they had.
        item.columns
            .iter_mut()
            .filter(|_| has_json)
            .for_each(|column| column.typed.subtype = Subtype::Unknown);
        self.scopes.push(Scope { items: vec![item], ..Scope::default() });
        let outputs =
            self.projection(returning)?.into_iter().map(|output| output.typed.scalar).collect();
        let query = Query { steps: vec![Step::Scan { table: write.table, columns }], outputs };
        if query.tables().len() > 1 {
            return unsupported("its RETURNING reads a table");
        }
        Ok(Bound { write: Some(write), query: Some(query) })
    }

    /// Opens a scope that holds the row that is being changed.
    fn open_target(&mut self, target: &ast::TableWithJoins) -> Lowered<Write> {
        let TableFactor::Table { name, alias, .. } = &target.relation else {
            return unsupported("its target is not a table");
        };
        self.open_row(self.find_table(&name_of(name)?)?, alias.as_ref().map(|alias| &alias.name))
    }

    fn open_row(&mut self, table: usize, alias: Option<&ast::Ident>) -> Lowered<Write> {
        let (item, old) =
            self.table_item(table, alias.map(|alias| alias.value.to_ascii_lowercase()));
        let unaliased = Item {
            name: Some(self.tables[table].name.clone()),
            columns: item.columns.clone(),
            opaque: ROWID,
        };
        let outer = std::mem::replace(
            &mut self.scopes,
            vec![Scope { items: vec![unaliased], ..Scope::default() }],
        );
        let checks = self.tables[table]
            .checks
            .iter()
            .map(|(sql, name)| Ok((self.declared_value(sql)?, name.clone())));
        let checks = checks.collect::<Lowered<_>>()?;
        self.scopes = outer;
        self.scopes.push(Scope {
            items: vec![item],
            local: old.iter().copied().collect(),
            ..Scope::default()
        });
        Ok(Write {
            table,
            steps: Vec::new(),
            old,
            insert: None,
            ignores_null: false,
            present: Present::Fail,
            checks,
        })
    }

    fn close_target(&mut self, condition: Option<&ast::Expr>) -> Lowered<Scalar> {
        let condition = condition.map_or(Ok(Scalar::TRUE), |condition| self.scalar(condition));
        self.scopes.pop();
        condition
    }

    /// The whole row after a SET, and whether a value may have the JSON subtype.
    fn assignments(
        &mut self,
        write: &Write,
        assignments: &[ast::Assignment],
    ) -> Lowered<(Vec<Scalar>, bool)> {
        let table = &self.tables[write.table];
        let (mut values, mut has_json) =
            (Vec::from_iter(write.old.iter().copied().map(Scalar::Column)), false);
        for assignment in assignments {
            let (names, exprs) = match (&assignment.target, &assignment.value) {
                (AssignmentTarget::ColumnName(name), value) => {
                    (std::slice::from_ref(name), std::slice::from_ref(value))
                }
                (AssignmentTarget::Tuple(names), ast::Expr::Tuple(values)) => {
                    (&names[..], &values[..])
                }
                _ => return unsupported("it sets several columns from a subquery"),
            };
            for (name, value) in names.iter().zip(self.expressions(exprs)?) {
                let index = table
                    .column(&name_of(name)?)
                    .ok_or_else(|| Unsupported::new("it sets the rowid"))?;
                has_json |= value.subtype != Subtype::Never;
                values[index] = stored(value.scalar, table.columns[index].affinity);
            }
        }
        Ok((values, has_json))
    }

    /// An expression from a table's definition.
    fn declared_value(&mut self, sql: &str) -> Lowered<Scalar> {
        match crate::sql::parse(&format!("SELECT {sql}\n;")) {
            Ok(ast::Statement::Query(query)) => {
                Ok(self.query(&query)?.into_query().outputs.remove(0))
            }
            _ => unsupported(format!(
                "only SQLite can parse `{sql}`, in the definition of its table"
            )),
        }
    }

    fn default_of(&mut self, column: &TableColumn) -> Lowered<Scalar> {
        column.default.as_ref().map_or(Ok(Scalar::NULL), |sql| self.declared_value(sql))
    }

    fn insert(&mut self, insert: &ast::Insert) -> Lowered<(Write, bool)> {
        let ast::TableObject::TableName(name) = &insert.table else {
            return unsupported("its target is not a table");
        };
        let id = self.find_table(&name_of(name)?)?;
        let table = &self.tables[id];
        let source = insert.source.as_ref().map(|source| self.query(source)).transpose()?;
        let (steps, given) =
            source.map(|source| (source.steps, source.outputs)).unwrap_or_default();
        let named = insert.columns.iter().map(|name| {
            table.column(&name_of(name)?).ok_or_else(|| Unsupported::new("it sets the rowid"))
        });
        let targets: Vec<usize> = if insert.columns.is_empty() {
            (0..given.len()).collect()
        } else {
            named.collect::<Lowered<_>>()?
        };
        let mut has_json = given.iter().any(|value| value.typed.subtype != Subtype::Never);

        let replaces = insert.replace_into || insert.or == Some(SqliteOnConflict::Replace);
        let mut row = Vec::new();
        for (index, column) in table.columns.iter().enumerate() {
            let value = match targets
                .iter()
                .position(|target| *target == index)
                .and_then(|at| given.get(at))
            {
                _ if table.rowid == Rowid::Column(index) && !targets.contains(&index) => {
                    Scalar::NULL
                }
                Some(given)
                    if replaces && column.not_null && table.rowid != Rowid::Column(index) =>
                {
                    given.typed.scalar.clone().with(Function::Coalesce, self.default_of(column)?)
                }
                Some(given) => given.typed.scalar.clone(),
                None => self.default_of(column)?,
            };
            row.push(stored(value, column.affinity));
        }

        let mut write = Write {
            steps,
            ignores_null: insert.or == Some(SqliteOnConflict::Ignore),
            ..self.open_row(id, insert.table_alias.as_ref().map(|alias| &alias.alias))?
        };
        let subtype = if has_json { Subtype::Unknown } else { Subtype::Never };
        let excluded = table.columns.iter().zip(&row).map(|(column, value)| Named {
            merged: true,
            ..Named::new(&column.name, typed(column, value.clone(), subtype))
        });
        self.scope().items.push(Item {
            name: Some("excluded".into()),
            columns: excluded.collect(),
            opaque: ROWID,
        });
        write.present = match &insert.on {
            Some(OnInsert::OnConflict(ast::OnConflict {
                action: OnConflictAction::DoUpdate(update),
                ..
            })) => {
                let (values, sets_json) = self.assignments(&write, &update.assignments)?;
                has_json |= sets_json;
                Present::Set {
                    values,
                    condition: update
                        .selection
                        .as_ref()
                        .map_or(Ok(Scalar::TRUE), |condition| self.scalar(condition))?,
                }
            }
            Some(OnInsert::OnConflict(_)) => Present::Keep,
            None if write.ignores_null => Present::Keep,
            None if replaces => Present::Set { values: row.clone(), condition: Scalar::TRUE },
            _ => Present::Fail,
        };
        self.scopes.pop();
        Ok((Write { insert: Some(row), ..write }, has_json))
    }
}
