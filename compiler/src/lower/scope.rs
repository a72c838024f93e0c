//! The documents that a derivation's lambdas can name, and the graph that its relations go into.

use std::collections::BTreeMap;
use std::ops::Deref;

use flowc_runtime::spec::dataflow::{Keep, Merge, View};

use super::derivation::Derivation;
use super::reading;
use super::strategy::merge_of;
use crate::ir::{Attribute, Column, ColumnId, ColumnSet, Query, Scalar, Step};
use crate::rel::{Blame, Findings, Graph, Rel, RelId, StatementId};

/// A reference to one document of a transform's source, like an alias in a FROM. It has a column
/// for each attribute in use.
///
/// Reading number N is transform N's own document. Each join to a mirror adds one more reading.
struct Reading {
    transform: usize,
    /// The `Get` or the `Rename` that has its columns.
    definer: RelId,
    /// Its documents, once they have been selected and are due.
    rows: RelId,
    columns: BTreeMap<Attribute, ColumnId>,
}

pub struct Scope<'a> {
    derivation: Derivation<'a>,
    pub graph: &'a mut Graph,
    pub findings: Findings,
    readings: Vec<Reading>,
    /// For each transform, whether its source's strategies do more to a row than set members of it.
    reduces_updates: Vec<bool>,
}

impl<'a> Deref for Scope<'a> {
    type Target = Derivation<'a>;

    fn deref(&self) -> &Derivation<'a> {
        &self.derivation
    }
}

impl<'a> Scope<'a> {
    pub fn new(derivation: Derivation<'a>, graph: &'a mut Graph) -> Self {
        let (mut readings, mut reduces_updates) = (Vec::new(), Vec::new());
        for (transform, spec) in derivation.transforms().iter().enumerate() {
            let view = if spec.reads_rows { View::Rows } else { View::Documents };
            let identity = graph.columns.add_attribute(Attribute::Identity, None);
            let columns = BTreeMap::from([(Attribute::Identity, identity)]);
            let (blame, attributes) = (Blame::Read { transform, identity }, columns.clone());
            let get = Rel::Get { collection: spec.source, view, attributes, key: None, blame };
            let get = graph.add(&spec.name, None, get);
            readings.push(Reading { transform, definer: get, rows: get, columns });
            let schema = &derivation.catalog.collections[spec.source].definition.read;
            reduces_updates.push(merge_of(schema) == Merge::General);
        }
        let mut scope =
            Scope { derivation, graph, findings: Findings::default(), readings, reduces_updates };
        for transform in 0..derivation.transforms().len() {
            let parts = reading::source_key(&mut scope, transform);
            if let Rel::Get { key, .. } = &mut scope.graph[scope.readings[transform].definer] {
                *key = parts;
            }
        }
        scope
    }

    /// Gives all the derivation's roots. Every source is read, and may fail, even if nothing uses it.
    pub fn finish(self, mut roots: Vec<RelId>) -> (Vec<RelId>, Findings) {
        let used = self.graph.order(roots.iter().copied());
        for Reading { transform, rows, .. } in &self.readings[..self.derivation.transforms().len()]
        {
            if !used.contains(rows)
                && self.derivation.transform(*transform).source != self.derivation.id
            {
                roots.push(self.graph.add("unused", None, Rel::Check { input: *rows }));
            }
        }
        (roots, self.findings)
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.findings.notes.contains(&note) {
            self.findings.notes.push(note);
        }
    }

    pub fn reduces_updates(&self, transform: usize) -> bool {
        self.reduces_updates[transform]
    }

    pub fn rows(&self, reading: usize) -> RelId {
        self.readings[reading].rows
    }

    pub fn set_rows(&mut self, transform: usize, rows: RelId) {
        self.readings[transform].rows = rows;
    }

