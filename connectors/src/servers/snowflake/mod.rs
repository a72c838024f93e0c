//! Snowflake as a destination. A commit is one transaction of `MERGE` statements, which may be repeated.

mod session;
mod stage;

use std::time::Duration;

use flowc_runtime::error::Error;
use flowc_runtime::output::materialize::{Database, MARK, Row, list};
use flowc_runtime::run::watch::Attempt;
use flowc_runtime::spec::task::{Column, ColumnKind, Content, DestinationTable};
use session::Session;
use stage::Stage;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Login;

/// Snowflake advises at most 1 MB for a statement, and its lowest documented limit on `VALUES` is 16,384 rows.
const STATEMENT_BYTES: usize = 900_000;
const STATEMENT_ROWS: usize = 16_000;
/// Fewer rows than this are never worth a stage.
const SMALL_BYTES: usize = 64 << 10;

struct Snowflake {
    session: Session,
    database: String,
    schema: String,
    timestamp_type: &'static str,
    /// True if times are stored without an offset, and so must be converted to UTC first.
    normalizes: bool,
    /// The transaction in hand. It is sent only as it is committed, and so holds its locks briefly.
    transaction: Option<Vec<Step>>,
    /// How much of its rows is in the statements themselves.
    inline_bytes: usize,
}

/// A row as an item of `VALUES`. Its size and its hash leave out the time of the write, so that every
/// attempt cuts the same rows into the same steps.
struct Tuple {
    text: String,
    size: usize,
    digest: u64,
}

enum Step {
    Statement(String),
    Load(Box<(DestinationTable, Stage)>),
}

pub fn connect(login: &Login) -> Attempt<Box<dyn Database>> {
    let config = &login.config;
    let database =
        config.database.as_ref().ok_or_else(|| Error::new("its `config` has no `database`"))?;
    let (schema, chosen) = (
        config.schema.as_deref().unwrap_or("PUBLIC"),
        config.timestamp_type.as_deref().unwrap_or_default(),
    );
    let timestamp_type = match chosen {
        "TIMESTAMP_TZ" => "TIMESTAMP_TZ",
        _ if chosen.starts_with("TIMESTAMP_NTZ") => "TIMESTAMP_NTZ",
        _ => "TIMESTAMP_LTZ",
    };
    Ok(Box::new(Snowflake {
        session: Session::open(login, database, schema)?,
        database: database.clone(),
        schema: schema.into(),
        timestamp_type,
        normalizes: chosen.contains("normalize"),
        transaction: None,
        inline_bytes: 0,
    }))
}

/// A simple name is stored in upper case, so that a query finds it without quotes.
fn stored_name(name: &str) -> String {
    let is_simple = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !name.starts_with(|c: char| c.is_ascii_digit());
    if is_simple { name.to_ascii_uppercase() } else { name.into() }
}

fn literal(cell: Option<&str>) -> String {
    cell.map_or("NULL".into(), |text| {
        format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''").replace('\0', "\\0"))
    })
}

impl Snowflake {
    fn schema_of<'t>(&'t self, table: &'t DestinationTable) -> &'t str {
        table.schema.as_deref().unwrap_or(&self.schema)
    }

