//! Lowers GROUP BY and aggregates, and so DISTINCT and the set operations too.

use flowc_runtime::spec::dataflow::Reducer;
use flowc_runtime::sql::{Aggregate as Total, Collation, SortKey, Value};

use super::{Lowering, Stream, ascending};
use crate::ir::{AggregateCall, ColumnId, Function, Lowered, Query, Scalar, Step, unsupported};
use crate::rel::{Aggregate, Grouping, Reduce, Rel};

pub fn reducer_of(function: Total) -> Reducer {
    match function {
        Total::Min(collation) => Reducer::Least(collation),
        Total::Max(collation) => Reducer::Greatest(collation),
        Total::First => Reducer::Earliest,
        Total::GroupConcat | Total::JsonArray | Total::JsonObject => Reducer::List,
        total => Reducer::Total(total),
    }
}

impl Lowering<'_, '_> {
    /// Adds a reduction of `rows` by `key`, and returns its rows and their key. Where a reducer may
    /// choose any row, it takes the first if `by_order` is set. Otherwise it chooses by value,
    /// which needs less state.
    pub(super) fn reduce(
        &mut self,
        name: &str,
        rows: &Stream,
        key: Scalar,
        aggregates: Vec<Aggregate>,
        by_order: bool,
    ) -> (Stream, Scalar) {
        let has_choice = |each: &&Aggregate| match each.reducer {
            Reducer::Least(collation) | Reducer::Greatest(collation) => {
                self.classes.has_ties(&each.value, collation)
            }
            _ => each.reducer == Reducer::Earliest,
        };
        let chosen: Vec<_> =
            aggregates.iter().filter(has_choice).map(|each| each.value.clone()).collect();
        let position = match () {
            () if chosen.is_empty() => Scalar::NULL,
            () if by_order => Scalar::sort_key(rows.order.clone()),
            () => Scalar::Call(Function::List, chosen),
        };
        let key_column = self.scope.new_column("group_key");
        let reduce = Reduce {
            input: rows.rel,
            key,
            position,
            key_column,
            aggregates,
            document: None,
            grouping: Grouping::Rows,
        };
        (
            Stream {
                order: vec![ascending(key_column)],
                ..self.add(name, Rel::Reduce(Box::new(reduce)))
            },
            key_column.into(),
        )
    }

    /// One of the values of a group, all of which are equal.
    fn representative(&self, column: ColumnId, value: Scalar, collation: Collation) -> Aggregate {
        Aggregate {
            column,
            reducer: if self.classes.has_ties(&value, collation) {
                Reducer::Earliest
            } else {
                Reducer::Same
            },
            value,
        }
    }

    /// What is kept for `call`, and the step that makes its result of that, or of NULL if there is no group.
    fn accumulate(&mut self, rows: &Stream, call: &AggregateCall) -> (Aggregate, Step) {
        let (column, mut call) = (
            self.scope.new_column(&self.scope.graph.columns[call.column].name.clone()),
            call.clone(),
        );
        let (kept, result) = (Scalar::Column(column), call.column);
        let value = match call.function {
            Total::Count => kept.with(Function::Coalesce, Scalar::integer(0)),
            Total::Total => kept.with(Function::Coalesce, Value::Real(0.0).into()),
            Total::Sum => kept.apply(Function::Summed),
            _ if call.lists_rows() => {
                call.arguments.insert(0, Scalar::sort_key([&call.order[..], &rows.order].concat()));
                let columns: Vec<_> =
                    call.arguments.iter().map(|_| self.scope.new_column("listed")).collect();
                let arguments = columns[1..].iter().copied().map(Scalar::Column).collect();
                let listed = AggregateCall {
                    distinct: call.distinct,
                    ..AggregateCall::new(self.scope.new_column("list"), call.function, arguments)
                };
                let (keys, outputs) = (vec![ascending(columns[0])], vec![listed.column.into()]);
                let input = vec![Step::Sort {
                    input: vec![Step::Unpack { list: kept, columns, ordered: true }],
                    keys,
                }];
                Scalar::Subquery(Box::new(Query {
                    steps: vec![Step::Aggregate { input, keys: Vec::new(), calls: vec![listed] }],
                    outputs,
                }))
            }
            _ => kept,
        };
        (
            Aggregate {
                column,
                reducer: reducer_of(call.function),
                value: self.scope.folded(call.term()),
            },
            Step::lazy(result, value),
        )
    }

