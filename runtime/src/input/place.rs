//! Where a line stands in the input, across all the runs of a state. It gives the line its arrival.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The number of the last commit before it.
    pub commit: u64,
    pub ordinal: u64,
}

impl Place {
    #[must_use]
    pub fn next(self) -> Place {
        Place { ordinal: self.ordinal.saturating_add(1), ..self }
    }
}
