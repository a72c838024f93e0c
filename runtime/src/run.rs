//! The flags of a run, and what both engines work out from them.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use crate::clock::{self, Clock};
use crate::error::{Error, Result, excerpt};
use crate::input::{Files, Origin};
use crate::spec::{Collection, CollectionId, Derivation, Kind, Pipeline, Selection};

/// What to read.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Input")]
pub struct InputFlags {
    /// Lines of ["collection", {doc}] and {"commit": true}; `-` is standard input
    #[arg(long, value_name = "FILE", required_unless_present = "input", conflicts_with = "input")]
    pub fixture: Option<PathBuf>,

    /// One document a line. Repeat it for other collections or files
    #[arg(long, value_name = "COLLECTION=FILE", value_parser = parse_input)]
    pub input: Vec<(String, PathBuf)>,

    /// With --input, commit after every N documents instead of once
    #[arg(long, value_name = "N", conflicts_with = "fixture", value_parser = clap::value_parser!(u64).range(1..))]
    pub commit_every: Option<u64>,

    /// Write unreadable and invalid lines here, with the reason, and go on
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,

    /// Make delayed reads up to this RFC 3339 time, if the input ends before it
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub now: Option<Clock>,

    /// Only this derived collection, and the work it needs. Repeatable
    #[arg(long = "name", value_name = "COLLECTION")]
    pub names: Vec<String>,

    /// Threads [default: the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    pub workers: Option<u16>,
}

/// What to write.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Write what each commit changes, instead of the final state
    #[arg(long)]
    pub changes: bool,

    /// Write DIR/<collection>.jsonl instead of standard output
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Order by collection, then key
    #[arg(long)]
    pub sorted: bool,
}

/// How several processes share a run.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Several processes")]
pub struct ClusterFlags {
    /// The HOST:PORT of each process, one a line. Give every process the same input
    #[arg(long, value_name = "FILE", requires = "process")]
    pub hosts: Option<PathBuf>,

    /// Which of them this is, from 0
    #[arg(long, value_name = "N", requires = "hosts")]
    pub process: Option<usize>,

    /// How long to wait for the others to start [default: 20]
    #[arg(long, value_name = "SECONDS", requires = "hosts")]
    pub hosts_timeout: Option<u32>,
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct RunFlags {
    #[command(flatten)]
    pub input: InputFlags,
    #[command(flatten)]
    pub output: OutputFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Leave out warnings, for a run that repeats another.
    #[arg(skip)]
    pub quiet: bool,
}

impl RunFlags {
    /// The command line that gives these flags.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let InputFlags { fixture, input, commit_every, rejects, now, names, workers } = &self.input;
        let OutputFlags { changes, out, sorted } = &self.output;
        let ClusterFlags { hosts, process, hosts_timeout } = &self.cluster;
        let joined = |prefix: String, value: &dyn AsRef<OsStr>| {
            OsString::from_iter([OsStr::new(&prefix), value.as_ref()])
        };
        let paths = [("fixture", fixture), ("rejects", rejects), ("out", out), ("hosts", hosts)];
        let paths = paths
            .into_iter()
            .filter_map(|(flag, path)| Some(joined(format!("--{flag}="), path.as_ref()?)));
        let inputs =
            input.iter().map(|(collection, path)| joined(format!("--input={collection}="), path));
        let others = [
            commit_every.map(|count| format!("--commit-every={count}")),
            now.map(|now| format!("--now={}", clock::to_rfc3339(now))),
            workers.map(|count| format!("--workers={count}")),
            process.map(|index| format!("--process={index}")),
            hosts_timeout.map(|seconds| format!("--hosts-timeout={seconds}")),
            changes.then(|| "--changes".into()),
            sorted.then(|| "--sorted".into()),
        ];
        let names = names.iter().map(|name| format!("--name={name}"));
        paths
            .chain(inputs)
            .chain(others.into_iter().flatten().chain(names).map(OsString::from))
            .collect()
    }
}

fn parse_input(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (collection, file) = text.split_once('=').ok_or("expected COLLECTION=FILE")?;
    Ok((collection.to_owned(), file.into()))
}

pub fn parse_time(text: &str) -> Result<Clock, &'static str> {
    clock::parse_rfc3339(text.as_bytes()).ok_or("expected a time such as 2026-01-31T09:00:00Z")
}

