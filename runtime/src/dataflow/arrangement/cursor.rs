//! Moves among the updates of one key, across all the batches of a trace.

use std::cell::Cell;
use std::cmp::Ordering;
use std::rc::Rc;

use smallvec::SmallVec;

use super::sorted_batch::{Run, SortedBatch, gallop};
use crate::dataflow::rows::{Key, Update, leading_bytes};

/// A place within a run.
#[derive(Clone)]
struct Place<'t> {
    run: Run<'t>,
    next: usize,
}

impl Place<'_> {
    /// The first update that is not before `position`.
    #[inline]
    fn find(&self, position: &[u8], leading: u64) -> usize {
        gallop(self.run.range.clone(), self.next, |index| {
            let own = self.run.batch.position(index);
            leading_bytes(own).cmp(&leading).then_with(|| own.cmp(position)).is_lt()
        })
    }
}

/// A cursor over one key's updates, which starts after the last of them.
///
/// A batch is searched for the key only once the cursor goes back as far as that batch's positions,
/// so recent changes leave old batches unread.
#[derive(Clone)]
pub struct Cursor<'t> {
    key: Key<'t>,
    batches: &'t [Rc<SortedBatch>],
    /// The batches whose last position starts with at least these bytes have been searched.
    searched_from: Option<u64>,
    places: SmallVec<[Place<'t>; 4]>,
    /// Counts the updates that it reads only to find that they cancel.
    wasted: Option<&'t Cell<usize>>,
}

impl<'t> Cursor<'t> {
    #[inline]
    pub fn new(
        batches: &'t [Rc<SortedBatch>],
        key: Key<'t>,
        wasted: Option<&'t Cell<usize>>,
    ) -> Self {
        Cursor { key, batches, searched_from: None, places: SmallVec::new(), wasted }
    }

    /// Also takes in `run`, whose batch is not yet a part of the trace.
    #[inline]
    pub fn include(&mut self, run: Run<'t>) {
        self.places.push(Place { next: run.range.end, run });
    }

    #[inline]
    fn search_from(&mut self, leading: u64) {
        let searched = self.searched_from;
        if searched.is_some_and(|searched| searched <= leading) {
            return;
        }
        self.searched_from = Some(leading);
        for batch in self.batches {
            if batch.summary.last_position >= leading
                && searched.is_none_or(|searched| batch.summary.last_position < searched)
                && let Some(run) = batch.find(self.key)
            {
                self.include(run);
            }
        }
    }

    /// Goes to just before the updates at `position`.
    #[inline]
    pub fn seek(&mut self, position: &[u8]) {
        let leading = leading_bytes(position);
        self.search_from(leading);
        self.places.iter_mut().for_each(|place| place.next = place.find(position, leading));
    }

    /// How many updates a seek to `position` would pass, counting those that cancel.
    pub fn distance_to(&mut self, position: &[u8]) -> usize {
        let leading = leading_bytes(position);
        self.search_from(leading);
        self.places.iter().map(|place| place.find(position, leading).abs_diff(place.next)).sum()
    }

    /// Seeks `position`, unless that would pass more than `most` updates in one batch. Each update
    /// on the way is given to `pass`, in no order, and negated if the cursor moves back.
    #[inline]
    pub fn pass_to(
        &mut self,
        position: &[u8],
        most: usize,
        mut pass: impl FnMut(Update<'t>),
    ) -> bool {
        let leading = leading_bytes(position);
        self.search_from(leading);
        let mut targets = SmallVec::<[usize; 8]>::new();
        for place in &self.places {
            let target = place.find(position, leading);
            if target.abs_diff(place.next) > most {
                return false;
            }
            targets.push(target);
        }
        for (Place { run, next }, target) in self.places.iter_mut().zip(targets) {
            (*next..target).for_each(|index| pass(run.get(index)));
            (target..*next).for_each(|index| pass(run.get(index).negated()));
            *next = target;
        }
        true
    }

    /// Goes past the last update, and gives `pass` those on the way, in no order.
    pub fn pass_rest(&mut self, mut pass: impl FnMut(Update<'t>)) {
        for Place { run, next } in &mut self.places {
            (std::mem::replace(next, run.range.end)..run.range.end)
                .for_each(|index| pass(run.get(index)));
        }
    }

    /// Of the updates that `head` gives for each place, the one that is most `wanted`, with the sum
    /// of its copies. Also gives the places that have it, as bits.
    #[inline]
    fn best(
        &self,
        wanted: Ordering,
        head: impl Fn(&Place<'t>) -> Option<usize>,
    ) -> Option<(Update<'t>, u128)> {
        let mut best: Option<(Update, u128)> = None;
        for (number, place) in self.places.iter().enumerate() {
            let Some(update) = head(place).map(|index| place.run.get(index)) else { continue };
            let order =
                |best: &Update| (update.position, update.row).cmp(&(best.position, best.row));
            match best.as_mut().map(|(best, places)| (order(best), best, places)) {
                Some((Ordering::Equal, best, places)) => {
                    best.diff += update.diff;
                    *places |= 1 << number;
                }
                Some((order, ..)) if order != wanted => {}
                _ => best = Some((update, 1 << number)),
            }
        }
        best
    }

    #[inline]
    fn step(&mut self, places: u128, by: isize, has_cancelled: bool) {
        for (number, place) in self.places.iter_mut().enumerate() {
            place.next = place.next.wrapping_add_signed(by * (places >> number & 1) as isize);
        }
        if let Some(wasted) = self.wasted.filter(|_| has_cancelled) {
            wasted.update(|wasted| wasted + 2);
        }
    }

    /// Takes the next update if it passes `test`. Updates that cancel are passed over either way.
    #[inline]
    pub fn next_if(&mut self, test: impl FnOnce(&Update<'t>) -> bool) -> Option<Update<'t>> {
        let (update, places) = loop {
            let (update, places) = self.best(Ordering::Less, |place| {
                (place.next < place.run.range.end).then_some(place.next)
            })?;
            if update.diff != 0 {
                break (update, places);
            }
            self.step(places, 1, true);
        };
        test(&update).then(|| self.step(places, 1, false))?;
        Some(update)
    }

    #[inline]
    pub fn peek(&mut self) -> Option<Update<'t>> {
        let mut next = None;
        self.next_if(|update| next.replace(*update).is_some());
        next
    }

    /// Goes back over one update, and gives it.
    pub fn previous(&mut self) -> Option<Update<'t>> {
        loop {
            let best = self.best(Ordering::Greater, |place| {
                (place.next > place.run.range.start).then(|| place.next - 1)
            });
            let reached = best.map_or(0, |(update, _)| leading_bytes(update.position));
            let unsearched =
                self.batches.iter().map(|batch| batch.summary.last_position).filter(|last| {
                    *last >= reached && self.searched_from.is_none_or(|searched| *last < searched)
                });
            if let Some(latest) = unsearched.max() {
                self.search_from(latest);
                continue;
            }
            let (update, places) = best?;
            self.step(places, -1, update.diff == 0);
            if update.diff != 0 {
                return Some(update);
            }
        }
    }
}

impl<'t> Iterator for Cursor<'t> {
    type Item = Update<'t>;

    #[inline]
    fn next(&mut self) -> Option<Update<'t>> {
        self.next_if(|_| true)
    }
}
