//! The inputs and the expressions of each kind of relation.

use flowc_runtime::spec::dataflow::{Header, OpaqueRead};
use flowc_runtime::sql::Aggregate;

use super::{
    AsOf, Engine, Gate, Gather, Grouping, Iterate, KeyedWrite, Match, Matching, OpaqueInput,
    Reduce, Rel, RelId, Window,
};
use crate::ir::{ColumnSet, Query, Scalar, Step};

/// Gives a relation's own expressions, its lists of steps and its queries, by either kind of reference.
macro_rules! parts {
    ($rel:expr, $iter:ident, $as_ref:ident) => {{
        let (mut scalars, mut steps, mut queries) = (Vec::new(), Vec::new(), Vec::new());
        match $rel {
            Rel::Extend { steps: own, .. } => steps.push(own),
            Rel::Project { branches: own, .. } | Rel::Gate { gate: Gate::Screen(own), .. } => {
                queries.extend(own)
            }
            Rel::Arrange { key: own, .. } | Rel::Gate { gate: Gate::Select(own), .. } => {
                scalars.push(own)
            }
            Rel::Rekey { key, .. } => scalars.extend(key),
            Rel::TopK { key, position, .. } => scalars.extend([key, position]),
            Rel::Match(join) => {
                let Match { keys, kind, .. } = join.$as_ref();
                scalars.extend(keys);
                if let Matching::Range { point, interval } = kind {
                    scalars.extend(interval.$iter().chain([point]));
                }
            }
            Rel::Window(window) => {
                let Window { key, peers, position, calls, .. } = window.$as_ref();
                scalars.extend([key, peers, position].into_iter().chain(calls.$iter()));
            }
            Rel::Iterate(iterate) => {
                let Iterate { initial, branches, .. } = iterate.$as_ref();
                scalars.extend(branches.$iter().chain([initial]).flat_map(|(_, values)| values));
            }
            Rel::Reduce(reduce) => {
                let Reduce { key, position, aggregates, document, .. } = reduce.$as_ref();
                scalars.extend([key, position]);
                scalars.extend(aggregates.$iter().map(|super::Aggregate { value, .. }| value));
                scalars.extend(document.$iter().map(|(.., value)| value));
            }
            Rel::AsOf(lookup) => {
                let AsOf { key, position, sign, values, gather, .. } = lookup.$as_ref();
                scalars.extend(key.$iter().chain(position).chain([sign]));
                scalars.extend(values.$iter().map(|(_, value)| value));
                if let Gather::List { rank, .. } = gather {
                    scalars.push(rank);
                }
            }
            Rel::Versions(versions) => {
                for KeyedWrite { key, position, rules, .. } in versions.writes.$iter() {
                    scalars.extend([key, position]);
                    queries.extend(rules);
                }
            }
            Rel::History { row: (Header { identity, arrival, clock }, document), .. } => {
                scalars.extend([identity, arrival, clock, document])
            }
            Rel::Opaque {
                engine: Engine::SqliteTable(all, _) | Engine::ModuleTable(all, _),
                ..
            } => {
                for OpaqueInput { key, position, read, document, .. } in all {
                    let OpaqueRead { transform, identity, arrival, time, partition } = read;
                    scalars.extend([key, position, document]);
                    scalars.extend([transform, identity, arrival, time, partition]);
                }
            }
            _ => {}
        }
        (scalars, steps, queries)
    }};
}

impl Rel {
    fn parts(&self) -> (Vec<&Scalar>, Vec<&Vec<Step>>, Vec<&Query>) {
        parts!(self, iter, as_ref)
    }

    pub fn parts_mut(&mut self) -> (Vec<&mut Scalar>, Vec<&mut Vec<Step>>, Vec<&mut Query>) {
        parts!(self, iter_mut, as_mut)
    }

    /// All that it computes itself, as queries.
    pub fn queries(&self) -> Vec<Query> {
        let (scalars, steps, queries) = self.parts();
        let own = Query {
            steps: steps.into_iter().flatten().cloned().collect(),
            outputs: scalars.into_iter().cloned().collect(),
        };
        [own].into_iter().chain(queries.into_iter().cloned()).collect()
    }

