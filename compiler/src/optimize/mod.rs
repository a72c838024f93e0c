//! Rewrites that keep a query's meaning. Each is a module, and none needs to be repeated.

mod fold;
mod prune;
mod share;
mod steps;

use flowc_runtime::sql::Context;

pub use fold::fold;
pub use prune::prune;
pub use share::{is_worth_moving, name_of, share};
pub use steps::{Surroundings, conjuncts, each_list};

use crate::ir::{Query, Scalar};

/// Inlines cheap columns, folds constants and moves each filter as early as it can go.
pub fn simplify(query: &mut Query, constants: &Context) {
    steps::inline(query);
    query.rewrite(&mut |scalar| fold(scalar, constants));
    steps::place_filters(query);
}

pub fn folded(mut scalar: Scalar, constants: &Context) -> Scalar {
    scalar.rewrite(&mut |part| fold(part, constants));
    scalar
}
