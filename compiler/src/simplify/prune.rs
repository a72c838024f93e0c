//! Removes the columns that nothing uses.

use crate::ir::{ColumnSet, Query, Scalar, Step};

pub fn prune(query: &mut Query) {
    prune_query(query, &mut ColumnSet::new());
}

/// Adds to `used` the columns that what remains uses.
fn prune_query(query: &mut Query, used: &mut ColumnSet) {
    query.outputs.iter_mut().for_each(|output| prune_scalar(output, used));
    prune_steps(&mut query.steps, used);
}

fn prune_scalar(scalar: &mut Scalar, used: &mut ColumnSet) {
    match scalar {
        Scalar::Literal(_) => {}
        Scalar::Column(column) => used.extend([*column]),
        Scalar::Call(_, arguments) => {
            arguments.iter_mut().for_each(|argument| prune_scalar(argument, used))
        }
        Scalar::Subquery(query) => prune_query(query, used),
    }
}

fn prune_steps(steps: &mut Vec<Step>, used: &mut ColumnSet) {
    for mut step in std::mem::take(steps).into_iter().rev() {
        match &mut step {
            Step::Let { column, value, eager }
                if !(used.contains(column) || *eager && value.may_fail()) =>
            {
                continue;
            }
            Step::Aggregate { calls, .. } => calls.retain(|call| used.contains(&call.column)),
            Step::Union { branches, columns } => {
                for index in (0..columns.len())
                    .rev()
                    .filter(|index| !used.contains(&columns[*index]))
                    .collect::<Vec<_>>()
                {
                    columns.remove(index);
                    branches.iter_mut().for_each(|branch| drop(branch.outputs.remove(index)));
                }
            }
            Step::Window { calls, .. } => calls.0.retain(|(column, _)| used.contains(column)),
            _ => {}
        }
        let is_idle = match &step {
            Step::Number { column, .. } => !used.contains(column),
            Step::Window { calls, .. } => calls.0.is_empty(),
            _ => false,
        };
        if is_idle && let Step::Number { input, .. } | Step::Window { input, .. } = &mut step {
            prune_steps(input, used);
            steps.extend(input.drain(..).rev());
            continue;
        }
        let (scalars, inputs) = step.parts_mut();
        scalars.into_iter().for_each(|scalar| prune_scalar(scalar, used));
        inputs.into_iter().for_each(|input| prune_steps(input, used));
        steps.push(step);
    }
    steps.reverse();
}
