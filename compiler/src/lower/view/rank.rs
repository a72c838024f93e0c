//! Lowers LIMIT and window functions, which both go by the order of rows.

use flowc_runtime::spec::dataflow::{Bound, Cut, Framed, WindowCall};

use super::group::reducer_of;
use super::links::Link;
use super::{Lowering, Stream, ascending};
use crate::ir::{
    ColumnId, Comparison, Literal, Lowered, Order, Scalar, Step, Unsupported, WindowCalls,
    unsupported,
};
use crate::rel::{Aggregate, Rel, Window};

/// The greatest value of `rank` that passes `condition`, if it bounds that.
fn upper_limit(rank: ColumnId, condition: &Scalar) -> Option<i64> {
    let link =
        Link::from_outer(condition, &[rank].into()).filter(|link| link.sides[0] == rank.into())?;
    let Scalar::Literal(Literal::Integer(bound @ 1..)) = link.sides[1] else { return None };
    match link.comparison {
        Comparison::Equal | Comparison::LessOrEqual => Some(bound),
        Comparison::Less => Some(1.max(bound - 1)),
        _ => None,
    }
}

fn as_total((column, call): &(ColumnId, WindowCall<Scalar>)) -> Option<Aggregate> {
    let WindowCall {
        function: Framed::Total(function),
        value,
        start: Bound::Unbounded,
        end: Bound::Unbounded,
    } = call
    else {
        return None;
    };
    Some(Aggregate { column: *column, reducer: reducer_of(*function), value: value.clone() })
}

impl Lowering<'_, '_> {
    /// Finds the filters among `steps` that bound a rank. Rows past the bound can be left out before
    /// they are ranked, if all that is computed of a row depends only on those before it.
    pub(super) fn find_rank_limits(&mut self, steps: &[Step]) {
        for step in steps {
            let Step::Window { calls, .. } = step else { continue };
            if calls.0.iter().all(|(_, call)| {
                matches!(call.function, Framed::RowNumber | Framed::Rank | Framed::DenseRank)
            }) {
                for rank in calls.columns() {
                    let limits = steps.iter().filter_map(|step| {
                        if let Step::Filter(test) = step { upper_limit(rank, test) } else { None }
                    });
                    self.rank_limits.extend(limits.min().map(|limit| (rank, limit)));
                }
            }
        }
    }

    fn cut(&mut self, rows: Stream, key: &Scalar, cut: Cut) -> Stream {
        let top = Rel::TopK {
            input: rows.rel,
            key: key.clone(),
            position: Scalar::sort_key(rows.order.clone()),
            cut,
        };
        self.add_after(rows, "top", top)
    }

    pub(super) fn limit(&mut self, mut outer: Stream, mut step: Step) -> Lowered<Stream> {
        let Step::Limit {
            input,
            count: Scalar::Literal(Literal::Integer(count)),
            offset: Scalar::Literal(Literal::Integer(offset)),
        } = &step
        else {
            return unsupported("its LIMIT is not a plain number");
        };
        if matches!(input[..], [Step::Recursive { .. }]) {
            return Err(Unsupported::new(
                "a LIMIT ends its recursion, after rows that come in SQLite's own order",
            )
            .rewrite("end it with a WHERE on its depth"));
        }
        let (count, offset) = (*count, 0.max(*offset));
        let found = self.correlate_input(&mut outer, &mut step)?;
        let mut rows = match count {
            ..0 => found.rows,
            0 => self.extend(found.rows, Step::Filter(Scalar::FALSE)),
            1.. => self.cut(found.rows, &found.keys[1], Cut::Take(count.saturating_add(offset))),
        };
        if offset > 0 {
            rows = self.cut(rows, &found.keys[1], Cut::Skip(offset));
        }
        rows.key = if count == 1 { Some([].into()) } else { rows.key };
        Ok(self.inner_join(outer, rows, found.keys, false))
    }

    /// The rows whose `rank` or `dense_rank` is at most `limit`, given the bytes that `peers` share.
    fn best_peers(
        &mut self,
        rows: Stream,
        [key, peers]: [&Scalar; 2],
        function: Framed,
        limit: i64,
    ) -> Stream {
        let both = Scalar::sort_key([key, peers].map(|part| ascending(part.clone())));
        let best = if function == Framed::Rank {
            self.cut(rows.clone(), key, Cut::Take(limit))
        } else {
            rows.clone()
        };
        let (own_key, own_peers) = (self.same(key.clone()), self.same(peers.clone()));
        let (partition, order) = (own_key.column.into(), vec![ascending(own_peers.column)]);
        let (mut groups, group_key) =
            self.reduce("peers", &best, both.clone(), vec![own_key, own_peers], false);
        if function == Framed::DenseRank {
            groups = self.cut(Stream { order, ..groups }, &partition, Cut::Take(limit));
        }
        self.inner_join(rows, Stream { order: Vec::new(), ..groups }, [both, group_key], true)
    }

    pub(super) fn window(&mut self, mut outer: Stream, mut step: Step) -> Lowered<Stream> {
        let found = self.correlate_input(&mut outer, &mut step)?;
        let Step::Window { partition, order, calls, .. } = step else {
            unreachable!("it is given a window")
        };
        let (key, mut rows) = (found.group_key(partition.clone()), found.rows);
        rows = match calls.0.iter().map(as_total).collect() {
            Some(totals) => {
                let (totals, own_key) = self.reduce("totals", &rows, key.clone(), totals, false);
                self.inner_join(rows, Stream { order: Vec::new(), ..totals }, [key, own_key], true)
            }
            None => self.slide(rows, key, order, calls),
        };
        rows.order.splice(0..0, partition);
        Ok(self.inner_join(outer, rows, found.keys, false))
    }

    fn slide(&mut self, mut rows: Stream, key: Scalar, order: Order, calls: WindowCalls) -> Stream {
        let peers = Scalar::sort_key(order.clone());
        rows.order.splice(0..0, order);
        if let Some((function, limit)) = calls
            .0
            .iter()
            .find_map(|(rank, call)| Some((call.function, *self.rank_limits.get(rank)?)))
        {
            self.scope.note(format!(
                "a filter on a rank keeps the top {limit}, so only those are ranked"
            ));
            rows = match function {
                Framed::RowNumber => self.cut(rows, &key, Cut::Take(limit)),
                _ => self.best_peers(rows, [&key, &peers], function, limit),
            };
            if limit == 1
                && let [(rank, _)] = calls.0[..]
            {
                return self.extend(rows, Step::lazy(rank, Scalar::TRUE));
            }
        }
        let window = Window {
            input: rows.rel,
            key,
            peers,
            position: Scalar::sort_key(rows.order.clone()),
            calls,
        };
        self.add_after(rows, "window", Rel::Window(Box::new(window)))
    }
}
