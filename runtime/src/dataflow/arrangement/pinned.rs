//! Reads a trace, whose pages stay in memory meanwhile.

use std::cell::Cell;
use std::rc::Rc;

use super::{Cursor, SortedBatch, StoredBatch};
use crate::dataflow::rows::{Key, Update};

/// About how many keys one step of a [`Scan`] takes.
const SCAN_KEYS: u64 = 256;

pub struct Pinned {
    /// The batches, oldest first.
    pub(super) batches: Vec<Rc<SortedBatch>>,
    pub(super) wasted: Option<Rc<Cell<usize>>>,
}

/// How far a walk through all of a trace's keys has got: the first hash that is still to come.
#[derive(Default)]
pub struct Scan(u64);

impl Scan {
    pub fn has_more(&self) -> bool {
        self.0 <= u32::MAX.into()
    }
}

impl Pinned {
    pub fn new(batches: &[StoredBatch]) -> Pinned {
        Pinned { batches: batches.iter().map(StoredBatch::pin).collect(), wasted: None }
    }

    /// Also takes in `batch`, which is not yet a part of the trace.
    #[must_use]
    pub fn with(mut self, batch: Option<&StoredBatch>) -> Pinned {
        self.batches.extend(batch.map(StoredBatch::pin));
        self
    }

    #[inline]
    pub fn cursor<'t>(&'t self, key: Key<'t>) -> Cursor<'t> {
        Cursor::new(&self.batches, key, self.wasted.as_deref())
    }

    /// All the updates of `key`, in order.
    #[inline]
    pub fn updates<'t>(&'t self, key: Key<'t>) -> Cursor<'t> {
        let mut cursor = self.cursor(key);
        cursor.seek(&[]);
        cursor
    }

    /// The newest update of `key`, in a trace whose rows replace each other. An empty row means
    /// that the key was deleted.
    #[inline]
    pub fn latest(&self, key: Key<'_>) -> Option<Update<'_>> {
        self.batches.iter().rev().find_map(|batch| batch.find(key))?.peek()
    }

    /// The row of `key` in such a trace, if it has one.
    #[inline]
    pub fn row_of(&self, key: Key<'_>) -> Option<Update<'_>> {
        self.latest(key).filter(|update| !update.row.bytes.is_empty())
    }

    /// Shows `visit` the updates of the next few keys, in order, and says whether there are more.
    pub fn visit_next(&self, scan: &mut Scan, visit: impl FnMut(Update<'_>)) -> bool {
        self.next_keys(scan).into_iter().flat_map(|key| self.updates(key)).for_each(visit);
        scan.has_more()
    }

    /// The next few keys, in order.
    pub fn next_keys(&self, scan: &mut Scan) -> Vec<Key<'_>> {
        let all: usize = self.batches.iter().map(|batch| batch.summary.keys).sum();
        let (first, mut keys) = (scan.0 as u32, Vec::new());
        scan.0 += ((SCAN_KEYS << 32) / (all as u64 + 1)).max(1);
        for batch in &self.batches {
            let later = batch.runs_from(batch.first_from(first)).map(|run| run.key);
            keys.extend(later.take_while(|key| u64::from(key.hash) < scan.0));
        }
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}
