//! What a kind of destination has to provide.

use std::path::Path;
use std::time::Duration;

use super::Row;
use crate::error::Result;
use crate::run::watch::Attempt;
use crate::semantics::clock::Clock;
use crate::spec::task::{Column, ColumnKind, DestinationTable, Materialization};

/// The comment by which flowc knows a table that it created.
pub const MARK: &str = "Kept by flowc";
/// The column that rises with each commit, in the tables that have one.
pub const VERSION: &str = "flowc_version";

/// Makes a connection, and another whenever one is lost.
pub type Dialer = Box<dyn FnMut() -> Attempt<Box<dyn Database>> + Send>;

/// Says when the next write is due, after one at this time.
pub type Schedule = Box<dyn Fn(Clock) -> Clock + Send>;

/// Reads the secrets of a destination, from the environment or from the catalog at a path, and does not connect.
pub type OpenDestination =
    fn(&Materialization, Option<&Path>) -> Result<(Dialer, Option<Schedule>)>;

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// A connection. Dropping it undoes what has not been committed.
pub trait Database: Send {
    fn quote(&self, name: &str) -> String;
    /// The table's quoted name, with its schema.
    fn path(&self, table: &DestinationTable) -> String;
    fn column_type(&self, column: &Column) -> String;

    fn execute(&mut self, sql: &str) -> Attempt<()>;
    /// Runs `sql`, whose columns must all be text.
    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>>;

    /// Whether the table has the [`MARK`], or `None` if there is no such table.
    fn is_marked(&mut self, table: &DestinationTable) -> Attempt<Option<bool>>;
    /// Makes the table, with the mark, in place of any other of its name.
    fn create(&mut self, table: &DestinationTable) -> Attempt<()>;
    /// Stores some rows by their keys, which differ, or adds them to a delta table.
    fn write(&mut self, table: &DestinationTable, rows: &[Row], version: u64) -> Attempt<()>;

    /// Begins a transaction. Where the database allows, it also waits for any other flowc that is
    /// writing here.
    fn begin(&mut self) -> Attempt<()>;

    fn commit(&mut self) -> Attempt<()> {
        self.execute("COMMIT")
    }

    fn alters_in_transactions(&self) -> bool {
        true
    }

    /// The form in which a key column holds `cell`, if some other value could be held in that form too.
    fn shared_form(&self, kind: ColumnKind, cell: &str) -> Option<String> {
        super::shared_form(kind, cell)
    }

    /// Whether the first release stored other values in `column`, so that its rows have to be written again.
    fn has_revised(&self, _column: &Column) -> bool {
        false
    }

    /// The least time between two writes, for a database that prefers few and large ones.
    fn pace(&self) -> Duration {
        Duration::ZERO
    }

    /// What follows `FROM`, to read the table's present rows.
    fn rows_of(&self, table: &DestinationTable) -> String {
        self.path(table)
    }

    /// The column's name and type, as `CREATE TABLE` takes them.
    fn declaration(&self, column: &Column) -> String {
        format!(
            "{} {}{}",
            self.quote(&column.name),
            self.column_type(column),
            if column.is_nullable { "" } else { " NOT NULL" }
        )
    }

    fn key_of(&self, table: &DestinationTable) -> String {
        list(table.key().map(|column| self.quote(&column.name)))
    }

    fn add_column(&mut self, table: &DestinationTable, column: &Column) -> Attempt<()> {
        self.execute(&format!(
            "ALTER TABLE {} ADD COLUMN IF NOT EXISTS {}",
            self.path(table),
            self.declaration(column)
        ))
    }

    /// Comes before all of a table's rows are written again.
    fn begin_replacing(&mut self, table: &DestinationTable) -> Attempt<()> {
        self.execute(&format!("DELETE FROM {}", self.path(table)))
    }

    /// Comes after they have been written, with `version`.
    fn end_replacing(&mut self, _table: &DestinationTable, _version: u64) -> Attempt<()> {
        Ok(())
    }

    /// The last version that the table has rows of, if rows can get there without their checkpoint.
    fn last_version(&mut self, _table: &DestinationTable) -> Attempt<Option<u64>> {
        Ok(None)
    }
}
