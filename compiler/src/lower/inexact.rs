//! Finds the members in which `verify` has to allow a difference from SQLite.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::Reducer;
use flowc_runtime::sql::Aggregate;

use super::order::is_aggregated_in_order;
use super::publisher::Publisher;
use super::scope::Scope;
use super::template::passed_through;
use crate::ir::{Attribute, ColumnId, ColumnSet, Query, Scalar, Step};
use crate::rel::{Derivation, Findings, Gather, Graph, Members, Rel};

/// What the documents of a lowered derivation are computed from.
#[derive(Default)]
pub struct Origins {
    /// Some members, with the columns that their values use.
    members: Vec<(Members, ColumnSet)>,
    /// The columns of source documents whose members are published as they are.
    passed_on: ColumnSet,
    uses: BTreeMap<ColumnId, ColumnSet>,
    /// The sums whose terms are added in another order than SQLite's.
    sums: ColumnSet,
}

fn adds(function: Aggregate) -> bool {
    matches!(function, Aggregate::Sum | Aggregate::Total | Aggregate::Average)
}

/// The columns that a value is made of. A subquery's conditions only choose its row.
fn columns_in(value: &Scalar) -> ColumnSet {
    match value {
        Scalar::Call(_, arguments) => arguments.iter().flat_map(columns_in).collect(),
        Scalar::Subquery(query) => columns_in(&query.outputs[0]),
        _ => value.column().into_iter().collect(),
    }
}

impl Origins {
    fn define<'s>(&mut self, column: ColumnId, values: impl IntoIterator<Item = &'s Scalar>) {
        self.uses.entry(column).or_default().extend(values.into_iter().flat_map(columns_in));
    }

    fn add_query<'s>(&mut self, steps: &[Step], outputs: impl IntoIterator<Item = &'s Scalar>) {
        let query =
            Query { steps: steps.to_vec(), outputs: outputs.into_iter().cloned().collect() };
        query.walk(&mut |step| self.add_step(step), &mut |_| ());
    }

    fn add_step(&mut self, step: &Step) {
        match step {
            Step::Let { column, value, .. } => self.define(*column, [value]),
            Step::Each { arguments, .. } => {
                step.defines().into_iter().for_each(|column| self.define(column, arguments))
            }
            Step::Unpack { list, columns, .. } => {
                columns.iter().for_each(|column| self.define(*column, [list]))
            }
            Step::Union { branches, columns } => {
                for (at, column) in columns.iter().enumerate() {
                    self.define(*column, branches.iter().map(|branch| &branch.outputs[at]));
                }
            }
            Step::Recursive { initial, branches, columns, .. } => {
                for (at, column) in columns.iter().enumerate() {
                    self.define(
                        *column,
                        initial.iter().chain(branches).map(|branch| &branch.outputs[at]),
                    );
                }
            }
            Step::Window { calls, .. } => {
                calls.0.iter().for_each(|(column, call)| self.define(*column, [&call.value]));
                self.sums.extend(calls.sums());
            }
            Step::Aggregate { input, keys, calls } => {
                keys.iter().for_each(|(column, key, _)| self.define(*column, [key]));
                calls.iter().for_each(|call| self.define(call.column, &call.arguments));
                let sums = calls
                    .iter()
                    .filter(|call| adds(call.function) && !is_aggregated_in_order(input));
                self.sums.extend(sums.map(|call| call.column));
            }
            _ => {}
        }
    }

    fn add_branches(&mut self, branches: &[Query], columns: &[ColumnId]) {
        for Query { steps, outputs } in branches {
            self.add_query(steps, outputs);
            columns.iter().zip(outputs).for_each(|(column, value)| self.define(*column, [value]));
        }
    }

    fn add_relation(&mut self, rel: &Rel) {
        match rel {
            Rel::Rename { columns, .. } => {
                columns.iter().for_each(|(new, old)| self.define(*new, [&(*old).into()]))
            }
            Rel::Extend { steps, .. } => self.add_query(steps, []),
            Rel::Project { branches, columns, .. } => self.add_branches(branches, columns),
            Rel::AsOf(lookup) => {
                for (at, (column, value)) in lookup.values.iter().enumerate() {
                    self.define(*column, [value]);
                    let is_sum =
                        matches!(&lookup.gather, Gather::Totals(all) if adds(all[at].function()));
                    self.sums.extend(is_sum.then_some(column));
                }
            }
            Rel::Reduce(reduce) => {
                for each in &reduce.aggregates {
                    self.define(each.column, [&each.value]);
                    self.sums.extend((each.reducer == Reducer::Add).then_some(each.column));
                }
            }
            Rel::Versions(versions) => {
                for write in &versions.writes {
                    self.add_branches(&write.rules, &versions.version);
                    let pairs = write.old.iter().zip(&versions.version);
                    pairs.for_each(|(old, stored)| self.define(*old, [&(*stored).into()]));
                }
            }
            _ => {}
        }
    }

    /// The members that hold a sum, given those of each column that is read.
    fn rounded(&self, read: &BTreeMap<ColumnId, Members>) -> Members {
        let mut inexact: ColumnSet = self.sums.iter().chain(read.keys()).copied().collect();
        while let Some((column, _)) = self
            .uses
            .iter()
            .find(|(column, used)| !inexact.contains(column) && !used.is_disjoint(&inexact))
        {
            inexact.insert(*column);
        }
        let own = self
            .members
            .iter()
            .filter(|(_, used)| !used.is_disjoint(&inexact))
            .map(|(members, _)| members);
        let mut rounded = Members::NONE;
        own.chain(self.passed_on.iter().filter_map(|column| read.get(column)))
            .for_each(|members| rounded.add(members.clone()));
        rounded
    }
}

