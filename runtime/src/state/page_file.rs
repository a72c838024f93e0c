//! A file of pages, each followed by its checksum. Once it is whole, an index follows as one more page.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use positioned_io::ReadAt;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::Error;
use crate::run::mutex::lock;
use crate::semantics::clock;

const EXTENSION: &str = ".pages";
const CHECKSUM_BYTES: usize = 8;
/// Pages are gathered into writes of about this size.
const WRITE_BYTES: usize = 256 << 10;

/// A page's contents. Cloning must be cheap, and share them.
pub trait Page: Clone + Send + 'static {
    fn size(&self) -> usize;
    fn encode(&self, out: &mut Vec<u8>);
    fn decode(bytes: &[u8]) -> Self;
}

pub type Bytes = Arc<[u8]>;

impl Page for Bytes {
    fn size(&self) -> usize {
        self.len()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(bytes: &[u8]) -> Self {
        bytes.into()
    }
}

/// Where the files of a process go.
pub struct Folder {
    /// The folder's path. Without one the files have no names, so that not even a kill leaves them
    /// behind.
    path: Option<PathBuf>,
    next_number: AtomicU64,
}

impl Folder {
    pub fn temporary() -> Arc<Folder> {
        Folder::new(None)
    }

    pub fn of_state(state: &Path) -> Arc<Folder> {
        Folder::new(Some(state.join("checkpoint")))
    }

    fn new(path: Option<PathBuf>) -> Arc<Folder> {
        // Every file stays open, and a large state has thousands.
        drop(rlimit::increase_nofile_limit(1 << 20));
        // A number is a part of each checksum, so a file of another state does not pass for one of these.
        Arc::new(Folder { path, next_number: clock::wall().cast_unsigned().into() })
    }

    pub fn path_of(&self, number: u64) -> Option<PathBuf> {
        self.path.as_ref().map(|path| path.join(format!("{number}{EXTENSION}")))
    }

    /// A file that cannot be removed now goes when the state is next opened.
    pub(super) fn remove(&self, number: u64) {
        drop(self.path_of(number).map(std::fs::remove_file));
    }

    /// Removes its other files. Those that it makes from now on get higher numbers than these.
    pub(super) fn keep_only(&self, numbers: &BTreeSet<u64>) {
        self.next_number.fetch_max(numbers.last().map_or(0, |last| last + 1), Relaxed);
        for entry in self.path.iter().flat_map(std::fs::read_dir).flatten().flatten() {
            let number = entry
                .file_name()
                .to_str()
                .and_then(|name| name.strip_suffix(EXTENSION)?.parse().ok());
            if number.is_some_and(|number| !numbers.contains(&number)) {
                drop(std::fs::remove_file(entry.path()));
            }
        }
    }

    fn create(&self, number: u64) -> io::Result<File> {
        let Some((folder, path)) = self.path.as_ref().zip(self.path_of(number)) else {
            return tempfile::tempfile();
        };
        std::fs::create_dir_all(folder)?;
        File::create_new(path)
    }

    /// Waits until the names of its files, and its own, are on the disk.
    pub(super) fn sync(&self) -> io::Result<()> {
        let folders = self.path.iter().flat_map(|path| path.ancestors().take(2));
        folders.filter(|_| cfg!(unix)).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    pub fn describe_damage(&self, number: u64, cause: &io::Error) -> String {
        format!("`{}` is damaged: {cause}", self.path_of(number).unwrap_or_default().display())
    }

    pub fn cannot_write(&self, cause: &io::Error) -> Error {
        let path = self.path.clone().unwrap_or_else(std::env::temp_dir);
        Error::new(format!("cannot write state to `{}`: {cause}", path.display())).hint(match self
            .path
        {
            Some(_) => super::MAKE_ROOM,
            None => "make room there, name another folder in TMPDIR, or give more --memory",
        })
    }
}

/// What a checkpoint has to know to open a file again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub number: u64,
    pub pages: usize,
    pub length: u64,
}

#[derive(Default)]
struct Contents {
    file: Option<Arc<File>>,
    /// Where each page ends.
    ends: Vec<u64>,
    listing: Option<Listing>,
}

pub struct PageFile {
    pub folder: Arc<Folder>,
    pub number: u64,
    contents: Mutex<Contents>,
    /// True once a checkpoint has named the file. Only a later checkpoint may then remove it.
    is_kept: AtomicBool,
}

impl Drop for PageFile {
    fn drop(&mut self) {
        if !self.is_kept.load(Relaxed) {
            self.folder.remove(self.number);
        }
    }
}

fn write_at(mut file: &File, place: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(place))?;
    file.write_all(bytes)
}

impl PageFile {
    pub fn new(folder: &Arc<Folder>) -> Arc<PageFile> {
        let (folder, number) = (folder.clone(), folder.next_number.fetch_add(1, Relaxed));
        Arc::new(PageFile { folder, number, contents: Mutex::default(), is_kept: false.into() })
    }

