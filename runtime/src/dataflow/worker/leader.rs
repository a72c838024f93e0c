//! The process that has the input, the stored input and the output. A lone process is a leader without
//! followers, and so is each process of a plain replay.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::Compiled;
use super::dispatcher::{Assignment, Dispatcher};
use super::role::{Request, Role, Start, Unused, Welcome};
use crate::cluster::{Channel, Followers, Link, claim_outputs};
use crate::dataflow::checkpoint::{Manifest, Recovery};
use crate::error::Result;
use crate::input::chunk::{Chunk, Ending};
use crate::input::feed::Feed;
use crate::input::origin::Origin;
use crate::input::{Discards, Rejected};
use crate::output::{Outlet, Output, Writer};
use crate::run::Run;
use crate::run::mutex::lock;
use crate::state::{Draft, Opened, State};

pub struct Leader {
    run: Arc<Run>,
    dispatcher: Dispatcher,
    output: Output,
    discards: Mutex<Discards>,
    rejected: Mutex<Vec<(Origin, Rejected)>>,
    followers: Followers,
    _claims: Vec<File>,
}

/// The state's checkpoint, if every process can use its share of that.
fn open_checkpoint(
    run: &Run,
    state: &mut State,
    compiled: &Compiled,
    followers: &Followers,
) -> Result<Option<(Opened, Manifest)>> {
    let mut objections: Vec<Option<String>> = Vec::new();
    if followers.count() > 0 {
        followers.broadcast(Ok(Welcome { state_id: state.id()?, shares: state.shares() }))?;
        objections = followers.gather()?;
    }
    Ok(state.open_checkpoint(run, |found| {
        let (theirs, own) = (found.record.shares.len() + 1, followers.count() + 1);
        if theirs != own {
            let plural = if theirs == 1 { "" } else { "es" };
            return Err(format!("it is for {theirs} process{plural}, not {own}"));
        }
        let manifest = Manifest::read(found, compiled.build_id(), run.workers())?;
        objections.into_iter().flatten().next().map_or(Ok(manifest), Err)
    }))
}

impl Leader {
    /// Opens the input and the output, and starts to serve the followers on `links`. In a plain
    /// replay, `processes` each read the whole input, and this one parses its share.
    pub fn start(
        run: &Arc<Run>,
        compiled: &Compiled,
        links: Vec<Link>,
        processes: usize,
    ) -> Result<(Arc<Leader>, Recovery)> {
        let (requests, checkpoints): (Vec<_>, _) =
            links.into_iter().map(|link| (link.requests, link.checkpoints)).unzip();
        let followers = Followers::new(checkpoints);
        let (leader, recovery) = Leader::open(run, compiled, &followers, processes)
            .inspect_err(|error| drop(followers.broadcast::<()>(Err(error.clone()))))?;
        let leader = Arc::new(leader);
        for mut channel in requests {
            let leader = leader.clone();
            // The thread ends when its connection closes. If that is early, timely loses its own
            // connection too and reports it.
            std::thread::spawn(move || drop(leader.serve(&mut channel)));
        }
        Ok((leader, recovery))
    }

    /// Also decides how they go on from the state's checkpoint.
    fn open(
        run: &Arc<Run>,
        compiled: &Compiled,
        followers: &Followers,
        processes: usize,
    ) -> Result<(Leader, Recovery)> {
        let mut feed = Feed::open(run, Some(compiled.fingerprint))?;
        let discards = Discards::open(run)?;
        let checkpoint = feed.state().map(|state| open_checkpoint(run, state, compiled, followers));
        let checkpoint = checkpoint.transpose()?.flatten();
        let record = checkpoint.as_ref().map(|(opened, _)| &opened.record);
        let standard = Box::new(std::io::stdout());
        let output = Output::open(run, standard, (feed.state().as_deref(), record))?;

        let (resumes, written) = (checkpoint.is_some(), output.needs_all_rows());
        let claims =
            followers.broadcast(Ok(Start { resumes, written: written.clone() })).and_then(|()| {
                if processes > 1 { claim_outputs(&run.flags) } else { Ok(Vec::new()) }
            });
        let claims = claims.inspect_err(|_| output.abandon())?;
        let checkpoint = checkpoint.map(|(opened, manifest)| (manifest, opened.files));
        let recovery = Recovery::new(run, compiled, checkpoint, written);
        feed.resume(&recovery.is_computed);
        output.delivery.resume(&recovery.is_written);
        let leader = Leader {
            run: run.clone(),
            dispatcher: Dispatcher::new(feed, run.flags.process(), processes),
            output,
            discards: Mutex::new(discards),
            rejected: Mutex::default(),
            followers: followers.clone(),
            _claims: claims,
        };
        Ok((leader, recovery))
    }

