//! Finds where a view's result shows an order that SQL leaves open.

use flowc_runtime::sql::{Aggregate, Collation, SortKey};

use super::Inference;
use super::keys::Agreement;
use crate::ir::{ColumnSet, Order, Query, Scalar, Step, defined, is_ordered};
use crate::simplify::each_list;

pub struct OpenOrder {
    /// The construct that reveals the order, such as LIMIT.
    pub what: &'static str,
    pub words: &'static [&'static str],
    pub help: &'static str,
}

const BREAK_TIES: &str = "add an ORDER BY that leaves no ties, such as one that ends in a key";

const LIMIT: OpenOrder =
    OpenOrder { what: "which rows a LIMIT keeps", words: &["LIMIT"], help: BREAK_TIES };
const WINDOW: OpenOrder = OpenOrder {
    what: "how a window function orders rows that tie",
    words: &["OVER"],
    help: BREAK_TIES,
};
const SUBQUERY: OpenOrder =
    OpenOrder { what: "which row a subquery takes its value from", words: &[], help: BREAK_TIES };
const LIST: OpenOrder = OpenOrder {
    what: "the order in which an aggregate lists its rows",
    words: &["group_concat", "string_agg", "json_group_array", "json_group_object"],
    help: "give the call an ORDER BY that leaves no ties, as in `group_concat(name ORDER BY id)`",
};
const BARE_COLUMN: OpenOrder = OpenOrder {
    what: "which row of a group gives a column that is neither grouped nor aggregated",
    words: &["GROUP", "DISTINCT", "min", "max"],
    help: "group by that column too, or pick the row with `row_number()`",
};
const SPELLING: OpenOrder = OpenOrder {
    what: "which of two spellings that are equal by their collation is kept",
    words: &["COLLATE"],
    help: "use `lower(name)` rather than a collation",
};

/// The ORDER BY that the rows of `steps` come in.
fn order_of(steps: &[Step]) -> &[(Scalar, SortKey)] {
    match steps {
        [_, rest @ ..] if rest.iter().any(Step::multiplies) => &[],
        [Step::Sort { keys, .. }, ..] => keys,
        [Step::Limit { input, .. }, ..] => order_of(input),
        _ => &[],
    }
}

/// Whether `value` must be the same in two rows that have this `agreement`. Only the `varying`
/// columns can differ between them.
fn is_settled(value: &Scalar, agreement: &Agreement, varying: &ColumnSet) -> bool {
    agreement.has(value)
        || match value {
            Scalar::Call(_, arguments) => {
                arguments.iter().all(|argument| is_settled(argument, agreement, varying))
            }
            _ => value.free().intersection(varying).all(|column| agreement.has(&(*column).into())),
        }
}

impl Inference<'_> {
    /// Whether two rows of `input` can tie on `keys` and on their order, and differ in what is `shown`.
    fn ties_show(&self, input: &[Step], keys: &[&Scalar], shown: &[Scalar]) -> bool {
        let outer = Query { steps: input.to_vec(), outputs: shown.to_vec() }.free();
        let mut agreement = Agreement::new(self, false, outer);
        keys.iter()
            .copied()
            .chain(order_of(input).iter().map(|(key, _)| key))
            .for_each(|key| agreement.add(key));
        let is_fixed = !input.iter().any(Step::scans) && is_ordered(input);
        !is_fixed
            && !agreement.identifies(input)
            && !shown.iter().all(|value| is_settled(value, &agreement, &defined(input)))
    }

    /// The expressions of the query, outside `step`.
    fn beside(&self, step: &Step) -> Vec<Scalar> {
        let mut rest = self.query.clone();
        each_list(&mut rest, &mut |steps, _| steps.retain(|own| own != step));
        let mut scalars = rest.outputs.clone();
        rest.walk(&mut |other| scalars.extend(other.parts().0.into_iter().cloned()), &mut |_| ());
        scalars
    }

    fn open_order_of(&self, step: &Step) -> Option<OpenOrder> {
        let terms = |order: &Order| Vec::from_iter(order.iter().map(|(key, _)| key.clone()));
        match step {
            Step::Limit { input, .. } => {
                self.ties_show(input, &[], &self.beside(step)).then_some(LIMIT)
            }
            Step::Window { input, partition, order, calls } if calls.show_ties() => {
                let (keys, shown) = (
                    [terms(partition), terms(order)].concat(),
                    [self.beside(step), calls.iter().cloned().collect()].concat(),
                );
                self.ties_show(input, &Vec::from_iter(&keys), &shown).then_some(WINDOW)
            }
            Step::Aggregate { input, keys, calls } => {
                let groups = Vec::from_iter(keys.iter().map(|(_, key, _)| key));
                let mut open = calls.iter().filter_map(|call| match call.function {
                    Aggregate::Min(collation) | Aggregate::Max(collation)
                        if collation != Collation::Binary =>
                    {
                        Some(SPELLING)
                    }
                    Aggregate::First => {
                        self.ties_show(input, &groups, &call.arguments).then_some(BARE_COLUMN)
                    }
                    _ if call.lists_rows() => {
                        let keys = Vec::from_iter(
                            groups.iter().copied().chain(call.order.iter().map(|(key, _)| key)),
                        );
                        self.ties_show(input, &keys, &call.arguments).then_some(LIST)
                    }
                    _ => None,
                });
                let shows_spelling = |(column, _, key): &(_, _, SortKey)| {
                    key.collation != Collation::Binary
                        && self.query.has(|part| part.column() == Some(*column))
                };
                open.next().or(keys.iter().any(shows_spelling).then_some(SPELLING))
            }
            _ => None,
        }
    }

    pub fn open_order(&self) -> Option<OpenOrder> {
        let (mut in_step, mut in_subquery) = (None, false);
        self.query.walk(&mut |step| in_step = in_step.take().or_else(|| self.open_order_of(step)), &mut |scalar| {
            in_subquery |= matches!(scalar, Scalar::Subquery(inner) if self.ties_show(&inner.steps, &[], &inner.outputs))
        });
        in_step.or(in_subquery.then_some(SUBQUERY))
    }
}
