//! The rows of one key of a table at one moment, kept so that any can be added or taken away.

use std::collections::BTreeMap;

use super::cells::{Cells, pack};
use super::counts::count;
use super::sum::SqlSum;
use crate::sql::{Aggregate, Context, Failure, Outcome, Value, summand};

/// What a read is told of the rows that it finds.
#[derive(Clone, Copy, Debug)]
pub enum Gather {
    /// The values of the only row, which has this many, or NULLs.
    One(usize),
    /// Each aggregate, over the value in its place.
    Totals(&'static [Aggregate]),
    /// One cell that lists the rows, up to a limit, in the order of their first values.
    List(Option<usize>),
}

enum Total {
    Sum(SqlSum),
    /// Each value, packed, after the bytes that order it.
    Extreme(BTreeMap<(Vec<u8>, Vec<u8>), isize>),
}

#[derive(Default)]
pub struct Ledger {
    pub rows: isize,
    totals: Vec<Total>,
    /// The values of each row, packed, after the bytes that order it.
    listed: BTreeMap<(Vec<u8>, Vec<u8>), isize>,
}

impl Ledger {
    pub fn new(gather: Gather) -> Ledger {
        let aggregates = if let Gather::Totals(aggregates) = gather { aggregates } else { &[] };
        let total = |aggregate: &Aggregate| match aggregate {
            Aggregate::Min(_) | Aggregate::Max(_) => Total::Extreme(BTreeMap::new()),
            _ => Total::Sum(SqlSum::default()),
        };
        Ledger { totals: aggregates.iter().map(total).collect(), ..Ledger::default() }
    }

    #[inline]
    pub fn prefetch(&self) {
        super::prefetch::prefetch(&*self.totals);
    }

    /// Adds or takes away a row, given as its packed values.
    #[inline]
    pub fn update(&mut self, cx: &Context, gather: Gather, packed: &[u8], diff: isize) {
        self.rows += diff;
        let mut values = Cells::of(packed);
        let aggregates = match gather {
            Gather::Totals(aggregates) => aggregates,
            Gather::One(_) => return count(&mut self.listed, (Vec::new(), packed.to_vec()), diff),
            Gather::List(_) => {
                let rank = values.after(0).bytes().unwrap_or_default().to_vec();
                return count(&mut self.listed, (rank, values.packed.to_vec()), diff);
            }
        };
        for (total, aggregate) in self.totals.iter_mut().zip(aggregates) {
            let value = values.after(0);
            match (total, aggregate) {
                _ if value.is_null() => {}
                (Total::Sum(sum), Aggregate::Count) => sum.terms += diff,
                (Total::Sum(sum), _) => sum.update(summand(cx, value), diff),
                (Total::Extreme(values), Aggregate::Min(collation) | Aggregate::Max(collation)) => {
                    let (mut rank, mut packed) = (Vec::new(), Vec::new());
                    collation.encode(value, &mut rank);
                    pack(&mut packed, value);
                    count(values, (rank, packed), diff);
                }
                (Total::Extreme(_), _) => {}
            }
        }
    }

    /// Packs the cells that a read gets into `cells`, which is empty.
    #[inline]
    pub fn report(&self, gather: Gather, cells: &mut Vec<u8>) -> Outcome<'static, ()> {
        let listed = || {
            self.listed.iter().flat_map(|((_, values), copies)| {
                std::iter::repeat_n(values, copies.unsigned_abs())
            })
        };
        match gather {
            Gather::One(width) => {
                let mut found = Cells::of(listed().next().map_or(&[], |values| values));
                (0..width).for_each(|_| pack(cells, found.after(0)));
            }
            Gather::List(limit) => {
                listed()
                    .take(limit.unwrap_or(usize::MAX))
                    .for_each(|row| cells.extend_from_slice(row));
                let list = std::mem::take(cells);
                pack(cells, Value::Blob(&list));
            }
            Gather::Totals(aggregates) => {
                for (total, aggregate) in self.totals.iter().zip(aggregates) {
                    pack(
                        cells,
                        match (total, aggregate) {
                            (Total::Sum(sum), Aggregate::Count) => Value::Integer(sum.terms as i64),
                            (Total::Sum(sum), Aggregate::Total) => sum.to_real(1),
                            (Total::Sum(sum), _) if sum.terms == 0 => Value::Null,
                            (Total::Sum(sum), Aggregate::Average) => sum.to_real(sum.terms),
                            (Total::Sum(sum), _) => match sum.to_integer() {
                                Ok(total) => Value::Integer(
                                    total.try_into().map_err(|_| Failure("integer overflow"))?,
                                ),
                                Err(real) => real,
                            },
                            (Total::Extreme(values), _) => {
                                let extreme = if matches!(aggregate, Aggregate::Min(_)) {
                                    values.keys().next()
                                } else {
                                    values.keys().next_back()
                                };
                                extreme.map_or(Value::Null, |(_, value)| Cells::of(value).after(0))
                            }
                        },
                    );
                }
            }
        }
        Ok(())
    }
}

/// The rows of a [`Gather::List`], each of `N` values.
#[inline]
pub fn unpack<const N: usize>(list: Value<'_>) -> impl Iterator<Item = [Value<'_>; N]> {
    let mut cells = Cells::of(list.bytes().unwrap_or_default());
    std::iter::from_fn(move || {
        (!cells.packed.is_empty()).then(|| std::array::from_fn(|_| cells.after(0)))
    })
}
