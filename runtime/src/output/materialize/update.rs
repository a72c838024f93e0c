//! Works out what one table needs, and writes that.

use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::changes::{Change, Commit};
use super::checkpoint::{Checkpoint, Layout};
use super::keys::SharedKeys;
use super::{Database, VERSION, cells};
use crate::error::Error;
use crate::run::watch::{Attempt, Failure};
use crate::spec::task::{Column, ColumnKind, Content, DestinationTable};
use crate::spec::{Collection, CollectionId};

/// The most that is handed to a database at once.
const BATCH_ROWS: usize = 20_000;
const BATCH_BYTES: usize = 8 << 20;

pub struct TrackedTable {
    pub table: DestinationTable,
    pub feed: CollectionId,
    /// As this run last left it.
    pub checkpoint: Checkpoint,
    pub keys: SharedKeys,
}

pub enum Alteration {
    Add(Vec<Column>),
    Create,
}

pub struct Update<'c> {
    pub alteration: Alteration,
    /// The commits make all of its rows, and any others must go.
    replaces: bool,
    pub commits: &'c [Arc<Commit>],
    /// It may have rows from after its checkpoint.
    pub may_be_torn: bool,
    pub last_version: u64,
    /// With the layout and the digest that it will have, and the version that it has.
    pub checkpoint: Checkpoint,
}

impl TrackedTable {
    pub fn new(table: DestinationTable, feed: CollectionId) -> TrackedTable {
        TrackedTable { table, feed, checkpoint: Checkpoint::default(), keys: SharedKeys::default() }
    }

    fn digest(&self, before: u64, commits: &[Arc<Commit>]) -> u64 {
        commits.iter().fold(before, |digest, commit| commit.digest(self.feed, digest))
    }

