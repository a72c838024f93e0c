//! ClickHouse as a destination, over HTTP.
//!
//! It has no transactions. Every row has a version, and a deletion is a row with a flag, so a write
//! may be repeated, and `FINAL` gives the present rows.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use clickhouse::Client;
use clickhouse::error::Error as ClientError;
use flowc_runtime::error::Error;
use flowc_runtime::json;
use flowc_runtime::output::materialize::{Database, MARK, Row, VERSION, list};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock;
use flowc_runtime::spec::task::{Column, ColumnKind, DestinationTable};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

use crate::servers::config::{Config, SslMode};
use crate::servers::{CONNECT_TIME, Login, STATEMENT_TIME, wait, with_causes, within};

/// The column that marks a deletion, as Estuary names it.
const DELETED: &str = "_is_deleted";
/// The deletion column's name in tables of the first release, and where a field already has the
/// usual name.
const OWN_DELETED: &str = "flowc_deleted";
/// With these settings, ClickHouse removes the deleted rows of a part that has been left alone for
/// a week.
const CLEANUP: &str = "SETTINGS allow_experimental_replacing_merge_with_cleanup = 1, \
    min_age_to_force_merge_seconds = 604800, min_age_to_force_merge_on_partition_only = 1, \
    enable_replacing_merge_with_cleanup_for_min_age_to_force_merge = 1";
/// The codes of timeouts, of lost replicas, keepers and storage, and of a server that is too busy.
const TRANSIENT: [u32; 29] = [
    3, 32, 159, 202, 203, 209, 210, 225, 236, 241, 242, 243, 244, 252, 279, 285, 286, 289, 319,
    394, 425, 439, 473, 499, 517, 667, 745, 999, 1000,
];

struct ClickHouse {
    client: Client,
    database: String,
    advice: String,
    /// By table, the name of the column that marks its deletions.
    markers: BTreeMap<String, &'static str>,
}

/// The URL of the HTTP interface. A spec gives the port of the native protocol, which is
/// translated.
fn http_url(config: &Config) -> String {
    let host = config.host.trim_matches(['[', ']']);
    let is_local =
        host == "localhost" || host.parse().is_ok_and(|host: std::net::IpAddr| host.is_loopback());
    let is_plain_port = matches!(config.port, Some(9000 | 8123));
    let is_plain = match config.sslmode {
        Some(SslMode::Disable) => true,
        Some(SslMode::Prefer) => is_plain_port,
        // A password crosses a network in the clear only if the spec says so.
        None => is_plain_port && is_local,
        Some(_) => false,
    };
    let port = match config.port.unwrap_or(if is_plain { 9000 } else { 9440 }) {
        9000 => 8123,
        9440 => 8443,
        other => other,
    };
    format!("http{}://{}:{port}", if is_plain { "" } else { "s" }, config.host)
}

/// The system's authorities are looked for only if the `url` needs them.
fn client_for(url: &str) -> Result<Client, Error> {
    let (mut tcp, mut pool) = (HttpConnector::new(), legacy::Client::builder(TokioExecutor::new()));
    tcp.set_keepalive(Some(Duration::from_secs(60)));
    // The server closes a connection that has been idle for a little longer.
    pool.pool_idle_timeout(Duration::from_secs(2));
    if !url.starts_with("https:") {
        return Ok(Client::with_http_client(pool.build(tcp)));
    }
    let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(rustls::crypto::aws_lc_rs::default_provider()).map_err(|cause| {
        Error::new(format!("TLS needs the certificates of authorities: {cause}"))
            .hint("install the system's, such as `ca-certificates`, or name a file of them in SSL_CERT_FILE")
    })?;
    tcp.enforce_http(false);
    Ok(Client::with_http_client(pool.build(tls.https_only().enable_http1().wrap_connector(tcp))))
}

