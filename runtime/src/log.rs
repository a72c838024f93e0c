//! A log derivation on SQLite: as Estuary runs it on one shard, with nothing taken back.

use std::rc::Rc;

use serde_json::Value;

use crate::arrival;
use crate::clock::Clock;
use crate::error::{Error, Result};
use crate::input::Origin;
use crate::lambda::{Database, Published};
use crate::run::{Identity, Run};
use crate::schedule::{Due, Read, Schedule};
use crate::spec::CollectionId;

/// The most rounds in which a derivation may read its own output within one commit.
const MAX_ROUNDS: usize = 10_000;
/// The most documents it may read back in one commit, beyond a hundred for each that started it.
const MAX_READ_BACK: usize = 1_000_000;

/// A document on its way to a lambda.
#[derive(Clone)]
pub struct Entry {
    pub document: Rc<Value>,
    pub identity: Identity,
    /// The input line that it stems from, where that is known.
    pub line: Option<Origin>,
    pub arrival: Vec<u8>,
    pub clock: Option<Clock>,
}

pub struct LogDerivation {
    id: CollectionId,
    database: Database,
    schedule: Schedule<Entry>,
}

impl LogDerivation {
    pub fn new(run: &Run, id: CollectionId) -> Result<Self> {
        let derivation = run.derivation(id);
        Ok(LogDerivation {
            id,
            database: Database::new(derivation)?,
            schedule: Schedule::new(&derivation.transforms),
        })
    }

    /// Offers each entry to its transform, and gives what is published, validated and in order.
    /// Delayed reads are also made up to `now`.
    pub fn advance(
        &mut self,
        run: &Run,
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
            due.into_iter().try_for_each(|read| self.read(run, &read, &mut published))?;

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
            "`{}` keeps reading its own output: the limit in one commit is {MAX_ROUNDS} rounds or {read_back_limit} documents",
            run.collection(self.id).name
        ))
        .hint("give the transform that reads it a condition under which it publishes nothing"))
    }

    pub fn delayed_reads(&self) -> usize {
        self.schedule.waiting()
    }

    fn read(&mut self, run: &Run, read: &Due<Entry>, published: &mut Vec<Entry>) -> Result<()> {
        let (collection, source) = (run.collection(self.id), &read.document);
        let lambda = |database: &mut Database| {
            let entry = |output: Published| {
                let document = collection.accept(output.document)?;
                Ok(Entry {
                    identity: Identity::Key(collection.key_of(&document).into()),
                    line: source.line,
                    document: Rc::new(document),
                    arrival: arrival::of_publication(&read.arrival, output.statement, output.row),
                    clock: read.clock,
                })
            };
            database
                .run(run.derivation(self.id), read.transform, &source.document)?
                .into_iter()
                .map(entry)
                .collect::<Result<Vec<_>>>()
        };
        let outcome = if run.model.skips_failures {
            self.database.atomically(lambda)
        } else {
            lambda(&mut self.database)
        };
        let outcome = outcome.map_err(|error| match run.model.skips_failures {
            true => {
                error.at(format!("transform `{}`", collection.transforms()[read.transform].name))
            }
            false => error.at(run.at_read(self.id, read.transform, &source.identity)),
        });
        published.extend(run.tolerate(self.id, source.line, outcome)?.into_iter().flatten());
        Ok(())
    }
}
