//! Plans how a source is read.

use std::collections::BTreeSet;

use flowc_runtime::spec::CollectionId;

use super::stream::free;
use super::{Demand, strategy};
use crate::catalog::Catalog;
use crate::ir::{ColumnSet, Columns, Need};
use crate::plan::{Check, DerivationPlan, Merge, Op, SourcePlan, Use};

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
        uses: Vec::new(),
        keeps_arrival: needs.contains(&Need::Arrival),
        merge,
    }
}

/// What `derivation` needs of `source`: always, and to write its own output.
pub(super) fn uses(
    derivation: &DerivationPlan,
    source: CollectionId,
    columns: &Columns,
) -> Vec<Use> {
    let (mut read, mut written, mut otherwise) =
        (ColumnSet::new(), ColumnSet::new(), ColumnSet::new());
    for node in &derivation.nodes {
        match &node.op {
            Op::Input { collection, used, .. } if *collection == source => read.extend(used),
            Op::Write { program, .. } => written.extend(free(program)),
            op => otherwise.extend(op.program().into_iter().flat_map(free)),
        }
    }
    let only_written = &written - &otherwise;
    let uses =
        [(false, &read - &only_written), (true, &read & &only_written)].map(|(to_write, used)| {
            let needs = used.iter().filter_map(|column| columns[*column].need.clone());
            let needs =
                needs.filter(|need| matches!(need, Need::Member(_) | Need::Document)).collect();
            Use { derivation: derivation.id, to_write, needs }
        });
    uses.into_iter().filter(|each| !each.needs.is_empty()).collect()
}
