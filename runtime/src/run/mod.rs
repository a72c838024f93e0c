//! What both engines work out from the flags of a run.

pub mod cache;
pub(crate) mod choice;
pub mod connectors;
mod file_flags;
pub mod flags;
pub(crate) mod memory;
pub mod mutex;
pub(crate) mod progress;
pub(crate) mod rejection;
pub mod terminal;
pub mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result, Warnings, excerpt};
use crate::input::chunk::Ending;
use crate::input::origin::{Files, Origin};
use crate::lambda::module::Session;
use crate::run::connectors::Connectors;
use crate::run::flags::RunFlags;
use crate::run::memory::Memory;
use crate::run::progress::Replay;
use crate::run::rejection::Rejection;
use crate::run::watch::Watch;
use crate::spec::task::Materialization;
use crate::spec::{Collection, CollectionId, Derivation, Kind, Pipeline, Selection};
use crate::state::Folder;

/// Which document a lambda was reading: a line of a log, or else a key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Identity {
    Line(Origin),
    Key(Arc<[u8]>),
}

/// How the interpreter departs from flowc's rules, to stand in for Estuary.
#[derive(Clone, Copy, Default)]
pub struct Model {
    /// A document's clock is when it was published: the time in its UUID, or else the latest time
    /// that its source has shown.
    pub by_publication: bool,
    /// A document that would stop a log derivation is noted and left out.
    pub skips_failures: bool,
    /// The output is what the lambdas publish, rather than what that reduces to.
    pub previews: bool,
}

impl Model {
    fn sets_failures_aside(self, flags: &RunFlags) -> bool {
        flags.input.rejects.is_some() && !self.skips_failures
    }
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
    workers: usize,
    pub selection: Selection,
    /// For each collection, whether it goes to the output. The next list says whether it goes to a
    /// destination.
    pub printed: Vec<bool>,
    pub delivered: Vec<bool>,
    pub(crate) destinations: Vec<Materialization>,
    pub(crate) watch: Arc<Watch>,
    pub(crate) memory: Arc<Memory>,
    /// Where the run keeps what outgrows memory.
    pub(crate) folder: Arc<Folder>,
    /// Each module that it needs.
    pub(crate) modules: BTreeMap<CollectionId, Mutex<Session>>,
    pub files: Files,
    /// False if the whole input can be taken as one commit, since only the final state is wanted.
    pub commits_matter: bool,
    pub model: Model,
    pub(crate) connectors: Connectors,
    pub(crate) warnings: Warnings,
    pub progress: Arc<Replay>,
    pub skipped: Mutex<Vec<Skipped>>,
    /// The rejections that have been added or taken back since the last were reported.
    pub(crate) rejections: Mutex<BTreeMap<Rejection, isize>>,
}

