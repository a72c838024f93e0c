//! A process that only computes. It gets its input from the leader and gives its output back, and
//! stores nothing but its share of each checkpoint.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::Compiled;
use super::dispatcher::Assignment;
use super::role::{Request, Role, Start, Unused, Welcome};
use crate::cluster::{Channel, Link};
use crate::dataflow::checkpoint::{Manifest, Recovery};
use crate::error::{Error, Result};
use crate::input::chunk::{Chunk, Ending};
use crate::output::{Outlet, Parcel, Routes, Writer};
use crate::run::Run;
use crate::run::mutex::lock;
use crate::state::{Draft, State};

type Drafted = (Draft, Ending);
type Saver = (Sender<Drafted>, JoinHandle<Result<()>>);

pub struct Follower {
    run: Arc<Run>,
    routes: Routes,
    requests: Mutex<Channel>,
    limit: AtomicU64,
    /// The thread that writes its shares, and at last gives the leader's outcome.
    saving: Mutex<Option<Saver>>,
}

fn receive<T: serde::de::DeserializeOwned>(leader: &mut Channel) -> Result<T> {
    leader.receive::<Result<T>>()?
}

fn save_shares(
    run: &Run,
    mut state: Option<State>,
    drafts: Receiver<Drafted>,
    mut leader: Channel,
) -> Result<()> {
    for (draft, ending) in drafts {
        let state = state.as_mut().expect("only a run with a state makes checkpoints");
        let written = state.write_share(run, draft, ending);
        leader.send(&written.as_ref().map_err(|error| error.clone().at(run.process_name())))?;
        let (share, counts) = (written?, receive(&mut leader)?);
        // The leader's record is the one that a restart goes by, so the run can do without this one.
        if counts && let Err(error) = state.store_checkpoint(run, share) {
            run.remark(format_args!("warning: {error}"));
        }
    }
    receive(&mut leader)
}

impl Follower {
    pub fn start(
        run: &Arc<Run>,
        compiled: &Compiled,
        Link { requests, checkpoints: mut leader }: Link,
    ) -> Result<(Arc<Follower>, Recovery)> {
        let (mut state, mut checkpoint) = (None, None);
        if let Some(folder) = &run.flags.live.state {
            let Welcome { state_id, shares } = receive(&mut leader)?;
            let share = shares.into_iter().nth(run.flags.process() - 1);
            let opened = State::open_share(folder, run, state_id, share.clone());
            let found = share.filter(|_| opened.is_ok()).map(|share| {
                let share = share.open(&run.folder)?;
                Ok((Manifest::read(&share, compiled.build_id(), run.workers())?, share.files))
            });
            let objection =
                found.as_ref().and_then(|found: &Result<_, String>| found.as_ref().err());
            let objection = objection.map(|reason| format!("on {}, {reason}", run.process_name()));
            let reply = opened.as_ref().map_err(|error| error.clone().at(run.process_name()));
            leader.send(&reply.map(|_| objection))?;
            (state, checkpoint) = (Some(opened?), found.and_then(Result::ok));
        }
        let Start { resumes, written } = receive(&mut leader)?;
        let recovery = Recovery::new(run, compiled, checkpoint.filter(|_| resumes), written);
        run.remark(
            "note: process 0 reads the input and writes the output; this one computes its share",
        );

        let ((drafts, receiver), for_thread) = (mpsc::channel(), run.clone());
        let thread = std::thread::spawn(move || save_shares(&for_thread, state, receiver, leader));
        let follower = Follower {
            run: run.clone(),
            routes: Routes::new(run),
            requests: Mutex::new(requests),
            limit: u64::MAX.into(),
            saving: Mutex::new(Some((drafts, thread))),
        };
        Ok((Arc::new(follower), recovery))
    }

    /// Without the leader no commit can end, so a failure halts the run.
    fn ask<T: serde::de::DeserializeOwned>(&self, request: &Request) -> T {
        let mut leader = lock(&self.requests);
        let reply = leader.send(request).and_then(|()| leader.receive());
        reply.unwrap_or_else(|error| self.run.watch.halt(error))
    }
}

impl Outlet for Follower {
    fn take(&self, parcel: Parcel<'_>) -> Result<()> {
        self.ask(&Request::Write(parcel))
    }
}

impl Role for Follower {
    fn take(&self, commit: u64, chunk: &mut Chunk) -> Assignment {
        let (limit, is_stopping) = (self.limit.load(Relaxed), self.run.watch.is_stopping());
        let (assignment, filled): (_, Option<Chunk>) =
            self.ask(&Request::Take { commit, limit, is_stopping });
        *chunk = filled.unwrap_or_default();
        assignment
    }

    fn stop_after(&self, chunks: u64) {
        self.limit.fetch_min(chunks, Relaxed);
    }

    fn discard(&self, unused: Unused) -> Result<()> {
        let rejections = std::mem::take(&mut *lock(&self.run.rejections));
        let lasting_documents = self.run.watch.lasting_documents.swap(0, Relaxed);
        let is_empty = unused.rejected.is_empty() && unused.unknown.is_empty();
        if is_empty && rejections.is_empty() && lasting_documents == 0 {
            return Ok(());
        }
        self.ask(&Request::Discard { unused, rejections, lasting_documents })
    }

    fn writer(&self) -> Writer<'_> {
        self.routes.writer(self)
    }

    fn begin_checkpoint(&self, draft: Draft, ending: Ending) -> Result<()> {
        let sent = lock(&self.saving)
            .as_ref()
            .is_some_and(|(drafts, _)| drafts.send((draft, ending)).is_ok());
        // The thread ends early only with an error.
        if sent { Ok(()) } else { self.finish() }
    }

    fn finish(&self) -> Result<()> {
        let Some((drafts, thread)) = lock(&self.saving).take() else { return Ok(()) };
        drop(drafts);
        thread.join().unwrap_or_else(|_| Err(Error::new("internal error in a checkpoint")))
    }
}
