//! Lays out the rows of each collection, and plans how the sources are read.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::{Field, Merge, View};

use super::{SourcePlan, Use};
use crate::catalog::Catalog;
use crate::ir::{Attribute, Check};
use crate::lower::merge_of;
use crate::optimize::Demand;
use crate::rel::{Graph, Logical, Rel, RelId};

/// The attribute in each slot of a collection's rows, or of its documents.
pub type Slots = BTreeMap<(CollectionId, View), Vec<Attribute>>;

fn is_field(attribute: &Attribute) -> bool {
    attribute.member().is_some()
}

pub fn slots_for<'a>(attributes: impl Iterator<Item = &'a Attribute>) -> Vec<Attribute> {
    let fields = attributes.filter(|attribute| is_field(attribute)).cloned();
    Attribute::HEADER.slots().into_iter().chain(fields).collect()
}

/// What the `Get`s among `relations` read of each collection, if only what is in `demand` is wanted.
fn reads(
    graph: &Graph,
    relations: &[RelId],
    demand: &Demand,
) -> BTreeMap<(CollectionId, View), BTreeSet<Attribute>> {
    let mut reads: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for id in relations {
        if let Rel::Get { collection, view, attributes, .. } = &graph[*id] {
            let needed = demand.on(*id);
            let used = attributes.iter().filter(|(_, column)| needed.contains(column));
            reads
                .entry((*collection, *view))
                .or_default()
                .extend(used.map(|(each, _)| each.clone()));
        }
    }
    reads
}

pub fn plan(catalog: &Catalog, logical: &Logical) -> (Vec<SourcePlan>, Slots) {
    let (graph, order) = (&logical.graph, logical.order());
    let (demand, mut slots) = (Demand::of(graph, &order), Slots::new());
    let mut sources: BTreeMap<CollectionId, (bool, BTreeSet<Attribute>)> = BTreeMap::new();
    for ((id, view), attributes) in reads(graph, &order, &demand) {
        if catalog.pipeline.collections[id].derivation.is_none() {
            let (reads_rows, all) = sources.entry(id).or_default();
            *reads_rows |= view == View::Rows;
            all.extend(attributes);
        }
    }
    let plan_source = |(id, (reads_rows, attributes))| {
        let (source, own) = source(catalog, id, reads_rows, attributes);
        slots.extend([View::Rows, View::Documents].map(|view| ((id, view), own.clone())));
        (id, source)
    };
    let mut sources: BTreeMap<_, _> = sources.into_iter().map(plan_source).collect();

    // A write that renders a collection's own rows needs nothing of them unless it is wanted.
    let renders_input = |id: &RelId| {
        let below = |id: RelId| graph[id].inputs()[0];
        matches!(graph[*id], Rel::Write { .. })
            && matches!(graph[below(below(*id))], Rel::Get { .. })
    };
    let roots = logical.derivations.iter().flat_map(|each| each.roots.iter().copied());
    let constant = Demand::of(graph, &graph.order(roots.filter(|root| !renders_input(root))));
    for derivation in &logical.derivations {
        let relations = graph.order(derivation.roots.iter().copied());
        let always = reads(graph, &relations, &constant);
        for (name @ (id, _), all) in reads(graph, &relations, &demand) {
            let Some(source) = sources.get_mut(&id) else { continue };
            for (to_write, attributes) in
                [(false, always[&name].clone()), (true, &all - &always[&name])]
            {
                let fields =
                    slots[&name].iter().filter(|attribute| is_field(attribute)).enumerate();
                let fields =
                    fields.filter(|(_, each)| attributes.contains(each)).map(|(place, _)| place);
                let document = attributes.contains(&Attribute::Document);
                let own =
                    Use { derivation: derivation.id, to_write, fields: fields.collect(), document };
                source.uses.extend((own.document || !own.fields.is_empty()).then_some(own));
            }
        }
        for root in &derivation.roots {
            if let Rel::Export { view, attributes, .. } = &graph[*root] {
                slots.insert((derivation.id, *view), slots_for(attributes.keys()));
            }
        }
    }
    (sources.into_values().collect(), slots)
}

fn source(
    catalog: &Catalog,
    id: CollectionId,
    reads_rows: bool,
    mut attributes: BTreeSet<Attribute>,
) -> (SourcePlan, Vec<Attribute>) {
    let collection = &catalog.pipeline.collections[id];
    // An update may leave the clock as it was.
    let clock = collection.clock.iter().filter(|_| collection.needs_clock);
    attributes.extend(clock.map(|clock| Attribute::Member(clock.0[0].clone())));
    let key = collection.key.iter().map(|part| &part.field.pointer.0[0][..]);
    let members: BTreeSet<&str> =
        attributes.iter().filter_map(Attribute::member).chain(key).chain(["_meta"]).collect();
    let field = |attribute: &Attribute| {
        let member = members.iter().position(|name| Some(*name) == attribute.member())?;
        let coercion =
            if let Attribute::Decoded(_, coercion) = attribute { Some(*coercion) } else { None };
        Some(Field { member, coercion })
    };
    let merge = reads_rows.then(|| merge_of(&catalog.collections[id].definition.read));
    let source = SourcePlan {
        id,
        check: Check::of(&collection.read_schema),
        members: members.iter().map(|name| (*name).to_owned()).collect(),
        fields: attributes.iter().filter_map(field).collect(),
        keeps_document: attributes.contains(&Attribute::Document) || merge == Some(Merge::General),
        uses: Vec::new(),
        keeps_arrival: attributes.contains(&Attribute::Arrival),
        merge,
    };
    (source, slots_for(attributes.iter()))
}
