//! Lowers a view's query to relations, or else to the SQLite operator.
//!
//! Each step is applied to a [`Stream`] of the rows so far. One that scans no table becomes a part of
//! a program, as in a lambda. Any other becomes operators, and is joined back to the stream.

mod block;
mod correlate;
mod group;
mod lateral;
mod links;
mod rank;
mod result;
mod subquery;
mod union;

use std::collections::BTreeMap;

use flowc_runtime::sql::{Affinity, Collation, SortKey};

pub use lateral::for_each_row;

use super::derivation::Derivation;
use super::order::column_classes;
use super::reading;
use super::scope::Scope;
use crate::bind::{Binder, stored};
use crate::catalog::View;
use crate::ir::{
    Attribute, Classes, ColumnClasses, ColumnId, ColumnSet, Function, Lowered, Order, Query,
    Scalar, Step, unsupported,
};
use crate::rel::{Findings, Graph, Members, Rel, RelId};
use crate::simplify::{each_list, prune, simplify};

/// The rows of a part of the query.
#[derive(Clone)]
struct Stream {
    rel: RelId,
    columns: ColumnSet,
    /// The order that settles whatever SQL leaves open. No two rows tie on it, except that within a
    /// subquery, those for different outer rows may.
    order: Order,
    /// Columns that probably tell its rows apart. They only guide the order of joins.
    key: Option<ColumnSet>,
    is_filtered: bool,
    /// True within a recursion, where the stream can be read only once, and only by a join.
    is_looping: bool,
}

struct Lowering<'l, 'a> {
    scope: &'l mut Scope<'a>,
    /// The result may show an order that SQL leaves open.
    has_open_order: bool,
    classes: ColumnClasses,
    /// The rows of each scan, by the number of its reading.
    scans: BTreeMap<usize, Stream>,
    /// For a rank that a filter bounds, the greatest that passes.
    rank_limits: BTreeMap<ColumnId, i64>,
    /// True if some step needs equal rows to be numbered, so that each has its own position.
    numbers_rows: bool,
}

fn ascending(value: impl Into<Scalar>) -> (Scalar, SortKey) {
    (value.into(), SortKey::ascending(Collation::Binary))
}

/// Gives the view's roots.
pub fn lower(derivation: Derivation, view: &View, graph: &mut Graph) -> (Vec<RelId>, Findings) {
    let mut scope = Scope::new(derivation, graph);
    let lowered = view.obstacle.clone().map_or_else(|| as_relations(&mut scope, view), Err);
    let (roots, mut findings) = match lowered {
        Ok(roots) => scope.finish(roots),
        Err(why) => {
            let mut scope = Scope::new(derivation, graph);
            scope.findings.fallback = Some(why);
            let roots = result::on_sqlite(&mut scope);
            scope.finish(roots)
        }
    };
    findings.has_open_order = view.has_open_order && findings.fallback.is_none();
    findings.unstable =
        if findings.has_open_order || view.is_volatile { Members::All } else { Members::NONE };
    findings.rounded =
        if findings.fallback.is_none() { view.rounded.clone() } else { Members::NONE };
    // SQLite puts any failure down to the query as a whole.
    findings.regroups_reads = true;
    (roots, findings)
}

pub fn bind(scope: &mut Scope, view: &View) -> Lowered<Query> {
    let (tables, constants) = (scope.tables(), scope.constants);
    Binder::new(&mut scope.graph.columns, constants, tables, BTreeMap::new(), view.is_volatile)
        .bind_view(&view.query.sql)
}

/// What orders the documents of a reading: a table's by key, and a log's as they came.
fn identity(scope: &mut Scope, reading: usize) -> Scalar {
    match scope.transform(scope.reader(reading)).reads_rows {
        true => Scalar::NULL
            .with(Function::RowArrival, scope.column(reading, Attribute::Identity).into()),
        false => scope.column(reading, Attribute::Arrival).into(),
    }
}

fn as_relations(scope: &mut Scope, view: &View) -> Lowered<Vec<RelId>> {
    let mut query = bind(scope, view)?;
    let mut lowering = Lowering::new(scope, view.has_open_order);
    each_list(&mut query, &mut |steps, _| {
        *steps =
            std::mem::take(steps).into_iter().flat_map(|step| lowering.read(view, step)).collect()
    });
    lowering.study(&mut query);

    let start = lowering.unit();
    let mut rows = lowering.block(start, query.steps)?;
    lowering.resolve_all(&mut rows, &mut query.outputs)?;
    Ok([result::roots(scope, view, rows.rel, &query.outputs), reading::binding_checks(scope)]
        .concat())
}

impl<'l, 'a> Lowering<'l, 'a> {
    fn new(scope: &'l mut Scope<'a>, has_open_order: bool) -> Self {
        let (classes, scans, rank_limits) = Default::default();
        Lowering { scope, has_open_order, classes, scans, rank_limits, numbers_rows: false }
    }

