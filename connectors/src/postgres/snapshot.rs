//! Reads tables as they were at one position of the log, which the stream then has to reach.

use flowc_runtime::error::Error;
use flowc_runtime::input::live::{Link, Transaction, key_is_not_unique};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock::{self, Clock};
use flowc_runtime::spec::task::CapturedTable;
use futures_util::TryStreamExt;
use pgwire_replication::ReplicationClient;
use tokio_postgres::SimpleQueryMessage;

use super::checkpoint::{Seen, version};
use super::checks::target;
use super::connection::Connection;
use super::documents::{Cell, Documents, Position};
use super::slot::{fresh_name, parse_lsn};
use super::tables::{self, SourceTable, key_fields};
use super::types::Types;
use super::{literal, quote};
use crate::{CONNECT_TIME, Login, within};

/// A table that is to be read.
pub struct Reading {
    pub binding: CapturedTable,
    pub table: SourceTable,
    /// Only these of its partitions are read, and their rows are added to the others'.
    pub partitions: Option<Vec<u32>>,
}

pub struct Snapshot {
    /// It has just the transactions that were committed before this.
    pub lsn: u64,
    pub time: Clock,
    pub rows: Transaction,
    /// For the checkpoint: each collection that it has, with its table's version and details.
    pub tables: Vec<(String, String, Seen)>,
}

/// Makes a slot on the connection of `client`. Gives its first position, and the name of its snapshot.
pub async fn create_slot(
    client: &mut ReplicationClient,
    login: &Login,
    name: &str,
    options: &str,
) -> Attempt<(u64, String)> {
    let rows =
        client.simple_query(&format!("CREATE_REPLICATION_SLOT {} {options}", quote(name))).await;
    let row = rows.map_err(|error| login.stream_failure(&error))?.concat();
    let text = |index: usize| {
        String::from_utf8_lossy(row.get(index).and_then(Option::as_deref).unwrap_or_default())
    };
    Ok((parse_lsn(&text(1))?, text(2).into()))
}

pub async fn take(
    login: &Login,
    publication: &str,
    readings: &[Reading],
    link: &Link,
) -> Attempt<Snapshot> {
    let connection = Connection::open(login).await?;
    let exporter = ReplicationClient::connect_gated(login.replication("", "")).await;
    let mut exporter = exporter.map_err(|error| login.stream_failure(&error))?;
    let (lsn, name) = create_slot(
        &mut exporter,
        login,
        &fresh_name(),
        "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
    )
    .await?;
    // A policy that hides rows is then an error, since the stream would not hide them.
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; SET LOCAL row_security = off",
        literal(&name)
    );
    within(CONNECT_TIME, connection.query(&begin)).await?;
    drop(exporter);
    hold_still(&connection, publication, readings).await?;

    let types = Types::load(&connection).await?;
    let mut snapshot =
        Snapshot { lsn, time: clock::wall(), rows: link.begin(), tables: Vec::new() };
    for reading @ Reading { binding, table, .. } in readings {
        let version = version(binding, target(link, binding), table);
        snapshot.tables.push((binding.collection.clone(), version, Seen::of(binding, table)));
        if !binding.skips_snapshot {
            refuse_duplicates(&connection, reading, link).await?;
            read(&connection, reading, &types, link, &mut snapshot).await?;
        }
    }
    Ok(snapshot)
}

/// Keeps the tables from being altered, and fails for now if one has been since it was looked at. A
/// table that is rewritten or truncated after a snapshot is taken looks empty in that snapshot.
async fn hold_still(
    connection: &Connection,
    publication: &str,
    readings: &[Reading],
) -> Attempt<()> {
    let altered = || Failure::Passing("a table was altered just as it was to be read".into());
    let bindings: Vec<_> = readings.iter().map(|reading| reading.binding.clone()).collect();
    // Waiting for one table while holding another could deadlock a statement of the source's.
    let paths: Vec<_> = readings.iter().map(|reading| whole(&reading.table)).collect();
    let locked = connection
        .client
        .batch_execute(&format!("LOCK TABLE {} IN ACCESS SHARE MODE NOWAIT", paths.join(", ")))
        .await;
    locked.map_err(|error| match error.code().map(|code| code.code()) {
        Some("42P01" | "3F000") => altered(),
        _ => connection.login.sql_failure(&error),
    })?;
    for observer in [connection, &Connection::open(&connection.login).await?] {
        if !tables::bound(observer, &bindings, publication)
            .await?
            .iter()
            .eq(readings.iter().map(|reading| &reading.table))
        {
            return Err(altered());
        }
    }
    Ok(())
}

/// The table with its partitions, but without tables that inherit from it.
fn whole(table: &SourceTable) -> String {
    format!("{}{}", if table.is_partitioned { "" } else { "ONLY " }, table.path())
}

fn quoted<'n>(names: impl IntoIterator<Item = &'n String>) -> String {
    names.into_iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ")
}

async fn refuse_duplicates(
    connection: &Connection,
    Reading { binding, table, .. }: &Reading,
    link: &Link,
) -> Attempt<()> {
    let target = target(link, binding);
    let columns = key_fields(target).into_iter().filter_map(|field| table.column(field));
    let key: Vec<_> = columns.map(|column| format!("{}::text", quote(&column.name))).collect();
    if key.is_empty() || !table.constraints_on(target).is_empty() {
        return Ok(());
    }
    let key = key.join(", ");
    let sql = format!(
        "SELECT json_build_array({key}) FROM {} GROUP BY {key} HAVING count(*) > 1 LIMIT 1",
        whole(table)
    );
    connection
        .value(&sql)
        .await?
        .map_or(Ok(()), |key| Err(key_is_not_unique(&target.name, key).into()))
}

async fn read(
    connection: &Connection,
    Reading { binding, table, partitions }: &Reading,
    types: &Types,
    link: &Link,
    snapshot: &mut Snapshot,
) -> Attempt<()> {
    let columns: Vec<_> = table
        .columns
        .iter()
        .map(|column| (column.name.as_str(), types.kind(column.type_oid)))
        .collect();
    let mut documents = Documents::new(link, binding, &columns);
    let mut sql = format!(
        "SELECT {} FROM {}",
        quoted(table.columns.iter().map(|column| &column.name)),
        whole(table)
    );
    if let Some(oids) = partitions {
        sql += &format!(" WHERE tableoid = ANY (ARRAY{oids:?}::oid[])");
    }
    // The order of rows can show in a result, so it should not be left to chance.
    if !table.primary_key().is_empty() {
        sql += &format!(" ORDER BY {}", quoted(table.primary_key()));
    }

    let failure = |error| connection.login.sql_failure(&error);
    let mut messages =
        std::pin::pin!(connection.client.simple_query_raw(&sql).await.map_err(failure)?);
    let mut position = Position { loc: [-1, 0, snapshot.lsn.cast_signed()], transaction: None };
    documents.begin_table(&mut snapshot.rows)?;
    while let Some(message) = messages.try_next().await.map_err(failure)? {
        let SimpleQueryMessage::Row(row) = message else { continue };
        if link.is_closed() {
            return Err(Error::OutputClosed.into());
        }
        let cells = documents
            .row(|index| row.get(index).map_or(Cell::Null, |text| Cell::Text(text.into())));
        documents.insert(&mut snapshot.rows, &cells, position)?;
        position.loc[1] += 1;
    }
    Ok(documents.end_table(&mut snapshot.rows, position)?)
}
