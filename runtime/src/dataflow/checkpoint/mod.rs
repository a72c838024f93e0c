//! Saves the operators' state, and gives it back to them after a restart.
//!
//! A run that starts from a checkpoint first *catches up* to its commit. Operators that are computed
//! again take in the stored input meanwhile, and restored ones ignore it. As that commit ends, the
//! restored ones whose rows are wanted *dump* them.

mod manifest;
mod recovery;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

pub use manifest::{Manifest, Saver, Share};
pub use recovery::Recovery;

use super::Flow;
use super::storage::{Archive, Persist};
use crate::spec::CollectionId;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    CatchingUp,
    /// The checkpoint's own commit is ending.
    Dumping,
    Running,
}

/// Tells one operator what to do while the run catches up.
#[derive(Clone)]
pub struct Gate {
    phase: Rc<Cell<Phase>>,
    is_up_to_date: bool,
    is_wanted: bool,
}

impl Gate {
    /// Whether the operator is to take its input.
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.is_up_to_date || self.phase.get() == Phase::Running
    }

    pub fn is_dumping(&self) -> bool {
        self.is_up_to_date && self.is_wanted && self.phase.get() == Phase::Dumping
    }
}

/// An operator, by its collection and its number in `flowc explain`.
type Operator = (CollectionId, usize);
type Kept = (Operator, Rc<RefCell<dyn Persist>>);

/// The state of one worker's operators.
pub struct KeptState {
    pub phase: Rc<Cell<Phase>>,
    recovery: Arc<Recovery>,
    saved: Share,
    operators: RefCell<Vec<Kept>>,
}

impl KeptState {
    /// Of the process's worker that has this number among them.
    pub fn new(recovery: &Arc<Recovery>, worker: usize) -> KeptState {
        let phase = if recovery.resumes { Phase::CatchingUp } else { Phase::Running };
        let (phase, saved) = (Rc::new(phase.into()), recovery.take_share(worker));
        KeptState { phase, recovery: recovery.clone(), saved, operators: RefCell::default() }
    }

    /// Gives `saver` this worker's share of a checkpoint.
    pub fn save(&self, saver: &Saver, worker: usize) {
        let save = |(operator, state): &Kept| {
            let (mut bytes, mut files) = (Vec::new(), Vec::new());
            state
                .borrow_mut()
                .persist(&mut Archive::Saving { bytes: &mut bytes, files: &mut files });
            (*operator, bytes, files)
        };
        saver.add(worker, self.operators.borrow().iter().map(save).collect());
    }

    /// Frees what every operator has now loaded.
    pub fn forget_saved(&mut self) {
        self.saved = Share::default();
    }
}

impl Flow<'_> {
    /// The gate of the operator that is being added.
    pub(super) fn gate(&self) -> Gate {
        let (recovery, id) = (&self.kept.recovery, self.derivation);
        let is_wanted = recovery.dumping[id].contains(&self.meters.borrow().len());
        let is_up_to_date = !recovery.is_computed[id];
        Gate { phase: self.kept.phase.clone(), is_up_to_date, is_wanted }
    }

    /// The gate of its sinks, which take either all of its rows or only later changes.
    pub(super) fn gate_of_output(&self) -> Gate {
        Gate { is_up_to_date: !self.kept.recovery.is_written[self.derivation], ..self.gate() }
    }

    /// Gives the operator that is being added its `state` from the checkpoint, and keeps that for later ones.
    pub(super) fn keep<S: Persist + 'static>(&self, mut state: S) -> Rc<RefCell<S>> {
        let (id, number) = (self.derivation, self.meters.borrow().len());
        if self.run.selection.needed[id] && !self.kept.recovery.is_computed[id] {
            let bytes = &self.kept.saved.operators[&(self.run.collection(id).name.clone(), number)];
            state.persist(&mut Archive::Loading { bytes, files: &self.kept.saved.files });
        }
        let state = Rc::new(RefCell::new(state));
        self.kept.operators.borrow_mut().push(((id, number), state.clone()));
        state
    }
}