    /// Simplifies a query whose scans are those of `scans`, and notes what lowering it needs to know.
    fn study(&mut self, query: &mut Query) {
        prune(query);
        simplify(query, self.scope.constants);
        self.classes = column_classes(self.scope, query);
        let mut see = |step: &Step| {
            self.numbers_rows |= matches!(step, Step::Limit { .. } | Step::Window { .. })
        };
        query.walk(&mut see, &mut |_| ());
    }

    /// Turns the scan of a table into one of a new reading, and then the table's columns.
    fn read(&mut self, view: &View, step: Step) -> Vec<Step> {
        let Step::Scan { table, columns } = step else { return vec![step] };
        let (scope, mut lets) = (&mut *self.scope, Vec::new());
        let reading = scope.add_reading(table);
        for ((column, parameter), declared) in
            columns.into_iter().zip(&view.parameters[table]).zip(&scope.tables()[table].columns)
        {
            let bound = parameter
                .as_ref()
                .map_or(Scalar::NULL, |parameter| reading::parameter(scope, table, parameter));
            let value = scope.moved(bound, table, reading);
            let is_stored = declared.affinity == Affinity::Integer
                && value.classes().within(Classes::NUMBER)
                && !value.classes().has_ties(Collation::Binary);
            lets.push(Step::lazy(
                column,
                if is_stored { value } else { stored(value, declared.affinity) },
            ));
        }
        let key = reading::source_key(scope, table).map(|parts| {
            parts.into_iter().flat_map(|part| scope.moved(part, table, reading).free()).collect()
        });
        let (order, rel) = (vec![ascending(identity(scope, reading))], scope.rows(reading));
        let rows = Stream { order, key, ..self.stream(rel) };
        lets.insert(
            0,
            Step::Scan { table: reading, columns: rows.columns.iter().copied().collect() },
        );
        self.scans.insert(reading, rows);
        lets
    }

    fn stream(&self, rel: RelId) -> Stream {
        let columns = self.scope.graph.columns_of(rel);
        Stream { rel, columns, order: Vec::new(), key: None, is_filtered: false, is_looping: false }
    }

    fn add(&mut self, name: &str, rel: Rel) -> Stream {
        let id = self.scope.graph.add(name, None, rel);
        self.stream(id)
    }

    /// The rows of `rel`, which are some of those of `rows` with more columns.
    fn add_after(&mut self, rows: Stream, name: &str, rel: Rel) -> Stream {
        let Stream { rel, columns, .. } = self.add(name, rel);
        Stream { rel, columns, ..rows }
    }

    fn unit(&mut self) -> Stream {
        Stream { key: Some(ColumnSet::new()), ..self.add("one_row", Rel::Unit) }
    }

    fn is_unit(&self, rows: &Stream) -> bool {
        self.scope.graph[rows.rel] == Rel::Unit
    }

    /// A column that will have the values of `value`.
    fn column_for(&mut self, name: &str, value: &Scalar) -> ColumnId {
        let name = value
            .column()
            .map_or(name.to_owned(), |column| self.scope.graph.columns[column].name.clone());
        let column = self.scope.new_column(&name);
        self.classes.0.insert(column, self.classes.of(value) | Classes::NULL);
        column
    }

    /// Applies a step that scans no table.
    fn extend(&mut self, mut rows: Stream, step: Step) -> Stream {
        rows.is_filtered |= matches!(step, Step::Filter(_));
        let mut steps = vec![step];
        if let Some(place) = self.scope.number_rows(&mut steps) {
            rows.order.push(ascending(place));
            rows.key = None;
        }
        let (input, name) = (rows.rel, self.scope.graph.name(rows.rel).to_owned());
        self.add_after(rows, &name, Rel::Extend { input, steps })
    }

    /// Applies a step, all of whose outer columns `rows` has.
    fn apply(&mut self, mut rows: Stream, mut step: Step) -> Lowered<Stream> {
        match step {
            _ if !step.scans() => Ok(self.extend(rows, step)),
            Step::Scan { table, .. } => Ok(self.scans[&table].clone()),
            Step::Filter(_) | Step::Let { .. } | Step::Each { .. } => {
                self.resolve_all(&mut rows, step.parts_mut().0)?;
                Ok(self.extend(rows, step))
            }
            Step::Optional(steps) => {
                let found = self.correlate(&mut rows, Query { steps, outputs: Vec::new() })?;
                Ok(self.left_join(rows, found.rows, found.keys))
            }
            Step::Sort { input, mut keys } => {
                let mut rows = self.block(rows, input)?;
                self.resolve_all(&mut rows, keys.iter_mut().map(|(key, _)| key))?;
                rows.order.splice(0..0, keys);
                Ok(rows)
            }
            Step::Aggregate { .. } => self.aggregate(rows, step),
            Step::Limit { .. } => self.limit(rows, step),
            Step::Window { .. } => self.window(rows, step),
            Step::Union { .. } | Step::Recursive { .. } => self.union(rows, step),
            Step::Unpack { .. } | Step::Distinct { .. } | Step::Number { .. } => {
                unsupported("it has a step that only a lambda can")
            }
        }
    }
}