    /// Adds a reading of another document of `transform`'s.
    pub fn add_reading(&mut self, transform: usize) -> usize {
        let (input, name) = (self.rows(transform), &self.derivation.transform(transform).name);
        let rename = Rel::Rename { input, columns: BTreeMap::new(), blame: Blame::Derivation };
        let rename = self.graph.add(name, None, rename);
        self.readings.push(Reading {
            transform,
            definer: rename,
            rows: rename,
            columns: BTreeMap::new(),
        });
        let reading = self.readings.len() - 1;
        // The columns so far include those of the key, which says what identifies a row.
        for attribute in Vec::from_iter(self.readings[transform].columns.keys().cloned()) {
            self.column(reading, attribute);
        }
        let identity = self.column(reading, Attribute::Identity);
        if let Rel::Rename { blame, .. } = &mut self.graph[rename] {
            *blame = Blame::Read { transform, identity };
        }
        reading
    }

    /// The transform whose source a reading is of.
    pub fn reader(&self, reading: usize) -> usize {
        self.readings[reading].transform
    }

    pub fn columns_of(&self, reading: usize) -> ColumnSet {
        self.readings[reading].columns.values().copied().collect()
    }

    pub fn column(&mut self, reading: usize, attribute: Attribute) -> ColumnId {
        let Reading { transform, definer, ref columns, .. } = self.readings[reading];
        if let Some(column) = columns.get(&attribute) {
            return *column;
        }
        let column = if reading == transform {
            let facts = attribute.member().map(|name| reading::member_facts(self, transform, name));
            let column = self.graph.columns.add_attribute(attribute.clone(), facts);
            if let Rel::Get { attributes, .. } = &mut self.graph[definer] {
                attributes.insert(attribute.clone(), column);
            }
            column
        } else {
            let old = self.column(transform, attribute.clone());
            self.graph.renamed(definer, old)
        };
        self.readings[reading].columns.insert(attribute, column);
        column
    }

    /// The reading whose document a column is part of.
    pub fn owner(&self, column: ColumnId) -> Option<usize> {
        let attribute = self.graph.columns[column].attribute.as_ref()?;
        self.readings.iter().position(|reading| reading.columns.get(attribute) == Some(&column))
    }

    /// An expression over one reading, as the same expression over another of the same source.
    pub fn moved(&mut self, scalar: Scalar, from: usize, to: usize) -> Scalar {
        let (free, own) = (scalar.free(), self.readings[from].columns.clone());
        let used = own.into_iter().filter(|(_, column)| free.contains(column));
        let values = used.map(|(attribute, column)| (column, self.column(to, attribute).into()));
        scalar.substituted(&values.collect())
    }

    pub fn new_column(&mut self, name: &str) -> ColumnId {
        self.graph.columns.add(name)
    }

    /// A column for whole documents, which rows share rather than copy.
    pub fn new_document(&mut self) -> ColumnId {
        self.graph
            .columns
            .add_column(Column { attribute: Some(Attribute::Document), ..Column::named("whole") })
    }

    /// `input` after `steps`.
    pub fn extend(
        &mut self,
        name: &str,
        statement: Option<StatementId>,
        input: RelId,
        steps: Vec<Step>,
    ) -> RelId {
        if steps.is_empty() {
            input
        } else {
            self.graph.add(name, statement, Rel::Extend { input, steps })
        }
    }

    /// Adds a projection that keeps every row of its branches.
    pub fn project(
        &mut self,
        (name, statement): (&str, Option<StatementId>),
        input: RelId,
        branches: Vec<Query>,
        columns: Vec<ColumnId>,
    ) -> RelId {
        self.graph.add(name, statement, Rel::Project { input, branches, columns, keep: Keep::All })
    }

    /// Adds a root that runs each list of `steps` on the rows of `input`, for its failures alone.
    pub fn check(
        &mut self,
        name: (&str, Option<StatementId>),
        input: RelId,
        steps: Vec<Vec<Step>>,
    ) -> RelId {
        let branches = steps.into_iter().map(|steps| Query { steps, outputs: Vec::new() });
        let input = self.project(name, input, branches.collect(), Vec::new());
        self.graph.add(name.0, None, Rel::Check { input })
    }

    /// Numbers the rows of `steps`, if there can be several.
    pub fn number_rows(&mut self, steps: &mut Vec<Step>) -> Option<ColumnId> {
        steps.iter().any(Step::multiplies).then(|| {
            let column = self.new_column("place");
            *steps = vec![Step::Number { input: std::mem::take(steps), column }];
            column
        })
    }
}
