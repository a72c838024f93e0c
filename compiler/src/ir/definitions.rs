//! What each column of a query is made of, for working out which values it can have.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::{Bound, Framed};
use flowc_runtime::sql::{Affinity, Aggregate, Collation};

use super::{AggregateCall, Classes, ColumnId, Function, Operator, Query, Scalar, Step, defined};

/// For each column that is computed, expressions that together can have every value that it can.
#[derive(Default)]
pub struct Definitions(BTreeMap<ColumnId, Vec<Scalar>>);

/// An expression that can have the values that `function` gives for one or more of `term`.
fn like_aggregate(function: Aggregate, term: Scalar) -> Scalar {
    let call = |name: &str, term: Scalar| term.apply(Function::Sql(name.into()));
    match function {
        Aggregate::Count => Scalar::TRUE,
        Aggregate::Sum => term.with(Function::Operator(Operator::Add), Scalar::integer(0)),
        Aggregate::Total => Scalar::TRUE.apply(Function::Cast(Affinity::Real)),
        Aggregate::Average => term.apply(Function::Cast(Affinity::Real)),
        Aggregate::DecimalSum => call("decimal_add", term),
        Aggregate::Min(collation) | Aggregate::Max(collation) => {
            term.apply(Function::Least(collation))
        }
        Aggregate::GroupConcat => {
            term.clone().with(Function::Operator(Operator::Concatenate), term)
        }
        Aggregate::JsonArray => call("json_array", term),
        Aggregate::JsonObject => call("json_object", term),
        Aggregate::First => term,
    }
}

fn is_null_without_rows(function: Aggregate) -> bool {
    !matches!(
        function,
        Aggregate::Count | Aggregate::Total | Aggregate::JsonArray | Aggregate::JsonObject
    )
}

impl Definitions {
    pub fn of(query: &Query) -> Definitions {
        let mut all = Definitions::default();
        query.walk(&mut |step| all.add_step(step), &mut |_| ());
        all
    }

    pub fn add(&mut self, column: ColumnId, value: Scalar) {
        self.0.entry(column).or_default().push(value);
    }

    fn add_branches(&mut self, branches: &[Query], columns: &[ColumnId]) {
        let pairs = branches.iter().flat_map(|branch| columns.iter().zip(&branch.outputs));
        pairs.for_each(|(column, value)| self.add(*column, value.clone()));
    }

    fn add_total(
        &mut self,
        column: ColumnId,
        function: Aggregate,
        term: Scalar,
        may_be_empty: bool,
    ) {
        self.add(column, like_aggregate(function, term));
        (may_be_empty && is_null_without_rows(function)).then(|| self.add(column, Scalar::NULL));
    }

    fn add_step(&mut self, step: &Step) {
        match step {
            Step::Let { column, value, .. } => self.add(*column, value.clone()),
            Step::Optional(input) => {
                defined(input).into_iter().for_each(|column| self.add(column, Scalar::NULL))
            }
            Step::Union { branches, columns } => self.add_branches(branches, columns),
            Step::Recursive { initial, branches, columns, .. } => {
                [initial, branches].into_iter().for_each(|each| self.add_branches(each, columns))
            }
            Step::Aggregate { keys, calls, .. } => {
                keys.iter().for_each(|(column, key, _)| self.add(*column, key.clone()));
                for AggregateCall { column, function, arguments, filter, .. } in calls {
                    let term = arguments.first().cloned().unwrap_or(Scalar::TRUE);
                    self.add_total(
                        *column,
                        *function,
                        term,
                        keys.is_empty() || *filter != Scalar::TRUE,
                    );
                }
            }
            Step::Window { calls, .. } => {
                for (column, call) in &calls.0 {
                    let may_be_empty = matches!(
                        call.start,
                        Bound::Rows(1..) | Bound::Groups(1..) | Bound::Following(_)
                    ) || matches!(
                        call.end,
                        Bound::Rows(..0) | Bound::Groups(..0) | Bound::Preceding(_)
                    );
                    let (function, may_be_empty) = match call.function {
                        Framed::RowNumber | Framed::Rank | Framed::DenseRank => {
                            (Aggregate::Count, false)
                        }
                        Framed::Total(function) => (function, may_be_empty),
                        Framed::Nth(number) => (Aggregate::First, may_be_empty || number > 1),
                        Framed::Last | Framed::List => (Aggregate::First, may_be_empty),
                    };
                    self.add_total(*column, function, call.value.clone(), may_be_empty);
                }
            }
            Step::Number { column, .. } => self.add(*column, Scalar::TRUE),
            _ => {}
        }
    }

    /// Grows what is `known` of each column until it covers all its definitions. `widen` gives what
    /// is known of a column once it takes in one more of them. Only `given` columns start out known.
    pub fn solve<T: PartialEq>(
        &self,
        given: BTreeMap<ColumnId, T>,
        widen: impl Fn(Option<&T>, &Scalar, &BTreeMap<ColumnId, T>) -> T,
    ) -> BTreeMap<ColumnId, T> {
        let (mut known, mut has_grown) = (given, true);
        while std::mem::take(&mut has_grown) {
            for (column, value) in
                self.0.iter().flat_map(|(column, all)| all.iter().map(move |value| (column, value)))
            {
                let wider = widen(known.get(column), value, &known);
                has_grown |= known.get(column) != Some(&wider);
                known.insert(*column, wider);
            }
        }
        known
    }
}

/// The storage classes that each column can hold. A column that is not listed can hold any.
#[derive(Clone, Default)]
pub struct ColumnClasses(pub BTreeMap<ColumnId, Classes>);

impl ColumnClasses {
    /// Works out the classes of the columns of `query`. Those that it does not compute have the
    /// `declared` classes.
    pub fn of_query(query: &Query, declared: impl Fn(ColumnId) -> Classes) -> ColumnClasses {
        let (mut given, mut computed) = (BTreeMap::new(), Definitions::of(query));
        computed.0.retain(|_, values| values.iter().any(|value| *value != Scalar::NULL));
        let mut declare = |part: &Scalar| {
            let column = part.column().filter(|column| !computed.0.contains_key(column));
            given.extend(column.map(|column| (column, declared(column) | Classes::NULL)));
        };
        query.walk(&mut |_| (), &mut declare);
        ColumnClasses(computed.solve(given, |own, value, all| {
            let of_column = |column| all.get(&column).copied().unwrap_or(Classes::NULL);
            own.copied().unwrap_or(Classes::NULL) | value.classes_given(&of_column)
        }))
    }

    pub fn of(&self, value: &Scalar) -> Classes {
        value.classes_given(&|column| self.0.get(&column).copied().unwrap_or(Classes::ANY))
    }

    pub fn has_ties(&self, value: &Scalar, collation: Collation) -> bool {
        self.of(value).has_ties(collation)
    }

    /// Whether the result of `call` depends on which of several equal values comes first.
    pub fn shows_ties(&self, call: &AggregateCall) -> bool {
        let collation = match (call.function, call.distinct) {
            (Aggregate::Min(collation) | Aggregate::Max(collation), _) => collation,
            (Aggregate::Count, _) | (_, None) => return false,
            (_, Some(collation)) => collation,
        };
        self.has_ties(&call.arguments[0], collation)
    }
}