    /// The statement that writes the rows of `source`: each column's text, and then whether the row has gone.
    fn statement(&self, table: &DestinationTable, source: &str) -> String {
        let (path, names) =
            (self.path(table), table.columns.iter().map(|column| self.quote(&column.name)));
        let typed = list(table.columns.iter().zip(1..).map(|(column, number)| match column.kind {
            ColumnKind::Json => format!("PARSE_JSON(column{number}) AS c{number}"),
            ColumnKind::Binary => format!("TO_BINARY(column{number}, 'BASE64') AS c{number}"),
            _ => format!("CAST(column{number} AS {}) AS c{number}", self.column_type(column)),
        }));
        let (all, gone) = (list(names.clone()), table.columns.len() + 1);
        if table.is_delta {
            return format!("INSERT INTO {path} ({all}) SELECT {typed} FROM {source}");
        }
        let pairs = || names.clone().zip(1..);
        let same_key = pairs()
            .zip(&table.columns)
            .filter(|(_, column)| column.is_key)
            .map(|((name, number), _)| format!("t.{name} = s.c{number}"));
        format!(
            "MERGE INTO {path} AS t USING (SELECT {typed}, column{gone} AS gone FROM {source}) AS s ON {} \
             WHEN MATCHED AND s.gone THEN DELETE \
             WHEN MATCHED THEN UPDATE SET {} \
             WHEN NOT MATCHED AND NOT s.gone THEN INSERT ({all}) VALUES ({})",
            same_key.collect::<Vec<_>>().join(" AND "),
            list(pairs().map(|(name, number)| format!("{name} = s.c{number}"))),
            list(pairs().map(|(_, number)| format!("s.c{number}")))
        )
    }

    fn tuple(&self, table: &DestinationTable, row: &Row) -> Tuple {
        let (mut digest, mut size) = (Xxh3::new(), ", (false)".len());
        let cells = table.columns.iter().zip(&row.cells).map(|(column, cell)| {
            let in_utc = cell
                .as_ref()
                .filter(|_| self.has_revised(column))
                .and_then(|time| time.parse::<jiff::Timestamp>().ok());
            let text = literal(in_utc.map(|time| time.to_string()).as_deref().or(cell.as_deref()));
            let steady = if column.content == Content::PublishedAt {
                "'1970-01-01T00:00:00.0000000Z'"
            } else {
                &text
            };
            digest.update(steady.as_bytes());
            size += steady.len() + ", ".len();
            text
        });
        let text = format!("({}, {})", list(cells), row.is_gone);
        Tuple { text, size, digest: digest.digest() ^ u64::from(row.is_gone) }
    }

    /// Adds some rows to the transaction, by way of a stage once they are many.
    fn add(&mut self, table: &DestinationTable, values: &str, digest: u128) -> Attempt<()> {
        let is_inline =
            values.len() < SMALL_BYTES || self.inline_bytes + values.len() <= STATEMENT_BYTES;
        let name = format!(
            "flowc_stage_{:016x}_{}",
            xxh3_64(self.path(table).as_bytes()),
            table.columns.len()
        );
        let path = self.path(&DestinationTable {
            name,
            schema: table.schema.clone(),
            ..DestinationTable::default()
        });
        let Some(steps) = self.transaction.as_mut() else {
            return self.session.execute(&self.statement(table, &format!("VALUES {values}")));
        };
        match steps.last_mut() {
            Some(Step::Load(load))
                if (&load.0.schema, &load.0.name) == (&table.schema, &table.name) =>
            {
                load.1.add(&mut self.session, digest, values)
            }
            _ if is_inline => {
                self.inline_bytes += values.len();
                self.execute(&self.statement(table, &format!("VALUES {values}")))
            }
            _ => {
                let mut stage = Stage::open(&mut self.session, path, table.columns.len())?;
                stage.add(&mut self.session, digest, values)?;
                steps.push(Step::Load(Box::new((table.clone(), stage))));
                Ok(())
            }
        }
    }
}

impl Database for Snowflake {
    fn quote(&self, name: &str) -> String {
        format!("\"{}\"", stored_name(name).replace('"', "\"\""))
    }

    fn path(&self, table: &DestinationTable) -> String {
        [&self.database, self.schema_of(table), &table.name].map(|name| self.quote(name)).join(".")
    }

    fn column_type(&self, column: &Column) -> String {
        match column.kind {
            ColumnKind::Boolean => "BOOLEAN",
            ColumnKind::Integer | ColumnKind::WideInteger => "INTEGER",
            ColumnKind::Float | ColumnKind::Decimal => "FLOAT",
            ColumnKind::Date => "DATE",
            ColumnKind::DateTime if !column.is_key => self.timestamp_type,
            ColumnKind::Json => "VARIANT",
            ColumnKind::Binary => "BINARY",
            _ => "TEXT",
        }
        .into()
    }

