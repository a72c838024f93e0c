//! What each destination makes of names, and the tables that it would refuse.

use std::collections::BTreeMap;

use flowc_runtime::output::materialize::VERSION;
use flowc_runtime::spec::task::{Connector, DestinationTable};

use crate::diagnostic::Diagnostic;

const POSTGRES_NAME_BYTES: usize = 63;

/// Normalises a name, so that two names are equal here if the destination treats them as the same.
pub fn name_form(connector: Connector, name: &str) -> String {
    match connector {
        Connector::Postgres => name[..name.floor_char_boundary(POSTGRES_NAME_BYTES)].into(),
        Connector::ClickHouse => name.into(),
        Connector::Snowflake if name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_') => {
            name.into()
        }
        Connector::Snowflake | Connector::Sqlite => name.to_ascii_uppercase(),
    }
}

/// Fails if the destination cannot have a table with these columns.
pub fn check_columns(connector: Connector, table: &DestinationTable) -> Result<(), Diagnostic> {
    let (most, reserved): (_, &[_]) = match connector {
        Connector::Postgres => (1600, &["cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"]),
        Connector::ClickHouse if !table.is_delta => (usize::MAX, &[VERSION, "flowc_deleted"]),
        Connector::Sqlite => (2000, &[]),
        _ => (usize::MAX, &[]),
    };
    let refusal = |why: String| Diagnostic::error(format!("the table `{}` {why}", table.name));
    let rename = "give the field another name under the collection's `projections`, or list it under `fields.exclude`";
    if table.columns.len() > most {
        let why =
            format!("would have {} columns, and its database allows {most}", table.columns.len());
        return Err(refusal(why)
            .help("select fewer, with `fields.recommended: false` and `fields.require`"));
    }
    let has_column = |name: &&String| {
        table
            .columns
            .iter()
            .any(|column| name_form(connector, &column.name) == name_form(connector, name))
    };
    if let Some(name) = table.cluster_by.iter().find(|name| !has_column(name)) {
        return Err(refusal(format!("has no column `{name}` to be clustered by"))
            .help("name columns of the table in `clustering.fields`"));
    }
    let mut taken = BTreeMap::new();
    for name in table.columns.iter().map(|column| column.name.as_str()) {
        if reserved.contains(&name) {
            return Err(refusal(format!(
                "cannot have a column `{name}`, since that name is reserved"
            ))
            .help(rename));
        } else if let Some(other) = taken.insert(name_form(connector, name), name) {
            let cause = if connector == Connector::Postgres && other != name {
                ", since PostgreSQL cuts a name to 63 bytes"
            } else {
                ""
            };
            return Err(refusal(format!(
                "would have one column for both `{other}` and `{name}`{cause}"
            ))
            .help(rename));
        }
    }
    Ok(())
}
