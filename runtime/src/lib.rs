//! What a flowc pipeline runs on.
//!
//! This crate serves the `flowc` compiler and the code that it generates, and each pipeline is
//! built against the copy that its compiler carries. It has no stable interface of its own.

pub mod arrival;
pub mod cache;
mod calls;
pub mod change;
mod choice;
mod chunk;
pub mod clock;
pub mod connectors;
pub mod dataflow;
pub mod error;
mod feed;
pub mod flags;
pub mod input;
pub mod interpreter;
pub mod json;
pub mod key;
pub mod lambda;
mod line_file;
pub mod live;
mod log;
pub mod materialize;
pub mod mutex;
pub mod origin;
mod output;
mod progress;
pub mod publish;
mod python;
pub mod reduce;
mod rejection;
pub mod run;
pub mod sandbox;
mod schedule;
pub mod schema;
pub mod spec;
pub mod sql;
mod state;
mod tabulate;
pub mod terminal;
pub mod watch;
