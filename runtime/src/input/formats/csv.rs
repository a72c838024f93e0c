//! CSV and TSV. The text is cut where rows end, and the `csv` crate splits each piece.

use std::io::{self, Read};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::cell::{Spelling, Target};
use super::header::{Header, reader};
use super::{Source, Template, Unreadable, misfit};
use crate::error::{Error, Result, counted};
use crate::input::blocks::{Block, Blocks, Job};
use crate::input::chunk::CHUNK_BYTES;
use crate::input::file::MAX_RECORD_MIB;
use crate::json::places_of;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads the text in pieces that end with a row.
struct Pieces {
    text: Box<dyn Read + Send>,
    /// The text that has been read but not yet cut off. It starts with a row.
    rest: Vec<u8>,
    line: u64,
    is_at_end: bool,
    source: Source,
}

/// How a file's rows become documents.
struct Layout {
    delimiter: u8,
    /// The byte by which lines are counted.
    newline: u8,
    /// The header line, which is skipped if it comes again, as in files that were joined end to
    /// end.
    header: Vec<u8>,
    is_padded: bool,
    names: Vec<String>,
    targets: Vec<Option<Target>>,
    template: Template,
    spelling: Spelling,
    source: Source,
}

/// Where the last whole row of `text` ends, and where a quote opens that is never closed.
fn last_row_end(text: &[u8], delimiters: &[u8]) -> (usize, Option<usize>) {
    // The stretches of text that are outside quotes.
    let (mut stretches, mut opened, mut outside) = (Vec::new(), None, 0);
    places_of(b'"', text).for_each(|quote| {
        if opened.take().is_some() {
            outside = quote + 1;
        } else if quote == outside {
            // This quote is the second of a doubled pair, so the cell did not end after all.
            opened = Some(quote);
        } else if b"\r\n".iter().chain(delimiters).any(|before| *before == text[quote - 1]) {
            // Any other quote is a literal character, as in `5" disk`.
            stretches.push(outside..quote);
            opened = Some(quote);
        }
    });
    stretches.extend(opened.is_none().then_some(outside..text.len()));
    let last_break = |stretch: std::ops::Range<usize>| {
        Some(stretch.start + memchr::memrchr2(b'\n', b'\r', &text[stretch])? + 1)
    };
    (stretches.into_iter().rev().find_map(last_break).unwrap_or(0), opened)
}

fn count(byte: u8, text: &[u8]) -> u64 {
    memchr::memchr_iter(byte, text).count() as u64
}

impl Pieces {
    fn error(&self, lines_on: u64, message: &str) -> Error {
        Error::new(message).at(format_args!("{}:{}", self.source.name, self.line + lines_on))
    }

    fn fill(&mut self) -> io::Result<()> {
        let (before, wanted) = (self.rest.len(), CHUNK_BYTES.max(self.rest.len()));
        if self.source.is_streaming {
            let mut buffer = [0; 64 << 10];
            let length = self.text.read(&mut buffer)?;
            self.rest.extend_from_slice(&buffer[..length]);
            self.is_at_end = length == 0;
        } else {
            self.rest.reserve(wanted);
            (&mut self.text).take(wanted as u64).read_to_end(&mut self.rest)?;
            self.is_at_end = self.rest.len() < before + wanted;
        }
        Ok(())
    }

    /// Reads on until `rest` has a whole row or the text has ended, and gives the length of its rows.
    fn read_rows(&mut self, delimiters: &[u8]) -> Result<usize> {
        loop {
            // What a pipe has already given is not held back for more.
            let has_waiting =
                self.source.is_streaming && last_row_end(&self.rest, delimiters).0 > 0;
            if !self.is_at_end && !has_waiting {
                let (name, line) = (self.source.name.clone(), self.line);
                self.fill().map_err(|cause| {
                    Error::io(format!("read `{name}` after line {line}"), &cause)
                })?;
            }
            match last_row_end(&self.rest, delimiters) {
                (_, None) if self.is_at_end => return Ok(self.rest.len()),
                (end @ 1.., _) => return Ok(end),
                _ if !self.is_at_end && self.rest.len() < MAX_RECORD_MIB << 20 => {}
                (_, Some(_)) => {
                    return Err(self.error(0, "a quote opens a cell in this row, and is never closed").hint(
                        "if the file was cut short, export it again; a quote within a quoted cell is written twice",
                    ));
                }
                (_, None) => {
                    return Err(self.error(
                        0,
                        &format!("the row is longer than the limit of {MAX_RECORD_MIB} MiB"),
                    ));
                }
            }
        }
    }

