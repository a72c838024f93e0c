//! Lowers UNION ALL, and recursive CTEs.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::Reducer;
use flowc_runtime::sql::{Aggregate as Total, Collation, Rules, SortKey};

use super::{Lowering, Stream, ascending};
use crate::ir::{
    ColumnId, Comparison, Function, Lowered, Operator, Query, Scalar, Step, substitute,
};
use crate::rel::{Aggregate, Iterate, Rel};

fn values_of(columns: &[ColumnId]) -> Vec<Scalar> {
    columns.iter().copied().map(Scalar::Column).collect()
}

impl Lowering<'_, '_> {
    pub(super) fn union(&mut self, outer: Stream, mut step: Step) -> Lowered<Stream> {
        let (start, [outer_key, mut key]) =
            self.domain(&outer, &step.free(), |change| step.rewrite(change))?;
        let rows = match step {
            Step::Union { branches, columns } => self.united(&start, branches, &columns)?,
            Step::Recursive { initial, branches, columns, distinct } => {
                let seeds: Vec<_> = columns
                    .iter()
                    .map(|column| self.column_for("seed", &(*column).into()))
                    .collect();
                let rows = self.united(&start, initial, &seeds)?;
                if distinct.is_none()
                    && !branches.iter().any(|branch| {
                        branch.has(Scalar::scans) || branch.steps.iter().any(Step::scans)
                    })
                {
                    // Each row leads to others by itself, so no loop of operators is needed.
                    let initial = vec![Query { steps: Vec::new(), outputs: values_of(&seeds) }];
                    self.extend(rows, Step::Recursive { initial, branches, columns, distinct })
                } else {
                    let carried = Vec::from_iter(start.columns);
                    let (rows, own) =
                        self.iterate((rows, &seeds), branches, [&columns, &carried], distinct)?;
                    self.rows_of_loop(rows, [&columns, &own], &mut key)
                }
            }
            _ => unreachable!("it is given a union or a recursion"),
        };
        Ok(self.inner_join(outer, rows, [outer_key, key], false))
    }

    /// The outputs of each branch applied to `start`, as `columns`. The columns of `start` stay.
    fn united(
        &mut self,
        start: &Stream,
        branches: Vec<Query>,
        columns: &[ColumnId],
    ) -> Lowered<Stream> {
        let (place, carried, mut inputs) =
            (self.scope.new_column("place"), Vec::from_iter(start.columns.clone()), Vec::new());
        let columns = [columns, &carried, &[place]].concat();
        for (number, Query { steps, mut outputs }) in (0..).zip(branches) {
            let mut rows = self.block(start.clone(), steps)?;
            self.resolve_all(&mut rows, &mut outputs)?;
            outputs.extend(values_of(&carried));
            outputs.push(Scalar::sort_key(
                [ascending(Scalar::integer(number))].into_iter().chain(rows.order),
            ));
            inputs.push(self.scope.project(
                ("branch", None),
                rows.rel,
                vec![Query { steps: Vec::new(), outputs }],
                columns.clone(),
            ));
        }
        let rows = match inputs[..] {
            [only] => self.stream(only),
            _ => self.add("united", Rel::Union { inputs, columns }),
        };
        Ok(Stream { order: vec![ascending(place)], ..rows })
    }

    /// Gives the rows of a loop, and the columns that stand for `columns` in them. The `carried` ones stay.
    fn iterate(
        &mut self,
        (initial, seeds): (Stream, &[ColumnId]),
        branches: Vec<Query>,
        [columns, carried]: [&[ColumnId]; 2],
        mut distinct: Option<Vec<SortKey>>,
    ) -> Lowered<(Stream, Vec<ColumnId>)> {
        let own: Vec<_> =
            columns.iter().map(|column| self.column_for("previous", &(*column).into())).collect();
        let (renamed, all): (BTreeMap<_, _>, _) =
            (columns.iter().copied().zip(values_of(&own)).collect(), [&own, carried].concat());
        let branch = |mut branch: Query| {
            branch.rewrite(&mut substitute(&renamed));
            let previous = Stream {
                is_looping: true,
                ..self.add("previous", Rel::Previous { columns: all.clone() })
            };
            let mut rows = self.block(previous, branch.steps)?;
            self.resolve_all(&mut rows, &mut branch.outputs)?;
            Ok((rows.rel, [branch.outputs, values_of(carried)].concat()))
        };
        let branches = branches.into_iter().map(branch).collect::<Lowered<_>>()?;
        distinct
            .iter_mut()
            .for_each(|keys| keys.resize(all.len(), SortKey::ascending(Collation::Binary)));
        let iterate = Iterate {
            initial: (initial.rel, values_of(&[seeds, carried].concat())),
            branches,
            columns: all,
            distinct,
        };
        let key = iterate.distinct.as_ref().map(|_| columns.iter().copied().collect());
        Ok((Stream { key, ..self.add("recursion", Rel::Iterate(Box::new(iterate))) }, own))
    }

    /// Gives the rows of a loop their `columns` in place of its `own`, and an order. Under UNION ALL
    /// they can be equal, and are then counted and numbered. `key` follows them.
    fn rows_of_loop(
        &mut self,
        rows: Stream,
        [columns, own]: [&[ColumnId]; 2],
        key: &mut Scalar,
    ) -> Stream {
        let mut order: Vec<_> = columns.iter().copied().map(ascending).collect();
        order.push(ascending(Scalar::Call(Function::List, values_of(columns))));
        let pairs = columns.iter().copied().zip(values_of(own));
        if rows.key.is_some() || !self.numbers_rows {
            return pairs.fold(Stream { order, ..rows }, |rows, (column, value)| {
                self.extend(rows, Step::lazy(column, value))
            });
        }
        let (copies, copy, link) = (
            self.scope.new_column("copies"),
            self.scope.new_column("copy"),
            self.same(key.clone()),
        );
        let whole = Scalar::Call(
            Function::List,
            [values_of(own), vec![std::mem::replace(key, link.column.into())]].concat(),
        );
        let count = Aggregate {
            column: copies,
            reducer: Reducer::Total(Total::Count),
            value: Scalar::TRUE,
        };
        let aggregates = pairs
            .map(|(column, value)| Aggregate { column, reducer: Reducer::Same, value })
            .chain([link, count]);
        let counted = self.reduce("counted", &rows, whole, aggregates.collect(), false).0;
        let next = Query {
            steps: vec![Step::Filter(
                Scalar::from(copy)
                    .with(Function::Compare(Comparison::Less, Rules::PLAIN), copies.into()),
            )],
            outputs: vec![Scalar::from(copy).with(Function::Operator(Operator::Add), Scalar::TRUE)],
        };
        let initial = vec![Query { steps: Vec::new(), outputs: vec![Scalar::TRUE] }];
        self.extend(
            Stream { order, ..counted },
            Step::Recursive { initial, branches: vec![next], columns: vec![copy], distinct: None },
        )
    }
}
