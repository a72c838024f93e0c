//! Lowers a lambda's query as a subquery of each of its reads.

use flowc_runtime::spec::dataflow::Reducer;

use super::{Lowering, Stream};
use crate::ir::{Function, Lowered, Query, Scalar, Step, defined, substitute};
use crate::lower::inexact::adds_in_open_order;
use crate::lower::scope::Scope;
use crate::rel::{Aggregate, Members, RelId};

/// Gives `reads` with more columns, and a query without scans that has the same rows on those. The
/// scans of `query` are of the `scanned` relations, and no open order may decide any of its values.
pub fn for_each_row(
    scope: &mut Scope,
    reads: RelId,
    scanned: &[RelId],
    mut query: Query,
) -> Lowered<(RelId, Query)> {
    // Reads share their work, so a failure cannot be put down to the one that SQLite blames.
    scope.findings.regroups_reads = true;
    scope.findings.rounded.add(if adds_in_open_order(&query) {
        Members::All
    } else {
        Members::NONE
    });
    let mut lowering = Lowering::new(scope, false);
    lowering.scans = scanned.iter().map(|rel| lowering.stream(*rel)).enumerate().collect();
    lowering.study(&mut query);
    let mut reads = lowering.stream(reads);
    let query = lowering.attach_rows(&mut reads, query)?;
    Ok((reads.rel, query))
}

impl Lowering<'_, '_> {
    fn attach_rows(
        &mut self,
        reads: &mut Stream,
        Query { mut steps, mut outputs }: Query,
    ) -> Lowered<Query> {
        if !steps.iter().any(|step| {
            step.multiplies() && !matches!(step, Step::Aggregate { keys, .. } if keys.is_empty())
        }) {
            for step in steps {
                *reads = self.apply(reads.clone(), step)?;
            }
            self.resolve_all(reads, &mut outputs)?;
            return Ok(Query { steps: Vec::new(), outputs });
        }
        // An output keeps its form, which says what it is a field of. Only what it uses goes into the list.
        for output in outputs.iter_mut().filter(|output| output.scans()) {
            let column = self.column_for("output", output);
            steps.push(Step::lazy(column, std::mem::replace(output, column.into())));
        }
        let own = defined(&steps);
        let used = Vec::from_iter(&own & &outputs.iter().flat_map(Scalar::free).collect());
        let found = self.correlate(
            reads,
            Query { steps, outputs: used.iter().copied().map(Scalar::Column).collect() },
        )?;
        let (list, [outer_key, key]) = (self.scope.new_column("rows"), found.keys);
        let listed = Aggregate {
            column: list,
            reducer: Reducer::List,
            value: Scalar::Call(Function::List, found.outputs),
        };
        let (lists, key) = self.reduce("lists", &found.rows, key, vec![listed], false);
        *reads = self.look_up(reads.clone(), lists, [outer_key, key]);

        let columns: Vec<_> =
            used.iter().map(|column| self.column_for("listed", &(*column).into())).collect();
        columns.iter().for_each(|column| {
            self.scope.graph.columns.narrow(*column, self.classes.of(&(*column).into()))
        });
        let renamed = used.into_iter().zip(columns.iter().copied().map(Scalar::Column)).collect();
        let mut query = Query {
            steps: vec![Step::Unpack { list: list.into(), columns, ordered: false }],
            outputs,
        };
        query.rewrite(&mut substitute(&renamed));
        Ok(query)
    }
}