    fn has_revised(&self, column: &Column) -> bool {
        self.normalizes && column.kind == ColumnKind::DateTime && !column.is_key
    }

    fn execute(&mut self, sql: &str) -> Attempt<()> {
        match &mut self.transaction {
            Some(steps) => steps.push(Step::Statement(sql.into())),
            None => self.session.execute(sql)?,
        }
        Ok(())
    }

    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        self.session.query(sql)
    }

    fn is_marked(&mut self, table: &DestinationTable) -> Attempt<Option<bool>> {
        let [schema, name] =
            [self.schema_of(table), &table.name].map(|name| literal(Some(&stored_name(name))));
        let tables = format!("{}.INFORMATION_SCHEMA.TABLES", self.quote(&self.database));
        let found = self.query(&format!(
            "SELECT comment FROM {tables} WHERE table_schema = {schema} AND table_name = {name}"
        ))?;
        Ok(found.first().map(|row| row[0].starts_with(MARK)))
    }

    fn create(&mut self, table: &DestinationTable) -> Attempt<()> {
        let columns = list(table.columns.iter().map(|column| self.declaration(column)));
        let key = if table.is_delta {
            String::new()
        } else {
            format!(", PRIMARY KEY ({})", self.key_of(table))
        };
        let (database, schema) = (self.quote(&self.database), self.schema_of(table).to_owned());
        let named = literal(Some(&stored_name(&schema)));
        // `IF NOT EXISTS` would need the right to create one even if it is there.
        if self.query(&format!("SELECT schema_name FROM {database}.INFORMATION_SCHEMA.SCHEMATA WHERE schema_name = {named}"))?.is_empty() {
            self.execute(&format!("CREATE SCHEMA IF NOT EXISTS {database}.{}", self.quote(&schema)))?;
        }
        let clustering = match &table.cluster_by[..] {
            [] => String::new(),
            names => format!(" CLUSTER BY ({})", list(names.iter().map(|name| self.quote(name)))),
        };
        // An account's own collation could take two keys for one.
        self.execute(&format!(
            "CREATE OR REPLACE TABLE {} ({columns}{key}){clustering} DEFAULT_DDL_COLLATION = '' COPY GRANTS COMMENT = '{MARK}'",
            self.path(table)
        ))
    }

    fn write(&mut self, table: &DestinationTable, rows: &[Row], _: u64) -> Attempt<()> {
        let tuples = Vec::from_iter(rows.iter().map(|row| self.tuple(table, row)));
        let mut tuples = tuples.into_iter().peekable();
        while let Some(Tuple { text: mut values, mut size, digest }) = tuples.next() {
            let mut digest = Xxh3::with_seed(digest);
            for _ in 1..STATEMENT_ROWS {
                let Some(next) = tuples.next_if(|next| size + next.size < STATEMENT_BYTES) else {
                    break;
                };
                values.extend([", ", &next.text]);
                digest.update(&next.digest.to_le_bytes());
                size += next.size;
            }
            self.add(table, &values, digest.digest128())?;
        }
        Ok(())
    }

    fn begin(&mut self) -> Attempt<()> {
        (self.transaction, self.inline_bytes) = (Some(Vec::new()), 0);
        Ok(())
    }

    fn commit(&mut self) -> Attempt<()> {
        let (mut statements, mut stages) = (Vec::new(), Vec::new());
        for step in self.transaction.take().unwrap_or_default() {
            match step {
                Step::Statement(sql) => statements.push(sql),
                Step::Load(load) => {
                    statements
                        .extend(load.1.sources().map(|source| self.statement(&load.0, &source)));
                    stages.push(load.1);
                }
            }
        }
        self.session.transact(&statements)?;
        stages.into_iter().for_each(|stage| stage.remove(&mut self.session));
        Ok(())
    }

    fn alters_in_transactions(&self) -> bool {
        false
    }

    fn pace(&self) -> Duration {
        Duration::from_secs(1)
    }
}
