//! Input files: cut into lines and commits, and lines read as documents.

mod decode;
mod file;
mod line;
mod merge;
mod rejects;

pub use decode::decode;
pub(crate) use line::{Parsed, parse_line};
pub(crate) use merge::MergedFiles;
pub(crate) use rejects::{Discards, Rejected};
