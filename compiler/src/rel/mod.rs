//! The logical plan: each derivation as relations over the collections that it reads.
//!
//! A relation says which rows there are, and nothing of lambdas, workers or slots. It has named
//! columns, whose ids are unique in the plan, and may carry more of them than anything uses.

mod display;
mod graph;
mod validate;
mod visit;

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::run::flags::InputFlags;
use flowc_runtime::spec::CollectionId;
use flowc_runtime::spec::dataflow::{
    Cut, DocumentReducer, Header, Keep, OpaqueRead, Partitioning, Publication, Reducer,
    TableChange, Total, View,
};
use flowc_runtime::spec::module::Language;
use flowc_runtime::sql::SortKey;

pub use graph::{Blame, Graph, RelId, StatementId};
pub use validate::validate;

use crate::ir::{Attribute, ColumnId, ColumnSet, Query, Scalar, Step, Unsupported, WindowCalls};

#[derive(Clone, PartialEq)]
pub enum Rel {
    /// The live rows of a collection, or its documents, with a column for each attribute in use.
    /// State: none.
    Get {
        collection: CollectionId,
        view: View,
        attributes: BTreeMap<Attribute, ColumnId>,
        /// The values that identify a row. Documents have none.
        key: Option<Vec<Scalar>>,
        blame: Blame,
    },
    /// The rows of `input`, with only these columns: each new one, and the one that it stands for.
    /// That lets a relation be joined to itself, or serve two derivations. State: none.
    Rename {
        input: RelId,
        columns: BTreeMap<ColumnId, ColumnId>,
        blame: Blame,
    },
    /// Filter, map and flat-map in one: `steps` run on each row, and add to its columns. State: none.
    Extend {
        input: RelId,
        steps: Vec<Step>,
    },
    /// For each row, the outputs of each branch in turn, as `columns`. With [`Keep::LastPerKey`], of
    /// one row's results that agree in the first column only the last is kept. State: none.
    Project {
        input: RelId,
        branches: Vec<Query>,
        columns: Vec<ColumnId>,
        keep: Keep,
    },
    /// All the rows of relations that have these columns. State: none.
    Union {
        inputs: Vec<RelId>,
        columns: Vec<ColumnId>,
    },
    /// The rows whose `key` is not NULL, indexed by it. State: those rows.
    Arrange {
        input: RelId,
        key: Scalar,
    },
    /// The inner join of two arranged relations, on their keys. It `is_unique` if a row of the first
    /// matches at most one of the second. State: none of its own.
    Join {
        sides: [RelId; 2],
        is_unique: bool,
    },
    Match(Box<Match>),
    Reduce(Box<Reduce>),
    /// The rows of each `key` on one side of the `cut`, in order of a `position` that no two share.
    /// State: the rows.
    TopK {
        input: RelId,
        key: Scalar,
        position: Scalar,
        cut: Cut,
    },
    Window(Box<Window>),
    Iterate(Box<Iterate>),
    /// Within a branch of an [`Iterate`], the rows so far.
    Previous {
        columns: Vec<ColumnId>,
    },
    /// One row without columns. State: none.
    Unit,
    AsOf(Box<AsOf>),
    Versions(Box<Versions>),
    /// The rows of `input`, which `key` identifies from here on. A row that replaces another may have
    /// come by another join key, and must still meet it. State: none.
    Rekey {
        input: RelId,
        key: Vec<Scalar>,
    },
    /// Some of the rows of `input`. Beside its own expressions, the gate `uses` these columns.
    Gate {
        input: RelId,
        gate: Gate,
        uses: ColumnSet,
    },
    /// A document for each change that a commit makes to a table, whose rows `input` has.
    /// State: one commit's changes.
    History {
        input: RelId,
        row: (Header<Scalar>, Scalar),
        change: (Header<ColumnId>, ColumnId),
    },
    /// What SQLite or a module publishes, as it runs the derivation's own code.
    Opaque {
        engine: Engine,
        publication: Publication<ColumnId>,
        document: ColumnId,
    },
    /// A row without columns for each failure on the way from the `given` relations to the
    /// `attempted` ones. Such a failure does not stop the run. State: none.
    Faults {
        given: Vec<RelId>,
        attempted: Vec<RelId>,
    },

