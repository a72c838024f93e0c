//! Works out what one table needs, and writes that.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::changes::{Change, Commit, HELD_BYTES, MERGED_PARTS, Part, merged, unpack};
use super::checkpoint::{Checkpoint, Layout};
use super::keys::SharedKeys;
use super::{Database, VERSION, cells};
use crate::error::{Error, Result};
use crate::run::watch::{Attempt, Failure};
use crate::spec::task::{Column, ColumnKind, Content, DestinationTable};
use crate::spec::{Collection, CollectionId};
use crate::state::Bytes;

/// The most that is handed to a database at once.
const BATCH_ROWS: usize = 20_000;
const BATCH_BYTES: usize = 8 << 20;

pub struct TrackedTable {
    pub table: DestinationTable,
    pub feed: CollectionId,
    /// The table's checkpoint, as this run last left it.
    pub checkpoint: Checkpoint,
    pub keys: SharedKeys,
}

pub enum Alteration {
    Add(Vec<Column>),
    Create,
}

pub struct Update<'c> {
    pub alteration: Alteration,
    /// True if the commits hold all of the table's rows, so any others must be deleted.
    replaces: bool,
    pub commits: &'c [Arc<Commit>],
    /// True if the table may have rows from after its checkpoint.
    pub may_be_torn: bool,
    pub last_version: u64,
    /// The digest of its rows as they were found, and the commit that wrote them, if they can stay.
    found: Option<(u64, u64)>,
    /// The checkpoint with the table's new layout and digest, but still its old version.
    pub checkpoint: Checkpoint,
}

/// Each key's last change, with whether it had a row before the first, and each key's place among those.
fn net<'c>(
    changes: impl Iterator<Item = Change<'c>>,
) -> (Vec<Change<'c>>, HashMap<&'c [u8], usize>) {
    let (mut net, mut places) = (Vec::<Change>::new(), HashMap::default());
    for change in changes {
        let place = *places.entry(change.key).or_insert(net.len());
        match net.get_mut(place) {
            Some(earlier) => earlier.document = change.document,
            None => net.push(change),
        }
    }
    (net, places)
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
            found: None,
            checkpoint,
        }
    }

    pub fn is_idle(&self, update: &Update) -> bool {
        let has_changes =
            update.commits.iter().any(|commit| commit.parts_of(self.feed).next().is_some());
        !(has_changes || update.replaces || update.last_version > update.checkpoint.version)
    }

    /// The update of a table as it is found. `commits` start from no rows, or from a checkpoint.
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
            ^ u64::from(!table.is_delta && table.columns.iter().any(is_revised))
            ^ u64::from(
                !table.is_delta && table.columns.iter().any(|column| database.has_revised(column)),
            ) << 1;
        let stored = stored.unwrap_or_default();
        let mut update = Update {
            alteration: Alteration::Create,
            replaces: true,
            commits,
            may_be_torn: false,
            last_version: stored.version,
            found: None,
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
            update.found = (table.is_delta || !update.may_be_torn)
                .then(|| (stored.digest.wrapping_sub(empty), stored.commit));
            if let Some(held) = update.found.and_then(|found| self.commits_held(commits, found)) {
                (update.replaces, update.commits) = (false, &commits[held..]);
            }
        }
        if update.replaces && self.unlisted(commits).is_some() {
            let reason = format!("the table {} has to be written again", database.path(table));
            return Err(Error::UnfitCheckpoint(reason).into());
        }
        Ok(update)
    }

    /// The digest of the rows that were there before `commits`, if the run does not have them.
    fn unlisted(&self, commits: &[Arc<Commit>]) -> Option<u64> {
        commits.first()?.unlisted(self.feed)
    }

    /// Whether the table was `found` with rows of this `digest`, or as one of the `later` commits left it.
    pub fn can_go_on(&self, found: &Update, digest: u64, later: RangeInclusive<u64>) -> bool {
        found.found.is_some_and(|(theirs, commit)| theirs == digest || later.contains(&commit))
    }

    /// How many of `commits` a table has, if its digest is ever theirs. Rows may come back to what
    /// they were, so its commit number decides between several.
    fn commits_held(&self, commits: &[Arc<Commit>], (digest, number): (u64, u64)) -> Option<usize> {
        let after = commits.iter().scan(0, |digest, commit| {
            *digest = commit.digest(self.feed, *digest);
            Some((*digest, commit.number))
        });
        let points = [(0, 0)].into_iter().chain(after).enumerate();
        let points = points.skip(self.unlisted(commits).is_some().into());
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
            let pages = versioned.flat_map(|(commit, own)| {
                commit.parts_of(self.feed).flat_map(Part::pages).map(move |page| (page, own))
            });
            let rows = self.send_pages(database, feed, pages, version, |_, _| true)?;
            if update.replaces && has_rows {
                self.delete_others(database, version)?;
            }
            return Ok(rows);
        }
        if update.replaces && has_rows {
            database.begin_replacing(table)?;
        }
        let is_wanted = |database: &dyn Database, change: &Change| {
            change.document.is_some()
                || change.existed
                    && !update.replaces
                    && !self.keys.is_taken(database, table, change.key)
        };
        // A first load may not fit in memory, so it is sent as it is read.
        let is_large = update.commits.first().is_some_and(|first| first.bytes > HELD_BYTES);
        let (first, later) = update.commits.split_at(is_large.into());
        let later = later.iter().flat_map(|commit| commit.parts_of(self.feed));
        let later = later.flat_map(Part::pages).collect::<Result<Vec<_>, _>>()?;
        let (mut net, places) = net(later.iter().flat_map(|page| unpack(page)));
        let first = Vec::from_iter(first.iter().flat_map(|commit| commit.parts_of(self.feed)));
        let mut rows = 0;
        for parts in first.chunks(MERGED_PARTS) {
            let pages = merged(parts)?.map(|page| (page, version));
            rows += self.send_pages(database, feed, pages, version, |database, change| {
                let overwritten =
                    places.get(change.key).map(|place| net[*place].existed = change.existed);
                overwritten.is_none() && is_wanted(database, change)
            })?;
        }
        net.retain(|change| is_wanted(database, change));
        net.sort_by_key(Change::order);
        rows +=
            self.send(database, feed, net.into_iter().map(|change| (change, version)), version)?;
        if update.replaces && has_rows {
            database.end_replacing(table, version)?;
        }
        Ok(rows)
    }

    /// Sends those changes of `pages` that are wanted. Each page comes with the version of its rows.
    fn send_pages(
        &self,
        database: &mut dyn Database,
        feed: &Collection,
        pages: impl Iterator<Item = (Result<Bytes>, u64)>,
        version: u64,
        mut is_wanted: impl FnMut(&dyn Database, &Change) -> bool,
    ) -> Attempt<u64> {
        let (mut pages, mut rows) = (pages.peekable(), 0);
        while pages.peek().is_some() {
            let (mut loaded, mut bytes) = (Vec::new(), 0);
            while let Some((page, version)) = pages.next_if(|_| bytes < BATCH_BYTES) {
                let page = page?;
                bytes += page.len();
                loaded.push((page, version));
            }
            let changes =
                loaded.iter().flat_map(|(page, own)| unpack(page).map(|change| (change, *own)));
            let changes: Vec<_> =
                changes.filter(|(change, _)| is_wanted(database, change)).collect();
            rows += self.send(database, feed, changes.into_iter(), version)?;
        }
        Ok(rows)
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
                transient => transient,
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
