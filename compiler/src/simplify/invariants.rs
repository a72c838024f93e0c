//! Computes before a loop what is the same in each of its turns.
//!
//! A function of a whole array, called for each of the array's items, would be quadratic.

use super::repeats::extract;
use crate::ir::{ColumnSet, Columns, Function, Query, Scalar, Step};

pub fn hoist_invariants(program: &mut [Query], columns: &mut Columns) {
    for query in program {
        query.rewrite(&mut |scalar| {
            if let Scalar::Subquery(inner) = scalar {
                hoist(inner, columns);
            }
        });
        hoist(query, columns);
    }
}

fn is_loop(step: &Step) -> bool {
    matches!(step, Step::Each { .. } | Step::Unpack { .. })
}

fn has_loop(step: &Step) -> bool {
    is_loop(step) || step.parts().1.into_iter().flatten().any(has_loop)
}

fn hoist(query: &mut Query, columns: &mut Columns) {
    let Some(first) = query.steps.iter().position(has_loop) else { return };
    let mut hoister = Hoister { varying: ColumnSet::new(), hoisted: Vec::new(), columns };
    for step in &query.steps[first..] {
        step.walk(&mut |step| hoister.varying.extend(step.defines()), &mut |_| ());
    }
    hoister.lift_from_steps(&mut query.steps[first..], &mut false);
    if query.multiplies() {
        query.outputs.iter_mut().for_each(|output| hoister.lift(output));
    }
    query.steps.splice(first..first, hoister.hoisted);
}

struct Hoister<'c> {
    /// The columns that are not known before the first loop.
    varying: ColumnSet,
    hoisted: Vec<Step>,
    columns: &'c mut Columns,
}

impl Hoister<'_> {
    fn lift_from_steps(&mut self, steps: &mut [Step], is_in_loop: &mut bool) {
        for step in steps {
            let opens_loop = is_loop(step);
            let (scalars, inputs) = step.parts_mut();
            inputs.into_iter().for_each(|input| self.lift_from_steps(input, is_in_loop));
            scalars.into_iter().filter(|_| *is_in_loop).for_each(|scalar| self.lift(scalar));
            *is_in_loop |= opens_loop;
        }
    }

    /// Replaces by columns the largest invariant parts of `scalar` whose cost grows with their input.
    fn lift(&mut self, scalar: &mut Scalar) {
        let is_costly = matches!(
            scalar,
            Scalar::Subquery(_) | Scalar::Call(Function::Sql(_) | Function::Child(_), _)
        );
        if is_costly && scalar.free().is_disjoint(&self.varying) && !scalar.is_volatile() {
            // The loop may have no turns, so a failure counts only where the value is used.
            return extract(scalar, &mut self.hoisted, self.columns, false);
        }
        match scalar {
            Scalar::Call(_, arguments) => {
                arguments.iter_mut().for_each(|argument| self.lift(argument))
            }
            Scalar::Subquery(inner) => self.lift_within(inner),
            _ => {}
        }
    }

    /// A subquery that depends on the loop runs in each turn, and so does all that is in it.
    fn lift_within(&mut self, inner: &mut Query) {
        inner.walk(&mut |step| self.varying.extend(step.defines()), &mut |_| ());
        self.lift_from_steps(&mut inner.steps, &mut true);
        inner.outputs.iter_mut().for_each(|output| self.lift(output));
    }
}
