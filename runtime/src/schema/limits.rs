//! Finds the schemas that would take for ever to apply or to infer.

use super::{Keyword, NodeId, Schema};

pub(super) const MAX_DEPTH: usize = 256;

const MAX_EXPANDED: usize = 100_000;

pub(super) fn too_large() -> String {
    format!(
        "with its references followed, it is past the limit of {MAX_EXPANDED} parts or {MAX_DEPTH} levels"
    )
}

pub(super) fn is_too_large(schema: &Schema) -> bool {
    spend(schema, Schema::ROOT, &mut Vec::new(), MAX_EXPANDED).is_none()
}

/// What is left of `budget` once every path from `node` has been walked, as inferring a shape does.
fn spend(schema: &Schema, node: NodeId, open: &mut Vec<NodeId>, budget: usize) -> Option<usize> {
    let left = budget.checked_sub(1).filter(|_| open.len() < MAX_DEPTH)?;
    if open.contains(&node) {
        return Some(left);
    }
    open.push(node);
    let mut applied =
        schema.nodes[node].iter().flat_map(|each| [each.in_place(), each.children()].concat());
    let left = applied.try_fold(left, |left, next| spend(schema, next, open, left));
    open.pop();
    left
}

/// A node that applies itself to the same value.
pub(super) fn endless_node(schema: &Schema) -> Option<NodeId> {
    let mut visits = vec![Visit::New; schema.nodes.len()];
    (0..schema.nodes.len()).find_map(|node| find_loop(schema, node, &mut visits))
}

#[derive(Clone, Copy)]
enum Visit {
    New,
    Open,
    Done,
}

fn find_loop(schema: &Schema, node: NodeId, visits: &mut [Visit]) -> Option<NodeId> {
    match visits[node] {
        Visit::Open => Some(node),
        Visit::Done => None,
        Visit::New => {
            visits[node] = Visit::Open;
            let mut applied = schema.nodes[node].iter().flat_map(Keyword::in_place);
            let found = applied.find_map(|next| find_loop(schema, next, visits));
            visits[node] = Visit::Done;
            found
        }
    }
}
