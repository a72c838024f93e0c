//! Snowflake as a destination. A commit is one transaction of `MERGE` statements, which may be repeated.

use std::time::Duration;

use flowc_runtime::error::Error;
use flowc_runtime::output::materialize::{Database, MARK, Row, list};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::spec::task::{Column, ColumnKind, DestinationTable};
use snowflake_connector_rs::{
    AuthConfig, CellValue, Client, ClientConfig, DynamicRow, EndpointConfig, ErrorKind,
    KeyPairConfig, Session, SessionConfig,
};

use crate::{CONNECT_TIME, Login, STATEMENT_TIME, wait, with_causes, within};

/// Snowflake advises at most 1 MB for a statement, and its lowest documented limit on `VALUES` is 16,384 rows.
const STATEMENT_BYTES: usize = 900_000;
const STATEMENT_ROWS: usize = 16_000;

struct Snowflake {
    session: Session,
    database: String,
    schema: String,
    timestamp_type: &'static str,
    is_in_transaction: bool,
}

fn failure(error: &snowflake_connector_rs::Error) -> Failure {
    let message = with_causes(error);
    match error.kind() {
        ErrorKind::Network
        | ErrorKind::Timeout
        | ErrorKind::SessionExpired
        | ErrorKind::Cancelled => Failure::Passing(message),
        _ if message.contains("privileges") || message.contains("not authorized") => {
            Error::new(message)
                .hint(
                    "grant the role USAGE on the warehouse, the database and the schema, and \
                     CREATE TABLE on the schema",
                )
                .into()
        }
        _ => Error::new(message).into(),
    }
}

