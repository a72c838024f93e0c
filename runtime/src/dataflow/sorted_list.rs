//! A sorted list in chunks, so that a change anywhere in it moves only a few items.
//!
//! Most keys have few events. Their list is one vector, which is denser than any tree.

use std::cmp::Ordering;

use smallvec::SmallVec;

/// A chunk of more than twice this length is cut into chunks of this length.
const CHUNK: usize = 64;

/// The place of an item. It stays valid until the list is next merged into or tidied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Index {
    chunk: usize,
    offset: usize,
}

impl Index {
    pub const FIRST: Index = Index { chunk: 0, offset: 0 };

    /// Roughly how many items lie between the two.
    pub fn distance(self, other: Index) -> usize {
        (self.chunk * CHUNK + self.offset).abs_diff(other.chunk * CHUNK + other.offset)
    }
}

pub struct SortedList<T> {
    /// None of them is empty.
    chunks: SmallVec<[Vec<T>; 1]>,
    len: usize,
}

impl<T> Default for SortedList<T> {
    fn default() -> Self {
        SortedList { chunks: SmallVec::new(), len: 0 }
    }
}

impl<T> std::ops::Index<Index> for SortedList<T> {
    type Output = T;

    #[inline]
    fn index(&self, at: Index) -> &T {
        &self.chunks[at.chunk][at.offset]
    }
}

impl<T> SortedList<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn last(&self) -> Option<&T> {
        self.chunks.last()?.last()
    }

    #[inline]
    pub fn get(&self, at: Index) -> Option<&T> {
        self.chunks.get(at.chunk)?.get(at.offset)
    }

    #[inline]
    pub fn get_mut(&mut self, at: Index) -> Option<&mut T> {
        self.chunks.get_mut(at.chunk)?.get_mut(at.offset)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.chunks.iter_mut().flatten()
    }

    /// The place after the item `at`, which may be the end of the list.
    #[inline]
    pub fn after(&self, at: Index) -> Index {
        match at.offset + 1 < self.chunks[at.chunk].len() {
            true => Index { offset: at.offset + 1, ..at },
            false => Index { chunk: at.chunk + 1, offset: 0 },
        }
    }

    #[inline]
    pub fn before(&self, at: Index) -> Option<Index> {
        if let Some(offset) = at.offset.checked_sub(1) {
            return Some(Index { offset, ..at });
        }
        let chunk = at.chunk.checked_sub(1)?;
        Some(Index { chunk, offset: self.chunks[chunk].len() - 1 })
    }

    /// The place of the first item for which `is_earlier` is false, or else the end.
    #[inline]
    pub fn partition_point(&self, is_earlier: impl Fn(&T) -> bool) -> Index {
        let chunk = self.chunks.partition_point(|items| items.last().is_some_and(&is_earlier));
        let offset = self.chunks.get(chunk).map_or(0, |items| items.partition_point(is_earlier));
        Index { chunk, offset }
    }

    /// Adds `items`, which are sorted and distinct, and gives their places. One that equals an item
    /// of the list is combined with it.
    pub fn merge(
        &mut self,
        items: Vec<T>,
        order: impl Fn(&T, &T) -> Ordering,
        combine: impl Fn(T, T) -> T,
    ) -> Vec<Index> {
        if self.is_empty() && !items.is_empty() {
            self.len = items.len();
            self.chunks.push(items);
            return (0..self.len).map(|offset| Index { chunk: 0, offset }).collect();
        }
        let mut places = Vec::with_capacity(items.len());
        let mut items = items.into_iter().peekable();
        while let Some(first) = items.peek() {
            let (found, last) =
                (self.partition_point(|old| order(old, first).is_lt()), self.chunks.len() - 1);
            let chunk = found.chunk.min(last);
            let merged = &mut self.chunks[chunk];
            self.len -= merged.len();
            let kept = if found.chunk > last { merged.len() } else { found.offset };
            let mut rest = merged.split_off(kept).into_iter();
            while let Some(item) = items.next_if(|item| {
                chunk == last || rest.as_slice().last().is_some_and(|old| order(item, old).is_le())
            }) {
                let earlier = rest.as_slice().partition_point(|old| order(old, &item).is_lt());
                merged.extend(rest.by_ref().take(earlier));
                places.push(Index { chunk, offset: merged.len() });
                let is_there = rest.as_slice().first().is_some_and(|old| order(old, &item).is_eq());
                merged.push(match is_there.then(|| rest.next()).flatten() {
                    Some(old) => combine(old, item),
                    None => item,
                });
            }
            merged.extend(rest);
            self.len += merged.len();
        }
        places
    }

    /// Follows a merge that gave `places`. It drops the items there that are `dead`, and cuts the
    /// chunks that have grown.
    pub fn tidy(&mut self, places: &[Index], is_dead: impl Fn(&T) -> bool) {
        for places in places.chunk_by(|a, b| a.chunk == b.chunk).rev() {
            let chunk = places[0].chunk;
            let items = &mut self.chunks[chunk];
            if let Some(first) = places.iter().find(|at| is_dead(&items[at.offset])) {
                self.len -= items.extract_if(first.offset.., |item| is_dead(item)).count();
                items.shrink_to(4 * items.len());
            }
            if items.is_empty() || items.len() > 2 * CHUNK {
                let mut items = self.chunks.remove(chunk).into_iter();
                let pieces = 0..items.len().div_ceil(CHUNK);
                self.chunks
                    .insert_many(chunk, pieces.map(|_| items.by_ref().take(CHUNK).collect()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::iter::successors;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_holds_what_a_map_does_as_it_grows_and_empties() {
        let mut rng = StdRng::seed_from_u64(1);
        let (mut list, mut map) = (SortedList::<(u32, bool)>::default(), BTreeMap::new());
        let mut most_chunks = 0;
        for round in 0..400 {
            let (start, is_added) = (rng.random_range(0..2000), round % 200 < 60);
            let keys = (start..start + rng.random_range(1..600)).filter(|_| rng.random_bool(0.7));
            let changes: Vec<_> = keys.map(|key| (key, is_added)).collect();
            map.extend(changes.iter().copied());
            map.retain(|_, is_live| *is_live);

            let places = list.merge(changes.clone(), |a, b| a.0.cmp(&b.0), |_, new| new);
            assert!(places.iter().map(|at| list[*at]).eq(changes));
            list.tidy(&places, |(_, is_live)| !is_live);

            let split = list.partition_point(|(key, _)| *key < start);
            let later = successors(Some(split), |at| list.get(*at).map(|_| list.after(*at)));
            let earlier = successors(list.before(split), |at| list.before(*at));
            let key = |at| Some(&list.get(at)?.0);
            assert!(later.filter_map(key).eq(map.range(start..).map(|(key, _)| key)));
            assert!(earlier.filter_map(key).eq(map.range(..start).rev().map(|(key, _)| key)));
            assert_eq!(list.len(), map.len());
            assert!(list.chunks.iter().all(|items| (1..=2 * CHUNK).contains(&items.len())));
            most_chunks = most_chunks.max(list.chunks.len());
        }
        assert!(most_chunks > 10 && list.chunks.len() < most_chunks / 2);
    }
}
