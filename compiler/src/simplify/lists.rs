//! Visits each list of steps in a query, knowing what surrounds it.

use std::rc::Rc;

use flowc_runtime::sql::SortKey;

use crate::ir::{ColumnSet, Query, Scalar, Step};

/// What surrounds a list of steps.
#[derive(Clone, Default)]
pub struct Surroundings {
    /// True if the list is the right side of a left join.
    pub padded: bool,
    /// The order that its rows are put in.
    pub sort: Vec<(Scalar, SortKey)>,
    /// The count and the offset of the only rows, in that order, that are used.
    pub limit: Option<[Scalar; 2]>,
    /// Nothing that is joined with it can have several rows.
    pub is_only_loop: bool,
    /// Every column that the query uses.
    pub used: Rc<ColumnSet>,
}

/// Applies `change` to every list of steps within `query`, innermost first.
pub fn each_list(query: &mut Query, change: &mut dyn FnMut(&mut Vec<Step>, &Surroundings)) {
    let mut used = ColumnSet::new();
    query.walk(&mut |_| (), &mut |scalar| used.extend(scalar.column()));
    let top = Surroundings { is_only_loop: true, used: Rc::new(used), ..Surroundings::default() };
    query.rewrite(&mut |scalar| {
        if let Scalar::Subquery(inner) = scalar {
            visit(
                &mut inner.steps,
                &Surroundings { limit: Some([Scalar::TRUE, Scalar::integer(0)]), ..top.clone() },
                change,
            );
        }
    });
    visit(&mut query.steps, &top, change);
}

fn visit(
    steps: &mut Vec<Step>,
    around: &Surroundings,
    change: &mut dyn FnMut(&mut Vec<Step>, &Surroundings),
) {
    let (is_alone, loops) =
        (steps.len() == 1, steps.iter().filter(|step| step.multiplies()).count());
    for step in steps.iter_mut() {
        let is_only_loop = around.is_only_loop && loops == usize::from(step.multiplies());
        let inner = Surroundings { sort: Vec::new(), limit: None, is_only_loop, ..around.clone() };
        let inner = match step {
            Step::Optional(_) => Surroundings { padded: true, is_only_loop: false, ..inner },
            Step::Aggregate { keys, .. } => {
                Surroundings { padded: false, is_only_loop: keys.is_empty(), ..inner }
            }
            Step::Union { .. } => Surroundings { padded: false, ..inner },
            Step::Recursive { .. } => Surroundings { padded: false, is_only_loop: false, ..inner },
            Step::Window { partition, order, .. } => {
                Surroundings { sort: [&partition[..], order].concat(), ..inner }
            }
            Step::Distinct { .. } => Surroundings { is_only_loop: false, ..inner },
            Step::Sort { keys, .. } => Surroundings {
                sort: keys.clone(),
                limit: around.limit.clone().filter(|_| is_alone && around.sort.is_empty()),
                ..inner
            },
            Step::Limit { count, offset, .. } => Surroundings {
                limit: Some([count.clone(), offset.clone()]),
                is_only_loop: true,
                ..inner
            },
            _ => inner,
        };
        step.parts_mut().1.into_iter().for_each(|input| visit(input, &inner, change));
    }
    change(steps, around);
}