impl Run {
    pub fn new(
        pipeline: Pipeline,
        flags: RunFlags,
        model: Model,
        connectors: Connectors,
    ) -> Result<Arc<Run>> {
        let (output, files) = (&flags.output, Files::of_run(&pipeline, &flags)?);
        let destinations = choice::destinations(&pipeline, &flags)?;
        let tables = || destinations.iter().flat_map(|destination| &destination.bindings);
        let delivered: Vec<_> = pipeline
            .collections
            .iter()
            .map(|each| tables().any(|table| table.feed == each.name))
            .collect();
        let prints =
            destinations.is_empty() || output.changes || output.out.is_some() || output.is_sorted();
        let printed: Vec<_> = pipeline
            .select(&flags.input.names)?
            .written
            .iter()
            .map(|named| *named && prints)
            .collect();
        let selection = pipeline
            .writing(printed.iter().zip(&delivered).map(|(one, other)| one | other).collect());
        let commits_matter = output.changes
            || model.previews
            || flags.live.live
            || flags.live.state.is_some()
            || flags.has_leader()
            || tables().any(|table| table.is_delta || files.has_pipe())
            || !flags.input.waits.is_empty()
            || pipeline.depends_on_commits(&selection);
        let needed =
            pipeline.collections.iter().enumerate().filter(|(id, _)| selection.needed[*id]);
        let sets_failures_aside = model.sets_failures_aside(&flags);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = flags.input.workers.map_or_else(cores, usize::from);
        let modules = needed.filter_map(|(id, each)| {
            Some((
                id,
                Mutex::new(Session::new(
                    each,
                    each.module()?,
                    workers,
                    sets_failures_aside,
                    commits_matter,
                )),
            ))
        });
        Ok(Arc::new(Run {
            workers,
            modules: modules.collect(),
            pipeline: Arc::new(pipeline),
            progress: Arc::new(Replay::new(&flags)),
            warnings: Warnings::new(flags.quiet),
            watch: Watch::start(&flags)?,
            memory: match flags.input.memory {
                None if flags.live.live => Memory::frugal(),
                limit => Memory::new(limit),
            },
            folder: match &flags.live.state {
                Some(state) if !flags.live.read_only => Folder::of_state(state),
                _ => Folder::temporary(),
            },
            flags,
            selection,
            printed,
            delivered,
            destinations,
            files,
            commits_matter,
            model,
            connectors,
            skipped: Mutex::default(),
            rejections: Mutex::default(),
        }))
    }

    /// Finds the faults in `flags` that need nothing opened.
    pub fn check(pipeline: &Pipeline, flags: &RunFlags) -> Result<()> {
        Files::of_run(pipeline, flags)?;
        choice::destinations(pipeline, flags)?;
        let needed = pipeline.select(&flags.input.names)?.needed;
        flags.live.live.then(|| choice::captures(pipeline, &needed)).transpose().map(drop)
    }

    /// How many workers each process of a compiled run has.
    pub(crate) fn workers(&self) -> usize {
        self.workers
    }

    pub(crate) fn process_name(&self) -> String {
        format!("process {}", self.flags.process())
    }

    /// Whether each commit has something to write for `id`.
    pub fn wants_changes(&self, id: CollectionId) -> bool {
        self.delivered[id] || self.printed[id] && self.flags.output.changes
    }

    /// The file of `--rejects`, unless the run is to write nothing.
    pub(crate) fn rejects_file(&self) -> Option<&std::path::Path> {
        self.flags.input.rejects.as_deref().filter(|_| !self.flags.live.read_only)
    }

    /// Whether the input cannot be read again, so that a commit must survive a power cut.
    pub(crate) fn must_sync(&self) -> bool {
        self.flags.live.state.is_some() && (self.flags.live.live || self.files.has_pipe())
    }

    /// Whether each commit is written somewhere.
    pub fn writes_commits(&self) -> bool {
        self.flags.output.changes || !self.destinations.is_empty()
    }

    /// Whether table `id` need not be brought up to date as this commit ends, since nothing will look at it.
    pub(crate) fn can_wait(&self, id: CollectionId, ending: &Ending) -> bool {
        ending.is_superseded && !self.collection(id).keeps_history
    }

    pub fn has_delay(&self, kind: Kind) -> bool {
        self.needed().any(|(_, each)| each.kind == kind && each.has_delay())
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
                crate::run::mutex::lock(&self.skipped).push(Skipped { derivation, line, error });
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Tells the user something that does not stop the run.
    pub fn remark(&self, line: impl std::fmt::Display) {
        if !self.flags.quiet && !self.flags.live.read_only {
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

    /// Whether the end of the input can itself change a result, by releasing delayed reads.
    pub fn end_matters(&self) -> bool {
        self.flags.input.now.is_some()
            && (self.has_delay(Kind::Log)
                || self.flags.live.state.is_some() && self.has_delay(Kind::Table))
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
        let reader = match collection.view() {
            Some(_) => String::new(),
            None => format!(" transform `{}`,", transform.name),
        };
        format!("`{}`,{reader} reading `{source}` {document}", collection.name)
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
