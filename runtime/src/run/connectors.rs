//! The connectors that reach a network, which a binary has only if its catalog uses them.

use crate::error::Error;
use crate::input::live::OpenCapture;
use crate::output::materialize::OpenDestination;

#[derive(Clone, Copy)]
pub struct Connectors {
    pub capture: OpenCapture,
    pub destination: OpenDestination,
}

impl Connectors {
    pub const NONE: Connectors =
        Connectors { capture: |_, _| Err(not_built()), destination: |_, _| Err(not_built()) };
}

pub fn not_built() -> Error {
    Error::new("this binary was built without that connector").hint("make one with `flowc build`")
}
