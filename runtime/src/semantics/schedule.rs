//! The order in which a log derivation makes its reads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::semantics::arrival;
use crate::semantics::clock::Clock;
use crate::spec::Transform;

/// One document, to be read by one transform.
#[derive(Serialize, Deserialize)]
pub struct Read<T> {
    pub transform: usize,
    pub arrival: Vec<u8>,
    pub clock: Option<Clock>,
    pub document: T,
}

/// A read whose turn has come. Its `arrival` and `clock` are those of what it publishes.
pub type Due<T> = Read<T>;

#[derive(Serialize, Deserialize)]
pub struct Schedule<T> {
    priorities: Vec<u32>,
    delays: Vec<Clock>,
    latest: Option<Clock>,
    /// By time, then longer delay, then the order in which they were met.
    delayed: BTreeMap<(Clock, Reverse<Clock>, u64), Read<T>>,
    met: u64,
    /// The greatest arrival and transform met, and how many reads have been made since.
    furthest: (Vec<u8>, usize),
    behind: u64,
}

impl<T> Schedule<T> {
    pub fn new(transforms: &[Transform]) -> Self {
        Schedule {
            priorities: transforms.iter().map(|transform| transform.priority).collect(),
            delays: transforms.iter().map(|transform| transform.delay).collect(),
            latest: None,
            delayed: BTreeMap::new(),
            met: 0,
            furthest: (Vec::new(), 0),
            behind: 0,
        }
    }

    /// Orders the reads of one commit, or of one round of a derivation reading itself, and gives
    /// those that are due. Fails with a delayed read that has no clock.
    pub fn order(&mut self, mut reads: Vec<Read<T>>) -> Result<Vec<Due<T>>, Read<T>> {
        reads.sort_by(|a, b| {
            let rank = |read: &Read<T>| Reverse(self.priorities[read.transform]);
            (rank(a), &a.arrival, a.transform).cmp(&(rank(b), &b.arrival, b.transform))
        });
        let mut due = Vec::with_capacity(reads.len());
        for read in reads {
            if (&read.arrival, read.transform) > (&self.furthest.0, self.furthest.1) {
                self.furthest.0.clone_from(&read.arrival);
                (self.furthest.1, self.behind) = (read.transform, 0);
            }
            self.latest = self.latest.max(read.clock);
            self.release(self.latest, &mut due);
            match (self.delays[read.transform], self.latest) {
                (0, clock) => due.push(self.stamp(read, clock)),
                (_, None) => return Err(read),
                (delay, Some(clock)) => {
                    self.met += 1;
                    self.delayed
                        .insert((clock.saturating_add(delay), Reverse(delay), self.met), read);
                }
            }
        }
        Ok(due)
    }

    /// Adds the delayed reads whose time is at or before `now`.
    pub fn release(&mut self, now: Option<Clock>, due: &mut Vec<Due<T>>) {
        while let Some(next) = self.delayed.first_entry().filter(|next| Some(next.key().0) <= now) {
            let ((time, ..), read) = next.remove_entry();
            due.push(self.stamp(read, Some(time)));
        }
    }

    /// How many reads are not yet due.
    pub fn waiting(&self) -> usize {
        self.delayed.len()
    }

    fn stamp(&mut self, read: Read<T>, clock: Option<Clock>) -> Due<T> {
        let arrival = arrival::of_log_read(&self.furthest.0, self.furthest.1, self.behind);
        self.behind += 1;
        Read { arrival, clock, ..read }
    }
}
