//! Lowers each derivation's lambdas, or each view's query, to relations, or else to the SQLite operator.
//!
//! Derivations are lowered from last to first, so that each knows what its readers may ask of it.

mod derivation;
mod determine;
mod export;
mod inexact;
mod opaque;
mod order;
mod publisher;
mod reading;
mod reads;
mod reduction;
mod rejects;
mod result;
mod scope;
mod state;
mod statement;
mod strategy;
mod stream;
mod template;
mod view;

use std::collections::BTreeMap;

use flowc_runtime::spec::{CollectionId, Kind};

pub use strategy::merge_of;

use crate::bind::Bound;
use crate::catalog::Catalog;
use crate::ir::{Columns, Lowered, Present, Query, unsupported};
use crate::rel::{self, Findings, Graph, Logical, OnFailure, Rel, RelId};
use crate::simplify::constants;
use derivation::{Derivation, Readers};
use inexact::Origins;
use scope::Scope;
use statement::Statement;

/// Each transform's statements, as far as they can be bound, and their columns. The catalog may
/// have errors.
pub fn bind_each(catalog: &Catalog, id: CollectionId) -> (Vec<Vec<Option<Bound>>>, Columns) {
    let (mut graph, constants, readers) = (Graph::default(), &constants(), &Readers::default());
    let derivation = Derivation { catalog, id, constants, readers, on_failure: OnFailure::Stop };
    let mut scope = Scope::new(derivation, &mut graph);
    let mut all = Vec::new();
    for (transform, written) in catalog.transforms(id).iter().enumerate() {
        let resolved = &derivation.transform(transform).statements;
        let statements = written.lambda.statements.iter().zip(resolved).enumerate();
        let bound = statements.map(|(index, (written, resolved))| {
            let is_resolved = written.parameters.len() == resolved.parameters.len();
            is_resolved.then(|| statement::bind(&mut scope, (transform, index)).ok()).flatten()
        });
        all.push(bound.collect());
    }
    (all, graph.columns)
}

/// A view's query, if it can be bound, and its columns.
pub fn bind_view(catalog: &Catalog, id: CollectionId) -> Option<(Query, Columns)> {
    let (mut graph, constants, readers) = (Graph::default(), &constants(), &Readers::default());
    let derivation = Derivation { catalog, id, constants, readers, on_failure: OnFailure::Stop };
    let query = view::bind(&mut Scope::new(derivation, &mut graph), catalog.view(id)?).ok()?;
    Some((query, graph.columns))
}

pub fn lower(catalog: &Catalog, on_failure: OnFailure) -> Logical {
    let (mut graph, constants) = (Graph::default(), &constants());
    let (mut derivations, mut origins) = (Vec::new(), Vec::new());
    let mut all_readers: BTreeMap<CollectionId, Readers> = BTreeMap::new();
    for (id, collection) in catalog.pipeline.collections.iter().enumerate().rev() {
        if collection.derivation.is_none() {
            continue;
        }
        let readers = &all_readers.remove(&id).unwrap_or_default();
        let derivation = Derivation { catalog, id, constants, readers, on_failure };
        let (roots, findings, own_origins) = lower_derivation(derivation, &mut graph);
        for part in graph.order(roots.iter().copied()) {
            if let Rel::Get { collection, view, attributes, .. } = &graph[part] {
                all_readers.entry(*collection).or_default().add(*view, attributes.keys().cloned());
            }
        }
        let is_log = collection.kind == Kind::Log;
        derivations.insert(0, rel::Derivation { id, is_log, roots, findings });
        origins.insert(0, own_origins);
    }
    inexact::spread(&graph, &mut derivations, &origins);
    Logical { on_failure, graph, derivations }
}

/// Lowers one derivation, and returns its root relations. One that runs on SQLite or as a module
/// has no known origins.
fn lower_derivation(
    derivation: Derivation,
    graph: &mut Graph,
) -> (Vec<RelId>, Findings, Option<Origins>) {
    if let Some(module) = derivation.collection().module() {
        let mut scope = Scope::new(derivation, graph);
        let roots = opaque::module(&mut scope, module);
        let (roots, findings) = scope.finish(roots);
        return (roots, findings, None);
    }
    if let Some(view) = derivation.catalog.view(derivation.id) {
        let (roots, findings) = view::lower(derivation, view, graph);
        return (roots, findings, None);
    }
    let mut scope = Scope::new(derivation, graph);
    match as_relations(&mut scope) {
        Ok((roots, origins)) => {
            let (roots, findings) = scope.finish(roots);
            (roots, findings, Some(origins))
        }
        Err(why) => {
            let mut scope = Scope::new(derivation, graph);
            let roots = opaque::sqlite(&mut scope, why);
            let (roots, findings) = scope.finish(roots);
            (roots, findings, None)
        }
    }
}

fn as_relations(scope: &mut Scope) -> Lowered<(Vec<RelId>, Origins)> {
    if scope.transforms().iter().any(|transform| transform.source == scope.id) {
        return unsupported("it reads its own output");
    }
    let statements = statement::bind_all(scope)?;
    if scope.on_failure == OnFailure::SetAside && !rejects::can_screen_reads(scope)? {
        return rejects::attempt(scope, &statements);
    }
    let visible = visible_transforms(scope, &statements);
    reads::open(scope, &visible);
    let state::Queries { mut publishers, checks } = state::queries(scope, &statements)?;
    rejects::screen_reads(scope, &mut publishers);
    let mut roots = result::of_publishers(scope, &publishers)?;
    roots.extend(checks.into_iter().chain(reading::binding_checks(scope)));
    Ok((roots, inexact::origins(scope, &publishers)))
}

/// The transforms whose reads have an effect of their own, and not only on later reads. A read that
/// is not yet due sorts after all that are, unless it outranks some of them. So it shows only if it
/// publishes, or fails.
fn visible_transforms(derivation: &Derivation, statements: &[Statement]) -> Vec<usize> {
    let shows = |statement: &&Statement| {
        let may_fail = |write: &crate::ir::Write| !matches!(write.present, Present::Delete { .. });
        statement.query.is_some() || statement.write.as_ref().is_some_and(may_fail)
    };
    let all = 0..derivation.transforms().len();
    let outranks =
        |own: &usize| all.clone().any(|other| derivation.rank(other) > derivation.rank(*own));
    let showing = statements.iter().filter(shows).map(|statement| statement.transform);
    showing.chain(all.clone().filter(outranks)).collect()
}
