//! The history of a derived table: its changes at each commit, in key order.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::frame::Stateful;
use super::outputs::Outputs;
use crate::dataflow::rows::{Batch, Header, Row, Update, consolidate};
use crate::dataflow::{Collection, Flow};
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
        for Update { row, diff, .. } in
            consolidate(self.pending.iter().flat_map(|each| each.iter()))
        {
            let key = Header::of(row).identity.expect_bytes();
            let (_, rows) =
                keys.entry(arrival::of_change(out.time, key)).or_insert((key, [None, None]));
            rows[usize::from(diff > 0)] = Some(row);
        }
        let collection = self.run.collection(self.id);
        for (arrival, (key, rows)) in keys {
            let [before, after] = rows.map(|row| row.map(Row::text));
            if before == after {
                continue;
            }
            let mut line = Vec::new();
            collection.write_change(&mut line, key, before.is_some(), after);
            let own = rows[1].and_then(|row| Header::of(row).clock.integer());
            self.latest_clock = self.latest_clock.max(own);
            let clock = own.or(self.latest_clock).map_or(Value::Null, Value::Integer);
            let header =
                Header { identity: Value::Json(key), arrival: Value::Blob(&arrival), clock };
            out.only().local().push_unkeyed(1, &header.slots(), Some(&line.into()));
        }
        self.pending.clear();
        false
    }
}

impl<'s> Flow<'s> {
    /// The change documents of the derivation, from its rows. State: one commit's changes.
    pub fn history(&self, rows: &Collection<'s>) -> Collection<'s> {
        let (run, id) = (self.run.clone(), self.derivation);
        let history = History { run, id, pending: Vec::new(), latest_clock: None };
        self.stateful(self.next_meter("history"), [rows.on_first_worker()], history)
    }
}
