//! The greatest of a changing set of rows.

use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::Row;

type Ranked = (SmallVec<[u8; 32]>, Row);

/// Two heaps, of rows added and of rows taken back. Equal tops cancel, so a change costs O(log n)
/// whichever row it touches, and adding is usually a push onto a vector.
#[derive(Default)]
pub struct Pick {
    added: BinaryHeap<Ranked>,
    removed: BinaryHeap<Ranked>,
}

impl Pick {
    /// If nothing will ever be taken back, only the best row is kept.
    #[inline]
    pub fn update(&mut self, rank: &[u8], row: &Row, diff: isize, append_only: bool) {
        if append_only {
            if self.added.peek().is_some_and(|(best, _)| **best >= *rank) {
                return;
            }
            self.added.clear();
        }
        let heap = if diff > 0 { &mut self.added } else { &mut self.removed };
        if heap.capacity() == 0 {
            heap.reserve_exact(1);
        }
        for _ in 0..diff.abs() {
            heap.push((SmallVec::from_slice(rank), row.clone()));
        }
    }

    /// Call between commits, when every row that was taken back had been added.
    pub fn settle(&mut self) {
        if self.removed.len() > 8 && self.removed.len() * 2 > self.added.len() {
            let mut removed =
                std::mem::take(&mut self.removed).into_sorted_vec().into_iter().peekable();
            let mut added = std::mem::take(&mut self.added).into_sorted_vec();
            added.retain(|entry| removed.next_if_eq(entry).is_none());
            self.added = added.into();
        }
        while !self.removed.is_empty() && self.removed.peek() == self.added.peek() {
            self.removed.pop();
            self.added.pop();
        }
    }

    pub fn best(&self) -> Option<&Row> {
        self.added.peek().map(|(_, row)| row)
    }
}

/// Turns ascending order into descending, for bytes that are not a prefix of one another.
#[inline]
pub fn invert(rank: &mut [u8]) {
    rank.iter_mut().for_each(|byte| *byte = !*byte);
}
