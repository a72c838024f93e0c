//! What a process does for its workers: as the leader by itself, and as a follower by asking the leader.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::dispatcher::Assignment;
use crate::error::Result;
use crate::input::Rejected;
use crate::input::chunk::{Chunk, Ending};
use crate::input::origin::Origin;
use crate::output::{Parcel, Writer};
use crate::run::rejection::Rejection;
use crate::state::{CheckpointRecord, Draft};

/// The methods that have a body are the leader's alone, and do nothing on a follower.
pub trait Role: Send + Sync {
    /// What a worker is to do next in `commit`.
    fn take(&self, commit: u64, chunk: &mut Chunk) -> Assignment;

    /// Ends the commit after this many chunks, since it will not be published.
    fn stop_after(&self, chunks: u64);

    /// Takes what a worker has not used of the commit in hand.
    fn discard(&self, unused: Unused) -> Result<()>;

    fn writer(&self) -> Writer<'_>;

    /// Has the files of this process's part of a checkpoint written, in the background.
    fn begin_checkpoint(&self, draft: Draft, ending: Ending) -> Result<()>;

    /// Ends a run whose workers have all ended well.
    fn finish(&self) -> Result<()>;

    /// Stores the commit in hand, in which no worker has found a fault.
    fn accept(&self) -> Result<()> {
        Ok(())
    }

    /// Completes the commit that `ending` ends, or without one the final state, once all have written it.
    fn publish(&self, _ending: Option<&Ending>) -> Result<()> {
        Ok(())
    }

    fn is_checkpoint_due(&self, _is_last: bool) -> bool {
        false
    }

    fn abandon(&self) {}
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unused {
    pub rejected: Vec<(Origin, Rejected)>,
    /// How many documents there were of each collection that the catalog lacks.
    pub unknown: BTreeMap<String, u64>,
}

/// What a follower asks. The reply to the first is an [`Assignment`] with its chunk, and to the
/// others a `Result<()>`.
#[derive(Serialize, Deserialize)]
pub enum Request<'r> {
    Take {
        commit: u64,
        /// As for [`Role::stop_after`].
        limit: u64,
        /// The follower has had a signal to stop.
        is_stopping: bool,
    },
    Discard {
        unused: Unused,
        rejections: BTreeMap<Rejection, isize>,
        lasting_documents: isize,
    },
    #[serde(borrow)]
    Write(Parcel<'r>),
}

/// The leader's first message, unless it has failed to open its state or the run has none. Each
/// follower replies with the reason why it cannot use its share, if there is one.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub state_id: u64,
    /// Each follower's share of the checkpoint.
    pub shares: Vec<CheckpointRecord>,
}

/// The leader's second message, which is all that a follower needs to recover as the leader does.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub resumes: bool,
    /// The collections whose sinks want all their rows.
    pub written: Vec<bool>,
}
