//! A hash map for the working state of one commit. It uses the hashes that keys carry.

use std::ops::Range;

use super::{Batch, HashIndex, Key, prefetch};

/// The state of fewer keys than this is in cache already.
const MANY: usize = 1024;

/// State that lies partly behind pointers.
pub trait Prefetch {
    fn prefetch(&self);
}

struct Entry<T> {
    hash: u32,
    key: Range<usize>,
    value: T,
}

pub struct KeyMap<T> {
    index: HashIndex,
    keys: Vec<u8>,
    entries: Vec<Entry<T>>,
}

impl<T> Default for KeyMap<T> {
    fn default() -> Self {
        KeyMap { index: HashIndex::default(), keys: Vec::new(), entries: Vec::new() }
    }
}

impl<T: Prefetch> KeyMap<T> {
    #[inline]
    fn find(&self, key: Key<'_>) -> Option<usize> {
        self.index.find(key.hash, |at| self.keys[self.entries[at].key.clone()] == *key.bytes)
    }

    /// Prefetches the state of the keys of `batch`.
    #[inline]
    pub fn expect(&self, batch: &Batch) {
        if self.entries.len() >= MANY {
            let found = batch.hashes().filter_map(|hash| self.index.guess(hash));
            let entries: Vec<_> = found.map(|at| &self.entries[at]).collect();
            entries.iter().for_each(|entry| prefetch(*entry));
            for entry in entries {
                prefetch(&self.keys[entry.key.clone()]);
                entry.value.prefetch();
            }
        }
    }

    #[inline]
    pub fn get(&self, key: Key<'_>) -> Option<&T> {
        self.find(key).map(|at| &self.entries[at].value)
    }

    #[inline]
    pub fn get_or_insert_with(&mut self, key: Key<'_>, start: impl FnOnce() -> T) -> &mut T {
        let at = self.find(key).unwrap_or_else(|| {
            let range = self.keys.len()..self.keys.len() + key.bytes.len();
            self.keys.extend_from_slice(key.bytes);
            self.entries.push(Entry { hash: key.hash, key: range, value: start() });
            self.index.insert(key.hash)
        });
        &mut self.entries[at].value
    }

    /// Takes out up to `most` entries, and says whether any are left. Until none is, nothing may be
    /// looked up or inserted.
    pub fn drain(&mut self, most: usize, mut visit: impl FnMut(Key<'_>, T)) -> bool {
        let first = self.entries.len().saturating_sub(most);
        self.entries[first..].iter().for_each(|entry| entry.value.prefetch());
        for Entry { hash, key, value } in self.entries.drain(first..) {
            visit(Key { hash, bytes: &self.keys[key] }, value);
        }
        if first == 0 {
            *self = KeyMap::default();
        }
        first > 0
    }
}
