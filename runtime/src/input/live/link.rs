//! A capture's side of a live run.
//!
//! A capture hands over whole transactions only, so a lost connection leaves nothing to take back.

use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::SpooledTempFile;

use crate::error::{Error, Result, Warnings};
use crate::run::Run;
use crate::run::mutex::lock;
use crate::run::watch::{Attempt, Peer};
use crate::semantics::clock::Clock;
use crate::spec::task::Capture;
use crate::spec::{CollectionId, Pipeline};

/// A larger transaction waits on disk.
const HELD_BYTES: usize = 256 << 10;

/// Reads the secrets of a capture, from the environment or from the catalog at a path, and does not connect.
pub type OpenCapture = fn(&Capture, Option<&Path>) -> Result<Box<dyn Capturer>>;

pub trait Capturer: Send {
    /// Connects, and sends transactions until the link closes. After a transient failure it is
    /// called again, and goes on from the last that it sent.
    fn follow(&mut self, link: &Link) -> Attempt<()>;

    /// Gives up what the server keeps for the capture that has this `checkpoint`, and says what that was.
    fn retire(&mut self, checkpoint: &Value) -> Attempt<String>;
}

pub struct Link {
    pub(super) index: usize,
    pub(super) run: Arc<Run>,
    pub(super) folder: PathBuf,
    pub(super) sender: SyncSender<Message>,
    pub(super) durable: Arc<Mutex<Value>>,
    pub(super) closed: Arc<AtomicBool>,
    pub(super) peer: Peer,
}

pub(super) struct Message {
    pub capture: usize,
    /// Where the capture would go on from, once this is stored.
    pub checkpoint: Value,
    pub content: Content,
}

pub(super) enum Content {
    Transaction(Box<BufReader<SpooledTempFile>>, Clock),
    /// Only the checkpoint has moved.
    Nothing,
    /// All that was committed before this time has been sent.
    CaughtUp(Clock),
}

/// A line of a transaction that is not simply a document. Each follows its source's number.
#[derive(Serialize, Deserialize)]
pub(super) enum Instruction {
    /// The documents up to `Replaced` are all the rows of the table.
    Replace,
    /// `deletion` is what to add to a key, to say that its row has gone. If the table `was_read`, and
    /// not just emptied, the differences are corrections.
    Replaced { deletion: Value, was_read: bool },
    /// The next line creates a row, and nothing upstream keeps its key from being taken.
    MustBeNew,
    /// An update without the columns that it did not change, perhaps after its old key's deletion.
    Partial { document: Value, unchanged: Vec<String>, deletion: Option<Value> },
}

pub struct Transaction {
    spool: BufWriter<SpooledTempFile>,
    is_empty: bool,
}

fn cannot_hold(cause: io::Error) -> Error {
    Error::io("keep a transaction on disk", &cause)
        .hint("make room beside the state, and run the same command again")
}

impl Transaction {
    fn write(&mut self, source: CollectionId, mark: u8, text: &[u8]) -> Result<()> {
        self.is_empty = false;
        let mut number = itoa::Buffer::new();
        let parts = [number.format(source).as_bytes(), &[mark], text, b"\n"];
        parts.iter().try_for_each(|part| self.spool.write_all(part)).map_err(cannot_hold)
    }

    fn instruct(&mut self, source: CollectionId, instruction: &Instruction) -> Result<()> {
        let mut text = Vec::new();
        crate::json::write(&mut text, instruction);
        self.write(source, b'!', &text)
    }

    /// Adds all that `other` has.
    pub fn append(&mut self, other: Transaction) -> Result<()> {
        self.is_empty &= other.is_empty;
        let mut lines = BufReader::with_capacity(HELD_BYTES, other.into_spool()?);
        io::copy(&mut lines, &mut self.spool).map(drop).map_err(cannot_hold)
    }

    fn into_spool(self) -> Result<SpooledTempFile> {
        let mut spool =
            self.spool.into_inner().map_err(|failure| cannot_hold(failure.into_error()))?;
        spool.rewind().map(|()| spool).map_err(cannot_hold)
    }

    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// `document` is JSON on one line.
    pub fn add(&mut self, source: CollectionId, document: &[u8]) -> Result<()> {
        self.write(source, b' ', document)
    }

