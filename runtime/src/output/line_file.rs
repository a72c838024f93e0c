//! A file that only ever holds whole lines, even after the disk has filled.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use positioned_io::ReadAt;
use serde::{Deserialize, Serialize};

pub struct LineFile(File);

/// Where a file once ended. The hash of its last bytes tells whether it is still the same file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileEnd {
    length: u64,
    hash: u64,
}

impl LineFile {
    /// Opens a file to add to it, after dropping any line that a crash has cut short.
    pub fn append_to(path: &Path) -> io::Result<LineFile> {
        let is_ordinary = path.metadata().map_or(true, |found| found.is_file());
        let mut file =
            LineFile(File::options().create(true).read(is_ordinary).append(true).open(path)?);
        is_ordinary.then(|| file.drop_partial_line()).transpose()?;
        Ok(file)
    }

    /// Makes a file, which must not exist.
    pub fn create_new(path: &Path) -> io::Result<LineFile> {
        File::create_new(path).map(LineFile)
    }

    pub fn try_clone(&self) -> io::Result<LineFile> {
        self.0.try_clone().map(LineFile)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }

    pub fn end(&self) -> io::Result<FileEnd> {
        self.end_at(self.0.metadata()?.len())
    }

    fn end_at(&self, length: u64) -> io::Result<FileEnd> {
        let mut last = vec![0; length.min(256) as usize];
        self.0.read_exact_at(length - last.len() as u64, &mut last)?;
        Ok(FileEnd { length, hash: xxhash_rust::xxh3::xxh3_64(&last) })
    }

    /// Drops what follows `end`, unless this is no longer the file that ended there.
    pub fn go_back_to(&self, end: FileEnd) -> io::Result<()> {
        let has_more = self.0.metadata()?.len() > end.length && self.end_at(end.length)? == end;
        if has_more { self.0.set_len(end.length) } else { Ok(()) }
    }

    fn drop_partial_line(&mut self) -> io::Result<()> {
        let (length, mut block) = (self.0.metadata()?.len(), [0; 8192]);
        let mut end = length;
        while end > 0 {
            let start = end.saturating_sub(block.len() as u64);
            let block = &mut block[..(end - start) as usize];
            self.0.seek(SeekFrom::Start(start))?;
            self.0.read_exact(block)?;
            let kept = memchr::memrchr(b'\n', block).map(|last| last as u64 + 1);
            end = start + kept.unwrap_or(0);
            if kept.is_some() {
                break;
            }
        }
        if end < length { self.0.set_len(end) } else { Ok(()) }
    }
}

impl Write for LineFile {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.write_all(lines).inspect_err(|_| drop(self.drop_partial_line()))?;
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
