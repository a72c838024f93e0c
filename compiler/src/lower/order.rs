//! Finds where SQL leaves the order of rows to SQLite's planner, and a result would show it.

use flowc_runtime::sql::Aggregate;

use crate::ir::{Lowered, Query, Scalar, Step, Unsupported, defined};

/// Whether the rows come in the order in which generated code makes them.
pub fn is_ordered(steps: &[Step]) -> bool {
    let loops: Vec<_> = steps.iter().enumerate().filter(|(_, step)| step.multiplies()).collect();
    // A loop cannot be moved outside one whose rows it is made from, nor can a left join.
    let nested = loops.array_windows().all(|[(_, outer), (at, inner)]| {
        let own = defined(std::slice::from_ref(inner));
        let stays_left = matches!(inner, Step::Optional(_))
            && steps[at + 1..]
                .iter()
                .all(|later| !matches!(later, Step::Filter(_)) || later.free().is_disjoint(&own));
        stays_left
            || matches!(inner, Step::Each { .. })
                && outer.defines().iter().any(|column| inner.free().contains(column))
    });
    nested
        && loops.iter().all(|(_, step)| match step {
            Step::Each { .. } | Step::Aggregate { .. } => true,
            Step::Scan { .. } => false,
            Step::Unpack { ordered, .. } => *ordered,
            _ => step.parts().1.into_iter().all(|input| is_ordered(input)),
        })
}

/// Refuses a query in which an open order decides a value.
pub fn check(query: &Query) -> Lowered<()> {
    let (mut by_step, mut by_scalar) = (None, None);
    let mut on_step = |step: &Step| match step {
        Step::Limit { input, .. } if !is_ordered(input) => by_step = Some("LIMIT"),
        Step::Aggregate { input, calls, .. } if !is_ordered(input) => {
            let varying = defined(&input[input.iter().position(Step::multiplies).unwrap_or(0)..]);
            for call in calls.iter().filter(|call| {
                call.arguments.iter().any(|argument| !argument.free().is_disjoint(&varying))
            }) {
                match call.function {
                    Aggregate::GroupConcat | Aggregate::JsonArray | Aggregate::JsonObject => {
                        by_step = Some("an aggregate that lists them")
                    }
                    Aggregate::First => {
                        by_step = Some("a column that is neither grouped nor aggregated")
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    };
    query.walk(&mut on_step, &mut |scalar| {
        if let Scalar::Subquery(inner) = scalar
            && !is_ordered(&inner.steps)
            && !inner.outputs[0].free().is_disjoint(&defined(&inner.steps))
        {
            by_scalar = Some("a subquery that takes the first");
        }
    });
    by_step.or(by_scalar).map_or(Ok(()), |user| Err(open_order(user)))
}

pub fn open_order(user: &str) -> Unsupported {
    Unsupported::new(format!("SQL leaves the order of some rows open, and {user} would show it"))
        .rewrite("add an ORDER BY that leaves no ties")
}