/// Whether a query has a sum whose terms may be added in another order than SQLite's.
pub fn adds_in_open_order(query: &Query) -> bool {
    let mut origins = Origins::default();
    origins.add_query(&query.steps, &query.outputs);
    !origins.sums.is_empty()
}

pub fn origins(scope: &Scope, publishers: &[Publisher]) -> Origins {
    let mut origins = Origins::default();
    for Publisher { stream, steps, template, .. } in publishers {
        scope
            .graph
            .order([*stream])
            .into_iter()
            .for_each(|id| origins.add_relation(&scope.graph[id]));
        origins.add_query(steps, template.base.iter().chain(template.members.values()));
        let named = template
            .members
            .iter()
            .map(|(name, field)| (Members::Named([name.clone()].into()), columns_in(field)));
        origins.members.extend(named);
        let base = template.base.iter().flat_map(columns_in);
        match passed_through(scope, template) {
            Some(_) => origins.passed_on.extend(base),
            None => origins.members.push((Members::All, base.collect())),
        }
    }
    origins
}

/// The columns that `relations` read which have some of the `members` of an `earlier` derivation.
fn read_of(
    relations: &[&Rel],
    earlier: &[Derivation],
    members: fn(&Findings) -> &Members,
) -> BTreeMap<ColumnId, Members> {
    let mut found = BTreeMap::new();
    for rel in relations {
        let Rel::Get { collection, attributes, .. } = rel else { continue };
        let Some(source) = earlier.iter().find(|source| source.id == *collection) else { continue };
        let members = members(&source.findings);
        let has = |(attribute, _): &(&Attribute, _)| match attribute {
            Attribute::Member(name) => members.contains(name),
            Attribute::Document => *members != Members::NONE,
            _ => false,
        };
        found.extend(attributes.iter().filter(has).map(|(_, column)| (*column, members.clone())));
    }
    found
}

/// What is computed from a value that is unstable or rounded is so too.
pub fn spread(graph: &Graph, derivations: &mut [Derivation], origins: &[Option<Origins>]) {
    for (index, origins) in origins.iter().enumerate() {
        let (earlier, [reader, ..]) = derivations.split_at_mut(index) else { continue };
        let relations = Vec::from_iter(
            graph.order(reader.roots.iter().copied()).into_iter().map(|id| &graph[id]),
        );
        let is_read = |source: &&Derivation| {
            relations
                .iter()
                .any(|rel| matches!(rel, Rel::Get { collection, .. } if *collection == source.id))
        };
        let sources = Vec::from_iter(earlier.iter().filter(is_read).map(|source| &source.findings));
        reader.findings.has_open_order |= sources.iter().any(|source| source.has_open_order);
        if sources.iter().any(|source| source.unstable == Members::All)
            || !read_of(&relations, earlier, |source| &source.unstable).is_empty()
        {
            reader.findings.unstable = Members::All;
        }
        let read = read_of(&relations, earlier, |source| &source.rounded);
        reader.findings.rounded.add(match origins {
            Some(origins) => origins.rounded(&read),
            None if read.is_empty() => Members::NONE,
            None => Members::All,
        });
    }
}
