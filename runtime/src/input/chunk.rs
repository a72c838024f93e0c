//! What a feed gives an engine.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::input::origin::Origin;
use crate::input::place::Place;
use crate::semantics::clock::{Clock, Stamp};

/// Small enough to stay in a core's cache while it is parsed.
pub const CHUNK_BYTES: usize = 256 << 10;

/// Consecutive lines of one commit.
#[derive(Default, Serialize, Deserialize)]
pub struct Chunk {
    #[serde(with = "serde_bytes")]
    pub(crate) text: Vec<u8>,
    pub(crate) lines: Vec<(Range<usize>, Origin, Stamp)>,
    /// If they are from the state, the place that each had when it first came.
    pub(crate) stored_places: Vec<Place>,
    /// The number of the last commit before theirs.
    pub commit: u64,
    /// How many lines of the commit came before these.
    pub offset: u64,
}

impl Chunk {
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Each line, with its place in the commit.
    pub fn lines(&self) -> impl Iterator<Item = (u64, Origin, Stamp, &[u8])> {
        (self.offset..).zip(&self.lines).map(|(ordinal, (range, origin, stamp))| {
            (ordinal, *origin, *stamp, &self.text[range.clone()])
        })
    }

    /// The place of the line that [`Chunk::lines`] gives with `ordinal`.
    #[inline]
    pub fn place_of(&self, ordinal: u64) -> Place {
        let stored = self.stored_places.get((ordinal - self.offset) as usize);
        stored.copied().unwrap_or(Place { commit: self.commit, ordinal })
    }

    /// Adds the line that `parts` make.
    pub(crate) fn push(&mut self, parts: &[&[u8]], origin: Origin, stamp: Stamp) {
        let start = self.text.len();
        parts.iter().for_each(|part| self.text.extend_from_slice(part));
        self.lines.push((start..self.text.len(), origin, stamp));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The chunk has been filled.
    Chunk,
    /// A commit is whole.
    Commit(Ending),
    /// Nothing has come since the last commit, but a checkpoint is due, or followers are to be heard.
    Pause,
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// The commit's number. It counts from 1, across all the runs of a state.
    pub number: u64,
    /// True if no commit follows.
    pub last: bool,
    /// The time up to which a log derivation makes its delayed reads as the commit ends.
    pub now: Option<Clock>,
    /// A lower bound for a table derivation's now.
    pub floor: Option<Clock>,
    /// True if an earlier run has printed this commit's changes.
    pub was_printed: bool,
    /// True while the run is still replaying what earlier runs committed.
    pub more_is_stored: bool,
    /// True if a later commit has already reached every destination.
    pub is_superseded: bool,
    /// True for the commit of the checkpoint that the run started from.
    pub is_checkpoint: bool,
}

impl Step {
    /// Ends a commit that will not be published.
    pub fn abandoned() -> Step {
        Step::Commit(Ending { last: true, ..Ending::default() })
    }
}
