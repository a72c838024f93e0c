//! Turns each subquery that scans a table into a column of the rows that use it.

use flowc_runtime::spec::dataflow::Reducer;
use flowc_runtime::sql::Aggregate as Total;

use super::correlate::take_outer_conditions;
use super::links::Link;
use super::{Lowering, Stream};
use crate::ir::{AggregateCall, Function, Literal, Lowered, Query, Scalar, Step};
use crate::rel::Aggregate;

/// Whether a step neither drops a row nor adds one.
fn keeps_row(step: &Step) -> bool {
    matches!(step, Step::Let { .. })
        || matches!(step, Step::Aggregate { keys, .. } if keys.is_empty())
}

impl Lowering<'_, '_> {
    /// Leaves `scalars` without scans, and gives `rows` the columns that they use instead.
    pub(super) fn resolve_all<'s>(
        &mut self,
        rows: &mut Stream,
        scalars: impl IntoIterator<Item = &'s mut Scalar>,
    ) -> Lowered<()> {
        for scalar in scalars.into_iter().filter(|scalar| scalar.scans()) {
            match scalar {
                Scalar::Subquery(query) => *scalar = self.subquery(rows, std::mem::take(query))?,
                Scalar::Call(_, arguments) => self.resolve_all(rows, Vec::from_iter(arguments))?,
                Scalar::Literal(_) | Scalar::Column(_) => {}
            }
            crate::simplify::fold(scalar, self.scope.constants);
        }
        Ok(())
    }

    fn subquery(&mut self, rows: &mut Stream, mut query: Query) -> Lowered<Scalar> {
        // Only the first row counts anyway.
        if let [
            Step::Limit {
                input,
                count: Scalar::Literal(Literal::Integer(1..)),
                offset: Scalar::FALSE,
            },
        ] = &mut query.steps[..]
        {
            query.steps = std::mem::take(input);
        }
        if query.is_empty() {
            return Ok(Scalar::NULL);
        }
        let mut query = self.by_extremes(&query).unwrap_or(query);
        if query.steps.iter().all(|step| keeps_row(step) || matches!(step, Step::Filter(_))) {
            let mut conditions = Vec::new();
            for step in query.steps {
                match step {
                    Step::Filter(condition) => conditions.push(condition),
                    Step::Let { column, value, .. } => {
                        *rows = self.apply(rows.clone(), Step::lazy(column, value))?
                    }
                    other => *rows = self.apply(rows.clone(), other)?,
                }
            }
            let mut value = self.scope.folded(Scalar::choose(
                Scalar::all(conditions),
                query.outputs.remove(0),
                Scalar::NULL,
            ));
            return self.resolve_all(rows, [&mut value]).map(|()| value);
        }
        let mut found = self.correlate(rows, query)?;
        let value = found.outputs.remove(0);
        let (column, is_constant) = (self.column_for("found", &value), value.free().is_empty());
        let first = Aggregate {
            column,
            reducer: if is_constant { Reducer::Same } else { Reducer::Earliest },
            value,
        };
        let [outer_key, key] = found.keys;
        let (firsts, key) = self.reduce("found", &found.rows, key, vec![first], !is_constant);
        *rows = self.look_up(rows.clone(), firsts, [outer_key, key]);
        Ok(column.into())
    }

    /// An EXISTS with one inequality on the outer row asks only about the least or the greatest value.
    fn by_extremes(&mut self, query: &Query) -> Option<Query> {
        let (outer, mut rest) = (query.free(), query.clone());
        let is_keyed = |condition: &Scalar| {
            condition.free().is_subset(&outer)
                || Link::from_outer(condition, &outer).is_some_and(|link| link.is_equality())
        };
        let (keyed, others): (Vec<_>, Vec<_>) =
            take_outer_conditions(&mut rest, &outer).into_iter().partition(is_keyed);
        let [only] = &others[..] else { return None };
        let link = Link::from_outer(only, &outer)
            .filter(|_| query.outputs == [Scalar::TRUE] && rest.free().is_empty())?;
        let (collation, value) = (link.rules.collation, self.compared(&link, 1));
        let extremes = [(Total::Min(collation), true), (Total::Max(collation), false)].into_iter();
        let calls: Vec<_> = extremes
            .filter(|(_, is_lower)| link.is_upper_bound() != Some(*is_lower))
            .map(|(function, _)| {
                AggregateCall::new(
                    self.column_for("extreme", &value),
                    function,
                    vec![value.clone()],
                )
            })
            .collect();
        let passes = |call: &AggregateCall| {
            link.sides[0]
                .clone()
                .with(Function::Compare(link.comparison, link.rules), call.column.into())
        };
        let exists = Step::Filter(Scalar::any(calls.iter().map(passes)));
        let input = rest.steps.into_iter().chain(keyed.into_iter().map(Step::Filter)).collect();
        Some(Query {
            steps: vec![Step::Aggregate { input, keys: Vec::new(), calls }, exists],
            outputs: vec![Scalar::TRUE],
        })
    }
}
