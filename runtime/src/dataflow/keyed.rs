//! State by key, which remembers the keys that the commit in hand has touched.

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::row::hash;

struct Entry<T> {
    key: SmallVec<[u8; 48]>,
    hash: u64,
    touched: bool,
    state: T,
}

pub struct Keyed<T> {
    /// The place of each key's entry.
    index: HashTable<usize>,
    entries: Vec<Option<Entry<T>>>,
    free: Vec<usize>,
    touched: Vec<usize>,
}

impl<T> Default for Keyed<T> {
    fn default() -> Self {
        let index = HashTable::new();
        Keyed { index, entries: Vec::new(), free: Vec::new(), touched: Vec::new() }
    }
}

impl<T> Keyed<T> {
    #[inline]
    fn find(&self, hash: u64, key: &[u8]) -> Option<usize> {
        let holds = |at: &usize| self.entries[*at].as_ref().is_some_and(|own| *own.key == *key);
        self.index.find(hash, holds).copied()
    }

    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&T> {
        Some(&self.entries[self.find(hash(key), key)?].as_ref()?.state)
    }

    /// The state of `key`, which is about to change.
    #[inline]
    pub fn touch(&mut self, key: &[u8], start: impl FnOnce() -> T) -> &mut T {
        let hash = hash(key);
        let at = self.find(hash, key).unwrap_or_else(|| {
            self.insert(Entry {
                key: SmallVec::from_slice(key),
                hash,
                touched: false,
                state: start(),
            })
        });
        let entry = self.entries[at].as_mut().expect("the index holds only live entries");
        if !std::mem::replace(&mut entry.touched, true) {
            self.touched.push(at);
        }
        &mut entry.state
    }

    #[inline(never)]
    fn insert(&mut self, entry: Entry<T>) -> usize {
        let at = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        let hash_of = |at: &usize| self.entries[*at].as_ref().map_or(0, |entry| entry.hash);
        self.index.insert_unique(entry.hash, at, hash_of);
        self.entries[at] = Some(entry);
        at
    }

    /// Visits up to `most` touched keys, dropping the state of each for which `settle` gives false.
    /// Says whether any are left.
    pub fn settle(&mut self, most: usize, mut settle: impl FnMut(&[u8], &mut T) -> bool) -> bool {
        for at in self.touched.drain(self.touched.len().saturating_sub(most)..) {
            let Some(entry) = &mut self.entries[at] else { continue };
            entry.touched = false;
            if !settle(&entry.key, &mut entry.state) {
                if let Ok(indexed) = self.index.find_entry(entry.hash, |other| *other == at) {
                    indexed.remove();
                }
                self.entries[at] = None;
                self.free.push(at);
            }
        }
        !self.touched.is_empty()
    }
}
