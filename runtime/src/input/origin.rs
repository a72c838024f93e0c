//! The input files of a run, and where in its input a document is from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::run::flags::{InputFlags, RunFlags};
use crate::run::mutex::lock;
use crate::spec::{CollectionId, Kind, Pipeline};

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

    #[inline]
    pub(crate) fn after(self, lines: u64) -> Self {
        Origin(self.0 + lines as i64)
    }

    pub fn line(self) -> i64 {
        self.0 & ((1 << Origin::LINE_BITS) - 1)
    }
}

/// The input files of a run, each with the collection it holds unless it is a fixture.
pub struct Files {
    pub(crate) given: Vec<(PathBuf, Option<CollectionId>)>,
    /// The name of each file that has been opened, by what comes just before its first line.
    parts: Mutex<BTreeMap<Origin, String>>,
}

impl Files {
    pub fn new(pipeline: &Pipeline, flags: &InputFlags) -> Result<Self> {
        let files = Files::named(pipeline, flags)?;
        files.given.iter().try_for_each(|(path, _)| paths_in(path).map(drop))?;
        Ok(files)
    }

    /// A follower only names the files in its messages, so it need not have them.
    pub(crate) fn of_run(pipeline: &Pipeline, flags: &RunFlags) -> Result<Self> {
        let files =
            (if flags.is_follower() { Files::named } else { Files::new })(pipeline, &flags.input)?;
        let mut sources =
            files.given.iter().filter_map(|(_, id)| Some(&pipeline.collections[(*id)?]));
        if let Some(log) = sources.find(|source| flags.live.replace && source.kind == Kind::Log) {
            let name = &log.name;
            return Err(Error::new(format!(
                "--replace needs a table, but `{name}` is read as a log"
            ))
            .hint(format!("add to flowc.toml:\n[sources.{name:?}]\nkind = \"table\"")));
        }
        Ok(files)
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
        let is_given = |name: &&String| flags.input.iter().any(|(given, _)| given == *name);
        let formats = &flags.files.input_formats;
        if let Some(name) = formats.iter().flat_map(|(name, _)| name).find(|name| !is_given(name)) {
            return Err(Error::new(format!("--input-format names `{name}`, but no --input does")));
        } else if flags.input.is_empty() && flags.files != Default::default() {
            return Err(Error::new(
                "--input-format, --date-order and --decimal-mark apply only to --input",
            )
            .hint("give the file with --input COLLECTION=FILE"));
        }
        Ok(Files { given: files, parts: Mutex::default() })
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

    /// The origin of a deletion that `--replace` has made for a row that the input lacks.
    pub(crate) fn lacking(&self, number: u64) -> Origin {
        Origin::new(self.given.len() + 2, number)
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

    pub(crate) fn begin_part(&self, start: Origin, name: String) {
        lock(&self.parts).insert(start, name);
    }

    /// The name of `origin`'s file, and its line there. A follower can only name a folder.
    pub fn locate(&self, origin: Origin) -> (String, i64) {
        let parts = lock(&self.parts);
        if let Some((start, name)) = parts.range(Origin::new(origin.file(), 0)..origin).next_back()
        {
            return (name.clone(), origin.line() - start.line());
        }
        let name = match origin.file().checked_sub(self.given.len()) {
            None => name(&self.given[origin.file()].0),
            Some(0) => "<state>".into(),
            Some(1) => "<capture>".into(),
            Some(_) => "<replace>".into(),
        };
        (name, origin.line())
    }

    pub fn describe(&self, origin: Origin) -> String {
        let (name, line) = self.locate(origin);
        format!("{name}:{line}")
    }

    /// Refuses to let an output overwrite an input.
    pub fn protect(&self, output: &Path) -> Result<()> {
        // A file in an input folder would be read by the next run.
        let folder =
            std::path::absolute(output).ok().and_then(|whole| whole.parent()?.canonicalize().ok());
        let targets = [output.canonicalize().ok(), folder];
        let mut inputs = self.given.iter().filter_map(|(input, _)| input.canonicalize().ok());
        if inputs.any(|input| targets.contains(&Some(input))) {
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
pub fn is_pipe(path: &Path) -> bool {
    is_stdin(path) || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// The file itself, or a folder's files in order of name. Hidden files and markers such as
/// `_SUCCESS` are left out.
pub(crate) fn paths_in(input: &Path) -> Result<Vec<PathBuf>> {
    let failed = |cause| Error::io(format!("read `{}`", input.display()), &cause);
    if is_stdin(input) || !input.metadata().map_err(failed)?.is_dir() {
        return Ok(vec![input.into()]);
    }
    let mut paths = Vec::new();
    for entry in input.read_dir().map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().to_string_lossy().starts_with(['.', '_', '~']) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    match paths.iter().find(|path| path.is_dir()) {
        Some(inner) => {
            Err(Error::new(format!("`{}` is a folder within an input", inner.display())).hint(
                "give each folder an --input of its own; flowc takes no columns from their names",
            ))
        }
        None if paths.is_empty() => {
            Err(Error::new(format!("the folder `{}` has no files", input.display())))
        }
        None => Ok(paths),
    }
}

pub(crate) fn name(path: &Path) -> String {
    if is_stdin(path) { "<stdin>".into() } else { path.display().to_string() }
}
