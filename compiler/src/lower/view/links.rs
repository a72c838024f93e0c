//! Finds the comparisons by which two streams can be joined, and makes keys of them.

use flowc_runtime::sql::{Affinity, Collation, Rules, SortKey, Value};

use super::Lowering;
use crate::bind::converted;
use crate::ir::{Classes, ColumnSet, Comparison, Function, Scalar};

/// A comparison of a value of one stream with a value of another.
#[derive(Clone)]
pub struct Link {
    pub comparison: Comparison,
    pub rules: Rules,
    pub sides: [Scalar; 2],
}

impl Link {
    pub fn of(condition: &Scalar) -> Option<Link> {
        let Scalar::Call(Function::Compare(comparison, rules), sides) = condition else {
            return None;
        };
        Some(Link { comparison: *comparison, rules: *rules, sides: sides.clone().try_into().ok()? })
    }

    /// The same condition, with its sides the other way round.
    #[must_use]
    pub fn flipped(mut self) -> Link {
        self.sides.reverse();
        self.comparison = match self.comparison {
            Comparison::Less => Comparison::Greater,
            Comparison::LessOrEqual => Comparison::GreaterOrEqual,
            Comparison::Greater => Comparison::Less,
            Comparison::GreaterOrEqual => Comparison::LessOrEqual,
            symmetric => symmetric,
        };
        self
    }

    /// `condition` as a link whose first side uses only `outer` columns, and whose second uses none.
    pub fn from_outer(condition: &Scalar, outer: &ColumnSet) -> Option<Link> {
        let link = Link::of(condition)?;
        let fits = |link: &Link| {
            link.sides[0].free().is_subset(outer) && link.sides[1].free().is_disjoint(outer)
        };
        [link.clone(), link.flipped()].into_iter().find(fits)
    }

    pub fn is_equality(&self) -> bool {
        matches!(self.comparison, Comparison::Equal | Comparison::Is)
    }

    /// If it bounds its first side, whether it does so from above.
    pub fn is_upper_bound(&self) -> Option<bool> {
        match self.comparison {
            Comparison::Less | Comparison::LessOrEqual => Some(true),
            Comparison::Greater | Comparison::GreaterOrEqual => Some(false),
            _ => None,
        }
    }
}

impl Lowering<'_, '_> {
    /// One side of a link, as the comparison takes it.
    pub(super) fn compared(&self, link: &Link, side: usize) -> Scalar {
        let (value, affinity) = (&link.sides[side], link.rules.affinity);
        let unchanged = if affinity == Affinity::Text {
            Classes::TEXT | Classes::JSON
        } else {
            Classes::NUMBER
        };
        if self.classes.of(value).within(unchanged) {
            value.clone()
        } else {
            converted(value, affinity)
        }
    }

    /// Bytes that sort as that side does. NULL has some too.
    pub(super) fn ranked(&self, link: &Link, side: usize) -> Scalar {
        Scalar::sort_key([(self.compared(link, side), SortKey::ascending(link.rules.collation))])
    }

    /// The key of each side. Two are equal exactly if all the `equalities` hold.
    pub(super) fn keys(&self, equalities: &[Link]) -> [Scalar; 2] {
        [0, 1].map(|side| {
            let parts = equalities.iter().map(|link| match link.comparison {
                Comparison::Is => (Collation::Binary, self.ranked(link, side)),
                _ => (link.rules.collation, self.compared(link, side)),
            });
            let (collations, values) = parts.unzip();
            if equalities.is_empty() {
                Value::Blob(&[0]).into()
            } else {
                Scalar::Call(Function::MatchKey(collations), values)
            }
        })
    }
}
