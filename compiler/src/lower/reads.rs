//! When a derivation reads each document: selection, delay, and the position of a read among all.

use flowc_runtime::dataflow::Keep;
use flowc_runtime::semantics::arrival;
use flowc_runtime::spec::{Kind, Parameter};
use flowc_runtime::sql::Value;

use super::planner::Planner;
use super::stream::{Stream, free};
use super::template::Template;
use crate::ir::{
    ColumnId, ColumnSet, Function, Literal, Need, Operator, Part, Query, Scalar, Step,
};
use crate::plan::{Layout, NodeId, OnFailure, Op, Site};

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

    /// Where a statement reads: after the write of the one before it, and before its own.
    #[must_use]
    pub fn read_by(self, statement: usize) -> Position {
        self.number(2 * statement)
    }

    #[must_use]
    pub fn written_by(self, statement: usize) -> Position {
        self.number(2 * statement + 1)
    }

    pub fn scalar(self) -> Scalar {
        let (parts, values) = self.0.into_iter().unzip();
        Scalar::Call(Function::Position(parts), values)
    }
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
    /// The reads of the `visible` transforms have an effect of their own, and not only on later reads.
    pub fn open_reads(&mut self, visible: &[usize]) {
        let transforms = self.collection().transforms();
        for (index, transform) in transforms.iter().enumerate() {
            let input = self.open_input(index);
            if !transform.selector.is_empty() {
                let program = vec![Query {
                    steps: vec![Step::Filter(self.selection(index))],
                    outputs: vec![Scalar::NULL],
                }];
                self.use_columns(index, &free(&program));
                self.reads.entry(index).or_default().1 = self.add(
                    &format!("{}_selected", transform.name),
                    Op::Filter(program),
                    &[input],
                    None,
                );
            }
        }
        let selected: Vec<_> = self.reads.values().map(|(_, selected)| *selected).collect();
        if self.is_sequenced() {
            let sequence = self.add("in_order", Op::Sequence, &selected, None);
            for (index, transform) in transforms.iter().enumerate() {
                self.use_needs(index, [Need::Identity, Need::Arrival, Need::Clock]);
                self.reads.entry(index).or_default().1 = self.add(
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

                if visible.contains(&index) {
                    read = self.add(
                        &format!("{}_due", transform.name),
                        Op::Release { transform: index },
                        &[&[read], &selected[..]].concat(),
                        None,
                    );
                }
                self.reads.entry(index).or_default().1 = read;
            }
        }
    }

    pub fn open_all_reads(&mut self) {
        self.open_reads(&Vec::from_iter(0..self.collection().transforms().len()));
    }

    fn open_input(&mut self, transform: usize) -> NodeId {
        let spec = self.transform(transform);
        let op =
            Op::Input { collection: spec.source, rows: spec.reads_rows, used: ColumnSet::new() };
        let input = self.add(&spec.name, op, &[], Some(Layout::default()));
        self.reads.insert(transform, (input, input));
        input
    }

    /// The input of each transform that reads another collection, for the SQLite operator to order.
    pub fn open_whole_documents(&mut self) -> Vec<NodeId> {
        let transforms = (0..self.collection().transforms().len())
            .filter(|transform| self.transform(*transform).source != self.id);
        let transforms: Vec<_> = transforms.collect();
        let open = |transform| {
            let input = self.open_input(transform);
            self.use_needs(transform, [Need::Identity, Need::Arrival, Need::Clock, Need::Document]);
            input
        };
        transforms.into_iter().map(open).collect()
    }

    /// Each transform's reads of a table derivation that is not lowered: a partition's key, a position,
    /// an identity, an arrival, a time and the partition's value. `partition` gives the first and the last.
    pub fn whole_reads(
        &mut self,
        partition: impl Fn(usize, &Scalar) -> (Scalar, Scalar),
    ) -> Vec<NodeId> {
        let transforms = 0..self.collection().transforms().len();
        let reads = |transform| {
            let position = self.position(transform).scalar();
            let (key, value) = partition(transform, &position);
            let [identity, arrival] = [Need::Identity, Need::Arrival]
                .map(|need| Scalar::Column(self.need(transform, need)));
            let document = self.document_as_read(transform);
            let time = if self.source(transform).needs_clock {
                self.read_time(transform)
            } else {
                Scalar::NULL
            };
            let program = vec![Query {
                steps: Vec::new(),
                outputs: vec![key, position, identity, arrival, time, value, document],
            }];
            self.map(
                &format!("{}_reads", self.transform(transform).name),
                &Stream::Read(transform),
                transform,
                program,
                Layout::default(),
            )
        };
        transforms.map(reads).collect()
    }

    /// A document with only the members that a transform's lambda binds, so that an update to any
    /// other changes nothing. A module, and the report of a rejected read, need all of it.
    fn document_as_read(&mut self, transform: usize) -> Scalar {
        let statements = &self.transform(transform).statements;
        let parameters = statements.iter().flat_map(|statement| &statement.parameters);
        let names = parameters.filter_map(|parameter| match parameter {
            Parameter::Field(field, _) => Some(field.pointer.0.first().map(String::as_str)),
            Parameter::PublishedAt => Some(Some("_meta")),
            Parameter::Constant(_) => None,
        });
        let may_prune =
            self.collection().python().is_none() && self.plan.on_failure == OnFailure::Stop;
        let Some(names) = names.collect::<Option<Vec<_>>>().filter(|_| may_prune) else {
            return self.need(transform, Need::Document).into();
        };
        let member = |name: &str| {
            (name.to_owned(), self.need(transform, Need::Member(name.to_owned())).into())
        };
        Template { base: None, members: names.into_iter().map(member).collect() }.document()
    }

    /// Adds the nodes that exist only to fail where SQLite would.
    pub fn add_checks(&mut self) {
        for (index, transform) in self.collection().transforms().iter().enumerate() {
            let steps: Vec<_> = self.binding_guards(index).into_iter().map(Step::Filter).collect();
            self.checks.extend((!steps.is_empty()).then(|| {
                (
                    format!("{}_bindable", transform.name),
                    index,
                    Query { steps, outputs: Vec::new() },
                )
            }));
        }
        for (name, transform, query) in std::mem::take(&mut self.checks) {
            self.map(&name, &Stream::Read(transform), transform, vec![query], Layout::default());
        }
    }

    /// Numbers the rows of `steps`, if there can be several.
    pub fn number_rows(&mut self, steps: &mut Vec<Step>) -> Option<ColumnId> {
        steps.iter().any(Step::multiplies).then(|| {
            let column = self.plan.columns.add("place");
            *steps = vec![Step::Number { input: std::mem::take(steps), column }];
            column
        })
    }

    fn use_needs<const N: usize>(&mut self, transform: usize, needs: [Need; N]) {
        let columns = needs.into_iter().map(|need| self.need(transform, need)).collect();
        self.use_columns(transform, &columns);
    }

    fn use_columns(&mut self, transform: usize, columns: &ColumnSet) {
        if let Op::Input { used, .. } = &mut self.result.nodes[self.reads[&transform].0].op {
            used.extend(columns);
        }
    }

    /// The node that gives a reading's documents, with at least the columns `needed`.
    pub fn read_node(&mut self, reading: usize, needed: &ColumnSet) -> NodeId {
        let transform = self.readings[reading].transform;
        if reading == transform {
            self.use_columns(transform, needed);
            return self.reads[&transform].1;
        }
        // The same rows, under the names that this reading has for their columns.
        let document = needed
            .iter()
            .copied()
            .find(|column| self.plan.columns[*column].need == Some(Need::Document));
        let cells: Vec<_> =
            needed.iter().copied().filter(|column| Some(*column) != document).map(Some).collect();
        let outputs = cells.iter().chain([&document]).map(|column| {
            column.map_or(Scalar::NULL, |column| self.moved(column.into(), reading, transform))
        });
        let program = vec![Query { steps: Vec::new(), outputs: outputs.collect() }];
        let input = self.read_node(transform, &free(&program));
        let name = format!("{}_joined", self.transform(transform).name);
        self.add(
            &name,
            Op::Map { site: Site::Result, keep: Keep::All, program },
            &[input],
            Some(Layout { cells, document }),
        )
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
        self.position_of(transform, transform)
    }

    /// Where `transform` would read the document that `reader` is reading.
    pub fn position_of(&mut self, transform: usize, reader: usize) -> Position {
        let arrival = Scalar::Column(self.need(reader, Need::Arrival));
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
