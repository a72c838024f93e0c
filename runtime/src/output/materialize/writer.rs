//! Brings one destination's tables up to date, and does so again if the connection is lost.

use std::sync::Arc;
use std::time::Duration;

use super::changes::Commit;
use super::checkpoint::{self, Checkpoint};
use super::update::{Alteration, TrackedTable, Update};
use super::{Database, Dialer};
use crate::error::{Error, Result};
use crate::run::Run;
use crate::run::watch::{Attempt, Peer};
use crate::semantics::clock;
use crate::spec::CollectionId;
use crate::spec::task::Materialization;
use crate::state::CheckpointRecord;

pub struct DestinationWriter {
    run: Arc<Run>,
    name: String,
    dialer: Dialer,
    connection: Option<Box<dyn Database>>,
    tables: Vec<TrackedTable>,
    /// Whether this run has written, so that each table's checkpoint is known.
    is_in_step: bool,
    /// The last version that has been given out.
    version: u64,
}

impl DestinationWriter {
    pub fn new(run: Arc<Run>, task: &Materialization, dialer: Dialer) -> DestinationWriter {
        let warnings =
            task.warnings.iter().chain(task.bindings.iter().flat_map(|table| &table.warnings));
        warnings.for_each(|warning| run.remark(format_args!("warning: {warning}")));
        let tables = task
            .bindings
            .iter()
            .filter_map(|table| {
                Some(TrackedTable::new(table.clone(), run.pipeline.find(&table.feed)?))
            })
            .collect();
        DestinationWriter {
            run,
            name: task.name.clone(),
            dialer,
            connection: None,
            tables,
            is_in_step: false,
            version: 0,
        }
    }

    /// Connects and looks at the tables, but changes nothing. Gives each one's collection, and the
    /// digest that it had at the `checkpoint`, if it seems to lack only later commits up to `last`.
    pub fn survey(
        &mut self,
        checkpoint: Option<(&CheckpointRecord, u64)>,
    ) -> Result<Vec<(CollectionId, Option<u64>)>> {
        let found = self.retry(|writer, database, _| writer.compare(database, &[]))?;
        let survey = |(kept, found): (&TrackedTable, Update)| {
            let digest = checkpoint.and_then(|(record, last)| {
                let digest = *record.digests.get(&self.name)?.get(&kept.table.name)?;
                kept.can_go_on(&found, digest, record.commit + 1..=last).then_some(digest)
            });
            (kept.feed, digest)
        };
        Ok(self.tables.iter().zip(found).map(survey).collect())
    }

    pub fn pace(&self) -> Duration {
        self.connection.as_ref().map_or(Duration::ZERO, |database| database.pace())
    }

    /// Whether someone waits for this destination to catch up, or it has not done so yet.
    pub fn is_awaited(&self) -> bool {
        let mut tally = self.run.watch.tally();
        tally.forget_delivered();
        tally
            .captures
            .values()
            .any(|capture| capture.delivered_to.is_none_or(|time| time < tally.asked_at))
    }

    /// Retries `attempt` until it succeeds or fails for good. It is told whether it follows a
    /// failed attempt.
    fn retry<T>(
        &mut self,
        mut attempt: impl FnMut(&mut DestinationWriter, &mut dyn Database, bool) -> Attempt<T>,
    ) -> Result<T> {
        let (watch, task, mut has_failed) =
            (self.run.watch.clone(), Peer::Destination(self.name.clone()), false);
        watch.retry(&task, || {
            let is_retry = std::mem::replace(&mut has_failed, true);
            let mut database = self.connection.take().map_or_else(&mut self.dialer, Ok)?;
            let outcome = attempt(self, &mut *database, is_retry)?;
            self.connection = Some(database);
            Ok(outcome)
        })
    }

    /// Writes `commits`. The first call must have every commit since the checkpoint, or since the
    /// collections were empty.
    pub fn write(&mut self, commits: &[Arc<Commit>]) -> Result<()> {
        self.retry(|writer, database, _| {
            writer.tables.iter_mut().try_for_each(|kept| {
                Ok(kept.keys.update(database, &kept.table, kept.feed, commits)?)
            })
        })?;
        let (rows, checkpoints) = match self.is_in_step {
            false => self.retry(|writer, database, _| writer.catch_up(database, commits))?,
            true => {
                let version = self.next_version(commits);
                self.retry(|writer, database, is_retry| {
                    writer.go_on(database, commits, version, is_retry)
                })?
            }
        };
        self.tables
            .iter_mut()
            .zip(checkpoints)
            .for_each(|(kept, checkpoint)| kept.checkpoint = checkpoint);
        self.is_in_step = true;
        if let Some(delivered) = self.run.watch.tally().destinations.get_mut(&self.name) {
            delivered.commit = commits.last().map_or(0, |commit| commit.number);
            delivered.rows += rows;
            let sharing = self.tables.iter().filter(|kept| kept.keys.has_had_any);
            delivered.tables_with_shared_keys.extend(sharing.map(|kept| kept.table.name.clone()));
        }
        Ok(())
    }

