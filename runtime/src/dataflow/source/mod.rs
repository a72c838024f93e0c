//! From input lines to rows: each worker parses some chunks, and keeps the live rows of some keys.

mod layout;
mod live_row;
mod live_rows;
mod merge;
mod reader;
mod upsert;

pub use layout::{Captured, Layout, Source, Use};
pub use reader::{ParsedChunk, Reader};
