//! Prefetches what the lookups of many keys will read.
//!
//! One lookup in a large batch is a chain of about ten cache misses. Here each link of the chain is
//! taken for all the keys before the next, so that their misses overlap.

use super::page::{KEYS, UPDATES, entry_bytes};
use super::{Merging, Pinned, SortedBatch};
use crate::dataflow::rows::prefetch;

/// A batch of fewer keys than this is in the CPU cache already.
const MANY: usize = 1 << 14;
/// If the wanted keys are closer together than this, the processor's own prefetcher follows them.
const LEAST_GAP: usize = 8;

impl Pinned {
    /// Gets ready to look up the keys that have these `hashes`. It changes no result.
    pub fn expect(&self, hashes: impl Iterator<Item = u32>) {
        let large = || self.batches.iter().rev().filter(|batch| batch.summary.keys >= MANY);
        if large().next().is_some() {
            let mut hashes = Vec::from_iter(hashes);
            large().for_each(|batch| batch.expect(&mut hashes));
        }
    }
}

impl SortedBatch {
    /// Also takes from `hashes` those for which no older batch will be read.
    fn expect(&self, hashes: &mut Vec<u32>) {
        let Some((least, most)) = hashes.iter().min().zip(hashes.iter().max()) else { return };
        let passed = (u64::from(most - least) * self.summary.keys as u64) >> 32;
        if (passed as usize) < LEAST_GAP * hashes.len() {
            return;
        }
        let mut guesses = Vec::from_iter(hashes.iter().map(|hash| self.first_guess(*hash)));
        for _ in 0..3 {
            for (guess, hash) in guesses.iter_mut().zip(&*hashes) {
                *guess = self.better_guess(*guess, *hash);
            }
        }
        let (mut guesses, mut found) = (guesses.into_iter(), Vec::with_capacity(hashes.len()));
        hashes.retain(|hash| {
            let index = guesses.next().map(|guess| self.first_near(guess, *hash));
            let index = index.filter(|at| *at < self.summary.keys && self.hash(*at) == *hash);
            found.extend(index);
            index.is_none() || self.summary.merging == Merging::Adds
        });

        for index in &found {
            prefetch(entry_bytes::<3>(self.keys.get(index / KEYS), index % KEYS));
        }
        let runs = Vec::from_iter(found.into_iter().filter_map(|index| self.run(index)));
        for run in &runs {
            let first = run.range.start;
            prefetch(run.key.bytes);
            prefetch(entry_bytes::<4>(self.updates.get(first / UPDATES), first % UPDATES));
        }
        runs.iter().for_each(|run| prefetch(self.position_and_row(run.range.start)));
    }
}
