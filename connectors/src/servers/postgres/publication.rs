//! Chooses a capture's publication, and keeps flowc's own in order.
//!
//! PostgreSQL refuses the updates and deletes of a published table that has no replica identity.
//! Invariant: flowc publishes no such table, and no table whose future partitions would be such.

use flowc_runtime::error::{Error, tell};
use flowc_runtime::run::watch::Attempt;
use flowc_runtime::spec::task::CapturedTable;

use super::checkpoint::RECAPTURE;
use super::checks::make_identity_full;
use super::connection::Connection;
use super::tables::{self, Relation, SourceTable};
use super::{literal, quote};

/// The publication that flowc makes for a capture.
pub fn own_name(capture: &str) -> String {
    let plain = capture.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("flowc_{plain}").chars().take(63).collect()
}

fn is_own(publication: &str) -> bool {
    publication.starts_with("flowc_")
}

pub async fn exists(connection: &Connection, publication: &str) -> Attempt<bool> {
    let sql = format!("SELECT 1 FROM pg_publication WHERE pubname = {}", literal(publication));
    Ok(connection.value(&sql).await?.is_some())
}

/// Whether `publication` sends every change of every bound table, or is flowc's to change.
pub async fn serves(
    connection: &Connection,
    bindings: &[CapturedTable],
    publication: &str,
) -> Attempt<bool> {
    let tables = tables::bound(connection, bindings, publication).await?;
    let covers_all = tables.iter().all(|table| table.coverage().is_some());
    Ok(is_own(publication) || covers_all && exists(connection, publication).await?)
}

/// The user's publication if it serves, since any number of slots can read one, and else flowc's own.
pub async fn choose(
    connection: &Connection,
    capture: &str,
    bindings: &[CapturedTable],
) -> Attempt<String> {
    let theirs = connection.login.config.publication.as_deref().unwrap_or("flow_publication");
    Ok(if serves(connection, bindings, theirs).await? { theirs.into() } else { own_name(capture) })
}

fn listed(paths: impl IntoIterator<Item = String>) -> String {
    paths.into_iter().map(|path| format!("ONLY {path}")).collect::<Vec<_>>().join(", ")
}

/// Runs `sql`, or says who can.
async fn alter(connection: &Connection, sql: &str, fault: &str) -> Attempt<()> {
    connection.client.batch_execute(sql).await.map_err(|error| match error.as_db_error() {
        Some(refusal) if refusal.code().code().starts_with("42") => {
            Error::new(format!("{fault}: {}", refusal.message()))
                .hint(format!("as the tables' owner, run `{sql}`"))
                .into()
        }
        _ => connection.login.sql_failure(&error),
    })
}

/// Takes out of flowc's own publication each table whose updates fail there, or would in a new
/// partition. The partitions that can be published take its place, with no gap.
pub async fn withdraw_harmful(connection: &Connection, publication: &str) -> Attempt<()> {
    if !is_own(publication) {
        return Ok(());
    }
    let (name, added) = (quote(publication), tables::added_to(connection, publication).await?);
    for table in &added {
        let lacking = table.leaves().find(|leaf| leaf.lacks_identity());
        if lacking.is_none() && !table.has_keyless_partitions() {
            continue;
        }
        let is_kept = |leaf: &&Relation| {
            !leaf.lacks_identity()
                && leaf.is_logged
                && added.iter().all(|other| other.oid != leaf.oid)
        };
        let kept = listed(table.leaves().filter(is_kept).map(Relation::path));
        let mut sql = format!("ALTER PUBLICATION {name} DROP TABLE ONLY {}", table.path());
        if !kept.is_empty() {
            sql += &format!("; ALTER PUBLICATION {name} ADD TABLE {kept}");
        }
        let fault =
            format!("the publication {name} can make updates and deletes of {} fail", table.path());
        alter(connection, &sql, &fault).await?;
        if let Some(path) = lacking.map(Relation::path) {
            tell(format_args!(
                "warning: {path} has lost its replica identity, so it has been taken out of the \
                 publication {name}, where its updates would fail"
            ));
        }
    }
    Ok(())
}

/// Makes sure that `publication` has `tables`, and says whether it had to be changed. Only flowc's own is.
pub async fn complete(
    connection: &Connection,
    publication: &str,
    tables: &[SourceTable],
) -> Attempt<bool> {
    let missing: Vec<_> = tables.iter().filter(|table| table.coverage().is_none()).collect();
    let (name, exists) = (quote(publication), exists(connection, publication).await?);
    if missing.is_empty() && exists {
        return Ok(false);
    }
    missing.iter().try_for_each(|table| check_identity(table))?;

    let mut paths = Vec::new();
    for table in &missing {
        match table.has_keyless_partitions() {
            true => paths
                .extend(table.leaves().filter(|leaf| leaf.coverage.is_none()).map(Relation::path)),
            false => paths.push(table.path()),
        }
    }
    paths.sort();
    paths.dedup();
    let fault = format!(
        "the publication {name} does not send every change of {}",
        paths.first().map_or("the tables", |path| path)
    );
    let sql = match (exists, listed(paths)) {
        (true, added) => format!("ALTER PUBLICATION {name} ADD TABLE {added}"),
        (false, none) if none.is_empty() => {
            format!("CREATE PUBLICATION {name} WITH (publish_via_partition_root)")
        }
        (false, added) => {
            format!("CREATE PUBLICATION {name} FOR TABLE {added} WITH (publish_via_partition_root)")
        }
    };
    if !is_own(publication) {
        let hint = format!(
            "flowc does not change a publication that it did not create: {RECAPTURE}, on a \
             publication of its own; or, as the tables' owner, run `{sql}`"
        );
        return Err(Error::new(fault).hint(hint).into());
    }
    alter(connection, &sql, &fault).await.map(|()| true)
}

fn check_identity(table: &SourceTable) -> Result<(), Error> {
    let lacking: Vec<_> = table.leaves().filter(|leaf| leaf.lacks_identity()).collect();
    let Some(first) = lacking.first() else { return Ok(()) };
    let (path, outcome) =
        (first.path(), "so publishing it would make its updates and deletes fail");
    Err(match first.is_blocked {
        true => {
            Error::new(format!("the replica identity of {path} has a generated column, {outcome}"))
                .hint(format!(
                    "give it a primary key of other columns, and run `ALTER TABLE {path} REPLICA \
                     IDENTITY DEFAULT`"
                ))
        }
        false => Error::new(format!("{path} has no replica identity, {outcome}"))
            .hint(format!("give it a primary key, or run `{}`", make_identity_full(lacking))),
    })
}
