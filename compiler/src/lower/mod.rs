//! Lowers a catalog to a plan.
//!
//! Derivations are planned from last to first, so that each knows what its readers need of it and
//! carries nothing else.

mod check;
mod determine;
mod finish;
mod hoist;
mod inexact;
mod order;
mod planner;
mod publisher;
mod python;
mod reading;
mod reads;
mod reduction;
mod rejects;
mod source;
mod state;
mod strategy;
mod stream;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use flowc_runtime::spec::{CollectionId, Pipeline, Transform};
use flowc_runtime::sql::Context;

use crate::bind::Bound;
use crate::catalog::{Catalog, TransformDefinition};
use crate::ir::Need;
use crate::plan::{Layout, OnFailure, Op, Plan};
use planner::Planner;

/// What the readers of a collection need of it.
#[derive(Clone, Default)]
struct Demand {
    /// Of its live rows, if any reads them.
    rows: Option<BTreeSet<Need>>,
    documents: Option<BTreeSet<Need>>,
}

/// The cells of a row that lambdas read, for these needs.
fn exposed_cells(needs: &BTreeSet<Need>) -> Vec<Need> {
    let members = needs.iter().filter(|need| matches!(need, Need::Member(_))).cloned();
    [Need::Identity, Need::Arrival, Need::Clock].into_iter().chain(members).collect()
}

fn constants() -> Context {
    Context::new(Arc::new(Pipeline::default()))
}

/// Each transform's statements, as far as they can be bound. The catalog may have errors.
pub fn bind_each(catalog: &Catalog, id: CollectionId) -> Vec<Vec<Option<Bound>>> {
    let (mut plan, constants, demand) = (Plan::default(), constants(), Demand::default());
    let mut planner = Planner::new(catalog, id, &demand, &mut plan, &constants);
    let transforms =
        catalog.transforms(id).iter().zip(catalog.pipeline.collections[id].transforms());
    let bind_all =
        |(transform, (written, resolved)): (usize, (&TransformDefinition, &Transform))| {
            let statements = written.lambda.statements.iter().zip(&resolved.statements).enumerate();
            let bound = statements.map(|(index, (written, resolved))| {
                let is_resolved = written.parameters.len() == resolved.parameters.len();
                is_resolved.then(|| planner.bind(transform, index).ok()).flatten()
            });
            bound.collect()
        };
    transforms.enumerate().map(bind_all).collect()
}

pub fn lower(catalog: &Catalog, on_failure: OnFailure) -> Plan {
    let (mut plan, constants) = (Plan { on_failure, ..Plan::default() }, constants());
    let mut origins = Vec::new();
    let mut demands = vec![Demand::default(); catalog.collections.len()];

    // The cells that each collection's rows and documents end up with.
    let mut exposed: BTreeMap<(CollectionId, bool), Vec<Need>> = BTreeMap::new();

    for (id, collection) in catalog.pipeline.collections.iter().enumerate().rev() {
        let mut demand = std::mem::take(&mut demands[id]);
        if collection.derivation.is_none() {
            if demand.rows.is_some() || demand.documents.is_some() {
                let source = source::plan(catalog, id, &demand);
                let cells = exposed_cells(
                    &source.members[..source.carried].iter().cloned().map(Need::Member).collect(),
                );
                exposed.extend([((id, true), cells.clone()), ((id, false), cells)]);
                plan.sources.insert(0, source);
            }
            continue;
        }
        if collection.kind == flowc_runtime::spec::Kind::Table && demand.documents.is_some() {
            // A table's history is made from its rows.
            demand.rows.get_or_insert_default().extend([Need::Document, Need::Clock]);
        }
        let (derivation, own_origins) =
            Planner::new(catalog, id, &demand, &mut plan, &constants).plan();
        exposed.extend(
            [(true, &demand.rows), (false, &demand.documents)]
                .into_iter()
                .filter_map(|(rows, needs)| Some(((id, rows), exposed_cells(needs.as_ref()?)))),
        );
        for node in &derivation.nodes {
            if let Op::Input { collection, rows, used } = &node.op {
                let needs = if *rows {
                    &mut demands[*collection].rows
                } else {
                    &mut demands[*collection].documents
                };
                needs
                    .get_or_insert_default()
                    .extend(used.iter().filter_map(|column| plan.columns[*column].need.clone()));
            }
        }
        plan.derivations.insert(0, derivation);
        origins.insert(0, own_origins);
    }

    for node in plan.derivations.iter_mut().flat_map(|derivation| &mut derivation.nodes) {
        if let Op::Input { collection, rows, used } = &node.op {
            let by_need: BTreeMap<_, _> = used
                .iter()
                .filter_map(|column| Some((plan.columns[*column].need.as_ref()?, *column)))
                .collect();
            let column = |need: &Need| by_need.get(need).copied();
            node.layout = Some(Layout {
                cells: exposed[&(*collection, *rows)].iter().map(column).collect(),
                document: column(&Need::Document),
            });
        }
    }
    inexact::spread(&mut plan.derivations, &origins, &plan.columns);
    for source in &mut plan.sources {
        let uses =
            plan.derivations.iter().flat_map(|each| source::uses(each, source.id, &plan.columns));
        source.uses = uses.collect();
    }
    for node in plan.derivations.iter_mut().flat_map(|derivation| &mut derivation.nodes) {
        for program in node.op.programs_mut() {
            crate::optimize::share(program, &mut plan.columns);
            crate::optimize::hoist_invariants(program, &mut plan.columns);
        }
    }
    plan
}
