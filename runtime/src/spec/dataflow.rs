//! The operators' settings, with which the compiler describes a dataflow to the runtime.

use serde::{Deserialize, Serialize};

use super::{Coercion, CollectionId};
use crate::json::Pointer;
pub use crate::row::{Header, OpaqueRead, Publication, TableChange, list_of};
use crate::sql::{Aggregate, Collation};

/// What a derivation reads of a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum View {
    /// The live rows of a table.
    Rows,
    /// Every document of a log, or every change to a table.
    Documents,
}

/// One slot of a source's rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    /// The index of the field's member in the source's `members`.
    pub member: usize,
    /// If it has one, the slot holds the member [decoded](crate::sql::document::decode) with it, and not as JSON.
    pub coercion: Option<Coercion>,
}

/// How an update is reduced into a row.
#[derive(Clone, Debug, PartialEq)]
pub enum Merge {
    Replace,
    /// The earlier value stays.
    Keep,
    /// By member, each as listed under its label or else replaced.
    Members(Vec<(Vec<u8>, Merge)>),
    /// By the schema's strategies, on whole documents.
    General,
}

/// What a program's failure is put down to. The slots are those of its first input row.
#[derive(Clone, Copy)]
pub enum Blame {
    /// A transform's read of the document whose identity is in this slot.
    Read { transform: usize, identity: usize },
    /// The result of the key that is in this slot.
    Result { key: usize },
    /// The program cannot fail, unless a check elsewhere fails too and says where.
    Derivation,
}

/// Which of the rows that a program emits for one input count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    All,
    LastPerKey,
}

/// What a reduction computes for each key.
#[derive(Clone)]
pub struct Reduce {
    /// The name and the reducer of each slot.
    pub slots: Vec<(String, Reducer)>,
    pub document: DocumentReducer,
}

/// How a key's whole documents are reduced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DocumentReducer {
    None,
    Last,
    /// Any strategies at all, applied to whole documents in order.
    Fold,
}

/// How one field is reduced. Rows that lack the field do not count, unless it says so.
#[derive(Clone, Debug, PartialEq)]
pub enum Reducer {
    /// The value is the same in every row of a group, so any one is kept.
    Same,
    /// The value of the first row, even if it is NULL.
    Earliest,
    First,
    Last,
    Min,
    Max,
    Sum,
    /// Merges objects: these members each in their own way, and the others alike.
    Merge(Vec<(String, Reducer)>, Box<Reducer>),
    /// Takes the objects that are least by this key, and reduces those.
    MinBy(Vec<Pointer>, Box<Reducer>),
    MaxBy(Vec<Pointer>, Box<Reducer>),
    /// The value of the last row, even if it is NULL.
    Latest,
    /// The value of the last row that the group has ever had, which is enough to place an error.
    Witness,
    /// Adds with SQL's `+`. This reducer and those below it work on SQL values rather than on JSON
    /// fields.
    Add,
    /// A count or one of the sums, as SQL has them.
    Total(Aggregate),
    /// Joins lists into one, in no order that means anything.
    List,
    Least(Collation),
    Greatest(Collation),
}

/// An aggregate that can be kept up to date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Total {
    All(Aggregate),
    /// It takes each value once, however many rows have it.
    Distinct(Aggregate, Collation),
}

impl Total {
    pub fn function(self) -> Aggregate {
        let (Total::All(function) | Total::Distinct(function, _)) = self;
        function
    }
}

/// Which of a key's rows are kept, counting from the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// Keeps this many rows, as LIMIT does.
    Take(i64),
    /// Drops this many rows and keeps the rest, as OFFSET does.
    Skip(i64),
}

/// One window function with its frame. Each `T` is a value of a row: at run time, the number of its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WindowCall<T = usize> {
    pub function: Framed,
    pub value: T,
    pub start: Bound<T>,
    pub end: Bound<T>,
}

/// What is computed over a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Framed {
    /// The frame's number of rows. The next two are that number plus one, and its number of groups.
    RowNumber,
    Rank,
    DenseRank,
    /// A count, a sum or an extreme.
    Total(Aggregate),
    /// The value of the row with this number, from 1.
    Nth(i64),
    Last,
    /// The values, which are lists, as one.
    List,
}

/// One end of a frame. A distance is negative before the current row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound<T = usize> {
    Unbounded,
    Rows(i64),
    Groups(i64),
    /// An offset of a RANGE frame, as is the next variant. It holds the sort key of the row's value
    /// with the offset applied.
    Preceding(T),
    Following(T),
}

impl<T> Bound<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Bound<U> {
        match self {
            Bound::Unbounded => Bound::Unbounded,
            Bound::Rows(distance) => Bound::Rows(distance),
            Bound::Groups(distance) => Bound::Groups(distance),
            Bound::Preceding(shifted) => Bound::Preceding(change(shifted)),
            Bound::Following(shifted) => Bound::Following(change(shifted)),
        }
    }
}

/// How the reads of a table derivation are divided.
#[derive(Clone, Debug, PartialEq)]
pub enum Partitioning {
    /// No lambda writes, so each read stands alone.
    ByRead,
    /// A partition has the rows of these tables that hold its value.
    ByValue(Vec<PartitionedTable>),
    /// There is one partition, and emptying it is starting a new database.
    Whole,
}

/// The statements that manage one partitioned table. The first two take a partition's value, and
/// the last takes a row.
#[derive(Clone, Debug, PartialEq)]
pub struct PartitionedTable {
    pub delete: String,
    pub select: String,
    pub insert: String,
    /// How many columns it has.
    pub width: usize,
}

/// What the compiler says of a derivation's operators, for a restart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outline {
    pub id: CollectionId,
    /// A hash of the derivation's generated code, ignoring which slots its input is in.
    pub code: String,
    pub has_state: bool,
    /// True if its state holds rows in the layout of its inputs.
    pub stores_input: bool,
    /// True if its SQL depends on state of the connection, such as `total_changes`, that an image
    /// of the database lacks.
    pub cannot_be_saved: bool,
    pub shares_with: Vec<CollectionId>,
    /// The numbers of the operators that its rows, or a sharer's, come from.
    pub dumping: Vec<usize>,
    /// The inputs that reach its output without passing through any state. `None` if a part of its
    /// output comes from an operator that has forgotten it.
    pub passes_on: Option<Vec<(CollectionId, View)>>,
}
