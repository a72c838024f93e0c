//! The physical plan: every operator of the pipeline, with the code that it runs.
//!
//! Invariant: every choice has been made here. The emitter only transcribes, and `explain` only reads.

pub mod cost;
mod operators;
mod outline;
mod programs;
mod queries;
mod source;

use std::collections::BTreeSet;

use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::{
    Cut, Field, Keep, Merge, Partitioning, Reduce, Total, View, WindowCall,
};
use flowc_runtime::spec::module::Language;

pub use outline::{Sharing, outline};

use crate::catalog::Catalog;
use crate::ir::{Check, ColumnId, Columns, Query};
use crate::optimize::{Stage, optimize};
use crate::rel::{Findings, Logical, OnFailure, StatementId};
use crate::{lower, simplify};

pub struct Plan {
    pub columns: Columns,
    /// What `Function::Passes` refers to, each with the name of its field.
    pub checks: Vec<(String, Check)>,
    pub sources: Vec<SourcePlan>,
    /// The derivations, in the order of their collections.
    pub derivations: Vec<DerivationPlan>,
}

/// State: for a table that is read by its rows, the fields of each live row.
pub struct SourcePlan {
    pub id: CollectionId,
    pub check: Check,
    /// The members that the reader captures.
    pub members: Vec<String>,
    /// The slots of its rows, after their header.
    pub fields: Vec<Field>,
    pub keeps_document: bool,
    pub uses: Vec<Use>,
    pub keeps_arrival: bool,
    /// How updates are merged into live rows. `None` if nothing reads the live rows.
    pub merge: Option<Merge>,
}

/// What one derivation needs of a source.
pub struct Use {
    pub derivation: CollectionId,
    /// True if these fields are only written out, so `--name` can skip them.
    pub to_write: bool,
    pub fields: BTreeSet<usize>,
    pub document: bool,
}

pub type NodeId = usize;

pub struct DerivationPlan {
    pub id: CollectionId,
    /// The operators, each after its inputs.
    pub nodes: Vec<Node>,
    pub findings: Findings,
}

/// One call on the runtime's `Flow`.
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// The statement that this operator helps to compute.
    pub statement: Option<StatementId>,
    /// Nodes of different derivations that have the same number here are one shared operator.
    pub shared: Option<usize>,
}

/// The columns of a node's rows. A slot that nothing reads has none.
#[derive(Clone, Default)]
pub struct Layout {
    pub slots: Vec<Option<ColumnId>>,
    pub document: Option<ColumnId>,
}

/// Code that is run on a row, or on a pair of rows.
pub struct Program {
    pub inputs: Vec<Layout>,
    /// The queries that run on each row. `emits` says what their outputs mean.
    pub queries: Vec<Query>,
    pub emits: Emits,
    pub blame: flowc_runtime::spec::dataflow::Blame,
}

/// What the outputs of a program's query are.
#[derive(Clone, Copy, PartialEq)]
pub enum Emits {
    /// No outputs. The program is run only to see whether it fails.
    Nothing,
    /// A row's slots, and then its document. The next three variants put more outputs before those.
    Row,
    /// A row, preceded by this many parts of the key that decides its worker.
    RoutedRow(usize),
    /// A row, preceded by a key and a position.
    KeyedRow,
    /// A row, preceded by a sign, a key and a position.
    SignedRow,
    /// A key and its document, to be written.
    Line,
}

/// A physical operator. `Rel` documents what each computes, and the runtime's method of the same
/// name documents how.
pub enum Op {
    Get {
        collection: CollectionId,
        view: View,
    },
    Filter(Program),
    FlatMap {
        keep: Keep,
        program: Program,
    },
    /// A map whose program calls a function such as `random()`, and so must run only once for each
    /// row.
    MapOnce(Program),
    MapAndReduce {
        reduce: Reduce,
        program: Program,
    },
    Concat,
    Exchange,
    Arrange,
    Join(Program),
    LeftJoin(Program),
    RangeJoin(Program),
    Reduce(Reduce),
    TopK(Cut),
    Window {
        calls: Vec<WindowCall>,
        /// The calls in words.
        shown: Vec<String>,
        program: Program,
    },
    /// Its inputs are the initial rows, and then one for each join of each branch.
    Iterate {
        /// For each branch, whether each of its joins is a left join.
        branches: Vec<Vec<bool>>,
        /// Of each branch in turn: the first, and then one for each join.
        programs: Vec<Program>,
        is_distinct: bool,
    },
    Unit,
    AsOf {
        table: String,
        gather: Gather,
        program: Program,
    },
    Versions {
        table: String,
        width: usize,
        writers: Vec<Program>,
    },
    History,
    RequireClock {
        transform: usize,
    },
    Release {
        transform: usize,
    },
    /// Orders a log's reads, with one output for each input. The numbers are the slot counts of the
    /// inputs' rows.
    Sequence(Vec<usize>),
    /// One output of a node that has several.
    Part(usize),
    SqliteTable(Partitioning),
    ModuleTable(Language),
    LambdaLog,
    Screen(Program),
    /// The failures of the nodes from here to `FaultsOf` do not stop the run.
    Attempt,
    FaultsOf,
    Valve {
        opens_on_faults: bool,
    },
    Export(View),
    Write {
        keep: Keep,
        program: Program,
    },
}