    /// A run that came to its end without a commit has empty results.
    pub fn finish(mut self) -> Result<()> {
        if self.is_in_step || self.run.watch.is_stopping() { Ok(()) } else { self.write(&[]) }
    }

    /// The first of as many versions as there are commits.
    fn next_version(&mut self, commits: &[Arc<Commit>]) -> u64 {
        let first = (self.version + 2).max(clock::wall().cast_unsigned() / 10);
        self.version = first + commits.len() as u64;
        first
    }

    /// What each table needs, going by what the destination holds now.
    fn compare<'c>(
        &mut self,
        database: &mut dyn Database,
        commits: &'c [Arc<Commit>],
    ) -> Attempt<Vec<Update<'c>>> {
        let mut stored = if checkpoint::exist(database)? {
            checkpoint::read(database)?
        } else {
            Default::default()
        };
        let mut updates = Vec::new();
        for kept in &mut self.tables {
            let checkpoint = stored.remove(&database.path(&kept.table));
            let layout = checkpoint.as_ref().and_then(|checkpoint| checkpoint.layout.as_ref());
            if let Some(columns) = layout.and_then(|layout| layout.columns_as_made(&kept.table))
                && database.is_marked(&kept.table)? == Some(true)
            {
                kept.table.columns = columns;
            }
            let update =
                kept.compare(database, checkpoint, commits, self.run.flags.live.overwrite)?;
            self.version = self.version.max(update.last_version);
            updates.push(update);
        }
        Ok(updates)
    }

    fn catch_up(
        &mut self,
        database: &mut dyn Database,
        commits: &[Arc<Commit>],
    ) -> Attempt<(u64, Vec<Checkpoint>)> {
        let is_atomic = database.alters_in_transactions();
        if is_atomic {
            database.begin()?;
        }
        checkpoint::create(database)?;
        let updates = self.compare(database, commits)?;
        let version = self.next_version(commits);
        for (TrackedTable { table, .. }, update) in self.tables.iter().zip(&updates) {
            match &update.alteration {
                Alteration::Add(columns) => {
                    columns.iter().try_for_each(|column| database.add_column(table, column))?
                }
                Alteration::Create => {
                    // Its old checkpoint must not be believed, should nothing after this be done.
                    let unmade = Checkpoint {
                        collection: table.collection.clone(),
                        version: version - 1,
                        ..Checkpoint::default()
                    };
                    checkpoint::write(database, &[(table, &unmade)], unmade.version)?;
                    database.create(table)?;
                }
            }
        }
        if !is_atomic {
            database.begin()?;
        }
        self.apply(database, updates, version)
    }

    fn go_on(
        &mut self,
        database: &mut dyn Database,
        commits: &[Arc<Commit>],
        version: u64,
        is_retry: bool,
    ) -> Attempt<(u64, Vec<Checkpoint>)> {
        let mut updates: Vec<_> = self.tables.iter().map(|kept| kept.follow(commits)).collect();
        if self.tables.iter().zip(&updates).all(|(kept, update)| kept.is_idle(update)) {
            return Ok((0, updates.into_iter().map(|update| update.checkpoint).collect()));
        }
        database.begin()?;
        let stored = checkpoint::read(database)?;
        for (kept, update) in self.tables.iter().zip(&mut updates) {
            match stored.get(&database.path(&kept.table)) {
                Some(stored) if *stored == kept.checkpoint => update.may_be_torn = is_retry,
                // The last attempt was committed, but its answer was lost.
                Some(stored) if is_retry && stored.version == self.version => {
                    (update.commits, update.checkpoint) = (&[], stored.clone())
                }
                _ => {
                    return Err(Error::new(format!(
                        "table `{}` is no longer as this run left it",
                        kept.table.name
                    ))
                    .hint(
                        "if another flowc is writing it, stop that one; \
                         then run the same command again, which puts it right",
                    )
                    .into());
                }
            }
        }
        self.apply(database, updates, version)
    }

    /// Writes the rows, then the checkpoints, and commits. Gives how many rows there were.
    fn apply(
        &self,
        database: &mut dyn Database,
        mut updates: Vec<Update>,
        version: u64,
    ) -> Attempt<(u64, Vec<Checkpoint>)> {
        let (mut rows, mut written) = (0, Vec::new());
        for (kept, update) in
            self.tables.iter().zip(&mut updates).filter(|(kept, update)| !kept.is_idle(update))
        {
            rows += kept.write(database, self.run.collection(kept.feed), update, version)?;
            update.checkpoint.version = self.version;
            update.checkpoint.commit = update.commits.last().map_or(0, |commit| commit.number);
            written.push((&kept.table, &update.checkpoint));
        }
        if !written.is_empty() {
            checkpoint::write(database, &written, self.version)?;
        }
        database.commit()?;
        Ok((rows, updates.into_iter().map(|update| update.checkpoint).collect()))
    }
}
