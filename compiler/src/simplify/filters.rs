//! Splits conditions, and moves each as early as it can go.

use super::fold::as_json_document;
use super::lists::each_list;
use crate::ir::{Function, Literal, Query, Scalar, Step};

/// The conditions that must all be true for `condition` to be.
pub fn conjuncts(condition: Scalar) -> Vec<Scalar> {
    match condition {
        Scalar::Call(Function::And | Function::Between, parts) => {
            parts.into_iter().flat_map(conjuncts).collect()
        }
        // Where only truth matters, `IN` need not tell NULL from false.
        Scalar::Call(Function::Case, mut parts)
            if parts[1..].len() == 4
                && parts[1] == Scalar::TRUE
                && parts[3..] == [Scalar::NULL, Scalar::FALSE] =>
        {
            conjuncts(parts.remove(0))
        }
        Scalar::Literal(Literal::Null) => vec![Scalar::FALSE],
        Scalar::Literal(Literal::Integer(integer)) if integer != 0 => Vec::new(),
        other => vec![other],
    }
}

/// Tests each condition as soon as its columns are known, as SQLite does, so that a row which is
/// filtered out cannot fail later. Conditions with subqueries go after the others.
pub fn place_filters(query: &mut Query) {
    each_list(query, &mut |steps, _| {
        for step in std::mem::take(steps) {
            let Step::Filter(condition) = step else {
                let mut step = step;
                if let Step::Each { arguments, tree: false, .. } = &mut step {
                    as_json_document(&mut arguments[0]);
                }
                steps.push(step);
                continue;
            };
            for condition in conjuncts(condition) {
                let free = condition.free();
                let needed = steps.iter().rposition(|step| {
                    condition.is_volatile()
                        || step.defines().iter().any(|column| free.contains(column))
                });
                let mut at = needed.map_or(0, |last| last + 1);
                while let Some(Step::Filter(earlier)) = steps.get(at)
                    && (condition.has_subquery() || !earlier.has_subquery())
                {
                    at += 1;
                }
                if condition.is_volatile() || !steps.contains(&Step::Filter(condition.clone())) {
                    steps.insert(at, Step::Filter(condition));
                }
            }
        }
    });
}
