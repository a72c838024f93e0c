//! What the system catalog says of the source's tables.

use std::collections::BTreeMap;

use flowc_runtime::error::Error;
use flowc_runtime::run::watch::Attempt;
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::spec::{Collection, Kind};
use serde::Deserialize;

use super::connection::Connection;
use super::{literal, quote};

#[derive(Clone, PartialEq, Deserialize)]
pub struct SourceTable {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    pub is_readable: bool,
    /// The columns, without generated ones, which logical replication does not send.
    pub columns: Vec<SourceColumn>,
    pub generated: Vec<String>,
    pub unique_keys: Vec<UniqueKey>,
    /// The table itself, and its partitions at any depth.
    pub relations: Vec<Relation>,
    /// Changes whenever the rows may have changed without the stream saying so: by `ALTER TABLE`,
    /// by a change to a type, or by a partition being attached, detached or emptied.
    pub signature: String,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// The column's number, which stays the same when it is renamed.
    pub number: i16,
    pub type_oid: u32,
    pub is_nullable: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct UniqueKey {
    pub oid: u32,
    pub is_primary: bool,
    /// False for a `DEFERRABLE` key, which two rows may share within a transaction.
    pub is_immediate: bool,
    pub columns: Vec<String>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Relation {
    pub oid: u32,
    schema: String,
    name: String,
    /// True if the relation holds rows, rather than partitions.
    is_leaf: bool,
    pub is_logged: bool,
    /// True if its replica identity is the whole row.
    pub is_full: bool,
    /// The columns of an old row that the log has.
    pub identity: Vec<String>,
    /// True if its replica identity has a generated column. PostgreSQL 18 then refuses published
    /// updates.
    pub is_blocked: bool,
    /// A token that changes whenever the publication may have left out some changes. `None` unless
    /// it sends every change under this relation's name.
    pub coverage: Option<String>,
}

fn path(schema: &str, name: &str) -> String {
    format!("{}.{}", quote(schema), quote(name))
}

async fn select(
    connection: &Connection,
    publication: &str,
    condition: &str,
) -> Attempt<Vec<SourceTable>> {
    let parts: Vec<_> = include_str!("tables.sql").split("{condition}").collect();
    let head = parts[0].replace("{publication}", &literal(publication));
    // Compiling so large a query takes far longer than running it.
    connection.records(&["SET jit = off;", &head, condition, parts[1]].concat()).await
}

/// Every table of the user's that is not a partition, in these schemas or else in all.
pub async fn all(connection: &Connection, schemas: &[String]) -> Attempt<Vec<SourceTable>> {
    let own = "c.relpersistence = 'p' AND NOT c.relispartition AND n.nspname !~ '^pg_|^information_schema$'";
    let mut tables = select(connection, "", own).await?;
    tables.retain(|table| schemas.is_empty() || schemas.contains(&table.schema));
    Ok(tables)
}

/// The tables that have been added to `publication`.
pub async fn added_to(connection: &Connection, publication: &str) -> Attempt<Vec<SourceTable>> {
    let is_added = "c.oid IN (SELECT prrelid FROM pg_publication_rel WHERE prpubid = (SELECT oid FROM publication))";
    select(connection, publication, is_added).await
}

/// The table of each binding, with what `publication` sends of it.
pub async fn bound(
    connection: &Connection,
    bindings: &[CapturedTable],
    publication: &str,
) -> Attempt<Vec<SourceTable>> {
    let names: Vec<_> = bindings
        .iter()
        .map(|table| format!("({}, {})", literal(&table.schema), literal(&table.name)))
        .collect();
    let found = select(
        connection,
        publication,
        &format!("(n.nspname, c.relname) IN ({})", names.join(", ")),
    )
    .await?;
    let of = |binding: &CapturedTable| {
        let table = found
            .iter()
            .find(|table| (&table.schema, &table.name) == (&binding.schema, &binding.name));
        table.cloned().ok_or_else(|| {
            Error::new(format!("there is no table {}", path(&binding.schema, &binding.name)))
                .hint("correct the binding's `namespace` and `stream`, whose case matters, or give it `disable: true`")
                .into()
        })
    };
    bindings.iter().map(of).collect()
}

/// The field that holds a column, among a table's `columns`. `_meta` is the capture's own.
pub fn field_name<'c>(column: &str, columns: impl Iterator<Item = &'c str> + Clone) -> String {
    let mut name = column.to_owned();
    while column == "_meta" && columns.clone().any(|other| other == name) {
        name.push('_');
    }
    name
}

/// The fields of a collection's key. There are none unless it is a table that is keyed by columns.
pub fn key_fields(target: &Collection) -> Vec<&str> {
    let fields = target.key.iter().map(|part| part.field.pointer.0[0].as_str());
    fields.filter(|name| *name != "_meta" && target.kind == Kind::Table).collect()
}

impl Relation {
    pub fn path(&self) -> String {
        path(&self.schema, &self.name)
    }

    /// Whether its updates and deletes would fail, if they were published.
    pub fn lacks_identity(&self) -> bool {
        self.identity.is_empty() && !self.is_full || self.is_blocked
    }
}

impl SourceTable {
    pub fn path(&self) -> String {
        path(&self.schema, &self.name)
    }

    pub fn field_name(&self, column: &str) -> String {
        field_name(column, self.columns.iter().map(|column| column.name.as_str()))
    }

    /// The column that `field` holds.
    pub fn column(&self, field: &str) -> Option<&SourceColumn> {
        self.columns.iter().find(|column| self.field_name(&column.name) == field)
    }

    pub fn primary_key(&self) -> &[String] {
        self.unique_keys.iter().find(|key| key.is_primary).map_or(&[], |key| &key.columns)
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|relation| relation.is_leaf)
    }

    /// Whether a partition that is made later would have no replica identity.
    pub fn has_keyless_partitions(&self) -> bool {
        self.is_partitioned
            && !self.unique_keys.iter().any(|key| key.is_primary && key.is_immediate)
    }

    /// The relations under whose names the publication sends all its changes, each with its
    /// coverage. `None` if it leaves some out.
    pub fn coverage(&self) -> Option<BTreeMap<u32, String>> {
        let covered = |relation: &Relation| Some((relation.oid, relation.coverage.clone()?));
        match self.relations.iter().filter(|relation| relation.oid == self.oid).find_map(covered) {
            Some(whole) => Some([whole].into()),
            None => self.leaves().map(covered).collect(),
        }
    }

    /// The constraints that keep two rows from having one key in `target`.
    pub fn constraints_on(&self, target: &Collection) -> Vec<&UniqueKey> {
        let key: Vec<_> =
            key_fields(target).into_iter().filter_map(|field| self.column(field)).collect();
        let is_in_key =
            |name: &String| key.iter().any(|column| column.name == *name && !column.is_nullable);
        self.unique_keys.iter().filter(|unique| unique.columns.iter().all(is_in_key)).collect()
    }
}
