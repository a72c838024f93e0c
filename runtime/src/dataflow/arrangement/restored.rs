//! The batches that a trace starts with, from a checkpoint.
//!
//! They stay out of the spine, which would merge them as they went in, and so make a restart cost as
//! much as the state is large. They are merged with each other only as a later checkpoint is saved.

use super::StoredBatch;
use super::merger::merge;
use crate::dataflow::storage::{Archive, Storage};

pub struct Restored {
    /// The oldest comes first.
    pub batches: Vec<StoredBatch>,
    pub(super) storage: Storage,
}

impl Restored {
    pub fn new(storage: &Storage) -> Restored {
        Restored { batches: Vec::new(), storage: storage.clone() }
    }

    /// Saves its batches and the `recent` ones, or loads them all as its own.
    pub(super) fn persist_with(&mut self, recent: Vec<StoredBatch>, archive: &mut Archive) {
        self.level();
        let mut count = self.batches.len() + recent.len();
        archive.value(&mut count);
        if archive.is_saving() {
            self.batches.iter().chain(&recent).for_each(|batch| batch.save(archive));
        } else {
            self.batches = (0..count).map(|_| StoredBatch::load(&self.storage, archive)).collect();
        }
    }

    /// Merges until each batch is smaller than the one before the last, by a power of two.
    fn level(&mut self) {
        let level = |batch: &StoredBatch| batch.len().ilog2();
        let is_crowded = |[first, _, third]: &[StoredBatch; 3]| level(first) <= level(third);
        while let Some(first) = self.batches.array_windows().rposition(is_crowded) {
            let at = first + usize::from(self.batches[first].len() > self.batches[first + 2].len());
            let merged = merge(&self.batches[at], &self.batches[at + 1]);
            self.batches.splice(at..at + 2, merged);
        }
    }
}
