//! Accounts for the lines that a run does not use.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::Origin;
use crate::change::Refusal;
use crate::error::{Error, Result, counted, excerpt};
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
            Refusal::Invalid(reason) => Error::new(reason)
                .hint("mend the line, or set such lines aside with --rejects FILE"),
            Refusal::Fatal(error) => error,
        };
        Err(error.at(self.files.describe(origin)))
    }
}

pub struct Discards {
    file: Option<BufWriter<File>>,
    rejected: usize,
    unknown: BTreeMap<String, u64>,
}

fn cannot_write(path: &Path, cause: &std::io::Error) -> Error {
    Error::new(format!("cannot write `{}`: {cause}", path.display()))
}

impl Discards {
    pub fn open(run: &Run) -> Result<Self> {
        let create = |path: &Path| {
            run.files.protect(path)?;
            File::create(path).map(BufWriter::new).map_err(|cause| cannot_write(path, &cause))
        };
        let file = run.flags.input.rejects.as_deref().map(create).transpose()?;
        Ok(Discards { file, rejected: 0, unknown: BTreeMap::new() })
    }

    pub fn reject(&mut self, run: &Run, lines: impl IntoIterator<Item = Rejected>) -> Result<()> {
        let (Some(file), Some(path)) = (&mut self.file, &run.flags.input.rejects) else {
            return Ok(());
        };
        let written = lines.into_iter().try_for_each(|Rejected { origin, reason, line }| {
            self.rejected += 1;
            let record = serde_json::json!({"file": run.files.name(origin), "line": origin.line(), "reason": reason, "text": line});
            writeln!(file, "{record}")
        });
        written.and_then(|()| file.flush()).map_err(|cause| cannot_write(path, &cause))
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