pub fn connect(login: &Login) -> Attempt<Box<dyn Database>> {
    let (config, database) = (&login.config, login.config.database.as_deref().unwrap_or("default"));
    let url = login.overrides.url.clone().unwrap_or_else(|| http_url(config));
    let client = wait(async { Ok(client_for(&url)?) })?
        .with_url(&url)
        .with_user(config.user.as_deref().unwrap_or("default"))
        .with_password(&login.secret)
        .with_setting("wait_end_of_query", "1")
        .with_setting("async_insert", "0")
        // Otherwise a replica may answer without the latest inserts.
        .with_setting("select_sequential_consistency", "1")
        .with_setting("date_time_input_format", "best_effort");
    let connection = ClickHouse {
        client,
        database: database.into(),
        advice: login.advice(),
        markers: BTreeMap::new(),
    };
    let greeting = async {
        connection
            .client
            .query_raw("SELECT 1")
            .execute()
            .await
            .map_err(|error| connection.failure(&error))
    };
    wait(within(CONNECT_TIME, greeting)).map_err(|failure| match failure {
        Failure::Transient(cause) => Failure::Transient(format!("{url}: {cause}")),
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
            None => Failure::Transient(message),
            Some(code) if TRANSIENT.contains(&code) => Failure::Transient(message),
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

    fn marker_of(&mut self, table: &DestinationTable) -> Attempt<&'static str> {
        if let Some(marker) = self.markers.get(&table.name) {
            return Ok(marker);
        }
        let [database, name] = [&self.database, &table.name].map(|name| escaped(name, '\''));
        let own = self.query(&format!(
            "SELECT name FROM system.columns WHERE database = {database} AND table = {name} AND name = '{OWN_DELETED}'"
        ))?;
        Ok(self.markers.entry(table.name.clone()).or_insert(if own.is_empty() {
            DELETED
        } else {
            OWN_DELETED
        }))
    }

    /// A row and its deletion, which has only a key, have to fall in one partition.
    fn check_partitioning(&mut self, table: &DestinationTable, expression: &str) -> Attempt<()> {
        let usable = table.columns.iter().filter(|column| column.is_key || table.is_delta);
        let usable = list(usable.map(|column| {
            format!(
                "defaultValueOfTypeName({}) AS {}",
                escaped(&self.column_type(column), '\''),
                self.quote(&column.name)
            )
        }));
        let tried = self.query(&format!(
            "SELECT toString(tuple({expression}\n)) FROM (SELECT {usable}) LIMIT 0"
        ));
        tried.map(drop).map_err(|failure| match failure {
            Failure::Final(error) => error
                .at(format_args!("`partition_by` of the table `{}`", table.name))
                .hint("unless the binding has `delta_updates`, it may use only the key, or a row would outlive its deletion")
                .into(),
            transient => transient,
        })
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
        rows.map_err(|cause| Failure::Transient(format!("the answer cannot be read: {cause}")))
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
        let mut partitioning = String::new();
        if let Some(expression) = &table.partition_by {
            self.check_partitioning(table, expression)?;
            partitioning = format!("PARTITION BY ({expression}\n)");
        }
        let marker = if table.columns.iter().any(|column| column.name == DELETED) {
            OWN_DELETED
        } else {
            DELETED
        };
        let (rest, settings) = match table.is_delta {
            true => (
                format!(") ENGINE = MergeTree ORDER BY ({key}, {VERSION})"),
                "SETTINGS allow_nullable_key = 1",
            ),
            false => (
                format!(
                    ", {VERSION} UInt64, {marker} UInt8) ENGINE = ReplacingMergeTree({VERSION}, {marker}) ORDER BY ({key})"
                ),
                CLEANUP,
            ),
        };
        self.execute(&format!("DROP TABLE IF EXISTS {path} SYNC"))?;
        self.markers.insert(table.name.clone(), marker);
        let with = |settings| {
            format!(
                "CREATE TABLE {path} ({columns}{rest} {partitioning} {settings} COMMENT '{MARK}'"
            )
        };
        match self.execute(&with(settings)) {
            // A server before 25.3 cannot clean up by itself, and a hosted one may not be told to.
            Err(Failure::Final(error))
                if ["UNKNOWN_SETTING", "SETTING_CONSTRAINT_VIOLATION"]
                    .iter()
                    .any(|code| error.to_string().contains(code)) =>
            {
                self.execute(&with(""))
            }
            outcome => outcome,
        }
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
        let own = if table.is_delta { Vec::new() } else { vec![VERSION, self.marker_of(table)?] };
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
        // Newer servers cannot be told not to, so each insert has a token of its own.
        let token = format!("{version}-{:x}", RandomState::new().hash_one(clock::wall()));
        let client = self.client.clone().with_setting("insert_deduplication_token", token);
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
        let marker = self.marker_of(table)?;
        // No row has the version before this one. So a deletion outranks every old row, and loses
        // to a new one, even if the replica that is read has not had that yet.
        self.execute(&format!(
            "INSERT INTO {path} ({key}, {VERSION}, {marker}) SELECT {key}, {version} - 1, 1 FROM \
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
        assert_eq!(url(Some(9000), None), "https://h:8123");
        assert_eq!(url(Some(9000), Some(SslMode::Prefer)), "http://h:8123");
        let local = Config { host: "127.0.0.1".into(), port: Some(9000), ..Config::default() };
        assert_eq!(http_url(&local), "http://127.0.0.1:8123");
        assert_eq!(url(Some(9440), None), "https://h:8443");
        assert_eq!(url(None, None), "https://h:8443");
        assert_eq!(url(None, Some(SslMode::Disable)), "http://h:8123");
        assert_eq!(url(Some(9000), Some(SslMode::Require)), "https://h:8123");
        assert_eq!(url(Some(7000), None), "https://h:7000");
    }
}
