//! ClickHouse as a destination, over HTTP.
//!
//! It has no transactions. Every row has a version, and a deletion is a row with a flag, so a write
//! may be repeated, and `FINAL` gives the present rows.

use std::time::Duration;

use clickhouse::Client;
use clickhouse::error::Error as ClientError;
use flowc_runtime::error::Error;
use flowc_runtime::json;
use flowc_runtime::output::materialize::{Database, MARK, Row, VERSION, list};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock;
use flowc_runtime::spec::task::{Column, ColumnKind, DestinationTable};

use crate::config::{Config, SslMode};
use crate::{CONNECT_TIME, Login, STATEMENT_TIME, wait, with_causes, within};

const DELETED: &str = "flowc_deleted";

struct ClickHouse {
    client: Client,
    database: String,
    advice: String,
}

/// A spec gives the port of the native protocol.
fn http_url(config: &Config) -> String {
    let is_plain = match config.sslmode {
        Some(SslMode::Disable) => true,
        None | Some(SslMode::Prefer) => matches!(config.port, Some(9000 | 8123)),
        Some(_) => false,
    };
    let port = match config.port.unwrap_or(if is_plain { 9000 } else { 9440 }) {
        9000 => 8123,
        9440 => 8443,
        other => other,
    };
    format!("http{}://{}:{port}", if is_plain { "" } else { "s" }, config.host)
}

pub fn connect(login: &Login) -> Attempt<Box<dyn Database>> {
    let (config, database) = (&login.config, login.config.database.as_deref().unwrap_or("default"));
    let url = login.overrides.url.clone().unwrap_or_else(|| http_url(config));
    let client = wait(async { Ok(Client::default()) })?
        .with_url(&url)
        .with_user(config.user.as_deref().unwrap_or("default"))
        .with_password(&login.secret)
        .with_setting("wait_end_of_query", "1")
        .with_setting("async_insert", "0")
        .with_setting("date_time_input_format", "best_effort");
    let connection = ClickHouse { client, database: database.into(), advice: login.advice() };
    let greeting = async {
        connection
            .client
            .query_raw("SELECT 1")
            .execute()
            .await
            .map_err(|error| connection.failure(&error))
    };
    wait(within(CONNECT_TIME, greeting)).map_err(|failure| match failure {
        Failure::Passing(cause) => Failure::Passing(format!("{url}: {cause}")),
        other => other,
    })?;
    Ok(Box::new(connection))
}

fn escaped(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")))
}

/// Appends a cell as JSON. ClickHouse reads numbers from strings too, and then loses no digits.
fn write_cell(out: &mut Vec<u8>, kind: ColumnKind, cell: Option<&str>) {
    match (kind, cell) {
        (ColumnKind::Boolean, Some(truth)) => out.extend_from_slice(truth.as_bytes()),
        (ColumnKind::Date, Some(date)) => json::write(out, stored_date(date)),
        (ColumnKind::DateTime, Some(time)) => {
            json::write(out, &stored_time(time).map(clock::to_rfc3339))
        }
        _ => json::write(out, &cell),
    }
}

fn stored_date(date: &str) -> &str {
    date.clamp("1900-01-01", "2299-12-31")
}

/// The time within ClickHouse's years, cut to a microsecond.
fn stored_time(time: &str) -> Option<clock::Clock> {
    let [first, end] =
        [-2_208_988_800, 10_413_792_000].map(|seconds| seconds * clock::TICKS_PER_SECOND);
    clock::parse_rfc3339(time.as_bytes()).map(|time| time.clamp(first, end - 1).div_euclid(10) * 10)
}

impl ClickHouse {
    fn failure(&self, error: &ClientError) -> Failure {
        let message = with_causes(error).replace("bad response: ", "");
        let code = message
            .split_once("Code: ")
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        let mend = |hint: &str| Error::new(message.trim()).hint(hint).into();
        match code {
            None if message.contains("certificate") => {
                mend("name the authority's certificate in SSL_CERT_FILE")
            }
            None if message.contains("corrupt message") => mend(
                "this port has no TLS: set `advanced.sslmode: disable`, or give a `url` in flowc.toml",
            ),
            // Timeouts, lost replicas, and too many queries, parts or bytes.
            None
            | Some(3 | 32 | 159 | 202 | 209 | 210 | 241 | 242 | 243 | 252 | 319 | 394 | 999) => {
                Failure::Passing(message)
            }
            Some(192..=194 | 516) => mend(&self.advice),
            Some(81) => mend(&format!("run `CREATE DATABASE {}`", self.quote(&self.database))),
            Some(164 | 497) => mend(&format!(
                "grant the user SELECT, INSERT, ALTER, CREATE TABLE and DROP TABLE on {}.*",
                self.quote(&self.database)
            )),
            Some(_) => Error::new(message.trim()).into(),
        }
    }

    fn ask<T>(&self, request: impl Future<Output = Result<T, ClientError>>) -> Attempt<T> {
        wait(within(STATEMENT_TIME, async { request.await.map_err(|error| self.failure(&error)) }))
    }
}

impl Database for ClickHouse {
    fn quote(&self, name: &str) -> String {
        escaped(name, '`')
    }

    fn path(&self, table: &DestinationTable) -> String {
        format!("{}.{}", self.quote(&self.database), self.quote(&table.name))
    }

