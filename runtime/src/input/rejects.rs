//! Accounts for the lines that a run does not use.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::change::Refusal;
use crate::error::{Error, Result, counted, excerpt};
use crate::origin::Origin;
use crate::run::Run;

/// A line that `--rejects` takes.
pub struct Rejected {
    origin: Origin,
    reason: String,
    line: String,
}

impl Run {
    /// Sets a refused line aside if the flags allow it, and otherwise gives the error that ends the run.
    pub fn reject(&self, origin: Origin, line: &[u8], refusal: Refusal) -> Result<Rejected> {
        let error = match refusal {
            Refusal::Invalid(reason) if self.flags.input.rejects.is_some() => {
                return Ok(Rejected {
                    origin,
                    reason,
                    line: String::from_utf8_lossy(line).into_owned(),
                });
            }
            Refusal::Invalid(reason) if self.files.is_file(origin) => Error::new(reason)
                .hint("mend the line, or set such lines aside with --rejects FILE"),
            Refusal::Invalid(reason) => Error::new(format!("{reason}{}", self.key_in(origin, line).unwrap_or_default()))
                .hint("nothing is lost; change the schema to take it, or set such documents aside with --rejects FILE"),
            Refusal::Fatal(error) => error,
        };
        Err(error.at(self.files.describe(origin)))
    }

    /// Names the row of a document that is in no file.
    fn key_in(&self, origin: Origin, line: &[u8]) -> Option<String> {
        let (serde::de::IgnoredAny, document) = serde_json::from_slice(line).ok()?;
        let key = self.collection(self.source_of(origin, line)?).key_of(&document);
        Some(format!(", at key {}", excerpt(String::from_utf8_lossy(&key))))
    }
}

pub struct Discards {
    file: Option<BufWriter<File>>,
    rejected: usize,
    /// Those of the commit in hand.
    recent: Vec<Origin>,
    unknown: BTreeMap<String, u64>,
}

fn cannot_write(path: &Path, cause: &std::io::Error) -> Error {
    Error::new(format!("cannot write `{}`: {cause}", path.display()))
}

impl Discards {
    pub fn open(run: &Run) -> Result<Self> {
        let create = |path: &Path| {
            run.files.protect(path)?;
            // A run that goes on from another does not meet its lines again.
            let goes_on = run.flags.live.state.is_some();
            File::options()
                .create(true)
                .write(true)
                .append(goes_on)
                .truncate(!goes_on)
                .open(path)
                .map(BufWriter::new)
                .map_err(|cause| cannot_write(path, &cause))
        };
        let file = run.flags.input.rejects.as_deref().map(create).transpose()?;
        Ok(Discards { file, rejected: 0, recent: Vec::new(), unknown: BTreeMap::new() })
    }

    pub fn reject(&mut self, run: &Run, lines: impl IntoIterator<Item = Rejected>) -> Result<()> {
        let (Some(file), Some(path)) = (&mut self.file, &run.flags.input.rejects) else {
            return Ok(());
        };
        let written = lines.into_iter().try_for_each(|Rejected { origin, reason, line }| {
            self.rejected += 1;
self.recent.push(origin);
            let record = serde_json::json!({"file": run.files.name(origin), "line": origin.line(), "reason": reason, "text": line});
            writeln!(file, "{record}")
        });
        written.and_then(|()| file.flush()).map_err(|cause| cannot_write(path, &cause))
    }

    /// The lines that have been rejected since the last call.
    pub fn take_recent(&mut self) -> Vec<Origin> {
        std::mem::take(&mut self.recent)
    }

    pub fn skip(&mut self, collection: String, documents: u64) {
        *self.unknown.entry(collection).or_default() += documents;
    }

    pub fn report(&self, run: &Run) {
        if !self.unknown.is_empty() {
            let counts: Vec<_> = self
                .unknown
                .iter()
                .take(8)
                .map(|(name, count)| format!("`{}` ({count})", excerpt(name)))
                .collect();
            let more = if self.unknown.len() > counts.len() { ", and others" } else { "" };
            let sources = run.pipeline.collections.iter().filter(|each| each.derivation.is_none());
            let sources: Vec<_> = sources.map(|source| source.name.as_str()).collect();
            run.remark(format_args!(
                "warning: skipped documents of collections that this catalog does not read: {}{more}\n  help: its sources are {}",
                counts.join(", "),
                excerpt(sources.join(", "))
            ));
        }
        if let Some(path) = &run.flags.input.rejects {
            run.remark(format_args!(
                "{} rejected, written to `{}`",
                counted(self.rejected, "line"),
                path.display()
            ));
        }
    }
}
