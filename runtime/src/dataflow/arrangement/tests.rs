//! Compares a trace with a map, as random batches are added to it and merged.

use std::collections::BTreeMap;

use rand::prelude::*;

use super::{Batcher, Merging, Scan, StagedTrace, Trace};
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Document, Key, Row, Update};
use crate::dataflow::storage::{Archive, Cache, Persist, Storage};
use crate::run::memory::Memory;
use crate::run::watch::Watch;
use crate::state::Folder;

/// A key, a position, a row and perhaps a document.
type Plain = (u8, Vec<u8>, u8, Option<u8>);

/// With a limit of one byte, every page goes to disk as soon as it can.
fn storage(limit: u64) -> Storage {
    let watch = Watch::start(&Default::default()).unwrap();
    let cache = Cache::new(Memory::new(Some(limit)), Folder::temporary(), watch, 1);
    Storage { cache, meter: Meter::default() }
}

/// What a restart makes of `trace`.
fn restarted(trace: &mut Trace, storage: &Storage) -> Trace {
    let (mut bytes, mut unwritten, mut files) = (Vec::new(), Vec::new(), BTreeMap::new());
    trace.persist(&mut Archive::Saving { bytes: &mut bytes, files: &mut unwritten });
    for each in unwritten {
        (each.write)().unwrap();
        files.insert(each.file.number, each.file);
    }
    let mut restored = Trace::new(storage);
    restored.persist(&mut Archive::Loading { bytes: &bytes, files: &files });
    restored
}

/// Pairs of keys share a hash.
fn key_of(byte: &u8) -> Key<'_> {
    Key { hash: u32::from(byte / 2).wrapping_mul(0x9e37_79b9), bytes: std::slice::from_ref(byte) }
}

fn plain(update: Update<'_>) -> (Plain, isize) {
    let (row, document) = (update.row.bytes[0], update.row.text().first().copied());
    ((update.key.bytes[0], update.position.to_vec(), row, document), update.diff)
}

fn stage(trace: &mut StagedTrace, (key, position, row, document): &Plain, diff: isize) {
    let document = document.map(|byte| Document::from([byte]));
    let row = Row { bytes: &[*row], document: document.as_ref() };
    trace.staged.open().push(Update { key: key_of(key), position, row, diff });
}

#[test]
fn cursors_see_what_a_map_holds_as_batches_merge_spill_and_are_restored() {
    [u64::MAX, 1 << 16, 1].map(storage).iter().for_each(compare_with_a_map);
}

fn compare_with_a_map(storage: &Storage) {
    let mut rng = StdRng::seed_from_u64(1);
    let (mut trace, mut map) = (StagedTrace::new(storage), BTreeMap::new());
    for round in 0..300u16 {
        // Positions drift upwards, and some differ only past their eighth byte.
        let position = |rng: &mut StdRng| {
            let time = round.saturating_sub(rng.random_range(0..20)).to_be_bytes();
            [&time[..], &[0; 6], &[rng.random_range(0..3)]].concat()
        };
        for _ in 0..if round % 7 == 0 { 700 } else { 5 } {
            let (key, at) = (rng.random_range(0..6), position(&mut rng));
            let new =
                (key, at, rng.random_range(0..3), [None, Some(1), Some(2)][rng.random_range(0..3)]);
            let old = map.range(&new..).next().filter(|_| rng.random_bool(0.4));
            let (row, diff) =
                old.map_or((new.clone(), 1), |(row, _): (&Plain, _)| (row.clone(), -1));
            stage(&mut trace, &row, diff);
            *map.entry(row.clone()).or_insert(0) += diff;
            if map[&row] == 0 {
                map.remove(&row);
            }
        }
        trace.commit();
        if round % 23 == 0 {
            trace.trace = restarted(&mut trace.trace, storage);
        }
        storage.cache.relieve();

        let (key, [from, to]) = (rng.random_range(0..7), [(); 2].map(|()| position(&mut rng)));
        let own = map.iter().filter(|(row, _)| row.0 == key).map(|(row, n)| (row.clone(), *n));
        let (earlier, later): (Vec<_>, Vec<_>) = own.partition(|(row, _)| row.1 < from);
        let pinned = trace.trace.pin();
        let mut cursor = pinned.cursor(key_of(&key));
        cursor.seek(&from);
        assert_eq!(Vec::from_iter(cursor.clone().map(plain)), later);
        let mut back = cursor.clone();
        assert!(
            std::iter::from_fn(|| back.previous()).map(plain).eq(earlier.iter().rev().cloned())
        );

        let mut copies: isize = earlier.iter().map(|(_, copies)| copies).sum();
        assert!(cursor.pass_to(&to, usize::MAX, |update| copies += update.diff));
        let before = earlier.iter().chain(&later).filter(|(row, _)| row.1 < to);
        assert_eq!(copies, before.map(|(_, copies)| copies).sum::<isize>());
    }
    let (mut scan, mut all) = (Scan::default(), BTreeMap::new());
    while trace.trace.pin().visit_next(&mut scan, |update| all.extend([plain(update)])) {}
    assert_eq!(all, map);
}

