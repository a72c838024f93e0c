//! Shares the input among the workers, a chunk each in turn.
//!
//! Strict turns keep the workers level, so that none gathers a backlog of the others' events.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::error::Error;
use crate::input::{Chunk, Feed, Step};
use crate::output::lock;

pub struct Turns {
    state: Mutex<State>,
    changed: Condvar,
    workers: u64,
}

struct State {
    feed: Feed,
    chunks: u64,
    /// How many commits are whole, and what ended the latest.
    commits: u64,
    ended_by: Step,
    stopped: bool,
}

pub enum Turn {
    /// The chunk has been filled, and has this number.
    Chunk(u64),
    /// No lines are left in the commit. If the input could not be read, one worker is told why.
    Done(Step, Option<Error>),
}

impl Turns {
    pub fn new(feed: Feed, workers: usize) -> Turns {
        let state = State { feed, chunks: 0, commits: 0, ended_by: Step::End, stopped: false };
        Turns { state: Mutex::new(state), changed: Condvar::new(), workers: workers as u64 }
    }

    /// Waits for what `worker` is to do next in `commit`.
    pub fn take(&self, worker: usize, commit: u64, chunk: &mut Chunk) -> Turn {
        let waits = |state: &mut State| {
            state.commits == commit && state.chunks % self.workers != worker as u64
        };
        let mut state = self
            .changed
            .wait_while(lock(&self.state), waits)
            .unwrap_or_else(PoisonError::into_inner);
        if state.commits > commit {
            return Turn::Done(state.ended_by, None);
        }
        let last = Step::Commit { last: true };
        let step = if state.stopped { Ok(last) } else { state.feed.next(chunk) };
        let turn = if step == Ok(Step::Chunk) {
            state.chunks += 1;
            Turn::Chunk(state.chunks - 1)
        } else {
            state.commits += 1;
            state.ended_by = step.clone().unwrap_or(last);
            Turn::Done(state.ended_by, step.err())
        };
        drop(state);
        self.changed.notify_all();
        turn
    }

    /// Ends the commit early, since it will not be published.
    pub fn stop(&self) {
        lock(&self.state).stopped = true;
    }
}
