//! Moves work from after a join to before it, where it depends only on the side that is looked up.
//! It is then done once for each row of that side, and not for each match.

use std::collections::BTreeMap;

use crate::ir::{ColumnSet, Columns, Scalar, Step};
use crate::rel::{Graph, Logical, Rel, RelId};
use crate::simplify::{extract, is_worth_moving};

pub fn hoist(logical: &mut Logical) {
    let (order, graph) = (logical.order(), &mut logical.graph);
    // What has been moved below each arrangement, so that two relations can use the same columns.
    let mut hoisted: BTreeMap<RelId, Vec<Step>> = BTreeMap::new();
    for mut id in order.into_iter().rev() {
        if let Some(steps) = hoisted.remove(&id).filter(|steps| !steps.is_empty()) {
            lift_from(graph, id, &mut hoisted);
            let (input, name) = (graph[id].inputs()[0], graph.name(id).to_owned());
            let extended = graph.add(name, None, Rel::Extend { input, steps });
            if let Rel::Arrange { input, .. } = &mut graph[id] {
                *input = extended;
            }
            // It may move further down, past a join that this side is made of.
            id = extended;
        }
        lift_from(graph, id, &mut hoisted);
    }
}

fn lift_from(graph: &mut Graph, id: RelId, hoisted: &mut BTreeMap<RelId, Vec<Step>>) {
    if let Rel::Extend { input, .. } | Rel::Project { input, .. } | Rel::Arrange { input, .. } =
        graph[id]
    {
        for side in looked_up_sides(graph, input) {
            let (available, steps) = (graph.columns_of(side), hoisted.entry(side).or_default());
            graph.edit(id, |rel, columns| {
                top_level(rel).for_each(|scalar| lift(scalar, &available, steps, columns))
            });
        }
    }
}

/// The second side of each join that the rows of `id` have been through, if it has one row for a key.
fn looked_up_sides(graph: &Graph, id: RelId) -> Vec<RelId> {
    match graph[id] {
        Rel::Extend { input, .. } | Rel::Arrange { input, .. } | Rel::Rekey { input, .. } => {
            looked_up_sides(graph, input)
        }
        Rel::Join { sides: [left, right], is_unique } => {
            let is_own = matches!(graph[right], Rel::Arrange { .. });
            (is_unique && is_own)
                .then_some(right)
                .into_iter()
                .chain(looked_up_sides(graph, left))
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The expressions that a relation computes outside its loops' own steps.
fn top_level(rel: &mut Rel) -> impl Iterator<Item = &mut Scalar> {
    let (mut scalars, mut lists, queries) = rel.parts_mut();
    for query in queries {
        scalars.extend(&mut query.outputs);
        lists.push(&mut query.steps);
    }
    scalars.into_iter().chain(lists.into_iter().flatten().flat_map(|step| step.parts_mut().0))
}

/// Replaces the largest parts of `scalar` that use only `side` by columns, which `steps` define.
fn lift(scalar: &mut Scalar, side: &ColumnSet, steps: &mut Vec<Step>, columns: &mut Columns) {
    let used = scalar.free();
    if used.is_disjoint(side) {
        return;
    }
    if used.is_subset(side) && is_worth_moving(scalar) {
        return extract(scalar, steps, columns, true);
    }
    if let Scalar::Call(_, arguments) = scalar {
        arguments.iter_mut().for_each(|argument| lift(argument, side, steps, columns));
    }
}
