//! What a destination remembers of each table, in a table of its own.
//!
//! A checkpoint has a digest of the rows, and so says what the table holds whatever catalog, state
//! or flowc wrote it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Database, Row};
use crate::error::Error;
use crate::run::watch::Attempt;
use crate::spec::task::{Column, ColumnKind, Content, DestinationTable};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub collection: String,
    /// `None` while the table is being made.
    pub layout: Option<Layout>,
    pub digest: u64,
    pub commit: u64,
    /// Rises with each write, and is about the time in microseconds.
    pub version: u64,
}

/// A table's columns, with those that the catalog no longer selects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub is_delta: bool,
    columns: BTreeMap<String, Declared>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Declared {
    kind: ColumnKind,
    is_key: bool,
    is_nullable: bool,
}

impl Layout {
    pub fn of(table: &DestinationTable) -> Layout {
        let declared = |Column { name, kind, is_key, is_nullable, .. }: Column| {
            (name, Declared { kind, is_key, is_nullable })
        };
        Layout {
            is_delta: table.is_delta,
            columns: table.columns.iter().cloned().map(declared).collect(),
        }
    }

    /// The columns of `table` with the kinds that the first release gave them here, if it did.
    pub fn columns_as_made(&self, table: &DestinationTable) -> Option<Vec<Column>> {
        let older = |column: &Column| {
            let kind = self.columns.get(&column.name)?.kind;
            (kind != column.kind && kind == column.kind.in_first_release()).then_some(kind)
        };
        let as_made = |column: &Column| Column {
            kind: older(column).unwrap_or(column.kind),
            ..column.clone()
        };
        table.columns.iter().find_map(older).map(|_| table.columns.iter().map(as_made).collect())
    }

    /// Makes room for `table`'s rows, and gives the columns to add. Fails with why adding will not do.
    pub fn extend(&mut self, table: &DestinationTable) -> Result<Vec<Column>, String> {
        let wanted = Layout::of(table);
        if wanted.is_delta != self.is_delta {
            return Err("`delta_updates` has changed".into());
        }
        for (name, had) in &self.columns {
            let fits = |new: &Declared| {
                (new.kind, new.is_key) == (had.kind, had.is_key)
                    && had.is_nullable >= new.is_nullable
            };
            if !wanted.columns.get(name).map_or(had.is_nullable && !had.is_key, fits) {
                return Err(format!("the column `{name}` has changed"));
            }
        }
        let added = table.columns.iter().filter(|column| !self.columns.contains_key(&column.name));
        let added: Vec<_> =
            added.map(|column| Column { is_nullable: true, ..column.clone() }).collect();
        if added.iter().any(|column| column.is_key) {
            return Err("its key has changed".into());
        }
        self.columns.extend(
            Layout::of(&DestinationTable { columns: added.clone(), ..DestinationTable::default() })
                .columns,
        );
        Ok(added)
    }
}

fn table() -> DestinationTable {
    let column = |name: &str, is_key| Column {
        name: name.into(),
        content: Content::Version,
        kind: ColumnKind::Text,
        is_key,
        is_nullable: false,
    };
    DestinationTable {
        name: "flowc_checkpoints".into(),
        columns: vec![column("name", true), column("checkpoint", false)],
        ..DestinationTable::default()
    }
}

pub fn exist(database: &mut dyn Database) -> Attempt<bool> {
    match database.is_marked(&table())? {
        Some(false) => Err(Error::new("flowc did not create the table `flowc_checkpoints`")
            .hint("rename it, or write to another schema")
            .into()),
        marked => Ok(marked.is_some()),
    }
}

pub fn create(database: &mut dyn Database) -> Attempt<()> {
    if exist(database)? { Ok(()) } else { database.create(&table()) }
}

/// Reads every table's checkpoint, keyed by the table's path.
pub fn read(database: &mut dyn Database) -> Attempt<BTreeMap<String, Checkpoint>> {
    let sql = format!(
        "SELECT {}, {} FROM {}",
        database.quote("name"),
        database.quote("checkpoint"),
        database.rows_of(&table())
    );
    let parse =
        |row: Vec<String>| Some((row.first()?.clone(), serde_json::from_str(row.get(1)?).ok()?));
    Ok(database.query(&sql)?.into_iter().filter_map(parse).collect())
}

pub fn write(
    database: &mut dyn Database,
    checkpoints: &[(&DestinationTable, &Checkpoint)],
    version: u64,
) -> Attempt<()> {
    let row = |(table, checkpoint): &(&DestinationTable, &Checkpoint)| Row {
        cells: vec![Some(database.path(table).into()), Some(json!(checkpoint).to_string().into())],
        is_gone: false,
    };
    let rows: Vec<_> = checkpoints.iter().map(row).collect();
    database.write(&table(), &rows, version)
}
