//! Analyses a *stream*, which is the chain of joins and lookups that a statement's steps run on.

use flowc_runtime::sql::Collation;

use super::determine::{Dependencies, Dependency};
use crate::ir::{self, ColumnId, ColumnSet, Function, Scalar, Step};
use crate::rel::{Gather, Graph, Grouping, Rel, RelId};

/// The relation whose rows each row of `id` extends.
fn extended(graph: &Graph, id: RelId) -> Option<RelId> {
    match &graph[id] {
        Rel::Reduce(_) => None,
        other => other.passed_on().first().copied(),
    }
}

/// The column that numbers the rows of `steps`, if there can be several.
fn ordinal(steps: &[Step]) -> Option<ColumnId> {
    if let [Step::Number { column, .. }] = steps { Some(*column) } else { None }
}

/// The columns that order the rows that come from one document.
pub fn ordinals(graph: &Graph, id: RelId) -> Vec<ColumnId> {
    let own = if let Rel::Extend { steps, .. } = &graph[id] { ordinal(steps) } else { None };
    extended(graph, id).into_iter().flat_map(|input| ordinals(graph, input)).chain(own).collect()
}

/// Whether the [`ordinals`] are enough to put the rows in SQLite's order.
pub fn is_ordered(graph: &Graph, id: RelId) -> bool {
    let own = match &graph[id] {
        Rel::Extend { input, steps } => {
            ir::is_ordered(steps)
                && (ordinal(steps).is_none() || ordinals(graph, *input).is_empty())
        }
        Rel::Join { sides: [_, other], is_unique } => *is_unique && is_ordered(graph, *other),
        _ => true,
    };
    own && extended(graph, id).is_none_or(|input| is_ordered(graph, input))
}

/// Whether its rows leave the worker of the document that they come from.
pub fn is_exchanged(graph: &Graph, id: RelId) -> bool {
    matches!(graph[id], Rel::Join { .. } | Rel::Match(_) | Rel::AsOf(_))
        || extended(graph, id).is_some_and(|input| is_exchanged(graph, input))
}

/// Adds the join of two streams on `keys`.
pub fn join(
    graph: &mut Graph,
    statement: Option<crate::rel::StatementId>,
    sides: [(RelId, Scalar); 2],
    is_unique: bool,
) -> RelId {
    let name = format!("with_{}", graph.name(sides[1].0));
    let sides = sides.map(|(input, key)| {
        let by = key
            .free()
            .first()
            .map_or("nothing".into(), |column| graph.columns[*column].name.clone());
        graph.add(format!("{}_by_{by}", graph.name(input)), None, Rel::Arrange { input, key })
    });
    graph.add(name, statement, Rel::Join { sides, is_unique })
}

/// The values that identify a row of a reading, if any do.
fn key_of_reading(graph: &Graph, id: RelId) -> Option<Vec<Scalar>> {
    match &graph[id] {
        Rel::Get { key, .. } => key.clone(),
        Rel::Rename { input, columns, .. } => {
            let names = columns.iter().map(|(new, old)| (*old, Scalar::Column(*new))).collect();
            Some(
                key_of_reading(graph, *input)?
                    .into_iter()
                    .map(|part| part.substituted(&names))
                    .collect(),
            )
        }
        other => key_of_reading(graph, *other.passed_on().first()?),
    }
}

/// What identifies each of the rows that a row of `id` is made of, and what follows from them.
pub fn dependencies(graph: &Graph, id: RelId) -> Dependencies {
    let mut found = extended(graph, id).map(|input| dependencies(graph, input)).unwrap_or_default();
    let function_of = |used: ColumnSet, columns: ColumnSet| Dependency {
        key: used.into_iter().map(Scalar::Column).collect(),
        columns,
        is_function: true,
    };
    let row = |key| Dependency { key, columns: graph.columns_of(id), is_function: false };
    match &graph[id] {
        Rel::Get { .. } | Rel::Rename { .. } => found.rows.push(key_of_reading(graph, id).map(row)),
        Rel::Extend { steps, .. } if ordinal(steps).is_none() => {
            let of_step =
                |step: &Step| function_of(step.free(), step.defines().into_iter().collect());
            found.derived.extend(steps.iter().map(of_step))
        }
        Rel::Arrange { .. } | Rel::Gate { .. } => {}
        Rel::Join { sides, .. } => {
            let other = dependencies(graph, sides[1]);
            found.rows.extend(other.rows);
            found.derived.extend(other.derived);
            found.equal.extend(other.equal);
            if let [
                Rel::Arrange { key: Scalar::Call(Function::MatchKey(collations), left), .. },
                Rel::Arrange { key: Scalar::Call(_, right), .. },
            ] = sides.map(|side| &graph[side])
            {
                let pairs = left.iter().cloned().zip(right.iter().cloned()).zip(collations);
                let exact = pairs.filter(|(_, collation)| **collation == Collation::Binary);
                found.equal.extend(exact.map(|(pair, _)| pair));
            }
        }
        Rel::AsOf(lookup) => {
            let columns = match lookup.gather {
                Gather::List { column, .. } => [column].into(),
                _ => lookup.values.iter().map(|(column, _)| *column).collect(),
            };
            found
                .derived
                .push(function_of(&lookup.key[0].free() | &lookup.position[0].free(), columns));
        }
        Rel::Reduce(reduce) if let Grouping::Reads(equal) = &reduce.grouping => {
            found.rows.push(Some(row(equal.iter().map(|(part, _)| part.clone()).collect())));
            found.equal.extend(equal.iter().cloned());
        }
        _ => found.rows.push(None),
    }
    found
}

/// Whether no two rows of `id` agree on `key`.
pub fn identifies(graph: &Graph, key: &[Scalar], id: RelId) -> bool {
    let dependencies = dependencies(graph, id);
    let known = dependencies.given(key, ColumnSet::new());
    dependencies
        .rows
        .iter()
        .all(|row| row.as_ref().is_some_and(|row| known.has_columns(&row.columns)))
}
