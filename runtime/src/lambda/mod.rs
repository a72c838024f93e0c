//! Runs a derivation's lambdas on SQLite, one source document at a time.

pub(crate) mod calls;
pub(crate) mod log;
pub mod module;
pub mod sandbox;
pub mod view;
mod virtual_rows;

use std::sync::Arc;

use base64::prelude::*;
use rusqlite::types::{Null, ValueRef};
use rusqlite::{Connection, Statement as Prepared};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::json::{self, MAX_DEPTH};
use crate::lambda::sandbox::{Budget, open_database, past_limit, sql_error};
use crate::semantics::clock;
use crate::spec::{Coercion, Derivation, Parameter, RowShape, Statement};

/// The most that one call of a lambda may publish.
const MAX_DOCUMENTS: usize = 1_000_000;
const MAX_PUBLISHED_MIB: usize = 256;

/// Runs one migration, discarding any rows.
pub fn migrate(connection: &Connection, sql: &str) -> rusqlite::Result<()> {
    use rusqlite::fallible_iterator::FallibleIterator;
    let mut batch = rusqlite::Batch::new(connection, sql);
    while let Some(mut statement) = batch.next()? {
        let mut rows = statement.raw_query();
        while rows.next()?.is_some() {}
    }
    Ok(())
}

const SCHEMAS: [&str; 2] = ["main", "temp"];

/// Goes by way of a second connection, since a sandboxed one may not open an image.
fn restore(connection: &mut Connection, schema: &str, image: &[u8]) -> rusqlite::Result<()> {
    let mut saved = Connection::open_in_memory()?;
    saved.deserialize_read_exact("main", image, image.len(), true)?;
    rusqlite::backup::Backup::new_with_names(&saved, "main", connection, schema)?.step(-1).map(drop)
}

type Lambdas<'c> = Vec<Vec<Prepared<'c>>>;

self_cell::self_cell!(
    struct Migrated {
        owner: Connection,
        #[not_covariant]
        dependent: Lambdas,
    }
);

fn prepare(connection: Connection, derivation: &Derivation) -> Result<Migrated> {
    let prepared = Migrated::try_new(connection, |connection| {
        let lambdas = derivation.transforms.iter().map(|transform| {
            transform
                .statements
                .iter()
                .map(|statement| connection.prepare(&statement.sql))
                .collect()
        });
        lambdas.collect::<rusqlite::Result<_>>()
    });
    prepared.map_err(sql_error)
}

/// A derivation's database, with its statements prepared.
pub struct Database {
    migrated: Migrated,
    budget: Budget,
    /// True if a read that fails is rolled back.
    undoes_failures: bool,
    /// True if one transaction holds all the reads.
    has_transaction: bool,
}

/// A document that a lambda gave, not yet validated.
pub struct Published {
    pub document: Value,
    pub statement: usize,
    pub row: u64,
}

impl Database {
    /// Opens the database with the tables of an [`image`](Database::image), or as the migrations
    /// make them if that is empty.
    pub fn new(derivation: &Derivation, undoes_failures: bool, image: &[&[u8]]) -> Result<Self> {
        // Nothing here outlives the run, so one transaction serves for all of it. But `OR ROLLBACK`
        // would undo all of that, so reads that may be undone are each a transaction, unless that
        // would enforce a deferred foreign key.
        let defers =
            derivation.migrations.iter().any(|sql| sql.to_ascii_lowercase().contains("deferred"));
        let has_transaction = !undoes_failures || defers;
        // The compiler has seen that the migrations end.
        let mut connection =
            if derivation.view.is_some() { view::open_database()? } else { open_database()? };
        derivation
            .migrations
            .iter()
            .try_for_each(|sql| migrate(&connection, sql))
            .map_err(sql_error)?;
        for (schema, bytes) in SCHEMAS.into_iter().zip(image) {
            restore(&mut connection, schema, bytes).map_err(sql_error)?;
        }
        let budget = Budget::watch(&mut connection)?;
        has_transaction
            .then(|| connection.execute_batch("BEGIN"))
            .transpose()
            .map_err(sql_error)?;
        Ok(Database {
            migrated: prepare(connection, derivation)?,
            budget,
            undoes_failures,
            has_transaction,
        })
    }

