//! The states of a cluster. The leader's is like any other, and its note of a checkpoint lists every
//! process's files. A follower's has no input, and only its share of that checkpoint.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::checkpoints::Record;
use super::store::Store;
use super::{Note, State};
use crate::error::{Error, Result};
use crate::run::Run;
use crate::semantics::clock;

/// The note that says which state a folder is a part of.
#[derive(Serialize, Deserialize)]
struct Membership {
    state_id: u64,
    process: usize,
}

impl State {
    fn membership(&self) -> Option<Membership> {
        Membership::deserialize(self.note(Note::Cluster, "")?).ok()
    }

    /// The number by which followers tell the leader's state from another.
    pub fn id(&mut self) -> Result<u64> {
        if let Some(own) = self.membership() {
            return Ok(own.state_id);
        }
        let own = Membership { state_id: clock::wall().cast_unsigned(), process: 0 };
        self.store.begin(true)?;
        self.save_notes(vec![(Note::Cluster, String::new(), json!(own))]).map(|()| own.state_id)
    }

    /// The followers' shares of its checkpoint.
    pub fn shares(&self) -> Vec<Record> {
        self.checkpoints.current.iter().flat_map(|record| record.shares.clone()).collect()
    }

    /// A follower's state would pass for an empty one.
    pub(super) fn demand_whole(self) -> Result<State> {
        let Some(Membership { process: process @ 1.., .. }) = self.membership() else {
            return Ok(self);
        };
        let folder = self.folder().display();
        Err(Error::new(format!("`{folder}` holds only process {process}'s share of a state"))
            .hint("the input is in the state of process 0, so give that one"))
    }

    /// Opens a follower's state, which is to have this `share` of the checkpoint of the leader's.
    pub fn open_share(
        folder: &Path,
        run: &Run,
        state_id: u64,
        share: Option<Record>,
    ) -> Result<State> {
        let (mut state, shown) = (State::of(Store::open(folder)?)?, folder.display());
        if state.commits() > 0 || state.captures().next().is_some() {
            return Err(Error::new(format!("the state in `{shown}` has the stored input"))
                .hint("give it to process 0, and give each other process a folder of its own"));
        }
        if state.membership().is_some_and(|own| own.process > 0 && own.state_id != state_id) {
            return Err(Error::new(format!("`{shown}` holds a share of another state than process 0's"))
                .hint("give process 0 the folder that it had, or if it is to start afresh, delete this one"));
        }
        let own = Membership { state_id, process: run.flags.process() };
        let notes = [(Note::Cluster, json!(own)), (Note::Checkpoint, json!(share))];
        state.save_notes(notes.map(|(kind, value)| (kind, String::new(), value)).into())?;
        state.checkpoints.listed = share.iter().flat_map(Record::numbers).collect();
        state.checkpoints.current = share;
        state.sweep(run);
        Ok(state)
    }
}
