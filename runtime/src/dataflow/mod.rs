//! The operators of a compiled pipeline.
//!
//! Every collection holds one type, [`Row`], so the operators are compiled once, here. A pipeline
//! supplies its readers, its [`Program`]s and the calls on [`Flow`] that wire them together.
//!
//! Invariant: workers move from commit to commit together, so only one time is ever in flight.

mod driver;
mod faults;
mod group;
mod history;
mod join;
mod keyed;
mod ledger;
mod operator;
mod ordered;
mod pick;
mod program;
mod reader;
mod row;
mod sink;
mod sqlite;
mod table;
mod timeline;
mod timing;
mod turns;
mod versions;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use timely::dataflow::{ProbeHandle, Scope};

pub use driver::{Compiled, main};
pub use group::{DocumentReducer, Reduce, Reducer};
pub use ledger::{Gather, unpack};
pub use mimalloc::MiMalloc as Allocator;
pub use program::{Emitted, Keep, Program, Site};
pub use reader::{Captured, Merge, Source};
pub use row::Row;
pub use sqlite::Partitioning;

use crate::run::Run;
use crate::spec::CollectionId;
use faults::Faults;

/// The number of a commit.
type Time = u64;

/// A collection of rows that changes from commit to commit.
#[derive(Clone)]
pub struct Rows<'s>(VecCollection<'s, Time, Row>);

/// One worker's dataflow, while it is being built.
pub struct Flow<'s> {
    scope: Scope<'s, Time>,
    run: Arc<Run>,
    faults: Faults,
    probe: ProbeHandle<Time>,
    /// Whether the commit in hand is the last.
    ending: Rc<Cell<bool>>,
    rows: BTreeMap<CollectionId, Rows<'s>>,
    documents: BTreeMap<CollectionId, Rows<'s>>,
    sinks: Vec<sink::Sink>,
}

impl<'s> Flow<'s> {
    /// Whether this run computes collection `id`.
    pub fn needs(&self, id: CollectionId) -> bool {
        self.run.selection.needed[id]
    }

    /// Whether derivation `id` never takes a row back, and never puts one before an earlier commit's.
    fn only_appends(&self, id: CollectionId) -> bool {
        !self.run.commits_matter || self.run.collection(id).kind == crate::spec::Kind::Log
    }

    /// The live rows of a table.
    pub fn rows(&self, id: CollectionId) -> Rows<'s> {
        self.rows[&id].clone()
    }

    /// Every document of a collection.
    pub fn documents(&self, id: CollectionId) -> Rows<'s> {
        self.documents[&id].clone()
    }

    pub fn provide_rows(&mut self, id: CollectionId, rows: &Rows<'s>) {
        self.rows.insert(id, rows.clone());
    }

    pub fn provide_documents(&mut self, id: CollectionId, documents: &Rows<'s>) {
        self.documents.insert(id, documents.clone());
    }

    /// All the rows of `inputs`. State: none.
    pub fn concat(&self, inputs: &[&Rows<'s>]) -> Rows<'s> {
        use timely::dataflow::operators::Concatenate;
        Rows(self.scope.concatenate(inputs.iter().map(|rows| rows.0.inner.clone())).as_collection())
    }
}

/// What generated code imports.
pub mod prelude {
    pub use std::cmp::Ordering;

    pub use super::*;
    pub use crate::json::Scanner;
    pub use crate::schema::{Format, Schema, Types};
    pub use crate::spec::Coercion;
    pub use crate::sql::document::{self, Part};
    pub use crate::sql::{
        self, Accumulator, Affinity, Aggregate, Collation, Context, Failure, Outcome, Rules,
        SortKey, Value, functions,
    };
}
