//! Follows a value back, through subqueries and tables, to the fields that it came from.

use std::collections::BTreeMap;

use flowc_runtime::sql::Aggregate;

use super::Use;
use crate::ir::{AggregateCall, Binding, ColumnId, ColumnSet, Function, Scalar, Step};

/// What each column of a derivation's statements stands for.
#[derive(Default)]
pub struct Fields {
    values: BTreeMap<ColumnId, Scalar>,
    calls: BTreeMap<ColumnId, AggregateCall>,
    /// For each scanned column, the index of its table and its index within that table.
    scanned: BTreeMap<ColumnId, (usize, usize)>,
    /// For each column of each table, the values that statements write into it.
    stored: BTreeMap<(usize, usize), Vec<Scalar>>,
}

impl Fields {
    pub fn of(uses: &[Use]) -> Fields {
        let mut fields = Fields::default();
        for query in uses.iter().flat_map(Use::queries) {
            query.walk(&mut |step| fields.add(step), &mut |_| ());
        }
        for write in uses.iter().filter_map(|statement| statement.bound.as_ref()?.write.as_ref()) {
            fields.add(&Step::Scan { table: write.table, columns: write.old.clone() });
            for (at, value) in write.rows().flat_map(|row| row.iter().enumerate()) {
                fields.stored.entry((write.table, at)).or_default().push(value.clone());
            }
        }
        fields
    }

    fn add(&mut self, step: &Step) {
        match step {
            Step::Let { column, value, .. } => drop(self.values.insert(*column, value.clone())),
            Step::Scan { table, columns } => self
                .scanned
                .extend(columns.iter().enumerate().map(|(at, column)| (*column, (*table, at)))),
            Step::Aggregate { keys, calls, .. } => {
                self.values.extend(keys.iter().map(|(column, key, _)| (*column, key.clone())));
                self.calls.extend(calls.iter().map(|call| (call.column, call.clone())));
            }
            _ => {}
        }
    }

    /// The expression that a column or a subquery stands for.
    pub fn resolved<'s>(&'s self, value: &'s Scalar) -> &'s Scalar {
        match value {
            Scalar::Column(column) => {
                self.values.get(column).map_or(value, |value| self.resolved(value))
            }
            Scalar::Subquery(query) => self.resolved(&query.outputs[0]),
            _ => value,
        }
    }

    /// If `value` is a table's column, returns the indexes of the table and of the column.
    pub fn place_of(&self, value: &Scalar) -> Option<(usize, usize)> {
        self.scanned.get(&value.column()?).copied()
    }

    pub fn aggregate(&self, column: ColumnId) -> Option<Aggregate> {
        self.calls.get(&column).map(|call| call.function)
    }

    /// The aggregate over a table's rows that computes `value`, ignoring conversions and a fallback
    /// for NULL.
    pub fn aggregate_of(&self, value: &Scalar) -> Option<Aggregate> {
        match self.resolved(value) {
            Scalar::Column(column) => self.aggregate(*column),
            Scalar::Call(
                Function::Cast(_) | Function::Coalesce | Function::NullIf(_) | Function::Plain,
                parts,
            ) => self.aggregate_of(&parts[0]),
            _ => None,
        }
    }

    /// A field that passes `test`, and that reaches `value` by way of functions that `keep` it.
    pub fn find<'s>(
        &'s self,
        value: &'s Scalar,
        test: fn(&Binding) -> bool,
        keeps: fn(&Function) -> bool,
    ) -> Option<&'s Binding> {
        let (mut pending, mut met) = (vec![value], ColumnSet::new());
        while let Some(value) = pending.pop() {
            match value {
                Scalar::Call(Function::Bind(field), _) if test(field) => return Some(field),
                Scalar::Call(Function::Case, parts) => {
                    pending.extend(parts.iter().skip(1).step_by(2).chain(parts.last()))
                }
                Scalar::Call(
                    Function::Coalesce
                    | Function::Greatest(_)
                    | Function::Least(_)
                    | Function::Plain
                    | Function::Store(_),
                    parts,
                ) => pending.extend(parts),
                Scalar::Call(function, parts) if keeps(function) => pending.extend(parts),
                Scalar::Subquery(query) => pending.push(&query.outputs[0]),
                Scalar::Column(column) if met.insert(*column) => {
                    let picks = |call: &&AggregateCall| {
                        matches!(
                            call.function,
                            Aggregate::First | Aggregate::Max(_) | Aggregate::Min(_)
                        )
                    };
                    pending.extend(self.values.get(column));
                    pending.extend(
                        self.calls.get(column).filter(picks).map(|call| &call.arguments[0]),
                    );
                    pending.extend(
                        self.scanned
                            .get(column)
                            .and_then(|place| self.stored.get(place))
                            .into_iter()
                            .flatten(),
                    );
                }
                _ => {}
            }
        }
        None
    }
}
