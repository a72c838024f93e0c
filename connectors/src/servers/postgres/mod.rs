//! PostgreSQL, as a source by logical replication and as a destination.

mod capture;
mod changes;
mod checkpoint;
mod checks;
mod connection;
mod destination;
mod discover;
mod documents;
mod forms;
mod netting;
mod pieces;
mod publication;
mod saved;
mod slot;
mod snapshot;
mod stream;
mod tables;
mod types;

pub(crate) use capture::Capture;
pub(crate) use destination::connect_destination;
pub use discover::{Discovered, discover};

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes `text` as an SQL string that means the same whether or not `standard_conforming_strings`
/// is on.
fn literal(text: &str) -> String {
    let escape = if text.contains('\\') { "E" } else { "" };
    format!("{escape}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
