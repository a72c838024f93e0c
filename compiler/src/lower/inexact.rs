//! Finds the members in which `verify` has to allow a difference from SQLite.

use std::collections::BTreeMap;

use flowc_runtime::sql::Aggregate;

use super::order::is_aggregated_in_order;
use super::planner::Planner;
use super::publisher::Publisher;
use super::state::Model;
use super::stream::Stream;
use crate::ir::{ColumnId, ColumnSet, Columns, Need, Query, Scalar, Step};
use crate::plan::{DerivationPlan, Gather, Members, Node, Op, Reducer};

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
            Step::Union { branches, columns } => {
                for (at, column) in columns.iter().enumerate() {
                    self.define(*column, branches.iter().map(|branch| &branch.outputs[at]));
                }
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

impl Planner<'_> {
    pub fn origins(&mut self, publishers: &[Publisher]) -> Origins {
        let mut origins = Origins::default();
        for Publisher { stream, steps, template, .. } in publishers {
            self.trace(stream, &mut origins);
            origins.add_query(steps, template.base.iter().chain(template.members.values()));
            let named = template
                .members
                .iter()
                .map(|(name, field)| (Members::Named([name.clone()].into()), columns_in(field)));
            origins.members.extend(named);
            let base = template.base.iter().flat_map(columns_in);
            match self.passed_through(template) {
                Some(_) => origins.passed_on.extend(base),
                None => origins.members.push((Members::All, base.collect())),
            }
        }
        origins
    }

    fn trace(&mut self, stream: &Stream, origins: &mut Origins) {
        match stream {
            Stream::Read(reading) => {
                let transform = self.readings[*reading].transform;
                for column in self.readings[*reading].columns() {
                    origins.define(column, [&self.moved(column.into(), *reading, transform)]);
                }
            }
            Stream::Local { input, steps, .. } => {
                origins.add_query(steps, []);
                self.trace(input, origins);
            }
            Stream::Join(join) => join.sides.iter().for_each(|side| self.trace(side, origins)),
            Stream::Lookup(lookup) => {
                let ((entries, _, program), (first, carried)) = (&lookup.entries, lookup.carried());
                for (at, column) in carried.iter().enumerate() {
                    origins.define(*column, program.iter().map(|query| &query.outputs[first + at]));
                    origins.sums.extend(
                        matches!(&lookup.gather, Gather::Totals(totals) if adds(totals[at].function()))
                            .then_some(column),
                    );
                }
                [&lookup.input, entries].into_iter().for_each(|input| self.trace(input, origins));
            }
            Stream::Grouped(grouped) => {
                for (column, reducer, value) in &grouped.cells {
                    origins.define(*column, [value]);
                    origins.sums.extend((*reducer == Reducer::Add).then_some(column));
                }
            }
            Stream::Versions(table) => {
                let Some(Model::Versions(versions)) = self.models[*table].clone() else { return };
                let stored = self.versions_node(&versions).1.columns;
                for own in &versions.writes {
                    origins.add_query(&own.steps, own.write.rows().flatten());
                    for (at, column) in stored.iter().enumerate() {
                        origins.define(*column, own.write.rows().map(|row| &row[at]));
                        origins.define(own.write.old[at], [&(*column).into()]);
                    }
                    self.trace(&own.stream, origins);
                }
            }
        }
    }
}

/// The columns that `reader` reads which have some of the `members` of an `earlier` derivation.
fn read_of(
    reader: &DerivationPlan,
    earlier: &[DerivationPlan],
    columns: &Columns,
    members: fn(&DerivationPlan) -> &Members,
) -> BTreeMap<ColumnId, Members> {
    let mut found = BTreeMap::new();
    for node in &reader.nodes {
        let Op::Input { collection, used, .. } = &node.op else { continue };
        let Some(members) = earlier.iter().find(|source| source.id == *collection).map(members)
        else {
            continue;
        };
        let has = |column: &&ColumnId| match &columns[**column].need {
            Some(Need::Member(name)) => members.contains(name),
            Some(Need::Document) => *members != Members::NONE,
            _ => false,
        };
        found.extend(used.iter().filter(has).map(|column| (*column, members.clone())));
    }
    found
}

/// What is computed from a value that is unstable or rounded is so too.
pub fn spread(derivations: &mut [DerivationPlan], origins: &[Option<Origins>], columns: &Columns) {
    for (index, origins) in origins.iter().enumerate() {
        let (earlier, [reader, ..]) = derivations.split_at_mut(index) else { continue };
        let has_unstable_rows = |node: &Node| {
            let Op::Input { collection, .. } = node.op else { return false };
            earlier.iter().any(|source| source.id == collection && source.unstable == Members::All)
        };
        if reader.nodes.iter().any(has_unstable_rows)
            || !read_of(reader, earlier, columns, |source| &source.unstable).is_empty()
        {
            reader.unstable = Members::All;
        }
        let read = read_of(reader, earlier, columns, |source| &source.rounded);
        reader.rounded = match origins {
            Some(origins) => origins.rounded(&read),
            None if read.is_empty() => Members::NONE,
            None => Members::All,
        };
    }
}
