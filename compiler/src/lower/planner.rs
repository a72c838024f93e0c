//! The state of planning one derivation, and the order of its stages.

use std::collections::BTreeMap;

use flowc_runtime::spec::{self, CollectionId};
use flowc_runtime::sql::Context;

use super::Demand;
use super::reading::Reading;
use crate::bind::{Binder, Bound};
use crate::catalog::Catalog;
use crate::ir::{Lowered, Scalar, unsupported};
use crate::optimize;
use crate::plan::{DerivationPlan, Layout, Node, NodeId, Op, Plan, Unstable};

pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub id: CollectionId,
    pub(super) demand: &'a Demand,
    pub plan: &'a mut Plan,
    pub constants: &'a Context,
    pub readings: Vec<Reading>,
    /// Each transform's input, and the same rows once they are selected and due.
    pub reads: Vec<(NodeId, NodeId)>,
    pub result: DerivationPlan,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        catalog: &'a Catalog,
        id: CollectionId,
        demand: &'a Demand,
        plan: &'a mut Plan,
        constants: &'a Context,
    ) -> Self {
        let readings = catalog.transforms(id).iter().map(|_| Reading::default()).collect();
        let result = DerivationPlan {
            id,
            nodes: Vec::new(),
            notes: Vec::new(),
            fallback: None,
            unstable: Unstable::Fields(Default::default()),
            rounds: false,
        };
        Planner { catalog, id, demand, plan, constants, readings, reads: Vec::new(), result }
    }

    pub fn collection(&self) -> &'a spec::Collection {
        &self.catalog.pipeline.collections[self.id]
    }

    pub fn folded(&self, scalar: Scalar) -> Scalar {
        optimize::folded(scalar, self.constants)
    }

    pub fn add(&mut self, name: &str, op: Op, inputs: &[NodeId], layout: Option<Layout>) -> NodeId {
        self.result.nodes.push(Node { name: name.to_owned(), op, inputs: inputs.to_vec(), layout });
        self.result.nodes.len() - 1
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.result.notes.contains(&note) {
            self.result.notes.push(note);
        }
    }

    pub fn lower(mut self) -> Lowered<DerivationPlan> {
        let transforms = self.collection().transforms();
        if transforms.iter().any(|transform| transform.source == self.id) {
            return unsupported("it reads its own output");
        }
        let mut publishers = Vec::new();
        for (transform, spec) in transforms.iter().enumerate() {
            for statement in 0..spec.statements.len() {
                let here = |why: crate::ir::Unsupported| why.at(transform, statement);
                if let Some(query) = self
                    .bind(transform, statement)
                    .map_err(here)?
                    .query
                    .filter(|query| !query.is_empty())
                {
                    publishers.push(self.publisher(transform, statement, query).map_err(here)?);
                }
            }
        }
        self.open_reads(&publishers);
        self.finish(publishers)?;
        Ok(self.result)
    }

    fn bind(&mut self, transform: usize, statement: usize) -> Lowered<Bound> {
        let checked = &self.catalog.transforms(self.id)[transform].lambda.statements[statement];
        let resolved = &self.transform(transform).statements[statement];
        let spellings = checked.parameters.iter().map(|(spelling, _)| spelling.as_str());
        let parameters: BTreeMap<_, _> = spellings
            .zip(resolved.parameters.iter().map(|parameter| self.parameter(transform, parameter)))
            .collect();
        let mut bound =
            Binder::new(&mut self.plan.columns, self.constants, parameters, checked.volatile)
                .bind(&checked.sql)?;
        if let Some(query) = &mut bound.query {
            if query.outputs.len() != checked.columns.len() {
                return unsupported("SQLite reads its columns differently");
            }
            optimize::simplify(query, self.constants);
        }
        Ok(bound)
    }
}
