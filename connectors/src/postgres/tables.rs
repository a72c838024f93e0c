//! What the system catalog says of the source's tables.

use flowc_runtime::error::{Error, Result};
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::spec::{Collection, Kind};
use flowc_runtime::watch::Attempt;
use serde::Deserialize;

use super::connection::Connection;
use super::{literal, quote};

#[derive(Clone, Deserialize)]
pub struct SourceTable {
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    is_logged: bool,
    is_readable: bool,
    /// Without generated ones, which logical replication does not send.
    pub columns: Vec<SourceColumn>,
    pub generated: Vec<String>,
    pub primary_key: Vec<String>,
    /// The columns that a deletion is sent with.
    pub identity: Vec<String>,
    /// Changes whenever the rows may have changed without the stream saying so: by `ALTER TABLE`,
    /// or by a partition being attached, detached or emptied.
    pub signature: String,
}

#[derive(Clone, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    pub type_oid: u32,
    pub is_nullable: bool,
}

const TABLES: &str = "
    SELECT json_build_object(
        'schema', n.nspname, 'name', c.relname, 'is_partitioned', c.relkind = 'p', 'is_logged', c.relpersistence = 'p',
        'is_readable', has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
        'columns', coalesce(a.columns, '[]'), 'generated', coalesce(a.generated, '{}'), 'primary_key', coalesce(k.primary_key, '{}'),
        'identity', coalesce(CASE c.relreplident WHEN 'f' THEN a.names WHEN 'd' THEN k.immediate_key WHEN 'i' THEN k.chosen END, '{}'),
        'signature', md5(concat(c.oid, c.relreplident, a.versions, (
            SELECT array_agg(p.oid || ':' || p.relfilenode ORDER BY p.oid) FROM pg_class AS p
            WHERE c.relkind = 'p' AND p.oid IN (SELECT relid FROM pg_partition_tree(c.oid))))))
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace,
    LATERAL (
        SELECT json_agg(json_build_object('name', attname, 'type_oid', atttypid::int8, 'is_nullable', NOT attnotnull) ORDER BY attnum)
                FILTER (WHERE attgenerated = '') AS columns,
            array_agg(attname) FILTER (WHERE attgenerated <> '') AS generated,
            array_agg(attname) AS names,
            array_agg(attnum || ':' || xmin || ':' || coalesce((SELECT max(e.xmin::text) FROM pg_enum AS e WHERE enumtypid = atttypid), '') ORDER BY attnum) AS versions
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS a,
    LATERAL (
        SELECT array_agg(attname ORDER BY place) FILTER (WHERE indisprimary) AS primary_key,
            array_agg(attname) FILTER (WHERE indisprimary AND indimmediate) AS immediate_key,
            array_agg(attname) FILTER (WHERE indisreplident) AS chosen
        FROM pg_index, unnest(indkey::int2[]) WITH ORDINALITY AS part (number, place), pg_attribute
        WHERE indrelid = c.oid AND place <= indnkeyatts AND attrelid = c.oid AND attnum = number) AS k
    WHERE c.relkind IN ('r', 'p')";

pub fn path(schema: &str, name: &str) -> String {
    format!("{}.{}", quote(schema), quote(name))
}

/// Every table of the user's that is not a partition, in these schemas or else in all.
pub async fn all(connection: &Connection, schemas: &[String]) -> Attempt<Vec<SourceTable>> {
    let own = "c.relpersistence = 'p' AND NOT c.relispartition AND n.nspname !~ '^pg_|^information_schema$'";
    let mut tables: Vec<SourceTable> =
        connection.records(&format!("{TABLES} AND {own} ORDER BY n.nspname, c.relname")).await?;
    tables.retain(|table| schemas.is_empty() || schemas.contains(&table.schema));
    Ok(tables)
}

/// The table of each binding.
pub async fn bound(
    connection: &Connection,
    bindings: &[CapturedTable],
) -> Attempt<Vec<SourceTable>> {
    let names: Vec<_> = bindings
        .iter()
        .map(|table| format!("({}, {})", literal(&table.schema), literal(&table.name)))
        .collect();
    let found: Vec<SourceTable> = connection
        .records(&format!("{TABLES} AND (n.nspname, c.relname) IN ({})", names.join(", ")))
        .await?;
    let of = |binding: &CapturedTable| {
        found.iter().find(|table| (&table.schema, &table.name) == (&binding.schema, &binding.name)).cloned().ok_or_else(|| {
            Error::new(format!("there is no table {}", path(&binding.schema, &binding.name)))
                .hint("correct the binding's `namespace` and `stream`, whose case matters, or give it `disable: true`")
                .into()
        })
    };
    bindings.iter().map(of).collect()
}

impl SourceTable {
    pub fn path(&self) -> String {
        path(&self.schema, &self.name)
    }

    /// Fails unless the stream can keep `target` equal to this table.
    pub fn check(&self, target: &Collection, user: &str) -> Result<()> {
        let (path, user) = (self.path(), quote(user));
        let key = target
            .key
            .iter()
            .map(|part| &part.field.pointer.0[0])
            .filter(|name| *name != "_meta" && target.kind == Kind::Table);
        let absent =
            key.clone().find(|name| self.columns.iter().all(|column| column.name != **name));
        let (fault, hint) = match (absent, key.clone().find(|name| !self.identity.contains(name))) {
            _ if !self.is_readable => (
                format!("{user} may not read {path}"),
                format!(
                    "run `GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {path} TO {user}`",
                    quote(&self.schema)
                ),
            ),
            _ if !self.is_logged => (
                format!("{path} is unlogged, so its changes cannot be followed"),
                format!("run `ALTER TABLE {path} SET LOGGED`"),
            ),
            (Some(name), _) => (
                format!("{path} has no column `{name}`, which is in the key of `{}`", target.name),
                "write the collection again with `flowc discover`".into(),
            ),
            (_, Some(name)) => (
                format!(
                    "a deletion from {path} would not give `{name}`, which is in the key of `{}`",
                    target.name
                ),
                format!(
                    "key the collection on the primary key, or run `ALTER TABLE {path} REPLICA IDENTITY FULL`"
                ),
            ),
            _ => return Ok(()),
        };
        Err(Error::new(fault).hint(hint))
    }
}