    fn take(&mut self, length: usize, newline: u8) -> (Vec<u8>, u64) {
        let rest = self.rest.split_off(length);
        let piece = std::mem::replace(&mut self.rest, rest);
        let lines = count(newline, &piece);
        self.line += lines;
        (piece, lines)
    }
}

/// Reads CSV from `text`. `usual` is the delimiter that the file's format suggests.
pub fn read(text: Box<dyn Read + Send>, usual: u8, source: Source) -> Result<Blocks> {
    let mut pieces =
        Pieces { text, rest: Vec::new(), line: 1, is_at_end: false, source: source.clone() };
    // Until the delimiter is known, a quote is taken to open a cell only at the start of a row.
    let length = pieces.read_rows(&[])?;
    let sample = &pieces.rest[..length];
    let header = Header::find(sample, usual, &source)?;
    let columns = source.columns(&header.names)?;
    let targets: Vec<_> =
        columns.places.iter().map(|place| Some(source.target(place.as_ref()?))).collect();
    let layout = Arc::new(Layout {
        newline: if sample.contains(&b'\n') { b'\n' } else { b'\r' },
        header: trimmed(&sample[header.span.clone()]).to_vec(),
        spelling: header.spelling(sample, &targets, &source),
        delimiter: header.delimiter,
        is_padded: header.is_padded,
        names: header.names,
        template: columns.template,
        targets,
        source,
    });
    let mut is_open_ended =
        !sample[..header.span.end].ends_with(b"\n") && !sample[..header.span.end].ends_with(b"\r");
    pieces.take(header.span.end, layout.newline);
    let first_line = pieces.line;
    let cut = move || -> Result<Job> {
        let (length, first_line) = (pieces.read_rows(&[layout.delimiter])?, pieces.line);
        let (piece, lines) = pieces.take(length, layout.newline);
        is_open_ended = piece.last().map_or(is_open_ended, |last| !b"\r\n".contains(last));
        let has_successor = !pieces.is_at_end || !pieces.rest.is_empty();
        let (layout, block) =
            (layout.clone(), Block { lines, has_successor, is_open_ended, ..Block::default() });
        Ok(Box::new(move || layout.convert(&piece, first_line, block)))
    };
    Ok(Blocks::new(Box::new(cut), first_line))
}

/// A row without the line breaks around it.
fn trimmed(mut row: &[u8]) -> &[u8] {
    while let [b'\r' | b'\n', rest @ ..] | [rest @ .., b'\r' | b'\n'] = row {
        row = rest;
    }
    row.strip_prefix(BYTE_ORDER_MARK).unwrap_or(row)
}

/// Finds which `cells` of a `row` were in quotes. Gives the first that goes on after its closing quote.
fn find_quoted(row: &[u8], cells: &::csv::StringRecord, quoted: &mut Vec<bool>) -> Option<usize> {
    let mut at = 0;
    quoted.clear();
    for (index, cell) in cells.iter().enumerate() {
        quoted.push(row.get(at) == Some(&b'"'));
        at += cell.len();
        if quoted[index] {
            at += 2 + count(b'"', cell.as_bytes()) as usize;
            if row.get(at - 1) != Some(&b'"') {
                return Some(index);
            }
        }
        at += 1;
    }
    None
}

