//! PostgreSQL, as a source by logical replication and as a destination.

mod capture;
mod changes;
mod checkpoint;
mod checks;
mod connection;
mod destination;
mod discover;
mod documents;
mod netting;
mod publication;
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

/// Every connection has `standard_conforming_strings` on.
fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
