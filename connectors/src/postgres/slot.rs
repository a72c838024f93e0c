//! A capture's slot and publication, and its checkpoint.
//!
//! Invariant: flowc reads or drops a slot only if its own state named the slot before it existed.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use flowc_runtime::error::Error;
use flowc_runtime::live::Link;
use flowc_runtime::watch::Attempt;
use pgwire_replication::Lsn;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::connection::Connection;
use super::tables::SourceTable;
use super::{literal, quote};

/// This is stored in the state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub slot: String,
    pub publication: String,
    /// Every transaction that ends at or before this has been sent. `None` until the slot exists.
    pub lsn: Option<u64>,
    /// By collection, the tables that have been read, each as it was then.
    pub tables: BTreeMap<String, String>,
}

pub fn parse_lsn(text: &str) -> Attempt<u64> {
    Ok(Lsn::parse(text)
        .map_err(|cause| Error::new(format!("the server gave no position in its log: {cause}")))?
        .as_u64())
}

/// How far the slot may be acknowledged.
pub fn durable_lsn(link: &Link) -> Lsn {
    Lsn::from_u64(link.durable()["lsn"].as_u64().unwrap_or(0))
}

/// A name that no one else has.
pub fn fresh_name() -> String {
    format!("flowc_{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}

pub async fn check_server(connection: &Connection) -> Attempt<()> {
    let settings = connection.query("SELECT current_setting('wal_level'), current_setting('server_version_num')::int >= 130000").await?.concat();
    match (settings[0].as_str(), settings[1].as_str()) {
        (_, "f") => Err(Error::new("a capture needs PostgreSQL 13 or later").into()),
        ("logical", _) => Ok(()),
        (level, _) => {
            Err(Error::new(format!("`wal_level` is `{level}`, but a capture needs `logical`"))
                .hint("run `ALTER SYSTEM SET wal_level = logical`, and restart the server")
                .into())
        }
    }
}

/// A position after everything that has been committed, which the stream is sure to pass.
pub async fn present(connection: &Connection) -> Attempt<u64> {
    // Taking a transaction number puts a commit in the log after that position.
    const SQL: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() WHEN txid_current() > 0 THEN pg_current_wal_insert_lsn() END";
    parse_lsn(&connection.value(SQL).await?.unwrap_or_default())
}

/// How far `slot` has been acknowledged: `None` if it does not exist, and `Some(None)` if it is of no use.
pub async fn confirmed(connection: &Connection, slot: &str) -> Attempt<Option<Option<u64>>> {
    let usable = "database = current_database() AND wal_status IS DISTINCT FROM 'lost'";
    let sql = format!(
        "SELECT CASE WHEN {usable} THEN confirmed_flush_lsn END FROM pg_replication_slots WHERE slot_name = {}",
        literal(slot)
    );
    Ok(connection.value(&sql).await?.map(|lsn| parse_lsn(&lsn).ok()))
}

/// The tables of which `publication` does not send every change, or `None` if it does not exist.
async fn unpublished<'t>(
    connection: &Connection,
    publication: &str,
    tables: &'t [SourceTable],
) -> Attempt<Option<Vec<&'t SourceTable>>> {
    let name = literal(publication);
    let all = format!(
        "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate FROM pg_publication WHERE pubname = {name}"
    );
    let Some(sends_all) = connection.value(&all).await? else { return Ok(None) };
    // Only newer servers have row filters and column lists.
    let whole = format!(
        "SELECT schemaname, tablename FROM pg_publication_tables AS t WHERE pubname = {name} AND NOT EXISTS (
            SELECT FROM pg_publication_rel AS r JOIN pg_publication AS p ON p.oid = r.prpubid JOIN pg_class AS c ON c.oid = r.prrelid
            WHERE p.pubname = t.pubname AND c.relname = t.tablename AND c.relnamespace = quote_ident(t.schemaname)::regnamespace
                AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)"
    );
    let listed = if sends_all == "t" { connection.query(&whole).await? } else { Vec::new() };
    Ok(Some(
        tables
            .iter()
            .filter(|table| {
                !listed.iter().any(|row| (&row[0], &row[1]) == (&table.schema, &table.name))
            })
            .collect(),
    ))
}

