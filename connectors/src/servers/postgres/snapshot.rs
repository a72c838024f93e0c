//! Reads tables as they were at one position of the log, which the stream then has to reach.

use flowc_runtime::input::live::{Link, Transaction, key_is_not_unique};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock::{self, Clock};
use flowc_runtime::spec::task::CapturedTable;
use pgwire_replication::ReplicationClient;

use super::checkpoint::{Seen, version};
use super::checks::target;
use super::connection::Connection;
use super::pieces::{Pieces, Reader};
use super::slot::{fresh_name, parse_lsn};
use super::tables::{self, SourceTable, key_fields};
use super::types::Types;
use super::{literal, quote};
use crate::servers::{CONNECT_TIME, Login, within};

/// The most connections on which a snapshot is read.
const MOST_READERS: usize = 8;

/// A table that is to be read.
pub struct Reading {
    pub binding: CapturedTable,
    pub table: SourceTable,
    /// Only these of its partitions are read, and their rows are added to the others'.
    pub partitions: Option<Vec<u32>>,
}

pub struct Snapshot {
    /// The snapshot holds exactly the transactions that were committed before this position.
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
    let mut exporter = login.replicate(("", ""), |config| config).await?;
    // The cluster and its timeline. Saved rows say nothing of another's.
    let system = exporter.simple_query("IDENTIFY_SYSTEM").await;
    let system = system.map_err(|error| login.stream_failure(&error))?.concat();
    let server = format!("{:?}", system.get(..2));
    let (lsn, name) = create_slot(
        &mut exporter,
        login,
        &fresh_name(),
        "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
    )
    .await?;
    join(&connection, &name).await?;
    drop(exporter);
    hold_still(&connection, publication, readings).await?;

    let mut connections = vec![connection];
    let types = Types::load(&connections[0]).await?;
    let mut snapshot =
        Snapshot { lsn, time: clock::wall(), rows: link.begin(), tables: Vec::new() };
    for reading @ Reading { binding, table, .. } in readings {
        let version = version(binding, target(link, binding), table);
        snapshot.tables.push((
            binding.collection.clone(),
            version.clone(),
            Seen::of(binding, table),
        ));
        if !binding.skips_snapshot {
            refuse_duplicates(&connections[0], reading, link).await?;
            let pieces = Pieces::plan(&connections[0], reading, (&server, &version), link).await?;
            let wanted = pieces.count().min(link.workers()).min(MOST_READERS);
            // A server that has no connection to spare is read on those that it has given.
            while connections.len() < wanted
                && let Ok(another) = join_with(&connections[0], readings).await
            {
                connections.push(another);
            }
            Reader { pieces, reading, types: &types, link, lsn }
                .read(&connections, &mut snapshot.rows)?;
        }
    }
    Ok(snapshot)
}

/// Has `connection` see the database as the snapshot of this `name` does.
async fn join(connection: &Connection, name: &str) -> Attempt<()> {
    // A policy that hides rows is then an error, since the stream would not hide them.
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; SET LOCAL row_security = off",
        literal(name)
    );
    within(CONNECT_TIME, connection.query(&begin)).await.map(drop)
}

/// Another connection that sees what `first` does.
async fn join_with(first: &Connection, readings: &[Reading]) -> Attempt<Connection> {
    let another = Connection::open(&first.login).await?;
    join(&another, &first.value("SELECT pg_export_snapshot()").await?.unwrap_or_default()).await?;
    another.query(&locking(readings)).await.map(|_| another)
}

/// The statement that locks the tables. It does not wait, since waiting for one lock while holding
/// another could deadlock with the source's own statements.
fn locking(readings: &[Reading]) -> String {
    let paths: Vec<_> = readings.iter().map(|reading| whole(&reading.table)).collect();
    format!("LOCK TABLE {} IN ACCESS SHARE MODE NOWAIT", paths.join(", "))
}

/// Keeps the tables from being altered, and fails for now if one has been since it was looked at. A
/// table that is rewritten or truncated after a snapshot is taken looks empty in that snapshot.
async fn hold_still(
    connection: &Connection,
    publication: &str,
    readings: &[Reading],
) -> Attempt<()> {
    let altered = || Failure::Transient("a table was altered just as it was to be read".into());
    let bindings: Vec<_> = readings.iter().map(|reading| reading.binding.clone()).collect();
    let locked = connection.client.batch_execute(&locking(readings)).await;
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
pub fn whole(table: &SourceTable) -> String {
    format!("{}{}", if table.is_partitioned { "" } else { "ONLY " }, table.path())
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
