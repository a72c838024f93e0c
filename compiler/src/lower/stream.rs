//! The rows that a program runs on, and the nodes that make them.

use flowc_runtime::arrival;
use flowc_runtime::dataflow::Keep;
use flowc_runtime::spec::Kind;
use flowc_runtime::sql::Value;

use super::planner::Planner;
use super::publisher::Publisher;
use crate::ir::{ColumnSet, Function, Literal, Need, Operator, Part, Query, Scalar, Step};
use crate::optimize;
use crate::plan::{Layout, NodeId, Op, Program, Site};

#[derive(Clone, PartialEq)]
pub enum Stream {
    /// The documents that a transform reads.
    Read(usize),
}

/// Builds a position, joining neighbouring constants.
#[derive(Clone, Default)]
pub struct Position(Vec<(Part, Scalar)>);

impl Position {
    #[must_use]
    pub fn then(mut self, part: Part, value: Scalar) -> Position {
        match (self.0.last_mut(), part, &value) {
            (_, Part::Number, Scalar::Literal(Literal::Integer(number))) => {
                let mut bytes = Vec::new();
                arrival::push_number(&mut bytes, number.cast_unsigned());
                return self.then(Part::Bytes, Value::Blob(&bytes).into());
            }
            (
                Some((Part::Bytes, Scalar::Literal(Literal::Blob(earlier)))),
                Part::Bytes,
                Scalar::Literal(Literal::Blob(more)),
            ) => earlier.extend(more),
            _ => self.0.push((part, value)),
        }
        self
    }

    #[must_use]
    pub fn number(self, number: usize) -> Position {
        self.then(Part::Number, Scalar::integer(number as i64))
    }

    pub fn scalar(self) -> Scalar {
        let (parts, values) = self.0.into_iter().unzip();
        Scalar::Call(Function::Position(parts), values)
    }
}

pub fn free(program: &Program) -> ColumnSet {
    program.iter().flat_map(Query::free).collect()
}