#[derive(Clone, PartialEq)]
pub enum Gather {
    One,
    Totals(Vec<Total>),
    List(Option<usize>),
}

/// Gives an operator's programs, by either kind of reference.
macro_rules! programs {
    ($op:expr) => {
        match $op {
            Op::Versions { writers: all, .. } | Op::Iterate { programs: all, .. } => {
                Vec::from_iter(all)
            }
            Op::Filter(program)
            | Op::MapOnce(program)
            | Op::Join(program)
            | Op::LeftJoin(program)
            | Op::RangeJoin(program)
            | Op::Window { program, .. }
            | Op::Screen(program)
            | Op::FlatMap { program, .. }
            | Op::MapAndReduce { program, .. }
            | Op::AsOf { program, .. }
            | Op::Write { program, .. } => vec![program],
            _ => Vec::new(),
        }
    };
}

impl Op {
    pub fn programs(&self) -> Vec<&Program> {
        programs!(self)
    }

    fn programs_mut(&mut self) -> Vec<&mut Program> {
        programs!(self)
    }

    /// The name of the runtime's method that adds it, which is also its `kind` in the metrics.
    pub fn kind(&self) -> &'static str {
        match self {
            Op::Get { .. } => "get",
            Op::Filter(_) => "filter",
            Op::FlatMap { .. } => "flat_map",
            Op::MapOnce(_) => "map_once",
            Op::MapAndReduce { .. } => "map_and_reduce",
            Op::Concat => "concat",
            Op::Exchange => "exchange",
            Op::Arrange => "arrange",
            Op::Join(_) => "join",
            Op::LeftJoin(_) => "left_join",
            Op::RangeJoin(_) => "range_join",
            Op::Reduce(_) => "reduce",
            Op::TopK(_) => "top_k",
            Op::Window { .. } => "window",
            Op::Iterate { .. } => "iterate",
            Op::Unit => "unit",
            Op::AsOf { .. } => "as_of",
            Op::Versions { .. } => "versions",
            Op::History => "history",
            Op::RequireClock { .. } => "require_clock",
            Op::Release { .. } => "release",
            Op::Sequence(_) => "sequence",
            Op::Part(_) => "part",
            Op::SqliteTable(_) => "sqlite_table",
            Op::ModuleTable(Language::Python) => "python_table",
            Op::ModuleTable(Language::TypeScript) => "typescript_table",
            Op::LambdaLog => "lambda_log",
            Op::Screen(_) => "screen",
            Op::Attempt => "attempt",
            Op::FaultsOf => "faults_of",
            Op::Valve { .. } => "valve",
            Op::Export(_) => "export",
            Op::Write { .. } => "write",
        }
    }
}

/// Takes a catalog that has no errors through every stage.
pub fn compile(catalog: &Catalog, on_failure: OnFailure) -> Plan {
    plan(catalog, optimize(lower::lower(catalog, on_failure), Stage::Plan))
}

fn plan(catalog: &Catalog, logical: Logical) -> Plan {
    let (sources, slots) = source::plan(catalog, &logical);
    let context = operators::Context::new(&logical, slots);
    let all_nodes: Vec<Vec<Node>> =
        logical.derivations.iter().map(|each| context.nodes(&each.roots)).collect();
    let (mut columns, checks) = (logical.graph.columns, logical.graph.checks);
    let derivation = |(logical, mut nodes): (crate::rel::Derivation, Vec<Node>)| {
        for program in nodes.iter_mut().flat_map(|node| node.op.programs_mut()) {
            simplify::extract_repeats(&mut program.queries, &mut columns);
            simplify::hoist_invariants(&mut program.queries, &mut columns);
        }
        DerivationPlan { id: logical.id, nodes, findings: logical.findings }
    };
    let derivations = logical.derivations.into_iter().zip(all_nodes).map(derivation).collect();
    Plan { columns, checks, sources, derivations }
}
