//! Sorts updates, and adds up those of equal rows.

use super::Update;

/// The first eight bytes as a number, which decides most comparisons of positions.
#[inline]
pub fn leading_bytes(position: &[u8]) -> u64 {
    position.first_chunk().map_or_else(
        || (1..).zip(position).map(|(at, byte)| u64::from(*byte) << (64 - 8 * at)).sum(),
        |first| u64::from_be_bytes(*first),
    )
}

/// The net effect of `updates`, in the order of keys, then positions, then rows.
///
/// An update that is alone stays even if its difference is 0, which is how a row replaces its key's last.
pub fn consolidate<'a>(updates: impl Iterator<Item = Update<'a>>) -> Vec<Update<'a>> {
    let mut unsorted = Vec::with_capacity(updates.size_hint().0);
    updates.for_each(|update| unsorted.push(update));
    // Sorting numbers that stand for the updates is much quicker than comparing the updates.
    let rank = |(index, update): (u32, &Update)| {
        u128::from(update.key.hash) << 96
            | u128::from(leading_bytes(update.position)) << 32
            | u128::from(index)
    };
    let mut ranks: Vec<u128> = (0..).zip(&unsorted).map(rank).collect();
    ranks.sort_unstable();

    let update = |rank: &u128| &unsorted[*rank as u32 as usize];
    let identity = |rank: &u128| (update(rank).key, update(rank).position, update(rank).row);
    let mut sorted = Vec::with_capacity(ranks.len());
    for same_hash in ranks.chunk_by_mut(|a, b| a >> 96 == b >> 96) {
        let key = update(&same_hash[0]).key;
        let is_one_key = same_hash[1..].iter().all(|rank| update(rank).key == key);
        for tied in same_hash.chunk_by_mut(|a, b| !is_one_key || a >> 32 == b >> 32) {
            if let [only] = tied {
                sorted.push(*update(only));
                continue;
            }
            tied.sort_unstable_by(|a, b| identity(a).cmp(&identity(b)));
            for equal in tied.chunk_by(|a, b| identity(a) == identity(b)) {
                let diff = equal.iter().map(|rank| update(rank).diff).sum();
                let is_left = diff != 0 || equal.len() == 1;
                sorted.extend(is_left.then_some(Update { diff, ..*update(&equal[0]) }));
            }
        }
    }
    sorted
}