impl Planner<'_> {
    /// Whether a log derivation's reads need putting in an order other than their arrival.
    fn is_sequenced(&self) -> bool {
        let collection = self.collection();
        let passes_clocks_on =
            self.demand.documents.as_ref().is_some_and(|needs| needs.contains(&Need::Clock));
        collection.kind == Kind::Log
            && (collection.has_delay() || collection.has_priorities() || passes_clocks_on)
    }

    /// Adds the nodes that select each transform's documents and hold them until they are due.
    pub fn open_reads(&mut self, publishers: &[Publisher]) {
        let transforms = self.collection().transforms();
        for (index, transform) in transforms.iter().enumerate() {
            let op = Op::Input {
                collection: transform.source,
                rows: transform.reads_rows,
                used: ColumnSet::new(),
            };
            let input = self.add(&transform.name, op, &[], Some(Layout::default()));
            self.reads.push((input, input));
            if !transform.selector.is_empty() {
                let program = vec![Query {
                    steps: vec![Step::Filter(self.selection(index))],
                    outputs: vec![Scalar::NULL],
                }];
                self.use_columns(index, &free(&program));
                self.reads[index].1 = self.add(
                    &format!("{}_selected", transform.name),
                    Op::Filter(program),
                    &[input],
                    None,
                );
            }
        }
        let selected: Vec<_> = self.reads.iter().map(|(_, selected)| *selected).collect();
        if self.is_sequenced() {
            let sequence = self.add("in_order", Op::Sequence, &selected, None);
            for (index, transform) in transforms.iter().enumerate() {
                self.use_needs(index, [Need::Identity, Need::Arrival, Need::Clock]);
                self.reads[index].1 = self.add(
                    &format!("{}_due", transform.name),
                    Op::Part(index),
                    &[sequence],
                    None,
                );
            }
        }
        for (index, transform) in transforms.iter().enumerate().filter(|(_, t)| t.delay > 0) {
            if self.collection().kind == Kind::Table {
                (0..transforms.len()).for_each(|each| self.use_needs(each, [Need::Clock]));
                let mut read = self.add(
                    &format!("{}_timed", transform.name),
                    Op::RequireClock { transform: index },
                    &[selected[index]],
                    None,
                );
                // What is not yet due sorts after every read that is, so it shows only by publishing.
                if publishers.iter().any(|publisher| publisher.transform == index) {
                    read = self.add(
                        &format!("{}_due", transform.name),
                        Op::Release { transform: index },
                        &[&[read], &selected[..]].concat(),
                        None,
                    );
                }
                self.reads[index].1 = read;
            }
        }
        for (index, transform) in transforms.iter().enumerate() {
            let steps: Vec<_> = self.binding_guards(index).into_iter().map(Step::Filter).collect();
            if !steps.is_empty() {
                self.map(
                    &format!("{}_bindable", transform.name),
                    &Stream::Read(index),
                    index,
                    vec![Query { steps, outputs: Vec::new() }],
                    Layout::default(),
                );
            }
        }
    }

    fn use_needs<const N: usize>(&mut self, transform: usize, needs: [Need; N]) {
        let columns = needs.into_iter().map(|need| self.need(transform, need)).collect();
        self.use_columns(transform, &columns);
    }

    fn use_columns(&mut self, transform: usize, columns: &ColumnSet) {
        if let Op::Input { used, .. } = &mut self.result.nodes[self.reads[transform].0].op {
            used.extend(columns);
        }
    }

    /// The node whose rows are `stream`'s, with at least the columns `needed`.
    pub fn node_of(&mut self, stream: &Stream, needed: &ColumnSet) -> NodeId {
        match stream {
            Stream::Read(transform) => {
                self.use_columns(*transform, needed);
                self.reads[*transform].1
            }
        }
    }

    /// Prunes a program of `transform`. Gives what its failures are blamed on, and what it needs.
    pub fn prepare(&mut self, transform: usize, program: &mut Program) -> (Site, ColumnSet) {
        program.iter_mut().for_each(optimize::prune);
        let identity = self.need(transform, Need::Identity);
        let may_fail =
            program.iter().any(|query| query.has(Scalar::may_fail) || query.multiplies());
        (
            Site::Read { transform, identity },
            free(program).into_iter().chain(may_fail.then_some(identity)).collect(),
        )
    }

    pub fn map(
        &mut self,
        name: &str,
        stream: &Stream,
        transform: usize,
        mut program: Program,
        layout: Layout,
    ) -> NodeId {
        let (site, needed) = self.prepare(transform, &mut program);
        let input = self.node_of(stream, &needed);
        let op = match program.iter().any(|query| query.has(Scalar::is_volatile)) {
            true => Op::MapOnce { site, program },
            false => Op::Map { site, keep: Keep::All, program },
        };
        self.add(name, op, &[input], Some(layout))
    }

    /// The time of a transform's read.
    pub fn read_time(&mut self, transform: usize) -> Scalar {
        let clock = Scalar::Column(self.need(transform, Need::Clock));
        match self.transform(transform).delay {
            delay if delay == 0 || self.is_sequenced() => clock,
            delay => clock.with(Function::Operator(Operator::Add), Scalar::integer(delay)),
        }
    }

    /// The rank of a transform's reads among those of a table derivation: all of a lower rank come first.
    pub fn rank(&self, transform: usize) -> usize {
        let class = |t: &flowc_runtime::spec::Transform| (std::cmp::Reverse(t.priority), !t.loader);
        self.collection()
            .transforms()
            .iter()
            .filter(|other| class(other) < class(self.transform(transform)))
            .count()
    }

    /// Where a transform's read of a document comes among all of the derivation's.
    pub fn position(&mut self, transform: usize) -> Position {
        let arrival = self.need(transform, Need::Arrival);
        self.position_of(transform, transform, arrival.into())
    }

    /// Where `transform` would read the document that `reader` is reading.
    pub fn position_of(&mut self, transform: usize, reader: usize, arrival: Scalar) -> Position {
        let (collection, mut position) = (self.collection(), Position::default());
        let marker = |byte: u8| Scalar::from(Value::Blob(&[byte]));
        if self.is_sequenced() {
            return position.then(Part::Bytes, arrival);
        } else if collection.kind == Kind::Log {
            return position
                .then(Part::Bytes, arrival)
                .then(Part::Bytes, marker(arrival::PUBLICATION))
                .number(transform)
                .number(0);
        }
        if (0..collection.transforms().len()).any(|other| self.rank(other) > 0) {
            position = position.number(self.rank(transform));
        }
        if collection.has_delay() {
            let delay = self.transform(transform).delay;
            let clock = Scalar::Column(self.need(reader, Need::Clock));
            let time = if delay == 0 {
                clock
            } else {
                clock.with(Function::Operator(Operator::Add), Scalar::integer(delay))
            };
            position = position
                .then(Part::Time, time)
                .number(collection.transforms().iter().filter(|other| other.delay > delay).count());
        }
        position
            .then(Part::Bytes, arrival)
            .then(Part::Bytes, marker(arrival::READ))
            .number(transform)
    }
}
