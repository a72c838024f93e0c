//! The greatest of a changing set of rows.

use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::batch::Batch;
use super::cells::pack;
use super::prefetch::prefetch;
use super::row::{Document, Row};
use crate::sql::Value;

/// A row with its rank. The bytes are inline, since the best is often replaced.
#[derive(Default)]
struct Ranked {
    rank: SmallVec<[u8; 40]>,
    cells: SmallVec<[u8; 48]>,
    document: Option<Document>,
}

impl Ranked {
    fn set(&mut self, rank: &[u8], cells: &[u8], document: Option<&Document>) {
        (self.rank, self.cells) = (SmallVec::from_slice(rank), SmallVec::from_slice(cells));
        self.document = document.cloned();
    }
}

/// A rank, with the cells and the document of its row.
type Candidate = (Box<[u8]>, Box<[u8]>, Option<Document>);

/// Changes are only logged until the best is taken back. Then they go to two heaps, of rows added
/// and of rows taken back. Equal tops cancel, so a change costs O(log n) whichever it touches.
#[derive(Default)]
struct Others {
    log: Batch,
    added: BinaryHeap<Candidate>,
    removed: BinaryHeap<Candidate>,
    best_is_stale: bool,
}

#[derive(Default)]
pub struct Pick {
    best: Option<Ranked>,
    others: Option<Box<Others>>,
}

impl Pick {
    #[inline]
    pub fn prefetch(&self, depth: usize) {
        match (&self.others, depth) {
            (Some(others), 0) => prefetch(&**others),
            (Some(others), _) => others.log.prefetch_end(),
            (None, _) => {}
        }
    }

    /// Adds a row or takes it back. If nothing will ever be taken back, only the best is kept.
    #[inline]
    pub fn update(&mut self, rank: &[u8], row: Row<'_>, diff: isize, append_only: bool) {
        let is_best = self.best.as_ref().is_none_or(|best| *best.rank <= *rank);
        if is_best && diff > 0 {
            self.best.get_or_insert_default().set(rank, row.packed, row.shared);
        }
        if !append_only {
            let others = self.others.get_or_insert_default();
            others.best_is_stale |= is_best && diff < 0;
            others.log.push_with(diff, row.shared.cloned(), |out| {
                pack(out, Value::Blob(rank));
                out.extend_from_slice(row.packed);
            });
        }
    }

    /// The best row. Call between commits, when all that was taken back had been added.
    pub fn settle(&mut self) -> Option<Row<'_>> {
        if let Some(others) = &mut self.others
            && (others.best_is_stale
                || 4 * others.log.retractions() > 16 + others.log.len() + others.added.len())
        {
            match others.greatest() {
                Some((rank, cells, document)) => {
                    self.best.get_or_insert_default().set(rank, cells, document.as_ref())
                }
                None => self.best = None,
            }
        }
        self.best.as_ref().map(|best| Row { packed: &best.cells, shared: best.document.as_ref() })
    }
}

impl Others {
    fn greatest(&mut self) -> Option<&Candidate> {
        self.best_is_stale = false;
        for (row, diff) in std::mem::take(&mut self.log).iter() {
            let heap = if diff > 0 { &mut self.added } else { &mut self.removed };
            let candidate = (row.key().into(), row.packed_from(1).into(), row.shared.cloned());
            heap.extend(std::iter::repeat_n(candidate, diff.unsigned_abs()));
        }
        if self.removed.len() > 8 && self.removed.len() * 3 > self.added.len() {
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
        self.added.peek()
    }
}

/// Turns ascending order into descending, for bytes that are not a prefix of one another.
#[inline]
pub fn invert(rank: &mut [u8]) {
    rank.iter_mut().for_each(|byte| *byte = !*byte);
}
