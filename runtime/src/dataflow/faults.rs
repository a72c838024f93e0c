//! Faults are data: an operator notes one and goes on, and the driver stops at the end of the commit.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use crate::error::Error;
use crate::input::Origin;
use crate::spec::CollectionId;

/// Of several faults, the one that sorts first is reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Line(Origin),
    Reading,
    Derivation(CollectionId),
    Writing,
}

/// Faults with their counts. A join can make a row and take it back within one commit, and with
/// it any fault that the row caused.
#[derive(Default)]
pub struct Tally(HashMap<(Stage, Error), isize>);

impl Tally {
    pub fn add(&mut self, stage: Stage, error: Error, count: isize) {
        *self.0.entry((stage, error)).or_default() += count;
    }

    pub fn absorb(&mut self, faults: &Faults) {
        faults
            .0
            .borrow_mut()
            .0
            .drain()
            .for_each(|((stage, error), count)| self.add(stage, error, count));
    }

    pub fn first(&self) -> Option<Error> {
        self.0
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(fault, _)| fault)
            .min()
            .map(|(_, error)| error.clone())
    }
}

/// One worker's faults.
#[derive(Clone, Default)]
pub struct Faults(Rc<RefCell<Tally>>);

impl Faults {
    #[cold]
    pub fn add(&self, stage: Stage, error: Error, count: isize) {
        self.0.borrow_mut().add(stage, error, count);
    }
}
