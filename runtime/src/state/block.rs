//! The text of a block, which is stored as one Zstandard frame with a checksum.
//!
//! | A line | Is |
//! |---|---|
//! | `["collection", {document}]` | An input document, as it came |
//! | `@123`, `@none`, `@own` | The time of the block's following documents, in place of their UUID's |
//! | `{"commit": 7, ...}` | The end of a commit |

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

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
    Document(&'b [u8], Stamp),
    Mark(Mark),
}

#[derive(Default)]
pub struct BlockWriter {
    text: Vec<u8>,
    stamp: Stamp,
}

impl BlockWriter {
    /// Adds the line that `parts` make.
    pub fn add(&mut self, parts: &[&[u8]], stamp: Stamp) {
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
            Record::Document(line, stamp) => self.add(&[line], *stamp),
            Record::Mark(mark) => {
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
        self.stamp = Stamp::Own;
        encoder.finish()
    }
}

#[derive(Default)]
pub struct BlockReader {
    text: Vec<u8>,
    at: usize,
    stamp: Stamp,
}

impl BlockReader {
    pub fn new(stored: &[u8]) -> io::Result<BlockReader> {
        Ok(BlockReader { text: zstd::decode_all(stored)?, ..BlockReader::default() })
    }

    pub fn next(&mut self) -> io::Result<Option<Record<'_>>> {
        while let Some(length) = memchr::memchr(b'\n', &self.text[self.at..]) {
            let line = &self.text[self.at..self.at + length];
            self.at += length + 1;
            self.stamp = match line {
                b"@own" => Stamp::Own,
                b"@none" => Stamp::Given(None),
                [b'@', time @ ..] => Stamp::Given(Some(serde_json::from_slice(time)?)),
                [b'{', ..] => return Ok(Some(Record::Mark(serde_json::from_slice(line)?))),
                _ => return Ok(Some(Record::Document(line, self.stamp))),
            };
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
