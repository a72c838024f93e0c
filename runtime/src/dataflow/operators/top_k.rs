//! LIMIT and OFFSET: cuts each key's rows after the first few. No two rows of a key share a position.
//!
//! One trace has the rows, and another each key's *boundary*: the position of the last row before
//! the cut, with how many rows that makes. A change moves the boundary, and so costs the rows that
//! cross it, however many are kept.

use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use crate::dataflow::arrangement::{Batcher, Pinned, Run, Scan, StagedTrace, Trace};
use crate::dataflow::rows::{Batch, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::Cut;
use crate::sql::Value;

impl Cut {
    fn keeps(self, boundary: Option<Update<'_>>, position: &[u8]) -> bool {
        boundary.is_some_and(|last| position <= last.position) == matches!(self, Cut::Take(_))
    }
}

fn emit(update: Update<'_>, diff: isize, out: &mut Port) {
    out.local().push(Update::unkeyed(update.key.hash, update.row, diff));
}

struct TopK {
    cut: Cut,
    input: Batcher,
    rows: Trace,
    boundaries: StagedTrace,
}

impl TopK {
    fn settle(&mut self, run: Run<'_>, [rows, boundaries]: &[Pinned; 2], out: &mut Port) {
        let (key, changes) = (run.key, Vec::from_iter(run.clone()));
        let (Cut::Take(wanted) | Cut::Skip(wanted)) = self.cut;
        let old = boundaries.updates(key).next();
        let before = changes
            .iter()
            .take_while(|each| old.is_some_and(|last| each.position <= last.position));
        let mut count = old.and_then(|last| last.row.get(0).integer()).unwrap_or(0);
        count += before.map(|each| each.diff as i64).sum::<i64>();

        let mut cursor = rows.cursor(key);
        cursor.include(run);
        cursor.seek(&old.map_or(Vec::new(), |last| [last.position, &[0]].concat()));
        let step: i64 = if count < wanted { 1 } else { -1 };
        while count != wanted
            && let Some(row) = if step > 0 { cursor.next() } else { cursor.previous() }
        {
            count += step;
            // A row that has itself changed is emitted below.
            if changes.binary_search_by_key(&row.position, |each| each.position).is_err() {
                emit(row, if self.cut == Cut::Take(wanted) { step } else { -step } as isize, out);
            }
        }
        let new = cursor.previous();
        for change in changes {
            let boundary = if change.diff < 0 { old } else { new };
            self.cut.keeps(boundary, change.position).then(|| emit(change, change.diff, out));
        }
        old.into_iter().for_each(|old| self.boundaries.staged.open().push(old.negated()));
        if let Some(last) = new {
            self.boundaries.staged.open().push_values(
                (key, last.position),
                1,
                &[Value::Integer(count)],
                None,
            );
        }
    }
}

impl Stateful for TopK {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        let traces = [self.rows.pin(), self.boundaries.trace.pin()];
        part.runs().for_each(|run| self.settle(run, &traces, out.only()));
        drop((traces, part));
        let Some(whole) = whole else { return true };
        self.rows.insert(Some(whole));
        self.boundaries.commit();
        false
    }
}

impl Persist for TopK {
    fn persist(&mut self, archive: &mut Archive) {
        self.rows.persist(archive);
        self.boundaries.trace.persist(archive);
    }
}

impl Restorable for TopK {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let rows = self.rows.pin();
        self.boundaries.trace.pin().visit_next(scan, |last| {
            let mut cursor = rows.cursor(last.key);
            cursor.seek(&if let Cut::Skip(_) = self.cut {
                [last.position, &[0]].concat()
            } else {
                Vec::new()
            });
            cursor
                .take_while(|row| self.cut.keeps(Some(last), row.position))
                .for_each(|row| emit(row, 1, out));
        })
    }
}

impl<'s> Flow<'s> {
    /// The rows of each key on one side of `cut`, whose number is not zero. State: its input.
    pub fn top_k(&self, input: &Collection<'s>, cut: Cut) -> Collection<'s> {
        let meter = self.next_meter("top_k");
        let storage = self.storage(&meter);
        let (rows, boundaries) = (Trace::new(&storage), StagedTrace::new(&storage));
        self.stateful(
            meter,
            [input.stream()],
            TopK { cut, input: Batcher::new(&storage), rows, boundaries },
        )
    }
}