    /// A row for each distinct value that `call` is given within each `key`, and that row's key.
    /// `call` is left to take those.
    fn distinct_terms(
        &mut self,
        rows: &Stream,
        key: &Scalar,
        call: &mut AggregateCall,
        collation: Collation,
    ) -> (Stream, Scalar) {
        let filter = std::mem::replace(&mut call.filter, Scalar::TRUE);
        let value =
            self.scope.folded(Scalar::choose(filter, call.arguments[0].clone(), Scalar::NULL));
        let (group, term) = (self.same(key.clone()), self.column_for("term", &value));
        let (own_key, both) = (
            group.column.into(),
            Scalar::sort_key([
                ascending(key.clone()),
                (value.clone(), SortKey::ascending(collation)),
            ]),
        );
        call.arguments = vec![term.into()];
        let aggregates = vec![group, self.representative(term, value, collation)];
        (self.reduce("distinct", rows, both, aggregates, false).0, own_key)
    }

    pub(super) fn aggregate(&mut self, mut outer: Stream, mut step: Step) -> Lowered<Stream> {
        let is_sorted = matches!(step.parts().1[0][..], [Step::Sort { .. }]);
        let found = self.correlate_input(&mut outer, &mut step)?;
        let Step::Aggregate { keys, calls, .. } = step else {
            unreachable!("it is given an aggregate")
        };
        let by_order = self.has_open_order
            || is_sorted && calls.iter().any(|call| call.function == Total::First);
        let key =
            found.group_key(keys.iter().map(|(_, value, order)| (value.clone(), *order)).collect());

        let link = self.same(found.keys[1].clone());
        let (mut own_link, mut aggregates, mut results, mut of_distinct) =
            (link.column.into(), vec![link], Vec::new(), Vec::new());
        aggregates.extend(keys.iter().map(|(column, value, order)| {
            self.representative(*column, value.clone(), order.collation)
        }));
        for mut call in calls {
            let distinct =
                call.distinct.filter(|_| matches!(reducer_of(call.function), Reducer::Total(_)));
            if distinct.is_some() && call.function == Total::DecimalSum {
                return unsupported("it takes a `decimal_sum` of DISTINCT values");
            }
            let terms = distinct
                .map(|collation| self.distinct_terms(&found.rows, &key, &mut call, collation));
            let (aggregate, result) = self.accumulate(&found.rows, &call);
            results.push(result);
            match terms {
                Some((terms, key)) => of_distinct.push(self.reduce(
                    "of_distinct",
                    &terms,
                    key,
                    vec![aggregate],
                    false,
                )),
                None => aggregates.push(aggregate),
            }
        }
        let (mut groups, group_key) = self.reduce("groups", &found.rows, key, aggregates, by_order);
        groups.key = Some(keys.iter().map(|(column, ..)| *column).collect());
        for (totals, key) in of_distinct {
            groups = self.inner_join(
                groups,
                Stream { order: Vec::new(), ..totals },
                [group_key.clone(), key],
                true,
            );
        }
        keys.is_empty().then(|| own_link = group_key);
        let links = [found.keys[0].clone(), own_link];
        let joined = if keys.is_empty() {
            self.look_up(outer, groups, links)
        } else {
            self.inner_join(outer, groups, links, false)
        };
        Ok(results.into_iter().fold(joined, |rows, result| self.extend(rows, result)))
    }
}
