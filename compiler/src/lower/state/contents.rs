//! What the statements that write a table show of its columns' values.

use super::Model;
use super::matching::filters;
use super::model::is_never_null;
use crate::ir::{Classes, Scalar};
use crate::lower::planner::Planner;

impl Planner<'_> {
    /// The classes that a column of a table can have, or NULL for a row that is not there.
    pub(super) fn stored_classes(&self, table: usize, column: usize) -> Classes {
        let values: Vec<Option<&Scalar>> = match &self.models[table] {
            Some(Model::Mirror(mirror)) => vec![mirror.values.get(column)],
            Some(Model::Versions(versions)) => {
                let rows = versions.writes.iter().flat_map(|own| {
                    own.write.rows().map(|row| row.get(column)).filter(|value| {
                        value.is_none_or(|value| value.column() != Some(own.write.old[column]))
                    })
                });
                rows.collect()
            }
            _ => Vec::new(),
        };
        values
            .into_iter()
            .fold(Classes::NULL, |all, value| all | value.map_or(Classes::BLOB, Scalar::classes))
            - Classes::JSON
    }

    /// Whether a column of a table's key is never NULL.
    pub(super) fn is_never_null(&self, table: usize, column: usize) -> bool {
        match &self.models[table] {
            Some(Model::Mirror(mirror)) => {
                is_never_null(&mirror.values[column], mirror.guards.iter())
            }
            Some(Model::Versions(versions)) => versions.writes.iter().all(|own| {
                own.write
                    .insert
                    .as_ref()
                    .is_none_or(|row| is_never_null(&row[column], filters(&own.steps)))
            }),
            _ => false,
        }
    }
}
