//! Checks that a logical plan holds together. A fault that it finds is a bug in a pass.

use std::collections::BTreeMap;

use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::{Keep, View};

use super::{Gather, Graph, Grouping, Logical, Rel, RelId};
use crate::ir::{Attribute, Classes, ColumnId, ColumnSet, Scalar};

type Exports<'l> = BTreeMap<(CollectionId, View), &'l BTreeMap<Attribute, ColumnId>>;

/// Returns the fault of the first relation that has one.
pub fn validate(logical: &Logical) -> Result<(), String> {
    let (graph, mut exports) = (&logical.graph, Exports::new());
    for derivation in &logical.derivations {
        for root in &derivation.roots {
            if let Rel::Export { view, attributes, .. } = &graph[*root] {
                exports.insert((derivation.id, *view), attributes);
            }
        }
    }
    let is_derived = |id| logical.derivations.iter().any(|derivation| derivation.id == id);
    logical.order().into_iter().try_for_each(|id| {
        let offered = match &graph[id] {
            Rel::Get { collection, view, attributes, .. } if is_derived(*collection) => {
                let export = exports.get(&(*collection, *view));
                let has_all =
                    export.is_some_and(|all| attributes.keys().all(|each| all.contains_key(each)));
                demand(has_all, "reads what its collection does not export")
            }
            _ => Ok(()),
        };
        let checked = offered.and(columns(graph, id)).and(shape(graph, id)).and(keys(&graph[id]));
        checked.map_err(|fault| format!("the relation `{}` {fault}", graph.name(id)))
    })
}

fn demand(condition: bool, fault: &'static str) -> Result<(), &'static str> {
    condition.then_some(()).ok_or(fault)
}

fn columns(graph: &Graph, id: RelId) -> Result<(), &'static str> {
    let (rel, of_inputs) =
        (&graph[id], graph[id].inputs().into_iter().map(|input| graph.columns_of(input)));
    let of_inputs: Vec<ColumnSet> = of_inputs.collect();
    let available: ColumnSet = of_inputs.iter().flatten().copied().collect();
    demand(rel.uses().is_subset(&available), "uses a column that its inputs lack")?;
    demand(rel.queries().iter().all(|query| query.tables().is_empty()), "still scans a table")?;
    match rel {
        Rel::Project { branches, columns, keep, .. } => {
            let are_alike = branches.iter().all(|branch| branch.outputs.len() == columns.len());
            demand(are_alike, "has a branch of another width")?;
            demand(*keep == Keep::All || !columns.is_empty(), "has lost its key")
        }
        Rel::Union { columns, .. } => demand(
            of_inputs.iter().all(|own| columns.iter().all(|each| own.contains(each))),
            "unites different columns",
        ),
        Rel::Join { .. } | Rel::Match(_) => {
            demand(of_inputs[0].is_disjoint(&of_inputs[1]), "has a column on both sides")
        }
        Rel::AsOf(lookup) => {
            let has_each =
                !matches!(&lookup.gather, Gather::Totals(all) if all.len() != lookup.values.len());
            demand(has_each, "has a total without a value")
        }
        Rel::Versions(versions) => {
            let (width, writes) = (versions.version.len(), &versions.writes);
            let mut rules = writes.iter().flat_map(|write| &write.rules);
            let are_whole = rules.all(|rule| [0, width].contains(&rule.outputs.len()));
            demand(
                are_whole && writes.iter().all(|write| write.old.len() == width),
                "has a version of another width",
            )
        }
        _ => Ok(()),
    }
}

fn is_arranged(graph: &Graph, id: RelId) -> bool {
    match graph[id] {
        Rel::Rename { input, .. } => is_arranged(graph, input),
        ref other => matches!(other, Rel::Arrange { .. }),
    }
}

