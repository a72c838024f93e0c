//! What a run needs to follow sources and destinations that come and go.

mod expand;
mod intake;
mod link;
mod metrics;
mod retry;
mod watch;

use std::path::Path;

pub(crate) use intake::{Intake, chosen};
pub use link::{Capturer, Link, Transaction};
pub use retry::{Attempt, Failure};
pub use watch::Watch;

use crate::error::Result;
use crate::materialize::Dialer;
use crate::task::{Capture, Materialization};

/// The connectors that reach a network, which a binary has only if its catalog uses them.
/// Each reads its secrets from the environment, or from `catalog`.
pub trait Connectors: Sync {
    fn capture(&self, task: &Capture, catalog: Option<&Path>) -> Result<Box<dyn Capturer>>;
    fn destination(&self, task: &Materialization, catalog: Option<&Path>) -> Result<Dialer>;
}
