//! Works out from a view's bound query what a catalog states of any other collection: the types of
//! its fields, and its key. It also finds where the result depends on what SQL leaves open.

mod keys;
mod order;
mod types;

use std::collections::BTreeMap;

use flowc_runtime::sql::Affinity;

pub use types::FieldType;

use crate::ir::{Classes, ColumnClasses, ColumnId, Query, Step};

/// What is known of a collection that a view reads.
pub struct Input {
    pub columns: Vec<(FieldType, Affinity)>,
    /// The columns that identify a row, if any do.
    pub key: Option<Vec<usize>>,
    /// Whether two keys that differ also differ as SQL compares them.
    pub is_key_faithful: bool,
}

pub struct Inference<'i> {
    query: Query,
    inputs: &'i [Input],
    classes: ColumnClasses,
    types: BTreeMap<ColumnId, FieldType>,
}

impl<'i> Inference<'i> {
    pub fn new(mut query: Query, inputs: &'i [Input]) -> Self {
        crate::simplify::prune(&mut query);
        let mut scanned = BTreeMap::new();
        let mut add_scan = |step: &Step| {
            if let Step::Scan { table, columns } = step {
                scanned.extend(columns.iter().copied().zip(inputs[*table].columns.iter().copied()));
            }
        };
        query.walk(&mut add_scan, &mut |_| ());
        let classes = ColumnClasses::of_query(&query, |column| match scanned.get(&column) {
            Some((_, Affinity::Integer)) => Classes::INTEGER,
            Some((_, Affinity::Real)) => Classes::REAL,
            Some((_, Affinity::Text)) => Classes::TEXT,
            _ => Classes::ANY,
        });
        let types = types::of_columns(
            &query,
            scanned.into_iter().map(|(column, (own, _))| (column, own)).collect(),
        );
        Inference { query, inputs, classes, types }
    }

    /// Whether it adds floats, or picks among numbers that are equal, in another order than SQLite.
    pub fn may_round(&self) -> bool {
        let mut found = false;
        let mut see = |step: &Step| {
            found |= matches!(
                step,
                Step::Aggregate { .. } | Step::Window { .. } | Step::Recursive { .. }
            )
        };
        self.query.walk(&mut see, &mut |_| ());
        found
    }
}
