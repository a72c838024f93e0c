//! PostgreSQL as a destination. A commit is one transaction, with its checkpoint.

use std::borrow::Cow;

use flowc_runtime::error::{Error, excerpt};
use flowc_runtime::output::materialize::{
    Database, MARK, Row, list, nearest_microsecond, shared_form,
};
use flowc_runtime::run::watch::Attempt;
use flowc_runtime::spec::task::{Column, ColumnKind, DestinationTable};
use tokio_postgres::types::{ToSql, Type};

use super::connection::{Connection, settings};
use super::{literal, quote};
use crate::servers::{Login, STATEMENT_TIME, wait, within};

struct Postgres(Connection);

pub fn connect_destination(login: &Login) -> Attempt<Box<dyn Database>> {
    Ok(Box::new(Postgres(wait(Connection::without_settings(login))?)))
}

/// The error of a value that the server will not take, with its field and the fix.
fn refusal(
    error: &tokio_postgres::Error,
    columns: &[(usize, &Column)],
    rows: &[&Row],
) -> Option<Error> {
    let (code, said) = error.as_db_error().map(|error| (error.code().code(), error.message()))?;
    let cells = columns.iter().flat_map(|(index, column)| {
        rows.iter().filter_map(move |row| Some((*column, row.cells[*index].as_deref()?)))
    });
    if code == "54000" && said.contains("index row") {
        let (column, cell) =
            cells.filter(|(column, _)| column.is_key).max_by_key(|(_, cell)| cell.len())?;
        let message = format!(
            "the key `{}` has a value of {} bytes, {}, which is too long for a primary key: {said}",
            column.name,
            cell.len(),
            excerpt(cell)
        );
        return Some(Error::new(message).hint(
            "key the collection on something shorter, or give the binding `delta_updates: true`, \
             which needs no primary key",
        ));
    }
    let mut typed =
        cells.filter(|(column, _)| code.starts_with("22") && column.kind != ColumnKind::Text);
    let longest = typed
        .clone()
        .filter(|(column, _)| column.kind != ColumnKind::Json)
        .max_by_key(|(_, cell)| cell.len());
    let is_blamed = |(column, cell): &(&Column, &str)| match column.kind {
        ColumnKind::Binary => said.contains("base64"),
        ColumnKind::Jsonb => code == "22P05" && cell.contains("\\u0000"),
        _ => said.contains(&format!("\"{cell}\"")),
    };
    let (column, _) = typed.find(is_blamed).or(longest)?;
    let hint = format!(
        "store it as text, with `fields: {{ recommended: true, require: {{ {}: {{ castToString: true }} }} }}`",
        column.name
    );
    Some(Error::new(format!("the column `{}` cannot hold a value: {said}", column.name)).hint(hint))
}

impl Postgres {
    fn schema(&self) -> &str {
        self.0.login.config.schema.as_deref().unwrap_or("public")
    }

    /// Runs the statement that `around` makes of a query that gives these columns of `rows`.
    fn with_rows(
        &self,
        columns: &[(usize, &Column)],
        rows: &[&Row],
        around: impl FnOnce(&str) -> String,
    ) -> Attempt<()> {
        if rows.is_empty() {
            return Ok(());
        }
        // PostgreSQL's text cannot hold a NUL.
        let cell = |text| -> Cow<str> {
            if str::contains(text, '\0') {
                str::replace(text, '\0', "\u{fffd}").into()
            } else {
                Cow::Borrowed(text)
            }
        };
        let array = |(index, _): &(usize, _)| {
            rows.iter().map(|row| row.cells[*index].as_deref().map(cell)).collect()
        };
        let arrays: Vec<Vec<_>> = columns.iter().map(array).collect();
        let parameters: Vec<_> =
            arrays.iter().map(|array| (array as &(dyn ToSql + Sync), Type::TEXT_ARRAY)).collect();
        let numbers = || 1..=columns.len();
        let cast = |((_, column), number): (&(usize, &Column), usize)| match column.kind {
            // A cast alone would drop the offset.
            ColumnKind::Time => format!("(c{number}::TIMETZ AT TIME ZONE 'UTC')::TIME"),
            ColumnKind::Binary => format!("decode(c{number}, 'base64')"),
            _ => format!("c{number}::{}", self.column_type(column)),
        };
        let query = format!(
            "SELECT {} FROM unnest({}) AS given ({})",
            list(columns.iter().zip(numbers()).map(cast)),
            list(numbers().map(|number| format!("${number}"))),
            list(numbers().map(|number| format!("c{number}")))
        );
        let (sql, Connection { client, login }) = (around(&query), &self.0);
        wait(within(STATEMENT_TIME, async {
            let outcome = client.execute_typed(&sql, &parameters).await;
            outcome.map(drop).map_err(|error| {
                refusal(&error, columns, rows).map_or_else(|| login.sql_failure(&error), Into::into)
            })
        }))
    }
}

