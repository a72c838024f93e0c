//! `--state`: the input that has been committed, from which any catalog's results can be had again.
//!
//! Invariant: a commit is stored only once the engine has found no fault in it, and before anything
//! of it is published or acknowledged.

mod block;
mod checkpoints;
mod compact;
mod fold;
pub mod inspect;
mod page_file;
mod prefix;
mod replace;
mod restore;
mod results;
mod rows;
mod share;
mod sorter;
mod store;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use checkpoints::{
    Digests, Draft, Opened, Record as CheckpointRecord, Unwritten, discard_checkpoint, set_aside,
};
pub use page_file::{Bytes, Folder, Page, PageFile};
pub use prefix::{KnownFiles, Prefix};
pub use replace::Differences;
pub use restore::Restore;
pub use results::expire_answers;
pub use rows::LiveRows;
pub use sorter::{PAGE_LINES, SortedLine, Sorter};

use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::input::origin::Origin;
use crate::input::place::Place;
use crate::output::FileEnd;
use crate::run::Run;
use crate::semantics::clock::Stamp;
use crate::spec::Collection;
use block::{BlockReader, BlockWriter, Mark, Record};
use checkpoints::Checkpoints;
use compact::{Compacted, Folding};
use store::{BlockId, Notes, Store};

/// Below this, compacting in the middle of a run is not worth a thread.
const SMALL_BYTES: u64 = 1 << 20;

const MAKE_ROOM: &str = "nothing that was committed is lost; \
    make sure that the disk has room and can be written, and run the same command again";

/// The kinds of small record that are kept beside the input.
#[derive(Clone, Copy)]
pub enum Note {
    Head,
    /// Where a capture goes on from.
    Capture,
    /// How much of a file has been committed.
    File,
    Checkpoint,
    /// The pipeline of the last run, for the commands that look into a state.
    Run,
    /// Which state of a cluster this is a part of.
    Cluster,
}