    /// Applies `change` to every part of its expressions, innermost first.
    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Scalar)) {
        let (scalars, steps, queries) = self.parts_mut();
        scalars.into_iter().for_each(|scalar| scalar.rewrite(change));
        steps.into_iter().flatten().for_each(|step| step.rewrite(change));
        queries.into_iter().for_each(|query| query.rewrite(change));
    }

    /// The columns of its inputs that it uses itself.
    pub fn uses(&self) -> ColumnSet {
        let mut used: ColumnSet = self.queries().iter().flat_map(Query::free).collect();
        match self {
            Rel::Rename { columns, .. } => used.extend(columns.values()),
            Rel::Gate { uses, .. } | Rel::Opaque { engine: Engine::Log(_, uses), .. } => {
                used.extend(uses)
            }
            Rel::Versions(versions) => used
                .retain(|column| !versions.writes.iter().any(|write| write.old.contains(column))),
            Rel::Export { attributes, .. } => used.extend(attributes.values()),
            Rel::Write { key, document, .. } => used.extend([key, document]),
            _ => {}
        }
        used
    }

    /// Whether one of its own expressions can stop the run.
    pub fn may_fail(&self) -> bool {
        self.queries().iter().any(Query::may_fail)
    }

    /// Whether it takes SQL's `sum` for each read, which fails if that overflows.
    pub fn may_overflow(&self) -> bool {
        let Rel::AsOf(lookup) = self else { return false };
        matches!(&lookup.gather, Gather::Totals(all) if all.iter().any(|total| total.function() == Aggregate::Sum))
    }

    pub fn inputs(&self) -> Vec<RelId> {
        match self {
            Rel::Get { .. } | Rel::Previous { .. } | Rel::Unit => Vec::new(),
            Rel::Gate { input, gate, .. } => match gate {
                Gate::Due { clocks: others, .. } | Gate::Sequenced { all: others, .. } => {
                    [&[*input], &others[..]].concat()
                }
                Gate::Valve { faults, .. } => vec![*input, *faults],
                _ => vec![*input],
            },
            Rel::Rename { input, .. }
            | Rel::Extend { input, .. }
            | Rel::Project { input, .. }
            | Rel::Arrange { input, .. }
            | Rel::Rekey { input, .. }
            | Rel::TopK { input, .. }
            | Rel::History { input, .. }
            | Rel::Check { input }
            | Rel::Export { input, .. }
            | Rel::Write { input, .. } => vec![*input],
            Rel::Union { inputs, .. } | Rel::Opaque { engine: Engine::Log(inputs, _), .. } => {
                inputs.clone()
            }
            Rel::Join { sides, .. } => sides.to_vec(),
            Rel::Match(join) => join.sides.to_vec(),
            Rel::Window(window) => vec![window.input],
            Rel::Iterate(iterate) => {
                [&iterate.initial].into_iter().chain(&iterate.branches).map(|(id, _)| *id).collect()
            }
            Rel::Reduce(reduce) => vec![reduce.input],
            Rel::AsOf(lookup) => vec![lookup.reads, lookup.entries],
            Rel::Versions(versions) => versions.writes.iter().map(|write| write.input).collect(),
            Rel::Opaque {
                engine: Engine::SqliteTable(all, _) | Engine::ModuleTable(all, _),
                ..
            } => all.iter().map(|reads| reads.input).collect(),
            Rel::Faults { given, attempted } => [&given[..], attempted].concat(),
        }
    }

    /// The inputs whose columns its rows also have.
    pub fn passed_on(&self) -> Vec<RelId> {
        match self {
            Rel::Extend { input, .. }
            | Rel::Arrange { input, .. }
            | Rel::Rekey { input, .. }
            | Rel::Gate { input, .. } => vec![*input],
            Rel::Union { .. }
            | Rel::Join { .. }
            | Rel::Match(_)
            | Rel::TopK { .. }
            | Rel::Window(_) => self.inputs(),
            Rel::Reduce(reduce) if matches!(reduce.grouping, Grouping::Reads(_)) => {
                vec![reduce.input]
            }
            Rel::AsOf(lookup) => vec![lookup.reads],
            _ => Vec::new(),
        }
    }
}
