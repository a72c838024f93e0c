//! Runs a module in worker processes, and remembers what it answers.
//!
//! The languages differ only in their workers, which take a request a line:
//!
//! | Request                | Reply                                         |
//! |------------------------|-----------------------------------------------|
//! | `load {settings}`      | Whether the module keeps state                |
//! | `open {state}`         | null, once there is a new `Derivation`        |
//! | `read TRANSFORM {doc}` | The documents that it published               |
//! | `try TRANSFORM {doc}`  | The same, or a stack trace as a string        |
//! | `commit`               | What was flushed, and the updates to the state |
//! | `reset`                | null                                          |
//!
//! An empty line ends a batch of requests, and an empty batch ends the worker. A reply starts with the
//! `mark` of the settings, which tells it from what the module prints. Then comes `+` and JSON, or `!`
//! and a stack trace as a JSON string, after which the worker ends.

mod answers;
mod deno;
mod pool;
mod project;
mod python;
mod session;
mod worker;

pub(crate) use answers::{Answer, Question};
pub use deno::check_types;
pub(crate) use session::{Answered, Published, Session};