/// Checks the kinds of a relation's inputs.
fn shape(graph: &Graph, id: RelId) -> Result<(), &'static str> {
    let (inputs, is_project) =
        (graph[id].inputs(), |input: RelId| matches!(graph[input], Rel::Project { .. }));
    let arranged = inputs.iter().filter(|input| is_arranged(graph, **input)).count();
    match &graph[id] {
        Rel::Join { .. } => demand(arranged == 2, "joins a relation that is not arranged"),
        Rel::Rename { .. } => Ok(()),
        _ if arranged > 0 => Err("reads an arrangement, and is no join"),
        Rel::Export { input, .. } | Rel::Write { input, .. } => {
            demand(is_project(*input), "lacks its projection")
        }
        Rel::Reduce(reduce) if reduce.grouping == Grouping::PublicationsOfOneRow => {
            demand(is_project(reduce.input), "lacks its projection")
        }
        _ => Ok(()),
    }
}

/// Operators compare keys and positions as bytes, so neither may be a number.
fn keys(rel: &Rel) -> Result<(), &'static str> {
    let keys: Vec<&Scalar> = match rel {
        Rel::Arrange { key, .. } => vec![key],
        Rel::Reduce(reduce) => vec![&reduce.key, &reduce.position],
        Rel::Match(join) => join.keys.iter().collect(),
        Rel::TopK { key, position, .. } => vec![key, position],
        Rel::Window(window) => vec![&window.key, &window.peers, &window.position],
        Rel::AsOf(lookup) => lookup.key.iter().chain(&lookup.position).collect(),
        Rel::Versions(all) => {
            all.writes.iter().flat_map(|write| [&write.key, &write.position]).collect()
        }
        _ => Vec::new(),
    };
    let is_bytes =
        |key: &Scalar| key.classes_given(&|_| Classes::BLOB).within(Classes::BLOB | Classes::JSON);
    demand(keys.into_iter().all(is_bytes), "has a key or a position that is not bytes")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rel::{Blame, Derivation, Findings, OnFailure};

    /// Checks a plan that joins a source to what `right` makes of it.
    fn validate_join(right: impl FnOnce(&mut Graph, RelId, ColumnId) -> Rel) -> Result<(), String> {
        let mut graph = Graph::default();
        let (id, blame) = (graph.columns.add("id"), Blame::Derivation);
        let attributes = [(Attribute::Identity, id)].into();
        let get = graph.add(
            "get",
            None,
            Rel::Get { collection: 0, view: View::Rows, attributes, key: None, blame },
        );
        let left = graph.add("left", None, Rel::Arrange { input: get, key: id.into() });
        let right = right(&mut graph, left, id);
        let sides = [left, graph.add("right", None, right)];
        let input = graph.add("join", None, Rel::Join { sides, is_unique: false });
        let roots = vec![graph.add("check", None, Rel::Check { input })];
        let derivations =
            vec![Derivation { id: 1, is_log: false, roots, findings: Findings::default() }];
        validate(&Logical { on_failure: OnFailure::Stop, graph, derivations })
    }

    #[test]
    fn faults_in_columns_keys_and_inputs_are_named() {
        let renamed = |graph: &mut Graph, input, old| Rel::Rename {
            input,
            columns: [(graph.columns.add("new"), old)].into(),
            blame: Blame::Derivation,
        };
        assert_eq!(validate_join(renamed), Ok(()));
        let faults = [
            validate_join(|graph, left, _| {
                let stranger = graph.columns.add("stranger");
                renamed(graph, left, stranger)
            }),
            validate_join(|graph, left, _| graph[left].clone()),
            validate_join(|graph, left, _| Rel::Arrange {
                input: graph[left].inputs()[0],
                key: Scalar::TRUE,
            }),
            validate_join(|graph, left, id| {
                let get = graph[left].inputs()[0];
                renamed(graph, get, id)
            }),
        ];
        let expected = [
            "the relation `right` uses a column that its inputs lack",
            "the relation `join` has a column on both sides",
            "the relation `right` has a key or a position that is not bytes",
            "the relation `join` joins a relation that is not arranged",
        ];
        assert_eq!(faults.map(Result::unwrap_err), expected);
    }
}
