//! A left join by key. Semi joins, anti joins and subqueries are this too, after a reduction.
//!
//! A commit's changes to the right side meet the old left side, and then those to the left side
//! meet the new right side. So a first commit takes nothing back.

use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Program, Runner};
use crate::dataflow::arrangement::{Batcher, Pinned, Run, Scan, Trace};
use crate::dataflow::rows::{Batch, Row, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::Blame;

struct LeftJoin {
    inputs: [Batcher; 2],
    left: Trace,
    right: Trace,
    runner: Runner,
}

impl LeftJoin {
    /// Emits some left rows of one key with their matches, or padded if they have none.
    fn match_left<'u>(
        &mut self,
        rows: impl Iterator<Item = Update<'u>>,
        right: &Pinned,
        out: &mut Port,
    ) {
        let mut rows = rows.peekable();
        let Some(key) = rows.peek().map(|first| first.key) else { return };
        let mut matches: smallvec::SmallVec<[_; 4]> = right.updates(key).collect();
        if matches.is_empty() {
            matches.push(Update::unkeyed(0, Row::EMPTY, 1));
        }
        rows.for_each(|own| self.pair(own, &matches, out));
    }

    fn pair(&mut self, own: Update<'_>, others: &[Update<'_>], out: &mut Port) {
        for other in others {
            self.runner.rows((own.key.hash, [own.row, other.row]), own.diff * other.diff, out);
        }
    }

    fn change_right(&mut self, changes: Run<'_>, [left, right]: &[Pinned; 2], out: &mut Port) {
        let mut rows = left.updates(changes.key);
        if rows.peek().is_none() {
            return;
        }
        let mut matches = right.updates(changes.key);
        let had_any = matches.peek().is_some();
        matches.include(changes.clone());
        matches.seek(&[]);
        let padding = isize::from(had_any) - isize::from(matches.peek().is_some());
        let padding = (padding != 0).then_some(Update::unkeyed(0, Row::EMPTY, padding));
        let changes: Vec<_> = changes.chain(padding).collect();
        rows.for_each(|own| self.pair(own, &changes, out));
    }
}

impl Stateful for LeftJoin {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.inputs[input].add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        if let Some((part, whole)) = self.inputs[1].next_part() {
            let traces = [self.left.pin(), self.right.pin()];
            traces.iter().for_each(|trace| trace.expect(part.hashes()));
            part.runs().for_each(|changes| self.change_right(changes, &traces, out.only()));
            drop((traces, part));
            self.right.insert(whole);
            return true;
        }
        let Some((part, whole)) = self.inputs[0].next_part() else { return false };
        let (right, is_left) = (self.right.pin(), whole.is_none());
        right.expect(part.hashes());
        part.runs().for_each(|changes| self.match_left(changes, &right, out.only()));
        drop(part);
        self.left.insert(whole.filter(|_| self.runner.run.commits_matter));
        is_left
    }
}

impl Persist for LeftJoin {
    fn persist(&mut self, archive: &mut Archive) {
        self.left.persist(archive);
        self.right.persist(archive);
    }
}

impl Restorable for LeftJoin {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let (left, right) = (self.left.pin(), self.right.pin());
        left.next_keys(scan)
            .into_iter()
            .for_each(|key| self.match_left(left.updates(key), &right, out));
        scan.has_more()
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each row of the first input, with each of the second that has its
    /// key, or else with an empty row. State: both inputs.
    pub fn left_join(
        &self,
        inputs: [&Collection<'s>; 2],
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let meter = self.next_meter("left_join");
        let storage = self.storage(&meter);
        let join = LeftJoin {
            inputs: [Batcher::new(&storage), Batcher::new(&storage)],
            left: Trace::new(&storage),
            right: Trace::new(&storage),
            runner: self.runner(blame, program),
        };
        self.stateful(meter, inputs.map(Collection::stream), join)
    }
}
