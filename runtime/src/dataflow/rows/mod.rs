//! Rows, and the batches in which they travel between operators.

mod batch;
mod consolidate;
mod key_map;
mod layouts;
mod list;
mod prefetch;
mod row;

pub use batch::{Batch, Key, Update, hash};
pub use consolidate::{consolidate, leading_bytes};
pub use key_map::{Entries, KeyMap, Prefetch};
pub use layouts::{Header, OpaqueRead, Publication, TableChange};
pub use list::{list_of, push_listed, unpack};
pub use prefetch::prefetch;
pub use row::{Document, OwnedRow, Row, pack};
