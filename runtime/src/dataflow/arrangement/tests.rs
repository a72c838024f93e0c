//! Compares a trace with a map, as random batches are added to it and merged.

use std::collections::BTreeMap;

use rand::prelude::*;

use super::StagedTrace;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Document, Key, Row, Update};

/// A key, a position, a row and perhaps a document.
type Plain = (u8, Vec<u8>, u8, Option<u8>);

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
fn cursors_see_what_a_map_holds_as_batches_merge() {
    let mut rng = StdRng::seed_from_u64(1);
    let (mut trace, mut map) = (StagedTrace::new(&Meter::default()), BTreeMap::new());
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

        let (key, [from, to]) = (rng.random_range(0..7), [(); 2].map(|()| position(&mut rng)));
        let own = map.iter().filter(|(row, _)| row.0 == key).map(|(row, n)| (row.clone(), *n));
        let (earlier, later): (Vec<_>, Vec<_>) = own.partition(|(row, _)| row.1 < from);
        let mut cursor = trace.trace.cursor(key_of(&key));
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
}

#[test]
fn cancelled_rows_that_cursors_keep_passing_are_merged_away() {
    let mut trace = StagedTrace::new(&Meter::default());
    let row = |number: u16| (0, number.to_be_bytes().to_vec(), 0, None);
    (0..4000).for_each(|number| stage(&mut trace, &row(number), 1));
    trace.commit();
    (3900..4000).for_each(|number| stage(&mut trace, &row(number), -1));
    trace.commit();
    for round in 0..30 {
        let last = trace.trace.cursor(key_of(&0)).previous().map(plain);
        assert_eq!(last, Some((row(3899), 1)));
        stage(&mut trace, &row(0), [1, -1][round % 2]);
        trace.commit();
    }
    assert_eq!(trace.trace.cursor(key_of(&0)).distance_to(&row(3900).1), 0);
}