impl Checkpoint {
    /// Starts a checkpoint that has a slot's name, but no slot yet.
    pub async fn claim(
        connection: &Connection,
        capture: &str,
        tables: &[SourceTable],
        link: &Link,
    ) -> Attempt<Checkpoint> {
        let login = &connection.login;
        let slot = login.overrides.slot.clone().unwrap_or_else(fresh_name);
        if confirmed(connection, &slot).await?.is_some() {
            return Err(Error::new(format!(
                "the slot `{slot}` exists, and this state did not create it"
            ))
            .hint("someone else may be reading it: name another in flowc.toml, or none")
            .into());
        }
        // Any number of slots can read one publication.
        let theirs = login.config.publication.as_deref().unwrap_or("flow_publication");
        let publication = match unpublished(connection, theirs, tables).await? {
            Some(missing) if missing.is_empty() => theirs.into(),
            _ => format!(
                "flowc_{}",
                capture.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
            )
            .chars()
            .take(63)
            .collect(),
        };
        let checkpoint = Checkpoint { slot, publication, ..Checkpoint::default() };
        checkpoint.publish(connection, tables).await?;
        link.remember(json!(checkpoint))?;
        Ok(checkpoint)
    }

    /// Makes sure that the publication has `tables`. Only flowc's own is changed.
    pub async fn publish(&self, connection: &Connection, tables: &[SourceTable]) -> Attempt<()> {
        let (name, missing) =
            (quote(&self.publication), unpublished(connection, &self.publication, tables).await?);
        let added = missing.clone().unwrap_or_else(|| tables.iter().collect());
        if added.is_empty() {
            return Ok(());
        } else if let Some(table) = added.iter().find(|table| table.identity.is_empty()) {
            return Err(Error::new(format!("{} has no replica identity, so publishing it would make its updates and deletes fail", table.path()))
                .hint(format!("give it a primary key, or run `ALTER TABLE {} REPLICA IDENTITY FULL`", table.path())).into());
        }
        let listed = added
            .iter()
            .map(|table| format!("ONLY {}", table.path()))
            .collect::<Vec<_>>()
            .join(", ");
        let sql = match missing {
            None => format!(
                "CREATE PUBLICATION {name} FOR TABLE {listed} WITH (publish_via_partition_root)"
            ),
            Some(_) => format!("ALTER PUBLICATION {name} ADD TABLE {listed}"),
        };
        let lacking = |cause: &str| {
            Error::new(format!("the publication {name} lacks {}: {cause}", added[0].path()))
                .hint(format!("as the tables' owner, run `{sql}`"))
        };
        if !self.publication.starts_with("flowc_") {
            return Err(
                lacking("flowc does not change a publication that it did not create").into()
            );
        }
        connection.client.batch_execute(&sql).await.map_err(|error| match error.as_db_error() {
            Some(refusal) if refusal.code().code().starts_with("42") => {
                lacking(refusal.message()).into()
            }
            _ => connection.login.sql_failure(&error),
        })
    }

    /// Why the stream cannot go on from here, if it cannot.
    pub async fn gap(&self, connection: &Connection) -> Attempt<Option<&'static str>> {
        let Some(lsn) = self.lsn else { return Ok(None) };
        let has_publication = unpublished(connection, &self.publication, &[]).await?.is_some();
        Ok(match confirmed(connection, &self.slot).await? {
            None => Some("no longer exists"),
            Some(None) => Some("has lost the changes that it held"),
            Some(Some(confirmed)) if confirmed > lsn => {
                Some("has been read further than this state goes")
            }
            _ if !has_publication => Some("has lost its publication"),
            _ if present(connection).await? < lsn => {
                Some("is on a server that has gone back in time")
            }
            _ => None,
        })
    }
}
