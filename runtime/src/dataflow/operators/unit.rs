//! The one row that a query without FROM starts from.

use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use crate::dataflow::arrangement::Scan;
use crate::dataflow::rows::{Batch, Row, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};

struct Unit {
    is_on_first_worker: bool,
    is_given: bool,
}

impl Unit {
    fn give(&self, out: &mut Port) {
        self.is_on_first_worker.then(|| out.local().push(Update::unkeyed(0, Row::EMPTY, 1)));
    }
}

impl Stateful for Unit {
    fn absorb(&mut self, _: usize, _: Arc<Batch>, _: &mut Outputs) {}

    fn flush(&mut self, out: &mut Outputs) -> bool {
        (!std::mem::replace(&mut self.is_given, true)).then(|| self.give(out.only()));
        false
    }
}

impl Persist for Unit {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.is_given);
    }
}

impl Restorable for Unit {
    fn dump(&mut self, _: &mut Scan, out: &mut Port) -> bool {
        self.is_given.then(|| self.give(out));
        false
    }
}

impl<'s> Flow<'s> {
    /// One row without columns, from the first commit on. State: none to speak of.
    pub fn unit(&self) -> Collection<'s> {
        let unit = Unit { is_on_first_worker: self.scope.index() == 0, is_given: false };
        self.stateful(self.next_meter("unit"), [self.commits.clone()], unit)
    }
}