    /// The update of a table that is known to lack just `commits`.
    pub fn follow<'c>(&self, commits: &'c [Arc<Commit>]) -> Update<'c> {
        let checkpoint = Checkpoint {
            digest: self.digest(self.checkpoint.digest, commits),
            ..self.checkpoint.clone()
        };
        Update {
            alteration: Alteration::Add(Vec::new()),
            replaces: false,
            commits,
            may_be_torn: false,
            last_version: 0,
            checkpoint,
        }
    }

    pub fn is_idle(&self, update: &Update) -> bool {
        let has_changes =
            update.commits.iter().any(|commit| commit.changes(self.feed).next().is_some());
        !(has_changes || update.replaces || update.last_version > update.checkpoint.version)
    }

    /// The update of a table as it is found. `commits` start from no rows.
    pub fn compare<'c>(
        &self,
        database: &mut dyn Database,
        stored: Option<Checkpoint>,
        commits: &'c [Arc<Commit>],
        may_overwrite: bool,
    ) -> Attempt<Update<'c>> {
        let (table, is_marked) = (&self.table, database.is_marked(&self.table)?);
        let mut layout = stored
            .as_ref()
            .and_then(|stored| stored.layout.clone())
            .filter(|_| is_marked == Some(true));
        let has_past =
            layout.as_ref().map_or(table.is_delta && stored.is_none(), |layout| layout.is_delta);
        let added = layout.as_mut().map(|layout| layout.extend(table));
        let obstacle = match (is_marked, &stored, &added) {
            (None, ..) => None,
            (Some(false), ..) => Some("flowc did not create it".into()),
            (_, Some(stored), _) if stored.collection != table.collection => {
                Some(format!("it holds `{}`", stored.collection))
            }
            (_, _, Some(Err(change))) if has_past || !table.may_recreate => Some(change.clone()),
            (_, None, _) if has_past => Some("its checkpoint is missing".into()),
            _ => None,
        };
        if let Some(obstacle) = obstacle.as_ref().filter(|_| !may_overwrite) {
            return Err(Error::new(format!(
                "cannot write `{}` to the table {}: {obstacle}",
                table.collection,
                database.path(table)
            ))
            .hint("choose another table, or give --overwrite to drop this one and all its rows")
            .into());
        }

        // What each column is made from counts too, so that a change to it has the rows written again.
        let recipe = serde_json::json!([table.columns, table.backfill]).to_string();
        // So does the way in which these kinds are stored, since the first release lost parts of them.
        let is_revised =
            |column: &Column| matches!(column.kind, ColumnKind::Time | ColumnKind::WideInteger);
        let empty = xxh3_64(recipe.as_bytes())
            ^ u64::from(!table.is_delta && table.columns.iter().any(is_revised));
        let stored = stored.unwrap_or_default();
        let mut update = Update {
            alteration: Alteration::Create,
            replaces: true,
            commits,
            may_be_torn: false,
            last_version: stored.version,
            checkpoint: Checkpoint {
                collection: table.collection.clone(),
                layout: Some(Layout::of(table)),
                digest: self.digest(empty, commits),
                ..stored
            },
        };
        if let (None, Some(Ok(added))) = (obstacle, added) {
            (update.alteration, update.checkpoint.layout) = (Alteration::Add(added), layout);
            update.last_version =
                update.last_version.max(database.last_version(table)?.unwrap_or(0));
            update.may_be_torn = update.last_version > stored.version;
            if let Some(held) = self
                .commits_held(empty, commits, stored.digest, stored.commit)
                .filter(|_| table.is_delta || !update.may_be_torn)
            {
                (update.replaces, update.commits) = (false, &commits[held..]);
            }
        }
        Ok(update)
    }

    /// How many of `commits` a table has, if its digest is ever theirs. Rows may come back to what
    /// they were, so its commit number decides between several.
    fn commits_held(
        &self,
        empty: u64,
        commits: &[Arc<Commit>],
        digest: u64,
        number: u64,
    ) -> Option<usize> {
        let after = commits.iter().scan(empty, |digest, commit| {
            *digest = commit.digest(self.feed, *digest);
            Some((*digest, commit.number))
        });
        let points = [(empty, 0)].into_iter().chain(after).enumerate();
        let alike: Vec<_> = points.filter(|(_, (theirs, _))| *theirs == digest).collect();
        alike
            .iter()
            .find(|(_, (_, theirs))| *theirs >= number)
            .or(alike.last())
            .map(|(held, _)| *held)
    }

    /// Gives how many rows it wrote. A delta table's commits take the versions from `version` on.
    pub fn write(
        &self,
        database: &mut dyn Database,
        feed: &Collection,
        update: &Update,
        version: u64,
    ) -> Attempt<u64> {
        let (table, has_rows) = (&self.table, matches!(update.alteration, Alteration::Add(_)));
        if table.is_delta {
            if update.may_be_torn && database.last_version(table)? > Some(update.checkpoint.version)
            {
                database.execute(&format!(
                    "DELETE FROM {} WHERE {} > {}",
                    database.path(table),
                    database.quote(VERSION),
                    update.checkpoint.version
                ))?;
            }
            let versioned = update.commits.iter().zip(version..);
            let changes = versioned.flat_map(|(commit, version)| {
                commit.changes(self.feed).map(move |change| (change, version))
            });
            let rows = self.send(database, feed, changes, version)?;
            if update.replaces && has_rows {
                self.delete_others(database, version)?;
            }
            return Ok(rows);
        }
        if update.replaces && has_rows {
            database.begin_replacing(table)?;
        }
        let mut changes = self.net(update.commits);
        changes.retain(|change| {
            change.document.is_some()
                || !update.replaces && !self.keys.is_taken(database, table, change.key)
        });
        let changes = changes.into_iter();
        let rows = self.send(database, feed, changes.map(|change| (change, version)), version)?;
        if update.replaces && has_rows {
            database.end_replacing(table, version)?;
        }
        Ok(rows)
    }

    /// Each key's last change, and whether it had a row before the first.
    fn net<'c>(&self, commits: &'c [Arc<Commit>]) -> Vec<Change<'c>> {
        let (mut net, mut places) = (Vec::<Change>::new(), HashMap::default());
        for change in commits.iter().flat_map(|commit| commit.changes(self.feed)) {
            let place = if commits.len() > 1 {
                *places.entry(change.key).or_insert(net.len())
            } else {
                net.len()
            };
            match net.get_mut(place) {
                Some(earlier) => earlier.document = change.document,
                None => net.push(change),
            }
        }
        net.retain(|change| change.existed || change.document.is_some());
        net
    }

    fn send<'c>(
        &self,
        database: &mut dyn Database,
        feed: &Collection,
        changes: impl Iterator<Item = (Change<'c>, u64)>,
        version: u64,
    ) -> Attempt<u64> {
        let (mut changes, mut count) = (changes.peekable(), 0);
        while changes.peek().is_some() {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while let Some((change, version)) =
                changes.next_if(|_| rows.len() < BATCH_ROWS && bytes < BATCH_BYTES)
            {
                bytes += change.document.map_or(0, <[u8]>::len);
                rows.push(cells::row(&self.table, feed, change, version)?);
            }
            database.write(&self.table, &rows, version).map_err(|failure| match failure {
                Failure::Final(error) => error.at(format!("table `{}`", self.table.name)).into(),
                passing => passing,
            })?;
            count += rows.len() as u64;
        }
        Ok(count)
    }

    /// Adds a deletion to a delta table for each key that it shows as live, but not since `version`.
    fn delete_others(&self, database: &mut dyn Database, version: u64) -> Attempt<()> {
        let operation =
            self.table.columns.iter().find(|column| column.content == Content::Operation);
        let op = database.quote(operation.map_or("", |column| &column.name));
        let (path, key, at) =
            (database.path(&self.table), database.key_of(&self.table), database.quote(VERSION));
        database.execute(&format!(
            "INSERT INTO {path} ({key}, {op}, {at}) SELECT {key}, 'd', {version} FROM {path} GROUP BY {key} \
             HAVING max({at}) < {version} AND max(CASE WHEN {op} <> 'd' THEN {at} ELSE 0 END) = max({at})"
        ))
    }
}
