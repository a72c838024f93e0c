//! The SQLite operator: runs a table derivation's own lambdas, inside the dataflow.
//!
//! The reads are divided into partitions that share no rows of any table. One trace has each
//! partition's reads, and another what they published. New reads that sort last continue from the
//! database as it is. Any other change empties the partition, replays it, and emits the difference.
//! A view is one partition, whose reads only fill its tables. Its query then runs again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::database::KeptDatabase;
use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::identity;
use crate::dataflow::arrangement::{Batcher, Pinned, Run as Reads, Scan, StagedTrace, Trace};
use crate::dataflow::rows::{Batch, Key, OpaqueRead, Publication, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::error::Result;
use crate::json;
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::semantics::arrival;
use crate::spec::CollectionId;
use crate::sql::Value;

/// How the reads of a table derivation are divided.
#[derive(Clone, Debug, PartialEq)]
pub enum Partitioning {
    /// No lambda writes, so each read stands alone.
    ByRead,
    /// These statements, given a partition's value, delete its rows.
    ByValue(Vec<String>),
    /// There is one partition, and emptying it is starting a new database.
    Whole,
}

struct Replayer {
    run: Arc<Run>,
    id: CollectionId,
    database: KeptDatabase,
    /// The reads of each partition that are set aside.
    rejections: BTreeMap<Vec<u8>, Vec<Rejection>>,
}

impl Replayer {
    /// Adds what a read publishes to `published`, under the read's own key.
    fn read(&mut self, read: Update<'_>, published: &mut Batcher) -> Result<()> {
        let (run, id, slots) = (self.run.clone(), self.id, OpaqueRead::of(read.row));
        // A view has a read without a transform, so that its query runs even if it has no input.
        let Some(transform) = slots.transform.integer().map(|number| number as usize) else {
            return Ok(());
        };
        let source = read.row.text();
        if run.collection(id).view().is_some() {
            let inserted =
                self.database.get()?.run(run.derivation(id), transform, &json::to_value(source));
            return inserted
                .map(drop)
                .map_err(|error| error.at(run.at_read(id, transform, &identity(slots.identity))));
        }
        let documents =
            match run.read(id, transform, self.database.get()?, &json::to_value(source))? {
                Ok(documents) => documents,
                Err(error) => {
                    let rejection =
                        run.reject_read(id, transform, (&identity(slots.identity), source), error)?;
                    run.set_aside(rejection.clone(), 1);
                    self.rejections.entry(read.key.bytes.to_vec()).or_default().push(rejection);
                    return Ok(());
                }
            };
        for each in documents {
            let key = run.collection(id).key_of(&each.document);
            let position = arrival::of_publication(read.position, each.statement, each.row);
            let publication = Publication {
                arrival: slots.arrival,
                clock: slots.time,
                key: Value::Json(&key),
                position: Value::Blob(&position),
            };
            let document = json::to_text(&each.document).into();
            published.open().push_values(
                (read.key, &position),
                1,
                &publication.slots(),
                Some(&document),
            );
        }
        Ok(())
    }

    /// Adds the rows of a view to `published`, under the key of its one partition.
    fn query(&mut self, partition: Key<'_>, published: &mut Batcher) -> Result<()> {
        let rejections = self.rejections.entry(partition.bytes.to_vec()).or_default();
        rejections.drain(..).for_each(|old| self.run.set_aside(old, -1));
        for (key, document) in self.run.view_rows(self.id, self.database.get()?, rejections)? {
            let [arrival, clock, position] = [Value::Null; 3];
            let publication = Publication { arrival, clock, key: Value::Json(&key), position };
            published.open().push_values(
                (partition, &key),
                1,
                &publication.slots(),
                Some(&document.into()),
            );
        }
        rejections.iter().for_each(|new| self.run.set_aside(new.clone(), 1));
        Ok(())
    }

    /// Undoes all the reads of the partition that `read` belongs to.
    fn empty_partition(&mut self, partitioning: &Partitioning, read: Update<'_>) -> Result<()> {
        let rejections = self.rejections.remove(read.key.bytes).into_iter().flatten();
        rejections.for_each(|rejection| self.run.set_aside(rejection, -1));
        let value = OpaqueRead::of(read.row).partition;
        match partitioning {
            // A read that touches no written table has a key of its own, and no value.
            Partitioning::ByValue(statements) if read.key.bytes.is_empty() || !value.is_null() => {
                statements
                    .iter()
                    .try_for_each(|sql| self.database.get()?.execute(sql, value.into()))?
            }
            Partitioning::Whole => self.database.start_over(),
            Partitioning::ByRead | Partitioning::ByValue(_) => {}
        }
        Ok(())
    }
}

struct Partitions {
    partitioning: Partitioning,
    replayer: Replayer,
    input: Batcher,
    reads: Trace,
    published: StagedTrace,
    /// What the partitions that have just been settled publish, and no longer publish.
    changes: Batcher,
    faults: Faults,
}

impl Partitions {
    fn settle(&mut self, [reads, published]: &[Pinned; 2], changes: Reads<'_>) -> Result<()> {
        let (Some(first), mut reads) = (changes.peek(), reads.cursor(changes.key)) else {
            return Ok(());
        };
        let is_view = self.replayer.run.collection(self.replayer.id).view().is_some();
        let replays = reads.clone().previous().is_some_and(|last| last.position >= first.position);
        if replays || is_view {
            published.updates(first.key).for_each(|old| self.changes.open().push(old.negated()));
        }
        if replays {
            self.replayer.empty_partition(&self.partitioning, first)?;
            reads.include(changes);
            reads.seek(&[]);
            reads.try_for_each(|read| self.replayer.read(read, &mut self.changes))?;
        } else {
            changes.into_iter().try_for_each(|read| self.replayer.read(read, &mut self.changes))?;
        }
        if is_view { self.replayer.query(first.key, &mut self.changes) } else { Ok(()) }
    }
}

impl Stateful for Partitions {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        let traces = [self.reads.pin(), self.published.trace.pin()];
        for changes in part.runs() {
            if let Err(error) = self.settle(&traces, changes) {
                self.faults.add(Stage::Derivation(self.replayer.id), error, 1);
            }
        }
        drop((traces, part));
        let is_lasting = self.replayer.run.commits_matter;
        if let Some(changes) = self.changes.sort() {
            for change in changes.pin().runs_from(0).flatten() {
                emit(change, out.only());
                is_lasting.then(|| self.published.staged.open().push(change));
            }
        }
        let Some(whole) = whole else { return true };
        self.reads.insert(is_lasting.then_some(whole));
        self.published.commit();
        false
    }
}

