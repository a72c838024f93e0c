//! Cuts one JSON file into records: lines, pretty-printed values, or the items of an array.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use indicatif::ProgressBar;
use positioned_io::Cursor;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::blocks::{Blocks, ReadAhead, Record};
use super::line::cause_of;
use super::ranges;
use crate::error::{Error, Result};

pub const MAX_RECORD_MIB: usize = 64;

/// Where in the file the next record is to be found.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// An array of documents may start here.
    Outside,
    Lines,
    ArrayStart,
    AfterItem,
    AfterComma,
}

pub struct RecordFile {
    reader: BufReader<Box<dyn Read + Send>>,
    /// The blocks that are read by byte ranges, which come before any line of `reader`, with the
    /// file and its progress bar.
    ranged: Option<(Blocks, Arc<File>, ProgressBar)>,
    name: String,
    /// The line that the next byte is on.
    pub line: u64,
    place: Place,
    /// A line that was read only to see that it starts another record.
    put_back: Vec<u8>,
    /// False for a pipe, where reading ahead could wait for ever.
    can_look_ahead: bool,
    pub has_array: bool,
}

impl RecordFile {
    pub fn new(
        text: Box<dyn Read + Send>,
        name: String,
        is_fixture: bool,
        can_look_ahead: bool,
    ) -> Self {
        RecordFile {
            reader: BufReader::with_capacity(128 << 10, text),
            ranged: None,
            name,
            line: 1,
            place: if is_fixture { Place::Lines } else { Place::Outside },
            put_back: Vec::new(),
            can_look_ahead,
            has_array: false,
        }
    }

    /// Switches to reading `file` by byte ranges. None of it may have been read yet.
    pub fn read_by_ranges(&mut self, file: File, bar: ProgressBar, helpers: &ReadAhead) {
        let file = Arc::new(file);
        let blocks = Blocks::new(ranges::cutter(file.clone(), self.place == Place::Lines), 1);
        blocks.share(helpers);
        self.ranged = Some((blocks, file, bar));
    }

    /// The ranges, if they have another line. Once they have none, the reader goes on after them.
    pub fn ranged(&mut self) -> Result<Option<&mut Blocks>> {
        let Some((blocks, file, bar)) = &mut self.ranged else { return Ok(None) };
        let before = blocks.offset;
        if blocks.has_record()? {
            (blocks.offset > before).then(|| bar.inc(blocks.offset - before));
        } else {
            if blocks.offset > 0 {
                let failed = |cause| Error::io(format!("read `{}`", self.name), &cause);
                let rest = Cursor::new_pos(file.try_clone().map_err(failed)?, blocks.offset);
                *self.reader.get_mut() = Box::new(bar.wrap_read(rest));
                (self.place, self.line) = (Place::Lines, blocks.next_line());
            }
            self.ranged = None;
        }
        Ok(self.ranged.as_mut().map(|(blocks, ..)| blocks))
    }

    fn buffer(&mut self) -> Result<&[u8]> {
        let (name, line) = (&self.name, self.line);
        self.reader
            .fill_buf()
            .map_err(|cause| Error::io(format!("read `{name}` at line {line}"), &cause))
    }

    fn fault(&self, line: u64, message: impl Into<String>) -> Error {
        Error::new(message).at(format!("{}:{line}", self.name))
    }

    fn too_long(&self, line: u64) -> Error {
        self.fault(line, format!("the document is longer than the limit of {MAX_RECORD_MIB} MiB"))
            .hint("if this is many documents, put each on a line of its own")
    }

