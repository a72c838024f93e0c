//! The state's file: a SQLite database of compressed blocks and small notes.
//!
//! The format is described in `docs/operations.md`. A change to it needs a new number and a migration.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::lambda::module::{Answer, Question};

/// The format that this build writes. It also opens format 1, which has no checkpoint and no
/// places, and upgrades that with its first write.
const FORMAT: i64 = 2;
/// "flwc"
const APPLICATION: i64 = 0x666c_7763;
const FILE: &str = "state.db";
const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE blocks (commit_number INTEGER, part INTEGER, data BLOB NOT NULL, PRIMARY KEY (commit_number, part));
    CREATE TABLE notes (kind TEXT, name TEXT, value TEXT NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (kind, name));
    CREATE TABLE results (scope TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (scope, key));";

/// The last commit that a block has lines of, and its place among that commit's blocks.
pub type BlockId = (u64, u32);
pub type Notes = BTreeMap<(String, String), Value>;

pub struct Store {
    connection: Connection,
    folder: PathBuf,
    format: Cell<i64>,
    /// Keeps other writers out.
    _lock: Option<File>,
}

/// A process that has just been killed may not have let go yet.
const PATIENCE: Duration = Duration::from_secs(1);

fn in_use(folder: &Path) -> Error {
    Error::new(format!("the state in `{}` is in use by another process", folder.display()))
        .hint("stop that one, or give this run a state of its own")
}

/// Whether some run has the state open.
pub fn is_in_use(folder: &Path) -> bool {
    let attempt = File::open(folder).map(|folder| folder.try_lock_shared());
    matches!(attempt, Ok(Err(TryLockError::WouldBlock)))
}

fn lock(folder: &Path) -> Result<File> {
    let cannot = |cause| Error::io(format!("lock the state in `{}`", folder.display()), &cause);
    let (file, started) = (File::open(folder).map_err(cannot)?, Instant::now());
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(cause)) => return Err(cannot(cause)),
            Err(TryLockError::WouldBlock) if started.elapsed() > PATIENCE => {
                return Err(in_use(folder));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(PATIENCE / 100),
        }
    }
}

pub fn damaged(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("the state in `{}` is damaged: {cause}", folder.display()))
        .hint("it has not been changed; put back a copy, or start again with an empty folder")
}

fn describe(folder: &Path, error: rusqlite::Error) -> Error {
    let shown = folder.display();
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => in_use(folder),
        Some(
            ErrorCode::DiskFull
            | ErrorCode::SystemIoFailure
            | ErrorCode::ReadOnly
            | ErrorCode::CannotOpen
            | ErrorCode::PermissionDenied,
        ) => Error::new(format!("cannot write the state in `{shown}`: {error}"))
            .hint(super::MAKE_ROOM),
        _ => damaged(folder, error),
    }
}

fn checksum(kind: &str, name: &str, value: &str) -> i64 {
    xxh3_64(format!("{kind}\0{name}\0{value}").as_bytes()).cast_signed()
}

fn result_checksum(key: &Question, answer: &[u8]) -> [u8; 8] {
    (xxh3_64(key) ^ xxh3_64(answer)).to_be_bytes()
}

fn create(folder: &Path) -> Result<()> {
    let setup =
        format!("{SCHEMA} PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT};");
    put_in_place(folder, |connection| {
        connection.execute_batch(&setup)?;
        // This comes last: closing does not report a failure to move the log into the file.
        connection.query_row("PRAGMA journal_mode = WAL", [], |_| Ok(()))
    })
}

/// The file appears only once it is whole, so an empty one is known to be damaged.
fn put_in_place(
    folder: &Path,
    fill: impl FnOnce(&mut Connection) -> rusqlite::Result<()>,
) -> Result<()> {
    let cannot = |cause: std::io::Error| {
        Error::io(format!("create the state in `{}`", folder.display()), &cause)
    };
    std::fs::create_dir_all(folder).map_err(cannot)?;
    let file = tempfile::NamedTempFile::new_in(folder).map_err(cannot)?.into_temp_path();
    let made = Connection::open(&file).and_then(|mut connection| {
        fill(&mut connection)?;
        connection.close().map_err(|(_, error)| error)
    });
    made.map_err(|error| describe(folder, error))?;
    match file.persist_noclobber(folder.join(FILE)) {
        Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => {
            Err(cannot(failure.error))
        }
        _ => Ok(()),
    }
}

