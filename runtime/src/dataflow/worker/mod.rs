//! The threads and processes of a run, and how they move from commit to commit together.

mod all_gather;
mod dispatcher;
mod driver;
mod faults;
mod follower;
mod launch;
mod leader;
mod role;

pub use faults::{Faults, Stage};
pub use launch::{Compiled, main};
