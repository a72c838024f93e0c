//! Rewrites that keep a query's meaning. Each is a module, and none needs to be repeated.

mod filters;
mod fold;
mod inline;
mod invariants;
mod lists;
mod prune;
mod repeats;

use flowc_runtime::sql::Context;

pub use filters::conjuncts;
pub use fold::fold;
pub use invariants::hoist_invariants;
pub use lists::{Surroundings, each_list};
pub use prune::prune;
pub use repeats::{extract, extract_repeats, is_worth_moving};

use crate::ir::{Query, Scalar};

/// What constant expressions are evaluated in.
pub fn constants() -> Context {
    Context::new(Default::default())
}

/// Inlines cheap columns, folds constants and moves each filter as early as it can go.
pub fn simplify(query: &mut Query, constants: &Context) {
    inline::inline(query);
    query.rewrite(&mut |scalar| fold(scalar, constants));
    filters::place_filters(query);
}

pub fn folded(mut scalar: Scalar, constants: &Context) -> Scalar {
    scalar.rewrite(&mut |part| fold(part, constants));
    scalar
}