pub fn connect(login: &Login) -> Attempt<Box<dyn Database>> {
    let config = &login.config;
    let missing = |field: &str| Error::new(format!("its `config` has no `{field}`"));
    let (user, database) = (
        config.user.as_ref().ok_or_else(|| missing("credentials.user"))?,
        config.database.as_ref().ok_or_else(|| missing("database"))?,
    );
    let account = config.account.as_deref().or(config.host.split('.').next()).unwrap_or_default();
    let schema = config.schema.as_deref().unwrap_or("PUBLIC");
    let url = login
        .overrides
        .url
        .clone()
        .unwrap_or_else(|| format!("https://{}:{}", config.host, config.port.unwrap_or(443)));
    let url = url.parse().map_err(|cause| Error::new(format!("`{url}` is not a URL: {cause}")))?;

    // The statement of a flowc that was killed would otherwise run on, holding its locks.
    let mut session = SessionConfig::new()
        .with_database(database)
        .with_schema(schema)
        .with_session_parameter("ABORT_DETACHED_QUERY", true.into());
    session = config.warehouse.iter().fold(session, |session, name| session.with_warehouse(name));
    session = config.role.iter().fold(session, |session, name| session.with_role(name));
    let key =
        AuthConfig::key_pair(KeyPairConfig::from_pem(login.secret.trim().replace("\\n", "\n")));
    let client = ClientConfig::new(user, account, key)
        .with_session(session)
        .with_endpoint(EndpointConfig::custom_base_url(url));
    let session = wait(within(CONNECT_TIME, async {
        async { Client::new(client)?.create_session().await }.await.map_err(|error| {
            match failure(&error) {
                Failure::Final(error) => error
                    .hint(format!(
                        "{}; the secret is an unencrypted PKCS#8 private key",
                        login.advice()
                    ))
                    .into(),
                passing => passing,
            }
        })
    }))?;
    let timestamp_type = match config.timestamp_type.as_deref().unwrap_or_default() {
        chosen if chosen.starts_with("TIMESTAMP_NTZ") => "TIMESTAMP_NTZ",
        "TIMESTAMP_TZ" => "TIMESTAMP_TZ",
        _ => "TIMESTAMP_LTZ",
    };
    Ok(Box::new(Snowflake {
        session,
        database: database.clone(),
        schema: schema.into(),
        timestamp_type,
        is_in_transaction: false,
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

    /// The statement that writes `values`, whose rows are each column's text and then whether the row has gone.
    fn statement(&self, table: &DestinationTable, values: &str) -> String {
        let (path, names) =
            (self.path(table), table.columns.iter().map(|column| self.quote(&column.name)));
        let typed = list(table.columns.iter().zip(1..).map(|(column, number)| match column.kind {
            ColumnKind::Json => format!("PARSE_JSON(column{number}) AS c{number}"),
            _ => format!("CAST(column{number} AS {}) AS c{number}", self.column_type(column)),
        }));
        let (all, gone) = (list(names.clone()), table.columns.len() + 1);
        if table.is_delta {
            return format!("INSERT INTO {path} ({all}) SELECT {typed} FROM VALUES {values}");
        }
        let pairs = || names.clone().zip(1..);
        let same_key = pairs()
            .zip(&table.columns)
            .filter(|(_, column)| column.is_key)
            .map(|((name, number), _)| format!("t.{name} = s.c{number}"));
        format!(
            "MERGE INTO {path} AS t USING (SELECT {typed}, column{gone} AS gone FROM VALUES {values}) AS s ON {} \
             WHEN MATCHED AND s.gone THEN DELETE \
             WHEN MATCHED THEN UPDATE SET {} \
             WHEN NOT MATCHED AND NOT s.gone THEN INSERT ({all}) VALUES ({})",
            same_key.collect::<Vec<_>>().join(" AND "),
            list(pairs().map(|(name, number)| format!("{name} = s.c{number}"))),
            list(pairs().map(|(_, number)| format!("s.c{number}")))
        )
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
            _ => "TEXT",
        }
        .into()
    }

    fn execute(&mut self, sql: &str) -> Attempt<()> {
        wait(within(STATEMENT_TIME, async {
            self.session.query(sql.to_owned()).await.map(drop).map_err(|error| failure(&error))
        }))
    }

    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        let rows =
            async { self.session.query(sql.to_owned()).await?.collect::<Vec<DynamicRow>>().await };
        let rows =
            wait(within(STATEMENT_TIME, async { rows.await.map_err(|error| failure(&error)) }))?;
        let text = |value: &CellValue| {
            if let CellValue::String(text) = value { text.to_string() } else { String::new() }
        };
        Ok(rows.iter().map(|row| row.values().iter().map(text).collect()).collect())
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
        self.execute(&format!(
            "CREATE OR REPLACE TABLE {} ({columns}{key}) COMMENT = '{MARK}'",
            self.path(table)
        ))
    }

    fn write(&mut self, table: &DestinationTable, rows: &[Row], _: u64) -> Attempt<()> {
        let tuple = |row: &Row| {
            format!(
                "({}, {})",
                list(row.cells.iter().map(|cell| literal(cell.as_deref()))),
                row.is_gone
            )
        };
        let mut tuples = rows.iter().map(tuple).peekable();
        while let Some(mut values) = tuples.next() {
            for _ in 1..STATEMENT_ROWS {
                let Some(next) = tuples.next_if(|next| values.len() + next.len() < STATEMENT_BYTES)
                else {
                    break;
                };
                values.extend([", ", &next]);
            }
            self.execute(&self.statement(table, &values))?;
        }
        Ok(())
    }

    fn begin(&mut self) -> Attempt<()> {
        self.is_in_transaction = true;
        self.execute("BEGIN TRANSACTION")
    }

    fn commit(&mut self) -> Attempt<()> {
        self.execute("COMMIT").inspect(|()| self.is_in_transaction = false)
    }

    fn alters_in_transactions(&self) -> bool {
        false
    }

    fn pace(&self) -> Duration {
        Duration::from_secs(1)
    }
}

/// A session outlives its connection, and would keep the transaction's locks.
impl Drop for Snowflake {
    fn drop(&mut self) {
        if self.is_in_transaction {
            drop(wait(within(CONNECT_TIME, async {
                Ok(self.session.query("ROLLBACK").await.is_ok())
            })));
        }
    }
}
