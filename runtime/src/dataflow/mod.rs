//! The operators of a compiled pipeline.
//!
//! Every collection holds one type, [`Row`], so the operators are compiled once, here. A pipeline
//! supplies its readers, its [`Program`]s and the calls on [`Flow`] that wire them together.
//!
//! Invariant: workers move from commit to commit together, so only one time is ever in flight.

mod as_of;
mod batch;
mod cells;
mod cluster;
mod council;
mod counts;
mod driver;
mod faults;
mod fold;
mod group;
mod history;
mod join;
mod keyed;
mod launch;
mod layout;
mod lines;
mod live_row;
mod log;
mod merge;
mod operator;
mod ordered;
mod pick;
mod prefetch;
mod program;
mod python;
mod radix;
mod reader;
mod reducer;
mod rejects;
mod row;
mod sink;
mod slots;
mod sorted_list;
mod sqlite;
mod sum;
mod summary;
mod table;
mod timing;
mod turns;
mod versions;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use timely::dataflow::operators::{Concatenate, Probe};
use timely::dataflow::{ProbeHandle, Scope};

pub use crate::run::connectors::Connectors;
pub use group::{DocumentReducer, Reduce};
pub use launch::{Compiled, main};
pub use layout::{Captured, Source, Use};
pub use lines::Lines;
pub use merge::Merge;
pub use mimalloc::MiMalloc as Allocator;
pub use program::{Emitted, Keep, Program, Site};
pub use reducer::Reducer;
pub use row::Row;
pub use sqlite::Partitioning;
pub use summary::{Gather, Total, unpack};

use crate::input::chunk::Ending;
use crate::run::Run;
use crate::spec::CollectionId;
use batch::Batch;
use faults::Faults;
use operator::Addressed;

/// The number of a commit.
type Time = u64;

/// A collection of rows that changes from commit to commit.
#[derive(Clone)]
pub struct Rows<'s> {
    batches: Addressed<'s, Arc<Batch>>,
    is_read: Rc<Cell<bool>>,
}

impl<'s> Rows<'s> {
    fn stream(&self) -> Addressed<'s, Arc<Batch>> {
        self.is_read.set(true);
        self.batches.clone()
    }
}

/// One worker's dataflow, while it is being built.
pub struct Flow<'s> {
    scope: Scope<'s, Time>,
    run: Arc<Run>,
    faults: Faults,
    collections: RefCell<Vec<Rows<'s>>>,
    /// How the commit in hand ends, once that is known.
    ending: Rc<Cell<Ending>>,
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
        let streams: Vec<_> = inputs.iter().map(|rows| rows.stream()).collect();
        self.collection_of(self.scope.concatenate(streams))
    }

    fn collection_of(&self, batches: Addressed<'s, Arc<Batch>>) -> Rows<'s> {
        let rows = Rows { batches, is_read: Rc::default() };
        self.collections.borrow_mut().push(rows.clone());
        rows
    }

    /// Watches the collections that nothing reads. Once those have passed a commit, all have.
    fn probe(&self) -> ProbeHandle<Time> {
        let probe = ProbeHandle::new();
        for rows in self.collections.borrow().iter().filter(|rows| !rows.is_read.get()) {
            rows.stream().probe_with(&probe);
        }
        probe
    }
}

/// What generated code imports.
pub mod prelude {
    pub use std::cmp::Ordering;

    pub use super::*;
    pub use crate::json::Scanner;
    pub use crate::json::{Format, Pointer, Types};
    pub use crate::schema::Schema;
    pub use crate::spec::Coercion;
    pub use crate::sql::document::{self, Part};
    pub use crate::sql::{
        self, Accumulator, Affinity, Aggregate, Collation, Context, Failure, Outcome, Rules,
        SortKey, Value, functions,
    };
}
