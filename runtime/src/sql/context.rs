//! What expressions work in: an arena for one row's values, and SQLite for scalar calls.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::sync::{Arc, LazyLock};

use bumpalo::Bump;
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::{Failure, Outcome, Value};
use crate::error::Error;
use crate::json::text::Gaps;
use crate::lambda::sandbox::{open_database, sql_error};
use crate::spec::Pipeline;

pub struct Context {
    pub(super) pipeline: Arc<Pipeline>,
    pub(crate) arena: Bump,
    scratch: Cell<Vec<u8>>,
    /// The gaps last found, and the addresses of the object and labels that they are for.
    pub(super) gaps: RefCell<((usize, usize, usize), Gaps)>,
    sqlite: OnceCell<Connection>,
}

impl Context {
    pub fn new(pipeline: Arc<Pipeline>) -> Self {
        Context {
            pipeline,
            arena: Bump::new(),
            scratch: Cell::default(),
            gaps: RefCell::default(),
            sqlite: OnceCell::new(),
        }
    }

    /// Frees the values of the row just done.
    #[inline]
    pub fn reset(&mut self) {
        self.arena.reset();
        self.gaps.get_mut().0 = Default::default();
    }

    #[inline]
    pub fn copy(&self, bytes: &[u8]) -> &[u8] {
        self.arena.alloc_slice_copy(bytes)
    }

    #[inline]
    pub(crate) fn keep_text<'a>(&'a self, text: Cow<'a, [u8]>) -> &'a [u8] {
        match text {
            Cow::Borrowed(text) => text,
            Cow::Owned(text) => self.copy(&text),
        }
    }

    /// The bytes that `write` appends, and what it returns.
    #[inline]
    pub fn build_with<T>(&self, write: impl FnOnce(&mut Vec<u8>) -> T) -> (&[u8], T) {
        let mut buffer = self.scratch.take();
        buffer.clear();
        let result = write(&mut buffer);
        let bytes = self.copy(&buffer);
        self.scratch.set(buffer);
        (bytes, result)
    }

    #[inline]
    pub fn build(&self, write: impl FnOnce(&mut Vec<u8>)) -> &[u8] {
        self.build_with(write).0
    }

    #[cold]
    pub fn fail(&self, error: Error) -> Failure<'_> {
        Failure(self.arena.alloc_str(&error.to_report()))
    }

    /// Calls one of SQLite's functions.
    pub fn call<'a>(&'a self, function: &str, arguments: &[Value<'a>]) -> Outcome<'a> {
        let call = format!("\"{function}\"({})", placeholders(arguments));
        let is_json = function.starts_with("json") || function.starts_with("->");
        let sql = if is_json {
            format!("SELECT {call}, subtype({call})")
        } else {
            format!("SELECT {call}, 0")
        };
        let rows = self.query(&sql, arguments)?;
        Ok(rows.first().map_or(Value::Null, |row| with_subtype(row[0], row[1])))
    }

    /// The value of a statement that cannot fail, such as a cast.
    #[cold]
    pub(super) fn evaluate<'a>(&'a self, sql: &str, arguments: &[Value<'a>]) -> Value<'a> {
        self.query(sql, arguments).expect("SQLite converts any value")[0][0]
    }

    pub(super) fn query<'a>(
        &'a self,
        sql: &str,
        arguments: &[Value<'a>],
    ) -> Outcome<'a, Vec<&'a [Value<'a>]>> {
        let connection = self.connection()?;
        let run = || {
            let mut statement = connection.prepare_cached(sql)?;
            for (index, argument) in arguments.iter().enumerate() {
                statement.raw_bind_parameter(index + 1, ValueRef::from(*argument))?;
            }
            let width = statement.column_count();
            let (mut rows, mut results) = (statement.raw_query(), Vec::new());
            while let Some(row) = rows.next()? {
                results.push(&*self.arena.alloc_slice_try_fill_with(width, |index| {
                    row.get_ref(index).map(|v| self.keep(v))
                })?);
            }
            Ok(results)
        };
        run().map_err(|error| self.fail(sql_error(error)))
    }

    fn connection(&self) -> Outcome<'_, &Connection> {
        if let Some(connection) = self.sqlite.get() {
            return Ok(connection);
        }
        let connection = open_database().map_err(|error| self.fail(error))?;
        connection.set_prepared_statement_cache_capacity(256);
        // Only a column applies an affinity.
        connection
            .execute_batch("CREATE TABLE stored (value NUMERIC)")
            .map_err(|error| self.fail(sql_error(error)))?;
        Ok(self.sqlite.get_or_init(|| connection))
    }

    pub(super) fn keep(&self, value: ValueRef) -> Value<'_> {
        match value {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(integer) => Value::Integer(integer),
            ValueRef::Real(real) => Value::Real(real),
            ValueRef::Text(text) => Value::Text(self.copy(text)),
            ValueRef::Blob(blob) => Value::Blob(self.copy(blob)),
        }
    }

    /// Calls a date function whose time comes from the data. Should that be the word `now`, it
    /// means the start of the run, so that taking the row back computes the same value.
    pub fn call_with_time<'a>(
        &'a self,
        function: &str,
        time: usize,
        arguments: &[Value<'a>],
    ) -> Outcome<'a> {
        static STARTED: LazyLock<String> = LazyLock::new(|| {
            crate::semantics::clock::to_rfc3339(
                (time::UtcDateTime::now().unix_timestamp_nanos() / 100) as i64,
            )
        });
        let is_now = |value: &Value| {
            let word = value
                .bytes()
                .and_then(|bytes| bytes.split(|byte| *byte == 0).next())
                .unwrap_or_default();
            ["now", "subsec", "subsecond"]
                .iter()
                .any(|now| word.eq_ignore_ascii_case(now.as_bytes()))
        };
        let mut arguments = arguments.to_vec();
        let times = if function == "timediff" { 2 } else { 1 };
        for argument in
            arguments.iter_mut().skip(time).take(times).filter(|argument| is_now(argument))
        {
            *argument = Value::Text(STARTED.as_bytes());
        }
        self.call(function, &arguments)
    }
}

/// Binding drops the JSON subtype, and `json` puts it back.
pub(super) fn placeholders(arguments: &[Value]) -> String {
    let placeholder = |(number, argument): (usize, &Value)| match argument {
        Value::Json(_) => format!("json(?{number})"),
        _ => format!("?{number}"),
    };
    (1..).zip(arguments).map(placeholder).collect::<Vec<_>>().join(",")
}

pub(super) fn with_subtype<'a>(value: Value<'a>, subtype: Value) -> Value<'a> {
    match value {
        Value::Text(text) if subtype == Value::Integer(b'J'.into()) => Value::Json(text),
        _ => value,
    }
}

impl<'a> From<Value<'a>> for ValueRef<'a> {
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::Null => ValueRef::Null,
            Value::Integer(integer) => ValueRef::Integer(integer),
            Value::Real(real) => ValueRef::Real(real),
            Value::Text(text) | Value::Json(text) => ValueRef::Text(text),
            Value::Blob(blob) => ValueRef::Blob(blob),
        }
    }
}

impl<'a> From<ValueRef<'a>> for Value<'a> {
    fn from(value: ValueRef<'a>) -> Self {
        match value {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(integer) => Value::Integer(integer),
            ValueRef::Real(real) => Value::Real(real),
            ValueRef::Text(text) => Value::Text(text),
            ValueRef::Blob(blob) => Value::Blob(blob),
        }
    }
}
