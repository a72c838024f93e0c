//! One key's events, in the order of their positions.

use std::cmp::Ordering;

use super::Row;
use super::batch::Batch;
use super::cells::pack;
use super::keyed::Prefetch;
use super::prefetch::prefetch;
use super::sorted_list::{Index, SortedList};
use crate::sql::Value;

/// The second cell of a row that is keyed and ordered.
pub const POSITION: usize = 1;

/// A position, ready to be compared with those of many events.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    /// The first eight bytes, which decide most comparisons.
    rank: u64,
    pub bytes: &'a [u8],
}

impl<'a> Position<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        let rank = bytes.first_chunk().map_or_else(
            || (1..).zip(bytes).map(|(at, byte)| u64::from(*byte) << (64 - 8 * at)).sum(),
            |first| u64::from_be_bytes(*first),
        );
        Position { rank, bytes }
    }
}

pub struct Event<T> {
    /// The rank of its [`Position`].
    rank: u64,
    /// Its place among the [`Ordered::rows`].
    pub place: usize,
    /// Which input it came from.
    pub port: u16,
    /// How many copies there are, and by how many this commit has changed that.
    pub copies: i32,
    pub change: i32,
    pub data: T,
}

#[derive(Default)]
pub struct Ordered<T> {
    /// In the order that they came. Each has its port in place of the key that all share.
    pub rows: Batch,
    pub events: SortedList<Event<T>>,
    /// Where the rows begin that are not yet events.
    pending: usize,
}

#[inline]
fn position(row: Row<'_>) -> &[u8] {
    row.cell(POSITION).bytes().unwrap_or_default()
}

#[inline]
fn order<T>(rows: &Batch, a: &Event<T>, b: &Event<T>) -> Ordering {
    a.rank.cmp(&b.rank).then_with(|| {
        let (first, second) = (rows.row_at(a.place), rows.row_at(b.place));
        (position(first), a.port, first).cmp(&(position(second), b.port, second))
    })
}

impl<T> Prefetch for Ordered<T> {
    #[inline]
    fn prefetch_for_update(&self, _: usize) {
        self.rows.prefetch_end();
    }

    #[inline]
    fn prefetch_for_settling(&self, _: usize) {
        self.rows.prefetch_from(self.pending);
        self.events.last().into_iter().for_each(prefetch);
    }
}

impl<T: Default> Ordered<T> {
    #[inline]
    pub fn push(&mut self, port: usize, row: Row<'_>, diff: isize) {
        self.rows.push_with(diff, row.shared.cloned(), |out| {
            pack(out, Value::Integer(port as i64));
            out.extend_from_slice(row.packed_from(POSITION));
        });
    }

    #[inline]
    pub fn position(&self, event: &Event<T>) -> Position<'_> {
        Position { rank: event.rank, bytes: position(self.rows.row_at(event.place)) }
    }

    #[inline]
    pub fn is_before(&self, event: &Event<T>, other: Position<'_>) -> bool {
        event
            .rank
            .cmp(&other.rank)
            .then_with(|| self.position(event).bytes.cmp(other.bytes))
            .is_lt()
    }

    /// The first event that is not before `position`.
    #[inline]
    pub fn first_from(&self, position: Position<'_>) -> Index {
        self.events.partition_point(|event| self.is_before(event, position))
    }

    /// The net effect of what has been pushed since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Event<T>> {
        let event = |(place, row, diff): (usize, Row, isize)| Event {
            rank: Position::new(position(row)).rank,
            place,
            port: row.cell(0).integer().unwrap_or_default() as u16,
            copies: diff as i32,
            change: diff as i32,
            data: T::default(),
        };
        let mut changes: Vec<_> = self.rows.since(self.pending).map(event).collect();
        self.pending = self.rows.end();
        changes.sort_unstable_by(|a, b| order(&self.rows, a, b));
        changes.dedup_by(|later, first| {
            let same = order(&self.rows, later, first).is_eq();
            if same {
                first.change += later.change;
                first.copies = first.change;
            }
            same
        });
        changes.retain(|event| event.change != 0);
        changes
    }

    /// Whether every event comes before all of `changes`.
    pub fn is_extended_by(&self, changes: &[Event<T>]) -> bool {
        let ends = self.events.last().zip(changes.first());
        ends.is_none_or(|(last, first)| order(&self.rows, last, first).is_lt())
    }

    /// Puts `changes` among the events, and gives the places of the events that they changed, in
    /// order. An event that has been taken back stays, with no copies, until [`Ordered::end_commit`].
    pub fn merge(&mut self, changes: Vec<Event<T>>) -> Vec<Index> {
        self.events.merge(
            changes,
            |a, b| order(&self.rows, a, b),
            |old, new| Event { copies: old.copies + new.change, change: new.change, ..old },
        )
    }

    /// Marks the `changed` events as settled, and drops those that were taken back.
    pub fn end_commit(&mut self, changed: &[Index]) {
        let Ordered { rows, events, pending } = self;
        for at in changed {
            events.get_mut(*at).into_iter().for_each(|event| event.change = 0);
        }
        events.tidy(changed, |event| event.copies == 0);
        if 2 * rows.len() > 3 * events.len() {
            let all = std::mem::take(rows);
            for event in events.iter_mut() {
                let row = all.row_at(std::mem::replace(&mut event.place, rows.end()));
                rows.push(row, 1);
            }
            *pending = rows.end();
        }
    }
}
