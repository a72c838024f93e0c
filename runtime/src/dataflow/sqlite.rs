//! The SQLite operator: runs a table derivation's own lambdas, inside the dataflow.
//!
//! The reads are divided into partitions that share no rows of any table.
//! New reads that sort last continue from the database as it is. Any other change empties the
//! partition, replays it, and emits the difference in what it publishes.

use std::sync::Arc;

use super::batch::{Batch, net};
use super::faults::{Faults, Stage};
use super::keyed::Keyed;
use super::operator::{Outputs, Route, Stateful};
use super::ordered::Ordered;
use super::program::identity;
use super::sorted_list::Index;
use super::{Flow, Row, Rows};
use crate::error::Result;
use crate::json;
use crate::lambda::Database;
use crate::run::Run;
use crate::run::rejection::Rejection;
use crate::semantics::arrival;
use crate::spec::CollectionId;
use crate::sql::Value;

/// How the reads of a table derivation are divided.
#[derive(Clone, Copy)]
pub enum Partitioning {
    /// No lambda writes, so each read stands alone.
    ByRead,
    /// These statements, given a partition's value, delete its rows.
    ByValue(&'static [&'static str]),
    /// There is one partition, and emptying it is starting a new database.
    Whole,
}

/// The rows that a read published, or why it is set aside.
#[derive(Default)]
struct Outcome {
    published: Batch,
    rejection: Option<Box<Rejection>>,
}

type Partition = Ordered<Outcome>;

struct Replayer {
    run: Arc<Run>,
    id: CollectionId,
    partitioning: Partitioning,
    database: Option<Database>,
}

impl Replayer {
    fn database(&mut self) -> Result<&mut Database> {
        let database = self.database.take().map_or_else(|| self.run.database(self.id), Ok)?;
        Ok(self.database.insert(database))
    }

    /// A read is a partition's key, a position, an identity, an arrival, a time and the partition's value.
    fn read(&mut self, transform: usize, row: Row<'_>) -> Result<Result<Batch, Rejection>> {
        let [position, read, arrival, time] = [1, 2, 3, 4].map(|index| row.cell(index));
        let (run, id, position) = (self.run.clone(), self.id, position.bytes().unwrap_or_default());
        let source = row.text().unwrap_or(b"{}");
        let documents = match run.read(id, transform, self.database()?, &json::to_value(source))? {
            Ok(documents) => documents,
            Err(error) => {
                return run.reject_read(id, transform, (&identity(read), source), error).map(Err);
            }
        };
        let mut rows = Batch::default();
        for published in documents {
            let document = published.document;
            let (key, position) = (
                run.collection(id).key_of(&document),
                arrival::of_publication(position, published.statement, published.row),
            );
            let cells = [Value::Json(&key), Value::Blob(&position), arrival, time];
            rows.push_cells(1, json::to_text(&document).into(), &cells);
        }
        Ok(Ok(rows))
    }

    fn settle(&mut self, key: &[u8], reads: &mut Partition, out: &mut Outputs) -> Result<()> {
        const VALUE: usize = 5;
        let changes = reads.take_changes();
        let (is_replay, changed) = (!reads.is_extended_by(&changes), reads.merge(changes));
        if is_replay {
            match self.partitioning {
                Partitioning::ByRead => {}
                Partitioning::ByValue(statements) => {
                    let value = reads.rows.row_at(0).cell(VALUE);
                    // A read that touches no written table has a key of its own, and no value.
                    statements
                        .iter()
                        .filter(|_| key.is_empty() || !value.is_null())
                        .try_for_each(|sql| self.database()?.execute(sql, value.into()))?
                }
                Partitioning::Whole => self.database = None,
            }
        }
        let mut next = if is_replay { Some(Index::FIRST) } else { changed.first().copied() };
        while let Some((at, event)) = next.and_then(|at| Some((at, reads.events.get_mut(at)?))) {
            let outcome = match event.copies > 0 {
                true => self.read(event.port.into(), reads.rows.row_at(event.place))?,
                false => Ok(Batch::default()),
            };
            let (published, rejection) = outcome
                .map_or_else(|rejection| (Batch::default(), Some(rejection)), |rows| (rows, None));
            self.run.replace_rejection(&mut event.data.rejection, rejection);
            let withdrawn: Batch = event.data.published.iter().map(|(row, _)| (row, -1)).collect();
            for (row, diff) in net([&withdrawn, &published].into_iter()) {
                out.to(0).push(row, diff);
            }
            event.data.published = published;
            next = Some(reads.events.after(at));
        }
        reads.end_commit(&changed);
        Ok(())
    }
}

struct TableOperator {
    partitions: Keyed<Partition>,
    replayer: Replayer,
    faults: Faults,
}

impl Stateful for TableOperator {
    fn absorb(&mut self, transform: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for (row, diff) in batch.iter() {
            self.partitions.touch(row.key(), Partition::default).push(transform, row, diff);
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.partitions.settle(256, |key, partition| {
            if let Err(error) = self.replayer.settle(key, partition, out) {
                self.faults.add(Stage::Derivation(self.replayer.id), error, 1);
            }
            !partition.events.is_empty() && self.replayer.run.commits_matter
        })
    }
}

impl<'s> Flow<'s> {
    /// What the lambdas of table derivation `id` publish: a key, a position, and the arrival and
    /// time of the read. There is an input for each transform. State: every read, what it
    /// published, and the lambdas' tables.
    pub fn sqlite_table(
        &self,
        id: CollectionId,
        inputs: &[&Rows<'s>],
        partitioning: Partitioning,
    ) -> Rows<'s> {
        let replayer = Replayer { run: self.run.clone(), id, partitioning, database: None };
        self.stateful_rows(
            "Sqlite",
            inputs,
            Route::ByKey,
            TableOperator { partitions: Keyed::default(), replayer, faults: self.faults.clone() },
        )
    }
}
