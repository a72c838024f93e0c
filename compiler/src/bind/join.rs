//! Binds the joins of a FROM. The IR has only inner and left joins, so the others are made of those.

use std::ops::Range;

use sqlparser::ast::{self, JoinConstraint, JoinOperator, TableFactor};

use super::expression::{compare, selection};
use super::from::Factor;
use super::scope::Scope;
use super::{Binder, Typed, name_of};
use crate::ir::{
    ColumnSet, Comparison, Function, Lowered, Query, Scalar, Step, defined, unsupported,
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Inner,
    Left,
    Right,
    Full,
}

fn joins(from: &[ast::TableWithJoins]) -> Lowered<Vec<(&TableFactor, Kind, &JoinConstraint)>> {
    let mut all = Vec::new();
    for first in from {
        all.push((&first.relation, Kind::Inner, &JoinConstraint::None));
        for join in &first.joins {
            let (kind, on) = match &join.join_operator {
                JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => {
                    (Kind::Inner, on)
                }
                JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (Kind::Left, on),
                JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (Kind::Right, on),
                JoinOperator::FullOuter(on) => (Kind::Full, on),
                _ => return unsupported("it has a join that only SQLite knows"),
            };
            all.push((&join.relation, kind, on));
        }
    }
    Ok(all)
}

fn left_join(left: &[Step], right: &[Step], condition: &[Step]) -> Vec<Step> {
    [left, &[Step::Optional([right, condition].concat())]].concat()
}

/// Whether each step uses only those of the `local` columns that come before it.
fn is_in_order(steps: &[Step], local: &ColumnSet) -> bool {
    let mut later = local.clone();
    steps.iter().all(|step| {
        let uses_later = |argument: &Scalar| !argument.free().is_disjoint(&later);
        let uses_itself =
            matches!(step, Step::Each { arguments, .. } if arguments.iter().any(uses_later));
        let is_ready = !uses_itself && step.free().is_disjoint(&later);
        step.defines().iter().for_each(|column| _ = later.remove(column));
        is_ready
    })
}

impl Binder<'_> {
    /// Opens a scope that holds the items, and gives the steps that join them.
    /// `keeps_order` says whether a subquery's ORDER BY can decide the order of the rows.
    pub(super) fn open_from(
        &mut self,
        from: &[ast::TableWithJoins],
        keeps_order: bool,
    ) -> Lowered<Vec<Step>> {
        let joins = joins(from)?;
        let (mut scope, mut pending) = (Scope::default(), Vec::new());
        for (factor, ..) in &joins {
            let Factor { items, steps, arguments } =
                self.factor(factor, keeps_order && joins.len() == 1)?;
            scope.local.extend(defined(&steps));
            pending.push((scope.items.len()..scope.items.len() + items.len(), steps, arguments));
            scope.items.extend(items);
        }
        self.scopes.push(scope);

        // The conditions of inner joins come last, since they may use later items.
        let (mut steps, mut conditions) = (Vec::new(), Vec::new());
        for ((_, kind, constraint), (items, mut own, arguments)) in joins.into_iter().zip(pending) {
            self.bind_arguments(&mut own, arguments)?;
            let condition = self.join_condition(items, kind, constraint)?;
            if matches!(kind, Kind::Right | Kind::Full) {
                steps.append(&mut conditions);
                if !is_in_order(&own, &self.scope().local) {
                    return unsupported("the right side of its right or full join uses the left");
                }
            }
            match kind {
                Kind::Inner => {
                    steps.extend(own);
                    conditions.extend(condition);
                }
                Kind::Left => steps = left_join(&steps, &own, &condition),
                Kind::Right => steps = left_join(&own, &steps, &condition),
                Kind::Full => steps = vec![self.full_join([&steps, &own], &condition)],
            }
        }
        steps.extend(conditions);
        if is_in_order(&steps, &self.scope().local) {
            Ok(steps)
        } else {
            unsupported("an item of its FROM uses a later one")
        }
    }

    /// A left join, and then the rows of the right side that have no match.
    fn full_join(&mut self, [left, right]: [&[Step]; 2], condition: &[Step]) -> Step {
        let (of_left, of_right) = (defined(left), defined(right));
        let columns = Vec::from_iter(&of_left | &of_right);
        let matched = Query {
            steps: left_join(left, right, condition),
            outputs: columns.iter().copied().map(Scalar::Column).collect(),
        };
        let has_no_match =
            Step::Filter(Scalar::exists([left, condition].concat()).apply(Function::Not));
        let padded = columns
            .iter()
            .map(|column| if of_right.contains(column) { (*column).into() } else { Scalar::NULL });
        let mut branches = vec![
            matched,
            Query { steps: [right, &[has_no_match]].concat(), outputs: padded.collect() },
        ];
        for branch in &mut branches {
            branch.separate_subqueries(self.columns);
            branch.refresh(self.columns);
        }
        Step::Union { branches, columns }
    }

    /// The condition on which the scope's `items` are joined to those before them.
    fn join_condition(
        &mut self,
        items: Range<usize>,
        kind: Kind,
        constraint: &JoinConstraint,
    ) -> Lowered<Vec<Step>> {
        let shared = match constraint {
            JoinConstraint::None => return Ok(Vec::new()),
            JoinConstraint::On(condition) => {
                return Ok(vec![Step::Filter(self.scalar(condition)?)]);
            }
            JoinConstraint::Using(names) => {
                Some(names.iter().map(name_of).collect::<Lowered<Vec<_>>>()?)
            }
            JoinConstraint::Natural => None,
            JoinConstraint::UsingAlias(..) => return unsupported("it names a USING clause"),
        };
        let (earlier, own) = self.scope().items[..items.end].split_at_mut(items.start);
        let mut conditions = Vec::new();
        for column in
            own.iter_mut().flat_map(|item| &mut item.columns).filter(|column| !column.merged)
        {
            let Some(name) = &column.name else {
                return unsupported("it joins by name with a column that has none");
            };
            let is_shared =
                shared.as_ref().map_or(!column.is_hidden, |shared| shared.contains(name));
            let mut others = earlier.iter_mut().flat_map(|item| &mut item.columns);
            let Some(partner) = others.find(|other| is_shared && other.name == column.name) else {
                continue;
            };
            let sides = [partner.unqualified().clone(), column.unqualified().clone()];
            conditions.push(Step::Filter(compare(Comparison::Equal, &sides[0], &sides[1]).scalar));
            column.merged = true;
            partner.shared = match kind {
                Kind::Inner | Kind::Left => partner.shared.take(),
                Kind::Right => Some(sides[1].clone()),
                Kind::Full
                    if (sides[0].affinity, sides[0].collation)
                        == (sides[1].affinity, sides[1].collation) =>
                {
                    Some(Typed {
                        affinity: sides[0].affinity,
                        collation: sides[0].collation,
                        ..selection(Function::Coalesce, &sides)
                    })
                }
                Kind::Full => {
                    return unsupported(
                        "the columns that its full join merges differ in affinity or collation",
                    );
                }
            };
        }
        if shared.is_some_and(|shared| shared.len() != conditions.len()) {
            return unsupported("its USING names a hidden or a repeated column");
        }
        Ok(conditions)
    }
}