    fn column_type(&self, column: &Column) -> String {
        let plain = match column.kind {
            ColumnKind::Boolean => "Bool",
            ColumnKind::Integer => "Int64",
            ColumnKind::WideInteger => "Int256",
            ColumnKind::Float | ColumnKind::Decimal => "Float64",
            ColumnKind::Date => "Date32",
            ColumnKind::DateTime => "DateTime64(6, 'UTC')",
            _ => "String",
        };
        if column.is_nullable { format!("Nullable({plain})") } else { plain.into() }
    }

    fn shared_form(&self, kind: ColumnKind, cell: &str) -> Option<String> {
        match kind {
            ColumnKind::Date => Some(stored_date(cell).into()),
            ColumnKind::DateTime => stored_time(cell).map(|time| time.to_string()),
            _ => flowc_runtime::output::materialize::shared_form(kind, cell),
        }
    }

    fn execute(&mut self, sql: &str) -> Attempt<()> {
        self.ask(self.client.query_raw(sql).execute())
    }

    fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        let lines = self.ask(async {
            self.client.query_raw(sql).fetch_bytes("JSONCompactEachRow")?.collect().await
        })?;
        let rows =
            serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
        rows.map_err(|cause| Failure::Passing(format!("the answer cannot be read: {cause}")))
    }

    fn is_marked(&mut self, table: &DestinationTable) -> Attempt<Option<bool>> {
        let [database, name] = [&self.database, &table.name].map(|name| escaped(name, '\''));
        let found = self.query(&format!(
            "SELECT comment FROM system.tables WHERE database = {database} AND name = {name}"
        ))?;
        Ok(found.first().map(|row| row[0].starts_with(MARK)))
    }

    fn create(&mut self, table: &DestinationTable) -> Attempt<()> {
        let (path, key) = (self.path(table), self.key_of(table));
        let columns = list(table.columns.iter().map(|column| self.declaration(column)));
        let rest = match table.is_delta {
            true => format!(") ENGINE = MergeTree ORDER BY ({key}, {VERSION})"),
            false => format!(
                ", {VERSION} UInt64, {DELETED} UInt8) ENGINE = ReplacingMergeTree({VERSION}, \
                 {DELETED}) ORDER BY ({key})"
            ),
        };
        self.execute(&format!("DROP TABLE IF EXISTS {path} SYNC"))?;
        self.execute(&format!("CREATE TABLE {path} ({columns}{rest} COMMENT '{MARK}'"))
    }

    fn declaration(&self, column: &Column) -> String {
        format!("{} {}", self.quote(&column.name), self.column_type(column))
    }

    fn write(&mut self, table: &DestinationTable, rows: &[Row], version: u64) -> Attempt<()> {
        let mut lines = Vec::new();
        for row in rows {
            for (index, (column, cell)) in table.columns.iter().zip(&row.cells).enumerate() {
                lines.push(if index == 0 { b'[' } else { b',' });
                write_cell(&mut lines, column.kind, cell.as_deref());
            }
            lines.extend(
                if table.is_delta {
                    "]\n".into()
                } else {
                    format!(",{version},{}]\n", u8::from(row.is_gone))
                }
                .into_bytes(),
            );
        }
        let own = [VERSION, DELETED].into_iter().filter(|_| !table.is_delta);
        let names = list(
            table
                .columns
                .iter()
                .map(|column| column.name.as_str())
                .chain(own)
                .map(|name| self.quote(name)),
        );
        let sql = format!("INSERT INTO {} ({names}) FORMAT JSONCompactEachRow", self.path(table));
        // A replicated table would take a retry for a duplicate, even after its first try was deleted.
        let client = self.client.clone().with_setting("insert_deduplicate", "0");
        self.ask(async {
            let mut insert = client.insert_formatted_with(sql);
            insert.send(lines.into()).await?;
            insert.end().await
        })
    }

    fn begin(&mut self) -> Attempt<()> {
        Ok(())
    }

    fn commit(&mut self) -> Attempt<()> {
        Ok(())
    }

    fn alters_in_transactions(&self) -> bool {
        false
    }

    /// Each insert makes a part, which has to be merged.
    fn pace(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn rows_of(&self, table: &DestinationTable) -> String {
        format!("{} FINAL", self.path(table))
    }

    fn begin_replacing(&mut self, _: &DestinationTable) -> Attempt<()> {
        Ok(())
    }

    fn end_replacing(&mut self, table: &DestinationTable, version: u64) -> Attempt<()> {
        let (path, key) = (self.path(table), self.key_of(table));
        self.execute(&format!(
            "INSERT INTO {path} ({key}, {VERSION}, {DELETED}) SELECT {key}, {version}, 1 FROM \
             {path} FINAL WHERE {VERSION} < {version}"
        ))
    }

    fn last_version(&mut self, table: &DestinationTable) -> Attempt<Option<u64>> {
        let found =
            self.query(&format!("SELECT toString(max({VERSION})) FROM {}", self.path(table)))?;
        Ok(found.first().and_then(|row| row[0].parse().ok()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_native_port_stands_for_its_http_port() {
        let url = |port, sslmode| {
            http_url(&Config { host: "h".into(), port, sslmode, ..Config::default() })
        };
        assert_eq!(url(Some(9000), None), "http://h:8123");
        assert_eq!(url(Some(9440), None), "https://h:8443");
        assert_eq!(url(None, None), "https://h:8443");
        assert_eq!(url(None, Some(SslMode::Disable)), "http://h:8123");
        assert_eq!(url(Some(9000), Some(SslMode::Require)), "https://h:8123");
        assert_eq!(url(Some(7000), None), "https://h:7000");
    }
}
