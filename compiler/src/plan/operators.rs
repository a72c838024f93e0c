//! Chooses the operators that compute each relation.
//!
//! A stateless relation that has one consumer gets no operator. Its steps become a part of the
//! program that feeds that consumer, which a join or a lookup then runs on each pair that it matches.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::spec::dataflow::{self, DocumentReducer, Keep, Reducer};

use super::programs::Draft;
use super::source::Slots;
use super::{Emits, Gather, Layout, Node, NodeId, Op, Program};
use crate::ir::{Attribute, ColumnId, ColumnSet, Query, Scalar, Step};
use crate::optimize::Demand;
use crate::rel::{
    self, AsOf, Blame, Engine, Gate, Graph, Grouping, Logical, Reduce, Rel, RelId, Versions,
};

/// What holds of the relations of all the derivations together.
pub struct Context<'l> {
    graph: &'l Graph,
    demand: Demand,
    consumers: BTreeMap<RelId, usize>,
    /// The relations that more than one derivation computes.
    shared: BTreeSet<RelId>,
    /// Numbers the shared operators, by their relation and their index among that relation's
    /// operators.
    numbers: RefCell<BTreeMap<(RelId, usize), usize>>,
    slots: Slots,
}

impl<'l> Context<'l> {
    pub fn new(logical: &'l Logical, slots: Slots) -> Self {
        let (graph, order) = (&logical.graph, logical.order());
        let (mut seen, mut shared) = (BTreeSet::new(), BTreeSet::new());
        for id in
            logical.derivations.iter().flat_map(|each| graph.order(each.roots.iter().copied()))
        {
            shared.extend((!seen.insert(id)).then_some(id));
        }
        Context {
            graph,
            demand: Demand::of(graph, &order),
            consumers: graph.consumers(&order),
            shared,
            numbers: RefCell::default(),
            slots,
        }
    }

    fn number_of(&self, operator: (RelId, usize)) -> usize {
        let mut numbers = self.numbers.borrow_mut();
        let next = numbers.len();
        *numbers.entry(operator).or_insert(next)
    }

    /// The operators of the derivation that has these `roots`.
    pub fn nodes(&self, roots: &[RelId]) -> Vec<Node> {
        let mut operators = Operators {
            context: self,
            graph: self.graph,
            nodes: Vec::new(),
            built: BTreeMap::new(),
            sequence: None,
            owner: None,
            reader: None,
        };
        roots.iter().for_each(|root| drop(operators.rows(*root)));
        operators.nodes
    }
}

/// A node, and the columns of its rows.
pub(super) type Rows = (NodeId, Layout);

/// The operators of one derivation so far.
pub(super) struct Operators<'c> {
    context: &'c Context<'c>,
    pub graph: &'c Graph,
    nodes: Vec<Node>,
    built: BTreeMap<RelId, Rows>,
    /// The operator that orders a log's reads, which all its transforms share.
    sequence: Option<NodeId>,
    /// The relation that operators are being added for, and how many it has so far.
    owner: Option<(RelId, usize)>,
    /// Below a `Rename`, the transform of this derivation's that reads the rows.
    reader: Option<usize>,
}

