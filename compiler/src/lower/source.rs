//! Plans how a source is read.

use std::collections::BTreeSet;

use flowc_runtime::spec::CollectionId;

use super::{Demand, strategy};
use crate::catalog::Catalog;
use crate::ir::Need;
use crate::plan::{Check, Merge, SourcePlan};

pub(super) fn plan(catalog: &Catalog, id: CollectionId, demand: &Demand) -> SourcePlan {
    let collection = &catalog.pipeline.collections[id];
    let needs: BTreeSet<&Need> = demand.rows.iter().chain(&demand.documents).flatten().collect();
    let merge =
        demand.rows.is_some().then(|| strategy::merge_of(&catalog.collections[id].definition.read));

    let mut carried: BTreeSet<String> = needs
        .iter()
        .filter_map(|need| if let Need::Member(name) = need { Some(name.clone()) } else { None })
        .collect();
    // An update may leave the clock as it was.
    carried.extend(
        collection.clock.iter().filter(|_| collection.needs_clock).map(|clock| clock.0[0].clone()),
    );
    let captured: BTreeSet<String> = collection
        .key
        .iter()
        .map(|part| part.field.pointer.0[0].clone())
        .chain(["_meta".to_owned()])
        .collect();
    SourcePlan {
        id,
        check: Check::of(&collection.read_schema),
        members: carried.iter().chain(captured.difference(&carried)).cloned().collect(),
        carried: carried.len(),
        keeps_document: needs.contains(&Need::Document) || merge == Some(Merge::General),
        keeps_arrival: needs.contains(&Need::Arrival),
        merge,
    }
}
