//! The window functions that share a partitioning and an order.

use flowc_runtime::spec::dataflow::{Bound, Framed, WindowCall};
use flowc_runtime::sql::Aggregate;

use super::{ColumnId, Scalar};

/// Each call, paired with the column that receives its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WindowCalls(pub Vec<(ColumnId, WindowCall<Scalar>)>);

/// Gives the expressions of some calls, by either kind of reference.
macro_rules! scalars {
    ($calls:expr) => {
        $calls.flat_map(|(_, WindowCall { value, start, end, .. })| {
            let shifted = [start, end].into_iter().filter_map(|bound| match bound {
                Bound::Preceding(shifted) | Bound::Following(shifted) => Some(shifted),
                _ => None,
            });
            shifted.chain([value])
        })
    };
}

impl WindowCalls {
    pub fn iter(&self) -> impl Iterator<Item = &Scalar> {
        scalars!(self.0.iter())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Scalar> {
        scalars!(self.0.iter_mut())
    }

    pub fn columns(&self) -> Vec<ColumnId> {
        self.0.iter().map(|(column, _)| *column).collect()
    }

    /// Converts the calls to the runtime's form. Also returns the values of the slots that they
    /// refer to, starting with `peers`.
    pub fn in_slots(&self, peers: Scalar) -> (Vec<WindowCall>, Vec<Scalar>) {
        let mut slots = vec![peers];
        let mut slot = |value: Scalar| {
            slots.iter().position(|known| *known == value).unwrap_or_else(|| {
                slots.push(value);
                slots.len() - 1
            })
        };
        let calls =
            self.0.iter().cloned().map(|(_, WindowCall { function, value, start, end })| {
                WindowCall {
                    function,
                    value: slot(value),
                    start: start.map(&mut slot),
                    end: end.map(&mut slot),
                }
            });
        (calls.collect(), slots)
    }

    /// Whether a result can depend on the order of rows that tie.
    pub fn show_ties(&self) -> bool {
        self.0.iter().any(|(_, WindowCall { function, start, end, .. })| {
            let is_symmetric =
                matches!(function, Framed::Rank | Framed::DenseRank | Framed::Total(_));
            !is_symmetric || [start, end].iter().any(|bound| matches!(bound, Bound::Rows(_)))
        })
    }

    /// The calls that add their terms.
    pub fn sums(&self) -> impl Iterator<Item = ColumnId> {
        let adds = |function| {
            matches!(
                function,
                Framed::Total(Aggregate::Sum | Aggregate::Total | Aggregate::Average)
            )
        };
        self.0.iter().filter(move |(_, call)| adds(call.function)).map(|(column, _)| *column)
    }
}
