//! All that generated code imports.

pub use std::cmp::Ordering;

pub use mimalloc::MiMalloc as Allocator;

pub use crate::dataflow::{
    Blame, Bound, Branch, Captured, Compiled, Cut, DocumentReducer, Emitter, Field, Flow, Framed,
    Gather, Hop, Keep, Lines, Merge, PartitionedTable, Partitioning, Reduce, Reducer, Row, Source,
    Total, Use, View, WindowCall, list_of, main, unpack, window_over,
};
pub use crate::json::{Format, Pointer, Scanner, Types};
pub use crate::run::connectors::Connectors;
pub use crate::schema::Schema;
pub use crate::spec::Coercion;
pub use crate::sql::document::{self, Part};
pub use crate::sql::{
    self, Accumulator, Affinity, Aggregate, Collation, Context, Failure, Outcome, Rules, SortKey,
    Value, functions,
};
