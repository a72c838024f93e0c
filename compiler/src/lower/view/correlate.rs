//! Computes a correlated query once for all outer rows, with a key that says which each row is for.
//!
//! Where the query uses the outer row only in equalities, those give the key. Otherwise it is applied
//! to its *domain*: the distinct values of the outer columns that it uses.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::Reducer;

use super::links::Link;
use super::{Lowering, Stream, ascending};
use crate::ir::{
    ColumnSet, Function, Lowered, Order, Query, Scalar, Step, Unsupported, substitute,
};
use crate::rel::Aggregate;

pub struct Correlated {
    pub rows: Stream,
    /// The key of an outer row, and that of the rows which are for it. The second is never NULL.
    pub keys: [Scalar; 2],
    pub outputs: Vec<Scalar>,
}

impl Correlated {
    /// Bytes that are equal for the rows that are for one outer row, and agree on `keys`.
    pub fn group_key(&self, keys: Order) -> Scalar {
        let own = self.keys[1].column().map(ascending);
        if keys.is_empty() {
            self.keys[1].clone()
        } else {
            Scalar::sort_key(own.into_iter().chain(keys))
        }
    }
}

/// Takes out of `query` the conditions that use the `outer` columns. A sort does not get in the way.
pub fn take_outer_conditions(query: &mut Query, outer: &ColumnSet) -> Vec<Scalar> {
    let steps = match &mut query.steps[..] {
        [Step::Sort { input, .. }] => input,
        _ => &mut query.steps,
    };
    let taken = steps
        .extract_if(.., |step| matches!(step, Step::Filter(_)) && !step.free().is_disjoint(outer));
    taken.flat_map(|step| step.parts().0.pop().cloned()).collect()
}

impl Lowering<'_, '_> {
    pub(super) fn correlate(
        &mut self,
        outer: &mut Stream,
        mut query: Query,
    ) -> Lowered<Correlated> {
        let (used, mut rest) = (query.free(), query.clone());
        let (guards, others): (Vec<_>, Vec<_>) = take_outer_conditions(&mut rest, &used)
            .into_iter()
            .partition(|condition| condition.free().is_subset(&used));
        let links: Option<Vec<_>> = others
            .iter()
            .map(|condition| Link::from_outer(condition, &used).filter(Link::is_equality))
            .collect();
        let (mut rows, keys) = match links.filter(|_| rest.free().is_empty()) {
            Some(links) => {
                let ([outer_key, mut own_key], start) = (self.keys(&links), self.unit());
                let mut rows = self.block(start, rest.steps)?;
                let mut outer_key =
                    self.scope.folded(Scalar::choose(Scalar::all(guards), outer_key, Scalar::NULL));
                self.resolve_all(outer, [&mut outer_key])?;
                if !links.is_empty() {
                    self.resolve_all(&mut rows, [&mut own_key])?;
                    let column = self.scope.new_column("link");
                    rows = self.extend(
                        rows,
                        Step::lazy(column, std::mem::replace(&mut own_key, column.into())),
                    );
                    rows = self.extend(rows, Step::Filter(own_key.clone().not_null()));
                }
                (rows, [outer_key, own_key])
            }
            None => {
                let (domain, keys) = self.domain(outer, &used, |change| query.rewrite(change))?;
                (self.block(domain, std::mem::take(&mut query.steps))?, keys)
            }
        };
        self.resolve_all(&mut rows, &mut query.outputs)?;
        Ok(Correlated { rows, keys, outputs: query.outputs })
    }

    /// Correlates the input of `step`, and rewrites the step's expressions to use those rows.
    pub(super) fn correlate_input(
        &mut self,
        outer: &mut Stream,
        step: &mut Step,
    ) -> Lowered<Correlated> {
        let (scalars, mut inputs) = step.parts_mut();
        let query = Query {
            steps: std::mem::take(inputs[0]),
            outputs: scalars.iter().map(|scalar| (**scalar).clone()).collect(),
        };
        let mut found = self.correlate(outer, query)?;
        scalars
            .into_iter()
            .zip(found.outputs.drain(..))
            .for_each(|(scalar, resolved)| *scalar = resolved);
        Ok(found)
    }

    /// A row for each combination of the `used` columns of `outer`, and the keys that match the two.
    /// `rewrite` is given the change that makes a query use the columns of that row instead.
    pub(super) fn domain(
        &mut self,
        outer: &Stream,
        used: &ColumnSet,
        rewrite: impl FnOnce(&mut dyn FnMut(&mut Scalar)),
    ) -> Lowered<(Stream, [Scalar; 2])> {
        if used.is_empty() {
            return Ok((self.unit(), self.keys(&[])));
        } else if outer.is_looping {
            return Err(Unsupported::new(
                "a subquery or a left join uses the rows of its recursion in more than equalities",
            )
            .rewrite("move that part out of the recursive SELECT"));
        }
        let copies: Vec<_> = used.iter().map(|column| self.same((*column).into())).collect();
        let values: BTreeMap<_, _> =
            used.iter().zip(&copies).map(|(old, copy)| (*old, copy.column.into())).collect();
        rewrite(&mut substitute(&values));
        let (key, columns) = (
            Scalar::Call(Function::List, used.iter().copied().map(Scalar::Column).collect()),
            copies.iter().map(|copy| copy.column).collect(),
        );
        let (rows, own_key) = self.reduce("domain", outer, key.clone(), copies, false);
        Ok((Stream { order: Vec::new(), key: Some(columns), ..rows }, [key, own_key]))
    }

    /// A value that is the very same in every row of a group.
    pub(super) fn same(&mut self, value: Scalar) -> Aggregate {
        Aggregate { column: self.column_for("same", &value), reducer: Reducer::Same, value }
    }
}
