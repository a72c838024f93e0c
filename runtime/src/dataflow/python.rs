//! The operator of a table derivation in Python.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::batch::{Batch, net};
use super::faults::{Faults, Stage};
use super::operator::{Outputs, Route, Stateful};
use super::program::identity;
use super::{Flow, Rows};
use crate::input::chunk::Ending;
use crate::lambda::calls::{ModuleTable, Read};
use crate::run::Run;
use crate::semantics::arrival;
use crate::spec::CollectionId;
use crate::sql::Value;

struct Operator {
    run: Arc<Run>,
    id: CollectionId,
    table: ModuleTable<Vec<u8>>,
    /// For each transform. A read is as the SQLite operator takes it.
    pending: Vec<Vec<Arc<Batch>>>,
    ending: Rc<Cell<Ending>>,
    faults: Faults,
}

impl Stateful for Operator {
    fn absorb(&mut self, transform: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.pending[transform].push(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        if self.run.can_wait(self.id, &self.ending.get()) {
            return false;
        }
        let (mut removed, mut added) = (Vec::new(), BTreeMap::new());
        for (transform, batches) in self.pending.iter_mut().map(std::mem::take).enumerate() {
            for (row, diff) in net(batches.iter().map(|batch| &**batch)) {
                let [position, arrival] =
                    [1, 3].map(|cell| row.cell(cell).bytes().unwrap_or_default().to_vec());
                let (document, identity, time) = (
                    row.shared.cloned().unwrap_or_default(),
                    identity(row.cell(2)),
                    row.cell(4).integer(),
                );
                match diff > 0 {
                    true => {
                        drop(added.insert(
                            position,
                            Read { transform, document, identity, arrival, time },
                        ))
                    }
                    false => removed.push(position),
                }
            }
        }
        let updated =
            self.table.update(&self.run, &removed, added, |position, read, published, diff| {
                for ((key, document), row) in published.iter().zip(0..) {
                    let position = arrival::of_publication(position, 0, row);
                    let cells = [
                        Value::Json(key),
                        Value::Blob(&position),
                        Value::Blob(&read.arrival),
                        read.time.map_or(Value::Null, Value::Integer),
                    ];
                    out.to(0).push_cells(diff, document.clone(), &cells);
                }
            });
        updated.unwrap_or_else(|error| self.faults.add(Stage::Derivation(self.id), error, 1));
        false
    }
}

impl<'s> Flow<'s> {
    /// What the module of table derivation `id` publishes: a key, a position, and the arrival and
    /// time of the read. There is an input for each transform. State: every read, and what it published.
    pub fn python_table(&self, id: CollectionId, inputs: &[&Rows<'s>]) -> Rows<'s> {
        let operator = Operator {
            run: self.run.clone(),
            id,
            table: ModuleTable::new(id),
            pending: vec![Vec::new(); inputs.len()],
            ending: self.ending.clone(),
            faults: self.faults.clone(),
        };
        self.stateful_rows(
            "Python",
            &[inputs, &[&self.concat(&[])]].concat(),
            Route::ToFirstWorker,
            operator,
        )
    }
}
