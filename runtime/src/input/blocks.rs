//! Lets every worker help to read a file.
//!
//! The file is cut into pieces in order, which takes little time. Whichever worker cuts a piece
//! then turns it into JSON documents, while the others cut theirs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::chunk::Chunk;
use super::origin::Origin;
use crate::error::{Error, Result};
use crate::run::mutex::lock;
use crate::semantics::clock::Stamp;

/// Cuts the next piece. It may be called again after the last.
pub type Cutter = Box<dyn FnMut() -> Result<Job> + Send>;
/// Turns a piece into documents.
pub type Job = Box<dyn FnOnce() -> Result<Block>>;

/// Where a document is in some text, and where it was in its file.
pub struct Record {
    pub range: Range<usize>,
    pub line: u64,
    /// For a converted record, a hash of it as the file has it. No change of schema affects that.
    pub digest: Option<u64>,
}

/// The documents of one piece. Their lines count from 0.
#[derive(Default)]
pub struct Block {
    pub text: Vec<u8>,
    pub records: VecDeque<Record>,
    /// How many lines of the file the piece takes.
    pub lines: u64,
    /// How many bytes, if the file is read by ranges.
    pub bytes: u64,
    pub has_successor: bool,
    /// The file ends here without a line break, as it would if it had been cut short.
    pub is_open_ended: bool,
}

impl Block {
    /// Makes a record of the text from `start` on.
    #[inline]
    pub fn end_record(&mut self, start: usize, line: u64, digest: u64) {
        self.records.push_back(Record {
            range: start..self.text.len(),
            line,
            digest: Some(digest),
        });
    }
}

type Slot = Arc<Mutex<Result<Block>>>;

/// A file's cutter, and the blocks that are waiting. One that is still being made is locked.
struct Queue(Mutex<(Cutter, VecDeque<Slot>)>);

impl Queue {
    /// Makes the next block, unless `most` are waiting already.
    fn read_ahead(&self, most: usize) {
        let slot = Arc::new(Mutex::new(Ok(Block::default())));
        let (mut block, mut queue) = (lock(&slot), lock(&self.0));
        let (cut, waiting) = &mut *queue;
        if waiting.len() < most {
            let job = cut();
            waiting.push_back(slot.clone());
            drop(queue);
            *block = job.and_then(|job| job());
        }
    }

    fn next_block(&self) -> Result<Block> {
        self.read_ahead(1);
        let slot = lock(&self.0).1.pop_front().expect("only one reader takes blocks");
        std::mem::replace(&mut lock(&slot), Err(Error::OutputClosed))
    }
}

/// The open files that can be read ahead of need.
#[derive(Default)]
pub struct ReadAhead(Mutex<Vec<Weak<Queue>>>);

impl ReadAhead {
    /// Reads ahead by one worker's share. `workers` is how many are helping.
    pub fn help(&self, workers: usize) {
        let open = Vec::from_iter(lock(&self.0).iter().filter_map(Weak::upgrade));
        open.iter().for_each(|queue| queue.read_ahead(workers));
    }
}

/// The records of a file's blocks, in order.
pub struct Blocks {
    queue: Arc<Queue>,
    block: Block,
    /// The line on which that block starts.
    line: u64,
    /// The bytes of the blocks up to its end.
    pub offset: u64,
}

impl Blocks {
    pub fn new(cutter: Cutter, first_line: u64) -> Blocks {
        let queue = Arc::new(Queue(Mutex::new((cutter, VecDeque::new()))));
        let block = Block { has_successor: true, ..Block::default() };
        Blocks { queue, block, line: first_line, offset: 0 }
    }

    pub fn share(&self, helpers: &ReadAhead) {
        let mut open = lock(&helpers.0);
        open.retain(|queue| queue.strong_count() > 0);
        open.push(Arc::downgrade(&self.queue));
    }

    pub fn has_record(&mut self) -> Result<bool> {
        while self.block.records.is_empty() && self.block.has_successor {
            self.line = self.next_line();
            self.block = self.queue.next_block()?;
            self.offset += self.block.bytes;
        }
        Ok(!self.block.records.is_empty())
    }

    /// Whether the next record, if there is one, is in another block.
    pub fn is_between_blocks(&self) -> bool {
        self.block.records.is_empty()
    }

    /// The line after the block in hand.
    pub fn next_line(&self) -> u64 {
        self.line + self.block.lines
    }

    pub fn is_open_ended(&self) -> bool {
        self.block.is_open_ended
    }

    /// Appends the next record to `text`.
    pub fn next(&mut self, text: &mut Vec<u8>) -> Result<Option<Record>> {
        self.has_record()?;
        Ok(self.block.records.pop_front().map(|Record { range, line, digest }| {
            let start = text.len();
            text.extend_from_slice(&self.block.text[range]);
            Record { range: start..text.len(), line: self.line + line, digest }
        }))
    }

    /// Moves a block's records to `chunk`, but in a fixture only up to one that may end a commit.
    /// Gives how many there were. The file's lines count on from `start`.
    pub fn move_documents(
        &mut self,
        chunk: &mut Chunk,
        start: Origin,
        is_fixture: bool,
    ) -> Result<usize> {
        self.has_record()?;
        let Block { text, records, .. } = &mut self.block;
        let is_document = |record: &&Record| !is_fixture || text[record.range.start] == b'[';
        let count = records.iter().take_while(is_document).count();
        let takes_all = count == records.len() && chunk.text.is_empty();
        let moved = records
            .drain(..count)
            .map(|record| (record.range, start.after(self.line + record.line)));
        if takes_all {
            chunk.text = std::mem::take(text);
            chunk.lines.extend(moved.map(|(range, origin)| (range, origin, Stamp::Own)));
        } else {
            moved.for_each(|(range, origin)| chunk.push(&[&text[range]], origin, Stamp::Own));
        }
        Ok(count)
    }
}
