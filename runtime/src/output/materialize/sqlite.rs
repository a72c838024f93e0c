//! A SQLite file as a destination.

use std::path::PathBuf;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags, params_from_iter};

use super::{Database, Dialer, MARK, Row, list};
use crate::error::Error;
use crate::run::watch::{Attempt, Failure};
use crate::spec::task::{Column, ColumnKind, DestinationTable};

struct Sqlite(Connection);

fn failure(error: rusqlite::Error) -> Failure {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            Failure::Transient("another program is writing the file".into())
        }
        _ => Error::new(error.to_string()).into(),
    }
}

pub fn dialer(file: PathBuf) -> Dialer {
    Box::new(move || {
        let cannot =
            |cause: std::io::Error| Error::io(format!("write `{}`", file.display()), &cause);
        // SQLite gives some relative names, such as `:memory:`, a meaning of its own.
        let file = std::path::absolute(&file).map_err(cannot)?;
        file.parent().map(std::fs::create_dir_all).transpose().map_err(cannot)?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE;
        let mut database = Sqlite(Connection::open_with_flags(file, flags).map_err(failure)?);
        // Readers then never wait. A commit that a power cut undoes is made again from the state.
        if database.query("SELECT name FROM sqlite_schema LIMIT 1")?.is_empty() {
            database.execute("PRAGMA page_size = 16384; PRAGMA journal_mode = WAL")?;
        }
        database.execute("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -65536")?;
        Ok(Box::new(database))
    })
}

fn value<'r>(column: &Column, cell: Option<&'r str>) -> ValueRef<'r> {
    let Some(text) = cell else { return ValueRef::Null };
    let number = match column.kind {
        ColumnKind::Boolean => Some(ValueRef::Integer((text == "true").into())),
        ColumnKind::Integer => text.parse().ok().map(ValueRef::Integer),
        ColumnKind::WideInteger if !column.is_key => text.parse().ok().map(ValueRef::Integer),
        ColumnKind::Float | ColumnKind::Decimal => {
            text.parse().ok().filter(|real: &f64| !real.is_nan()).map(ValueRef::Real)
        }
        _ => None,
    };
    number.unwrap_or(ValueRef::Text(text.as_bytes()))
}

impl Sqlite {
    /// Fails if a table of the first release, which declared wide integers INTEGER, would round one.
    fn refuse_rounding(&self, table: &DestinationTable, rows: &[Row]) -> Attempt<()> {
        let wide = table
            .columns
            .iter()
            .enumerate()
            .filter(|(_, column)| column.kind == ColumnKind::WideInteger && !column.is_key);
        for (index, column) in wide {
            let mut cells = rows.iter().filter_map(|row| row.cells[index].as_deref());
            let Some(large) = cells.find(|cell| cell.parse::<i64>().is_err()) else { continue };
            let (declared, ..) = self
                .0
                .column_metadata(None, table.name.as_str(), column.name.as_str())
                .map_err(failure)?;
            if declared.is_some_and(|declared| !declared.is_empty()) {
                let message = format!(
                    "the column `{}` is an INTEGER, which would round {large}",
                    column.name
                );
                return Err(Error::new(message)
                    .hint(
                        "drop the table, and flowc makes it again with a column that keeps every \
                         digit",
                    )
                    .into());
            }
        }
        Ok(())
    }
}

impl Database for Sqlite {
    fn quote(&self, name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    fn path(&self, table: &DestinationTable) -> String {
        self.quote(&table.name)
    }

    fn column_type(&self, column: &Column) -> String {
        match column.kind {
            ColumnKind::Boolean => "BOOLEAN",
            ColumnKind::WideInteger if column.is_key => "TEXT",
            // A column of any numeric type would turn the digits of a large one into a float.
            ColumnKind::WideInteger => "",
            ColumnKind::Integer => "INTEGER",
            ColumnKind::Float | ColumnKind::Decimal => "REAL",
            _ => "TEXT",
        }
        .into()
    }

    fn execute(&mut self, sql: &str) -> Attempt<()> {
        self.0.execute_batch(sql).map_err(failure)
    }

    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        let mut statement = self.0.prepare_cached(sql).map_err(failure)?;
        let width = statement.column_count();
        let rows = statement.query_map([], |row| (0..width).map(|index| row.get(index)).collect());
        rows.and_then(Iterator::collect).map_err(failure)
    }

    fn is_marked(&mut self, table: &DestinationTable) -> Attempt<Option<bool>> {
        let found = self.query("SELECT name, coalesce(sql, '') FROM sqlite_schema")?;
        let found = found.into_iter().find(|row| row[0].eq_ignore_ascii_case(&table.name));
        Ok(found.map(|row| row[1].contains(&format!("/* {MARK} */"))))
    }

    fn create(&mut self, table: &DestinationTable) -> Attempt<()> {
        let (path, key) = (self.path(table), self.key_of(table));
        let constraint = match table.key().any(|column| column.is_nullable) {
            _ if table.is_delta => String::new(),
            true => format!(", UNIQUE ({key})"),
            false => format!(", PRIMARY KEY ({key})"),
        };
        let columns = list(table.columns.iter().map(|column| self.declaration(column)));
        self.execute(&format!(
            "DROP TABLE IF EXISTS {path}; CREATE TABLE {path} (/* {MARK} */ {columns}{constraint})"
        ))
    }

    fn add_column(&mut self, table: &DestinationTable, column: &Column) -> Attempt<()> {
        self.execute(&format!(
            "ALTER TABLE {} ADD COLUMN {}",
            self.path(table),
            self.declaration(column)
        ))
    }

    fn write(&mut self, table: &DestinationTable, rows: &[Row], _: u64) -> Attempt<()> {
        self.refuse_rounding(table, rows)?;
        let (path, names) =
            (self.path(table), list(table.columns.iter().map(|column| self.quote(&column.name))));
        let insert = format!(
            "INSERT OR REPLACE INTO {path} ({names}) VALUES ({})",
            vec!["?"; table.columns.len()].join(", ")
        );
        let delete = format!(
            "DELETE FROM {path} WHERE ({}) IS ({})",
            self.key_of(table),
            vec!["?"; table.key().count()].join(", ")
        );
        let (mut insert, mut delete) =
            (self.0.prepare(&insert).map_err(failure)?, self.0.prepare(&delete).map_err(failure)?);
        for row in rows {
            // A null in a key conflicts with nothing, and so would not replace.
            if row.is_gone || !table.is_delta && row.key(table).any(|cell| cell.is_none()) {
                delete
                    .execute(params_from_iter(
                        table.key().zip(row.key(table)).map(|(column, cell)| value(column, cell)),
                    ))
                    .map_err(failure)?;
            }
            if !row.is_gone {
                insert
                    .execute(params_from_iter(
                        table
                            .columns
                            .iter()
                            .zip(&row.cells)
                            .map(|(column, cell)| value(column, cell.as_deref())),
                    ))
                    .map_err(failure)?;
            }
        }
        Ok(())
    }

    fn begin(&mut self) -> Attempt<()> {
        self.execute("BEGIN IMMEDIATE")
    }
}
