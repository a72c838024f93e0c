//! One key's events, in the order of their positions.

use std::cmp::Ordering;

use super::Row;
use super::batch::Batch;
use super::cells::pack;
use super::keyed::Prefetch;
use super::prefetch::prefetch;
use crate::sql::Value;

/// The second cell of a row that is keyed and ordered.
pub const POSITION: usize = 1;

pub struct Event<T> {
    /// The first bytes of its position, which decide most comparisons.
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
    pub events: Vec<Event<T>>,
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
        prefetch(&self.events[self.events.len().saturating_sub(8)..]);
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

    /// The net effect of what has been pushed since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Event<T>> {
        let event = |(place, row, diff): (usize, Row, isize)| {
            let position = position(row);
            let rank = position.first_chunk().map_or_else(
                || (1..).zip(position).map(|(at, byte)| u64::from(*byte) << (64 - 8 * at)).sum(),
                |first| u64::from_be_bytes(*first),
            );
            let port = row.cell(0).integer().unwrap_or_default() as u16;
            Event {
                rank,
                place,
                port,
                copies: diff as i32,
                change: diff as i32,
                data: T::default(),
            }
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

    /// How many events come before all of `changes`.
    pub fn before(&self, changes: &[Event<T>]) -> usize {
        changes.first().map_or(self.events.len(), |first| {
            let is_earlier = |event: &Event<T>| order(&self.rows, event, first).is_lt();
            // Most changes are recent, so the search gallops back from the end.
            let mut reach = 4;
            while reach < self.events.len() && !is_earlier(&self.events[self.events.len() - reach])
            {
                reach *= 4;
            }
            let start = self.events.len().saturating_sub(reach);
            start + self.events[start..].partition_point(is_earlier)
        })
    }

    /// Puts `changes` among the events, and gives the places of the events that they changed, in
    /// order. An event that has been taken back stays, with no copies, until [`Ordered::sweep_away`].
    pub fn merge(&mut self, changes: Vec<Event<T>>) -> Vec<usize> {
        if self.events.is_empty() {
            self.events = changes;
            return (0..self.events.len()).collect();
        }
        let first = self.before(&changes);
        let Ordered { rows, events, .. } = self;
        let (mut rest, mut changed) =
            (events.split_off(first).into_iter(), Vec::with_capacity(changes.len()));
        for mut change in changes {
            let before = rest.as_slice().partition_point(|old| order(rows, old, &change).is_lt());
            events.extend(rest.by_ref().take(before));
            changed.push(events.len());
            if rest.as_slice().first().is_some_and(|old| order(rows, old, &change).is_eq())
                && let Some(old) = rest.next()
            {
                change = Event { copies: old.copies + change.change, change: change.change, ..old };
            }
            events.push(change);
        }
        events.extend(rest);
        changed
    }

    /// Ends the commit for the `changed` events, dropping those that were taken back.
    pub fn sweep_away(&mut self, changed: &[usize]) {
        let Ordered { rows, events, pending } = self;
        changed.iter().for_each(|at| events[*at].change = 0);
        if let Some(first) = changed.iter().find(|at| events[**at].copies == 0) {
            events.extract_if(first.., |event| event.copies == 0).for_each(drop);
        }
        if 2 * rows.len() > 3 * events.len() {
            let all = std::mem::take(rows);
            for event in events {
                let row = all.row_at(std::mem::replace(&mut event.place, rows.end()));
                rows.push(row, 1);
            }
            *pending = rows.end();
        }
    }
}