    /// Serializes each of the database's schemas, and returns the database with them.
    pub fn image(self, derivation: &Derivation) -> Result<(Vec<Arc<[u8]>>, Self)> {
        self.budget.renew();
        let mut connection = self.migrated.into_owner();
        let temporary = connection.prepare("SELECT 1 FROM temp.sqlite_schema");
        let has_temporary = temporary.and_then(|mut any| any.exists([])).map_err(sql_error)?;
        let schemas = SCHEMAS.into_iter().take(1 + usize::from(has_temporary));
        let image =
            schemas.map(|schema| connection.serialize(schema).map(|bytes| Arc::from(&*bytes)));
        let image = image.collect::<Result<_, _>>().map_err(sql_error)?;
        Ok((image, Database { migrated: prepare(connection, derivation)?, ..self }))
    }

    /// Does `work` and gives its outcome. Fails only if that failed and could not be undone.
    pub fn atomically<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        if !self.undoes_failures {
            return Ok(work(self));
        }
        self.control("SAVEPOINT one_document")?;
        let outcome = work(self);
        match (&outcome, self.migrated.borrow_owner().is_autocommit()) {
            (Err(error), true) if self.has_transaction => return Err(error.clone()),
            (Err(_), true) => return Ok(outcome),
            (Err(_), false) => self.control("ROLLBACK TO one_document")?,
            (Ok(_), _) => {}
        }
        self.control("RELEASE one_document").map(|()| outcome)
    }

    fn control(&self, sql: &str) -> Result<()> {
        self.budget.renew();
        let statement = self.migrated.borrow_owner().prepare_cached(sql);
        statement.and_then(|mut statement| statement.execute([])).map(drop).map_err(sql_error)
    }

    /// Runs a statement of flowc's own, and gives `take` each row that it returns.
    pub fn execute(
        &self,
        sql: &str,
        parameters: &[ValueRef],
        mut take: impl FnMut(&[ValueRef]),
    ) -> Result<()> {
        self.budget.renew_with(u32::MAX);
        let mut run = || {
            let mut statement = self.migrated.borrow_owner().prepare_cached(sql)?;
            let width = statement.column_count();
            let mut rows = statement.query(rusqlite::params_from_iter(parameters))?;
            while let Some(row) = rows.next()? {
                take(
                    &(0..width)
                        .map(|place| row.get_ref(place))
                        .collect::<rusqlite::Result<Vec<_>>>()?,
                );
            }
            Ok(())
        };
        run().map_err(sql_error)
    }

    /// Runs the lambda of `derivation`'s `transform` on one document.
    pub fn run(
        &mut self,
        derivation: &Derivation,
        transform: usize,
        document: &Value,
    ) -> Result<Vec<Published>> {
        self.budget.renew();
        let mut call = Call::default();
        let outcome = self.migrated.with_dependent_mut(|_, lambdas| {
            let statements =
                derivation.transforms[transform].statements.iter().zip(&mut lambdas[transform]);
            statements.enumerate().try_for_each(|(index, (statement, prepared))| {
                call.execute(index, statement, prepared, document)
            })
        });
        outcome.map(|()| call.published).map_err(|error| self.budget.overrun().unwrap_or(error))
    }
}

/// What one call of a lambda has published so far.
#[derive(Default)]
struct Call {
    published: Vec<Published>,
    bytes: usize,
}

impl Call {
    fn execute(
        &mut self,
        index: usize,
        statement: &Statement,
        prepared: &mut Prepared,
        source: &Value,
    ) -> Result<()> {
        for (number, parameter) in (1..).zip(&statement.parameters) {
            bind(prepared, number, parameter, source)?;
        }
        let (first, mut rows) = (self.published.len(), prepared.raw_query());
        while let Some(row) = rows.next().map_err(sql_error)? {
            let mut column = |place, depth| {
                let value = row.get_ref(place).map_err(sql_error)?;
                self.bytes += size_of::<Value>() + value.as_bytes().map_or(0, <[u8]>::len);
                to_json(value, depth)
            };
            let document = match &statement.shape {
                RowShape::Document => column(0, MAX_DEPTH)?,
                RowShape::Properties(names) => {
                    let members = names.iter().enumerate();
                    members
                        .map(|(place, name)| Ok((name.clone(), column(place, MAX_DEPTH - 1)?)))
                        .collect::<Result<_>>()?
                }
            };
            let row = (self.published.len() - first) as u64;
            self.published.push(Published { document, statement: index, row });
            if self.published.len() > MAX_DOCUMENTS || self.bytes > MAX_PUBLISHED_MIB << 20 {
                return Err(past_limit(format!(
                    "{MAX_DOCUMENTS} documents or {MAX_PUBLISHED_MIB} MiB"
                )));
            }
        }
        Ok(())
    }
}

