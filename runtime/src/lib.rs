//! What a flowc pipeline runs on.
//!
//! This crate serves the `flowc` compiler and the code that it generates, and each pipeline is
//! built against the copy that its compiler carries. It has no stable interface of its own.
//!
//! Only generated code uses the dataflow. The `flowc` command leaves the feature `generated` off, so
//! installing it compiles neither the operators nor timely.

// Without the dataflow, what only the dataflow calls is unused.
#![cfg_attr(not(feature = "generated"), allow(dead_code, unused_imports))]

mod cluster;
#[cfg(any(test, feature = "generated"))]
mod dataflow;
pub mod error;
#[cfg(feature = "generated")]
pub mod generated;
pub mod input;
pub mod interpreter;
pub mod json;
pub mod lambda;
pub mod output;
pub mod reduce;
mod row;
pub mod run;
pub mod schema;
pub mod semantics;
pub mod spec;
pub mod sql;
mod state;

pub use mimalloc::MiMalloc as Allocator;
pub use state::inspect;