#[test]
fn a_newer_row_replaces_an_older_one_and_deleted_keys_leave_nothing() {
    let (mut rng, storage) = (StdRng::seed_from_u64(2), storage(1 << 16));
    let (mut trace, mut map) = (Trace::new(&storage), BTreeMap::new());
    for round in 0..=200 {
        let mut batcher = Batcher::with(&storage, Merging::Replaces);
        for key in (0..=u8::MAX).filter(|key| round == 200 || key / 2 % 13 == round % 13) {
            let new = (round < 200 && rng.random_bool(0.7)).then_some(round);
            let existed = map.remove(&key).is_some();
            map.extend(new.map(|row| (key, row)));
            let (row, diff) =
                (Row::of(new.as_slice()), isize::from(new.is_some()) - isize::from(existed));
            (existed || new.is_some()).then(|| {
                batcher.open().push(Update { key: key_of(&key), position: &[], row, diff })
            });
        }
        trace.insert(batcher.sort());
        if round % 17 == 0 {
            trace = restarted(&mut trace, &storage);
        }
        let pinned = trace.pin();
        let found =
            (0..=u8::MAX).filter_map(|key| Some((key, pinned.row_of(key_of(&key))?.row.bytes[0])));
        assert_eq!(BTreeMap::from_iter(found), map);
    }
    assert!(trace.take_merged().is_none());
}

#[test]
fn a_large_batch_finds_its_keys_however_their_hashes_are_spread() {
    let spreads: [fn(u32) -> u32; 3] =
        [|number| number.wrapping_mul(0x9e37_79b9), |number| number / 40, |number| !number];
    for spread in spreads {
        let (storage, numbers) = (storage(u64::MAX), 0..60_000u32);
        let (mut trace, mut batcher) = (Trace::new(&storage), Batcher::new(&storage));
        let is_stored = |number: u32| !number.is_multiple_of(3);
        for number in numbers.clone().filter(|number| is_stored(*number)) {
            let key = Key { hash: spread(number), bytes: &number.to_be_bytes() };
            batcher.open().push(Update { key, position: &[], row: Row::of(&[1]), diff: 1 });
        }
        trace.insert(batcher.sort());
        let pinned = trace.pin();
        pinned.expect(numbers.clone().step_by(100).map(spread).chain([0, u32::MAX]));
        for number in numbers {
            let key = Key { hash: spread(number), bytes: &number.to_be_bytes() };
            assert_eq!(pinned.latest(key).map(|found| found.key), is_stored(number).then_some(key));
        }
    }
}

#[test]
fn cancelled_rows_that_cursors_keep_passing_are_merged_away() {
    let mut trace = StagedTrace::new(&storage(u64::MAX));
    let row = |number: u16| (0, number.to_be_bytes().to_vec(), 0, None);
    (0..4000).for_each(|number| stage(&mut trace, &row(number), 1));
    trace.commit();
    (3900..4000).for_each(|number| stage(&mut trace, &row(number), -1));
    trace.commit();
    for round in 0..30 {
        let last = trace.trace.pin().cursor(key_of(&0)).previous().map(plain);
        assert_eq!(last, Some((row(3899), 1)));
        stage(&mut trace, &row(0), [1, -1][round % 2]);
        trace.commit();
    }
    assert_eq!(trace.trace.pin().cursor(key_of(&0)).distance_to(&row(3900).1), 0);
}