    /// Does for a follower's workers what it does for its own.
    fn serve(&self, channel: &mut Channel) -> Result<()> {
        let mut chunk = Chunk::default();
        loop {
            let outcome = match channel.receive()? {
                Request::Take { commit, limit, is_stopping } => {
                    self.stop_after(limit);
                    is_stopping.then(|| self.run.watch.stop());
                    let assignment = self.take(commit, &mut chunk);
                    let filled = matches!(assignment, Assignment::Chunk(_)).then_some(&chunk);
                    channel.send(&(assignment, filled))?;
                    continue;
                }
                Request::Discard { unused, rejections, lasting_documents } => {
                    self.run.watch.lasting_documents.fetch_add(lasting_documents, Relaxed);
                    rejections.into_iter().for_each(|(each, diff)| self.run.set_aside(each, diff));
                    self.discard(unused)
                }
                Request::Write(parcel) => self.output.take(parcel),
            };
            channel.send(&outcome)?;
        }
    }
}

impl Role for Leader {
    fn take(&self, commit: u64, chunk: &mut Chunk) -> Assignment {
        self.dispatcher.take(commit, self.run.workers(), chunk)
    }

    fn stop_after(&self, chunks: u64) {
        self.dispatcher.stop_after(chunks);
    }

    fn discard(&self, Unused { rejected, unknown }: Unused) -> Result<()> {
        lock(&self.rejected).extend(rejected);
        unknown.into_iter().for_each(|(name, count)| lock(&self.discards).skip(name, count));
        Ok(())
    }

    fn writer(&self) -> Writer<'_> {
        self.output.writer()
    }

    fn begin_checkpoint(&self, draft: Draft, _: Ending) -> Result<()> {
        let (digests, followers) = (self.output.delivery.digests(), self.followers.clone());
        let draft = Draft { digests, followers, ..draft };
        self.dispatcher.with_feed(|feed| feed.begin_checkpoint(draft))
    }

    fn finish(&self) -> Result<()> {
        let outcome =
            self.dispatcher.with_feed(|feed| self.output.finish(feed, &lock(&self.discards)));
        // The run has finished, whether or not the followers get this message.
        drop(self.followers.broadcast(outcome.clone()));
        outcome
    }

    fn accept(&self) -> Result<()> {
        let mut rejected = std::mem::take(&mut *lock(&self.rejected));
        rejected.sort_by_key(|(origin, _)| *origin);
        let mut discards = lock(&self.discards);
        discards.reject(&self.run, rejected.into_iter().map(|(_, line)| line))?;
        self.dispatcher.with_feed(|feed| feed.accept(&mut discards))
    }

    fn publish(&self, ending: Option<&Ending>) -> Result<()> {
        let Some(ending) = ending else { return self.output.flush() };
        self.output.end_commit(ending)?;
        self.dispatcher.with_feed(Feed::published)
    }

    fn is_checkpoint_due(&self, is_last: bool) -> bool {
        self.dispatcher.with_feed(|feed| feed.is_checkpoint_due(is_last))
    }

    fn abandon(&self) {
        self.output.abandon();
        self.dispatcher.abandon();
    }
}
