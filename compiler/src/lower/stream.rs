//! The rows that a program runs on, and the nodes that make them.
//!
//! A stream says what its rows are. Its nodes are added only once it is known which columns are
//! needed of it, so that no operator carries any other.

use flowc_runtime::dataflow::{DocumentReducer, Keep, Total};
use flowc_runtime::sql::{Aggregate, Collation};

use super::determine::{Dependencies, Dependency};
use super::planner::Planner;
use super::state::Model;
use crate::ir::{ColumnId, ColumnSet, Function, Need, Query, Scalar, Step, defined};
use crate::optimize;
use crate::plan::{Gather, Layout, NodeId, Op, Program, Reduce, Reducer, Site};

#[derive(Clone, PartialEq)]
pub enum Stream {
    /// The documents of a reading.
    Read(usize),
    /// Steps that touch no table. `ordinal` numbers their rows, if there can be several.
    Local {
        input: Box<Stream>,
        steps: Vec<Step>,
        ordinal: Option<ColumnId>,
    },
    Join(Box<Join>),
    Lookup(Box<Lookup>),
    Grouped(Box<Grouped>),
    /// The changes to a table that is written by key.
    Versions(usize),
}

#[derive(Clone, PartialEq)]
pub struct Join {
    pub sides: [Stream; 2],
    pub keys: [Scalar; 2],
    /// A row of the first side matches at most one of the second.
    pub unique: bool,
}

/// Each row of `input`, with `columns` that tell what a table holds for `key` at `position`.
#[derive(Clone, PartialEq)]
pub struct Lookup {
    pub input: Stream,
    pub transform: usize,
    pub table: String,
    pub key: Scalar,
    pub position: Scalar,
    /// A stream, the transform that it belongs to, and a program that makes the table's entries of it.
    pub entries: (Stream, usize, Program),
    pub gather: Gather,
    pub columns: Vec<ColumnId>,
}

/// One row for each `key`, with `cells` and with the columns of the last document that passes `steps`.
#[derive(Clone, PartialEq)]
pub struct Grouped {
    pub transform: usize,
    pub steps: Vec<Step>,
    pub key: Scalar,
    pub position: Scalar,
    pub cells: Vec<(ColumnId, Reducer, Scalar)>,
    /// The parts of the key, each as the row holds it and as the document gives it.
    pub equal: Vec<(Scalar, Scalar)>,
}

impl Lookup {
    /// An entry has a key, a position and a sign. From this output on, it has a value for each of these.
    pub fn carried(&self) -> (usize, &[ColumnId]) {
        match &self.gather {
            Gather::List { columns, .. } => (5, &columns[1..]),
            _ => (3, &self.columns),
        }
    }
}

pub fn free(program: &Program) -> ColumnSet {
    program.iter().flat_map(Query::free).collect()
}

impl Stream {
    /// The stream whose rows this one extends.
    fn input(&self) -> Option<&Stream> {
        match self {
            Stream::Local { input, .. } => Some(input),
            Stream::Join(join) => Some(&join.sides[0]),
            Stream::Lookup(lookup) => Some(&lookup.input),
            Stream::Read(_) | Stream::Grouped(_) | Stream::Versions(_) => None,
        }
    }

    /// The columns that order the rows that come from one document.
    pub fn ordinals(&self) -> Vec<ColumnId> {
        let own = if let Stream::Local { ordinal, .. } = self { *ordinal } else { None };
        self.input().map(Stream::ordinals).into_iter().flatten().chain(own).collect()
    }

    /// Whether those are enough to give them the order that SQLite does.
    pub fn is_ordered(&self) -> bool {
        let own = match self {
            Stream::Local { input, steps, ordinal } => {
                super::order::is_ordered(steps)
                    && (ordinal.is_none() || input.ordinals().is_empty())
            }
            Stream::Join(join) => join.unique && join.sides[1].is_ordered(),
            _ => true,
        };
        own && self.input().is_none_or(Stream::is_ordered)
    }

    /// Whether its rows leave the worker of the document that they come from.
    pub fn is_exchanged(&self) -> bool {
        matches!(self, Stream::Join(_) | Stream::Lookup(_))
            || self.input().is_some_and(Stream::is_exchanged)
    }
}

