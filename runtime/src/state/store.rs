//! The state's file: a SQLite database of compressed blocks and small notes.
//!
//! Format 1 is described in `docs/operations.md`. A change to it needs a new number and a migration.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::lambda::python::{Answer, Question};

const FORMAT: i64 = 1;
/// "flwc"
const APPLICATION: i64 = 0x666c_7763;
const FILE: &str = "state.db";
const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE blocks (commit_number INTEGER, part INTEGER, data BLOB NOT NULL, PRIMARY KEY (commit_number, part));
    CREATE TABLE notes (kind TEXT, name TEXT, value TEXT NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (kind, name));
    CREATE TABLE results (scope TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (scope, key));
    PRAGMA journal_mode = WAL;";

/// The last commit that a block has lines of, and its place among that commit's blocks.
pub type Place = (u64, u32);
pub type Notes = BTreeMap<(String, String), Value>;

pub struct Store {
    connection: Connection,
    folder: PathBuf,
}

pub fn damaged(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("the state in `{}` is damaged: {cause}", folder.display()))
        .hint("it has not been changed; put back a copy, or start again with an empty folder")
}

fn describe(folder: &Path, error: rusqlite::Error) -> Error {
    let shown = folder.display();
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => {
            Error::new(format!("the state in `{shown}` is in use by another process"))
                .hint("stop that one, or give this run a state of its own")
        }
        Some(
            ErrorCode::DiskFull
            | ErrorCode::SystemIoFailure
            | ErrorCode::ReadOnly
            | ErrorCode::CannotOpen
            | ErrorCode::PermissionDenied,
        ) => Error::new(format!("cannot write the state in `{shown}`: {error}")).hint(
            "nothing that was committed is lost; \
             make sure that the disk has room and can be written, and run the same command again",
        ),
        _ => damaged(folder, error),
    }
}

fn checksum(kind: &str, name: &str, value: &str) -> i64 {
    xxh3_64(format!("{kind}\0{name}\0{value}").as_bytes()).cast_signed()
}

fn result_checksum(key: &Question, answer: &[u8]) -> [u8; 8] {
    (xxh3_64(key) ^ xxh3_64(answer)).to_be_bytes()
}

/// The file appears only once it is whole, so an empty one is known to be damaged.
fn create(folder: &Path) -> Result<()> {
    let cannot = |cause: std::io::Error| {
        Error::io(format!("create the state in `{}`", folder.display()), &cause)
    };
    std::fs::create_dir_all(folder).map_err(cannot)?;
    let file = tempfile::NamedTempFile::new_in(folder).map_err(cannot)?.into_temp_path();
    let setup =
        format!("{SCHEMA} PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT};");
    let made = Connection::open(&file).and_then(|connection| {
        connection.execute_batch(&setup)?;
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
    /// Opens the state, or makes an empty one, and keeps other processes out until it is dropped.
    pub fn open(folder: &Path) -> Result<Store> {
        if !folder.join(FILE).exists() {
            if folder.join(format!("{FILE}-wal")).exists() {
                return Err(damaged(folder, format!("`{FILE}` is missing")));
            }
            create(folder)?;
        }
        let open = || {
            let connection =
                Connection::open_with_flags(folder.join(FILE), OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            // A process that has just been killed may not have let go yet.
            connection.busy_timeout(Duration::from_secs(1))?;
            connection.execute_batch(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_size_limit = 8388608;",
            )?;
            Ok(connection)
        };
        let store = Store {
            connection: open().map_err(|error| describe(folder, error))?,
            folder: folder.into(),
        };
        match (store.pragma("application_id")?, store.pragma("user_version")?) {
            (APPLICATION, FORMAT) => {}
            (APPLICATION, newer) if newer > FORMAT => {
                return Err(Error::new(format!(
                    "the state in `{}` has format {newer}, which is newer than this flowc's \
                     {FORMAT}",
                    folder.display()
                ))
                .hint("it has not been changed; run it with a newer flowc"));
            }
            _ => return Err(damaged(folder, format!("`{FILE}` is not a state of flowc's"))),
        }
        match store.pragma::<String>("quick_check(1)")? {
            verdict if verdict == "ok" => Ok(store),
            verdict => Err(damaged(folder, verdict.replace('\n', " "))),
        }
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
    pub fn block_after(&self, (commit, part): Place) -> Result<Option<(Place, Vec<u8>)>> {
        const SQL: &str = "SELECT commit_number, part, data FROM blocks WHERE (commit_number, \
            part) > (?, ?) ORDER BY 1, 2 LIMIT 1";
        let found: Option<(i64, u32, Vec<u8>)> = self.with(|db| {
            db.prepare_cached(SQL)?
                .query_row((commit.cast_signed(), part), |row| row.try_into())
                .optional()
        })?;
        Ok(found.map(|(commit, part, data)| ((commit.cast_unsigned(), part), data)))
    }

    pub fn put_block(&self, (commit, part): Place, data: &[u8]) -> Result<()> {
        self.with(|db| {
            db.prepare_cached("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?)")?
                .execute((commit.cast_signed(), part, data))
                .map(drop)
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
            _ => Err(damaged(&self.folder, "a Python result fails its checksum")),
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
