//! Runs a Python module in a worker process, and remembers what it answers.

mod answers;
mod environment;
mod module;
mod worker;

pub use answers::{Answer, Question};
pub use module::{Answered, Module};