impl Store {
    /// Opens the state, or makes an empty one, and keeps other writers out until it is dropped.
    pub fn open(folder: &Path) -> Result<Store> {
        if !folder.join(FILE).exists() {
            if folder.join(format!("{FILE}-wal")).exists() {
                return Err(damaged(folder, format!("`{FILE}` is missing")));
            }
            create(folder)?;
        }
        let lock = Some(lock(folder)?);
        Store::connect(
            folder,
            lock,
            OpenFlags::SQLITE_OPEN_READ_WRITE,
            "PRAGMA journal_size_limit = 8388608",
        )
    }

    /// Opens the state as it is now, whatever a run goes on to do with it.
    pub fn open_to_read(folder: &Path) -> Result<Store> {
        if !folder.join(FILE).exists() {
            return Err(Error::new(format!("there is no state in `{}`", folder.display()))
                .hint("give the folder that a run has had as its --state"));
        }
        Store::connect(folder, None, OpenFlags::SQLITE_OPEN_READ_ONLY, "BEGIN")
    }

    fn connect(folder: &Path, lock: Option<File>, flags: OpenFlags, setup: &str) -> Result<Store> {
        let open = || {
            let connection = Connection::open_with_flags(folder.join(FILE), flags)?;
            connection.busy_timeout(PATIENCE)?;
            connection.execute_batch(setup)?;
            Ok(connection)
        };
        let connection = open().map_err(|error| describe(folder, error))?;
        let store = Store { connection, folder: folder.into(), format: 0.into(), _lock: lock };
        store.format.set(store.pragma("user_version")?);
        match (store.pragma("application_id")?, store.format()) {
            (APPLICATION, 1..=FORMAT) => Ok(store),
            (APPLICATION, newer) if newer > FORMAT => Err(Error::new(format!(
                "the state in `{}` has format {newer}, which is newer than this flowc's {FORMAT}",
                folder.display()
            ))
            .hint("it has not been changed; run it with a newer flowc")),
            _ => Err(damaged(folder, format!("`{FILE}` is not a state of flowc's"))),
        }
    }

    pub fn format(&self) -> i64 {
        self.format.get()
    }

    /// Has SQLite read the whole file, and check its structure.
    pub fn check_structure(&self) -> Result<()> {
        match self.pragma::<String>("quick_check(1)")? {
            verdict if verdict == "ok" => Ok(()),
            verdict => Err(damaged(&self.folder, verdict.replace('\n', " "))),
        }
    }

    /// Writes a copy into `folder`, where it appears only once it is whole.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        put_in_place(folder, |copy| {
            rusqlite::backup::Backup::new(&self.connection, copy)?.step(-1).map(drop)
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn with<T>(&self, action: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        action(&self.connection).map_err(|error| describe(&self.folder, error))
    }

    fn pragma<T: rusqlite::types::FromSql>(&self, name: &str) -> Result<T> {
        self.with(|db| db.query_row(&format!("PRAGMA {name}"), [], |row| row.get(0)))
    }

    /// Begins a transaction, unless one is open. If it is not `durable`, a power cut may undo it.
    pub fn begin(&self, durable: bool) -> Result<()> {
        let sql = if durable {
            "PRAGMA synchronous = FULL; BEGIN"
        } else {
            "PRAGMA synchronous = NORMAL; BEGIN"
        };
        self.with(|db| if db.is_autocommit() { db.execute_batch(sql) } else { Ok(()) })
    }

    pub fn commit(&self) -> Result<()> {
        if self.format.replace(FORMAT) < FORMAT {
            self.with(|db| db.pragma_update(None, "user_version", FORMAT))?;
        }
        self.with(|db| db.execute_batch("COMMIT"))
    }

    pub fn notes(&self) -> Result<Notes> {
        let rows: Vec<(String, String, String, i64)> = self.with(|db| {
            db.prepare("SELECT kind, name, value, checksum FROM notes")?
                .query_map([], |row| row.try_into())?
                .collect()
        })?;
        let checked = |(kind, name, value, sum): (String, String, String, i64)| {
            let parsed =
                serde_json::from_str(&value).ok().filter(|_| checksum(&kind, &name, &value) == sum);
            Ok((
                (kind, name),
                parsed.ok_or_else(|| damaged(&self.folder, "a note fails its checksum"))?,
            ))
        };
        rows.into_iter().map(checked).collect()
    }