impl Planner<'_> {
    pub fn columns_of(&self, stream: &Stream) -> ColumnSet {
        let own = match stream {
            Stream::Read(reading) => self.readings[*reading].columns(),
            Stream::Local { steps, .. } => defined(steps),
            Stream::Join(join) => self.columns_of(&join.sides[1]),
            Stream::Lookup(lookup) => lookup.columns.iter().copied().collect(),
            Stream::Grouped(grouped) => grouped
                .cells
                .iter()
                .map(|cell| cell.0)
                .chain(self.readings[grouped.transform].columns())
                .collect(),
            Stream::Versions(_) => ColumnSet::new(),
        };
        stream
            .input()
            .map(|input| self.columns_of(input))
            .into_iter()
            .flatten()
            .chain(own)
            .collect()
    }

    /// What identifies each of the rows that a row of `stream` is made of, and what follows from them.
    pub fn dependencies(&mut self, stream: &Stream) -> Dependencies {
        let mut found = stream.input().map(|input| self.dependencies(input)).unwrap_or_default();
        let function_of = |used: ColumnSet, columns: ColumnSet| Dependency {
            key: used.into_iter().map(Scalar::Column).collect(),
            columns,
            is_function: true,
        };
        match stream {
            Stream::Read(reading) => {
                let key = self.source_key(*reading);
                found.rows.push(key.map(|key| Dependency {
                    key,
                    columns: self.readings[*reading].columns(),
                    is_function: false,
                }));
            }
            Stream::Local { ordinal: Some(_), .. } | Stream::Versions(_) => found.rows.push(None),
            Stream::Local { steps, .. } => found.derived.extend(
                steps
                    .iter()
                    .map(|step| function_of(step.free(), step.defines().into_iter().collect())),
            ),
            Stream::Join(join) => {
                let other = self.dependencies(&join.sides[1]);
                found.rows.extend(other.rows);
                found.derived.extend(other.derived);
                found.equal.extend(other.equal);
                if let [
                    Scalar::Call(Function::MatchKey(collations), left),
                    Scalar::Call(_, right),
                ] = &join.keys
                {
                    let pairs = left.iter().cloned().zip(right.iter().cloned()).zip(collations);
                    found.equal.extend(
                        pairs
                            .filter(|(_, collation)| **collation == Collation::Binary)
                            .map(|(pair, _)| pair),
                    );
                }
            }
            Stream::Lookup(lookup) => found.derived.push(function_of(
                &lookup.key.free() | &lookup.position.free(),
                lookup.columns.iter().copied().collect(),
            )),
            Stream::Grouped(grouped) => {
                found.rows.push(Some(Dependency {
                    key: grouped.equal.iter().map(|pair| pair.0.clone()).collect(),
                    columns: self.columns_of(stream),
                    is_function: false,
                }));
                found.equal.extend(grouped.equal.iter().cloned());
            }
        }
        found
    }

    /// Prunes a program of `reading`. Gives what its failures are blamed on, and what it needs.
    pub fn prepare(&mut self, reading: usize, program: &mut Program) -> (Site, ColumnSet) {
        program.iter_mut().for_each(optimize::prune);
        program.iter().for_each(|query| {
            query.walk(&mut |_| (), &mut |scalar| self.unpacked.extend(scalar.column()))
        });
        let identity = self.need(reading, Need::Identity);
        let may_fail = program.iter().any(Query::may_fail);
        (
            Site::Read { transform: self.readings[reading].transform, identity },
            free(program).into_iter().chain(may_fail.then_some(identity)).collect(),
        )
    }

    /// The node that a program's rows come from. Steps at the end of `stream` join the program.
    pub fn input_of(
        &mut self,
        mut stream: &Stream,
        reading: usize,
        programs: &mut [&mut Program],
    ) -> (NodeId, Site) {
        while let Stream::Local { input, steps, .. } = stream {
            programs
                .iter_mut()
                .flat_map(|program| program.iter_mut())
                .for_each(|query| drop(query.steps.splice(0..0, steps.iter().cloned())));
            stream = input;
        }
        programs.iter_mut().flat_map(|program| program.iter_mut()).for_each(optimize::prune);
        let stream = &self.hoist(stream, programs);
        let (mut site, mut needed) = (Site::Result, ColumnSet::new());
        for program in programs {
            let (blamed, columns) = self.prepare(reading, program);
            site = if matches!(stream, Stream::Versions(_)) { Site::Result } else { blamed };
            needed.extend(columns);
        }
        (self.node_of(stream, &needed), site)
    }

    pub fn map(
        &mut self,
        name: &str,
        stream: &Stream,
        reading: usize,
        mut program: Program,
        layout: Layout,
    ) -> NodeId {
        let (input, site) = self.input_of(stream, reading, &mut [&mut program]);
        let op = match program.iter().any(|query| query.has(Scalar::is_volatile)) {
            true => Op::MapOnce { site, program },
            false => Op::Map { site, keep: Keep::All, program },
        };
        self.add(name, op, &[input], Some(layout))
    }

    /// Adds a node whose rows are `header` and then `columns`, one of which may be its document.
    fn carry(
        &mut self,
        name: &str,
        stream: &Stream,
        steps: Vec<Step>,
        header: Vec<Scalar>,
        columns: &ColumnSet,
        may_share: bool,
    ) -> (NodeId, Layout) {
        let document = columns
            .iter()
            .copied()
            .find(|column| may_share && self.plan.columns[*column].need == Some(Need::Document));
        let cells: Vec<_> =
            columns.iter().copied().filter(|column| Some(*column) != document).collect();
        let layout = Layout {
            cells: header.iter().map(|_| None).chain(cells.iter().copied().map(Some)).collect(),
            document,
        };
        let outputs = header
            .into_iter()
            .chain(cells.into_iter().map(Scalar::Column))
            .chain([document.map_or(Scalar::NULL, Scalar::Column)]);
        let reading = self.first_reading(stream);
        (
            self.map(
                name,
                stream,
                reading,
                vec![Query { steps, outputs: outputs.collect() }],
                layout.clone(),
            ),
            layout,
        )
    }

    fn first_reading(&self, stream: &Stream) -> usize {
        match stream {
            Stream::Read(reading) => *reading,
            Stream::Grouped(grouped) => grouped.transform,
            _ => stream.input().map_or(0, |input| self.first_reading(input)),
        }
    }

    /// The node whose rows are `stream`'s, with at least the columns `needed`.
    fn node_of(&mut self, stream: &Stream, needed: &ColumnSet) -> NodeId {
        match stream {
            Stream::Read(reading) => self.read_node(*reading, needed),
            Stream::Local { .. } => {
                self.carry("steps", stream, Vec::new(), Vec::new(), needed, true).0
            }
            Stream::Join(join) => self.join_node(join, needed),
            Stream::Lookup(lookup) => self.lookup_node(lookup, needed),
            Stream::Grouped(grouped) => self.grouped_node(grouped, needed),
            Stream::Versions(table) => match self.models[*table].clone() {
                Some(Model::Versions(versions)) => self.versions_node(&versions).0,
                _ => unreachable!("only a table with versions has this stream"),
            },
        }
    }

    fn join_node(&mut self, join: &Join, needed: &ColumnSet) -> NodeId {
        let (mut inputs, mut joined) = (Vec::new(), Layout::default());
        for (side, key) in join.sides.iter().zip(&join.keys) {
            let column = self.plan.columns.add("join_key");
            let steps = vec![
                Step::Let { column, value: key.clone(), eager: true },
                Step::Filter(Scalar::Column(column).not_null()),
            ];
            let name = format!("{}_keyed", self.transform(self.first_reading(side)).name);
            let (input, layout) = self.carry(
                &name,
                side,
                steps,
                vec![column.into()],
                &(needed & &self.columns_of(side)),
                joined.document.is_none(),
            );
            inputs.push(input);
            joined.cells.extend(&layout.cells[1..]);
            joined.document = joined.document.or(layout.document);
        }
        self.add("joined", Op::Join, &inputs, Some(joined))
    }

    fn lookup_node(&mut self, lookup: &Lookup, needed: &ColumnSet) -> NodeId {
        let Lookup { transform, table, gather, columns, .. } = lookup;
        let (stream, writer, mut program) = lookup.entries.clone();
        let (first, carried) = lookup.carried();
        let is_used = |column: &ColumnId| needed.contains(column) || self.unpacked.contains(column);
        for query in &mut program {
            query.outputs[first..]
                .iter_mut()
                .zip(carried)
                .filter(|(_, column)| !is_used(column))
                .for_each(|(value, _)| *value = Scalar::NULL);
        }
        let entries =
            self.map(&format!("{table}_entries"), &stream, writer, program, Layout::default());

        let identity = self.need(*transform, Need::Identity);
        let is_sum = |total: &Total| total.function() == Aggregate::Sum;
        let may_overflow = matches!(gather, Gather::Totals(totals) if totals.iter().any(is_sum));
        let kept = (needed & &self.columns_of(&lookup.input))
            .into_iter()
            .chain(may_overflow.then_some(identity))
            .collect();
        let (reads, mut layout) = self.carry(
            &format!("{table}_reads"),
            &lookup.input,
            Vec::new(),
            vec![lookup.key.clone(), lookup.position.clone()],
            &kept,
            true,
        );
        layout.cells.extend(columns.iter().copied().map(Some));
        let op = Op::AsOf {
            table: table.clone(),
            site: Site::Read { transform: *transform, identity },
            gather: gather.clone(),
            width: columns.len(),
        };
        self.add(&format!("with_{table}"), op, &[reads, entries], Some(layout))
    }

    fn grouped_node(&mut self, grouped: &Grouped, needed: &ColumnSet) -> NodeId {
        let of_last = (needed & &self.readings[grouped.transform].columns())
            .into_iter()
            .map(|column| (column, Reducer::Latest, column.into()));
        let cells: Vec<_> = grouped
            .cells
            .iter()
            .filter(|cell| needed.contains(&cell.0))
            .cloned()
            .chain(of_last)
            .collect();
        let outputs = [grouped.key.clone(), grouped.position.clone()]
            .into_iter()
            .chain(cells.iter().map(|cell| cell.2.clone()))
            .chain([Scalar::NULL]);
        let program = vec![Query { steps: grouped.steps.clone(), outputs: outputs.collect() }];
        let terms = self.map(
            "terms",
            &Stream::Read(grouped.transform),
            grouped.transform,
            program,
            Layout::default(),
        );
        let reduce = Reduce {
            collection: self.id,
            cells: cells
                .iter()
                .map(|cell| (self.plan.columns[cell.0].name.clone(), cell.1.clone()))
                .collect(),
            document: DocumentReducer::None,
        };
        let layout = Layout {
            cells: [None].into_iter().chain(cells.iter().map(|cell| Some(cell.0))).collect(),
            document: None,
        };
        self.add("totals", Op::Reduce(reduce), &[terms], Some(layout))
    }
}
