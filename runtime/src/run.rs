//! What both engines work out from the flags of a run.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use crate::clock::Clock;
use crate::error::{Error, Result, excerpt};
use crate::flags::RunFlags;
use crate::input::{Files, Origin};
use crate::progress::Replay;
use crate::spec::{Collection, CollectionId, Derivation, Kind, Pipeline, Selection};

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
    /// The output is what the lambdas publish, rather than what that reduces to.
    pub previews: bool,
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
    pub progress: Arc<Replay>,
    pub skipped: Mutex<Vec<Skipped>>,
}

impl Run {
    pub fn new(pipeline: Pipeline, flags: RunFlags) -> Result<Run> {
        let selection = pipeline.select(&flags.input.names)?;
        let files = Files::new(&pipeline, &flags.input)?;
        let commits_matter = flags.output.changes
            || !flags.input.waits.is_empty()
            || pipeline.depends_on_commits(&selection);
        Ok(Run {
            pipeline: Arc::new(pipeline),
            progress: Arc::new(Replay::new(&flags)),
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

    /// The time up to which a log derivation makes its delayed reads as `commit` ends.
    pub fn now_after(&self, commit: u64, is_last: bool) -> Option<Clock> {
        let waits = self.flags.input.waits.iter().filter(|(after, _)| *after == commit);
        waits.map(|(_, until)| *until).max().max(self.flags.input.now.filter(|_| is_last))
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
