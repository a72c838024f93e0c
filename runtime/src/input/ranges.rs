//! Reads a file by byte ranges, so that each worker reads and splits the lines that it parses.
//!
//! That serves for as long as each line is one record. From the first that may not be, the file is
//! read in the ordinary way.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use positioned_io::Cursor;

use super::chunk::{CHUNK_BYTES, Chunk};
use super::origin::Origin;
use crate::run::mutex::lock;
use crate::semantics::clock::Stamp;

const RANGE_BYTES: u64 = CHUNK_BYTES as u64;

/// The lines that start within one range, up to the first that is not a whole record.
#[derive(Default)]
struct Block {
    text: Vec<u8>,
    lines: VecDeque<Range<usize>>,
    /// How many bytes of the file those lines take.
    length: u64,
    /// The next range goes on where they end.
    is_whole: bool,
}

/// What the workers share.
pub struct Ranges {
    file: File,
    is_fixture: bool,
    /// Where the next range starts, and the blocks before it. One that is being read is locked.
    queue: Mutex<(u64, VecDeque<Arc<Mutex<Block>>>)>,
}

impl Ranges {
    /// Reads the next range, unless `most` are waiting already.
    pub fn read_ahead(&self, most: usize) {
        let slot = Arc::new(Mutex::default());
        let (mut block, mut queue) = (lock(&slot), lock(&self.queue));
        let (next, waiting) = &mut *queue;
        if waiting.len() < most {
            let start = std::mem::replace(next, *next + RANGE_BYTES);
            waiting.push_back(slot.clone());
            drop(queue);
            // The ordinary reader meets a failure again, and says at which line.
            *block = self.read(start).unwrap_or_default();
        }
    }

    fn read(&self, start: u64) -> io::Result<Block> {
        // The byte before the range tells whether a line starts with it.
        let from = start.saturating_sub(1);
        let (mut file, wanted) = (Cursor::new_pos(&self.file, from), start + RANGE_BYTES - from);
        let mut text = Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 16);
        let is_full = (&mut file).take(wanted).read_to_end(&mut text)? as u64 == wanted;
        if is_full && !text.ends_with(b"\n") {
            BufReader::new(file.take(RANGE_BYTES / 2)).read_until(b'\n', &mut text)?;
        }
        let mut ends = memchr::memchr_iter(b'\n', &text).map(|newline| newline + 1);
        let first = if start == 0 { 0 } else { ends.next().unwrap_or(text.len()) };
        let (mut lines, mut at) = (VecDeque::new(), first);
        for end in ends {
            let line = text[at..end].trim_ascii_end();
            match line {
                [b'{', .., b'}'] => {}
                [b'[', .., b']'] if self.is_fixture => {}
                _ => break,
            }
            lines.push_back(at..at + line.len());
            at = end;
        }
        Ok(Block {
            is_whole: is_full && at == text.len(),
            length: (at - first) as u64,
            lines,
            text,
        })
    }

    fn next_block(&self) -> Block {
        self.read_ahead(1);
        let slot = lock(&self.queue).1.pop_front().expect("only one reader takes blocks");
        std::mem::take(&mut lock(&slot))
    }
}

/// The lines of the ranges, in order.
pub struct RangedLines {
    pub ranges: Arc<Ranges>,
    block: Block,
    /// Where the lines of that block end in the file.
    pub offset: u64,
}

impl RangedLines {
    pub fn new(file: File, is_fixture: bool) -> RangedLines {
        let ranges = Arc::new(Ranges { file, is_fixture, queue: Mutex::default() });
        RangedLines { ranges, block: Block { is_whole: true, ..Block::default() }, offset: 0 }
    }

    /// Once it has none, the file goes on with [`RangedLines::rest`].
    pub fn has_line(&mut self) -> bool {
        while self.block.lines.is_empty() && self.block.is_whole {
            self.block = self.ranges.next_block();
            self.offset += self.block.length;
        }
        !self.block.lines.is_empty()
    }

    pub fn rest(&self) -> io::Result<impl Read + Send + use<>> {
        Ok(Cursor::new_pos(self.ranges.file.try_clone()?, self.offset))
    }

    /// Appends the next line of the block to `text`, and gives where it is.
    pub fn append_line(&mut self, text: &mut Vec<u8>) -> Option<Range<usize>> {
        let start = text.len();
        text.extend_from_slice(&self.block.text[self.block.lines.pop_front()?]);
        Some(start..text.len())
    }

    /// Moves the block's lines to `chunk`, up to one that may end a commit. Gives how many there were.
    pub fn move_documents(&mut self, chunk: &mut Chunk, origin: impl Fn(usize) -> Origin) -> usize {
        let Block { text, lines, .. } = &mut self.block;
        let is_document =
            |line: &&Range<usize>| !self.ranges.is_fixture || text[line.start] == b'[';
        let count = lines.iter().take_while(is_document).count();
        let (takes_all, moved) =
            (count == lines.len() && chunk.text.is_empty(), lines.drain(..count).enumerate());
        if takes_all {
            chunk.text = std::mem::take(text);
            chunk.lines.extend(moved.map(|(index, line)| (line, origin(index), Stamp::Own)));
        } else {
            moved.for_each(|(index, line)| chunk.push(&[&text[line]], origin(index), Stamp::Own));
        }
        count
    }
}
