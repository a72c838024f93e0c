//! Reads a JSON file by byte ranges, so that each worker reads and splits the lines that it parses.
//!
//! That serves for as long as each line is one record. From the first that may not be, the file is
//! read in the ordinary way.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use positioned_io::Cursor;

use super::blocks::{Block, Cutter, Record};
use super::chunk::CHUNK_BYTES;

const RANGE_BYTES: u64 = CHUNK_BYTES as u64;

pub fn cutter(file: Arc<File>, is_fixture: bool) -> Cutter {
    let mut next = 0;
    Box::new(move || {
        let (file, start) = (file.clone(), next);
        next += RANGE_BYTES;
        // The ordinary reader meets a failure again, and says at which line.
        Ok(Box::new(move || Ok(read(&file, start, is_fixture).unwrap_or_default())))
    })
}

/// The lines that start within one range, up to the first that is not a whole record.
fn read(file: &File, start: u64, is_fixture: bool) -> io::Result<Block> {
    // The byte before the range tells whether a line starts with it.
    let from = start.saturating_sub(1);
    let (mut file, wanted) = (Cursor::new_pos(file, from), start + RANGE_BYTES - from);
    let mut text = Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 16);
    let is_full = (&mut file).take(wanted).read_to_end(&mut text)? as u64 == wanted;
    if is_full && !text.ends_with(b"\n") {
        BufReader::new(file.take(RANGE_BYTES / 2)).read_until(b'\n', &mut text)?;
    }
    let mut ends = memchr::memchr_iter(b'\n', &text).map(|newline| newline + 1);
    let first = if start == 0 { 0 } else { ends.next().unwrap_or(text.len()) };
    let (mut records, mut at) = (VecDeque::new(), first);
    for (end, line) in ends.zip(0..) {
        let record = text[at..end].trim_ascii_end();
        match record {
            [b'{', .., b'}'] => {}
            [b'[', .., b']'] if is_fixture => {}
            _ => break,
        }
        records.push_back(Record { range: at..at + record.len(), line, digest: None });
        at = end;
    }
    Ok(Block {
        has_successor: is_full && at == text.len(),
        bytes: (at - first) as u64,
        lines: records.len() as u64,
        is_open_ended: false,
        records,
        text,
    })
}
