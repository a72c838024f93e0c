//! Shows a catalog as it is on the way to its operators.

use std::fmt::Write;

use crate::bind::Bound;
use crate::catalog::Catalog;
use crate::ir::Write as TableWrite;
use crate::lower;
use crate::optimize::{Stage, optimize};
use crate::rel::OnFailure;

/// Prints the catalog as it is after `stage`, which must come before the plan.
pub fn show_stage(catalog: &Catalog, on_failure: OnFailure, stage: Stage) -> String {
    match stage {
        Stage::Bind => show_bound(catalog),
        _ => optimize(lower::lower(catalog, on_failure), stage).show(&catalog.pipeline),
    }
}

fn show_bound(catalog: &Catalog) -> String {
    let mut text = String::new();
    for (id, collection) in catalog.pipeline.collections.iter().enumerate() {
        let Some(derive) = &catalog.collections[id].derive else { continue };
        let (all, columns) = lower::bind_each(catalog, id);
        _ = writeln!(
            text,
            "{}derivation {}",
            if text.is_empty() { "" } else { "\n" },
            collection.name
        );
        for (number, table) in derive.tables.iter().enumerate() {
            _ = writeln!(text, "  table {number} is `{}`", table.name.escape_debug());
        }
        if let Some((query, columns)) = lower::bind_view(catalog, id) {
            columns
                .show_queries(&[query])
                .iter()
                .for_each(|line| _ = writeln!(text, "       {line}"));
        }
        for (transform, statements) in collection.transforms().iter().zip(all) {
            for (number, bound) in (1..).zip(statements) {
                let Some(Bound { write, query }) = bound else {
                    _ = writeln!(text, "  {} {number}: only SQLite can run it", transform.name);
                    continue;
                };
                let action = write
                    .as_ref()
                    .map_or("publish".into(), |write| format!("write table {}", write.table));
                _ = writeln!(text, "  {} {number}: {action}", transform.name);
                let queries: Vec<_> = write.iter().map(TableWrite::to_query).chain(query).collect();
                columns
                    .show_queries(&queries)
                    .iter()
                    .for_each(|line| _ = writeln!(text, "       {line}"));
            }
        }
    }
    text
}
