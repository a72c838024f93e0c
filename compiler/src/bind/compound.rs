//! Binds VALUES, UNION, INTERSECT and EXCEPT.

use flowc_runtime::sql::{Affinity, Aggregate, Collation, SortKey};
use sqlparser::ast::{Expr, OrderByExpr, SetExpr, SetOperator, SetQuantifier};

use super::order::sorted;
use super::query::Relation;
use super::scope::{Named, Scope};
use super::{Binder, Subtype, Typed};
use crate::ir::{AggregateCall, ColumnId, Function, Lowered, Query, Scalar, Step, unsupported};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operator {
    UnionAll,
    Union,
    Intersect,
    Except,
}

/// The parts of a compound, each after its operator. SQLite applies those from left to right.
pub(super) fn operands(body: &SetExpr) -> Vec<(Operator, &SetExpr)> {
    let SetExpr::SetOperation { left, op, set_quantifier, right } = body else {
        return vec![(Operator::UnionAll, body)];
    };
    let mut later = operands(right);
    later[0].0 = match op {
        SetOperator::Union if *set_quantifier == SetQuantifier::All => Operator::UnionAll,
        SetOperator::Union => Operator::Union,
        SetOperator::Intersect => Operator::Intersect,
        SetOperator::Except | SetOperator::Minus => Operator::Except,
    };
    [operands(left), later].concat()
}

/// The values that leave a branch.
pub(super) fn branch_query(Relation { steps, outputs, .. }: Relation) -> Query {
    Query {
        steps,
        outputs: outputs.into_iter().map(|output| output.typed.leave_query().scalar).collect(),
    }
}

