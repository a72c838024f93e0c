//! Arrivals: byte strings that sort documents into the order in which they came.
//!
//! An input document's arrival is its commit and its place in that commit. A derived one extends
//! the arrival of the document that caused it, and so sorts just after that one.

use crate::json::order;

/// What follows an arrival. A read of the document itself sorts before anything derived from it.
pub const READ: u8 = 0;
const ROW: u8 = 1;
pub const PUBLICATION: u8 = 2;

/// Appends a number in as few bytes as still sort correctly.
#[inline]
pub fn push_number(out: &mut Vec<u8>, number: u64) {
    let length = 8 - number.leading_zeros() as usize / 8;
    out.push(length as u8);
    out.extend_from_slice(&number.to_be_bytes()[8 - length..]);
}

#[inline]
pub fn push_input(out: &mut Vec<u8>, commit: u64, ordinal: u64) {
    push_number(out, commit);
    push_number(out, ordinal);
}

pub fn of_input(commit: u64, ordinal: u64) -> Vec<u8> {
    let mut arrival = Vec::new();
    push_input(&mut arrival, commit, ordinal);
    arrival
}

/// The arrival of a derived row, from that of the document that first published its key.
pub fn of_row(cause: &[u8], key: &[u8]) -> Vec<u8> {
    let mut arrival = Vec::with_capacity(cause.len() + key.len() + 16);
    push_row(&mut arrival, cause, Some(key));
    arrival
}

#[inline]
pub fn push_row(out: &mut Vec<u8>, cause: &[u8], key: Option<&[u8]>) {
    out.extend_from_slice(cause);
    out.push(ROW);
    key.into_iter().for_each(|key| order::encode(key, out));
}

/// The arrival of a change to a derived table: at the end of its commit, in key order.
pub fn of_change(commit: u64, key: &[u8]) -> Vec<u8> {
    of_row(&of_input(commit, u64::MAX), key)
}

/// The start of the arrivals of what one read of a log derivation publishes.
///
/// `behind` counts the reads made since this document's, which are out of arrival order.
pub fn of_log_read(document: &[u8], transform: usize, behind: u64) -> Vec<u8> {
    let mut arrival = [document, &[PUBLICATION]].concat();
    push_number(&mut arrival, transform as u64);
    push_number(&mut arrival, behind);
    arrival
}

/// The arrival of one row of one statement of such a read.
pub fn of_publication(read: &[u8], statement: usize, row: u64) -> Vec<u8> {
    let mut arrival = read.to_vec();
    push_number(&mut arrival, statement as u64);
    push_number(&mut arrival, row);
    arrival
}
