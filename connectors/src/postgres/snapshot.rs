//! Reads tables as they were at one position of the log, which the stream then has to reach.

use flowc_runtime::clock::{self, Clock};
use flowc_runtime::error::Error;
use flowc_runtime::live::{Link, Transaction};
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::watch::Attempt;
use futures_util::TryStreamExt;
use pgwire_replication::ReplicationClient;
use tokio_postgres::SimpleQueryMessage;

use super::connection::Connection;
use super::documents::{Cell, Documents, Position};
use super::slot::{fresh_name, parse_lsn};
use super::types::Types;
use super::{literal, quote, tables};
use crate::{CONNECT_TIME, Login, within};

pub struct Snapshot {
    /// It has just the transactions that were committed before this.
    pub lsn: u64,
    pub time: Clock,
    pub rows: Transaction,
    /// For the checkpoint: each collection that it has, and its table as it was.
    pub tables: Vec<(String, String)>,
}

/// What a checkpoint remembers of a table. It is read again when this changes.
pub fn version(binding: &CapturedTable, table: &tables::SourceTable) -> String {
    format!("{}:{}", binding.backfill, table.signature)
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

pub async fn take(login: &Login, bindings: &[CapturedTable], link: &Link) -> Attempt<Snapshot> {
    let connection = Connection::open(login).await?;
    let mut exporter = ReplicationClient::connect_gated(login.replication("", ""))
        .await
        .map_err(|error| login.stream_failure(&error))?;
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

    let (types, tables) =
        (Types::load(&connection).await?, tables::bound(&connection, bindings).await?);
    let mut snapshot =
        Snapshot { lsn, time: clock::wall(), rows: link.begin(), tables: Vec::new() };
    for (binding, table) in bindings.iter().zip(&tables) {
        snapshot.tables.push((binding.collection.clone(), version(binding, table)));
        if binding.skips_snapshot {
            continue;
        }
        let columns =
            table.columns.iter().map(|column| (column.name.clone(), types.kind(column.type_oid)));
        let mut documents = Documents::new(link.pipeline(), binding, columns);
        let names = |names: &mut dyn Iterator<Item = &String>| {
            names.map(|name| quote(name)).collect::<Vec<_>>().join(", ")
        };
        // The order of rows can show in a result, so it should not be left to chance.
        let order = if table.primary_key.is_empty() {
            String::new()
        } else {
            format!(" ORDER BY {}", names(&mut table.primary_key.iter()))
        };
        let only = if table.is_partitioned { "" } else { "ONLY " };
        let sql = format!(
            "SELECT {} FROM {only}{}{order}",
            names(&mut table.columns.iter().map(|column| &column.name)),
            table.path()
        );

        let failure = |error| login.sql_failure(&error);
        let mut messages =
            std::pin::pin!(connection.client.simple_query_raw(&sql).await.map_err(failure)?);
        let mut position = Position { loc: [-1, 0, lsn.cast_signed()], transaction: None };
        documents.begin_table(&mut snapshot.rows)?;
        while let Some(message) = messages.try_next().await.map_err(failure)? {
            let SimpleQueryMessage::Row(row) = message else { continue };
            if link.is_closed() {
                return Err(Error::OutputClosed.into());
            }
            let cells: Vec<_> = (0..row.len())
                .map(|index| row.get(index).map_or(Cell::Null, |text| Cell::Text(text.into())))
                .collect();
            documents.insert(&mut snapshot.rows, &cells, position)?;
            position.loc[1] += 1;
        }
        documents.end_table(&mut snapshot.rows, position)?;
    }
    Ok(snapshot)
}
