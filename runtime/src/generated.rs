//! All that generated code imports.

pub use std::cmp::Ordering;

pub use crate::Allocator;
pub use crate::dataflow::{
    Branch, Captured, Compiled, Emitter, Flow, Gather, Hop, Lines, Source, Use, main, window_over,
};
pub use crate::json::{Format, Pointer, Scanner, Types};
pub use crate::row::{Row, list_of, unpack};
pub use crate::run::connectors::Connectors;
pub use crate::schema::Schema;
pub use crate::spec::Coercion;
pub use crate::spec::dataflow::{
    Blame, Bound, Cut, DocumentReducer, Field, Framed, Keep, Merge, PartitionedTable, Partitioning,
    Reduce, Reducer, Total, View, WindowCall,
};
pub use crate::sql::document::{self, Part};
pub use crate::sql::{
    self, Accumulator, Affinity, Aggregate, Collation, Context, Failure, Outcome, Rules, SortKey,
    Value, functions,
};
