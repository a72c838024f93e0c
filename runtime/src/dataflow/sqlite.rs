//! The SQLite operator: runs a derivation's own lambdas, inside the dataflow.
//!
//! For a table derivation the reads are divided into partitions that share no rows of any table.
//! New reads that sort last continue from the database as it is. Any other change empties the
//! partition, replays it, and emits the difference in what it publishes.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use super::faults::{Faults, Stage};
use super::keyed::Keyed;
use super::operator::{Outputs, Stateful, Update, by_key, to_one_worker};
use super::ordered::{self, Event};
use super::program::identity;
use super::{Flow, Row, Rows};
use crate::error::{Error, Result};
use crate::lambda::Database;
use crate::log::{Entry, LogDerivation};
use crate::run::{Identity, Run};
use crate::spec::CollectionId;
use crate::sql::Value;
use crate::{arrival, json};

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

/// Each read, with the rows that it published.
#[derive(Default)]
struct Partition {
    reads: Vec<Event<Vec<Row>>>,
    pending: Vec<Event<Vec<Row>>>,
}

struct Replayer {
    run: Arc<Run>,
    id: CollectionId,
    partitioning: Partitioning,
    database: Option<Database>,
    scratch: Vec<u8>,
}

impl Replayer {
    fn database(&mut self) -> Result<&mut Database> {
        let database =
            self.database.take().map_or_else(|| Database::new(self.run.derivation(self.id)), Ok)?;
        Ok(self.database.insert(database))
    }

    /// A read is a partition's key, a position, an identity, an arrival, a time and the partition's value.
    fn read(&mut self, event: &Event<Vec<Row>>) -> Result<Vec<Row>> {
        let [_, _, read, arrival, time] = event.row.cells();
        let (run, id, transform) = (self.run.clone(), self.id, usize::from(event.port));
        let at_read = |error: Error| error.at(run.at_read(id, transform, &identity(read)));
        let source = json::to_value(event.row.document.as_deref().unwrap_or(b"{}"));
        let mut rows = Vec::new();
        for published in
            self.database()?.run(run.derivation(id), transform, &source).map_err(at_read)?
        {
            let document = run.collection(id).accept(published.document).map_err(at_read)?;
            let (key, position) = (
                run.collection(id).key_of(&document),
                arrival::of_publication(&event.position, published.statement, published.row),
            );
            rows.push(Row::new(
                &mut self.scratch,
                [Value::Json(&key), Value::Blob(&position), arrival, time],
                Some(json::to_text(&document).into()),
            ));
        }
        Ok(rows)
    }

    fn settle(
        &mut self,
        value: Value<'_>,
        Partition { reads, pending }: &mut Partition,
        out: &mut Outputs,
    ) -> Result<()> {
        let earlier = reads.len();
        let changed = ordered::merge(reads, std::mem::take(pending));
        let mut start = changed.first().copied().unwrap_or(reads.len());
        if start < earlier {
            start = 0;
            match self.partitioning {
                Partitioning::ByRead => {}
                Partitioning::ByValue(statements) => statements
                    .iter()
                    .try_for_each(|sql| self.database()?.execute(sql, value.into()))?,
                Partitioning::Whole => self.database = None,
            }
        }
        for event in &mut reads[start..] {
            let published = if event.copies > 0 { self.read(event)? } else { Vec::new() };
            if published != event.data {
                let mut changes: Vec<_> = event
                    .data
                    .drain(..)
                    .map(|row| (row, -1))
                    .chain(published.iter().map(|row| (row.clone(), 1)))
                    .collect();
                consolidate(&mut changes);
                changes.into_iter().for_each(|(row, diff)| out.give(0, row, diff));
                event.data = published;
            }
        }
        ordered::sweep_away(reads, &changed);
        Ok(())
    }
}

struct TableOperator {
    partitions: Keyed<Partition>,
    replayer: Replayer,
    faults: Faults,
}