    pub fn open(folder: &Arc<Folder>, listing: &Listing) -> io::Result<Arc<PageFile>> {
        let Listing { number, pages, length } = *listing;
        let file = File::open(folder.path_of(number).ok_or(io::ErrorKind::NotFound)?)?;
        let (folder, contents) = (folder.clone(), Mutex::default());
        let opened = PageFile { folder, number, contents, is_kept: true.into() };
        let index = length - (8 * pages + CHECKSUM_BYTES) as u64..length;
        let ends = opened.read_checked(&file, pages, index, |index| {
            index.as_chunks().0.iter().map(|end| u64::from_le_bytes(*end)).collect()
        })?;
        *lock(&opened.contents) =
            Contents { file: Some(Arc::new(file)), ends, listing: Some(listing.clone()) };
        Ok(Arc::new(opened))
    }

    pub(super) fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }

    /// How many pages it has. It does not wait for a checkpoint that is writing them, but gives 0.
    pub fn known_pages(&self) -> usize {
        self.contents.try_lock().map_or(0, |contents| contents.ends.len())
    }

    /// A page's checksum. It covers the page's place too, so that no other page can pass for it.
    fn checksum(&self, index: usize, page: &[u8]) -> [u8; CHECKSUM_BYTES] {
        xxh3_64_with_seed(page, self.number.rotate_left(32) ^ index as u64).to_le_bytes()
    }

    /// Adds those of `pages` that it lacks. Each comes with its number.
    pub fn append<P: Page>(&self, pages: impl IntoIterator<Item = (usize, P)>) -> io::Result<()> {
        let Contents { file, ends, .. } = &mut *lock(&self.contents);
        let file = match file {
            Some(file) => file,
            None => file.insert(self.folder.create(self.number)?.into()),
        };
        let (mut buffer, mut added) = (Vec::new(), Vec::new());
        let (first, mut written) = (ends.len(), ends.last().copied().unwrap_or(0));
        let mut pages = pages.into_iter().filter(|(index, _)| *index >= first).peekable();
        while let Some((index, page)) = pages.next() {
            let start = buffer.len();
            page.encode(&mut buffer);
            let checksum = self.checksum(index, &buffer[start..]);
            buffer.extend(checksum);
            added.push(written + buffer.len() as u64);
            if buffer.len() >= WRITE_BYTES || pages.peek().is_none() {
                write_at(file, written, &buffer)?;
                written += buffer.len() as u64;
                ends.append(&mut added);
                buffer.clear();
            }
        }
        Ok(())
    }

    /// Ends the file with its index, and waits until it is on the disk.
    pub fn seal(&self) -> io::Result<Listing> {
        let contents = lock(&self.contents);
        let file = match (&contents.listing, &contents.file) {
            (Some(listing), _) => return Ok(listing.clone()),
            (None, file) => file.clone().ok_or(io::ErrorKind::NotFound)?,
        };
        let (pages, start) = (contents.ends.len(), contents.ends.last().copied().unwrap_or(0));
        let mut index: Vec<_> = contents.ends.iter().flat_map(|end| end.to_le_bytes()).collect();
        // Workers go on reading it during the sync.
        drop(contents);
        index.extend(self.checksum(pages, &index));
        write_at(&file, start, &index)?;
        file.sync_data()?;
        let listing = Listing { number: self.number, pages, length: start + index.len() as u64 };
        Ok(lock(&self.contents).listing.insert(listing).clone())
    }

    /// Makes the same file in another folder.
    pub fn copy_to(&self, folder: &Folder) -> io::Result<()> {
        let contents = lock(&self.contents);
        let (mut file, mut copy) =
            (contents.file.as_deref().ok_or(io::ErrorKind::NotFound)?, folder.create(self.number)?);
        file.rewind()?;
        io::copy(&mut file, &mut copy)?;
        copy.sync_data().and_then(|()| folder.sync())
    }

    pub fn read<T>(&self, index: usize, decode: impl FnOnce(&[u8]) -> T) -> io::Result<T> {
        let Contents { file, ends, .. } = &*lock(&self.contents);
        let (file, end) = file.as_ref().zip(ends.get(index)).ok_or(io::ErrorKind::NotFound)?;
        let start = index.checked_sub(1).map_or(0, |before| ends[before]);
        self.read_checked(file, index, start..*end, decode)
    }

    fn read_checked<T>(
        &self,
        file: &File,
        index: usize,
        range: std::ops::Range<u64>,
        decode: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<T> {
        let mut stored = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(range.start, &mut stored)?;
        match stored.split_last_chunk() {
            Some((page, checksum)) if *checksum == self.checksum(index, page) => Ok(decode(page)),
            _ => Err(io::Error::other(format!("page {index} fails its checksum"))),
        }
    }
}