impl Binder<'_> {
    fn values_row(&mut self, row: &[Expr]) -> Lowered<Relation> {
        self.scopes.push(Scope::default());
        let values = self.expressions(row)?;
        if self
            .scopes
            .pop()
            .is_some_and(|scope| !scope.aggregates.is_empty() || !scope.windows.is_empty())
        {
            return unsupported("it has an aggregate in VALUES");
        }
        let outputs =
            (1..).zip(values).map(|(number, typed)| Named::new(&format!("column{number}"), typed));
        Ok(Relation { steps: Vec::new(), outputs: outputs.collect(), mixes_affinities: false })
    }

    fn branches(&mut self, operand: &SetExpr) -> Lowered<Vec<Relation>> {
        match operand {
            SetExpr::Select(select) => Ok(vec![self.select(select, &[])?]),
            SetExpr::Values(values) => {
                let row = |row| {
                    Ok(Relation {
                        mixes_affinities: values.rows.len() > 1,
                        ..self.values_row(row)?
                    })
                };
                values.rows.iter().map(|each| &each[..]).map(row).collect()
            }
            _ => unsupported("it is not a plain query"),
        }
    }

    /// Relations whose rows together are those of a compound.
    pub(super) fn combined(&mut self, operands: &[(Operator, &SetExpr)]) -> Lowered<Vec<Relation>> {
        let mut all = Vec::new();
        for (at, (operator, operand)) in operands.iter().enumerate() {
            let first_own = all.len();
            all.extend(self.branches(operand)?);
            // A later operator that removes duplicates makes this one's removal unnecessary.
            let is_absorbed =
                operands.get(at + 1).is_some_and(|(next, _)| *next != Operator::UnionAll);
            if *operator != Operator::UnionAll && !(*operator == Operator::Union && is_absorbed) {
                all = vec![self.set_operation(*operator, all, first_own)?];
            }
        }
        Ok(all)
    }

    /// Returns the result columns of `branches` and their ids. If the rows are `compared`, the
    /// columns' affinity and collation matter.
    pub(super) fn united_columns(
        &mut self,
        branches: &[Relation],
        compared: bool,
    ) -> Lowered<(Vec<Named>, Vec<ColumnId>)> {
        let ids: Vec<_> = branches[0]
            .outputs
            .iter()
            .map(|first| self.columns.add(first.name.as_deref().unwrap_or("column")))
            .collect();
        Ok((self.typed_as(&ids, branches, compared)?, ids))
    }

    pub(super) fn typed_as(
        &self,
        ids: &[ColumnId],
        branches: &[Relation],
        compared: bool,
    ) -> Lowered<Vec<Named>> {
        let column = |(index, first): (usize, &Named)| {
            let all = || branches.iter().map(move |branch| &branch.outputs[index].typed);
            let converting =
                |typed: &Typed| typed.affinity.filter(|affinity| *affinity != Affinity::Blob);
            let (affinity, is_json) = (
                all().find_map(converting),
                all().any(|typed| typed.subtype > Subtype::FromFunction),
            );
            let typed = Typed {
                scalar: ids[index].into(),
                affinity: affinity.or(all().find_map(|typed| typed.affinity)),
                collation: first.typed.collation,
                subtype: if is_json { Subtype::Unknown } else { Subtype::Never },
            };
            let typed = match compared {
                true if all().any(|own| own.collation() != typed.collation()) => {
                    return unsupported("the branches of its compound differ in collation");
                }
                true if all().any(|own| converting(own) != affinity) => mixed(typed),
                _ => typed,
            };
            Ok(Named::maybe(first.name.clone(), typed))
        };
        branches[0].outputs.iter().enumerate().map(column).collect()
    }

    /// Groups the rows of both sides, and keeps a group by which sides it has rows of.
    fn set_operation(
        &mut self,
        operator: Operator,
        all: Vec<Relation>,
        first_right: usize,
    ) -> Lowered<Relation> {
        let collations = |branch: &Relation| {
            Vec::from_iter(branch.outputs.iter().map(|output| output.typed.collation()))
        };
        if all.iter().any(|branch| collations(branch) != collations(&all[0])) {
            return unsupported("the branches of its compound differ in collation");
        }
        let ((outputs, grouped), mixes_affinities) =
            (self.united_columns(&all, self.depth > 1)?, mixes_affinities(&all));
        let mut columns: Vec<_> = grouped
            .iter()
            .map(|column| self.columns.add(&self.columns[*column].name.clone()))
            .collect();
        let keys = grouped.iter().zip(&columns).zip(collations(&all[0]));
        let keys = keys
            .map(|((key, value), collation)| (*key, (*value).into(), SortKey::ascending(collation)))
            .collect();

        let [side, on_left, on_right] =
            ["side", "on_left", "on_right"].map(|name| self.columns.add(name));
        columns.push(side);
        let branches = all.into_iter().map(branch_query).enumerate().map(|(at, mut branch)| {
            branch.outputs.push(Scalar::integer((at >= first_right).into()));
            branch
        });
        // The sort records that SQLite need not keep the first of rows that compare equal but
        // differ.
        let order = vec![(Scalar::TRUE, SortKey::ascending(Collation::Binary))];
        let input = sorted(vec![Step::Union { branches: branches.collect(), columns }], order);
        let count = |column, filter| AggregateCall {
            filter,
            ..AggregateCall::new(column, Aggregate::Count, Vec::new())
        };
        let calls = vec![
            count(on_left, Scalar::from(side).apply(Function::Not)),
            count(on_right, side.into()),
        ];
        let kept = match operator {
            Operator::Intersect => Scalar::from(on_left).with(Function::And, on_right.into()),
            Operator::Except => Scalar::from(on_right).apply(Function::Not),
            _ => Scalar::TRUE,
        };
        Ok(Relation {
            steps: vec![Step::Aggregate { input, keys, calls }, Step::Filter(kept)],
            outputs,
            mixes_affinities,
        })
    }

    pub(super) fn compound(&mut self, body: &SetExpr, order: &[OrderByExpr]) -> Lowered<Relation> {
        let mut all = self.combined(&operands(body))?;
        let Relation { steps, outputs, mixes_affinities } = match all.len() {
            1 => all.remove(0),
            _ => {
                let (outputs, columns) =
                    self.united_columns(&all, self.depth > 1 || !order.is_empty())?;
                let mixes_affinities = mixes_affinities(&all);
                let steps = vec![Step::Union {
                    branches: all.into_iter().map(branch_query).collect(),
                    columns,
                }];
                Relation { steps, outputs, mixes_affinities }
            }
        };
        let aliases = outputs
            .iter()
            .filter_map(|output| Some((output.name.clone()?, output.typed.clone())))
            .collect();
        let outer =
            std::mem::replace(&mut self.scopes, vec![Scope { aliases, ..Scope::default() }]);
        let keys = self.order_terms(order, &outputs)?;
        self.scopes = outer;
        if keys.iter().any(|(key, _)| outputs.iter().all(|output| output.typed.scalar != *key)) {
            return unsupported("it orders a compound by an expression");
        }
        Ok(Relation { steps: sorted(steps, keys), outputs, mixes_affinities })
    }
}

pub(super) fn mixes_affinities(all: &[Relation]) -> bool {
    let affinities = |branch: &Relation| {
        Vec::from_iter(branch.outputs.iter().map(|output| output.typed.affinity))
    };
    all.iter().any(|branch| branch.mixes_affinities || affinities(branch) != affinities(&all[0]))
}

/// Marks a value whose affinity depends on SQLite's plan. Lowering must show that this cannot matter.
fn mixed(typed: Typed) -> Typed {
    let marked = typed.scalar.apply(Function::Mixed(typed.affinity.unwrap_or(Affinity::Blob)));
    Typed { scalar: marked, ..typed }
}

/// A column of a subquery that is used as a value.
pub(super) fn of_subquery(output: Typed, mixes_affinities: bool) -> Typed {
    let converts = output.affinity.is_some_and(|affinity| affinity != Affinity::Blob);
    if mixes_affinities && converts { mixed(output) } else { output }
}
