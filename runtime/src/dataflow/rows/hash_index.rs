//! An index from hashes to numbered entries. It holds no keys, so that it stays in cache.

use hashbrown::HashTable;

#[derive(Clone, Copy)]
struct Indexed {
    hash: u32,
    entry: u32,
}

/// Hands out entry numbers, and uses them again once they are free.
#[derive(Default)]
pub struct HashIndex {
    table: HashTable<Indexed>,
    free: Vec<u32>,
}

/// The table looks at both ends of a 64-bit hash.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl HashIndex {
    #[inline]
    pub fn find(&self, hash: u32, mut holds_key: impl FnMut(usize) -> bool) -> Option<usize> {
        let matches = |each: &Indexed| each.hash == hash && holds_key(each.entry as usize);
        self.table.find(spread(hash), matches).map(|found| found.entry as usize)
    }

    /// The entry that is almost certainly the key's, found without reading it.
    #[inline]
    pub fn guess(&self, hash: u32) -> Option<usize> {
        self.find(hash, |_| true)
    }

    /// An entry for a new key: one that was freed, or else the next.
    #[inline]
    pub fn insert(&mut self, hash: u32) -> usize {
        let next = || u32::try_from(self.table.len()).expect("a worker has under 2^32 keys");
        let entry = self.free.pop().unwrap_or_else(next);
        self.table.insert_unique(spread(hash), Indexed { hash, entry }, |each| spread(each.hash));
        entry as usize
    }

    pub fn size(&self) -> usize {
        self.table.allocation_size()
    }

    #[inline]
    pub fn remove(&mut self, hash: u32, entry: usize) {
        let found = self.table.find_entry(spread(hash), |each| each.entry as usize == entry);
        self.free.extend(found.map(|found| found.remove().0.entry));
    }
}
