//! Multisets, as maps to how many times each member is there.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

/// Changes a count, and forgets it at zero.
pub fn count<K: Ord>(counts: &mut BTreeMap<K, isize>, key: K, diff: isize) {
    match counts.entry(key) {
        Entry::Occupied(entry) if *entry.get() + diff == 0 => drop(entry.remove_entry()),
        entry => *entry.or_default() += diff,
    }
}