impl Layout {
    fn convert(&self, piece: &[u8], first_line: u64, mut block: Block) -> Result<Block> {
        let (mut reader, mut cells) = (reader(piece, self.delimiter), ::csv::StringRecord::new());
        let (mut line, mut counted_to, mut quoted) = (0, 0, Vec::new());
        block.text.reserve(2 * piece.len());
        loop {
            let (from, read) = (reader.position().byte() as usize, reader.read_record(&mut cells));
            let row = trimmed(&piece[from..reader.position().byte() as usize]);
            if let Ok(false) = read {
                return Ok(block);
            }
            let row_start = row.as_ptr().addr() - piece.as_ptr().addr();
            line += count(self.newline, &piece[counted_to..row_start]);
            counted_to = row_start;
            if row == self.header
                || read.is_ok() && cells.iter().all(|cell| cell.trim_ascii().is_empty())
            {
                continue;
            }
            let start = block.text.len();
            let fault = match (read, find_quoted(row, &cells, &mut quoted)) {
                (Err(_), _) => Some("the text is not UTF-8; save the file as \"CSV UTF-8\"".into()),
                (_, Some(index)) => Some(format!(
                    "cell {} goes on after its closing quote; a quote within a quoted cell is written twice",
                    index + 1
                )),
                _ if cells.len() < self.names.len()
                    && reader.position().byte() as usize == piece.len()
                    && block.is_open_ended =>
                {
                    let place = format_args!("{}:{}", self.source.name, first_line + line);
                    return Err(Error::new(self.wrong_width(cells.len())).at(place).hint(
                        "the file ends here, so it may have been cut short; export it again",
                    ));
                }
                _ if cells.len() < self.names.len()
                    || cells.iter().skip(self.names.len()).any(|cell| !cell.is_empty()) =>
                {
                    Some(self.wrong_width(cells.len()))
                }
                _ => self.write_row(&mut block.text, &cells, &quoted),
            };
            fault
                .into_iter()
                .for_each(|reason| Unreadable::replace(&mut block, start, reason, row));
            block.end_record(start, line, xxh3_64(row));
        }
    }

    fn wrong_width(&self, cells: usize) -> String {
        let advice = match cells > self.names.len() {
            true => {
                format!("; a cell that has {:?} in it needs quotes", char::from(self.delimiter))
            }
            false => String::new(),
        };
        format!(
            "the row has {}, but the header has {}{advice}",
            counted(cells, "cell"),
            self.names.len()
        )
    }

    /// Leaves out the cells that do not fit, and gives the reason for the first.
    #[inline]
    fn write_row(
        &self,
        out: &mut Vec<u8>,
        cells: &::csv::StringRecord,
        quoted: &[bool],
    ) -> Option<String> {
        let mut fault = None;
        self.template.write(out, &mut |index, out| {
            let Some(target) = &self.targets[index] else { return false };
            let (mut text, mut is_quoted) = (&cells[index], quoted[index]);
            let unquoted;
            if self.is_padded && !is_quoted {
                let inner = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
                unquoted = inner.map(|inner| inner.replace("\"\"", "\""));
                (text, is_quoted) = (unquoted.as_deref().unwrap_or(text.trim()), inner.is_some());
            }
            if is_missing(target, text, is_quoted) {
                return target.keeps_null().then(|| out.extend_from_slice(b"null")).is_some();
            }
            let written = target.write_text(out, text, &self.spelling);
            written
                .map_err(|why| fault.get_or_insert_with(|| misfit(&self.names[index], text, &why)))
                .is_ok()
        });
        fault
    }
}

/// Whether a cell stands for no value. As `psql` has it, only quotes make an empty string.
#[inline]
fn is_missing(target: &Target, text: &str, is_quoted: bool) -> bool {
    if text.len() > 4 && !text.starts_with(' ') {
        return false;
    }
    let must_be_text =
        target.is_required && !target.is_key && !target.types.overlaps(crate::json::Types::NULL);
    match (text, target.is_free_text()) {
        ("", true) => !is_quoted && !must_be_text,
        (_, true) => !is_quoted && text == "\\N",
        (_, false) => ["", "\\N", "NULL", "null"].contains(&text.trim()),
    }
}
