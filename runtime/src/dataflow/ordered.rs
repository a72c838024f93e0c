//! One key's events, in the order of their positions.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::Row;

/// The second cell of a row that is keyed and ordered.
pub const POSITION: usize = 1;

pub struct Event<T> {
    /// A copy of the row's, since comparing is most of what is done with an event.
    pub position: SmallVec<[u8; 32]>,
    pub row: Row,
    /// Which input it came from.
    pub port: u16,
    /// How many copies there are, and by how many this commit has changed that.
    pub copies: i32,
    pub change: i32,
    pub data: T,
}

impl<T: Default> Event<T> {
    #[inline]
    pub fn new(port: usize, row: Row, diff: isize) -> Self {
        let position = row.cell(POSITION).bytes().unwrap_or_default().into();
        Event {
            position,
            row,
            port: port as u16,
            copies: diff as i32,
            change: diff as i32,
            data: T::default(),
        }
    }

    #[inline]
    pub fn order(&self, other: &Self) -> Ordering {
        (&self.position, self.port, &self.row).cmp(&(&other.position, other.port, &other.row))
    }
}

/// Puts `changes` among `events`, and gives the places of the events that they changed, in order.
/// An event that has been taken back stays, with no copies, until [`sweep_away`].
pub fn merge<T: Default>(events: &mut Vec<Event<T>>, mut changes: Vec<Event<T>>) -> Vec<usize> {
    changes.sort_by(Event::order);
    changes.dedup_by(|later, first| {
        let same = later.order(first).is_eq();
        if same {
            (first.copies, first.change) =
                (first.copies + later.copies, first.change + later.change);
        }
        same
    });
    changes.retain(|event| event.change != 0);
    if events.is_empty() {
        *events = changes;
        return (0..events.len()).collect();
    }

    let first = changes
        .first()
        .map_or(events.len(), |change| events.partition_point(|event| event.order(change).is_lt()));
    let (mut rest, mut changed) =
        (events.split_off(first).into_iter(), Vec::with_capacity(changes.len()));
    for change in changes {
        let before = rest.as_slice().partition_point(|event| event.order(&change).is_lt());
        events.extend(rest.by_ref().take(before));
        changed.push(events.len());
        let existing = rest
            .as_slice()
            .first()
            .is_some_and(|event| event.order(&change).is_eq())
            .then(|| rest.next())
            .flatten();
        events.push(existing.map_or_else(
            || Event {
                data: T::default(),
                row: change.row.clone(),
                position: change.position.clone(),
                ..change
            },
            |event| Event { copies: event.copies + change.change, change: change.change, ..event },
        ));
    }
    events.extend(rest);
    changed
}

/// Ends the commit for the `changed` events, dropping those that were taken back.
pub fn sweep_away<T>(events: &mut Vec<Event<T>>, changed: &[usize]) {
    changed.iter().for_each(|at| events[*at].change = 0);
    if let Some(first) = changed.iter().find(|at| events[**at].copies == 0) {
        events.extract_if(first.., |event| event.copies == 0).for_each(drop);
    }
}
