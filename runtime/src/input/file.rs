//! One input file, a line at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use super::Origin;
use crate::error::{Error, Result};

const MAX_LINE_MIB: usize = 64;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct LineFile {
    reader: BufReader<Box<dyn Read + Send>>,
    name: String,
    index: usize,
    line: u64,
    /// Reading ahead in a pipe could wait for ever.
    can_look_ahead: bool,
}

impl LineFile {
    pub fn open(path: &Path, index: usize) -> Result<Self> {
        let name = super::name(path);
        let (reader, can_look_ahead): (Box<dyn Read + Send>, _) = if super::is_stdin(path) {
            (Box::new(io::stdin()), false)
        } else {
            let file =
                File::open(path).map_err(|cause| Error::io(format!("read `{name}`"), &cause))?;
            (Box::new(file), path.is_file())
        };
        Ok(LineFile {
            reader: BufReader::with_capacity(128 << 10, reader),
            name,
            index,
            line: 0,
            can_look_ahead,
        })
    }

    fn buffer(&mut self) -> Result<&[u8]> {
        let name = &self.name;
        self.reader.fill_buf().map_err(|cause| Error::io(format!("read `{name}`"), &cause))
    }

    /// Appends the next line that is not blank to `text`, and gives where it is, trimmed.
    pub fn next(&mut self, text: &mut Vec<u8>) -> Result<Option<(Range<usize>, Origin)>> {
        let start = text.len();
        while self.append_line(text)? {
            let mut line = &text[start..];
            if self.line == 1 {
                line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            }
            let first = text.len() - line.trim_ascii_start().len();
            let length = line.trim_ascii().len();
            if length > 0 {
                return Ok(Some((first..first + length, Origin::new(self.index, self.line))));
            }
            text.truncate(start);
        }
        Ok(None)
    }

    fn append_line(&mut self, text: &mut Vec<u8>) -> Result<bool> {
        let start = text.len();
        self.line += 1;
        loop {
            let buffer = self.buffer()?;
            let end = memchr::memchr(b'\n', buffer);
            let taken = end.map_or(buffer.len(), |end| end + 1);
            text.extend_from_slice(&buffer[..taken]);
            self.reader.consume(taken);
            if text.len() - start > MAX_LINE_MIB << 20 {
                let place = format!("{}:{}", self.name, self.line);
                return Err(Error::new(format!(
                    "the line is longer than the limit of {MAX_LINE_MIB} MiB"
                ))
                .hint("put each document on a line of its own")
                .at(place));
            }
            if end.is_some() || taken == 0 {
                return Ok(text.len() > start);
            }
        }
    }

    /// Whether only blank lines are left, as far as can be told without waiting.
    pub fn is_finished(&mut self) -> Result<bool> {
        while self.can_look_ahead {
            match self.buffer()?.first().copied() {
                None => return Ok(true),
                Some(byte) if byte.is_ascii_whitespace() => {
                    self.line += u64::from(byte == b'\n');
                    self.reader.consume(1);
                }
                Some(_) => break,
            }
        }
        Ok(false)
    }
}
