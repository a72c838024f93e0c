//! Binds a derivation's statements to the documents that they read.

use std::collections::BTreeMap;

use super::reading::parameter;
use super::scope::Scope;
use crate::bind::{Binder, Bound};
use crate::ir::{Function, Lowered, Query, Scalar, Unsupported, Write, unsupported};
use crate::rel::StatementId;
use crate::simplify::simplify;

#[derive(Clone)]
pub struct Statement {
    pub transform: usize,
    pub index: usize,
    pub write: Option<Write>,
    /// For a write, its RETURNING: a scan of the table that stands for the rows written.
    pub query: Option<Query>,
    /// Its queries that mix affinities, as they were before they were simplified.
    pub mixed: Vec<Query>,
}

impl Statement {
    pub fn id(&self) -> StatementId {
        (self.transform, self.index)
    }

    pub fn blame(&self, why: Unsupported) -> Unsupported {
        why.at(self.transform, self.index)
    }

    /// Every expression and step of the statement.
    pub fn queries(&self) -> impl Iterator<Item = Query> {
        self.write.iter().map(Write::to_query).chain(self.query.clone())
    }

    /// Whether it calls `changes()`.
    pub fn counts_changes(&self) -> bool {
        let changes = Function::Volatile("changes".into());
        let is_changes = |scalar: &Scalar| scalar.call_of(&changes).is_some();
        self.queries().any(|query| query.has(is_changes))
    }
}

pub fn bind_all(scope: &mut Scope) -> Lowered<Vec<Statement>> {
    let derive = scope.catalog.collections[scope.id].derive.as_ref();
    if let Some(setting) = derive.and_then(|derive| derive.setting.as_ref()) {
        let reason = format!("a migration runs `{setting}`, which can change what SQL gives");
        return Err(Unsupported::new(reason)
            .rewrite("leave it out; GLOB is a LIKE that tells upper from lower case"));
    }
    let places = scope.transforms().iter().enumerate().flat_map(|(transform, spec)| {
        (0..spec.statements.len()).map(move |index| (transform, index))
    });
    let bind = |(transform, index)| {
        let bound =
            as_written(scope, (transform, index)).map_err(|why| why.at(transform, index))?;
        let queries = bound.write.iter().map(Write::to_query).chain(bound.query.clone());
        let mixed = queries.filter(|query| query.has(super::state::is_mixed)).collect();
        let Bound { write, query } = simplified(scope, bound);
        Ok(Statement { transform, index, write, query, mixed })
    };
    places.map(bind).collect()
}

pub fn bind(scope: &mut Scope, id: StatementId) -> Lowered<Bound> {
    as_written(scope, id).map(|bound| simplified(scope, bound))
}

fn as_written(scope: &mut Scope, (transform, index): StatementId) -> Lowered<Bound> {
    let checked = &scope.catalog.transforms(scope.id)[transform].lambda.statements[index];
    let resolved = &scope.transform(transform).statements[index];
    let spellings = checked.parameters.iter().map(|(spelling, _)| spelling.as_str());
    let values = resolved.parameters.iter().map(|each| parameter(scope, transform, each));
    let parameters: BTreeMap<_, _> = spellings.zip(values).collect();
    let (tables, constants) = (scope.tables(), scope.constants);
    let binder =
        Binder::new(&mut scope.graph.columns, constants, tables, parameters, checked.volatile);
    let bound = { binder }.bind(&checked.sql)?;
    if bound.query.as_ref().is_some_and(|query| query.outputs.len() != checked.columns.len()) {
        return unsupported("SQLite reads its columns differently");
    }
    Ok(bound)
}

fn simplified(scope: &Scope, mut bound: Bound) -> Bound {
    bound
        .write
        .iter_mut()
        .for_each(|write| write.as_query(|query| simplify(query, scope.constants)));
    bound.query.iter_mut().for_each(|query| simplify(query, scope.constants));
    bound
}
