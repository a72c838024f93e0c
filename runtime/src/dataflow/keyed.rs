//! State by key, which remembers the keys that the commit in hand has touched.

use smallvec::SmallVec;

use super::batch::Batch;
use super::prefetch::prefetch;
use super::row::hash;
use super::slots::SlotIndex;

/// The state of fewer keys than this is in cache already.
const MANY: usize = 1024;

struct Entry<T> {
    key: SmallVec<[u8; 48]>,
    touched: bool,
    state: T,
}

pub struct Keyed<T> {
    index: SlotIndex,
    entries: Vec<Option<Entry<T>>>,
    touched: Vec<usize>,
}

impl<T> Default for Keyed<T> {
    fn default() -> Self {
        Keyed { index: SlotIndex::default(), entries: Vec::new(), touched: Vec::new() }
    }
}

/// State that lies partly behind pointers.
pub trait Prefetch {
    /// How many pointers deep it lies.
    const DEPTH: usize = 1;

    /// Prefetches what an update needs at one depth, counting from 0.
    fn prefetch_for_update(&self, depth: usize);

    /// The same, for ending a commit.
    fn prefetch_for_settling(&self, depth: usize) {
        self.prefetch_for_update(depth);
    }
}

impl<T: Prefetch> Keyed<T> {
    #[inline]
    fn find(&self, hash: u64, key: &[u8]) -> Option<usize> {
        self.index.find(hash, |at| self.entries[at].as_ref().is_some_and(|own| *own.key == *key))
    }

    #[inline]
    fn prefetch_slots(&self, slots: &[usize], deeper: fn(&T, usize)) {
        slots.iter().for_each(|at| prefetch(&self.entries[*at]));
        for depth in 0..T::DEPTH {
            let entries = slots.iter().filter_map(|at| self.entries[*at].as_ref());
            entries.for_each(|entry| deeper(&entry.state, depth));
        }
    }

    /// Prefetches the state of the keys of `batch`.
    #[inline]
    pub fn expect(&self, batch: &Batch) {
        if self.entries.len() >= MANY {
            let mut slots = Vec::with_capacity(batch.len());
            slots.extend(batch.iter().filter_map(|(row, _)| self.index.guess(hash(row.key()))));
            self.prefetch_slots(&slots, T::prefetch_for_update);
        }
    }

    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&T> {
        Some(&self.entries[self.find(hash(key), key)?].as_ref()?.state)
    }

    /// The state of `key`, which is about to change.
    #[inline]
    pub fn touch(&mut self, key: &[u8], start: impl FnOnce() -> T) -> &mut T {
        let hash = hash(key);
        let at = self.find(hash, key).unwrap_or_else(|| self.insert(hash, key, start()));
        let entry = self.entries[at].as_mut().expect("the index holds only live entries");
        if !std::mem::replace(&mut entry.touched, true) {
            self.touched.push(at);
        }
        &mut entry.state
    }

    #[inline(never)]
    fn insert(&mut self, hash: u64, key: &[u8], state: T) -> usize {
        let at = self.index.insert(hash);
        self.entries.resize_with(self.entries.len().max(at + 1), || None);
        self.entries[at] = Some(Entry { key: SmallVec::from_slice(key), touched: false, state });
        at
    }

    /// Visits up to `most` touched keys, dropping the state of each for which `settle` gives false.
    /// Says whether any are left.
    pub fn settle(&mut self, most: usize, mut settle: impl FnMut(&[u8], &mut T) -> bool) -> bool {
        let first = self.touched.len().saturating_sub(most);
        if self.entries.len() >= MANY {
            self.prefetch_slots(&self.touched[first..], T::prefetch_for_settling);
        }
        for at in self.touched.drain(first..) {
            let Some(entry) = &mut self.entries[at] else { continue };
            entry.touched = false;
            if !settle(&entry.key, &mut entry.state) {
                self.index.remove(hash(&entry.key), at);
                self.entries[at] = None;
            }
        }
        !self.touched.is_empty()
    }
}
