//! Keeps immutable pages in memory while there is room, and in files when there is not.
//!
//! A page is written at most once, whether to make room or for a checkpoint.

mod archive;
mod cache;
mod pages;

pub use archive::{Archive, Persist};
pub use cache::{Cache, Evict, Storage};
pub use pages::Pages;

pub use crate::state::{Bytes, Page};
