//! Reads a line in the plainest way. This decides what any line means; faster readers only agree.

use serde_json::Value;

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
    let (source, mut document) = match run.files.collection(origin) {
        Some(source) => {
            (source, json::parse(line).map_err(|error| malformed(&error, origin, line))?)
        }
        None => {
            let (name, document) =
                json::parse_entry(line).map_err(|_| match json::parse(line) {
                    Ok(_) => Refusal::Invalid(
                        r#"a fixture line is ["collection", {document}] or {"commit": true}"#
                            .into(),
                    ),
                    Err(error) => malformed(&error, origin, line),
                })?;
            match run.pipeline.find(&name).filter(|id| run.collection(*id).derivation.is_none()) {
                Some(source) => (source, document),
                None if run.files.is_stored(origin) => return Ok(Parsed::Ignored),
                None => return Ok(Parsed::Unknown(name)),
            }
        }
    };
    if !run.selection.needed[source] || change::is_acknowledgement(&document) {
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

fn malformed(error: &serde_json::Error, origin: Origin, record: &[u8]) -> Refusal {
    let line =
        record.split(|byte| *byte == b'\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let (cause, rest) =
        (cause_of(error), line.get(error.column().saturating_sub(1)..).unwrap_or_default());
    let detail = match record {
        [0x1f, 0x8b, ..] => "; this is gzip, so the file's name must end in `.gz`".into(),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "; this is Zstandard, so the file's name must end in `.zst`".into(),
        _ if record.contains(&0) => "; this is binary, or UTF-16 without a byte-order mark: save it as UTF-8".into(),
        _ if std::str::from_utf8(record).is_err() => "; the text is not UTF-8: save it as that".into(),
        _ if error.line() == 0 => return Refusal::Invalid(format!("malformed JSON: {cause}")),
        _ if error.is_eof() || cause == "trailing characters" => {
            "; a line holds one whole value, unless that is indented over several, and ends with LF or CRLF".into()
        }
        _ => format!(", at `{}`", visible(&String::from_utf8_lossy(&rest[..rest.len().min(64)]))),
    };
    let place = match error.line() {
        0 | 1 => String::new(),
        within => format!("line {}, ", origin.line() + within as i64 - 1),
    };
    Refusal::Invalid(format!("malformed JSON at {place}column {}: {cause}{detail}", error.column()))
}

/// The start of `text`, with a code for each character that could be taken for a space.
fn visible(text: &str) -> String {
    let shown =
        |c: char| if c.is_ascii_graphic() { c.to_string() } else { c.escape_debug().to_string() };
    text.trim_ascii_end().chars().take(16).map(shown).collect()
}
