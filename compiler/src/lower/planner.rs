//! The state of planning one derivation, and the order of its stages.

use std::collections::BTreeMap;

use flowc_runtime::spec::{self, CollectionId};
use flowc_runtime::sql::Context;

use super::Demand;
use super::inexact::Origins;
use super::order::ColumnClasses;
use super::reading::Reading;
use super::state::{Model, Statement};
use super::strategy::merge_of;
use crate::bind::{Binder, Bound};
use crate::catalog::Catalog;
use crate::ir::{ColumnSet, Lowered, Present, Query, Scalar, Unsupported, unsupported};
use crate::optimize;
use crate::plan::{DerivationPlan, Layout, Members, Merge, Node, NodeId, OnFailure, Op, Plan};

pub struct Planner<'a> {
    pub catalog: &'a Catalog,
    pub id: CollectionId,
    pub(super) demand: &'a Demand,
    pub plan: &'a mut Plan,
    pub constants: &'a Context,
    pub readings: Vec<Reading>,
    /// For each transform, whether its source's strategies do more to a row than set members of it.
    pub reduces_updates: Vec<bool>,
    /// Each transform's input, and the same rows once they are selected and due.
    pub reads: BTreeMap<usize, (NodeId, NodeId)>,
    /// Each table's, once it is known.
    pub models: Vec<Option<Model>>,
    /// The tables that a grouped aggregate stands in for.
    pub totalled: Vec<usize>,
    /// Queries that are run only for their failures, each with its name and its transform.
    pub checks: Vec<(String, usize, Query)>,
    /// Every column that a program uses, so that a list need hold no other.
    pub unpacked: ColumnSet,
    /// The classes of the columns of those lists.
    pub listed: ColumnClasses,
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
        let readings = (0..catalog.transforms(id).len()).map(Reading::new).collect();
        let reduces = |transform: &spec::Transform| {
            merge_of(&catalog.collections[transform.source].definition.read) == Merge::General
        };
        let result = DerivationPlan {
            id,
            nodes: Vec::new(),
            notes: Vec::new(),
            early: Vec::new(),
            fallback: None,
            unstable: Members::NONE,
            regroups_reads: false,
            rounded: Members::NONE,
        };
        Planner {
            catalog,
            id,
            demand,
            plan,
            constants,
            readings,
            reduces_updates: catalog.pipeline.collections[id]
                .transforms()
                .iter()
                .map(reduces)
                .collect(),
            reads: BTreeMap::new(),
            models: Vec::new(),
            totalled: Vec::new(),
            checks: Vec::new(),
            unpacked: ColumnSet::new(),
            listed: ColumnClasses::default(),
            result,
        }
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

    /// Plans the derivation as relations if it can, and otherwise on the SQLite operator.
    pub fn plan(mut self) -> (DerivationPlan, Option<Origins>) {
        if self.collection().python().is_some() {
            self.plan_python();
            return (self.result, None);
        }
        let why = match self.lower() {
            Ok(origins) => return (self.result, Some(origins)),
            Err(why) => why,
        };
        let mut planner =
            Planner::new(self.catalog, self.id, self.demand, self.plan, self.constants);
        let statements = planner.bind_all().ok();
        planner.plan_sqlite(statements.as_deref(), why);
        (planner.result, None)
    }

    /// What SQLite has said of each statement.
    pub fn checked_statements(&self) -> impl Iterator<Item = &'a crate::catalog::Statement> {
        self.catalog.transforms(self.id).iter().flat_map(|transform| &transform.lambda.statements)
    }

    fn lower(&mut self) -> Lowered<Origins> {
        if self.collection().transforms().iter().any(|transform| transform.source == self.id) {
            return unsupported("it reads its own output");
        }
        let statements = self.bind_all()?;
        if self.plan.on_failure == OnFailure::SetAside && !self.can_screen_reads()? {
            return self.attempt(&statements);
        }
        // A read that is not yet due sorts after all that are, unless it outranks some of them. So it
        // shows only if it publishes, or fails.
        let shows = |statement: &&Statement| {
            statement.query.is_some()
                || statement
                    .write
                    .as_ref()
                    .is_some_and(|write| !matches!(write.present, Present::Delete { .. }))
        };
        let outranks = |transform: &usize| {
            (0..self.readings.len()).any(|other| self.rank(other) > self.rank(*transform))
        };
        let visible: Vec<_> = statements
            .iter()
            .filter(shows)
            .map(|statement| statement.transform)
            .chain((0..self.readings.len()).filter(outranks))
            .collect();
        self.open_reads(&visible);
        let publishers = self.publishers(&statements)?;
        self.screen_reads(&publishers);
        self.finish(&publishers)?;
        self.check_unread_tables();
        self.add_checks();
        Ok(self.origins(&publishers))
    }

    fn bind_all(&mut self) -> Lowered<Vec<Statement>> {
        if let Some(setting) = self.catalog.collections[self.id]
            .derive
            .as_ref()
            .and_then(|derive| derive.setting.as_ref())
        {
            return Err(Unsupported::new(format!(
                "a migration runs `{setting}`, which can change what SQL gives"
            ))
            .rewrite("leave it out; GLOB is a LIKE that tells upper from lower case"));
        }
        let places =
            self.collection().transforms().iter().enumerate().flat_map(|(transform, spec)| {
                (0..spec.statements.len()).map(move |index| (transform, index))
            });
        let bind = |(transform, index)| {
            let Bound { write, query } =
                self.bind(transform, index).map_err(|why| why.at(transform, index))?;
            Ok(Statement { transform, index, write, query })
        };
        places.map(bind).collect()
    }

    pub(super) fn bind(&mut self, transform: usize, statement: usize) -> Lowered<Bound> {
        let checked = &self.catalog.transforms(self.id)[transform].lambda.statements[statement];
        let resolved = &self.transform(transform).statements[statement];
        let spellings = checked.parameters.iter().map(|(spelling, _)| spelling.as_str());
        let parameters: BTreeMap<_, _> = spellings
            .zip(resolved.parameters.iter().map(|parameter| self.parameter(transform, parameter)))
            .collect();
        let tables = self.tables();
        let mut bound = Binder::new(
            &mut self.plan.columns,
            self.constants,
            tables,
            parameters,
            checked.volatile,
        )
        .bind(&checked.sql)?;
        if let Some(write) = &mut bound.write {
            write.as_query(|query| optimize::simplify(query, self.constants));
        }
        if let Some(query) = &mut bound.query {
            if query.outputs.len() != checked.columns.len() {
                return unsupported("SQLite reads its columns differently");
            }
            optimize::simplify(query, self.constants);
        }
        Ok(bound)
    }
}