impl Operators<'_> {
    /// Adds an operator that is named after the relation `id`.
    pub fn add(&mut self, id: RelId, suffix: &str, op: Op, inputs: Vec<NodeId>) -> NodeId {
        let shared = self.owner.as_mut().and_then(|(owner, count)| {
            *count += 1;
            let is_shared = self.context.shared.contains(owner) && !matches!(op, Op::Get { .. });
            is_shared.then(|| self.context.number_of((*owner, *count)))
        });
        let (name, statement) =
            (format!("{}{suffix}", self.graph.name(id)), self.graph.statement(id));
        let statement = statement.filter(|_| self.reader.is_none() || shared.is_none());
        self.nodes.push(Node { name, op, inputs, statement, shared });
        self.nodes.len() - 1
    }

    pub fn layout(&self, used: &ColumnSet) -> Layout {
        Layout::of(used, &self.graph.columns)
    }

    /// The columns of `input` that are used of `id`, which passes them on.
    pub fn passed_on(&self, id: RelId, input: RelId) -> ColumnSet {
        &self.context.demand.on(id) & &self.graph.columns_of(input)
    }

    pub fn program(&self, draft: Draft, inputs: Vec<Layout>, of: RelId) -> Program {
        let blame = match self.graph.blame(of) {
            Blame::Read { transform, identity } => {
                Blame::Read { transform: self.reader.unwrap_or(transform), identity }
            }
            other => other,
        };
        draft.finish(inputs, blame)
    }

    /// The node whose rows are those of the relation `id`, with the columns that are used of it.
    fn rows(&mut self, id: RelId) -> Rows {
        if !self.built.contains_key(&id) {
            let outer = self.owner.replace((id, 0));
            let rows = self.build(id);
            self.owner = outer;
            self.built.insert(id, rows);
        }
        self.built[&id].clone()
    }

    fn nodes_of(&mut self, relations: &[RelId]) -> Vec<NodeId> {
        relations.iter().map(|id| self.rows(*id).0).collect()
    }

    fn build(&mut self, id: RelId) -> Rows {
        let (graph, used) = (self.graph, self.layout(&self.context.demand.on(id)));
        let without_rows = |node| (node, Layout::default());
        match &graph[id] {
            Rel::Get { collection, view, attributes, .. } => {
                let column = |attribute: &Attribute| attributes.get(attribute).copied();
                let slots = self.context.slots[&(*collection, *view)].iter().map(column).collect();
                let node =
                    self.add(id, "", Op::Get { collection: *collection, view: *view }, Vec::new());
                (node, Layout { slots, document: column(&Attribute::Document) })
            }
            Rel::Rename { input, columns, blame } => {
                let own =
                    if let Blame::Read { transform, .. } = blame { Some(*transform) } else { None };
                let outer = self.reader;
                self.reader = outer.or(own);
                let (node, layout) = self.rows(*input);
                self.reader = outer;
                (node, layout.renamed(columns))
            }
            Rel::Extend { .. }
            | Rel::Project { .. }
            | Rel::Union { .. }
            | Rel::Join { .. }
            | Rel::Match(_)
            | Rel::Window(_)
            | Rel::AsOf(_) => {
                (self.fuse(id, (id, ""), Draft::new(Emits::Row, used.outputs())), used)
            }
            Rel::Arrange { input, key } => {
                let outputs = [key.clone(), Scalar::NULL].into_iter().chain(used.outputs());
                let draft = Draft::new(Emits::KeyedRow, outputs)
                    .after(&[Step::Filter(key.clone().not_null())]);
                let keyed = self.feed(*input, (id, "_keyed"), draft);
                (self.add(id, "", Op::Arrange, vec![keyed]), used)
            }
            Rel::Reduce(reduce) => self.reduce(id, reduce),
            Rel::TopK { input, key, position, cut } => {
                let outputs = [key.clone(), position.clone()].into_iter().chain(used.outputs());
                let ranked =
                    self.feed(*input, (id, "_ranked"), Draft::new(Emits::KeyedRow, outputs));
                (self.add(id, "", Op::TopK(*cut), vec![ranked]), used)
            }
            Rel::Iterate(iterate) => self.iterate(id, iterate),
            Rel::Previous { .. } => unreachable!("a branch is planned with its loop"),
            Rel::Unit => without_rows(self.add(id, "", Op::Unit, Vec::new())),
            Rel::Versions(versions) => self.versions(id, versions),
            Rel::Rekey { input, key } => {
                let draft = Draft::new(
                    Emits::RoutedRow(key.len()),
                    key.iter().cloned().chain(used.outputs()),
                );
                let routed = self.feed(*input, (*input, ""), draft);
                (self.add(id, "", Op::Exchange, vec![routed]), used)
            }
            Rel::Gate { input, gate, .. } => self.gate(id, *input, gate),
            Rel::History { input, row: (header, document), change } => {
                let outputs = header.clone().slots().into_iter().chain([document.clone()]);
                let rows = self.feed(*input, (id, "_rows"), Draft::new(Emits::Row, outputs));
                (
                    self.add(id, "", Op::History, vec![rows]),
                    Layout::with_document(change.0.slots(), Some(change.1)),
                )
            }
            Rel::Opaque { engine, publication, document } => (
                self.opaque(id, engine),
                Layout::with_document(publication.slots(), Some(*document)),
            ),
            Rel::Faults { given, attempted } => {
                self.nodes_of(given);
                let attempt = self.add(id, "_attempt", Op::Attempt, Vec::new());
                let inputs = [vec![attempt], self.nodes_of(attempted)].concat();
                without_rows(self.add(id, "", Op::FaultsOf, inputs))
            }
            Rel::Check { input } => match graph[*input] {
                Rel::Versions(_) | Rel::Get { .. } | Rel::Gate { .. } => self.rows(*input),
                _ => without_rows(self.feed(*input, (*input, ""), Draft::new(Emits::Nothing, []))),
            },
            Rel::Export { input, view, attributes } => {
                let slots = super::source::slots_for(attributes.keys());
                let slots = slots.into_iter().chain([Attribute::Document]);
                let outputs = slots.map(|each| {
                    attributes.get(&each).map_or(Scalar::NULL, |column| (*column).into())
                });
                let rows = self.feed(*input, (*input, ""), Draft::new(Emits::Row, outputs));
                without_rows(self.add(id, "", Op::Export(*view), vec![rows]))
            }
            Rel::Write { input, key, document } => {
                let draft = Draft::new(Emits::Line, [key, document].map(|column| (*column).into()));
                let (rows, keep, program) = self.projection(*input, &draft);
                without_rows(self.add(*input, "", Op::Write { keep, program }, vec![rows]))
            }
        }
    }

    /// For an operator that runs the `Project` called `id` itself: its input, and its program.
    fn projection(&mut self, id: RelId, draft: &Draft) -> (NodeId, Keep, Program) {
        let draft = draft.through(&self.graph[id]).expect("the validator has seen the projection");
        let input = self.graph[id].inputs()[0];
        let (node, layout) = self.rows(input);
        (node, draft.keep, self.program(draft, vec![layout], input))
    }

    /// Adds the operator that runs `draft` on the rows of `id`. It is named after `name`.
    pub fn feed(&mut self, id: RelId, name: (RelId, &str), draft: Draft) -> NodeId {
        let can_fuse = match &self.graph[id] {
            Rel::Join { .. } | Rel::Match(_) | Rel::Window(_) | Rel::AsOf(_) => {
                draft.keep == Keep::All
            }
            Rel::Union { .. } => true,
            other => draft.through(other).is_some(),
        };
        if can_fuse && self.context.consumers[&id] == 1 {
            return self.fuse(id, name, draft);
        }
        let ((input, layout), keep, is_volatile) = (self.rows(id), draft.keep, draft.is_volatile());
        let program = self.program(draft, vec![layout], id);
        let op = if is_volatile { Op::MapOnce(program) } else { Op::FlatMap { keep, program } };
        self.add(name.0, name.1, op, vec![input])
    }

    /// As [`Self::feed`], but the operator also does the work of the relation `id`.
    fn fuse(&mut self, id: RelId, name: (RelId, &str), draft: Draft) -> NodeId {
        match &self.graph[id] {
            Rel::Union { inputs, .. } => {
                let parts = inputs
                    .iter()
                    .map(|input| self.feed(*input, (*input, ""), draft.clone()))
                    .collect();
                self.add(id, "", Op::Concat, parts)
            }
            Rel::Join { sides, .. } => {
                let (inputs, layouts) = sides.iter().map(|side| self.rows(*side)).unzip();
                let program = self.program(draft, layouts, id);
                self.add(id, "", Op::Join(program), inputs)
            }
            Rel::Match(join) => self.matched(id, join, draft),
            Rel::Window(window) => self.window(id, window, draft),
            Rel::AsOf(lookup) => self.as_of(id, lookup, draft),
            stateless => {
                let draft = draft.through(stateless).expect("it can be fused");
                let has_statement = self.graph.statement(name.0).is_some();
                let name = if matches!(stateless, Rel::Project { .. }) && !has_statement {
                    (id, "")
                } else {
                    name
                };
                self.feed(stateless.inputs()[0], name, draft)
            }
        }
    }

    fn as_of(&mut self, id: RelId, lookup: &AsOf, draft: Draft) -> NodeId {
        let AsOf { key: [read_key, entry_key], position: [read_position, entry_position], .. } =
            lookup.clone();
        let values = || lookup.values.iter().map(|(column, _)| *column);
        let (gather, rank, answer) = match &lookup.gather {
            rel::Gather::One => (Gather::One, None, Layout::with_document(values(), None)),
            rel::Gather::Totals(totals) => {
                (Gather::Totals(totals.clone()), None, Layout::with_document(values(), None))
            }
            rel::Gather::List { column, rank, limit } => {
                (Gather::List(*limit), Some(rank.clone()), Layout::with_document([*column], None))
            }
        };
        let slots = rank.into_iter().chain(lookup.values.iter().map(|(_, value)| value.clone()));
        let outputs = [lookup.sign.clone(), entry_key, entry_position]
            .into_iter()
            .chain(slots)
            .chain([Scalar::NULL]);
        let entries =
            self.feed(lookup.entries, (lookup.entries, ""), Draft::new(Emits::SignedRow, outputs));

        let carried = self.layout(&self.passed_on(id, lookup.reads));
        let outputs = [read_key, read_position].into_iter().chain(carried.outputs());
        let reads = self.feed(lookup.reads, (id, "_reads"), Draft::new(Emits::KeyedRow, outputs));
        let program = self.program(draft, vec![carried, answer], id);
        self.add(
            id,
            "",
            Op::AsOf { table: lookup.table.clone(), gather, program },
            vec![reads, entries],
        )
    }

    fn reduce(&mut self, id: RelId, reduce: &Reduce) -> Rows {
        let of_last_read = self.passed_on(id, reduce.input);
        // Finding a group's last read means keeping every read, which is too costly if it only
        // serves an error message.
        let only_blames = of_last_read.iter().eq(&self.graph.blame(id).column());
        let reducer = if only_blames { Reducer::Witness } else { Reducer::Latest };
        let of_last_read = of_last_read.into_iter().map(|column| rel::Aggregate {
            column,
            reducer: reducer.clone(),
            value: column.into(),
        });
        let aggregates: Vec<_> = reduce.aggregates.iter().cloned().chain(of_last_read).collect();

        let name = |column: ColumnId| self.graph.columns[column].name.clone();
        let (document, how, value) = match reduce.document.clone() {
            Some((column, how, value)) => (Some(column), how, value),
            None => (None, DocumentReducer::None, Scalar::NULL),
        };
        let slots = aggregates.iter().map(|each| (name(each.column), each.reducer.clone()));
        let spec = dataflow::Reduce { slots: slots.collect(), document: how };
        let values = aggregates.iter().map(|each| each.value.clone()).chain([value]);
        let draft = Draft::new(
            Emits::KeyedRow,
            [reduce.key.clone(), reduce.position.clone()].into_iter().chain(values),
        );
        let node = if reduce.grouping == Grouping::PublicationsOfOneRow {
            let (input, _, program) = self.projection(reduce.input, &draft);
            self.add(id, "", Op::MapAndReduce { reduce: spec, program }, vec![input])
        } else {
            let terms = self.feed(reduce.input, (id, "_terms"), draft);
            self.add(id, "", Op::Reduce(spec), vec![terms])
        };
        let columns =
            [reduce.key_column].into_iter().chain(aggregates.iter().map(|each| each.column));
        (node, Layout::with_document(columns, document))
    }

    fn versions(&mut self, id: RelId, versions: &Versions) -> Rows {
        let writer = |(number, write): (i64, &rel::KeyedWrite)| {
            let blamed =
                self.graph.blame(write.input).column().filter(|_| self.graph[id].may_fail());
            let used = write.rules.iter().flat_map(Query::free).chain(blamed);
            let mut carried =
                self.layout(&used.filter(|column| !write.old.contains(column)).collect());
            let header = [write.key.clone(), write.position.clone(), Scalar::integer(number)];
            let draft = Draft::new(Emits::KeyedRow, header.into_iter().chain(carried.outputs()));
            let input = self.feed(write.input, (write.input, ""), draft);

            carried.slots.insert(0, None);
            let mut queries = write.rules.clone();
            queries.iter_mut().for_each(|rule| rule.outputs.push(Scalar::NULL));
            let inputs = vec![carried, Layout::with_document(write.old.iter().copied(), None)];
            (
                input,
                self.program(
                    Draft { queries, emits: Emits::Row, keep: Keep::All },
                    inputs,
                    write.input,
                ),
            )
        };
        let (inputs, writers) = (0..).zip(&versions.writes).map(writer).unzip();
        let op =
            Op::Versions { table: versions.table.clone(), width: versions.version.len(), writers };
        let columns = versions.change.slots().into_iter().chain(versions.version.iter().copied());
        (self.add(id, "", op, inputs), Layout::with_document(columns, None))
    }

    fn gate(&mut self, id: RelId, input: RelId, gate: &Gate) -> Rows {
        // A valve's input is attempted, so it has to be added as a part of that attempt.
        let faults =
            if let Gate::Valve { faults, .. } = gate { Some(self.rows(*faults).0) } else { None };
        let (node, layout) = self.rows(input);
        let mut inputs = vec![node];
        let op = match gate {
            Gate::Select(condition) => {
                let draft = Draft::new(Emits::Row, [Scalar::NULL])
                    .after(&[Step::Filter(condition.clone())]);
                Op::Filter(self.program(draft, vec![layout.clone()], input))
            }
            Gate::RequireClock { transform } => Op::RequireClock { transform: *transform },
            Gate::Due { transform, clocks } => {
                inputs.extend(self.nodes_of(clocks));
                Op::Release { transform: *transform }
            }
            Gate::Sequenced { transform, all } => {
                let sequence = self.sequence.unwrap_or_else(|| {
                    let rows = all.iter().map(|each| self.rows(*each));
                    let (inputs, widths) =
                        rows.map(|(node, layout)| (node, layout.slots.len())).unzip();
                    self.add(id, "_in_order", Op::Sequence(widths), inputs)
                });
                inputs = vec![*self.sequence.insert(sequence)];
                Op::Part(*transform)
            }
            Gate::Screen(queries) => {
                let draft =
                    Draft { queries: queries.clone(), emits: Emits::Nothing, keep: Keep::All };
                Op::Screen(self.program(draft, vec![layout.clone()], input))
            }
            Gate::Valve { opens_on_faults, .. } => {
                inputs.extend(faults);
                Op::Valve { opens_on_faults: *opens_on_faults }
            }
        };
        (self.add(id, "", op, inputs), layout)
    }

    fn opaque(&mut self, id: RelId, engine: &Engine) -> NodeId {
        let (op, all) = match engine {
            Engine::SqliteTable(all, partitioning) => (Op::SqliteTable(partitioning.clone()), all),
            Engine::ModuleTable(all, language) => (Op::ModuleTable(*language), all),
            Engine::Log(inputs, _) => {
                let inputs = self.nodes_of(inputs);
                return self.add(id, "", Op::LambdaLog, inputs);
            }
        };
        let feed = |rel::OpaqueInput { input, key, position, read, document }| {
            let outputs = [key, position].into_iter().chain(read.slots()).chain([document]);
            self.feed(input, (input, "_reads"), Draft::new(Emits::KeyedRow, outputs))
        };
        let inputs = all.iter().cloned().map(feed).collect();
        self.add(id, "", op, inputs)
    }
}
