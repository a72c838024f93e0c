//! Makes equal arrangements, joins and lookups into one, within a derivation or across several.
//!
//! Two subplans are equal if they have the same rows, whichever columns each is asked for. The one
//! that stays is given the columns of both. A subplan that can fail is not shared, since its failure
//! has to name one derivation.

use std::collections::BTreeMap;

use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::View;

use crate::ir::{ColumnId, Query, Scalar, substitute};
use crate::rel::{Gather, Graph, Logical, OnFailure, Rel, RelId};

/// For each column of one relation, the column of another that has the same values.
type Names = BTreeMap<ColumnId, ColumnId>;

pub fn share(logical: &mut Logical) {
    let graph = &mut logical.graph;
    // The relations that may be shared, by what they read and by whether they keep their history.
    let mut earlier: BTreeMap<_, Vec<RelId>> = BTreeMap::new();
    for derivation in &logical.derivations {
        let own = graph.order(derivation.roots.iter().copied());
        for id in own {
            let keeps_history = match graph[id] {
                Rel::Arrange { .. } | Rel::Join { .. } => false,
                // With --rejects, each derivation counts the overflows of its own lookups.
                Rel::AsOf(_) if logical.on_failure == OnFailure::Stop => !derivation.is_log,
                _ => continue,
            };
            let candidates = earlier.entry((sources(graph, id), keeps_history)).or_default();
            match candidates.iter().find_map(|other| Some((*other, unify(graph, id, *other)?))) {
                Some((input, columns)) => {
                    graph[id] = Rel::Rename { input, columns, blame: graph.blame(id) }
                }
                None => candidates.push(id),
            }
        }
    }
}

/// The collections that a relation is made of.
fn sources(graph: &Graph, id: RelId) -> Vec<(CollectionId, View)> {
    let mut sources = Vec::new();
    for part in graph.order([id]) {
        if let Rel::Get { collection, view, .. } = graph[part] {
            sources.push((collection, view));
        }
    }
    sources.sort();
    sources.dedup();
    sources
}

/// If `dropped` and `kept` have the same rows, maps each column of `dropped` to one of `kept`. It
/// may add columns to `kept` even if they differ, and pruning removes those again.
fn unify(graph: &mut Graph, dropped: RelId, kept: RelId) -> Option<Names> {
    match (graph[dropped].clone(), graph[kept].clone()) {
        (Rel::Rename { input, columns, .. }, _) => {
            let names = unify(graph, input, kept)?;
            Some(columns.into_iter().map(|(new, old)| (new, names[&old])).collect())
        }
        (_, Rel::Rename { input, .. }) => {
            let names = unify(graph, dropped, input)?;
            Some(names.into_iter().map(|(own, old)| (own, graph.renamed(kept, old))).collect())
        }
        (
            Rel::Get { collection, view, attributes, .. },
            Rel::Get { collection: other, view: its, .. },
        ) => {
            ((collection, view) == (other, its)).then_some(())?;
            let name = |(attribute, own)| (own, graph.attribute(kept, attribute, own));
            Some(attributes.into_iter().map(name).collect())
        }
        (mut own, other) => {
            let inputs: Vec<_> = own.inputs().into_iter().zip(other.inputs()).collect();
            let is_steady = !own.may_fail()
                && !own.queries().iter().any(|query| query.has(Scalar::is_volatile));
            let mut names = own_columns(&own, &other).filter(|_| is_steady)?;
            for (input, its) in inputs {
                names.extend(unify(graph, input, its)?);
            }
            let values = names.iter().map(|(own, its)| (*own, Scalar::Column(*its))).collect();
            own.rewrite(&mut substitute(&values));
            let (ours, theirs) = (own.queries(), other.queries());
            let is_same = |(ours, theirs): (Query, &Query)| ours.renamed(&names) == *theirs;
            (ours.len() == theirs.len() && ours.into_iter().zip(&theirs).all(is_same))
                .then_some(())?;
            let visible = graph.columns_of(dropped);
            names.retain(|column, _| visible.contains(column));
            Some(names)
        }
    }
}

/// Pairs the columns that two relations define, if they are alike in all but their expressions.
fn own_columns(own: &Rel, other: &Rel) -> Option<Names> {
    let columns = |rel: &Rel| -> Vec<ColumnId> {
        let in_steps = rel.queries().into_iter().flat_map(|query| query.all_defines());
        match rel {
            Rel::Project { columns, .. } => in_steps.chain(columns.iter().copied()).collect(),
            Rel::AsOf(lookup) => {
                in_steps.chain(lookup.values.iter().map(|value| value.0)).collect()
            }
            _ => in_steps.collect(),
        }
    };
    let are_alike = match (own, other) {
        (Rel::Extend { .. }, Rel::Extend { .. })
        | (Rel::Arrange { .. }, Rel::Arrange { .. })
        | (Rel::Join { .. }, Rel::Join { .. }) => true,
        (Rel::Project { keep, .. }, Rel::Project { keep: its, .. }) => keep == its,
        // The values of a list are no columns of the lookup, so they could not be renamed.
        (Rel::AsOf(own), Rel::AsOf(other)) => {
            own.gather == other.gather && !matches!(own.gather, Gather::List { .. })
        }
        _ => false,
    };
    let (ours, theirs) = (columns(own), columns(other));
    (are_alike && ours.len() == theirs.len()).then(|| ours.into_iter().zip(theirs).collect())
}
