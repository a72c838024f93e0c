//! What a flowc pipeline runs on.
//!
//! This crate serves the `flowc` compiler and the code that it generates, and each pipeline is
//! built against the copy that its compiler carries. It has no stable interface of its own.

pub mod arrival;
mod change;
pub mod clock;
pub mod dataflow;
pub mod error;
pub mod input;
pub mod interpreter;
pub mod json;
pub mod key;
pub mod lambda;
mod log;
pub mod output;
mod publish;
pub mod reduce;
pub mod run;
mod schedule;
pub mod schema;
pub mod spec;
pub mod sql;
