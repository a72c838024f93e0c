//! Rows, and the batches in which they travel between operators.

mod batch;
mod consolidate;
mod key_map;

pub use batch::{Batch, Key, Update, hash};
pub use consolidate::{consolidate, leading_bytes};
pub use key_map::{Entries, KeyMap, Prefetch};

pub use crate::row::{
    Document, Header, OpaqueRead, OwnedRow, Publication, Row, TableChange, pack, prefetch,
    push_listed,
};
