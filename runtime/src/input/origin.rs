//! The input files of a run, and where in its input a document is from.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::run::flags::{InputFlags, RunFlags};
use crate::spec::{CollectionId, Pipeline};

/// A line of an input file, or a document of the state or of the captures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin(pub i64);

impl Origin {
    const LINE_BITS: u32 = 44;

    pub(crate) fn new(file: usize, line: u64) -> Self {
        Origin((file as i64) << Origin::LINE_BITS | line as i64)
    }

    pub fn file(self) -> usize {
        (self.0 >> Origin::LINE_BITS) as usize
    }

    pub fn line(self) -> i64 {
        self.0 & ((1 << Origin::LINE_BITS) - 1)
    }
}

/// The input files of a run, each with the collection it holds unless it is a fixture.
pub struct Files {
    pub(crate) given: Vec<(PathBuf, Option<CollectionId>)>,
}

impl Files {
    pub fn new(pipeline: &Pipeline, flags: &InputFlags) -> Result<Self> {
        let files = Files::named(pipeline, flags)?;
        for (path, _) in files.given.iter().filter(|(path, _)| !is_stdin(path)) {
            path.metadata()
                .map_err(|cause| Error::io(format!("read `{}`", path.display()), &cause))?;
        }
        Ok(files)
    }

    /// A follower only names the files in its messages, so it need not have them.
    pub(crate) fn of_run(pipeline: &Pipeline, flags: &RunFlags) -> Result<Self> {
        (if flags.is_follower() { Files::named } else { Files::new })(pipeline, &flags.input)
    }

    fn named(pipeline: &Pipeline, flags: &InputFlags) -> Result<Self> {
        let mut files = Vec::from_iter(flags.fixture.clone().map(|path| (path, None)));
        for (name, path) in &flags.input {
            let source =
                pipeline.find(name).filter(|id| pipeline.collections[*id].derivation.is_none());
            let id = source.ok_or_else(|| {
                let sources = pipeline.collections.iter().filter(|c| c.derivation.is_none());
                let names: Vec<_> = sources.map(|source| source.name.as_str()).collect();
                Error::new(format!("`{name}` is not a source of this catalog"))
                    .hint(format!("--input takes one of: {}", names.join(", ")))
            })?;
            files.push((path.clone(), Some(id)));
        }
        if files.iter().filter(|(path, _)| is_stdin(path)).count() > 1 {
            return Err(Error::new("only one input can be standard input"));
        }
        Ok(Files { given: files })
    }

    /// The collection whose documents `origin`'s file holds, unless each line names its own.
    #[inline]
    pub fn collection(&self, origin: Origin) -> Option<CollectionId> {
        self.given.get(origin.file())?.1
    }

    pub(crate) fn stored(&self, number: u64) -> Origin {
        Origin::new(self.given.len(), number)
    }

    pub(crate) fn captured(&self, number: u64) -> Origin {
        Origin::new(self.given.len() + 1, number)
    }

    pub(crate) fn is_stored(&self, origin: Origin) -> bool {
        origin.file() == self.given.len()
    }

    pub(crate) fn is_file(&self, origin: Origin) -> bool {
        origin.file() < self.given.len()
    }

    pub(crate) fn has_pipe(&self) -> bool {
        self.given.iter().any(|(path, _)| is_pipe(path))
    }

    pub fn name(&self, origin: Origin) -> String {
        match self.given.get(origin.file()) {
            Some((path, _)) => name(path),
            None if self.is_stored(origin) => "<state>".into(),
            None => "<capture>".into(),
        }
    }

    pub fn describe(&self, origin: Origin) -> String {
        format!("{}:{}", self.name(origin), origin.line())
    }

    /// Refuses to let an output overwrite an input.
    pub fn protect(&self, output: &Path) -> Result<()> {
        let Ok(target) = output.canonicalize() else { return Ok(()) };
        if self
            .given
            .iter()
            .any(|(input, _)| input.canonicalize().is_ok_and(|input| input == target))
        {
            return Err(Error::new(format!(
                "`{}` is both an input and an output",
                output.display()
            ))
            .hint("write the output somewhere else"));
        }
        Ok(())
    }
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Whether it can be read only once.
pub(crate) fn is_pipe(path: &Path) -> bool {
    is_stdin(path) || !path.is_file()
}

pub(crate) fn name(path: &Path) -> String {
    if is_stdin(path) { "<stdin>".into() } else { path.display().to_string() }
}
