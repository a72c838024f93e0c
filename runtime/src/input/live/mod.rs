//! The captures' side of a live run.

mod expand;
mod intake;
mod link;

pub use expand::key_is_not_unique;
pub(crate) use intake::Intake;
pub use link::{Capturer, Link, OpenCapture, Transaction};
