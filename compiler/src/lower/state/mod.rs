//! Finds the relations that stateful lambdas maintain.
//!
//! First each table gets a [`Model`], from the statements that write it. Then each query over the
//! tables becomes a stream of joins and lookups, followed by steps that touch no table.

mod access;
mod contents;
mod last_read;
mod lookup;
mod matching;
mod model;
mod partition;
mod scan_order;
mod symmetric;
mod totals;
mod ungroup;
mod versions;

use std::rc::Rc;

pub use model::Mirror;
pub use versions::Versions;

use super::planner::Planner;
use super::publisher::Publisher;
use crate::catalog::Table;
use crate::ir::{Function, Lowered, Query, Scalar, Unsupported, Write, unsupported};
use crate::plan::OnFailure;

/// A bound statement.
#[derive(Clone)]
pub struct Statement {
    pub transform: usize,
    pub index: usize,
    pub write: Option<Write>,
    /// For a write, its RETURNING: a scan of the table that stands for the rows written.
    pub query: Option<Query>,
}

impl Statement {
    pub fn blame(&self, why: Unsupported) -> Unsupported {
        why.at(self.transform, self.index)
    }

    /// Every expression and step of the statement.
    pub fn queries(&self) -> impl Iterator<Item = Query> {
        self.write.iter().map(Write::to_query).chain(self.query.clone())
    }
}

/// What a table holds at each position.
#[derive(Clone)]
pub enum Model {
    /// Nothing writes it.
    Empty,
    Mirror(Rc<Mirror>),
    Versions(Rc<Versions>),
}

impl<'a> Planner<'a> {
    pub fn tables(&self) -> &'a [Table] {
        self.catalog.collections[self.id].derive.as_ref().map_or(&[], |derive| &derive.tables)
    }

    /// The table's model, if it is a mirror whose rows never expire.
    fn lasting_mirror(&self, table: usize) -> Option<&Rc<Mirror>> {
        match &self.models[table] {
            Some(Model::Mirror(mirror)) if mirror.expiry.is_none() => Some(mirror),
            _ => None,
        }
    }

    /// The publishers of all the statements.
    pub fn publishers(&mut self, statements: &[Statement]) -> Lowered<Vec<Publisher>> {
        statements.iter().try_for_each(|statement| {
            self.check_lowerable(statement).map_err(|why| statement.blame(why))
        })?;
        self.model_tables(statements)?;
        let mut queries = Vec::new();
        for statement in statements {
            if let Some(query) = self
                .returned_rows(statement)
                .map_err(|why| statement.blame(why))?
                .filter(|query| !query.is_empty())
            {
                queries.push((statement, query));
            }
        }
        if let Some(merged) = self.symmetric_join(&queries).or_else(|| {
            // To be set aside, each read has to be seen to fail.
            (self.plan.on_failure == OnFailure::Stop)
                .then(|| self.grouped_totals(statements, &queries))?
        }) {
            self.result.regroups_reads = true;
            return Ok(vec![merged]);
        }
        self.result.early = self.early_sides(&queries);
        let publisher = |(statement, query): (&Statement, Query)| {
            let (stream, query) =
                self.read_tables(statement, query).map_err(|why| statement.blame(why))?;
            self.publisher(statement, stream, query).map_err(|why| statement.blame(why))
        };
        let mut publishers: Vec<_> = queries.into_iter().map(publisher).collect::<Lowered<_>>()?;
        if let [only] = &mut publishers[..] {
            self.keep_last_reads(only);
        }
        Ok(publishers)
    }

    fn check_lowerable(&self, statement: &Statement) -> Lowered<()> {
        let tables: Vec<_> = statement
            .queries()
            .flat_map(|query| query.tables())
            .chain(statement.write.as_ref().map(|write| write.table))
            .collect();
        if statement.queries().any(|query| query.has(is_changes)) {
            return Err(Unsupported::new("`changes()` depends on what an earlier statement did")
                .rewrite("to publish only what a statement wrote, give that statement a RETURNING clause"));
        }
        if let Some((table, obstacle)) = tables
            .iter()
            .map(|table| &self.tables()[*table])
            .find_map(|table| Some((table, table.obstacle?)))
        {
            return unsupported(format!("the table `{}` {obstacle}", table.name));
        }
        if !tables.is_empty() && statement.queries().any(|query| query.has(Scalar::is_volatile)) {
            return unsupported("it uses a table together with random() or the current time");
        }
        Ok(())
    }
}

fn is_changes(scalar: &Scalar) -> bool {
    matches!(scalar, Scalar::Call(Function::Volatile(name), _) if name == "changes")
}
