//! A state's checkpoints: files that are written in the background, and a note that lists them.
//!
//! Invariant: a checkpoint counts once its note is stored. By then its files are on the disk of
//! every process, and every destination has its commit, so nothing before it need be replayed.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::page_file::{Bytes, Folder, Listing, PageFile};
use super::{Note, State};
use crate::cluster::Followers;
use crate::error::Result;
use crate::input::chunk::Ending;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::semantics::clock::{self, Clock};

const USUAL_SECONDS: u32 = 10;
/// A state that has no checkpoint gets one this soon.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The pause after a checkpoint is at least this many times what it took to write.
const REST: u32 = 4;
/// How many files are written at once, which keeps the disk busy while some wait for their syncs.
const WRITERS: usize = 4;

/// The note of a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub commit: u64,
    pub floor: Option<Clock>,
    pub time: Clock,
    pub build: String,
    /// The checkpoint's files. The last is the manifest.
    pub files: Vec<Listing>,
    /// The bytes of each collection's state.
    pub sizes: BTreeMap<String, u64>,
    /// By destination and table, the digest of the rows that the table had.
    pub digests: Digests,
    /// What each follower has saved, in a folder of its own.
    #[serde(default)]
    pub shares: Vec<Record>,
}

pub type Digests = BTreeMap<String, BTreeMap<String, u64>>;

/// A file that a checkpoint needs, with the work that completes it.
pub struct Unwritten {
    pub file: Arc<PageFile>,
    pub size: usize,
    pub write: Box<dyn FnOnce() -> io::Result<()> + Send>,
}

/// A checkpoint that is yet to be written.
#[derive(Default)]
pub struct Draft {
    pub build: String,
    pub manifest: Vec<u8>,
    pub files: Vec<Unwritten>,
    pub sizes: BTreeMap<String, u64>,
    pub digests: Digests,
    /// The followers that are writing their shares of this checkpoint.
    pub followers: Followers,
}

/// A checkpoint whose files are all there, and whose manifest is sound.
pub struct Opened {
    pub record: Record,
    pub manifest: Vec<u8>,
    pub files: BTreeMap<u64, Arc<PageFile>>,
}

struct Written {
    record: Record,
    files: Vec<Arc<PageFile>>,
    time_taken: Duration,
}

#[derive(Default)]
pub(super) struct Checkpoints {
    /// When the next checkpoint is due. `None` if the run makes none.
    pub due: Option<Instant>,
    pub current: Option<Record>,
    /// The files that the stored note lists, even if the run has set that checkpoint aside.
    pub listed: BTreeSet<u64>,
    /// The last commit of which this run has all the state saved, or is saving it.
    saved_commit: u64,
    writing: Option<(u64, Followers, JoinHandle<Result<Written>>)>,
}

impl Record {
    /// The size of its files, on every process.
    pub fn bytes(&self) -> u64 {
        let own = self.files.iter().map(|file| file.length);
        own.chain(self.shares.iter().map(Record::bytes)).sum()
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u64> {
        self.files.iter().map(|listing| listing.number)
    }

    /// Opens the checkpoint's files, or says what is wrong with them.
    pub fn open(&self, folder: &Arc<Folder>) -> Result<Opened, String> {
        let (mut files, mut manifest) = (BTreeMap::new(), Vec::new());
        for (place, listing) in (1..).zip(&self.files) {
            let damaged = |cause| folder.describe_damage(listing.number, &cause);
            let file = PageFile::open(folder, listing).map_err(damaged)?;
            if place == self.files.len() {
                manifest = file.read(0, <[u8]>::to_vec).map_err(damaged)?;
            }
            files.insert(listing.number, file);
        }
        Ok(Opened { record: self.clone(), manifest, files })
    }
}

fn lost<T>(_: Box<dyn Any + Send>) -> io::Result<T> {
    Err(io::Error::other("internal error"))
}

fn write_files(
    draft: Draft,
    folder: &Arc<Folder>,
    ending: Ending,
) -> io::Result<(Record, Vec<Arc<PageFile>>)> {
    let manifest = PageFile::new(folder);
    let mut files = Vec::from_iter(draft.files.iter().map(|each| each.file.clone()));
    let queue = Mutex::new(draft.files);
    let complete_some = || {
        let mut next = std::iter::from_fn(|| lock(&queue).pop());
        next.try_for_each(|Unwritten { file, write, .. }| {
            write().and_then(|()| file.seal().map(drop))
        })
    };
    std::thread::scope(|scope| {
        let threads = [(); WRITERS].map(|()| scope.spawn(complete_some));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(lost))
    })?;
    manifest.append([(0, Bytes::from(draft.manifest))])?;
    files.push(manifest);
    let record = Record {
        commit: ending.number,
        floor: ending.floor,
        time: clock::wall(),
        build: draft.build,
        files: files.iter().map(|file| file.seal()).collect::<io::Result<_>>()?,
        sizes: draft.sizes,
        digests: draft.digests,
        shares: Vec::new(),
    };
    folder.sync()?;
    Ok((record, files))
}

/// Writes this process's files, and waits until every follower has written its own.
fn write(draft: Draft, folder: &Arc<Folder>, ending: Ending) -> Result<Written> {
    let (started, followers) = (Instant::now(), draft.followers.clone());
    let (mut record, files) =
        write_files(draft, folder, ending).map_err(|cause| folder.cannot_write(&cause))?;
    record.shares = followers.gather()?;
    for (name, size) in record.shares.iter_mut().flat_map(|share| std::mem::take(&mut share.sizes))
    {
        *record.sizes.entry(name).or_default() += size;
    }
    Ok(Written { record, files, time_taken: started.elapsed() })
}

