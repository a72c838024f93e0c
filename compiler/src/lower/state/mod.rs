//! Finds the relations that stateful lambdas maintain.
//!
//! First each table gets a [`Model`](model::Model), from the statements that write it. Then each
//! query over the tables becomes a stream of joins and lookups, followed by steps that touch no table.

mod access;
mod affinity;
mod constraints;
mod decorrelate;
mod last_read;
mod lookup;
mod matching;
mod mirror;
mod model;
mod partition;
mod scan_order;
mod seeds;
mod symmetric;
mod totals;
mod ungroup;
mod versions;

pub use affinity::is_mixed;
pub use partition::partitions;

use super::derivation::Derivation;
use super::publisher::{Publisher, publisher};
use super::scope::Scope;
use super::statement::Statement;
use crate::ir::{Lowered, Query, Scalar, Unsupported, unsupported};
use crate::rel::{OnFailure, RelId};

/// The result of lowering a derivation's statements.
pub struct Queries {
    pub publishers: Vec<Publisher>,
    /// The roots that fail wherever a write would.
    pub checks: Vec<RelId>,
}

pub fn queries(scope: &mut Scope, statements: &[Statement]) -> Lowered<Queries> {
    for statement in statements {
        check_lowerable(scope, statement).map_err(|why| statement.blame(why))?;
    }
    let models = model::model_tables(scope, statements)?;
    let mut queries = Vec::new();
    for statement in statements {
        statement
            .mixed
            .iter()
            .try_for_each(|query| affinity::check(&models, query))
            .map_err(|why| statement.blame(why))?;
        let query =
            model::returned_rows(scope, &models, statement).map_err(|why| statement.blame(why))?;
        queries.extend(query.filter(|query| !query.is_empty()).map(|query| (statement, query)));
    }

    let merged = symmetric::symmetric_join(scope, &models, &queries).map(|merged| (merged, None));
    // With `--rejects`, every read must run so that its failure is seen, which rules out grouping.
    let may_group = merged.is_none() && scope.on_failure == OnFailure::Stop;
    let grouped =
        may_group.then(|| totals::grouped_totals(scope, &models, statements, &queries)).flatten();
    if let Some((only, totalled)) = merged.or(grouped.map(|(only, table)| (only, Some(table)))) {
        scope.findings.regroups_reads = true;
        let checks = model::checks(scope, &models, std::slice::from_ref(&only), totalled);
        return Ok(Queries { publishers: vec![only], checks });
    }

    scope.findings.early = symmetric::early_sides(scope, &models, &queries);
    let of_query = |(statement, query): (&Statement, Query)| {
        let row_key = access::row_key(scope, &models, &query);
        let read = access::read_tables(scope, &models, statement, query);
        read.and_then(|(stream, query)| {
            Ok(Publisher { row_key, ..publisher(scope, statement, stream, query)? })
        })
        .map_err(|why| statement.blame(why))
    };
    let mut publishers: Vec<_> = queries.into_iter().map(of_query).collect::<Lowered<_>>()?;
    if let [only] = &mut publishers[..] {
        last_read::keep_last_reads(scope, only);
    }
    Ok(Queries { checks: model::checks(scope, &models, &publishers, None), publishers })
}

fn check_lowerable(derivation: &Derivation, statement: &Statement) -> Lowered<()> {
    let scanned = statement.queries().flat_map(|query| query.tables());
    let tables: Vec<_> = scanned.chain(statement.write.as_ref().map(|write| write.table)).collect();
    if statement.counts_changes() {
        return Err(Unsupported::new("`changes()` depends on what an earlier statement did")
            .rewrite(
                "to publish only what a statement wrote, give that statement a RETURNING clause",
            ));
    }
    let mut declared = tables.iter().map(|table| &derivation.tables()[*table]);
    if let Some((table, obstacle)) = declared.find_map(|table| Some((table, table.obstacle?))) {
        return unsupported(format!("the table `{}` {obstacle}", table.name));
    }
    if !tables.is_empty() && statement.queries().any(|query| query.has(Scalar::is_volatile)) {
        return unsupported("it uses a table together with random() or the current time");
    }
    Ok(())
}
