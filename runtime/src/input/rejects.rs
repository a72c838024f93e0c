//! Accounts for the lines, reads and results that a run does not use.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Error, Result, counted, excerpt};
use crate::input::formats::{Unreadable, debezium};
use crate::input::origin::{Origin, name};
use crate::json;
use crate::output::line_file::LineFile;
use crate::run::mutex::lock;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::semantics::change::Refusal;

/// A line that `--rejects` takes.
#[derive(serde::Serialize, serde::Deserialize)]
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
                let written = || String::from_utf8_lossy(line).into_owned();
                let line = Unreadable::of(line).map_or_else(written, |unreadable| unreadable.text);
                return Ok(Rejected { origin, reason, line });
            }
            Refusal::Invalid(reason) if json::parse(line).is_ok_and(|line| debezium::is_event(&line)) => {
                Error::new(format!("{reason}; this seems to be an event of Debezium's")).hint(debezium::FLAG)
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
        let (_, document) = json::parse_entry(line).ok()?;
        let key = self.collection(self.source_of(origin, line)?).key_of(&document);
        Some(format!(", at key {}", excerpt(String::from_utf8_lossy(&key))))
    }
}

pub struct Discards {
    file: Option<Box<dyn Write + Send>>,
    /// By input file: how many of its lines were rejected, and the first of them.
    lines: BTreeMap<usize, (u64, Rejected)>,
    /// The lines of the commit in hand.
    recent: Vec<Origin>,
    reads: usize,
    results: usize,
    unknown: BTreeMap<String, u64>,
}

fn cannot_write(path: &Path, cause: &std::io::Error) -> Error {
    Error::new(format!("cannot write `{}`: {cause}", path.display()))
}

/// What tells a rejection from others, whichever file its document was in at the time.
fn fingerprint(record: &Value) -> String {
    json!(["collection", "transform", "reason", "text"].map(|member| &record[member])).to_string()
}

/// The fingerprints of the reads and results that earlier runs have written to `path`.
fn already_written(path: &Path) -> HashSet<String> {
    let file = path.is_file().then(|| File::open(path).ok()).flatten();
    let lines =
        file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let records = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    records
        .filter(|record| record["collection"].is_string())
        .map(|record| fingerprint(&record))
        .collect()
}

impl Rejection {
    fn to_record(&self, run: &Run) -> Value {
        let (origin, key) = match &self.identity {
            Identity::Line(origin) => (Some(run.files.locate(*origin)), None),
            Identity::Key(key) => (None, Some(json::to_value(key))),
        };
        let (file, line) = origin.unzip();
        json!({
            "collection": self.derivation,
            "transform": self.transform.as_ref().map(|(_, name)| name),
            "file": file,
            "line": line,
            "key": key,
            "reason": self.reason,
            "text": self.text,
        })
    }
}

impl Rejected {
    /// What is most likely wrong with a file of which this is the first of only bad lines.
    fn likely_cause(&self, run: &Run) -> &'static str {
        let is_fixture = run.files.collection(self.origin).is_none();
        match serde_json::from_str::<Value>(&self.line) {
            Err(_) if self.reason.starts_with("malformed JSON") => {
                "the file is not JSON, with one value on each line"
            }
            Ok(event) if debezium::is_event(&event) && self.reason.starts_with("invalid") => {
                "these are Debezium's events, so give --input-format debezium"
            }
            Ok(Value::Object(_)) if is_fixture => {
                "these are bare documents, so give the file with --input COLLECTION=FILE"
            }
            _ => "the schema does not describe these documents, or they are another collection's",
        }
    }
}

impl Discards {
    pub fn open(run: &Run) -> Result<Self> {
        let create = |path: &Path| {
            run.files.protect(path)?;
            // A run that goes on from another does not meet its lines again.
            let opened: std::io::Result<Box<dyn Write + Send>> = match run.flags.live.state {
                Some(_) => LineFile::append_to(path).map(|file| Box::new(file) as _),
                None => File::create(path).map(|file| Box::new(file) as _),
            };
            opened.map_err(|cause| cannot_write(path, &cause))
        };
        let file = run.rejects_file().map(create).transpose()?;
        Ok(Discards {
            file,
            lines: BTreeMap::new(),
            recent: Vec::new(),
            reads: 0,
            results: 0,
            unknown: BTreeMap::new(),
        })
    }

    fn write(&mut self, run: &Run, record: &Value) -> Result<()> {
        let Some((file, path)) = self.file.as_mut().zip(run.flags.input.rejects.as_ref()) else {
            return Ok(());
        };
        file.write_all(format!("{record}\n").as_bytes()).map_err(|cause| cannot_write(path, &cause))
    }

    pub fn reject(&mut self, run: &Run, lines: impl IntoIterator<Item = Rejected>) -> Result<()> {
        for rejected in lines {
            let Rejected { origin, reason, line } = &rejected;
            let (file, number) = run.files.locate(*origin);
            self.write(
                run,
                &json!({"file": file, "line": number, "reason": reason, "text": line}),
            )?;
            self.recent.push(*origin);
            self.lines.entry(origin.file()).or_insert((0, rejected)).0 += 1;
        }
        Ok(())
    }

    /// Writes the reads and results that have newly been set aside. If they come from `restored`
    /// input, those that an earlier run has written are only counted.
    pub fn write_rejections(&mut self, run: &Run, restored: bool) -> Result<()> {
        let added = std::mem::take(&mut *lock(&run.rejections));
        let path = run.rejects_file().filter(|_| restored && !added.is_empty());
        let written = path.map(already_written).unwrap_or_default();
        for (rejection, _) in added.into_iter().filter(|(_, count)| *count > 0) {
            *(if rejection.transform.is_some() { &mut self.reads } else { &mut self.results }) += 1;
            let record = rejection.to_record(run);
            if !written.contains(&fingerprint(&record)) {
                self.write(run, &record)?;
            }
        }
        Ok(())
    }

    /// The lines that have been rejected since the last call.
    pub fn take_recent(&mut self) -> Vec<Origin> {
        std::mem::take(&mut self.recent)
    }

    pub fn skip(&mut self, collection: String, documents: u64) {
        *self.unknown.entry(collection).or_default() += documents;
    }

    /// `lines_read` is how many lines the run took from each of its files.
    pub fn report(&self, run: &Run, lines_read: &[u64]) {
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
                "warning: skipped documents of collections that this catalog does not read: \
                 {}{more}\n  help: its sources are {}",
                counts.join(", "),
                excerpt(sources.join(", "))
            ));
        }
        let Some(path) = &run.flags.input.rejects else { return };
        for (file, (count, first)) in &self.lines {
            if lines_read.get(*file) == Some(count) {
                run.remark(format_args!(
                    "warning: every line that was read from `{}` was rejected, the first with: \
                     {}\n  help: most likely {}",
                    name(&run.files.given[*file].0),
                    first.reason,
                    first.likely_cause(run)
                ));
            }
        }
        let lines: u64 = self.lines.values().map(|(count, _)| count).sum();
        let others = [(self.reads, "failing read"), (self.results, "invalid result")];
        let others = others.into_iter().filter(|(count, _)| *count > 0);
        let counts: Vec<_> = [(lines as usize, "line")]
            .into_iter()
            .chain(others)
            .map(|(count, noun)| counted(count, noun))
            .collect();
        run.remark(format_args!("{} rejected, written to `{}`", counts.join(", "), path.display()));
    }
}
