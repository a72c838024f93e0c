//! The text of a block, which is stored as one Zstandard frame with a checksum.
//!
//! | A line | Is |
//! |---|---|
//! | `["collection", {document}]` | An input document, as it came |
//! | `@123`, `@none`, `@own` | The time of the block's following documents, in place of their UUID's |
//! | `#[6,20]` | The [`Place`] of the next document, where that does not follow from the lines before |
//! | `{"commit": 7, ...}` | The end of a commit |

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::input::place::Place;
use crate::semantics::clock::{Clock, Stamp};

/// Large enough to compress well, and small enough to hold many.
const BLOCK_BYTES: usize = 1 << 20;

/// The end of a commit, with the times that it let pass.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Mark {
    pub commit: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub now: Option<Clock>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floor: Option<Clock>,
}

pub enum Record<'b> {
    Document(&'b [u8], Stamp, Place),
    Mark(Mark),
}

#[derive(Default)]
pub struct BlockWriter {
    text: Vec<u8>,
    stamp: Stamp,
    /// The place that the next document has unless it is told otherwise.
    next: Option<Place>,
}

impl BlockWriter {
    /// Adds the line that `parts` make.
    pub fn add(&mut self, parts: &[&[u8]], stamp: Stamp, place: Place) {
        if self.next.replace(place.next()) != Some(place) {
            self.text.extend(format!("#[{},{}]\n", place.commit, place.ordinal).into_bytes());
        }
        if std::mem::replace(&mut self.stamp, stamp) != stamp {
            self.text.extend(
                match stamp {
                    Stamp::Own => "@own\n".into(),
                    Stamp::Given(None) => "@none\n".into(),
                    Stamp::Given(Some(time)) => format!("@{time}\n"),
                }
                .into_bytes(),
            );
        }
        let start = self.text.len();
        parts.iter().for_each(|part| self.text.extend_from_slice(part));
        // In valid JSON, a line break can only be white space.
        if memchr::memchr(b'\n', &self.text[start..]).is_some() {
            self.text[start..]
                .iter_mut()
                .filter(|byte| **byte == b'\n')
                .for_each(|byte| *byte = b' ');
        }
        self.text.push(b'\n');
    }

    pub fn add_record(&mut self, record: &Record) {
        match record {
            Record::Document(line, stamp, place) => self.add(&[line], *stamp, *place),
            Record::Mark(mark) => {
                self.next = Some(Place { commit: mark.commit, ordinal: 0 });
                crate::json::write(&mut self.text, mark);
                self.text.push(b'\n');
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.text.len() >= BLOCK_BYTES
    }

    /// Gives the stored form, and starts the next block.
    pub fn finish(&mut self) -> io::Result<Vec<u8>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
        encoder.include_checksum(true)?;
        encoder.set_pledged_src_size(Some(self.text.len() as u64))?;
        encoder.write_all(&self.text)?;
        self.text.clear();
        (self.stamp, self.next) = (Stamp::Own, None);
        encoder.finish()
    }
}

/// Reads one block after another, since in format 1 a place follows from the blocks before.
#[derive(Default)]
pub struct BlockReader {
    text: Vec<u8>,
    at: usize,
    stamp: Stamp,
    next: Place,
}

impl BlockReader {
    /// For the blocks that follow `commit`.
    pub fn after(commit: u64) -> BlockReader {
        BlockReader { next: Place { commit, ordinal: 0 }, ..BlockReader::default() }
    }

    pub fn load(&mut self, stored: &[u8]) -> io::Result<()> {
        (self.text, self.at, self.stamp) = (zstd::decode_all(stored)?, 0, Stamp::Own);
        Ok(())
    }

    pub fn next(&mut self) -> io::Result<Option<Record<'_>>> {
        while let Some(length) = memchr::memchr(b'\n', &self.text[self.at..]) {
            let line = &self.text[self.at..self.at + length];
            self.at += length + 1;
            match line {
                b"@own" => self.stamp = Stamp::Own,
                b"@none" => self.stamp = Stamp::Given(None),
                [b'@', time @ ..] => self.stamp = Stamp::Given(Some(serde_json::from_slice(time)?)),
                [b'#', place @ ..] => self.next = serde_json::from_slice(place)?,
                [b'{', ..] => {
                    let mark: Mark = serde_json::from_slice(line)?;
                    self.next = Place { commit: mark.commit, ordinal: 0 };
                    return Ok(Some(Record::Mark(mark)));
                }
                _ => {
                    let place = self.next;
                    self.next = place.next();
                    return Ok(Some(Record::Document(line, self.stamp, place)));
                }
            }
        }
        Ok(None)
    }
}

/// The collection that a stored line names.
pub fn collection_of(line: &[u8]) -> Option<String> {
    serde_json::Deserializer::from_slice(line.get(1..)?).into_iter().next()?.ok()
}

pub fn document_of(line: &[u8]) -> serde_json::Value {
    crate::json::parse_entry(line).map(|(_, document)| document).unwrap_or_default()
}