impl Note {
    fn name(self) -> &'static str {
        match self {
            Note::Head => "head",
            Note::Capture => "capture",
            Note::File => "file",
            Note::Checkpoint => "checkpoint",
            Note::Run => "run",
            Note::Cluster => "cluster",
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Head {
    /// The last commit.
    commit: u64,
    /// The last commit whose changes need not be printed again.
    printed: u64,
    /// The last commit that also reached every destination. Later ones are not compacted.
    delivered: u64,
    /// The size of the blocks, and of those that the last compaction wrote.
    bytes: u64,
    compacted_bytes: u64,
    /// The tables that have lost documents to compaction.
    foldings: BTreeMap<String, Folding>,
    /// How many documents have been stored since the last compaction. The next field is how many
    /// more a compaction would keep because of them.
    #[serde(default)]
    documents: u64,
    #[serde(default)]
    lasting: i64,
    /// By path, where each file of `--changes --out` ended once `printed` was written.
    #[serde(default)]
    file_ends: BTreeMap<String, FileEnd>,
}

pub struct State {
    store: Store,
    notes: Notes,
    head: Head,
    /// True if the input cannot be read again, so a commit must survive a power cut.
    must_sync: bool,
    writer: BlockWriter,
    is_read_only: bool,
    /// How many blocks and lines the commit in hand has, and with `--rejects` where its lines are from.
    parts: u32,
    lines: u64,
    origins: Vec<Origin>,
    compaction: Option<JoinHandle<Result<Compacted>>>,
    /// The last commit up to which a compaction has been considered.
    weighed_through: u64,
    checkpoints: Checkpoints,
    /// What the next write is to say of this run.
    last_run: Option<Value>,
}

impl State {
    pub fn open(folder: &Path, run: &Run, fingerprint: Option<&str>) -> Result<State> {
        let flags = &run.flags.live;
        let state = match flags.read_only {
            true => State::open_to_read(folder)?,
            false => State::of(Store::open(folder)?)?,
        };
        let mut state = state.demand_whole()?;
        for source in run.pipeline.collections.iter().filter(|each| each.derivation.is_none()) {
            state
                .head
                .foldings
                .get(&source.name)
                .map(|folding| folding.serves(source))
                .transpose()?;
        }
        run.watch.tally().state_bytes = state.head.bytes;
        state.must_sync = run.must_sync();
        if flags.state.is_some() && !flags.read_only {
            state.sweep(run);
            state.describe_run(run, fingerprint);
            run.watch.publish_status(folder);
        }
        Ok(state)
    }

    fn open_to_read(folder: &Path) -> Result<State> {
        Ok(State { is_read_only: true, ..State::of(Store::open_to_read(folder)?)? })
    }

    fn of(store: Store) -> Result<State> {
        let mut state = State {
            notes: store.notes()?,
            store,
            head: Head::default(),
            must_sync: false,
            writer: BlockWriter::default(),
            is_read_only: false,
            parts: 0,
            lines: 0,
            origins: Vec::new(),
            compaction: None,
            weighed_through: 0,
            checkpoints: Checkpoints::default(),
            last_run: None,
        };
        let head = state.note(Note::Head, "").map(Head::deserialize).transpose();
        state.head =
            head.map_err(|cause| store::damaged(state.folder(), cause))?.unwrap_or_default();
        if state.store.size_of(0..=i64::MAX.cast_unsigned())? != state.head.bytes {
            return Err(store::damaged(state.folder(), "some of its input is missing"));
        }
        let checkpoint = state.note(Note::Checkpoint, "").map(CheckpointRecord::deserialize);
        state.checkpoints.current = checkpoint.and_then(Result::ok);
        Ok(state)
    }

    /// Where the file at `path` ended before a commit that may have been printed only in part.
    pub fn unfinished(&self, path: &str) -> Option<FileEnd> {
        self.head.file_ends.get(path).copied().filter(|_| self.head.printed < self.head.commit)
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    pub fn commits(&self) -> u64 {
        self.head.commit
    }

    pub fn note(&self, kind: Note, name: &str) -> Option<&Value> {
        self.notes.get(&(kind.name().into(), name.into()))
    }

    fn damaged(&self, cause: std::io::Error) -> Error {
        store::damaged(self.folder(), cause)
    }

    /// Loads the block after `block` into `reader`, and gives which that is.
    fn read_after(&self, block: BlockId, reader: &mut BlockReader) -> Result<Option<BlockId>> {
        let Some((next, stored)) = self.store.block_after(block)? else { return Ok(None) };
        reader.load(&stored).map_err(|cause| self.damaged(cause))?;
        Ok(Some(next))
    }

    /// Shows `visit` what is stored of the commits up to `through`, in order.
    fn each_record(
        &self,
        through: u64,
        mut visit: impl FnMut(Record<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut block, mut reader) = ((0, 0), BlockReader::default());
        while let Some(next) =
            self.read_after(block, &mut reader)?.filter(|(commit, _)| *commit <= through)
        {
            while let Some(record) = reader.next().map_err(|cause| self.damaged(cause))? {
                visit(record)?;
            }
            block = next;
        }
        Ok(())
    }

    /// Adds a line of the input to the commit in hand.
    pub fn append(&mut self, run: &Run, origin: Origin, line: &[u8], stamp: Stamp) -> Result<()> {
        let place = Place { commit: self.head.commit, ordinal: self.lines };
        self.lines += 1;
        match run.files.collection(origin) {
            Some(id) => self.writer.add(
                &[b"[", &crate::json::text::label(&run.collection(id).name), b",", line, b"]"],
                stamp,
                place,
            ),
            // What is not even an array is about to be refused, and must not pass for a mark.
            None if line.starts_with(b"[") => self.writer.add(&[line], stamp, place),
            None => self.writer.add(&[b"[]"], stamp, place),
        }
        self.origins.extend(run.flags.input.rejects.is_some().then_some(origin));
        if self.writer.is_full() { self.end_block() } else { Ok(()) }
    }

    fn end_block(&mut self) -> Result<()> {
        if self.writer.is_empty() {
            return Ok(());
        }
        let stored = self.writer.finish().map_err(|cause| self.damaged(cause))?;
        self.store.begin(self.must_sync)?;
        self.parts += 1;
        self.store.put_block((self.head.commit + 1, self.parts), &stored)
    }

    /// Writes the blocks of the commit in hand again, without the `rejected` lines.
    fn leave_out(&mut self, mut rejected: Vec<Origin>) -> Result<()> {
        self.end_block()?;
        rejected.sort_unstable();
        let (mut origins, mut place) = (self.origins.iter(), (self.head.commit + 1, 0));
        let mut reader = BlockReader::default();
        while let Some(next) = self.read_after(place, &mut reader)? {
            let mut writer = BlockWriter::default();
            while let Some(record) = reader.next().map_err(|cause| self.damaged(cause))? {
                if origins.next().is_none_or(|origin| rejected.binary_search(origin).is_err()) {
                    writer.add_record(&record);
                }
            }
            self.store.put_block(next, &writer.finish().map_err(|cause| self.damaged(cause))?)?;
            place = next;
        }
        Ok(())
    }

    /// Stores the commit in hand, together with `notes`.
    pub fn seal(
        &mut self,
        run: &Run,
        ending: &Ending,
        rejected: Vec<Origin>,
        notes: Vec<(Note, String, Value)>,
    ) -> Result<()> {
        if !rejected.is_empty() {
            self.leave_out(rejected)?;
        }
        let commit = self.head.commit + 1;
        self.writer.add_record(&Record::Mark(Mark {
            commit,
            now: ending.now,
            floor: ending.floor,
        }));
        self.end_block()?;
        self.head.bytes += self.store.size_of(commit..=commit)?;
        self.head.documents += self.lines;
        self.head.lasting += run.watch.lasting_documents.swap(0, Relaxed) as i64;
        (self.head.commit, self.parts, self.lines) = (commit, 0, 0);
        self.origins.clear();
        self.note_progress(run);
        self.save_notes(notes)
    }

    fn note_progress(&mut self, run: &Run) {
        let mut tally = run.watch.tally();
        self.head.printed = self.head.printed.max(tally.published);
        self.head.delivered = self.head.delivered.max(tally.delivered());
        self.head.file_ends.clone_from(&tally.file_ends);
        tally.state_bytes = self.head.bytes;
    }

    pub fn save_notes(&mut self, notes: Vec<(Note, String, Value)>) -> Result<()> {
        self.store.begin(self.must_sync)?;
        let own = [(Note::Head, Some(json!(self.head))), (Note::Run, self.last_run.take())];
        let own = own.into_iter().filter_map(|(kind, value)| Some((kind, String::new(), value?)));
        for (kind, name, value) in notes.into_iter().chain(own) {
            self.store.put_note(kind.name(), &name, &value)?;
        }
        self.store.commit()
    }

    /// Records how far the output has got, so that a restart need not repeat it.
    pub fn save_progress(&mut self, run: &Run, durable: bool) -> Result<()> {
        self.note_progress(run);
        self.store.begin(durable)?;
        self.save_notes(Vec::new())
    }

    /// The rows of `table`, as of the last line that was appended.
    pub fn live_rows(&mut self, table: &Collection) -> Result<LiveRows> {
        self.end_block()?;
        let mut rows = LiveRows::default();
        self.each_record(u64::MAX, |record| {
            if let Record::Document(line, stamp, _) = record
                && block::collection_of(line).is_some_and(|name| name == table.name)
            {
                rows.apply(table, block::document_of(line), rows.documents as u64, stamp);
            }
            Ok(())
        })?;
        Ok(rows)
    }

    /// Between commits: ends the work of the background, and compacts there if that is worth it.
    pub fn tidy(&mut self, run: &Arc<Run>) -> Result<()> {
        self.end_checkpoint(run, false)?;
        match &self.compaction {
            Some(thread) if thread.is_finished() => self.end_compaction(run),
            None if self.head.bytes > SMALL_BYTES => self.begin_compaction(run),
            _ => Ok(()),
        }
    }

    fn begin_compaction(&mut self, run: &Arc<Run>) -> Result<()> {
        self.note_progress(run);
        // A restart replays the commits after the checkpoint as they came.
        let checkpoint = self.checkpoints.current.as_ref().map_or(0, |record| record.commit);
        let through = self.checkpoints.due.map_or(self.head.delivered, |_| checkpoint);
        let doubled = 2 * self.head.compacted_bytes;
        if self.head.bytes <= doubled
            || self.head.documents.cast_signed() < 2 * self.head.lasting
            // Adding up the later commits after each of them would take quadratic time.
            || std::mem::replace(&mut self.weighed_through, through) == through
            || self.head.bytes - self.store.size_of(through + 1..=self.head.commit)? <= doubled
        {
            return Ok(());
        }
        let (run, folder) = (run.clone(), self.folder().to_owned());
        self.compaction =
            Some(std::thread::spawn(move || compact::compact(&run, &folder, through)));
        Ok(())
    }

    fn end_compaction(&mut self, run: &Run) -> Result<()> {
        let Some(Ok(compacted)) = self.compaction.take().map(JoinHandle::join) else {
            return Ok(());
        };
        let Compacted { through, file, blocks, foldings } = compacted?;
        self.store.begin(false)?;
        self.head.bytes -= self.store.size_of(0..=through)?;
        self.store.remove_blocks_through(through)?;
        for (part, page) in (1..).zip(0..blocks) {
            let put = file.read(page, |block| self.store.put_block((through, part), block));
            put.map_err(|cause| Error::io("read compacted input back from disk", &cause))??;
        }
        self.head.compacted_bytes = self.store.size_of(0..=through)?;
        self.head.bytes += self.head.compacted_bytes;
        self.head.foldings.extend(foldings);
        (self.head.documents, self.head.lasting) = (0, 0);
        self.note_progress(run);
        let outdated = self.checkpoints.current.take_if(|record| record.commit < through);
        self.save_notes(Vec::from_iter(
            outdated.map(|_| (Note::Checkpoint, String::new(), Value::Null)),
        ))
    }

    /// Ends a run that has gone well. One that was told to stop does not wait to compact.
    pub fn finish(&mut self, run: &Arc<Run>) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        self.end_checkpoint(run, true)?;
        self.save_progress(run, true)?;
        if !run.watch.is_stopping() && run.flags.live.state.is_some() {
            self.end_compaction(run)?;
            self.begin_compaction(run)?;
            self.end_compaction(run)?;
        }
        self.sweep(run);
        Ok(())
    }
}
