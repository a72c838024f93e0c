//! For a run of one commit: keeps the groups in a hash map, and none of their rows.
//!
//! Once the map has used up its memory, the rows of any further keys are sorted instead.

use std::sync::Arc;

use super::results::emit;
use super::{Group, SortedGroups};
use crate::dataflow::Flow;
use crate::dataflow::operators::{Outputs, Stateful};
use crate::dataflow::rows::{Batch, Entries, KeyMap};
use crate::run::memory::Charge;

/// About what a group takes for each of its slots, with what they point to.
const SLOT_BYTES: usize = 160;

pub struct HashedGroups {
    groups: KeyMap<Group>,
    charge: Charge,
    is_full: bool,
    settling: Option<Entries<Group>>,
    others: SortedGroups,
}

impl HashedGroups {
    pub fn new(flow: &Flow, others: SortedGroups) -> HashedGroups {
        let charge = Charge::new(&flow.run.memory);
        HashedGroups { groups: KeyMap::default(), charge, is_full: false, settling: None, others }
    }
}

impl Stateful for HashedGroups {
    fn absorb(&mut self, _: usize, batch: Arc<Batch>, _: &mut Outputs) {
        let (SortedGroups { results, input, .. }, mut added) = (&mut self.others, 0);
        self.groups.expect(batch.hashes());
        for update in batch.iter() {
            if self.is_full && !self.groups.contains(update.key) {
                input.open().push(update);
                continue;
            }
            let group = self.groups.get_or_insert_with(update.key, || {
                added += SLOT_BYTES * (results.spec.slots.len() + 1) + update.row.text().len();
                Group::new(&results.spec)
            });
            results.update(group, update, None);
        }
        self.charge.add(added);
        self.is_full |= self.charge.is_excessive();
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        let groups = || std::mem::take(&mut self.groups).into_entries();
        let is_left =
            self.settling.get_or_insert_with(groups).visit(Batch::ROWS, |key, mut group| {
                emit(key.hash, self.others.results.row(key, &mut group, None), 1, out.only());
            });
        is_left || {
            self.charge.clear();
            self.others.flush(out)
        }
    }
}
