//! Shares the input among the workers. Each takes the next chunk when it is ready for one.
//!
//! Every process of a plain replay cuts the same input into the same chunks, and takes them in rotation.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::input::blocks::ReadAhead;
use crate::input::chunk::{Chunk, Step};
use crate::input::feed::Feed;
use crate::run::mutex::lock;

pub struct Dispatcher {
    state: Mutex<State>,
    /// The files that can be read ahead. A worker reads a block of each before it waits for the
    /// lock.
    files: Arc<ReadAhead>,
    /// The commit ends early once this many chunks have been cut.
    limit: AtomicU64,
    process: u64,
    processes: u64,
}

struct State {
    feed: Feed,
    /// How many commits and pauses have ended.
    commits: u64,
    progress: InputProgress,
}

/// The input that a process has been through.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InputProgress {
    pub chunks: u64,
    /// A hash of the input's text, by which the processes of a cluster check that they read the
    /// same.
    pub digest: u64,
    pub ended_by: Step,
}

#[derive(Serialize, Deserialize)]
pub enum Assignment {
    /// The chunk has been filled, and has this number.
    Chunk(u64),
    /// No lines are left in the commit. If the input could not be read, one worker is told why.
    Done(InputProgress, Option<Error>),
}

impl Dispatcher {
    pub fn new(feed: Feed, process: usize, processes: usize) -> Dispatcher {
        let progress = InputProgress { chunks: 0, digest: 0, ended_by: Step::End };
        Dispatcher {
            files: feed.helpers(),
            state: Mutex::new(State { feed, commits: 0, progress }),
            limit: u64::MAX.into(),
            process: process as u64,
            processes: processes as u64,
        }
    }

    /// Assigns a worker its next task in `commit`. `workers` is how many there are.
    pub fn take(&self, commit: u64, workers: usize, chunk: &mut Chunk) -> Assignment {
        self.files.help(workers);
        let State { feed, commits, progress } = &mut *lock(&self.state);
        while *commits == commit {
            let last = Step::abandoned();
            let step = if progress.chunks >= self.limit.load(Relaxed) {
                Ok(last)
            } else {
                feed.next(chunk)
            };
            if step != Ok(Step::Chunk) {
                *commits += 1;
                progress.ended_by = step.clone().unwrap_or(last);
                return Assignment::Done(*progress, step.err());
            }
            if self.processes > 1 {
                progress.digest =
                    progress.digest.rotate_left(1) ^ xxhash_rust::xxh3::xxh3_64(chunk.text());
            }
            progress.chunks += 1;
            if (progress.chunks - 1) % self.processes == self.process {
                return Assignment::Chunk(progress.chunks - 1);
            }
        }
        Assignment::Done(*progress, None)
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