impl Database for Postgres {
    fn quote(&self, name: &str) -> String {
        quote(name)
    }

    fn path(&self, table: &DestinationTable) -> String {
        format!(
            "{}.{}",
            quote(table.schema.as_deref().unwrap_or(self.schema())),
            quote(&table.name)
        )
    }

    fn column_type(&self, column: &Column) -> String {
        match column.kind {
            ColumnKind::Boolean => "BOOLEAN",
            ColumnKind::Integer => "BIGINT",
            ColumnKind::WideInteger | ColumnKind::Decimal => "NUMERIC",
            ColumnKind::Float => "DOUBLE PRECISION",
            ColumnKind::Text => "TEXT",
            ColumnKind::Date => "DATE",
            ColumnKind::DateTime => "TIMESTAMPTZ",
            ColumnKind::Time => "TIME",
            ColumnKind::TimeWithZone => "TIMETZ",
            ColumnKind::Duration => "INTERVAL",
            ColumnKind::IpAddress => "INET",
            ColumnKind::MacAddress => "MACADDR",
            ColumnKind::MacAddress8 => "MACADDR8",
            ColumnKind::Json => "JSON",
            ColumnKind::Jsonb => "JSONB",
            ColumnKind::Uuid => "UUID",
            ColumnKind::Binary => "BYTEA",
        }
        .into()
    }

    fn shared_form(&self, kind: ColumnKind, cell: &str) -> Option<String> {
        match kind {
            ColumnKind::DateTime => nearest_microsecond(cell),
            ColumnKind::Text => {
                cell.contains(['\0', '\u{fffd}']).then(|| cell.replace('\0', "\u{fffd}"))
            }
            _ => shared_form(kind, cell),
        }
    }

    fn execute(&mut self, sql: &str) -> Attempt<()> {
        self.query(sql).map(drop)
    }

    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        wait(within(STATEMENT_TIME, self.0.query(sql)))
    }

    fn is_marked(&mut self, table: &DestinationTable) -> Attempt<Option<bool>> {
        let found = self.query(&format!(
            "SELECT obj_description(oid, 'pg_class') FROM pg_class WHERE oid = to_regclass({})",
            literal(&self.path(table))
        ))?;
        Ok(found.first().map(|row| row[0].starts_with(MARK)))
    }

    fn create(&mut self, table: &DestinationTable) -> Attempt<()> {
        let (path, schema) =
            (self.path(table), quote(table.schema.as_deref().unwrap_or(self.schema())));
        // `IF NOT EXISTS` would need the right to create one even if it is there.
        if self
            .query(&format!("SELECT to_regnamespace({})", literal(&schema)))?
            .concat()
            .concat()
            .is_empty()
        {
            self.execute(&format!("CREATE SCHEMA {schema}"))?;
        }
        let columns = list(table.columns.iter().map(|column| self.declaration(column)));
        let key = if table.is_delta {
            String::new()
        } else {
            format!(", PRIMARY KEY ({})", self.key_of(table))
        };
        self.execute(&format!(
            "DROP TABLE IF EXISTS {path}; CREATE TABLE {path} ({columns}{key}); \
             COMMENT ON TABLE {path} IS '{MARK}'"
        ))?;
        table.after_create.iter().try_for_each(|sql| self.execute(sql))
    }

    fn write(&mut self, table: &DestinationTable, rows: &[Row], _: u64) -> Attempt<()> {
        let (path, key) = (self.path(table), self.key_of(table));
        let (gone, stored): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_gone);
        let all: Vec<_> = table.columns.iter().enumerate().collect();
        let keys: Vec<_> = all.iter().copied().filter(|(_, column)| column.is_key).collect();
        self.with_rows(&keys, &gone, |query| {
            format!("DELETE FROM {path} WHERE ({key}) IN ({query})")
        })?;

        let names = table.columns.iter().map(|column| quote(&column.name));
        let settings = list(names.clone().map(|name| format!("{name} = EXCLUDED.{name}")));
        let conflict = if table.is_delta {
            String::new()
        } else {
            format!(" ON CONFLICT ({key}) DO UPDATE SET {settings}")
        };
        self.with_rows(&all, &stored, |query| {
            format!("INSERT INTO {path} ({}) {query}{conflict}", list(names))
        })
    }

    /// The lock also waits for the last transaction of a flowc that was killed.
    fn begin(&mut self) -> Attempt<()> {
        self.execute(&format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {} \
             SELECT pg_advisory_xact_lock(hashtext('flowc'), hashtext({}))",
            settings("LOCAL"),
            literal(self.schema())
        ))
    }
}
