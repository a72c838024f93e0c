//! A stream or a file that results are written to.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::error::{Error, Result};

pub type Stream = Box<dyn Write + Send>;

pub struct Target {
    pub stream: Stream,
    pub name: String,
    /// A file is written beside the one that it replaces, until the first commit is whole.
    pub replaces: Option<(TempPath, PathBuf)>,
    pub written: u64,
    /// A progress bar would be drawn among the lines.
    pub is_terminal: bool,
}

impl Target {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if std::mem::take(&mut self.is_terminal) {
            crate::terminal::clear();
        }
        self.written += bytes.len() as u64;
        self.stream
            .write_all(bytes)
            .map_err(|cause| Error::io(format!("write {}", self.name), &cause))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.stream.flush().map_err(|cause| Error::io(format!("write {}", self.name), &cause))
    }
}

/// A name is never a way out of the folder: a part made of dots has them percent-encoded.
pub fn file_of(folder: &Path, collection: &str) -> PathBuf {
    let name = format!("{collection}.jsonl");
    let parts = name.split('/').map(|part| {
        if part.bytes().all(|byte| byte == b'.') { part.replace('.', "%2E") } else { part.into() }
    });
    parts.fold(folder.to_owned(), |path, part| path.join(part))
}

/// If it `goes_on` from an earlier run, the file is added to.
pub fn create(path: PathBuf, goes_on: bool) -> Result<Target> {
    let name = format!("`{}`", path.display());
    let open = || -> std::io::Result<_> {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        if goes_on {
            return Ok((File::options().create(true).append(true).open(&path)?, None));
        }

        let (file, temporary) =
            tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?.into_parts();
        Ok((file, Some((temporary, path.clone()))))
    };
    let (file, replaces) = open().map_err(|cause| Error::io(format!("write {name}"), &cause))?;
    Ok(Target { stream: Box::new(file), name, replaces, written: 0, is_terminal: false })
}
