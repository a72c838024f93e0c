//! Sorts a commit's updates, and takes their keys in the order in which the traces have them.

use std::sync::Arc;

use super::results::emit;
use super::{Group, Results};
use crate::dataflow::Flow;
use crate::dataflow::arrangement::{Batcher, Builder, Merging, Part, Scan, StoredBatch, Trace};
use crate::dataflow::operators::{Outputs, Port, Restorable, Stateful};
use crate::dataflow::rows::{Batch, Row, Update, prefetch};
use crate::dataflow::storage::{Archive, Persist, Storage};

pub struct SortedGroups {
    pub results: Results,
    pub input: Batcher,
    /// True if nothing will ever be taken back, so no candidates are kept.
    only_appends: bool,
    /// Whether a group can get more rows once it has been settled.
    is_lasting: bool,
    groups: Trace,
    candidates: Trace,
    /// The current commit's updates to the trace of groups and to the trace of candidates.
    new_groups: Builder,
    new_candidates: Builder,
    /// The candidates of the part in hand.
    recorded: Batcher,
    noted: Vec<u8>,
    storage: Storage,
}

impl SortedGroups {
    pub fn new(flow: &Flow, results: Results, storage: &Storage) -> SortedGroups {
        SortedGroups {
            results,
            input: Batcher::new(storage),
            only_appends: flow.only_appends(),
            is_lasting: flow.run.commits_matter,
            groups: Trace::new(storage),
            candidates: Trace::new(storage),
            new_groups: Builder::new(storage, Merging::Replaces),
            new_candidates: Builder::new(storage, Merging::Adds),
            recorded: Batcher::new(storage),
            noted: Vec::new(),
            storage: storage.clone(),
        }
    }

    /// Emits the changes of the keys of `part`, and gives their new candidates.
    fn settle(&mut self, part: &Part, out: &mut Port) -> Option<StoredBatch> {
        let trace = self.groups.pin();
        trace.expect(part.hashes());
        let stored: Vec<_> =
            part.runs().map(|run| trace.row_of(run.key).map(|old| old.row)).collect();
        stored.iter().flatten().for_each(|row| prefetch(row.bytes));
        let mut groups = Vec::with_capacity(stored.len());
        for (run, stored) in part.runs().zip(&stored) {
            let mut group = stored.map_or_else(|| Group::new(&self.results.spec), Group::load);
            let key = run.key;
            for update in run {
                let staged = (!self.only_appends).then_some(&mut self.recorded);
                self.results.update(&mut group, update, staged);
            }
            groups.push((key, group));
        }

        let recorded = self.recorded.sort();
        let candidates =
            (!self.only_appends).then(|| self.candidates.pin().with(recorded.as_ref()));
        for ((key, mut group), stored) in groups.into_iter().zip(stored) {
            let new = self.results.row(key, &mut group, candidates.as_ref());
            let old = stored.map_or(Row::EMPTY, |stored| stored.split_note().0);
            if old != new {
                emit(key.hash, old, -1, out);
                emit(key.hash, new, 1, out);
            }
            let (existed, exists) = (stored.is_some(), !group.is_empty());
            if self.is_lasting && (existed || exists) {
                let row = match exists {
                    true => new.with_note(&mut self.noted, |note| group.store(note)),
                    false => Row::EMPTY,
                };
                let diff = isize::from(exists) - isize::from(existed);
                self.new_groups.push(Update { key, position: &[], row, diff });
            }
        }
        recorded
    }
}

impl Stateful for SortedGroups {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.input.add(batch);
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let Some((part, whole)) = self.input.next_part() else { return false };
        if let Some(recorded) = self.settle(&part, out.only()) {
            self.new_candidates.append(&recorded.pin());
        }
        if whole.is_some() {
            let fresh = |merging| Builder::new(&self.storage, merging);
            let groups = std::mem::replace(&mut self.new_groups, fresh(Merging::Replaces));
            let candidates = std::mem::replace(&mut self.new_candidates, fresh(Merging::Adds));
            self.groups.insert(groups.finish());
            self.candidates.insert(candidates.finish());
        }
        whole.is_none()
    }
}

impl Persist for SortedGroups {
    fn persist(&mut self, archive: &mut Archive) {
        self.results.persist(archive);
        self.groups.persist(archive);
        self.candidates.persist(archive);
    }
}

impl Restorable for SortedGroups {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let trace = self.groups.pin();
        for stored in trace.next_keys(scan).into_iter().filter_map(|key| trace.row_of(key)) {
            emit(stored.key.hash, stored.row.split_note().0, 1, out);
        }
        scan.has_more()
    }
}