fn bind(
    prepared: &mut Prepared,
    index: usize,
    parameter: &Parameter,
    document: &Value,
) -> Result<()> {
    let (value, coercion, pointer) = match parameter {
        Parameter::Field(field, coercion) => (field.get(document), *coercion, &field.pointer),
        Parameter::Constant(value) => (value, Coercion::None, &json::Pointer::default()),
        Parameter::PublishedAt => {
            let time = clock::published_at(document).map(clock::to_rfc3339);
            return prepared.raw_bind_parameter(index, time).map_err(sql_error);
        }
    };
    let bound = match value {
        Value::Null => prepared.raw_bind_parameter(index, Null),
        Value::Bool(truth) => prepared.raw_bind_parameter(index, truth),
        Value::Number(number) if json::number::integer(number).is_none() => {
            prepared.raw_bind_parameter(index, number.as_f64())
        }
        Value::Number(number) => {
            let integer = number
                .as_i64()
                .ok_or_else(|| Error::new(too_large(number)).at(format!("`{pointer}`")))?;
            prepared.raw_bind_parameter(index, integer)
        }
        Value::String(text) => {
            if coercion == Coercion::Integer
                && let Ok(integer) = text.parse::<i64>()
            {
                prepared.raw_bind_parameter(index, integer)
            } else if coercion == Coercion::Real
                && let Ok(real) = text.parse::<f64>()
            {
                prepared.raw_bind_parameter(index, real)
            } else if coercion == Coercion::Base64
                && let Ok(bytes) = BASE64_STANDARD.decode(text)
            {
                prepared.raw_bind_parameter(index, bytes)
            } else {
                prepared.raw_bind_parameter(index, text)
            }
        }
        nested => prepared.raw_bind_parameter(index, ValueRef::Text(&json::to_text(nested))),
    };
    bound.map_err(sql_error)
}

pub fn too_large(integer: impl std::fmt::Display) -> String {
    format!("{integer} is too large for an SQLite integer")
}

pub const NOT_UTF8: &str = "the lambda gave text that is not UTF-8";

/// The JSON that a column's value is published as. It may nest `depth` levels.
pub fn to_json(value: ValueRef, depth: usize) -> Result<Value> {
    Ok(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => integer.into(),
        ValueRef::Real(real) if real.is_finite() => real.into(),
        ValueRef::Real(infinite) => infinite.to_string().into(),
        ValueRef::Blob(bytes) => BASE64_STANDARD.encode(bytes).into(),
        ValueRef::Text(bytes) => {
            let text = std::str::from_utf8(bytes).map_err(|_| Error::new(NOT_UTF8))?;
            let is_bracketed = matches!(bytes, [b'{', .., b'}'] | [b'[', .., b']']);
            let nested = is_bracketed.then(|| nested_json(bytes, depth)).transpose()?;
            nested.flatten().unwrap_or_else(|| text.into())
        }
    })
}

/// The value of `text`, if it is JSON. Fails if it nests more than `depth` levels.
pub fn nested_json(text: &[u8], depth: usize) -> Result<Option<Value>> {
    let is_too_deep = match json::parse(text) {
        Ok(value) if json::depth(&value) <= depth => return Ok(Some(value)),
        Ok(_) => true,
        // Skipping a value has no limit on its depth.
        Err(error) => {
            error.to_string().starts_with("recursion limit")
                && serde_json::from_slice::<IgnoredAny>(text).is_ok()
        }
    };
    let message =
        format!("the published document is nested deeper than the limit of {MAX_DEPTH} levels");
    if is_too_deep {
        Err(Error::new(message)
            .hint("publish the deep part as text, with a prefix so that it is not read as JSON"))
    } else {
        Ok(None)
    }
}
