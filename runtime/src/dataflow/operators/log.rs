//! The operator that runs the SQL or the module of a log derivation as it is written.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::database::KeptDatabase;
use super::frame::{Restorable, Stateful};
use super::outputs::Outputs;
use super::program::identity;
use crate::dataflow::rows::{Batch, Header, Publication, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::error::Result;
use crate::input::chunk::Ending;
use crate::json;
use crate::lambda::log::{Entry, LogDerivation};
use crate::run::mutex::lock;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;
use crate::sql::Value;

struct LogOperator {
    run: Arc<Run>,
    id: CollectionId,
    /// For each input, the transform that reads it.
    transforms: Vec<usize>,
    derivation: LogDerivation,
    database: KeptDatabase,
    /// Only the first worker gets any reads.
    is_on_first_worker: bool,
    offered: Vec<(usize, Entry)>,
    ending: Rc<Cell<Ending>>,
    faults: Faults,
}

impl LogOperator {
    fn advance(&mut self) -> Result<Vec<Entry>> {
        if self.offered.is_empty() && self.derivation.delayed_reads() == 0 {
            return Ok(Vec::new());
        }
        let is_sql = self.run.collection(self.id).module().is_none();
        let database = is_sql.then(|| self.database.get()).transpose()?;
        let (offered, now) = (std::mem::take(&mut self.offered), self.ending.get().now);
        self.derivation.advance(&self.run, database, offered, now)
    }
}

impl Persist for LogOperator {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.derivation.schedule);
        self.database.persist(archive);
        if let Some(module) = self.run.modules.get(&self.id).filter(|_| self.is_on_first_worker) {
            archive.value(&mut lock(module).progress);
        }
    }
}

impl Restorable for LogOperator {}

impl Stateful for LogOperator {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for Update { row, .. } in batch.iter() {
            let header = Header::of(row);
            let entry = Entry {
                document: Rc::new(json::to_value(row.text())),
                identity: identity(header.identity),
                line: None,
                arrival: header.arrival.expect_bytes().to_vec(),
                clock: header.clock.integer(),
            };
            self.offered.push((self.transforms[input], entry));
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let published = self.advance().unwrap_or_else(|error| {
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });

        for Entry { document, identity, arrival, clock, .. } in published {
            let Identity::Key(key) = identity else { continue };
            let (key, arrival) = (Value::Json(&key), Value::Blob(&arrival));
            let clock = clock.map_or(Value::Null, Value::Integer);
            let slots = Publication { arrival, clock, key, position: arrival };
            out.only().local().push_unkeyed(
                1,
                &slots.slots(),
                Some(&json::to_text(&document).into()),
            );
        }
        false
    }
}

impl<'s> Flow<'s> {
    /// The [`Publication`]s of a log derivation. There is an input for each transform that reads
    /// another collection. State: the lambdas' tables, and the delayed reads.
    pub fn lambda_log(&self, inputs: &[&Collection<'s>]) -> Collection<'s> {
        let id = self.derivation;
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
            derivation: LogDerivation::new(&self.run, id),
            database: self.database(),
            is_on_first_worker: self.scope.index() == 0,
            offered: Vec::new(),
            ending: self.ending.clone(),
            faults: self.faults.clone(),
        };
        let inputs = inputs.iter().map(|input| input.on_first_worker()).chain([self.nothing()]);
        self.stateful(self.next_meter("lambda_log"), inputs, operator)
    }
}
