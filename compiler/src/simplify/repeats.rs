//! Computes once what a program would compute several times. It hides values from the other
//! rewrites, so it comes last.

use std::collections::BTreeMap;

use crate::ir::{ColumnId, ColumnSet, Columns, Function, Query, Scalar, Step};

/// Whether a value costs something to compute, and can be computed early with no effect.
pub fn is_worth_moving(scalar: &Scalar) -> bool {
    let is_costly = |part: &Scalar| match part {
        Scalar::Call(function, _) => !matches!(
            function,
            Function::And
                | Function::Coalesce
                | Function::Is(_)
                | Function::IsNull
                | Function::Not
                | Function::Or
                | Function::Plain
                | Function::Rounded
                | Function::UnlessNull
                | Function::Within(_)
        ),
        _ => false,
    };
    // A condition stops early where it stands, which it would not do as a value.
    let is_condition = matches!(
        scalar,
        Scalar::Call(
            Function::And | Function::Between | Function::IsNull | Function::Not | Function::Or,
            _
        )
    );
    !is_condition && scalar.has(is_costly) && !scalar.may_fail() && !scalar.is_volatile()
}

pub fn extract_repeats(program: &mut [Query], columns: &mut Columns) {
    let mut local = ColumnSet::new();
    for query in program.iter() {
        query.walk(&mut |step| local.extend(step.defines()), &mut |_| ());
    }
    let mut shared: BTreeMap<ColumnId, Scalar> = BTreeMap::new();
    while let Some(value) = largest_repeated(program, &shared, &local) {
        let column = columns.add(&name_of(&value, columns));
        let replace = &mut |scalar: &mut Scalar| {
            if *scalar == value {
                *scalar = column.into();
            }
        };
        program.iter_mut().for_each(|query| query.rewrite(replace));
        shared.values_mut().for_each(|larger| larger.rewrite(replace));
        shared.insert(column, value);
    }
    for query in program {
        let (mut left, steps) = (shared.clone(), std::mem::take(&mut query.steps));
        for step in steps {
            define(step.free(), &mut left, &mut query.steps);
            query.steps.push(step);
        }
        define(query.outputs.iter().flat_map(Scalar::free).collect(), &mut left, &mut query.steps);
    }
}

/// Finds the largest repeated value among those that depend only on the input row.
fn largest_repeated(
    program: &[Query],
    shared: &BTreeMap<ColumnId, Scalar>,
    local: &ColumnSet,
) -> Option<Scalar> {
    /// Keeps the work in proportion to the program, however deep its expressions are.
    const LARGEST: usize = 64;
    const MOST: usize = 64;
    let mut counts: BTreeMap<Scalar, usize> = BTreeMap::new();
    let count = &mut |scalar: &Scalar| {
        if matches!(scalar, Scalar::Call(..)) && scalar.is_within(LARGEST) {
            *counts.entry(scalar.clone()).or_default() += 1;
        }
    };
    program.iter().for_each(|query| query.walk(&mut |_| (), count));
    shared.values().for_each(|value| value.walk(&mut |_| (), count));
    let repeated = counts.into_iter().filter(|(_, count)| *count > 1 && shared.len() < MOST);
    repeated
        .map(|(scalar, _)| scalar)
        .filter(|scalar| scalar.free().is_disjoint(local) && is_worth_moving(scalar))
        .max_by_key(Scalar::size)
}

/// Replaces `scalar` by a column that one of `lets` defines, adding one unless it is there already.
pub fn extract(scalar: &mut Scalar, lets: &mut Vec<Step>, columns: &mut Columns, eager: bool) {
    let known = lets.iter().find_map(|step| match step {
        Step::Let { column, value, .. } if value == scalar => Some(*column),
        _ => None,
    });
    let column = known.unwrap_or_else(|| {
        let column = columns.add(&name_of(scalar, columns));
        lets.push(Step::Let { column, value: scalar.clone(), eager });
        column
    });
    *scalar = column.into();
}

/// Names a value after the first column that it uses.
fn name_of(value: &Scalar, columns: &Columns) -> String {
    value.free().first().map_or("constant".into(), |first| format!("of_{}", columns[*first].name))
}

/// Adds the steps for those of `needed` that are `left`, each after what it needs itself.
fn define(needed: ColumnSet, left: &mut BTreeMap<ColumnId, Scalar>, steps: &mut Vec<Step>) {
    for column in needed {
        if let Some(value) = left.remove(&column) {
            define(value.free(), left, steps);
            steps.push(Step::Let { column, value, eager: true });
        }
    }
}
