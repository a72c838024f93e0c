//! Shares the input among the workers. Each takes the next chunk when it is ready for one.
//!
//! Every process of a cluster cuts the same input into the same chunks, and takes them in rotation.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::row::hash;
use crate::error::Error;
use crate::input::chunk::{Chunk, Step};
use crate::input::feed::Feed;
use crate::run::mutex::lock;

pub struct Turns {
    state: Mutex<State>,
    /// The commit ends early once this many chunks have been cut.
    limit: AtomicU64,
    process: u64,
    processes: u64,
}

struct State {
    feed: Feed,
    /// How many commits are whole.
    commits: u64,
    seen: Seen,
}

/// The input that a process has been through.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seen {
    pub chunks: u64,
    /// Of their text, in a cluster.
    pub digest: u64,
    pub ended_by: Step,
}

pub enum Turn {
    /// The chunk has been filled, and has this number.
    Chunk(u64),
    /// No lines are left in the commit. If the input could not be read, one worker is told why.
    Done(Seen, Option<Error>),
}

impl Turns {
    pub fn new(feed: Feed, process: usize, processes: usize) -> Turns {
        let seen = Seen { chunks: 0, digest: 0, ended_by: Step::End };
        Turns {
            state: Mutex::new(State { feed, commits: 0, seen }),
            limit: u64::MAX.into(),
            process: process as u64,
            processes: processes as u64,
        }
    }

    /// What a worker is to do next in `commit`.
    pub fn take(&self, commit: u64, chunk: &mut Chunk) -> Turn {
        let State { feed, commits, seen } = &mut *lock(&self.state);
        while *commits == commit {
            let last = Step::abandoned();
            let step =
                if seen.chunks >= self.limit.load(Relaxed) { Ok(last) } else { feed.next(chunk) };
            if step != Ok(Step::Chunk) {
                *commits += 1;
                seen.ended_by = step.clone().unwrap_or(last);
                return Turn::Done(*seen, step.err());
            }
            if self.processes > 1 {
                seen.digest = seen.digest.rotate_left(1) ^ hash(chunk.text());
            }
            seen.chunks += 1;
            if (seen.chunks - 1) % self.processes == self.process {
                return Turn::Chunk(seen.chunks - 1);
            }
        }
        Turn::Done(*seen, None)
    }

    /// For use between commits, when no worker is reading.
    pub fn with_feed<T>(&self, action: impl FnOnce(&mut Feed) -> T) -> T {
        action(&mut lock(&self.state).feed)
    }

    /// Closes the feed, unless a worker that has panicked or waits for a pipe still has it.
    pub fn abandon(&self) {
        self.state.try_lock().into_iter().for_each(|mut state| state.feed.close());
    }

    /// Ends the commit after this many chunks, since it will not be published.
    pub fn stop_after(&self, chunks: u64) {
        self.limit.fetch_min(chunks, Relaxed);
    }
}
