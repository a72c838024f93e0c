//! A catalog's captures and materializations, reduced to what running them needs.
//!
//! Invariant: nothing here is secret, since a binary carries it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::schema::Schema;
use crate::spec::Field;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tasks {
    pub captures: Vec<Capture>,
    pub materializations: Vec<Materialization>,
    /// What `--to` writes.
    pub default_tables: Vec<DestinationTable>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task<Binding> {
    pub name: String,
    /// What the task connects to, or why flowc cannot run it. The error matters only to a run that
    /// needs the task.
    pub endpoint: Result<Endpoint>,
    pub bindings: Vec<Binding>,
    /// The warnings to print when a run uses the task, such as the settings that flowc ignores.
    pub warnings: Vec<String>,
}

pub type Capture = Task<CapturedTable>;
pub type Materialization = Task<DestinationTable>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Connector {
    ClickHouse,
    Postgres,
    Snowflake,
    Sqlite,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub connector: Connector,
    /// The parts of the connector's `config` that are known not to be secret.
    pub config: Value,
    pub overrides: Overrides,
}

/// What `flowc.toml` says of a task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overrides {
    pub slot: Option<String>,
    pub url: Option<String>,
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturedTable {
    pub schema: String,
    pub name: String,
    pub collection: String,
    /// Only changes are captured, and not the rows that are already there.
    pub skips_snapshot: bool,
    /// The table is read again when this changes.
    pub backfill: u32,
    /// The write schema and the salt, if the schema redacts.
    pub redaction: Option<(Schema, Vec<u8>)>,
    /// The columns that results depend on, each with what reads it.
    pub readers: BTreeMap<String, ColumnReader>,
    /// The condition that a row of a snapshot has to meet.
    #[serde(default)]
    pub filter: Option<String>,
    /// The capture sets these as it starts, from its `config` and its checkpoint.
    #[serde(skip)]
    pub forms: Forms,
}

/// How a capture writes what Estuary's has settings for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forms {
    /// What `_meta.source.tag` is.
    pub tag: Option<String>,
    pub dates_as_times: bool,
    pub times_as_microseconds: bool,
    /// An array is an object of `dimensions` and `elements`.
    pub arrays_with_dimensions: bool,
    /// The state has addresses, intervals and the like as PostgreSQL writes them, and not as Estuary does.
    pub is_postgres_text: bool,
}

/// What depends on a captured column.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ColumnReader {
    /// The derivation or the materialization.
    pub name: String,
    pub dependence: Dependence,
}

/// How much a result depends on a column, from the most to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dependence {
    /// A transform names it and the schema declares it, so the table must have it.
    Required,
    /// A transform may use it, so it must not go away.
    Used,
    /// A destination copies it. It may be dropped, but under another name its values would be lost.
    Copied,
}

/// A destination's table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DestinationTable {
    pub schema: Option<String>,
    pub name: String,
    /// The collection that the user bound to it.
    pub collection: String,
    /// The derivation that gives its rows: that collection, or an internal one that reads it.
    pub feed: String,
    /// True if the table lists changes, rather than the present rows.
    pub is_delta: bool,
    /// True if the table may be dropped and made again when its columns change too much.
    pub may_recreate: bool,
    /// The table is written again when this changes.
    pub backfill: u32,
    pub after_create: Option<String>,
    /// ClickHouse's `partition_by`.
    #[serde(default)]
    pub partition_by: Option<String>,
    /// The columns of Snowflake's `clustering`.
    #[serde(default)]
    pub cluster_by: Vec<String>,
    pub columns: Vec<Column>,
    /// The warnings to print when a run writes the table.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub content: Content,
    pub kind: ColumnKind,
    pub is_key: bool,
    pub is_nullable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Field(Field),
    /// The time in the document's UUID, or else when it was written.
    PublishedAt,
    /// `c`, `u` or `d`.
    Operation,
    /// Rises with each commit.
    Version,
}

/// What a column holds. Each destination has its own type for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ColumnKind {
    Boolean,
    Integer,
    /// An integer that may not fit in 64 bits.
    WideInteger,
    Float,
    Decimal,
    Text,
    Date,
    DateTime,
    Time,
    /// A time of day whose offset matters.
    TimeWithZone,
    Duration,
    IpAddress,
    MacAddress,
    MacAddress8,
    Json,
    Uuid,
    /// Its cell is base64.
    Binary,
    Jsonb,
}

impl ColumnKind {
    /// The kind that such a column has in a table of the first release.
    pub fn in_first_release(self) -> ColumnKind {
        match self {
            ColumnKind::Uuid | ColumnKind::Binary => ColumnKind::Text,
            ColumnKind::Jsonb => ColumnKind::Json,
            same => same,
        }
    }
}

impl DestinationTable {
    pub fn key(&self) -> impl Iterator<Item = &Column> {
        self.columns.iter().filter(|column| column.is_key)
    }
}

/// The environment variable that has the secret of a task, or the secret with this name.
pub fn secret_variable(name: &str) -> String {
    format!(
        "FLOWC_SECRET_{}",
        name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    )
}
