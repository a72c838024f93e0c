//! The operator of a table derivation that is a module.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::identity;
use crate::dataflow::arrangement::Scan;
use crate::dataflow::rows::{Batch, OpaqueRead, Publication, Update, consolidate};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Collection, Flow};
use crate::input::chunk::Ending;
use crate::lambda::calls::{ModuleTable, Read};
use crate::lambda::module::Published;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::semantics::arrival;
use crate::spec::CollectionId;
use crate::sql::Value;

struct Operator {
    run: Arc<Run>,
    id: CollectionId,
    table: ModuleTable<Vec<u8>>,
    /// Only the first worker gets any reads.
    is_on_first_worker: bool,
    pending: Vec<Arc<Batch>>,
    ending: Rc<Cell<Ending>>,
    faults: Faults,
}

fn emit((position, read, published): (&Vec<u8>, &Read, &[Published]), diff: isize, out: &mut Port) {
    for ((key, document), row) in published.iter().zip(0..) {
        let position = arrival::of_publication(position, 0, row);
        let slots = Publication {
            arrival: Value::Blob(&read.arrival),
            clock: read.time.map_or(Value::Null, Value::Integer),
            key: Value::Json(key),
            position: Value::Blob(&position),
        };
        out.local().push_unkeyed(diff, &slots.slots(), Some(document));
    }
}

impl Persist for Operator {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.table.held);
        if self.is_on_first_worker {
            archive.value(&mut lock(&self.run.modules[&self.id]).progress);
        }
    }
}

impl Restorable for Operator {
    fn dump(&mut self, _: &mut Scan, out: &mut Port) -> bool {
        self.table.reads().for_each(|read| emit(read, 1, out));
        false
    }
}

impl Stateful for Operator {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.pending.push(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        if self.run.can_wait(self.id, &self.ending.get()) {
            return false;
        }
        let (mut removed, mut added) = (Vec::new(), BTreeMap::new());
        let pending = std::mem::take(&mut self.pending);
        for Update { position, row, diff, .. } in
            consolidate(pending.iter().flat_map(|each| each.iter()))
        {
            if diff < 0 {
                removed.push(position.to_vec());
                continue;
            }
            let slots = OpaqueRead::of(row);
            let read = Read {
                transform: slots.transform.integer().expect("a read names its transform") as usize,
                document: row.document.expect("a read has its document").clone(),
                identity: identity(slots.identity),
                arrival: slots.arrival.expect_bytes().to_vec(),
                time: slots.time.integer(),
            };
            added.insert(position.to_vec(), read);
        }
        let updated =
            self.table.update(&self.run, &removed, added, |position, read, published, diff| {
                emit((position, read, published), diff, out.only())
            });
        updated.unwrap_or_else(|error| self.faults.add(Stage::Derivation(self.id), error, 1));
        false
    }
}

impl<'s> Flow<'s> {
    /// The [`Publication`]s of the derivation's module, given each transform's [`OpaqueRead`]s.
    /// State: every read, and what it published.
    fn module_table(&self, kind: &'static str, inputs: &[&Collection<'s>]) -> Collection<'s> {
        let operator = Operator {
            run: self.run.clone(),
            id: self.derivation,
            table: ModuleTable::new(self.derivation),
            is_on_first_worker: self.scope.index() == 0,
            pending: Vec::new(),
            ending: self.ending.clone(),
            faults: self.faults.clone(),
        };
        let inputs = inputs.iter().map(|input| input.on_first_worker()).chain([self.nothing()]);
        self.stateful(self.next_meter(kind), inputs, operator)
    }

    pub fn python_table(&self, inputs: &[&Collection<'s>]) -> Collection<'s> {
        self.module_table("python_table", inputs)
    }

    pub fn typescript_table(&self, inputs: &[&Collection<'s>]) -> Collection<'s> {
        self.module_table("typescript_table", inputs)
    }
}
