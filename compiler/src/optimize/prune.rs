//! Removes the columns that nothing uses, from the last derivation back to the sources.
//!
//! So no operator carries a field that nothing reads, and an update to such a field changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::{Keep, Reducer, View};

use crate::ir::{Attribute, ColumnSet, Query, Scalar};
use crate::rel::{Gather, Graph, Logical, Rel, RelId};
use crate::simplify;

/// The columns that are used of each relation.
#[derive(Default)]
pub struct Demand(BTreeMap<RelId, ColumnSet>);

impl Demand {
    /// For the relations in `order`, each of which comes after its inputs.
    pub fn of(graph: &Graph, order: &[RelId]) -> Demand {
        let mut demand = Demand::default();
        order.iter().rev().for_each(|id| demand.pass_down(graph, *id));
        demand
    }

    pub fn on(&self, id: RelId) -> ColumnSet {
        self.0.get(&id).cloned().unwrap_or_default()
    }

    /// Adds what a relation needs of its inputs, once all that is needed of it is known.
    fn pass_down(&mut self, graph: &Graph, id: RelId) {
        let (rel, own) = (&graph[id], self.0.entry(id).or_default());
        own.extend(graph.blame(id).column().filter(|_| rel.may_overflow()));
        let (own, mut used) = (own.clone(), rel.uses());
        match rel {
            Rel::Rename { columns, .. } => used = own.iter().map(|new| columns[new]).collect(),
            Rel::Project { keep: Keep::LastPerKey, columns, .. } => {
                self.0.entry(id).or_default().insert(columns[0]);
            }
            _ => {}
        }
        let (passed_on, may_fail) = (rel.passed_on(), rel.may_fail());
        for input in rel.inputs() {
            let passed = own.iter().filter(|_| passed_on.contains(&input));
            let blamed = graph.blame(input).column().filter(|_| may_fail);
            let wanted: ColumnSet = used.iter().chain(passed).copied().chain(blamed).collect();
            self.0.entry(input).or_default().extend(&wanted & &graph.columns_of(input));
        }
    }
}

pub fn prune(logical: &mut Logical) {
    let exporter = |root| {
        logical.derivations.iter().find(|each| each.roots.contains(&root)).map(|each| each.id)
    };
    let (mut demand, mut unpacked) = (Demand::default(), ColumnSet::new());
    let mut read: BTreeMap<(CollectionId, View), BTreeSet<Attribute>> = BTreeMap::new();
    for id in logical.order().into_iter().rev() {
        let (graph, mut needed) = (&mut logical.graph, demand.on(id));
        let keeps_last =
            |input| matches!(graph[input], Rel::Project { keep: Keep::LastPerKey, .. });
        let needs_identity = graph[id].inputs().into_iter().any(keeps_last);
        match &mut graph[id] {
            Rel::Get { collection, view, attributes, key, .. } => {
                attributes.retain(|_, column| needed.contains(column));
                read.entry((*collection, *view)).or_default().extend(attributes.keys().cloned());
                *key = None;
            }
            Rel::Export { view, attributes, .. } => {
                let read = exporter(id).and_then(|exporter| read.get(&(exporter, *view)));
                attributes.retain(|attribute, _| {
                    read.is_some_and(|read| read.contains(attribute))
                        || needs_identity && *attribute == Attribute::Identity
                });
            }
            rel => {
                // The values of a list are columns only where it is unpacked.
                needed.extend(unpacked.iter().filter(|_| matches!(rel, Rel::AsOf(_))));
                keep_only(rel, &needed)
            }
        }
        for query in graph[id].queries() {
            query.walk(&mut |_| (), &mut |scalar| unpacked.extend(scalar.column()));
        }
        demand.pass_down(graph, id);
    }
}

/// Leaves out of `rel` what it computes for columns that are not `needed`.
fn keep_only(rel: &mut Rel, needed: &ColumnSet) {
    match rel {
        Rel::Rename { columns, .. } => columns.retain(|new, _| needed.contains(new)),
        Rel::Union { columns, .. } => columns.retain(|column| needed.contains(column)),
        Rel::Extend { steps, .. } => {
            let outputs = needed.iter().copied().map(Scalar::Column).collect();
            let mut query = Query { steps: std::mem::take(steps), outputs };
            simplify::prune(&mut query);
            *steps = query.steps;
        }
        Rel::Project { branches, columns, keep, .. } => {
            let is_key = |place: usize| place == 0 && *keep == Keep::LastPerKey;
            for place in (0..columns.len()).rev().filter(|place| !is_key(*place)) {
                if !needed.contains(&columns[place]) {
                    columns.remove(place);
                    branches.iter_mut().for_each(|branch| drop(branch.outputs.remove(place)));
                }
            }
            branches.iter_mut().for_each(simplify::prune);
        }
        Rel::Reduce(reduce) => {
            reduce.aggregates.retain(|aggregate| needed.contains(&aggregate.column));
            let own: ColumnSet = reduce
                .aggregates
                .iter()
                .map(|each| each.column)
                .chain([reduce.key_column])
                .collect();
            let is_unordered = |reducer: &Reducer| {
                matches!(
                    reducer,
                    Reducer::Same | Reducer::Sum | Reducer::Add | Reducer::Total(_) | Reducer::List
                )
            };
            if needed.is_subset(&own)
                && reduce.document.is_none()
                && reduce.aggregates.iter().all(|each| is_unordered(&each.reducer))
            {
                reduce.position = Scalar::NULL;
            }
        }
        Rel::Window(window) => window.calls.0.retain(|(column, _)| needed.contains(column)),
        Rel::AsOf(lookup) => {
            let kept: Vec<_> =
                lookup.values.iter().map(|(column, _)| needed.contains(column)).collect();
            let mut is_kept = kept.iter().cycle();
            match &mut lookup.gather {
                // Where a list is unpacked, its values go by their places.
                Gather::List { .. } => {
                    let unused =
                        lookup.values.iter_mut().filter(|_| is_kept.next() == Some(&false));
                    return unused.for_each(|(_, value)| *value = Scalar::NULL);
                }
                Gather::Totals(totals) => totals.retain(|_| is_kept.next() == Some(&true)),
                Gather::One => {}
            }
            lookup.values.retain(|_| is_kept.next() == Some(&true));
        }
        _ => {}
    }
}