    pub fn put_note(&self, kind: &str, name: &str, value: &Value) -> Result<()> {
        let value = value.to_string();
        self.with(|db| {
            db.prepare_cached("INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?)")?
                .execute(params![kind, name, value, checksum(kind, name, &value)])
                .map(drop)
        })
    }

    /// How many bytes the blocks of `commits` take.
    pub fn size_of(&self, commits: std::ops::RangeInclusive<u64>) -> Result<u64> {
        const SQL: &str =
            "SELECT coalesce(sum(length(data)), 0) FROM blocks WHERE commit_number BETWEEN ? AND ?";
        let bounds = [commits.start(), commits.end()].map(|commit| commit.cast_signed());
        self.with(|db| {
            db.prepare_cached(SQL)?.query_row(bounds, |row| row.get(0)).map(i64::cast_unsigned)
        })
    }

    /// The first block after `place`, which is `(0, 0)` at the start.
    pub fn block_after(&self, (commit, part): BlockId) -> Result<Option<(BlockId, Vec<u8>)>> {
        const SQL: &str = "SELECT commit_number, part, data FROM blocks WHERE (commit_number, \
            part) > (?, ?) ORDER BY 1, 2 LIMIT 1";
        let found: Option<(i64, u32, Vec<u8>)> = self.with(|db| {
            db.prepare_cached(SQL)?
                .query_row((commit.cast_signed(), part), |row| row.try_into())
                .optional()
        })?;
        Ok(found.map(|(commit, part, data)| ((commit.cast_unsigned(), part), data)))
    }

    pub fn put_block(&self, (commit, part): BlockId, data: &[u8]) -> Result<()> {
        self.with(|db| {
            db.prepare_cached("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?)")?
                .execute((commit.cast_signed(), part, data))
                .map(drop)
        })
    }

    /// The scopes that have results.
    pub fn scopes(&self) -> Result<Vec<String>> {
        self.with(|db| {
            db.prepare("SELECT DISTINCT scope FROM results")?
                .query_map([], |row| row.get(0))?
                .collect()
        })
    }

    /// The results in `scope`, by their keys.
    pub fn results(&self, scope: &str) -> Result<Vec<(Question, Answer)>> {
        let rows: Vec<(Question, Vec<u8>)> = self.with(|db| {
            db.prepare("SELECT key, value FROM results WHERE scope = ?")?
                .query_map([scope], |row| row.try_into())?
                .collect()
        })?;
        let checked = |(key, value): (Question, Vec<u8>)| match value.split_first_chunk() {
            Some((sum, answer)) if *sum == result_checksum(&key, answer) => {
                Ok((key, answer.into()))
            }
            _ => Err(damaged(&self.folder, "a module's result fails its checksum")),
        };
        rows.into_iter().map(checked).collect()
    }

    pub fn put_result(&self, scope: &str, key: &Question, answer: &[u8]) -> Result<()> {
        let value = [&result_checksum(key, answer), answer].concat();
        self.with(|db| {
            db.prepare_cached("INSERT OR REPLACE INTO results VALUES (?, ?, ?)")?
                .execute((scope, key, value))
                .map(drop)
        })
    }

    pub fn remove_result(&self, scope: &str, key: &Question) -> Result<()> {
        self.with(|db| {
            db.prepare_cached("DELETE FROM results WHERE scope = ? AND key = ?")?
                .execute((scope, key))
                .map(drop)
        })
    }

    /// Removes the results of `derivation`'s other modules than that of `scope`.
    pub fn remove_other_results(&self, derivation: &str, scope: &str) -> Result<()> {
        const SQL: &str =
            "DELETE FROM results WHERE scope > ?1 || ' ' AND scope < ?1 || '!' AND scope <> ?2";
        self.with(|db| db.execute(SQL, [derivation, scope]).map(drop))
    }

    pub fn remove_blocks_through(&self, commit: u64) -> Result<()> {
        self.with(|db| {
            db.execute("DELETE FROM blocks WHERE commit_number <= ?", [commit.cast_signed()])
                .map(drop)
        })
    }
}
