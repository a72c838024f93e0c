//! An index from hashes to numbered slots. It holds no keys, so that it stays in cache.

use hashbrown::HashTable;

#[derive(Clone, Copy)]
struct Indexed {
    hash: u32,
    slot: u32,
}

/// Hands out slot numbers, and uses them again once they are free.
#[derive(Default)]
pub struct SlotIndex {
    table: HashTable<Indexed>,
    free: Vec<u32>,
}

/// The table looks at both ends of a 64-bit hash.
#[inline]
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl SlotIndex {
    #[inline]
    pub fn find(&self, hash: u64, mut holds_key: impl FnMut(usize) -> bool) -> Option<usize> {
        let matches = |each: &Indexed| each.hash == hash as u32 && holds_key(each.slot as usize);
        self.table.find(spread(hash as u32), matches).map(|found| found.slot as usize)
    }

    /// The slot that is almost certainly the key's, found without reading it.
    #[inline]
    pub fn guess(&self, hash: u64) -> Option<usize> {
        self.find(hash, |_| true)
    }

    /// A slot for a new key: one that was freed, or else the next.
    #[inline]
    pub fn insert(&mut self, hash: u64) -> usize {
        let next = || u32::try_from(self.table.len()).expect("a worker has under 2^32 keys");
        let (hash, slot) = (hash as u32, self.free.pop().unwrap_or_else(next));
        self.table.insert_unique(spread(hash), Indexed { hash, slot }, |each| spread(each.hash));
        slot as usize
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, slot: usize) {
        let found = self.table.find_entry(spread(hash as u32), |each| each.slot as usize == slot);
        self.free.extend(found.map(|entry| entry.remove().0.slot));
    }
}
