//! The SQLite operator: runs a table derivation's own lambdas, inside the dataflow.
//!
//! The reads are divided into partitions that share no rows of any table. One trace has each
//! partition's reads, and another what they published. New reads that sort last continue from the
//! database as it is. Any other change puts the partition back to a saved point before it, replays the
//! rest, and emits the difference.
//! A view is one partition, whose reads only fill its tables. Its query then runs again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::database::KeptDatabase;
use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::identity;
use super::saved_points::{Contents, Point, SavedPoints};
use crate::dataflow::arrangement::{Batcher, Pinned, Run as Reads, Scan, StagedTrace, Trace};
use crate::dataflow::rows::{Batch, Key, OpaqueRead, Publication, Row, Update, pack};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::error::Result;
use crate::json;
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::semantics::arrival;
use crate::spec::CollectionId;
use crate::spec::dataflow::{PartitionedTable, Partitioning};
use crate::sql::Value;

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

    /// Adds to `saved` what the partition holds, just after `read`.
    fn save(
        &mut self,
        partitioning: &Partitioning,
        read: Update<'_>,
        saved: &mut SavedPoints,
    ) -> Result<()> {
        let rows_of = |table: &PartitionedTable| {
            let mut rows = Vec::new();
            self.database.get()?.execute(
                &table.select,
                &[OpaqueRead::of(read.row).partition.into()],
                |row| {
                    pack(
                        rows.push_mut(Vec::new()),
                        &Vec::from_iter(row.iter().copied().map(Value::from)),
                        &[],
                    )
                },
            )?;
            Ok(rows)
        };
        let contents = match partitioning {
            Partitioning::ByValue(tables) => {
                Contents::Rows(tables.iter().map(rows_of).collect::<Result<_>>()?)
            }
            _ => Contents::Image(self.database.take_image()?),
        };
        saved.add(read.position, contents, self.rejections.get(read.key.bytes).map_or(0, Vec::len));
        Ok(())
    }

    /// Undoes the reads of the partition that `read` belongs to, back to `point` or else all of them.
    fn go_back(
        &mut self,
        partitioning: &Partitioning,
        read: Update<'_>,
        point: Option<&Point>,
    ) -> Result<()> {
        if let Some(mut rejections) = self.rejections.remove(read.key.bytes) {
            rejections
                .drain(point.map_or(0, |point| point.rejections)..)
                .for_each(|old| self.run.set_aside(old, -1));
            self.rejections
                .extend((!rejections.is_empty()).then(|| (read.key.bytes.to_vec(), rejections)));
        }
        let value = OpaqueRead::of(read.row).partition;
        match (partitioning, point.map(|point| &point.contents)) {
            (_, Some(Contents::Image(image))) => self.database.go_back_to(image),
            (Partitioning::Whole, _) => self.database.go_back_to(&[]),
            // A read that touches no written table has a key of its own, and no value.
            (Partitioning::ByValue(tables), contents)
                if read.key.bytes.is_empty() || !value.is_null() =>
            {
                let database = self.database.get()?;
                tables.iter().try_for_each(|table| {
                    database.execute(&table.delete, &[value.into()], |_| ())
                })?;
                let Some(Contents::Rows(saved)) = contents else { return Ok(()) };
                let mut rows = tables
                    .iter()
                    .zip(saved)
                    .flat_map(|(table, rows)| rows.iter().map(move |row| (table, Row::of(row))));
                rows.try_for_each(|(table, row)| {
                    let values =
                        Vec::from_iter((0..table.width).map(|place| row.get(place).into()));
                    database.execute(&table.insert, &values, |_| ())
                })
            }
            _ => Ok(()),
        }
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
    /// The saved points of the partitions that have had many reads. `None` if no point could be
    /// used.
    saved: Option<BTreeMap<Vec<u8>, SavedPoints>>,
    faults: Faults,
}

impl Partitions {
    fn settle(&mut self, [reads, published]: &[Pinned; 2], changes: Reads<'_>) -> Result<()> {
        let (Some(first), mut reads) = (changes.peek(), reads.cursor(changes.key)) else {
            return Ok(());
        };
        let (key, is_view) =
            (first.key, self.replayer.run.collection(self.replayer.id).view().is_some());
        let mut saved = self.saved.as_mut().map(|all| all.remove(key.bytes).unwrap_or_default());
        let mut start = first.position.to_vec();
        if reads.clone().previous().is_some_and(|last| last.position >= first.position) {
            let point = saved.as_mut().and_then(|saved| saved.rewind(first.position));
            self.replayer.go_back(&self.partitioning, first, point)?;
            // That is after all that the point's read has published, and before the next read.
            start = point.map_or(Vec::new(), |point| [&point.position[..], &[0xff]].concat());
        }
        let mut outdated = published.cursor(key);
        outdated.seek(if is_view { &[] } else { &start });
        outdated.for_each(|old| self.changes.open().push(old.negated()));

        reads.include(changes);
        reads.seek(&start);
        for read in reads {
            self.replayer.read(read, &mut self.changes)?;
            if let Some(saved) = &mut saved
                && saved.count_read()
            {
                self.replayer.save(&self.partitioning, read, saved)?;
            }
        }
        let is_worth_keeping =
            |saved: &SavedPoints| !saved.is_empty() || self.partitioning == Partitioning::Whole;
        if let Some((all, saved)) = self.saved.as_mut().zip(saved.filter(is_worth_keeping)) {
            all.insert(key.bytes.to_vec(), saved);
        }
        if is_view { self.replayer.query(key, &mut self.changes) } else { Ok(()) }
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
        let can_save = run.commits_matter && !run.collection(id).uses_connection();
        let partitions = Partitions {
            saved: can_save.then(BTreeMap::new),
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
