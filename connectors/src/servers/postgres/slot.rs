//! A capture's replication slot.
//!
//! Invariant: flowc reads or drops a slot only if its own state named the slot before it existed.

use std::hash::{BuildHasher, RandomState};

use flowc_runtime::error::Error;
use flowc_runtime::input::live::Link;
use flowc_runtime::run::watch::Attempt;
use pgwire_replication::Lsn;

use super::checkpoint::Checkpoint;
use super::connection::Connection;
use super::{literal, publication, quote};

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
    // Amazon RDS and Aurora let nobody change the server's settings or a role's attributes.
    const SQL: &str = "SELECT current_setting('wal_level'), current_setting('server_version_num')::int >= 130000, \
        (SELECT pg_has_role(oid, 'USAGE') FROM pg_roles WHERE rolname = 'rds_replication'), \
        (SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user)";
    let found = connection.query(SQL).await?.concat();
    let [level, is_recent, has_rds_role, may_replicate] =
        [0, 1, 2, 3].map(|column| found[column].as_str());
    let user = quote(connection.login.user());
    let error = match (level, is_recent, has_rds_role, may_replicate) {
        (_, "f", ..) => Error::new("a capture needs PostgreSQL 13 or later"),
        ("logical", _, "f", "f") => {
            Error::new(format!("{user} may not replicate")).hint(format!("run `GRANT rds_replication TO {user}`"))
        }
        ("logical", ..) => return Ok(()),
        _ => Error::new(format!("`wal_level` is `{level}`, but a capture needs `logical`")).hint(match has_rds_role {
            "" => "run `ALTER SYSTEM SET wal_level = logical`, and restart the server",
            _ => "set `rds.logical_replication` to 1 in the parameter group, and reboot the instance",
        }),
    };
    Err(error.into())
}

/// A position after everything that has been committed, which the stream is sure to pass.
pub async fn present(connection: &Connection) -> Attempt<u64> {
    // Taking a transaction number puts a commit in the log after that position.
    const SQL: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() WHEN \
        txid_current() > 0 THEN pg_current_wal_insert_lsn() END";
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

/// Drops `slot`, and says whether it existed.
pub async fn remove(connection: &Connection, slot: &str) -> Attempt<bool> {
    let sql = format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = {}",
        literal(slot)
    );
    Ok(!connection.query(&sql).await?.is_empty())
}

/// The name for a slot that does not exist yet.
pub async fn claim_name(connection: &Connection) -> Attempt<String> {
    let slot = connection.login.overrides.slot.clone().unwrap_or_else(fresh_name);
    if confirmed(connection, &slot).await?.is_some() {
        return Err(Error::new(format!(
            "the slot `{slot}` exists, and this state did not create it"
        ))
        .hint("someone else may be reading it: name another in flowc.toml, or none")
        .into());
    }
    Ok(slot)
}

/// Why the stream cannot go on from `checkpoint`, if it cannot.
pub async fn gap(
    connection: &Connection,
    checkpoint: &Checkpoint,
) -> Attempt<Option<&'static str>> {
    let Some(lsn) = checkpoint.lsn else { return Ok(None) };
    let has_publication = publication::exists(connection, &checkpoint.publication).await?;
    Ok(match confirmed(connection, &checkpoint.slot).await? {
        None => Some("no longer exists"),
        Some(None) => Some("has lost the changes that it held"),
        Some(Some(confirmed)) if confirmed > lsn => {
            Some("has been read further than this state goes")
        }
        _ if !has_publication => Some("has lost its publication"),
        _ if present(connection).await? < lsn => Some("is on a server that has gone back in time"),
        _ => None,
    })
}
