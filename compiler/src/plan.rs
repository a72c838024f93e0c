//! The plan: every operator of the pipeline, with the code that it runs.
//!
//! Invariant: every choice has been made here. The emitter only transcribes, and `explain` only reads.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::dataflow::{Keep, Total};
pub use flowc_runtime::dataflow::{Reduce, Reducer};
use flowc_runtime::json::{Format, Types};
use flowc_runtime::run::flags::InputFlags;
use flowc_runtime::spec::CollectionId;

use crate::ir::{ColumnId, ColumnSet, Columns, Need, Query, Unsupported};

#[derive(Default)]
pub struct Plan {
    pub on_failure: OnFailure,
    pub columns: Columns,
    /// What `Function::Passes` refers to, each with the name of its field.
    pub checks: Vec<(String, Check)>,
    pub sources: Vec<SourcePlan>,
    /// In the order of their collections.
    pub derivations: Vec<DerivationPlan>,
}

/// The part of a schema that generated code checks itself. What passes it is valid.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub types: Types,
    pub format: Option<Format>,
    /// The canonical text of each value that is allowed.
    pub values: Option<Vec<Vec<u8>>>,
    /// Each with whether it is required.
    pub properties: BTreeMap<String, (Check, bool)>,
    pub open: bool,
    pub items: Option<Box<Check>>,
    /// The schemas that are left to the general validator.
    pub general: Vec<flowc_runtime::schema::NodeId>,
}

/// State: for a table that is read by its rows, the carried members of each live row.
pub struct SourcePlan {
    pub id: CollectionId,
    pub check: Check,
    /// The members that the reader captures. The first `carried` stay in the row.
    pub members: Vec<String>,
    pub carried: usize,
    pub keeps_document: bool,
    pub uses: Vec<Use>,
    pub keeps_arrival: bool,
    /// `None` if nothing reads its live rows.
    pub merge: Option<Merge>,
}

/// What one derivation needs of a source.
pub struct Use {
    pub derivation: CollectionId,
    /// It is needed only for the derivation's own output.
    pub to_write: bool,
    pub needs: BTreeSet<Need>,
}

/// How an update is reduced into a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Merge {
    Replace,
    Keep,
    Members(BTreeMap<String, Merge>),
    General,
}

pub type NodeId = usize;

pub struct DerivationPlan {
    pub id: CollectionId,
    /// Each comes after its inputs.
    pub nodes: Vec<Node>,
    /// What was recognised, in words.
    pub notes: Vec<String>,
    /// The transform and statement of each side of a join that publishes rows with no match yet.
    pub early: Vec<(usize, usize)>,
    /// Why its lambdas could not be lowered.
    pub fallback: Option<Unsupported>,
    /// What may differ from one run to the next.
    pub unstable: Members,
    /// It publishes less than SQLite does, or on behalf of another read, so it may fail at another.
    pub regroups_reads: bool,
    /// What holds a sum of floats, which are added in another order than SQLite's.
    pub rounded: Members,
}

/// Some of the top-level members of a derivation's documents.
#[derive(Clone, Debug, PartialEq)]
pub enum Members {
    Named(BTreeSet<String>),
    All,
}

impl Members {
    pub const NONE: Members = Members::Named(BTreeSet::new());

    pub fn contains(&self, name: &str) -> bool {
        match self {
            Members::Named(names) => names.contains(name),
            Members::All => true,
        }
    }

    pub fn add(&mut self, more: Members) {
        match (self, more) {
            (Members::Named(names), Members::Named(more)) => names.extend(more),
            (all, _) => *all = Members::All,
        }
    }
}

/// What a pipeline does when a lambda fails, or a result is invalid.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnFailure {
    #[default]
    Stop,
    /// As `--rejects` asks.
    SetAside,
}

impl OnFailure {
    pub fn of(input: &InputFlags) -> OnFailure {
        if input.rejects.is_some() { OnFailure::SetAside } else { OnFailure::Stop }
    }
}

pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<NodeId>,
    /// `None` if its rows are those of its first input.
    pub layout: Option<Layout>,
}

/// The columns of a node's rows.
#[derive(Clone, Default)]
pub struct Layout {
    pub cells: Vec<Option<ColumnId>>,
    pub document: Option<ColumnId>,
}

/// Code that is run on one row. The outputs of each query are a row's cells and then its document;
/// a query without outputs is run only for its failures.
pub type Program = Vec<Query>;

/// What a program's failure is blamed on.
#[derive(Clone, Copy)]
pub enum Site {
    Read { transform: usize, identity: ColumnId },
    Result,
}