    /// Appends the next record to `text`, and gives where it is, trimmed.
    #[inline]
    pub fn next(&mut self, text: &mut Vec<u8>) -> Result<Option<Record>> {
        if let Some(blocks) = self.ranged()? {
            return blocks.next(text);
        } else if self.place != Place::Lines && self.find_item()? {
            return self.append_item(text).map(Some);
        }
        let start = text.len();
        loop {
            let first_line = self.line;
            if !self.append_line(text, start, first_line)? {
                return Ok(None);
            }
            // Files that were joined end to end may each have had a byte-order mark.
            let line = text[start..].strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text[start..]);
            let (indent, first) = (indent_of(line), text.len() - line.trim_ascii_start().len());
            match line.trim_ascii() {
                [] => {
                    text.truncate(start);
                    continue;
                }
                [b'{', .., b'}'] | [b'[', .., b']'] => {}
                [b'{' | b'[', ..] => self.append_rest(text, start, first_line, indent)?,
                _ => {}
            }
            let range = first..text.trim_ascii_end().len();
            return Ok(Some(Record { range, line: first_line, digest: None }));
        }
    }

    /// Appends a line to the record that is in `text` from `start`, and began at `first_line`.
    fn append_line(&mut self, text: &mut Vec<u8>, start: usize, first_line: u64) -> Result<bool> {
        let before = text.len();
        if self.put_back.is_empty() {
            loop {
                let buffer = self.buffer()?;
                let end = memchr::memchr(b'\n', buffer);
                let taken = end.map_or(buffer.len(), |end| end + 1);
                text.extend_from_slice(&buffer[..taken]);
                self.reader.consume(taken);
                if text.len() - start > (MAX_RECORD_MIB << 20) + 2 {
                    return Err(self.too_long(first_line));
                } else if end.is_some() || taken == 0 {
                    break;
                }
            }
        } else {
            text.append(&mut self.put_back);
        }
        self.line += 1;
        Ok(text.len() > before)
    }

    /// Appends the other lines of a pretty-printed value. They are told by their indentation, so
    /// that a line which was merely cut short does not swallow those after it.
    #[cold]
    fn append_rest(
        &mut self,
        text: &mut Vec<u8>,
        start: usize,
        first_line: u64,
        indent: usize,
    ) -> Result<()> {
        loop {
            let before = text.len();
            if !self.append_line(text, start, first_line)? {
                return Ok(());
            }
            match text[before..].trim_ascii() {
                _ if indent_of(&text[before..]) > indent => {}
                [] | [b'"' | b',', ..] => {}
                [b'}' | b']', .., b','] => {}
                [b'}' | b']', ..] => return Ok(()),
                _ => {
                    self.put_back = text.split_off(before);
                    self.line -= 1;
                    return Ok(());
                }
            }
        }
    }

    /// The next byte that is not white space. What is before it on its line is left unread.
    fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.buffer()?;
            let blank = indent_of(buffer);
            if buffer.is_empty() || blank < buffer.len() {
                return Ok(buffer.get(blank).copied());
            }
            self.pass(blank);
        }
    }

    /// Consumes bytes that are in the buffer.
    fn pass(&mut self, count: usize) {
        self.line += newlines(&self.reader.buffer()[..count]);
        self.reader.consume(count);
    }

    /// Moves to the next document of an array, or else to where the file goes on in lines.
    fn find_item(&mut self) -> Result<bool> {
        loop {
            let next = self.peek()?;
            if self.place == Place::Outside && next != Some(b'[') {
                self.place = Place::Lines;
                return Ok(false);
            }
            self.has_array = true;
            self.pass(indent_of(self.reader.buffer()));
            let fault = |message: &str| Err(self.fault(self.line, message));
            self.place = match (self.place, next) {
                (Place::Outside, _) => Place::ArrayStart,
                (Place::ArrayStart | Place::AfterComma, Some(b'{')) => return Ok(true),
                (Place::ArrayStart | Place::AfterItem, Some(b']')) => Place::Outside,
                (Place::AfterItem, Some(b',')) => Place::AfterComma,
                (_, None) => return fault("the file ends before its array is closed"),
                (Place::AfterItem, _) => return fault("expected `,` or `]` after a document"),
                (Place::AfterComma, Some(b']')) => return fault("the array has a trailing comma"),
                (Place::ArrayStart, Some(b'"')) => {
                    let hint =
                        r#"give lines of ["collection", {document}] with --fixture, not --input"#;
                    return fault("expected a document, but found a string")
                        .map_err(|error: Error| error.hint(hint));
                }
                _ => return fault("each item of the array must be a JSON object"),
            };
            self.pass(1);
        }
    }

    fn append_item(&mut self, text: &mut Vec<u8>) -> Result<Record> {
        let (start, line) = (text.len(), self.line);
        let mut from = (&mut self.reader).take((MAX_RECORD_MIB << 20) as u64);
        let copying = Copying { from: &mut from, to: text };
        match IgnoredAny::deserialize(&mut serde_json::Deserializer::from_reader(copying)) {
            Ok(IgnoredAny) => {}
            Err(_) if from.limit() == 0 => return Err(self.too_long(line)),
            Err(error) => {
                let at = line + newlines(&text[start..text.len() - 1]);
                return Err(self.fault(at, format!("malformed JSON: {}", cause_of(&error))));
            }
        }
        (self.line, self.place) = (line + newlines(&text[start..]), Place::AfterItem);
        Ok(Record { range: start..text.len(), line, digest: None })
    }

    /// Whether no record is left, as far as can be told without waiting.
    pub fn is_finished(&mut self) -> Result<bool> {
        let has_item =
            |file: &mut Self| Ok::<_, Error>(file.place != Place::Lines && file.find_item()?);
        Ok(self.can_look_ahead
            && self.ranged()?.is_none()
            && self.put_back.is_empty()
            && !has_item(self)?
            && self.peek()?.is_none())
    }
}

#[inline]
fn indent_of(line: &[u8]) -> usize {
    line.len() - line.trim_ascii_start().len()
}

fn newlines(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

/// Keeps a copy of what is read through it.
struct Copying<'a, R> {
    from: R,
    to: &'a mut Vec<u8>,
}

impl<R: Read> Read for Copying<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.from.read(buffer).inspect(|count| self.to.extend_from_slice(&buffer[..*count]))
    }
}