impl Stateful for TableOperator {
    type Input = Update;

    fn absorb(&mut self, transform: usize, (row, _, diff): Update, _: &mut Outputs) {
        self.partitions.touch(&row, Partition::default, |partition| {
            partition.pending.push(Event::new(transform, row.clone(), diff))
        });
    }

    fn flush_more(&mut self, out: &mut Outputs) -> bool {
        const VALUE: usize = 5;
        self.partitions.settle(256, |row, partition| {
            if let Err(error) = self.replayer.settle(row.cell(VALUE), partition, out) {
                self.faults.add(Stage::Derivation(self.replayer.id), error, 1);
            }
            !partition.reads.is_empty() && self.replayer.run.commits_matter
        })
    }
}

struct LogOperator {
    run: Arc<Run>,
    id: CollectionId,
    /// For each input, the transform that reads it.
    transforms: Vec<usize>,
    derivation: Option<LogDerivation>,
    offered: Vec<(usize, Entry)>,
    ending: Rc<Cell<bool>>,
    faults: Faults,
}

impl LogOperator {
    fn advance(&mut self) -> Result<Vec<Entry>> {
        let derivation = match &mut self.derivation {
            None if self.offered.is_empty() => return Ok(Vec::new()),
            None => self.derivation.insert(LogDerivation::new(&self.run, self.id)?),
            Some(derivation) => derivation,
        };
        derivation.advance(
            &self.run,
            std::mem::take(&mut self.offered),
            self.run.flags.input.now.filter(|_| self.ending.get()),
        )
    }
}

impl Stateful for LogOperator {
    type Input = Update;

    fn absorb(&mut self, port: usize, (row, ..): Update, _: &mut Outputs) {
        let [read, arrival, clock] = row.cells();
        let document = Rc::new(json::to_value(row.document.as_deref().unwrap_or(b"{}")));
        let entry = Entry {
            document,
            identity: identity(read),
            line: None,
            arrival: arrival.bytes().unwrap_or_default().to_vec(),
            clock: clock.integer(),
        };
        self.offered.push((self.transforms[port], entry));
    }

    fn flush(&mut self, out: &mut Outputs) {
        let published = self.advance().unwrap_or_else(|error| {
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });
        let mut scratch = Vec::new();
        for Entry { document, identity, arrival, clock, .. } in published {
            let Identity::Key(key) = identity else { continue };
            let cells = [
                Value::Json(&key),
                Value::Blob(&arrival),
                clock.map_or(Value::Null, Value::Integer),
            ];
            out.give(0, Row::new(&mut scratch, cells, Some(json::to_text(&document).into())), 1);
        }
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
        let replayer = Replayer {
            run: self.run.clone(),
            id,
            partitioning,
            database: None,
            scratch: Vec::new(),
        };
        self.stateful_rows(
            "Sqlite",
            inputs,
            by_key,
            TableOperator { partitions: Keyed::default(), replayer, faults: self.faults.clone() },
        )
    }

    /// What the lambdas of log derivation `id` publish: a key, an arrival and a clock. There is an
    /// input for each transform that reads another collection. State: the lambdas' tables, and the
    /// delayed reads.
    pub fn sqlite_log(&self, id: CollectionId, inputs: &[&Rows<'s>]) -> Rows<'s> {
        let transforms = self
            .run
            .collection(id)
            .transforms()
            .iter()
            .enumerate()
            .filter(|(_, transform)| transform.source != id);
        let operator = LogOperator {
            run: self.run.clone(),
            id,
            transforms: transforms.map(|(index, _)| index).collect(),
            derivation: None,
            offered: Vec::new(),
            ending: self.ending.clone(),
            faults: self.faults.clone(),
        };
        let nothing = self.concat(&[]);
        self.stateful_rows("Sqlite", &[inputs, &[&nothing]].concat(), to_one_worker, operator)
    }
}
