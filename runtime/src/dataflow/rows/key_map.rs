//! A hash map for the working state of one commit. It uses the hashes that keys carry.

use hashbrown::HashTable;

use super::{Key, prefetch};

/// Below this many keys, their state is in the CPU cache already and is not prefetched.
const MANY: usize = 1024;

/// State that lies partly behind pointers.
pub trait Prefetch {
    fn prefetch(&self);
}

struct Entry<T> {
    hash: u32,
    key_length: u32,
    key_start: usize,
    value: T,
}

impl<T> Entry<T> {
    #[inline]
    fn key<'k>(&self, keys: &'k [u8]) -> Key<'k> {
        Key { hash: self.hash, bytes: &keys[self.key_start..][..self.key_length as usize] }
    }
}

pub struct KeyMap<T> {
    /// Each hash with the number of its entry. It holds no keys, so that it stays in cache.
    index: HashTable<(u32, u32)>,
    keys: Vec<u8>,
    entries: Vec<Entry<T>>,
}

/// Widens a hash, because the table uses both the high and the low bits of 64.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl<T> Default for KeyMap<T> {
    fn default() -> Self {
        KeyMap { index: HashTable::new(), keys: Vec::new(), entries: Vec::new() }
    }
}

impl<T: Prefetch> KeyMap<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn find(&self, key: Key<'_>) -> Option<usize> {
        let holds_key = |(hash, at): &(u32, u32)| {
            *hash == key.hash && self.entries[*at as usize].key(&self.keys) == key
        };
        self.index.find(spread(key.hash), holds_key).map(|(_, at)| *at as usize)
    }

    /// Prefetches the state of the keys that have these `hashes`.
    #[inline]
    pub fn expect(&self, hashes: impl Iterator<Item = u32>) {
        if self.entries.len() >= MANY {
            let found =
                hashes.filter_map(|hash| self.index.find(spread(hash), |own| own.0 == hash));
            let entries: Vec<_> = found.map(|(_, at)| &self.entries[*at as usize]).collect();
            entries.iter().for_each(|entry| prefetch(*entry));
            for entry in entries {
                prefetch(entry.key(&self.keys).bytes);
                entry.value.prefetch();
            }
        }
    }

    #[inline]
    pub fn contains(&self, key: Key<'_>) -> bool {
        self.find(key).is_some()
    }

    #[inline]
    pub fn get_or_insert_with(&mut self, key: Key<'_>, start: impl FnOnce() -> T) -> &mut T {
        let at = self.find(key).unwrap_or_else(|| {
            let (hash, at) = (key.hash, self.entries.len());
            let (key_start, key_length) = (self.keys.len(), key.bytes.len() as u32);
            self.keys.extend_from_slice(key.bytes);
            self.entries.push(Entry { hash, key_length, key_start, value: start() });
            let number = at.try_into().expect("memory holds under 2^32 keys");
            self.index.insert_unique(spread(hash), (hash, number), |(hash, _)| spread(*hash));
            at
        });
        &mut self.entries[at].value
    }

    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        std::mem::take(self).into_entries().visit(usize::MAX, |key, value| {
            keeps(&value).then(|| self.get_or_insert_with(key, || value));
        });
    }

    pub fn into_entries(self) -> Entries<T> {
        Entries { keys: self.keys, entries: self.entries.into_iter() }
    }
}

/// What a map held, in the order in which it was inserted.
pub struct Entries<T> {
    keys: Vec<u8>,
    entries: std::vec::IntoIter<Entry<T>>,
}

impl<T: Prefetch> Entries<T> {
    /// Takes out up to `most` entries, and says whether any are left.
    pub fn visit(&mut self, most: usize, mut visit: impl FnMut(Key<'_>, T)) -> bool {
        self.entries
            .as_slice()
            .iter()
            .take(most.min(MANY))
            .for_each(|entry| entry.value.prefetch());
        self.entries
            .by_ref()
            .take(most)
            .for_each(|entry| visit(entry.key(&self.keys), entry.value));
        self.entries.len() > 0
    }
}
