//! Reads a line in the plainest way. This decides what any line means; faster readers only agree.

use serde_json::Value;

use crate::input::formats::Unreadable;
use crate::input::origin::Origin;
use crate::json;
use crate::run::Run;
use crate::semantics::change::{self, Admitted, Refusal};
use crate::spec::CollectionId;

pub enum Parsed {
    Document {
        source: CollectionId,
        document: Value,
        admitted: Admitted,
    },
    /// An acknowledgement, or a document that this run has no use for.
    Ignored,
    /// A document of a collection that the catalog does not take as input.
    Unknown(String),
}

pub fn parse_line(run: &Run, origin: Origin, line: &[u8]) -> Result<Parsed, Refusal> {
    parse_wanted(run, origin, line, |source| run.selection.needed[source])
}

/// Ignores the documents of the sources that are not wanted.
pub fn parse_wanted(
    run: &Run,
    origin: Origin,
    line: &[u8],
    is_wanted: impl Fn(CollectionId) -> bool,
) -> Result<Parsed, Refusal> {
    if let Some(unreadable) = Unreadable::of(line) {
        return Err(Refusal::Invalid(unreadable.reason));
    }
    let malformed =
        |error| Refusal::Invalid(malformed(&error, run.files.locate(origin).1 as u64, line));
    let (source, mut document) = match run.files.collection(origin) {
        Some(source) => (source, json::parse(line).map_err(malformed)?),
        None => {
            let (name, document) =
                json::parse_entry(line).map_err(|_| match json::parse(line) {
                    Ok(_) => Refusal::Invalid(
                        r#"a fixture line is ["collection", {document}] or {"commit": true}"#
                            .into(),
                    ),
                    Err(error) => malformed(error),
                })?;
            match run.pipeline.find(&name).filter(|id| run.collection(*id).derivation.is_none()) {
                Some(source) => (source, document),
                None if run.files.is_stored(origin) => return Ok(Parsed::Ignored),
                None => return Ok(Parsed::Unknown(name)),
            }
        }
    };
    if !is_wanted(source) || change::is_acknowledgement(&document) {
        return Ok(Parsed::Ignored);
    }
    let admitted = run.collection(source).admit(&mut document)?;
    Ok(Parsed::Document { source, document, admitted })
}

impl Run {
    /// The source that a line is for, if it is well formed.
    pub fn source_of(&self, origin: Origin, line: &[u8]) -> Option<CollectionId> {
        let named = || {
            self.pipeline
                .find(&serde_json::from_slice::<(String, serde::de::IgnoredAny)>(line).ok()?.0)
        };
        self.files.collection(origin).or_else(named)
    }
}

/// The parser's message, without the position that it has within one record.
pub(super) fn cause_of(error: &serde_json::Error) -> String {
    match error.to_string().split(" at line ").next().unwrap_or_default() {
        "recursion limit exceeded" => "nested deeper than the limit of 127 levels".into(),
        cause => cause.into(),
    }
}

/// Fails with the reason. The `record` starts on that `line` of its file.
pub(super) fn parse_document(record: &[u8], line: u64) -> Result<Value, String> {
    json::parse(record).map_err(|error| malformed(&error, line, record))
}

pub(super) fn malformed(error: &serde_json::Error, first_line: u64, record: &[u8]) -> String {
    let line =
        record.split(|byte| *byte == b'\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let (cause, rest) =
        (cause_of(error), line.get(error.column().saturating_sub(1)..).unwrap_or_default());
    let detail = match record {
        _ if let Some(kind) = binary_kind(record) => format!("; {kind}"),
        _ if std::str::from_utf8(record).is_err() => "; the text is not UTF-8: save it as that".into(),
        _ if error.line() == 0 => return format!("malformed JSON: {cause}"),
        [first, ..] if first_line == 1 && !b"{[".contains(first) && record.iter().any(|byte| b",;\t".contains(byte)) => {
            "; if this is CSV, end the file's name in `.csv`, or give --input-format csv".into()
        }
        _ if error.is_eof() || cause == "trailing characters" => {
            "; a line holds one whole value, unless that is indented over several, and ends with LF or CRLF".into()
        }
        _ => format!(", at `{}`", visible(&String::from_utf8_lossy(&rest[..rest.len().min(64)]))),
    };
    let place = match error.line() {
        0 | 1 => String::new(),
        within => format!("line {}, ", first_line + within as u64 - 1),
    };
    format!("malformed JSON at {place}column {}: {cause}{detail}", error.column())
}

/// What a file with this `start` is, and what to do about it, if it is not text.
pub(super) fn binary_kind(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [0x1f, 0x8b, ..] => "this is gzip, so the file's name must end in `.gz`",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "this is Zstandard, so the file's name must end in `.zst`",
        [b'P', b'A', b'R', b'1', ..0x20, ..] => {
            "this is Parquet, so end the file's name in `.parquet`, or give --input-format parquet"
        }
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            "this is a workbook or a zip archive: save the sheet as CSV, or unpack it"
        }
        _ if start.contains(&0) => {
            "this is binary, or UTF-16 without a byte-order mark: save it as UTF-8"
        }
        _ => return None,
    })
}

/// The start of `text`, with a code for each character that could be taken for a space.
fn visible(text: &str) -> String {
    let shown =
        |c: char| if c.is_ascii_graphic() { c.to_string() } else { c.escape_debug().to_string() };
    text.trim_ascii_end().chars().take(16).map(shown).collect()
}
