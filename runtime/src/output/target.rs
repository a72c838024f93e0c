//! A stream or a file that results are written to.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::error::{Error, Result};
use crate::output::line_file::{FileEnd, LineFile};
use crate::run::flags::Format;
use crate::state::State;

pub type Stream = Box<dyn Write + Send>;

pub struct Target {
    pub stream: Stream,
    pub name: String,
    /// A file is written beside the one that it replaces, until the first commit is whole.
    pub replaces: Option<(TempPath, PathBuf)>,
    /// A file that is added to from run to run, with the path that the state knows it by.
    pub appended: Option<(String, LineFile)>,
    pub written: u64,
    /// True for a terminal, where a progress bar would be drawn among the lines.
    pub is_terminal: bool,
    /// True if the run has other work to finish, and so goes on if the reader closes the pipe.
    pub may_close: bool,
}

impl Target {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if std::mem::take(&mut self.is_terminal) {
            crate::run::terminal::clear();
        }
        self.written += bytes.len() as u64;
        let outcome = self.stream.write_all(bytes);
        self.check(outcome)
    }

    pub fn flush(&mut self) -> Result<()> {
        let outcome = self.stream.flush();
        self.check(outcome)
    }

    /// The path of a file that is added to, and where it ends.
    pub fn end(&self, must_sync: bool) -> Result<Option<(String, FileEnd)>> {
        let Some((path, file)) = &self.appended else { return Ok(None) };
        let end = must_sync.then(|| file.sync()).transpose().and_then(|_| file.end());
        let end = end.map_err(|cause| Error::io(format!("write {}", self.name), &cause))?;
        Ok(Some((path.clone(), end)))
    }

    fn check(&mut self, outcome: std::io::Result<()>) -> Result<()> {
        match outcome.map_err(|cause| Error::io(format!("write {}", self.name), &cause)) {
            Err(Error::OutputClosed) if self.may_close => {
                self.stream = Box::new(std::io::sink());
                Ok(())
            }
            other => other,
        }
    }
}

/// A name is never a way out of the folder: a part made of dots has them percent-encoded.
pub fn file_of(folder: &Path, collection: &str, format: Format) -> PathBuf {
    let name =
        format!("{collection}.{}", if format == Format::Parquet { "parquet" } else { "jsonl" });
    let parts = name.split('/').map(|part| {
        if part.bytes().all(|byte| byte == b'.') { part.replace('.', "%2E") } else { part.into() }
    });
    parts.fold(folder.to_owned(), |path, part| path.join(part))
}

/// With a `state` the file is added to, once it is rid of any commit that a crash has cut short.
pub fn create(path: PathBuf, state: Option<&State>) -> Result<Target> {
    let name = format!("`{}`", path.display());
    let open = || -> std::io::Result<_> {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        if let Some(state) = state {
            let file = LineFile::append_to(&path)?;
            let known_as = path.canonicalize()?.to_string_lossy().into_owned();
            state.unfinished(&known_as).map(|end| file.go_back_to(end)).transpose()?;
            let appended = path.is_file().then(|| file.try_clone()).transpose()?;
            return Ok((file, None, appended.map(|file| (known_as, file))));
        }

        let (file, temporary) =
            tempfile::Builder::new().make_in(folder, LineFile::create_new)?.into_parts();
        Ok((file, Some((temporary, path.clone())), None))
    };
    let (file, replaces, appended) =
        open().map_err(|cause| Error::io(format!("write {name}"), &cause))?;
    Ok(Target {
        stream: Box::new(file),
        name,
        replaces,
        appended,
        written: 0,
        is_terminal: false,
        may_close: true,
    })
}

/// Has `write` make a new file from a temporary one, beside it.
pub fn convert(from: &Path, write: impl FnOnce(&File, &File) -> Result<()>) -> Result<TempPath> {
    let failed = |cause| Error::io("use a temporary file", &cause);
    let made =
        tempfile::Builder::new().make_in(from.with_file_name(""), |path| File::create_new(path));
    let (file, path) = made.map_err(failed)?.into_parts();
    write(&File::open(from).map_err(failed)?, &file).map(|()| path)
}