    /// Has the run stop if the key of the next document is already that of a row.
    pub fn expect_new_key(&mut self, source: CollectionId) -> Result<()> {
        self.instruct(source, &Instruction::MustBeNew)
    }

    /// Adds an update that lacks its `unchanged` columns. If it moves the row, `deletion` is that of the old key.
    pub fn add_partial(
        &mut self,
        source: CollectionId,
        document: Value,
        unchanged: Vec<String>,
        deletion: Option<Value>,
    ) -> Result<()> {
        self.instruct(source, &Instruction::Partial { document, unchanged, deletion })
    }

    /// Says that what is added until [`Transaction::end_table`] is all that the table holds.
    pub fn begin_table(&mut self, source: CollectionId) -> Result<()> {
        self.instruct(source, &Instruction::Replace)
    }

    /// Every other row is deleted, by a document that is `deletion` with its key.
    pub fn end_table(
        &mut self,
        source: CollectionId,
        deletion: Value,
        was_read: bool,
    ) -> Result<()> {
        self.instruct(source, &Instruction::Replaced { deletion, was_read })
    }
}

impl Link {
    pub fn pipeline(&self) -> &Pipeline {
        &self.run.pipeline
    }

    pub fn workers(&self) -> usize {
        self.run.workers()
    }

    /// A folder within the state's, for files that the capture can do without. It may not exist.
    pub fn own_folder(&self) -> PathBuf {
        let name = xxhash_rust::xxh3::xxh3_64(self.peer.to_string().as_bytes());
        self.folder.join(format!("capture-{name:016x}"))
    }

    pub fn warnings(&self) -> &Warnings {
        &self.run.warnings
    }

    /// Says that the server has been reached, and changes are flowing.
    pub fn mark_up(&self) {
        self.run.watch.mark_up(&self.peer);
    }

    /// Whether the state outlasts the run.
    pub fn is_lasting(&self) -> bool {
        self.run.flags.live.state.is_some()
    }

    pub fn may_recapture(&self) -> bool {
        self.run.flags.live.recapture
    }

    /// Whether the run wants nothing after the capture has caught up.
    pub fn is_once(&self) -> bool {
        self.run.flags.live.once
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// The last checkpoint that a crash would not lose, or null.
    pub fn durable(&self) -> Value {
        lock(&self.durable).clone()
    }

    pub fn begin(&self) -> Transaction {
        let spool = tempfile::spooled_tempfile_in(HELD_BYTES, &self.folder);
        Transaction { spool: BufWriter::new(spool), is_empty: true }
    }

    /// Waits while the run is behind. `time` is when the transaction was committed.
    pub fn send(&self, transaction: Transaction, time: Clock, checkpoint: Value) -> Result<()> {
        let spool = transaction.into_spool()?;
        self.post(checkpoint, Content::Transaction(Box::new(BufReader::new(spool)), time))
    }

    pub fn advance(&self, checkpoint: Value) -> Result<()> {
        self.post(checkpoint, Content::Nothing)
    }

    /// Returns once `checkpoint` is durable.
    pub fn remember(&self, checkpoint: Value) -> Result<()> {
        self.advance(checkpoint.clone())?;
        while self.durable() != checkpoint {
            if self.is_closed() {
                return Err(Error::OutputClosed);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Says that all that was committed before `time` has been sent.
    pub fn caught_up(&self, checkpoint: Value, time: Clock) -> Result<()> {
        self.post(checkpoint, Content::CaughtUp(time))
    }

    /// When `flowc status --wait` last asked for the capture to catch up.
    pub fn asked_at(&self) -> Clock {
        self.run.watch.tally().asked_at
    }

    fn post(&self, checkpoint: Value, content: Content) -> Result<()> {
        self.sender
            .send(Message { capture: self.index, checkpoint, content })
            .map_err(|_| Error::OutputClosed)
    }
}
