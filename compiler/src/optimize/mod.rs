//! The passes that rewrite a logical plan. Each keeps its meaning, and none needs to be repeated.

mod decode;
mod hoist;
mod prune;
mod share;

pub use prune::Demand;

use crate::rel::{Logical, validate};

/// A point on the way from a catalog to its operators.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Stage {
    /// Each statement, with its names, affinities and collations resolved
    Bind,
    /// Each derivation as relations
    Lower,
    /// After equal subplans and arrangements have become one
    Share,
    /// After work on one side of a join has moved below the join
    Hoist,
    /// After fields have been given typed slots
    Decode,
    /// After the columns that nothing uses have gone
    Prune,
    /// The operators
    Plan,
}

type Pass = fn(&mut Logical);

const PASSES: [(Stage, Pass); 4] = [
    (Stage::Share, share::share),
    (Stage::Hoist, hoist::hoist),
    (Stage::Decode, decode::decode),
    (Stage::Prune, prune::prune),
];

/// Runs the passes up to the stage `last`. A plan that does not hold together is never compiled.
pub fn optimize(mut logical: Logical, last: Stage) -> Logical {
    let check = |logical: &Logical, stage: Stage| {
        validate(logical).unwrap_or_else(|fault| panic!("after the stage {stage:?}, {fault}"))
    };
    check(&logical, Stage::Lower);
    for (stage, pass) in PASSES.into_iter().filter(|(stage, _)| *stage <= last) {
        pass(&mut logical);
        check(&logical, stage);
    }
    logical
}
