//! Writes the collection that a table is captured into.

use std::path::Path;

use flowc_runtime::error::{Error, Result, tell};
use flowc_runtime::json::Pointer;
use flowc_runtime::run::watch::Failure;
use flowc_runtime::spec::task::{Capture, Forms};
use serde_json::{Map, Value, json};

use super::connection::Connection;
use super::tables::{self, SourceTable};
use super::types::Types;
use crate::servers::config::DiscoveryFilters;
use crate::servers::{Login, wait};

pub struct Discovered {
    pub schema: String,
    pub table: String,
    pub spec: Value,
}

/// The capture's tables or, if it has no bindings, all that the database has.
pub fn discover(task: &Capture, catalog: &Path) -> Result<Vec<Discovered>> {
    let login = Login::of(task, "captures", Some(catalog))?;
    let found = wait(async {
        let connection = Connection::open(&login).await?;
        let tables = match task.bindings.is_empty() {
            true => tables::all(&connection, &login.config.discover_schemas).await?,
            false => tables::bound(&connection, &task.bindings, "").await?,
        };
        Ok((tables, Types::load(&connection).await?))
    });
    let (mut tables, types) = found.map_err(|failure| match failure {
        Failure::Transient(cause) => Error::new(cause),
        Failure::Final(error) => error,
    })?;
    tables.retain(|table| !["flow_watermarks", "flowc_checkpoints"].contains(&table.name.as_str()));
    tables.retain(|table| {
        !task.bindings.is_empty() || is_chosen(table, &login.config.discovery_filters)
    });
    Ok(tables
        .into_iter()
        .map(|table| Discovered {
            spec: spec(&table, &types, &login.config.forms),
            schema: table.schema,
            table: table.name,
        })
        .collect())
}

fn is_chosen(table: &SourceTable, filters: &DiscoveryFilters) -> bool {
    let matches = |pattern: &String| {
        let name = if pattern.contains('.') {
            &format!("{}.{}", table.schema, table.name)
        } else {
            &table.name
        };
        wildmatch::WildMatch::new(pattern).matches(name)
    };
    (filters.include_schemas.is_empty() || filters.include_schemas.contains(&table.schema))
        && !filters.exclude_schemas.contains(&table.schema)
        && (filters.table_patterns.is_empty() || filters.table_patterns.iter().any(matches))
}

fn spec(table: &SourceTable, types: &Types, forms: &Forms) -> Value {
    if !table.generated.is_empty() {
        tell(format_args!(
            "warning: {} has generated columns, which cannot be captured: {}",
            table.path(),
            table.generated.join(", ")
        ));
    }
    super::checks::meta_column_note(table)
        .into_iter()
        .for_each(|note| tell(format_args!("warning: {note}")));
    let primary_key: Vec<_> =
        table.primary_key().iter().map(|name| table.field_name(name)).collect();
    let columns = table.columns.iter().map(|column| {
        let schema = types.kind(column.type_oid).schema(
            table.primary_key().contains(&column.name),
            column.is_nullable,
            forms,
        );
        (table.field_name(&column.name), schema)
    });
    let key: Vec<_> = match primary_key.is_empty() {
        true => (0..3).map(|part| format!("/_meta/source/loc/{part}")).collect(),
        false => primary_key.iter().map(|name| Pointer::of(&[name]).to_string()).collect(),
    };
    let source = json!({
        "type": "object",
        "required": ["schema", "table", "loc"],
        "properties": {
            "schema": {"type": "string"},
            "table": {"type": "string"},
            "loc": {"type": "array", "items": {"type": "integer"}, "minItems": 3, "maxItems": 3},
            "snapshot": {"type": "boolean"},
            "tag": {"type": "string"},
            "ts_ms": {"type": "integer"},
            "txid": {"type": "integer"},
        },
    });
    let meta = json!({
        "type": "object",
        "required": ["op", "source"],
        "reduce": {"strategy": "merge"},
        "properties": {
            "op": {"enum": ["c", "d", "u"]},
            "source": source,
            "before": {"$ref": "#/$defs/row", "reduce": {"strategy": "firstWriteWins"}},
        },
    });
    let changes = json!({
        "required": ["_meta"],
        "properties": {"_meta": meta},
        "if": {"properties": {"_meta": {"properties": {"op": {"const": "d"}}}}},
        "then": {"reduce": {"strategy": "merge", "delete": true}},
        "else": {"reduce": {"strategy": "merge"}},
    });
    let row = json!({"type": "object", "required": primary_key, "properties": columns.collect::<Map<_, _>>()});
    json!({"key": key, "schema": {"$defs": {"row": row}, "allOf": [changes, {"$ref": "#/$defs/row"}]}})
}
