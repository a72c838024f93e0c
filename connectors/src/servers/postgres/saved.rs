//! Keeps the pieces of a snapshot on disk until the state has them, so that another attempt need not
//! fetch them again.
//!
//! Nothing here is trusted to have reached the disk. A piece has a checksum, and one that is missing
//! or damaged is only read again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;

use tempfile::{NamedTempFile, TempPath};

pub type Bounds = Vec<Vec<String>>;

/// What is saved of one table.
pub struct Saved {
    folder: PathBuf,
    pieces: BTreeMap<usize, SavedPiece>,
}

/// A piece on disk. The file's name holds these fields, and its contents are the rows as `COPY`
/// gave them.
pub struct SavedPiece {
    path: PathBuf,
    /// Every transaction before this one had ended when it was read.
    pub horizon: u64,
    pub rows: u64,
}

/// A piece that is being saved.
pub struct Saving {
    rows: BufWriter<zstd::Encoder<'static, File>>,
    path: TempPath,
}

impl Saved {
    /// Gives the bounds of the pieces too, if an earlier attempt has left them.
    pub fn open(folder: PathBuf) -> (Saved, Option<Bounds>) {
        let bounds = fs::read(folder.join("bounds"))
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok());
        let piece = |path: PathBuf| {
            let numbers: Option<Vec<u64>> =
                path.file_name()?.to_str()?.split('-').map(|part| part.parse().ok()).collect();
            let [number, horizon, rows] = numbers?.try_into().ok()?;
            Some((number as usize, SavedPiece { path, horizon, rows }))
        };
        let files = folder.read_dir().into_iter().flatten().flatten().filter(|_| bounds.is_some());
        let pieces = files.filter_map(|file| piece(file.path())).collect();
        (Saved { folder, pieces }, bounds)
    }

    /// Starts afresh, with pieces of these `bounds`.
    pub fn begin(&self, bounds: &Bounds) -> io::Result<()> {
        self.folder.exists().then(|| fs::remove_dir_all(&self.folder)).transpose()?;
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join("bounds"), serde_json::to_vec(bounds)?)
    }

    pub fn piece(&self, number: usize) -> Option<&SavedPiece> {
        self.pieces.get(&number)
    }

    pub fn saving(&self) -> io::Result<Saving> {
        let (file, path) = NamedTempFile::new_in(&self.folder)?.into_parts();
        let mut encoder = zstd::Encoder::new(file, 1)?;
        encoder.include_checksum(true)?;
        Ok(Saving { rows: BufWriter::with_capacity(128 << 10, encoder), path })
    }

    /// Puts a piece in place of any earlier one of its `number`.
    pub fn keep(&self, saving: Saving, [number, horizon, rows]: [u64; 3]) -> io::Result<()> {
        saving.rows.into_inner()?.finish()?;
        self.piece(number as usize).map(|earlier| fs::remove_file(&earlier.path)).transpose()?;
        Ok(saving.path.persist(self.folder.join(format!("{number}-{horizon}-{rows}")))?)
    }
}

impl SavedPiece {
    /// Opens the piece. Its checksum is verified when it has been read to the end.
    pub fn open(&self) -> io::Result<impl BufRead + use<>> {
        Ok(BufReader::with_capacity(128 << 10, zstd::Decoder::new(File::open(&self.path)?)?))
    }
}

impl Saving {
    pub fn add(&mut self, row: &[u8]) -> io::Result<()> {
        self.rows.write_all(row)
    }
}