    // Computes `input` only for its failures. This variant and those below it have no rows: they
    // are the *roots* that a derivation is computed for.
    Check {
        input: RelId,
    },
    /// Gives later derivations a view of this one. Its input is a `Project`.
    Export {
        input: RelId,
        view: View,
        attributes: BTreeMap<Attribute, ColumnId>,
    },
    /// Writes each `document` under its `key`. Its input is a `Project` that cannot fail unless
    /// another relation does. State: one commit's rows.
    Write {
        input: RelId,
        key: ColumnId,
        document: ColumnId,
    },
}

/// A join on `keys` that keeps its inputs itself. A NULL key matches nothing. State: both inputs.
#[derive(Clone, PartialEq)]
pub struct Match {
    pub sides: [RelId; 2],
    pub keys: [Scalar; 2],
    pub kind: Matching,
}

#[derive(Clone, PartialEq)]
pub enum Matching {
    /// Only for a branch of an [`Iterate`], where nothing is arranged.
    Inner,
    /// A row of the first side that has no match has NULL for the columns of the second.
    Left,
    /// The `point` of the first side is also within the second's `interval`, as bytes go.
    Range { point: Scalar, interval: [Scalar; 2] },
}

/// Each row, with the results of `calls` over the rows of its `key`. State: the rows, and their results.
#[derive(Clone, PartialEq)]
pub struct Window {
    pub input: RelId,
    pub key: Scalar,
    /// Bytes that sort by the ORDER BY. The position extends them so that no two rows tie.
    pub peers: Scalar,
    pub position: Scalar,
    pub calls: WindowCalls,
}

/// The rows of `initial`, and those that `branches` make of them, again and again. Each has the values
/// of its `columns`. A branch is a chain of `Extend`s and `Match`es from a [`Rel::Previous`].
/// State: all that it reads, and all its rows.
#[derive(Clone, PartialEq)]
pub struct Iterate {
    pub initial: (RelId, Vec<Scalar>),
    pub branches: Vec<(RelId, Vec<Scalar>)>,
    pub columns: Vec<ColumnId>,
    /// If there are these keys, rows that are equal by them count once.
    pub distinct: Option<Vec<SortKey>>,
}

/// One row for each `key` that `input` has. State: an accumulator for each key, and the input of
/// any reducer that must fall back when a row goes.
#[derive(Clone, PartialEq)]
pub struct Reduce {
    pub input: RelId,
    pub key: Scalar,
    /// Orders the rows of a group. It is NULL if no reducer depends on that.
    pub position: Scalar,
    pub key_column: ColumnId,
    pub aggregates: Vec<Aggregate>,
    /// The column for the reduction of whole documents, how they are reduced, and each row's.
    pub document: Option<(ColumnId, DocumentReducer, Scalar)>,
    pub grouping: Grouping,
}

#[derive(Clone, PartialEq)]
pub struct Aggregate {
    pub column: ColumnId,
    pub reducer: Reducer,
    pub value: Scalar,
}

#[derive(Clone, PartialEq)]
pub enum Grouping {
    /// The rows are published documents, and the result is the derivation's.
    Publications,
    /// The same, where each group comes from one row below the `Project` that is its input.
    PublicationsOfOneRow,
    /// The rows are a query's, and their key means nothing to a user.
    Rows,
    /// The rows are reads, and a group also has the columns of its last. Each pair is a part of the
    /// key, as the group has it and as a read does.
    Reads(Vec<(Scalar, Scalar)>),
}

/// Each row of `reads`, with what a table holds for its key just before its position. A NULL key
/// finds nothing. State: both inputs, or in a log derivation the table's present rows.
#[derive(Clone, PartialEq)]
pub struct AsOf {
    pub reads: RelId,
    /// A row for each time that one of the table's enters it or leaves it.
    pub entries: RelId,
    pub table: String,
    /// The key of a read and of an entry. The position below is such a pair too.
    pub key: [Scalar; 2],
    pub position: [Scalar; 2],
    /// 1 if an entry's row enters, and -1 if it leaves.
    pub sign: Scalar,
    /// Each column that a read is given, with the value that an entry has for it.
    pub values: Vec<(ColumnId, Scalar)>,
    pub gather: Gather,
}

/// What a read is told of the rows that it finds.
#[derive(Clone, PartialEq)]
pub enum Gather {
    /// The values of the only row, or NULLs.
    One,
    /// A total of each value.
    Totals(Vec<Total>),
    /// The rows in order of `rank`, as one `column`. A [`Step::Unpack`] of that defines their values.
    List { column: ColumnId, rank: Scalar, limit: Option<usize> },
}

