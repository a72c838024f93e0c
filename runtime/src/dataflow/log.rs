//! The operator that runs the SQL or the Python of a log derivation as it is written.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::batch::Batch;
use super::faults::{Faults, Stage};
use super::operator::{Outputs, Route, Stateful};
use super::program::identity;
use super::row::{ARRIVAL, CLOCK, IDENTITY};
use super::{Flow, Rows};
use crate::error::Result;
use crate::input::chunk::Ending;
use crate::json;
use crate::lambda::log::{Entry, LogDerivation};
use crate::run::{Identity, Run};
use crate::spec::CollectionId;
use crate::sql::Value;

struct LogOperator {
    run: Arc<Run>,
    id: CollectionId,
    /// For each input, the transform that reads it.
    transforms: Vec<usize>,
    derivation: Option<LogDerivation>,
    offered: Vec<(usize, Entry)>,
    ending: Rc<Cell<Ending>>,
    faults: Faults,
}

impl LogOperator {
    fn advance(&mut self) -> Result<Vec<Entry>> {
        let derivation = match &mut self.derivation {
            None if self.offered.is_empty() => return Ok(Vec::new()),
            None => self.derivation.insert(LogDerivation::new(&self.run, self.id)?),
            Some(derivation) => derivation,
        };
        derivation.advance(&self.run, std::mem::take(&mut self.offered), self.ending.get().now)
    }
}

impl Stateful for LogOperator {
    fn absorb(&mut self, port: usize, batch: Arc<Batch>, _: &mut Outputs) {
        for (row, _) in batch.iter() {
            let entry = Entry {
                document: Rc::new(json::to_value(row.text().unwrap_or(b"{}"))),
                identity: identity(row.cell(IDENTITY)),
                line: None,
                arrival: row.cell(ARRIVAL).bytes().unwrap_or_default().to_vec(),
                clock: row.cell(CLOCK).integer(),
            };
            self.offered.push((self.transforms[port], entry));
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let published = self.advance().unwrap_or_else(|error| {
            self.faults.add(Stage::Derivation(self.id), error, 1);
            Vec::new()
        });

        for Entry { document, identity, arrival, clock, .. } in published {
            let Identity::Key(key) = identity else { continue };
            let cells = [
                Value::Json(&key),
                Value::Blob(&arrival),
                clock.map_or(Value::Null, Value::Integer),
            ];
            out.to(0).push_cells(1, json::to_text(&document).into(), &cells);
        }
        false
    }
}

impl<'s> Flow<'s> {
    /// What log derivation `id` publishes: a key, an arrival and a clock. There is an input for each
    /// transform that reads another collection. State: the lambdas' tables, and the delayed reads.
    pub fn lambda_log(&self, id: CollectionId, inputs: &[&Rows<'s>]) -> Rows<'s> {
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
        self.stateful_rows(
            "LambdaLog",
            &[inputs, &[&nothing]].concat(),
            Route::ToFirstWorker,
            operator,
        )
    }
}
