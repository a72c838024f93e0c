//! Input files: cut into lines and commits, and lines read as documents.

pub(crate) mod chunk;
mod decode;
pub(crate) mod feed;
mod file;
mod line;
pub mod live;
mod merge;
pub mod origin;
pub(crate) mod place;
mod ranges;
mod rejects;

pub use decode::decode;
pub(crate) use line::{Parsed, parse_line};
pub(crate) use merge::MergedFiles;
pub(crate) use ranges::Ranges;
pub(crate) use rejects::{Discards, Rejected};