fn interval(run: &Run) -> Duration {
    Duration::from_secs(run.flags.live.checkpoint_every.unwrap_or(USUAL_SECONDS).into())
}

impl State {
    /// Opens the checkpoint and has `read` look at it, or says why it is set aside. From now on the
    /// run makes checkpoints of its own, unless it only reads.
    pub fn open_checkpoint<T>(
        &mut self,
        run: &Run,
        read: impl FnOnce(&Opened) -> Result<T, String>,
    ) -> Option<(Opened, T)> {
        let record = self.checkpoints.current.take();
        self.checkpoints.listed = record.iter().flat_map(Record::numbers).collect();
        let record = record.filter(|_| !run.flags.live.recompute);
        // A reader's own files go elsewhere.
        let folder = if self.is_read_only { &Folder::of_state(self.folder()) } else { &run.folder };
        let found = record.and_then(|record| {
            let opened = record.open(folder).and_then(|opened| Ok((read(&opened)?, opened)));
            opened.inspect_err(|reason| run.remark(set_aside(reason))).ok()
        });
        let pause = if found.is_some() { interval(run) } else { interval(run).min(FIRST_PAUSE) };
        self.checkpoints.due = (!self.is_read_only).then(|| Instant::now() + pause);
        let (value, opened) = found?;
        self.checkpoints.current = Some(opened.record.clone());
        self.checkpoints.saved_commit = opened.record.commit;
        Some((opened, value))
    }

    /// Says that the checkpoint lacks some of this run's state, even of its own commit.
    pub fn outgrow_checkpoint(&mut self) {
        self.checkpoints.saved_commit = 0;
    }

    /// Whether to save the operators' state now, when they have taken in `commit`.
    pub fn is_checkpoint_due(&self, commit: u64, is_last: bool) -> bool {
        let Checkpoints { due, saved_commit, writing, .. } = &self.checkpoints;
        commit == self.head.commit
            && commit > *saved_commit
            && due.is_some_and(|due| is_last || writing.is_none() && due <= Instant::now())
    }

    /// Starts to write the checkpoint of the commit that `ending` has ended.
    pub fn begin_checkpoint(&mut self, run: &Run, draft: Draft, ending: Ending) -> Result<()> {
        self.end_checkpoint(run, true)?;
        let (folder, followers) = (run.folder.clone(), draft.followers.clone());
        let thread = std::thread::spawn(move || write(draft, &folder, ending));
        self.checkpoints.writing = Some((ending.number, followers, thread));
        self.checkpoints.saved_commit = ending.number;
        Ok(())
    }

    /// Makes the checkpoint that is being written count, if it can. With `must_end`, it waits for the
    /// files, and gives the checkpoint up if a destination still lacks its commit.
    pub(super) fn end_checkpoint(&mut self, run: &Run, must_end: bool) -> Result<()> {
        let delivered = run.watch.tally().delivered();
        let is_over = |(commit, _, thread): &mut (u64, _, JoinHandle<_>)| {
            must_end || thread.is_finished() && *commit <= delivered
        };
        let Some((commit, followers, thread)) = self.checkpoints.writing.take_if(is_over) else {
            return Ok(());
        };
        let written = thread.join().or_else(lost).map_err(|cause| run.folder.cannot_write(&cause));
        let Written { mut record, files, time_taken } = written??;
        let rest = if interval(run).is_zero() { Duration::ZERO } else { REST * time_taken };
        self.checkpoints.due = Some(Instant::now() + interval(run).max(rest));
        if commit > delivered {
            return followers.broadcast(Ok(false));
        }
        // Keys that a table could confuse are known only to a run that has seen all its rows.
        for (name, destination) in &run.watch.tally().destinations {
            let tables = record.digests.entry(name.clone()).or_default();
            tables.retain(|table, _| !destination.tables_with_shared_keys.contains(table));
        }
        self.note_progress(run);
        // Should storing the note seem to fail, it may still be there.
        files.iter().for_each(|file| file.keep());
        self.store_checkpoint(run, record)?;
        followers.broadcast(Ok(true))
    }

    /// Writes a follower's share of a checkpoint. Its files stay, since the leader may now list them.
    pub fn write_share(&mut self, run: &Run, draft: Draft, ending: Ending) -> Result<Record> {
        let Written { record, files, .. } = write(draft, &run.folder, ending)?;
        files.iter().for_each(|file| file.keep());
        self.checkpoints.listed.extend(record.numbers());
        Ok(record)
    }

    /// Stores the note of a checkpoint, and removes the files that only earlier ones have.
    pub fn store_checkpoint(&mut self, run: &Run, record: Record) -> Result<()> {
        self.store.begin(true)?;
        self.save_notes(vec![(Note::Checkpoint, String::new(), json!(record))])?;
        // The traces hold open any file that they still read.
        let earlier = std::mem::replace(&mut self.checkpoints.listed, record.numbers().collect());
        earlier.difference(&self.checkpoints.listed).for_each(|old| run.folder.remove(*old));
        self.checkpoints.current = Some(record);
        Ok(())
    }

    /// Removes the files that no checkpoint lists, such as those of a run that was killed.
    pub(super) fn sweep(&self, run: &Run) {
        run.folder.keep_only(&self.checkpoints.current.iter().flat_map(Record::numbers).collect());
    }
}

/// Removes the files of the checkpoint of the state in `folder`, so that the next run sets it aside.
pub fn discard_checkpoint(folder: &std::path::Path) {
    Folder::of_state(folder).keep_only(&BTreeSet::new());
}

pub fn set_aside(reason: &str) -> String {
    format!(
        "note: the checkpoint is set aside, since {reason}; computing again from the stored input"
    )
}
