//! Holds the relations of a plan, and answers what follows from their inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use super::{Gather, Grouping, Rel};
use crate::ir::{Attribute, Check, Column, ColumnId, ColumnSet, Columns, defined};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RelId(usize);

/// The number of a transform, and of a statement in its lambda.
pub type StatementId = (usize, usize);

/// What a failure on a relation's row is put down to.
#[derive(Clone, Copy, PartialEq)]
pub enum Blame {
    Read { transform: usize, identity: ColumnId },
    Result { key: ColumnId },
    Derivation,
}

impl Blame {
    pub fn column(self) -> Option<ColumnId> {
        match self {
            Blame::Read { identity: column, .. } | Blame::Result { key: column } => Some(column),
            Blame::Derivation => None,
        }
    }
}

struct Node {
    rel: Rel,
    name: String,
    statement: Option<StatementId>,
}

/// The relations of a plan. Those that nothing uses any more stay here, but are left out of
/// [`Graph::order`].
#[derive(Default)]
pub struct Graph {
    pub columns: Columns,
    /// What `Function::Passes` refers to, each with the name of its field.
    pub checks: Vec<(String, Check)>,
    nodes: Vec<Node>,
}

impl Index<RelId> for Graph {
    type Output = Rel;

    fn index(&self, id: RelId) -> &Rel {
        &self.nodes[id.0].rel
    }
}

impl IndexMut<RelId> for Graph {
    fn index_mut(&mut self, id: RelId) -> &mut Rel {
        &mut self.nodes[id.0].rel
    }
}

impl Graph {
    /// Adds a relation. Generated code will call it `name`, and show the `statement` that it comes
    /// from.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        statement: Option<StatementId>,
        rel: Rel,
    ) -> RelId {
        self.nodes.push(Node { rel, name: name.into(), statement });
        RelId(self.nodes.len() - 1)
    }

    pub fn name(&self, id: RelId) -> &str {
        &self.nodes[id.0].name
    }

    pub fn statement(&self, id: RelId) -> Option<StatementId> {
        self.nodes[id.0].statement
    }

    /// Lets `change` edit a relation while it adds columns.
    pub fn edit<T>(&mut self, id: RelId, change: impl FnOnce(&mut Rel, &mut Columns) -> T) -> T {
        change(&mut self.nodes[id.0].rel, &mut self.columns)
    }

    /// The column of a `Get` for `attribute`. If it has none yet, one is made that is `like` another.
    pub fn attribute(&mut self, get: RelId, attribute: Attribute, like: ColumnId) -> ColumnId {
        self.edit(get, |rel, columns| {
            let Rel::Get { attributes, .. } = rel else {
                unreachable!("only a `Get` has attributes")
            };
            let column = Column { attribute: Some(attribute.clone()), ..columns[like].clone() };
            *attributes.entry(attribute).or_insert_with(|| columns.add_column(column))
        })
    }

    /// The column of a `Rename` that stands for `old`, which is made if it has none yet.
    pub fn renamed(&mut self, rename: RelId, old: ColumnId) -> ColumnId {
        self.edit(rename, |rel, columns| {
            let Rel::Rename { columns: names, .. } = rel else { unreachable!("it is a `Rename`") };
            let known = names.iter().find(|(_, each)| **each == old).map(|(new, _)| *new);
            let new = known.unwrap_or_else(|| columns.add_column(columns[old].clone()));
            names.insert(new, old);
            new
        })
    }

    /// `roots` and all that they are made of, each after its inputs.
    pub fn order(&self, roots: impl IntoIterator<Item = RelId>) -> Vec<RelId> {
        fn visit(graph: &Graph, id: RelId, seen: &mut BTreeSet<RelId>, order: &mut Vec<RelId>) {
            if seen.insert(id) {
                graph[id].inputs().into_iter().for_each(|input| visit(graph, input, seen, order));
                order.push(id);
            }
        }
        let (mut seen, mut order) = (BTreeSet::new(), Vec::new());
        roots.into_iter().for_each(|root| visit(self, root, &mut seen, &mut order));
        order
    }

    /// How many of the relations in `order` have each as an input.
    pub fn consumers(&self, order: &[RelId]) -> BTreeMap<RelId, usize> {
        let mut counts = BTreeMap::new();
        let inputs = order.iter().flat_map(|id| self[*id].inputs());
        inputs.for_each(|input| *counts.entry(input).or_default() += 1);
        counts
    }

    /// The columns that its rows have.
    pub fn columns_of(&self, id: RelId) -> ColumnSet {
        let passed_on = self[id].passed_on().into_iter().flat_map(|input| self.columns_of(input));
        let own: Vec<ColumnId> = match &self[id] {
            Rel::Get { attributes, .. } => attributes.values().copied().collect(),
            Rel::Rename { columns, .. } => columns.keys().copied().collect(),
            Rel::Extend { steps, .. } => defined(steps).into_iter().collect(),
            Rel::Project { columns, .. }
            | Rel::Union { columns, .. }
            | Rel::Previous { columns } => columns.clone(),
            Rel::Iterate(iterate) => iterate.columns.clone(),
            Rel::Window(window) => window.calls.columns(),
            Rel::Reduce(reduce) => {
                let aggregates = reduce.aggregates.iter().map(|aggregate| aggregate.column);
                let document = reduce.document.as_ref().map(|(column, ..)| *column);
                aggregates.chain(document).chain([reduce.key_column]).collect()
            }
            Rel::AsOf(lookup) => match lookup.gather {
                Gather::List { column, .. } => vec![column],
                _ => lookup.values.iter().map(|(column, _)| *column).collect(),
            },
            Rel::Versions(versions) => [&versions.change.slots()[..], &versions.version].concat(),
            Rel::History { change: (header, document), .. } => {
                [&header.slots()[..], &[*document]].concat()
            }
            Rel::Opaque { publication, document, .. } => {
                [&publication.slots()[..], &[*document]].concat()
            }
            _ => Vec::new(),
        };
        passed_on.chain(own).collect()
    }

    pub fn blame(&self, id: RelId) -> Blame {
        match &self[id] {
            Rel::Get { blame, .. } | Rel::Rename { blame, .. } => *blame,
            Rel::Reduce(reduce)
                if !matches!(reduce.grouping, Grouping::Reads(_) | Grouping::Rows) =>
            {
                Blame::Result { key: reduce.key_column }
            }
            Rel::Opaque { publication, .. } => Blame::Result { key: publication.key },
            other => {
                other.passed_on().first().map_or(Blame::Derivation, |input| self.blame(*input))
            }
        }
    }
}
