//! The rows of one key of a table at one moment, kept so that any can be added or taken away.

use std::collections::BTreeMap;

use super::cells::{Cells, pack};
use super::counts::count;
use super::sum::SqlSum;
use crate::sql::{Aggregate, Collation, Context, Failure, Outcome, Value, summand};

/// What a read is told of the rows that it finds.
#[derive(Clone, Copy, Debug)]
pub enum Gather {
    /// The values of the only row, which has this many, or NULLs.
    One(usize),
    /// Each aggregate, over the value in its place.
    Totals(&'static [Total]),
    /// One cell that lists the rows, up to a limit, in the order of their first values.
    List(Option<usize>),
}

/// An aggregate that can be kept up to date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Total {
    All(Aggregate),
    /// It takes each value once, however many rows have it.
    Distinct(Aggregate, Collation),
}

impl Total {
    pub fn function(self) -> Aggregate {
        let (Total::All(function) | Total::Distinct(function, _)) = self;
        function
    }
}

enum Running {
    Sum(SqlSum),
    /// Each value, packed, after the bytes that order it.
    Extreme(BTreeMap<(Vec<u8>, Vec<u8>), isize>),
}

#[derive(Default)]
pub struct Summary {
    pub rows: isize,
    totals: Vec<Running>,
    /// How many rows have each value of each distinct total.
    distinct: BTreeMap<(usize, Vec<u8>), isize>,
    /// The values of each row, packed, after the bytes that order it.
    listed: BTreeMap<(Vec<u8>, Vec<u8>), isize>,
}

impl Summary {
    pub fn new(gather: Gather) -> Summary {
        let aggregates = if let Gather::Totals(aggregates) = gather { aggregates } else { &[] };
        let total = |total: &Total| match total.function() {
            Aggregate::Min(_) | Aggregate::Max(_) => Running::Extreme(BTreeMap::new()),
            _ => Running::Sum(SqlSum::default()),
        };
        Summary { totals: aggregates.iter().map(total).collect(), ..Summary::default() }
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
        for (place, (running, total)) in self.totals.iter_mut().zip(aggregates).enumerate() {
            let value = values.after(0);
            let diff = match total {
                _ if value.is_null() => continue,
                Total::All(_) => diff,
                Total::Distinct(_, collation) => {
                    let mut key = (place, Vec::new());
                    collation.encode(value, &mut key.1);
                    let before = self.distinct.get(&key).copied().unwrap_or(0);
                    count(&mut self.distinct, key, diff);
                    match (before > 0, before + diff > 0) {
                        (false, true) => 1,
                        (true, false) => -1,
                        _ => continue,
                    }
                }
            };
            match (running, total.function()) {
                (Running::Sum(sum), Aggregate::Count) => sum.terms += diff,
                (Running::Sum(sum), _) => sum.update(summand(cx, value), diff),
                (
                    Running::Extreme(values),
                    Aggregate::Min(collation) | Aggregate::Max(collation),
                ) => {
                    let (mut rank, mut packed) = (Vec::new(), Vec::new());
                    collation.encode(value, &mut rank);
                    pack(&mut packed, value);
                    count(values, (rank, packed), diff);
                }
                (Running::Extreme(_), _) => {}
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
                    let aggregate = aggregate.function();
                    pack(
                        cells,
                        match (total, aggregate) {
                            (Running::Sum(sum), Aggregate::Count) => {
                                Value::Integer(sum.terms as i64)
                            }
                            (Running::Sum(sum), Aggregate::Total) => sum.to_real(1),
                            (Running::Sum(sum), _) if sum.terms == 0 => Value::Null,
                            (Running::Sum(sum), Aggregate::Average) => sum.to_real(sum.terms),
                            (Running::Sum(sum), _) => match sum.to_integer() {
                                Ok(total) => Value::Integer(
                                    total.try_into().map_err(|_| Failure("integer overflow"))?,
                                ),
                                Err(real) => real,
                            },
                            (Running::Extreme(values), _) => {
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
