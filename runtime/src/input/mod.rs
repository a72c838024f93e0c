//! Input files: cut into lines and commits, and lines read as documents.

pub mod blocks;
pub(crate) mod chunk;
mod decode;
pub(crate) mod feed;
mod file;
pub mod formats;
mod line;
pub mod live;
mod merge;
pub mod origin;
pub(crate) mod place;
mod ranges;
mod records;
mod rejects;
pub(crate) mod sequence;

pub(crate) use decode::Compression;
pub use decode::decode;
pub(crate) use line::{Parsed, parse_line, parse_wanted};
pub(crate) use merge::MergedFiles;
pub use records::sample;
pub(crate) use rejects::{Discards, Rejected};
