//! What a flowc pipeline runs on.
//!
//! This crate serves the `flowc` compiler and the code that it generates, and each pipeline is
//! built against the copy that its compiler carries. It has no stable interface of its own.

mod cluster;
pub mod dataflow;
pub mod error;
pub mod generated;
pub mod input;
pub mod interpreter;
pub mod json;
pub mod lambda;
pub mod output;
pub mod reduce;
pub mod run;
pub mod schema;
pub mod semantics;
pub mod spec;
pub mod sql;
mod state;

pub use state::inspect;
