//! Opens one input file, whatever its format, as JSON records.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::Value;

use super::blocks::{Blocks, ReadAhead, Record};
use super::decode::{Compression, decode, decompress};
use super::file::RecordFile;
use super::formats::{Source, Typing, Unreadable, csv, debezium};
use super::origin::{is_pipe, is_stdin, name, paths_in};
use crate::error::{Error, Result, Warnings};
use crate::run::connectors::Connectors;
use crate::run::flags::{FileFlags, InputFormat};
use crate::run::progress::Replay;

pub enum Records {
    Json(RecordFile),
    /// A file in another format, with whether it can be read ahead without waiting.
    Converted(Blocks, bool),
}

/// The file's bytes, without any compression.
fn open_bytes(path: &Path, progress: Option<&Replay>) -> io::Result<Box<dyn Read + Send>> {
    match (is_stdin(path), progress) {
        (true, _) => decompress(path, io::stdin()),
        (false, Some(progress)) => decompress(path, progress.bar().wrap_read(File::open(path)?)),
        (false, None) => decompress(path, File::open(path)?),
    }
}

fn is_plain_file(path: &Path) -> bool {
    !is_pipe(path) && Compression::of(path).is_none()
}

/// A Parquet file is read from its end, so one that cannot be is copied first.
fn open_seekable(path: &Path) -> io::Result<File> {
    if is_plain_file(path) {
        return File::open(path);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut open_bytes(path, None)?, &mut copy).map(|_| copy)
}

impl Records {
    /// Opens the file at `path`. Without a `source`, it is a fixture.
    pub fn open(
        path: &Path,
        source: Option<(InputFormat, Source)>,
        connectors: &Connectors,
        progress: Option<&Replay>,
    ) -> Result<Records> {
        let (name, can_look_ahead) = (name(path), !is_pipe(path));
        let failed = |cause| Error::io(format!("read `{name}`"), &cause);
        let text = || Ok::<_, Error>(Box::new(decode(open_bytes(path, progress).map_err(failed)?)));
        let json = |is_fixture| {
            text().map(|text| RecordFile::new(text, name.clone(), is_fixture, can_look_ahead))
        };
        let blocks = match source {
            None => return json(true).map(Records::Json),
            Some((InputFormat::Json, _)) => return json(false).map(Records::Json),
            Some((InputFormat::Csv, source)) => csv::read(text()?, b',', source)?,
            Some((InputFormat::Tsv, source)) => csv::read(text()?, b'\t', source)?,
            Some((InputFormat::Debezium, source)) => {
                debezium::read(json(false)?, can_look_ahead, source)
            }
            Some((InputFormat::Parquet, source)) => {
                let file = open_seekable(path).map_err(failed)?;
                Blocks::new((connectors.read_parquet)(file, source)?, 1)
            }
        };
        Ok(Records::Converted(blocks, can_look_ahead))
    }

    /// Has the `helpers` convert the file, which is at `path`. They also read plain JSON, by ranges,
    /// if there is a `progress` to count that in.
    pub fn share(&mut self, path: &Path, helpers: &ReadAhead, progress: Option<&Replay>) {
        match (self, progress) {
            (Records::Converted(blocks, true), _) => blocks.share(helpers),
            (Records::Json(records), Some(progress)) if is_plain_file(path) => {
                File::open(path)
                    .into_iter()
                    .for_each(|file| records.read_by_ranges(file, progress.bar(), helpers));
            }
            _ => {}
        }
    }

    /// Appends the next record to `text`.
    #[inline]
    pub fn next(&mut self, text: &mut Vec<u8>) -> Result<Option<Record>> {
        match self {
            Records::Json(file) => file.next(text),
            Records::Converted(blocks, _) => blocks.next(text),
        }
    }

    /// The blocks that the next records are in, if they can be had without waiting.
    #[inline]
    pub fn blocks(&mut self) -> Result<Option<&mut Blocks>> {
        match self {
            Records::Json(file) => file.ranged(),
            Records::Converted(blocks, can_look_ahead) => Ok(can_look_ahead.then_some(blocks)),
        }
    }

    /// Whether no record is left, as far as can be told without waiting.
    pub fn is_finished(&mut self) -> Result<bool> {
        match self {
            Records::Json(file) => file.is_finished(),
            Records::Converted(blocks, can_look_ahead) => {
                Ok(*can_look_ahead && !blocks.has_record()?)
            }
        }
    }

    /// A line that no record so far has reached.
    pub fn next_line(&self) -> u64 {
        match self {
            Records::Json(file) => file.line + 1,
            Records::Converted(blocks, _) => blocks.next_line() + 1,
        }
    }
}

/// Shows `visit` the documents of a file or a folder that has no schema yet, until it gives false.
/// A cell of text takes the type that it looks like. Each document comes with its file's format.
pub fn sample(
    input: &Path,
    (collection, flags): (&str, &FileFlags),
    connectors: &Connectors,
    mut visit: impl FnMut(Value, InputFormat) -> bool,
) -> Result<()> {
    let (warnings, mut text) = (Warnings::default(), Vec::new());
    for path in paths_in(input)? {
        let format = flags.format_of(collection, &path);
        let source = Source::new((input, &path), Typing::guessing().into(), flags, &warnings);
        let mut records = Records::open(&path, Some((format, source)), connectors, None)?;
        while let Some(Record { range, line, .. }) = records.next(&mut text)? {
            let place = format_args!("{}:{line}", name(&path));
            let document = match Unreadable::of(&text[range.clone()]) {
                Some(unreadable) => Err(unreadable.reason),
                None => super::line::parse_document(&text[range], line),
            };
            let document = document.map_err(|reason| Error::new(reason).at(place))?;
            if format == InputFormat::Json && debezium::is_event(&document) {
                if !flags.names_format(collection) {
                    return Err(Error::new("this is an event of Debezium's")
                        .at(place)
                        .hint(debezium::FLAG));
                }
            } else if !document.is_object() {
                return Err(Error::new("a document must be a JSON object").at(place));
            }
            if !visit(document, format) {
                return Ok(());
            }
            text.clear();
        }
    }
    Ok(())
}
