//! All that generated code imports.

pub use std::cmp::Ordering;

pub use mimalloc::MiMalloc as Allocator;

pub use crate::dataflow::{
    Blame, Captured, Compiled, DocumentReducer, Emitter, Field, Flow, Gather, Keep, Lines, Merge,
    Partitioning, Reduce, Reducer, Row, Source, Total, Use, View, main, unpack,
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
