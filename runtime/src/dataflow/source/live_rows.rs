//! Keeps the live rows of a source, and turns a commit's events into changes to them.
//!
//! A trace has each key's row. The rows that the commit in hand has touched are in a hash map, which
//! is sorted into a batch as the commit ends, or sooner if it outgrows memory.

use super::layout::Layout;
use super::live_row::{LiveRow, Scratch};
use super::reader::Event;
use crate::dataflow::arrangement::{Batcher, Merging, Pinned, Scan, Trace};
use crate::dataflow::rows::{Batch, Entries, Header, Key, KeyMap, Row, Update};
use crate::dataflow::storage::{Archive, Persist, Storage};
use crate::error::Result;
use crate::run::memory::Charge;
use crate::semantics::change::Effect;
use crate::spec::Collection;

/// What the map takes for a row, beside the row's own bytes.
const ENTRY_BYTES: usize = 192;
/// The map is not flushed while it has fewer keys than this.
const MANY: usize = 1 << 14;

pub struct LiveRows {
    touched: KeyMap<LiveRow>,
    /// How many of the touched keys have a row.
    touched_rows: usize,
    /// The bytes by which they have grown since they were last charged for.
    growth: isize,
    charge: Charge,
    staged: Batcher,
    trace: Trace,
    is_lasting: bool,
    /// In a run of one commit, the rows go straight from the map.
    leaving: Option<Entries<LiveRow>>,
}

/// Where a row is looked for if the map lacks it: among those spilled in this commit, then in the trace.
pub struct Earlier([Option<Pinned>; 2]);

impl Persist for LiveRows {
    fn persist(&mut self, archive: &mut Archive) {
        self.trace.persist(archive);
    }
}

impl LiveRows {
    pub fn new(storage: &Storage, is_lasting: bool) -> LiveRows {
        LiveRows {
            touched: KeyMap::default(),
            touched_rows: 0,
            growth: 0,
            charge: Charge::new(&storage.cache.memory),
            staged: Batcher::with(storage, Merging::Replaces),
            trace: Trace::new(storage),
            is_lasting,
            leaving: None,
        }
    }

    /// Gets ready to change the rows that have these `hashes`.
    pub fn expect(&self, hashes: impl Iterator<Item = u32> + Clone) -> Earlier {
        self.touched.expect(hashes.clone());
        let trace = self.is_lasting.then(|| self.trace.pin());
        trace.iter().for_each(|trace| trace.expect(hashes.clone()));
        Earlier([self.staged.spilled(), trace])
    }

    /// Applies an event, and gives by how many that changes the number of rows.
    #[inline]
    pub fn change(
        &mut self,
        (layout, collection): (&Layout, &Collection),
        Earlier(earlier): &Earlier,
        (event, update): (&Event, Update<'_>),
        scratch: &mut Scratch,
    ) -> Result<isize> {
        let key = Key { bytes: Header::of(update.row).identity.expect_bytes(), ..update.key };
        let live = self.touched.get_or_insert_with(key, || {
            let stored = earlier.iter().flatten().find_map(|trace| trace.latest(key));
            let live = stored.map_or_else(LiveRow::default, |stored| LiveRow::load(stored.row));
            self.growth += (ENTRY_BYTES + live.size()).cast_signed();
            self.touched_rows += usize::from(live.existed);
            live
        });
        let (had_row, size) = (live.row.is_some(), live.size());
        live.row = match (&event.effect, had_row) {
            (Effect::Upsert { .. }, true) => {
                layout.update(collection, live, (update.row, event.members), scratch)?
            }
            (Effect::Upsert { .. }, false) => {
                (live.published_at, live.members) = (event.published_at, event.members);
                Some(layout.create(live, update.row, scratch))
            }
            _ => None,
        };
        let added = isize::from(live.row.is_some()) - isize::from(had_row);
        self.growth += live.size().cast_signed() - size.cast_signed();
        self.touched_rows = self.touched_rows.wrapping_add_signed(added);
        Ok(added)
    }

    /// Keeps the map within memory, and in proportion to the rows that it holds.
    pub fn make_room(&mut self) {
        if self.growth > 0 {
            self.charge.add(std::mem::take(&mut self.growth).cast_unsigned());
        }
        if self.charge.is_excessive() {
            self.stage();
            self.staged.spill();
        } else if !self.is_lasting && self.touched.len() > 2 * self.touched_rows + MANY {
            let all = self.touched.len();
            self.touched.retain(|live| live.existed || live.row.is_some());
            self.growth -= (ENTRY_BYTES * (all - self.touched.len())).cast_signed();
            self.touched_rows = self.touched.len();
        }
    }

    /// Moves the touched rows to the batcher.
    fn stage(&mut self) {
        self.charge.clear();
        (self.touched_rows, self.growth) = (0, 0);
        let mut noted = Vec::new();
        std::mem::take(&mut self.touched).into_entries().visit(usize::MAX, |key, live| {
            if live.existed || live.row.is_some() {
                let diff = isize::from(live.row.is_some()) - isize::from(live.existed);
                let row = live.stored(&mut noted);
                self.staged.open().push(Update { key, position: &[], row, diff });
            }
        });
    }

    /// Gives `emit` some of the commit's changes, and says whether there are more.
    pub fn flush(&mut self, mut emit: impl FnMut(Update<'_>)) -> bool {
        if !self.is_lasting && self.touched.len() > 0 && self.staged.spilled().is_none() {
            self.charge.clear();
            self.leaving = Some(std::mem::take(&mut self.touched).into_entries());
        }
        if let Some(mut leaving) = self.leaving.take() {
            let is_left = leaving.visit(Batch::ROWS, |key, live| {
                live.row.iter().for_each(|row| emit(Update::unkeyed(key.hash, row.row(), 1)))
            });
            self.leaving = is_left.then_some(leaving);
            return is_left;
        }
        self.stage();
        let Some((part, whole)) = self.staged.next_part() else { return false };
        let trace = self.trace.pin();
        let changes = part.runs().flatten();
        trace.expect(changes.clone().filter(|each| each.diff <= 0).map(|each| each.key.hash));
        for Update { key, row, diff, .. } in changes {
            let old = (diff <= 0).then(|| trace.row_of(key)).flatten();
            let [old, new] = [old.map_or(Row::EMPTY, |old| old.row), row].map(without_note);
            if old != new {
                old.into_iter().for_each(|row| emit(Update::unkeyed(key.hash, row, -1)));
                new.into_iter().for_each(|row| emit(Update::unkeyed(key.hash, row, 1)));
            }
        }
        drop((trace, part));
        let is_left = whole.is_none();
        self.trace.insert(whole.filter(|_| self.is_lasting));
        is_left
    }

    /// Gives `emit` the next few of all the rows, and says whether there are more.
    pub fn dump(&self, scan: &mut Scan, mut emit: impl FnMut(Update<'_>)) -> bool {
        let trace = self.trace.pin();
        for stored in trace.next_keys(scan).into_iter().filter_map(|key| trace.row_of(key)) {
            emit(Update::unkeyed(stored.key.hash, stored.row.split_note().0, 1));
        }
        scan.has_more()
    }
}

#[inline]
fn without_note(stored: Row<'_>) -> Option<Row<'_>> {
    (!stored.bytes.is_empty()).then(|| stored.split_note().0)
}
