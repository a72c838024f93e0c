//! Runs a view's own query on SQLite, over a table for each collection that it reads.

use std::collections::BTreeMap;

use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use serde_json::Value;

pub use super::virtual_rows::MODULE as WITH_HIDDEN_COLUMNS;
use super::{Database, NOT_UTF8, sandbox, sql_error, to_json, virtual_rows};
use crate::error::{Error, Result};
use crate::json::{self, MAX_DEPTH};
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::semantics::arrival;
use crate::spec::{CollectionId, FieldForm, RowShape, ViewQuery};
use crate::sql::endless_recursion;

/// A query that may never end gets a lambda's limits once more for each this many rows of input.
const ROWS_FOR_EACH_LIMIT: u64 = 100_000;
const MAX_RESULT_BYTES: usize = 512 << 20;

/// Opens a database in which a misspelt name in double quotes is an error, and not a string.
pub fn open_database() -> Result<Connection> {
    let mut connection = sandbox::open_database()?;
    virtual_rows::register(&mut connection).map_err(sql_error)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false).map_err(sql_error)?;
    Ok(connection)
}

pub fn repeated_key() -> Error {
    Error::new("the query gives two rows with this key")
        .hint("in flowc.toml, add to the view's `key` a column that tells them apart, or group by the key")
}

/// A view's rows arrive after every document, in the order of their keys.
pub fn last_arrival() -> Vec<u8> {
    arrival::of_input(u64::MAX, 0)
}

fn field(value: ValueRef, form: FieldForm) -> Result<Value> {
    match (form, value) {
        (FieldForm::Boolean, ValueRef::Integer(truth)) => Ok((truth != 0).into()),
        (FieldForm::Text, ValueRef::Text(text)) => {
            Ok(str::from_utf8(text).map_err(|_| Error::new(NOT_UTF8))?.into())
        }
        _ => to_json(value, MAX_DEPTH - 1),
    }
}

impl Database {
    /// Runs the query, and calls `take` with each document. `take` returns how many bytes it has
    /// kept.
    fn query(&self, view: &ViewQuery, mut take: impl FnMut(Value) -> usize) -> Result<()> {
        let connection = self.migrated.borrow_owner();
        let extra = u32::try_from(connection.total_changes() / ROWS_FOR_EACH_LIMIT).ok();
        let extra = extra.filter(|_| view.may_not_end).unwrap_or(u32::MAX);
        self.budget.renew_with(extra);
        let stopped =
            |error| self.budget.overrun().map_or_else(|| sql_error(error), |_| endless_recursion());
        let mut statement = connection.prepare_cached(&view.sql).map_err(sql_error)?;
        let (mut rows, mut bytes) = (statement.raw_query(), 0);
        while let Some(row) = rows.next().map_err(stopped)? {
            let column = |place| row.get_ref(place).map_err(sql_error);
            bytes += take(match &view.shape {
                RowShape::Document => to_json(column(0)?, MAX_DEPTH)?,
                RowShape::Properties(names) => {
                    let members = names.iter().zip(&view.forms).enumerate();
                    members
                        .map(|(place, (name, form))| {
                            Ok((name.clone(), field(column(place)?, *form)?))
                        })
                        .collect::<Result<_>>()?
                }
            });
            if bytes / MAX_RESULT_BYTES > extra as usize {
                return Err(endless_recursion());
            }
        }
        Ok(())
    }
}

impl Run {
    /// Each key of view `id` with its document, once `database` has the view's input. The keys whose
    /// results are set aside are added to `rejections`.
    pub(crate) fn view_rows(
        &self,
        id: CollectionId,
        database: &Database,
        rejections: &mut Vec<Rejection>,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        const OVERHEAD_BYTES: usize = 128;
        let (collection, mut results) = (self.collection(id), BTreeMap::new());
        let view = collection.view().expect("only a view has a query");
        let queried = database.query(view, |document| {
            let key = collection.key_of(&document);
            let text = collection.accept(document).map(|document| json::to_text(&document));
            let bytes = OVERHEAD_BYTES + key.len() + text.as_ref().map_or(0, Vec::len);
            results.entry(key).and_modify(|earlier| *earlier = Err(repeated_key())).or_insert(text);
            bytes
        });
        queried.map_err(|error| error.at(collection.at_query()))?;
        let mut rows = Vec::with_capacity(results.len());
        for (key, result) in results {
            match result {
                Ok(document) => rows.push((key, document)),
                Err(error) => rejections.push(self.reject_result(id, &key, error)?),
            }
        }
        Ok(rows)
    }
}
