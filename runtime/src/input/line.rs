//! Reads a line in the plainest way. This decides what any line means; faster readers only agree.

use serde_json::Value;

use super::Origin;
use crate::change::{self, Admitted, Refusal};
use crate::run::Run;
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
    let (source, document) = match run.files.collection(origin) {
        Some(source) => (source, serde_json::from_slice(line).map_err(|error| malformed(&error))?),
        None => {
            let (name, document): (String, Value) = serde_json::from_slice(line).map_err(|_| {
                match serde_json::from_slice::<Value>(line) {
                    Ok(_) => Refusal::Invalid(
                        r#"a fixture line is ["collection", {document}] or {"commit": true}"#
                            .into(),
                    ),
                    Err(error) => malformed(&error),
                }
            })?;
            match run.pipeline.find(&name).filter(|id| run.collection(*id).derivation.is_none()) {
                Some(source) => (source, document),
                None => return Ok(Parsed::Unknown(name)),
            }
        }
    };
    if !run.selection.needed[source] || change::is_acknowledgement(&document) {
        return Ok(Parsed::Ignored);
    }
    let admitted = run.collection(source).admit(&document)?;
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

fn malformed(error: &serde_json::Error) -> Refusal {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    let rule = match error.is_eof() || cause == "trailing characters" {
        true => "; a line holds one whole value, and ends with LF or CRLF",
        false => "",
    };
    Refusal::Invalid(format!("malformed JSON at column {}: {cause}{rule}", error.column()))
}
