//! Faults are data: an operator notes one and goes on, and the driver stops at the end of the commit.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::input::origin::Origin;
use crate::spec::CollectionId;

/// Of several faults, the one that sorts first is reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    Line(Origin),
    Reading,
    /// The processes of a cluster did not read the same input.
    Sharing,
    Derivation(CollectionId),
    /// A fault that says no more than which derivation it is in.
    Unplaced(CollectionId),
    Writing,
}

/// Faults with their counts. A join can make a row and take it back within one commit, and with
/// it any fault that the row caused.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FaultCounts(HashMap<(Stage, Error), isize>);

impl FaultCounts {
    fn add(&mut self, fault: (Stage, Error), count: isize) {
        *self.0.entry(fault).or_default() += count;
    }

    /// How many faults were raised, less those that were taken back.
    pub fn total(&self) -> isize {
        self.0.values().sum()
    }

    /// The faults of all the workers. The one to report comes first.
    pub fn errors(counts: impl IntoIterator<Item = FaultCounts>) -> Vec<Error> {
        let mut all = FaultCounts::default();
        counts.into_iter().flat_map(|each| each.0).for_each(|(fault, count)| all.add(fault, count));
        let mut faults: Vec<_> = all.0.into_iter().filter(|(_, count)| *count > 0).collect();
        faults.sort_unstable();
        faults.into_iter().map(|((_, error), _)| error).collect()
    }
}

/// One worker's faults.
#[derive(Clone, Default)]
pub struct Faults(Rc<RefCell<FaultCounts>>);

impl Faults {
    #[cold]
    pub fn add(&self, stage: Stage, error: Error, count: isize) {
        self.0.borrow_mut().add((stage, error), count);
    }

    pub fn take(&self) -> FaultCounts {
        self.0.take()
    }
}
