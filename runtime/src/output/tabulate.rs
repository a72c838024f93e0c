//! Shows documents as a table, for reading.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::Value;

use crate::error::counted;
use crate::json::{self, Pointer};
use crate::spec::Collection;

const WIDEST_CELL: usize = 48;

/// The key comes first, after the kind of change if these are `changes`. `_meta` is left out.
pub fn tabulate<'d>(
    collection: &Collection,
    documents: impl Iterator<Item = &'d [u8]>,
    changes: bool,
) -> io::Result<Vec<u8>> {
    let documents: Vec<_> = documents.map(json::to_value).collect();
    let op = Pointer::of(&["_meta", "op"]);
    let mut columns = Vec::from_iter(
        documents.iter().any(|each| changes && op.get(each).is_some()).then_some(op),
    );
    columns.extend(collection.key.iter().map(|part| part.field.pointer.clone()));
    let names = documents.iter().filter_map(Value::as_object).flat_map(|members| members.keys());
    let others = BTreeSet::from_iter(names).into_iter().filter(|name| *name != "_meta");
    let others: Vec<_> = others
        .map(|name| Pointer(vec![name.clone()]))
        .filter(|other| !columns.contains(other))
        .collect();
    columns.extend(others);

    let mut table = tabwriter::TabWriter::new(Vec::new());
    writeln!(
        table,
        "{} ({})",
        collection.name,
        counted(documents.len(), if changes { "change" } else { "row" })
    )?;
    let mut row = |cells: Vec<String>| writeln!(table, "{}", cells.join("\t"));
    if !documents.is_empty() {
        row(columns.iter().map(|column| cell(&column.0.join("/"))).collect())?;
    }
    for document in &documents {
        let show = |column: &Pointer| match column.get(document) {
            None => String::new(),
            Some(Value::String(text)) => cell(text),
            Some(other) => cell(&other.to_string()),
        };
        row(columns.iter().map(show).collect())?;
    }
    writeln!(table)?;
    table.into_inner().map_err(|failure| io::Error::other(failure.to_string()))
}

/// Control characters are spelt out, so that data cannot break a row or command the terminal.
fn cell(text: &str) -> String {
    let shown =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    match text.chars().nth(WIDEST_CELL) {
        None => text.chars().map(shown).collect(),
        Some(_) => text.chars().take(WIDEST_CELL - 1).chain(['…']).map(shown).collect(),
    }
}
