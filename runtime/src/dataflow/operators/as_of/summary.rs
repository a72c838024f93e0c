//! The rows of one key of a table at one moment, kept so that any can be added or taken away.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::dataflow::operators::counts::count;
use crate::dataflow::operators::sum::SqlSum;
use crate::dataflow::rows::{Row, pack, push_listed};
use crate::spec::dataflow::Total;
use crate::sql::{Aggregate, Context, Value, summand, summed};

/// The slot whose bytes order the rows of a [`Gather::List`].
const RANK: usize = 0;

/// What a read is told of the rows that it finds.
#[derive(Clone, Copy, Debug)]
pub enum Gather {
    /// The only row, or NULLs.
    One,
    /// Each aggregate, over the value in its place.
    Totals(&'static [Total]),
    /// One slot that lists the rows, up to a limit, in the order of their first slots.
    List(Option<usize>),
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

    /// Adds copies of a row, or takes them away.
    #[inline]
    pub fn update(&mut self, cx: &Context, gather: Gather, row: Row<'_>, diff: isize) {
        self.rows += diff;
        let aggregates = match gather {
            Gather::Totals(aggregates) => aggregates,
            Gather::One => return count(&mut self.listed, (Vec::new(), row.bytes.to_vec()), diff),
            Gather::List(_) => {
                let rank = row.get(RANK).expect_bytes().to_vec();
                return count(&mut self.listed, (rank, row.bytes.to_vec()), diff);
            }
        };
        for (place, (running, total)) in self.totals.iter_mut().zip(aggregates).enumerate() {
            let value = row.get(place);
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
                (Running::Sum(sum), function @ (Aggregate::Count | Aggregate::DecimalSum)) => {
                    sum.update_as(function, value, diff)
                }
                (Running::Sum(sum), _) => sum.update(summand(cx, value), diff),
                (
                    Running::Extreme(values),
                    Aggregate::Min(collation) | Aggregate::Max(collation),
                ) => {
                    let (mut rank, mut packed) = (Vec::new(), Vec::new());
                    collation.encode(value, &mut rank);
                    pack(&mut packed, &[value], &[]);
                    count(values, (rank, packed), diff);
                }
                (Running::Extreme(_), _) => {}
            }
        }
    }

    /// Appends the row that a read is told, unless a sum has overflowed.
    #[inline]
    pub fn report(&self, cx: &Context, gather: Gather, out: &mut Vec<u8>) -> Option<()> {
        let mut listed = self
            .listed
            .iter()
            .flat_map(|((_, row), copies)| std::iter::repeat_n(row, copies.unsigned_abs()));
        match gather {
            Gather::One => out.extend(listed.next().into_iter().flatten()),
            Gather::List(limit) => {
                let mut list = Vec::new();
                listed
                    .take(limit.unwrap_or(usize::MAX))
                    .for_each(|row| push_listed(&mut list, row));
                pack(out, &[Value::Blob(&list)], &[]);
            }
            Gather::Totals(aggregates) => {
                let mut values = SmallVec::<[Value; 8]>::new();
                for (running, total) in self.totals.iter().zip(aggregates) {
                    values.push(running.result(cx, total.function())?);
                }
                pack(out, &values, &[]);
            }
        }
        Some(())
    }
}

impl Running {
    /// Gives `None` if it is a sum of integers that overflows.
    #[inline]
    fn result<'a>(&'a self, cx: &'a Context, function: Aggregate) -> Option<Value<'a>> {
        Some(match self {
            Running::Sum(sum) => summed(sum.result(function, cx)).ok()?,
            Running::Extreme(values) => {
                let extreme = match function {
                    Aggregate::Min(_) => values.keys().next(),
                    _ => values.keys().next_back(),
                };
                extreme.map_or(Value::Null, |(_, value)| Row::of(value).get(0))
            }
        })
    }
}