pub enum Op {
    /// The live rows of a collection, or all its documents. State: none.
    Input {
        collection: CollectionId,
        rows: bool,
        used: ColumnSet,
    },
    /// The rows for which the program emits anything. State: none.
    Filter(Program),
    /// State: none.
    Map {
        site: Site,
        keep: Keep,
        program: Program,
    },
    /// For a volatile program. State: each row, with what was emitted for it.
    MapOnce {
        site: Site,
        program: Program,
    },
    /// Reduces what is emitted for one row. State: none.
    MapAndReduce {
        site: Site,
        program: Program,
        reduce: Reduce,
    },
    Concat,
    /// State: one total per key for a sum; otherwise the input rows, unless they are a log's.
    Reduce(Reduce),
    /// A table's changes, as documents. State: one commit's.
    History,
    /// Stops the run at a row that has no clock. State: none.
    RequireClock {
        transform: usize,
    },
    /// The rows of the first input that are due, by the clocks of the others. State: both.
    Release {
        transform: usize,
    },
    /// Orders the reads of a log derivation; it has an output for each input. State: delayed reads.
    Sequence,
    /// The pairs of rows with equal first cells. State: both inputs.
    Join,
    /// Each row of the first input, with what the second says that a table holds at its position.
    /// State: both inputs; for a log derivation, the table's present rows.
    AsOf {
        table: String,
        site: Site,
        gather: Gather,
        width: usize,
    },
    /// The changes to a table, from each statement's writes. State: those; for a log, the rows.
    Versions {
        table: String,
        writers: Vec<Writer>,
    },
    /// Sends each row to the worker of the key that the program emits. State: none.
    Regroup(Program),
    /// The lambdas on SQLite. State: every read with what it published, and the tables.
    SqliteTable(Partitioning),
    /// A table derivation's module. State: every read, with what it published.
    PythonTable,
    /// A log derivation's lambdas on SQLite, or its module. State: theirs, and the delayed reads.
    LambdaLog,
    /// The rows on which the program does not fail. The others are set aside. State: none.
    Screen {
        site: Site,
        program: Program,
    },
    /// The failures of the nodes from here to `Faults` do not stop the run.
    Attempt,
    /// A row for each failure since the first input, which is an `Attempt`. State: none.
    Faults,
    /// The first input while the second has rows, or else while it has none. State: the first input.
    Valve {
        opens_on_faults: bool,
    },
    /// One output of a node that has several.
    Part(usize),
    /// Makes the input known to other derivations, as this one's live rows or as its documents.
    Provide {
        rows: bool,
    },
    /// Writes the key and the document that the program emits. State: one commit's rows.
    Write {
        keep: Keep,
        program: Program,
    },
}

/// What a lookup is told of the rows that it finds.
#[derive(Clone, PartialEq)]
pub enum Gather {
    One,
    Totals(Vec<Total>),
    /// The first of `columns` is only there to make a row.
    List {
        limit: Option<usize>,
        columns: Vec<ColumnId>,
    },
}

/// Applies one statement's write to a row. Its input is the write, followed by the row.
pub struct Writer {
    pub site: Site,
    pub layout: Layout,
    pub program: Program,
}

pub enum Partitioning {
    ByRead,
    /// Holds the statements that delete one partition's rows.
    ByValue(Vec<String>),
    Whole,
}

impl Op {
    pub fn programs_mut(&mut self) -> Vec<&mut Program> {
        match self {
            Op::Versions { writers, .. } => {
                writers.iter_mut().map(|writer| &mut writer.program).collect()
            }
            Op::Filter(program)
            | Op::Regroup(program)
            | Op::Map { program, .. }
            | Op::MapOnce { program, .. }
            | Op::Screen { program, .. }
            | Op::MapAndReduce { program, .. }
            | Op::Write { program, .. } => vec![program],
            _ => Vec::new(),
        }
    }

    pub fn program(&self) -> Option<&Program> {
        match self {
            Op::Filter(program)
            | Op::Regroup(program)
            | Op::Map { program, .. }
            | Op::MapOnce { program, .. }
            | Op::Screen { program, .. }
            | Op::MapAndReduce { program, .. }
            | Op::Write { program, .. } => Some(program),
            _ => None,
        }
    }
}

impl DerivationPlan {
    pub fn layout(&self, node: NodeId) -> &Layout {
        match &self.nodes[node] {
            Node { layout: Some(layout), .. } => layout,
            Node { op: Op::Part(index), inputs, .. } => {
                self.layout(self.nodes[inputs[0]].inputs[*index])
            }
            Node { inputs, .. } => self.layout(inputs[0]),
        }
    }
}
