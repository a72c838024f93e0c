//! The `flowc` compiler.
//!
//! Data moves one way through its stages: `catalog`, `sql`, `bind` (to `ir`), `simplify`, `lower`
//! (to `rel`), `optimize`, `plan`, `emit`, `build`. Only a view's schema goes back: `infer` works it
//! out from the bound query, for the catalog. Its interface is the command line, and it has no
//! Rust one.

mod bind;
mod build;
mod cache;
mod catalog;
mod catalog_tests;
mod cli;
mod compare;
mod diagnostic;
mod discover;
mod drift;
mod emit;
mod explain;
mod infer;
mod interpreter;
mod ir;
mod lint;
mod lower;
mod optimize;
mod plan;
mod rel;
mod scaffold;
mod simplify;
mod sql;
#[doc(hidden)]
pub mod testing;
mod verify;

#[doc(hidden)]
pub use cli::main;
