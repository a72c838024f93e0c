//! What a catalog's SQL may not do: reach files, or go on for ever.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode, Statement, ffi};

use crate::error::{Error, Result};
use crate::run::mutex::lock;

const MAX_VALUE_MIB: i32 = 128;
const MAX_STEPS: u64 = 250_000_000;
/// A limit on time as well as steps, since a step on a huge string is slow.
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_GROWTH_MIB: i64 = 512;
pub const MAX_PREPARATION_MIB: i64 = 64;
const STEPS_PER_CHECK: u16 = 250;

/// An empty database that cannot reach any file.
pub fn open_database() -> Result<Connection> {
    let open = || {
        let mut connection = Connection::open_in_memory()?;
        // `VACUUM INTO` attaches too.
        connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_VALUE_MIB << 20)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
        connection.pragma_update(None, "temp_store", "memory")?;
        connection.authorizer(Some(|context: AuthContext| authorize(&context.action)))?;
        crate::sql::decimal::register(&mut connection)?;
        Ok(connection)
    };
    open().map_err(|error| sql_error(error).at("cannot start SQLite"))
}

pub fn authorize(action: &AuthAction) -> Authorization {
    const FOR_THE_PROCESS: [&str; 5] = [
        "data_store_directory",
        "hard_heap_limit",
        "soft_heap_limit",
        "temp_store",
        "temp_store_directory",
    ];
    // Undoing a read needs the journal.
    if let AuthAction::Pragma { pragma_name, pragma_value: Some(_) } = action
        && pragma_name.eq_ignore_ascii_case("journal_mode")
    {
        return Authorization::Ignore;
    }
    let is_denied = match action {
        AuthAction::Attach { .. } | AuthAction::Detach { .. } => true,
        AuthAction::Function { function_name } => {
            function_name.eq_ignore_ascii_case("load_extension")
        }
        AuthAction::Pragma { pragma_name, .. } => {
            FOR_THE_PROCESS.iter().any(|name| name.eq_ignore_ascii_case(pragma_name))
        }
        _ => false,
    };
    if is_denied { Authorization::Deny } else { Authorization::Allow }
}

pub const NO_FILES: &str =
    "a derivation's SQL cannot reach files, load extensions or end its transaction";

pub fn sql_error(error: rusqlite::Error) -> Error {
    match (error.sqlite_error_code(), error) {
        (Some(ErrorCode::AuthorizationForStatementDenied), _) => Error::new(NO_FILES),
        (Some(ErrorCode::TooBig), _) => {
            Error::new(format!("a value or a row is larger than the limit of {MAX_VALUE_MIB} MiB"))
        }
        (_, rusqlite::Error::SqlInputError { msg, .. }) => Error::new(msg),
        (_, other) => Error::new(other.to_string()),
    }
}

#[derive(Default)]
struct Spent {
    /// How many more times it may spend each limit.
    extra: u32,
    steps: u64,
    time: Duration,
    /// When it was last checked, and how much memory SQLite had at first.
    marks: Option<(Instant, i64)>,
    exceeded: Option<String>,
}

impl Spent {
    fn check(&mut self) -> bool {
        self.steps += u64::from(STEPS_PER_CHECK);
        // Most calls end before a second check, and need not pay for the clock.
        if self.steps > u64::from(STEPS_PER_CHECK) {
            let (now, memory) = (Instant::now(), memory_used());
            let (last, at_first) = self.marks.get_or_insert((now, memory));
            // A long gap is more likely a suspended process.
            self.time += (now - std::mem::replace(last, now)).min(MAX_TIME / 4);
            let times = self.extra.saturating_add(1);
            self.exceeded = match () {
                () if self.steps > MAX_STEPS * u64::from(times) => {
                    Some(format!("{} million steps", MAX_STEPS / 1_000_000))
                }
                () if self.time > MAX_TIME * times => {
                    Some(format!("{} seconds", MAX_TIME.as_secs()))
                }
                () if memory - *at_first > (MAX_GROWTH_MIB << 20) * i64::from(times) => {
                    Some(format!("{MAX_GROWTH_MIB} MiB of memory"))
                }
                () => None,
            };
        }
        self.exceeded.is_some()
    }
}

#[allow(unsafe_code)]
fn memory_used() -> i64 {
    // SAFETY: it takes no arguments, and reads a counter under SQLite's own lock.
    unsafe { ffi::sqlite3_memory_used() }
}

/// Prepares `sql`, unless that takes too much memory. SQLite copies a subquery's expression to each
/// use of it, so a short chain of them can take any amount. The limit is the whole process's meanwhile.
#[allow(unsafe_code)]
pub fn prepare_within_limit<'c>(
    connection: &'c Connection,
    sql: &str,
) -> rusqlite::Result<Statement<'c>> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    // SAFETY: these only set counters, under SQLite's own lock. Setting the hard limit lowers the soft one.
    let limit = |bytes| unsafe {
        (ffi::sqlite3_hard_heap_limit64(bytes), ffi::sqlite3_soft_heap_limit64(0))
    };
    limit(memory_used() + (MAX_PREPARATION_MIB << 20));
    let prepared = connection.prepare(sql);
    limit(0);
    prepared
}

/// Limits the work of one lambda call, or of one migration.
#[derive(Default)]
pub struct Budget(Arc<Mutex<Spent>>);

impl Budget {
    pub fn watch(connection: &mut Connection) -> Result<Budget> {
        let budget = Budget::default();
        let spent = budget.0.clone();
        let check = move || lock(&spent).check();
        connection.progress_handler(STEPS_PER_CHECK.into(), Some(check)).map_err(sql_error)?;
        Ok(budget)
    }

    pub fn renew(&self) {
        self.renew_with(0);
    }

    /// Starts a new budget, with each limit allowed `extra` more times.
    pub fn renew_with(&self, extra: u32) {
        *lock(&self.0) = Spent { extra, ..Spent::default() };
    }

    /// The error, if SQLite was stopped for going past a limit.
    pub fn overrun(&self) -> Option<Error> {
        std::mem::take(&mut *lock(&self.0)).exceeded.map(past_limit)
    }
}

pub fn past_limit(limit: String) -> Error {
    Error::new(format!("the SQL went past the limit of {limit} for one call"))
        .hint("if it has a recursive CTE, make sure that it ends")
}