fn emit(published: Update<'_>, out: &mut Port) {
    out.local().push(Update::unkeyed(0, published.row, published.diff));
}

impl Persist for Partitions {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.replayer.rejections);
        self.replayer.database.persist(archive);
        self.reads.persist(archive);
        self.published.trace.persist(archive);
    }
}

impl Restorable for Partitions {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        self.published.trace.pin().visit_next(scan, |published| emit(published, out))
    }
}

impl<'s> Flow<'s> {
    /// The [`Publication`]s of the derivation's lambdas, given each transform's [`OpaqueRead`]s.
    /// State: every read, what it published, and the lambdas' tables.
    pub fn sqlite_table(
        &self,
        inputs: &[&Collection<'s>],
        partitioning: Partitioning,
    ) -> Collection<'s> {
        let (meter, run, id) = (self.next_meter("sqlite_table"), self.run.clone(), self.derivation);
        let (storage, database) = (self.storage(&meter), self.database());
        let partitions = Partitions {
            partitioning,
            replayer: Replayer { run, id, database, rejections: BTreeMap::new() },
            input: Batcher::new(&storage),
            reads: Trace::new(&storage),
            published: StagedTrace::new(&storage),
            changes: Batcher::new(&storage),
            faults: self.faults.clone(),
        };
        self.stateful(meter, inputs.iter().map(|input| input.stream()), partitions)
    }
}
