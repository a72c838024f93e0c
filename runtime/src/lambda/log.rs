//! A log derivation on SQLite or in a module: as Estuary runs it on one shard, with nothing taken back.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::input::origin::Origin;
use crate::json;
use crate::lambda::calls::Call;
use crate::lambda::{Database, Published};
use crate::run::{Identity, Run};
use crate::semantics::arrival;
use crate::semantics::clock::Clock;
use crate::semantics::schedule::{Due, Read, Schedule};
use crate::spec::{Collection, CollectionId};

/// The most rounds in which a derivation may read its own output within one commit.
const MAX_ROUNDS: usize = 10_000;
/// The most documents it may read back in one commit, beyond a hundred for each that started it.
const MAX_READ_BACK: usize = 1_000_000;

/// A document on its way to a lambda.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "shared_text")]
    pub document: Rc<Value>,
    pub identity: Identity,
    /// The input line that it stems from, where that is known.
    pub line: Option<Origin>,
    pub arrival: Vec<u8>,
    pub clock: Option<Clock>,
}

mod shared_text {
    use super::{Rc, Value};
    pub use crate::reduce::as_text::serialize;

    pub fn deserialize<'d, D: serde::Deserializer<'d>>(from: D) -> Result<Rc<Value>, D::Error> {
        crate::reduce::as_text::deserialize::<D, Value>(from).map(Rc::new)
    }
}

pub struct LogDerivation {
    id: CollectionId,
    pub schedule: Schedule<Entry>,
}

impl LogDerivation {
    pub fn new(run: &Run, id: CollectionId) -> Self {
        LogDerivation { id, schedule: Schedule::new(&run.derivation(id).transforms) }
    }

    /// Offers each entry to its transform, and gives what is published, validated and in order.
    /// Delayed reads are also made up to `now`. A module has no `database`.
    pub fn advance(
        &mut self,
        run: &Run,
        mut database: Option<&mut Database>,
        offered: Vec<(usize, Entry)>,
        now: Option<Clock>,
    ) -> Result<Vec<Entry>> {
        let transforms = run.collection(self.id).transforms();
        let read_back_limit = MAX_READ_BACK + 100 * offered.len();
        let (mut offered, mut published, mut read_back) = (offered, Vec::new(), 0);
        for _ in 0..=MAX_ROUNDS {
            let selected = offered
                .into_iter()
                .filter(|(t, entry)| transforms[*t].selector.selects(&entry.document, entry.clock));
            let reads = selected.map(|(transform, mut entry)| Read {
                transform,
                arrival: std::mem::take(&mut entry.arrival),
                clock: entry.clock,
                document: entry,
            });
            let mut due = self.schedule.order(reads.collect()).map_err(|read| {
                run.missing_clock(self.id, read.transform, &read.document.identity)
            })?;
            self.schedule.release(now, &mut due);
            let round = published.len();
            match &mut database {
                Some(database) => due.iter().try_for_each(|read| {
                    read_in_sql(run, self.id, database, read, &mut published)
                })?,
                // A document that fails can only be left out if it is a transaction of its own.
                None if run.model.skips_failures => due
                    .chunks(1)
                    .try_for_each(|read| read_in_module(run, self.id, read, &mut published))?,
                None => read_in_module(run, self.id, &due, &mut published)?,
            }

            let loops = (0..transforms.len()).filter(|t| transforms[*t].source == self.id);
            offered = loops
                .flat_map(|t| published[round..].iter().map(move |entry| (t, entry.clone())))
                .collect();
            read_back += offered.len();
            if offered.is_empty() {
                return Ok(published);
            } else if read_back > read_back_limit {
                break;
            }
        }
        Err(Error::new(format!(
            "`{}` keeps reading its own output: the limit in one commit is {MAX_ROUNDS} rounds \
             or {read_back_limit} documents",
            run.collection(self.id).name
        ))
        .hint("give the transform that reads it a condition under which it publishes nothing"))
    }

    pub fn delayed_reads(&self) -> usize {
        self.schedule.waiting()
    }
}

/// What `read` publishes as the `row` of a `statement`. `document` has been accepted.
fn entry(
    collection: &Collection,
    read: &Due<Entry>,
    document: Value,
    statement: usize,
    row: u64,
) -> Entry {
    Entry {
        identity: Identity::Key(collection.key_of(&document).into()),
        line: read.document.line,
        document: Rc::new(document),
        arrival: arrival::of_publication(&read.arrival, statement, row),
        clock: read.clock,
    }
}

fn read_in_sql(
    run: &Run,
    id: CollectionId,
    database: &mut Database,
    read: &Due<Entry>,
    published: &mut Vec<Entry>,
) -> Result<()> {
    let (collection, source) = (run.collection(id), &read.document);
    let documents = match run.read(id, read.transform, database, &source.document)? {
        Ok(documents) => documents,
        Err(error) if run.model.skips_failures => {
            let place = format!("transform `{}`", collection.transforms()[read.transform].name);
            return run.tolerate::<()>(id, source.line, Err(error.at(place))).map(drop);
        }
        Err(error) => {
            let document = (&source.identity, &json::to_text(&source.document)[..]);
            run.set_aside(run.reject_read(id, read.transform, document, error)?, 1);
            return Ok(());
        }
    };
    let entry =
        |Published { document, statement, row }| entry(collection, read, document, statement, row);
    published.extend(documents.into_iter().map(entry));
    Ok(())
}

fn read_in_module(
    run: &Run,
    id: CollectionId,
    reads: &[Due<Entry>],
    published: &mut Vec<Entry>,
) -> Result<()> {
    let texts: Vec<_> = reads.iter().map(|read| json::to_text(&read.document.document)).collect();
    let calls: Vec<_> = reads
        .iter()
        .zip(&texts)
        .map(|(read, document)| Call {
            transform: read.transform,
            document,
            identity: &read.document.identity,
        })
        .collect();
    let outcomes = run.tolerate(
        id,
        reads.first().and_then(|read| read.document.line),
        run.call_module(id, &calls),
    )?;
    for (read, (outcome, _)) in reads.iter().zip(outcomes.unwrap_or_default()) {
        let documents =
            outcome.map_err(|rejection| run.set_aside(rejection, 1)).unwrap_or_default();
        published.extend(documents.into_iter().zip(0..).map(|((_, text), row)| {
            entry(run.collection(id), read, json::to_value(&text), 0, row)
        }));
    }
    Ok(())
}
