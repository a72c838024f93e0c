//! The history of a derived table: its changes at each commit, in key order.

use std::collections::BTreeMap;
use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;

use super::operator::{Outputs, Stateful, Update, to_one_worker};
use super::row::CLOCK;
use super::{Flow, Row, Rows};
use crate::arrival;
use crate::clock::Clock;
use crate::run::Run;
use crate::spec::CollectionId;
use crate::sql::Value;

struct History {
    run: Arc<Run>,
    id: CollectionId,
    updates: Vec<(Row, isize)>,
    latest_clock: Option<Clock>,
}

impl Stateful for History {
    type Input = Update;

    fn absorb(&mut self, _: usize, (row, _, diff): Update, _: &mut Outputs) {
        self.updates.push((row, diff));
    }

    fn flush(&mut self, out: &mut Outputs) {
        consolidate(&mut self.updates);
        // Each key, with its row before and after, in the order of their arrivals.
        let mut changes = BTreeMap::new();
        for (row, diff) in &self.updates {
            let (_, rows) = changes
                .entry(arrival::of_change(out.time, row.key()))
                .or_insert((row.key(), [None, None]));
            rows[usize::from(*diff > 0)] = Some(row);
        }
        let mut scratch = Vec::new();
        for (arrival, (key, rows)) in changes {
            let [before, after] = rows.map(|row| row.and_then(|row| row.document.as_deref()));
            let Some(line) = self.run.collection(self.id).change(key, before, after) else {
                continue;
            };
            let own = rows[1].and_then(|row| row.cell(CLOCK).integer());
            self.latest_clock = self.latest_clock.max(own);
            let cells = [
                Value::Json(key),
                Value::Blob(&arrival),
                own.or(self.latest_clock).map_or(Value::Null, Value::Integer),
            ];
            out.give(0, Row::new(&mut scratch, cells, Some(Arc::from(&*line))), 1);
        }
        self.updates.clear();
    }
}

impl<'s> Flow<'s> {
    /// The change documents of table `id`, from its rows. State: one commit's changes.
    pub fn history(&self, id: CollectionId, rows: &Rows<'s>) -> Rows<'s> {
        let history =
            History { run: self.run.clone(), id, updates: Vec::new(), latest_clock: None };
        self.stateful_rows("History", &[rows], to_one_worker, history)
    }
}
