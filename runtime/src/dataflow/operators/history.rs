//! The history of a derived table: its changes at each commit, in key order.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::Outputs;
use crate::dataflow::rows::{Batch, Header, Row, Update, consolidate};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::input::chunk::Ending;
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
    ending: Rc<Cell<Ending>>,
}

impl Persist for History {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.latest_clock);
    }
}

impl Restorable for History {}

impl Stateful for History {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.pending.push(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        // Each key, with its row before and after, in the order of their arrivals.
        let (mut keys, commit) = (BTreeMap::new(), self.ending.get().number.saturating_sub(1));
        for Update { row, diff, .. } in
            consolidate(self.pending.iter().flat_map(|each| each.iter()))
        {
            let key = Header::of(row).identity.expect_bytes();
            let (_, rows) =
                keys.entry(arrival::of_change(commit, key)).or_insert((key, [None, None]));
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
        let (run, id, ending) = (self.run.clone(), self.derivation, self.ending.clone());
        let history = History { run, id, pending: Vec::new(), latest_clock: None, ending };
        self.stateful(self.next_meter("history"), [rows.on_first_worker()], history)
    }
}
