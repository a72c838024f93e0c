//! The history of a derived table: its changes at each commit, in key order.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batch::{Batch, net};
use super::operator::{Outputs, Route, Stateful};
use super::row::CLOCK;
use super::{Flow, Row, Rows};
use crate::run::Run;
use crate::semantics::arrival;
use crate::semantics::clock::Clock;
use crate::spec::CollectionId;
use crate::sql::Value;

struct History {
    run: Arc<Run>,
    id: CollectionId,
    pending: Vec<Arc<Batch>>,
    latest_clock: Option<Clock>,
}

impl Stateful for History {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.pending.push(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        // Each key, with its row before and after, in the order of their arrivals.
        let mut keys = BTreeMap::new();
        for (row, diff) in net(self.pending.iter().map(|batch| &**batch)) {
            let (_, rows) = keys
                .entry(arrival::of_change(out.time, row.key()))
                .or_insert((row.key(), [None, None]));
            rows[usize::from(diff > 0)] = Some(row);
        }
        let collection = self.run.collection(self.id);
        for (arrival, (key, rows)) in keys {
            let [before, after] = rows.map(|row| row.and_then(Row::text));
            if before == after {
                continue;
            }
            let mut line = Vec::new();
            collection.write_change(&mut line, key, before.is_some(), after);
            let own = rows[1].and_then(|row| row.cell(CLOCK).integer());
            self.latest_clock = self.latest_clock.max(own);
            let clock = own.or(self.latest_clock).map_or(Value::Null, Value::Integer);
            out.to(0).push_cells(1, line.into(), &[Value::Json(key), Value::Blob(&arrival), clock]);
        }
        self.pending.clear();
        false
    }
}

impl<'s> Flow<'s> {
    /// The change documents of table `id`, from its rows. State: one commit's changes.
    pub fn history(&self, id: CollectionId, rows: &Rows<'s>) -> Rows<'s> {
        let history =
            History { run: self.run.clone(), id, pending: Vec::new(), latest_clock: None };
        self.stateful_rows("History", &[rows], Route::ToFirstWorker, history)
    }
}