/// Which document a lambda was reading: a line of a log, or else a key.
#[derive(Clone, Debug)]
pub enum Identity {
    Line(Origin),
    Key(Rc<[u8]>),
}

/// How the interpreter departs from flowc's rules, to stand in for Estuary.
#[derive(Clone, Copy, Default)]
pub struct Model {
    /// A document's clock is when it was published: the time in its UUID, or else the latest time
    /// that its source has shown.
    pub by_publication: bool,
    /// A document that would stop a log derivation is noted and left out.
    pub skips_failures: bool,
}

/// A document that [`Model::skips_failures`] left out.
pub struct Skipped {
    pub derivation: String,
    /// The input line that it came from.
    pub line: Option<String>,
    pub error: Error,
}

pub struct Run {
    pub pipeline: Arc<Pipeline>,
    pub flags: RunFlags,
    pub selection: Selection,
    pub files: Files,
    /// If not, the whole input is taken as one commit.
    pub commits_matter: bool,
    pub model: Model,
    pub skipped: Mutex<Vec<Skipped>>,
}

impl Run {
    pub fn new(pipeline: Pipeline, flags: RunFlags) -> Result<Run> {
        let selection = pipeline.select(&flags.input.names)?;
        let files = Files::new(&pipeline, &flags.input)?;
        let commits_matter = flags.output.changes || pipeline.depends_on_commits(&selection);
        Ok(Run {
            pipeline: Arc::new(pipeline),
            flags,
            selection,
            files,
            commits_matter,
            model: Model::default(),
            skipped: Mutex::default(),
        })
    }

    /// Gives the outcome of `derivation`'s work on one document, or `None` if the model skips it.
    pub fn tolerate<T>(
        &self,
        derivation: CollectionId,
        line: Option<Origin>,
        outcome: Result<T>,
    ) -> Result<Option<T>> {
        match outcome {
            Err(error) if self.model.skips_failures => {
                let (derivation, line) = (
                    self.collection(derivation).name.clone(),
                    line.map(|line| self.files.describe(line)),
                );
                crate::output::lock(&self.skipped).push(Skipped { derivation, line, error });
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Tells the user something that does not stop the run.
    pub fn remark(&self, line: impl std::fmt::Display) {
        if !self.flags.quiet {
            crate::error::tell(line);
        }
    }

    pub fn collection(&self, id: CollectionId) -> &Collection {
        &self.pipeline.collections[id]
    }

    pub fn derivation(&self, id: CollectionId) -> &Derivation {
        self.collection(id).derivation.as_ref().expect("only derived collections are run")
    }

    pub fn needed(&self) -> impl Iterator<Item = (CollectionId, &Collection)> {
        self.pipeline.collections.iter().enumerate().filter(|(id, _)| self.selection.needed[*id])
    }

    /// Whether the end of the input can itself change a result, by releasing a log's delayed reads.
    pub fn end_matters(&self) -> bool {
        self.flags.input.now.is_some()
            && self.needed().any(|(_, c)| c.kind == Kind::Log && c.has_delay())
    }

    /// Whether the documents of derived collection `id` have a second schema to pass.
    pub fn checks_on_read(&self, id: CollectionId) -> bool {
        self.derivation(id).write_schema.is_some()
            && self.pipeline.readers(id, &self.selection).next().is_some()
    }

    /// Where a fault lies that arose while a lambda read one document.
    pub fn at_read(
        &self,
        derivation: CollectionId,
        transform: usize,
        identity: &Identity,
    ) -> String {
        let collection = self.collection(derivation);
        let transform = &collection.transforms()[transform];
        let document = match identity {
            Identity::Line(origin) => format!("at {}", self.files.describe(*origin)),
            Identity::Key(key) => format!("key {}", excerpt(String::from_utf8_lossy(key))),
        };
        let source = &self.collection(transform.source).name;
        format!(
            "`{}`, transform `{}`, reading `{source}` {document}",
            collection.name, transform.name
        )
    }

    pub fn missing_clock(
        &self,
        derivation: CollectionId,
        transform: usize,
        identity: &Identity,
    ) -> Error {
        let source = self.collection(derivation).transforms()[transform].source;
        self.collection(source).missing_clock().at(self.at_read(derivation, transform, identity))
    }
}
