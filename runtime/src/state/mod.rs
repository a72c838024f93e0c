//! `--state`: the input that has been committed, from which any catalog's results can be had again.
//!
//! Invariant: a commit is stored only once the engine has found no fault in it, and before anything
//! of it is published or acknowledged.

mod block;
mod compact;
mod prefix;
mod restore;
mod results;
mod rows;
mod store;

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::JoinHandle;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use prefix::Prefix;
pub use restore::Restore;
pub use results::expire_answers;
pub use rows::LiveRows;

use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::input::origin::Origin;
use crate::run::Run;
use crate::semantics::clock::Stamp;
use crate::spec::Collection;
use block::{BlockReader, BlockWriter, Mark, Record};
use compact::{Compacted, Folding};
use store::{Notes, Place, Store};

/// Below this, compacting in the middle of a run is not worth a thread.
const SMALL_BYTES: u64 = 1 << 20;

/// The kinds of small record that are kept beside the input.
#[derive(Clone, Copy)]
pub enum Note {
    Head,
    /// Where a capture goes on from.
    Capture,
    /// How much of a file has been committed.
    File,
}

impl Note {
    fn name(self) -> &'static str {
        match self {
            Note::Head => "head",
            Note::Capture => "capture",
            Note::File => "file",
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Head {
    /// The last commit.
    commit: u64,
    /// The last whose changes need not be printed again.
    printed: u64,
    /// The last that also reached every destination. Later ones are kept as they came.
    delivered: u64,
    /// The size of the blocks, and of those that the last compaction wrote.
    bytes: u64,
    compacted_bytes: u64,
    /// The tables that have lost documents to compaction.
    foldings: BTreeMap<String, Folding>,
}

pub struct State {
    store: Store,
    notes: Notes,
    head: Head,
    /// The input cannot be read again, so a commit must survive a power cut.
    must_sync: bool,
    writer: BlockWriter,
    /// How many blocks the commit in hand has, and with `--rejects` where its lines are from.
    parts: u32,
    origins: Vec<Origin>,
    compaction: Option<JoinHandle<std::io::Result<Compacted>>>,
}

impl State {
    pub fn open(folder: &Path, run: &Run) -> Result<State> {
        let store = Store::open(folder)?;
        let notes = store.notes()?;
        let head = notes.get(&(Note::Head.name().into(), String::new())).map(Head::deserialize);
        let head =
            head.transpose().map_err(|cause| store::damaged(folder, cause))?.unwrap_or_default();
        if store.size_of(0..=i64::MAX.cast_unsigned())? != head.bytes {
            return Err(store::damaged(folder, "some of its input is missing"));
        }
        for source in run.pipeline.collections.iter().filter(|each| each.derivation.is_none()) {
            head.foldings.get(&source.name).map(|folding| folding.serves(source)).transpose()?;
        }
        run.watch.tally().state_bytes = head.bytes;
        let must_sync =
            run.flags.live.state.is_some() && (run.flags.live.live || run.files.has_pipe());
        Ok(State {
            store,
            notes,
            head,
            must_sync,
            writer: BlockWriter::default(),
            parts: 0,
            origins: Vec::new(),
            compaction: None,
        })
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

    fn read_after(&self, place: Place) -> Result<Option<(Place, BlockReader)>> {
        let Some((place, stored)) = self.store.block_after(place)? else { return Ok(None) };
        Ok(Some((place, BlockReader::new(&stored).map_err(|cause| self.damaged(cause))?)))
    }

    /// Adds a line of the input to the commit in hand.
    pub fn append(&mut self, run: &Run, origin: Origin, line: &[u8], stamp: Stamp) -> Result<()> {
        match run.files.collection(origin) {
            Some(id) => self.writer.add(
                &[b"[", &crate::json::text::label(&run.collection(id).name), b",", line, b"]"],
                stamp,
            ),
            // What is not even an array is about to be refused, and must not pass for a mark.
            None if line.starts_with(b"[") => self.writer.add(&[line], stamp),
            None => self.writer.add(&[b"[]"], stamp),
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
        while let Some((next, mut reader)) = self.read_after(place)? {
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
        (self.head.commit, self.parts) = (commit, 0);
        self.origins.clear();
        self.note_progress(run);
        self.save_notes(notes)
    }

    fn note_progress(&mut self, run: &Run) {
        let mut tally = run.watch.tally();
        self.head.printed = self.head.printed.max(tally.published);
        self.head.delivered = self.head.delivered.max(tally.delivered());
        tally.state_bytes = self.head.bytes;
    }

    pub fn save_notes(&mut self, notes: Vec<(Note, String, Value)>) -> Result<()> {
        self.store.begin(self.must_sync)?;
        for (kind, name, value) in
            notes.into_iter().chain([(Note::Head, String::new(), json!(self.head))])
        {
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
        let (mut rows, mut place) = (LiveRows::default(), (0, 0));
        while let Some((next, mut reader)) = self.read_after(place)? {
            while let Some(record) = reader.next().map_err(|cause| self.damaged(cause))? {
                if let Record::Document(line, stamp) = record
                    && block::collection_of(line).is_some_and(|name| name == table.name)
                {
                    rows.apply(table, block::document_of(line), rows.documents as u64, stamp);
                }
            }
            place = next;
        }
        Ok(rows)
    }

    /// Between commits: compacts in the background whenever the state has doubled.
    pub fn tidy(&mut self, run: &Run) -> Result<()> {
        match &self.compaction {
            Some(thread) if thread.is_finished() => self.end_compaction(run),
            None if self.head.bytes > SMALL_BYTES => self.begin_compaction(run),
            _ => Ok(()),
        }
    }

    fn begin_compaction(&mut self, run: &Run) -> Result<()> {
        self.note_progress(run);
        let (through, doubled) = (self.head.delivered, 2 * self.head.compacted_bytes);
        if self.head.bytes <= doubled
            || self.head.bytes - self.store.size_of(through + 1..=self.head.commit)? <= doubled
        {
            return Ok(());
        }
        let (mut blocks, mut place) = (Vec::new(), (0, 0));
        while let Some((next, stored)) =
            self.store.block_after(place)?.filter(|((commit, _), _)| *commit <= through)
        {
            blocks.push(stored);
            place = next;
        }
        let pipeline = run.pipeline.clone();
        self.compaction =
            Some(std::thread::spawn(move || compact::compact(&pipeline, &blocks, through)));
        Ok(())
    }

    fn end_compaction(&mut self, run: &Run) -> Result<()> {
        let Some(Ok(compacted)) = self.compaction.take().map(JoinHandle::join) else {
            return Ok(());
        };
        let Compacted { through, blocks, foldings } =
            compacted.map_err(|cause| self.damaged(cause))?;
        self.store.begin(false)?;
        self.head.bytes -= self.store.size_of(0..=through)?;
        self.store.remove_blocks_through(through)?;
        (1..)
            .zip(&blocks)
            .try_for_each(|(part, block)| self.store.put_block((through, part), block))?;
        self.head.compacted_bytes = self.store.size_of(0..=through)?;
        self.head.bytes += self.head.compacted_bytes;
        self.head.foldings.extend(foldings);
        self.save_progress(run, false)
    }

    /// Ends a run that has gone well. One that was told to stop does not wait to compact.
    pub fn finish(&mut self, run: &Run) -> Result<()> {
        self.save_progress(run, true)?;
        if !run.watch.is_stopping() && run.flags.live.state.is_some() {
            self.end_compaction(run)?;
            self.begin_compaction(run)?;
            self.end_compaction(run)?;
        }
        Ok(())
    }
}