/// Each version of a row of a table that is written by key, as it enters the table and as it leaves.
/// State: every write, or in a log derivation the table's present rows.
#[derive(Clone, PartialEq)]
pub struct Versions {
    pub table: String,
    pub writes: Vec<KeyedWrite>,
    pub change: TableChange<ColumnId>,
    /// Where the version was written, and then the table's columns.
    pub version: Vec<ColumnId>,
}

/// The writes of one statement.
#[derive(Clone, PartialEq)]
pub struct KeyedWrite {
    pub input: RelId,
    pub key: Scalar,
    pub position: Scalar,
    /// The version that the write finds, which is all NULL if the key has no row.
    pub old: Vec<ColumnId>,
    /// The last of these to give a row gives the next version. One without outputs deletes it.
    pub rules: Vec<Query>,
}

#[derive(Clone, PartialEq)]
pub enum Gate {
    /// The rows that a transform's source selects. State: none.
    Select(Scalar),
    /// All the rows, though one that has no clock stops the run. State: none.
    RequireClock { transform: usize },
    /// The rows of a delayed transform that are due, by the latest of the `clocks`.
    /// State: the rows, and the clocks.
    Due { transform: usize, clocks: Vec<RelId> },
    /// The rows of a log's transform once they are due, each with the arrival and the clock of its
    /// read among those of `all` the transforms. State: the reads that are not yet due.
    Sequenced { transform: usize, all: Vec<RelId> },
    /// The rows on which no query fails. The others are set aside. State: none.
    Screen(Vec<Query>),
    /// All the rows or none, by whether `faults` has any. State: the rows.
    Valve { faults: RelId, opens_on_faults: bool },
}

#[derive(Clone, PartialEq)]
pub enum Engine {
    /// State: every read, with what it published, and the lambdas' tables.
    SqliteTable(Vec<OpaqueInput>, Partitioning),
    /// State: every read, with what it published.
    ModuleTable(Vec<OpaqueInput>, Language),
    /// A log derivation in either language, which orders its reads itself. It uses these columns of
    /// its inputs. State: its code's own, and the delayed reads.
    Log(Vec<RelId>, ColumnSet),
}

/// The reads of one transform of a table derivation that is not lowered.
#[derive(Clone, PartialEq)]
pub struct OpaqueInput {
    pub input: RelId,
    /// Reads with different keys share no rows of any table.
    pub key: Scalar,
    pub position: Scalar,
    pub read: OpaqueRead<Scalar>,
    pub document: Scalar,
}

/// A whole catalog as relations.
pub struct Logical {
    pub on_failure: OnFailure,
    pub graph: Graph,
    /// The derivations, in the order of their collections.
    pub derivations: Vec<Derivation>,
}

impl Logical {
    /// The relations that are in use, each after its inputs.
    pub fn order(&self) -> Vec<RelId> {
        self.graph.order(self.derivations.iter().flat_map(|each| each.roots.iter().copied()))
    }
}

pub struct Derivation {
    pub id: CollectionId,
    pub is_log: bool,
    /// Its checks, exports and write.
    pub roots: Vec<RelId>,
    pub findings: Findings,
}

/// What lowering has learnt of a derivation, for `explain`, `check` and `verify`.
#[derive(Default)]
pub struct Findings {
    /// What was recognised, in words.
    pub notes: Vec<String>,
    /// Each side of a join that publishes rows with no match yet.
    pub early: Vec<StatementId>,
    /// Why its lambdas could not be lowered.
    pub fallback: Option<Unsupported>,
    /// The members that may differ from one run to the next.
    pub unstable: Members,
    /// True for a view whose result shows an order that SQL leaves open, and for what is computed
    /// from one.
    pub has_open_order: bool,
    /// True if the derivation joins every row of one relation with every row of another.
    pub has_cross_product: bool,
    /// True if the plan publishes less than SQLite does, or publishes on behalf of another read. A
    /// failure may then be blamed on a different read.
    pub regroups_reads: bool,
    /// The members that hold a sum of floats, which are added in another order than SQLite's.
    pub rounded: Members,
}

/// Some of the top-level members of a derivation's documents.
#[derive(Clone, Debug, PartialEq)]
pub enum Members {
    Named(BTreeSet<String>),
    All,
}

impl Default for Members {
    fn default() -> Members {
        Members::NONE
    }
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
