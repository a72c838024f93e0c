//! Refuses a compound whose affinity could show. Where its branches differ, SQLite's plan decides which counts.

use std::collections::BTreeMap;

use flowc_runtime::sql::Affinity;

use super::model::Models;
use crate::ir::{
    Classes, ColumnClasses, Definitions, Function, Lowered, Query, Scalar, Step, Unsupported,
};

pub fn is_mixed(scalar: &Scalar) -> bool {
    matches!(scalar, Scalar::Call(Function::Mixed(_), _))
}

/// The classes of a query's columns, given what the tables can hold.
fn classes_of(models: &Models, query: &Query) -> ColumnClasses {
    let mut scanned = BTreeMap::new();
    let mut add = |step: &Step| {
        if let Step::Scan { table, columns } = step {
            scanned.extend(
                columns
                    .iter()
                    .enumerate()
                    .map(|(at, column)| (*column, models.stored_classes(*table, at))),
            );
        }
    };
    query.walk(&mut add, &mut |_| ());
    ColumnClasses::of_query(query, |column| scanned.get(&column).copied().unwrap_or(Classes::ANY))
}

pub fn check(models: &Models, query: &Query) -> Lowered<()> {
    let classes = classes_of(models, query);
    let uses_mixed = |value: &Scalar, known: &BTreeMap<_, bool>| {
        value.has(|part| {
            is_mixed(part) || part.column().is_some_and(|column| known.get(&column) == Some(&true))
        })
    };
    let mixed = Definitions::of(query)
        .solve(BTreeMap::new(), |own, value, all| own == Some(&true) || uses_mixed(value, all));
    let are_all =
        |values: &[Scalar], allowed| values.iter().all(|value| classes.of(value).within(allowed));
    let shows = query.has(|part| match part {
        Scalar::Call(Function::Mixed(Affinity::Text), value) => !are_all(value, Classes::TEXT),
        Scalar::Call(Function::Mixed(Affinity::Real), value) => !are_all(value, Classes::REAL),
        Scalar::Call(Function::Mixed(_), value) => {
            !are_all(value, Classes::INTEGER | Classes::FRACTION)
        }
        Scalar::Call(Function::Compare(..), sides)
            if sides.iter().any(|side| uses_mixed(side, &mixed)) =>
        {
            !are_all(sides, Classes::TEXT) && !are_all(sides, Classes::NUMBER)
        }
        _ => false,
    });
    if shows { Err(Unsupported::mixed_affinity()) } else { Ok(()) }
}
