//! The constraints of a table, as conditions that fail where SQLite would, and with its words.

use flowc_runtime::sql::Value;

use super::matching::filters;
use super::model::{assigned, is_never_null};
use crate::catalog::{Rowid, Table};
use crate::ir::{Classes, Function, Lowered, Scalar, Unsupported, Write};

/// True, or a failure with SQLite's message.
pub fn demand(condition: Scalar, message: String) -> Scalar {
    Scalar::choose(condition, Scalar::TRUE, Scalar::Call(Function::Fail(message), Vec::new()))
}

pub fn null_failure(table: &Table, column: usize) -> String {
    format!("NOT NULL constraint failed: {}.{}", table.name, table.columns[column].name)
}

fn has_class(value: &Scalar, class: &str) -> Scalar {
    value.clone().apply(Function::Sql("typeof".into())).equals(Value::Text(class.as_bytes()).into())
}

/// What a STRICT table asks of a row.
fn type_checks(table: &Table, row: &[Scalar]) -> Vec<Scalar> {
    let all = [
        ("integer", "INT", Classes::INTEGER),
        ("real", "REAL", Classes::REAL),
        ("text", "TEXT", Classes::TEXT),
        ("blob", "BLOB", Classes::BLOB),
    ];
    let mut checks = Vec::new();
    for (column, value) in table.columns.iter().zip(row) {
        let Some(declared) = column.strict_type.as_ref().filter(|declared| *declared != "ANY")
        else {
            continue;
        };
        let refused = all.iter().filter(|(_, name, classes)| {
            !declared.starts_with(name) && value.classes().overlaps(*classes)
        });
        checks.extend(refused.map(|(class, name, _)| {
            let message = format!(
                "cannot store {name} value in {declared} column {}.{}",
                table.name, column.name
            );
            demand(has_class(value, class).apply(Function::Not), message)
        }));
    }
    checks
}

/// Whether `row` passes each CHECK, which it does unless that is false.
fn passes<'w>(write: &'w Write, row: &[Scalar]) -> impl Iterator<Item = (Scalar, &'w String)> {
    let values = assigned(&write.old, row);
    write.checks.iter().map(move |(check, name)| {
        (check.clone().substituted(&values).apply(Function::Is(false)).apply(Function::Not), name)
    })
}

fn value_checks(table: &Table, write: &Write, row: &[Scalar]) -> Vec<Scalar> {
    let checks = passes(write, row)
        .map(|(passes, name)| demand(passes, format!("CHECK constraint failed: {name}")));
    type_checks(table, row).into_iter().chain(checks).collect()
}

/// The conditions that an inserted row must meet.
pub struct OfInsert {
    /// A row that fails one of these is skipped.
    pub guards: Vec<Scalar>,
    /// A row that fails one of these stops the run. SQLite tests the last only if the row's key is
    /// free.
    pub checks: Vec<Scalar>,
    pub checks_if_new: Vec<Scalar>,
}

pub fn of_insert(table: &Table, write: &Write, row: &[Scalar]) -> Lowered<OfInsert> {
    let (mut guards, mut checks, mut checks_if_new) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (column, value)) in table.columns.iter().zip(row).enumerate() {
        let never_null = is_never_null(value, filters(&write.steps));
        if table.rowid == Rowid::Column(index) {
            if !never_null {
                return Err(Unsupported::new(format!("SQLite chooses `{}.{}` when it is given no value", table.name, column.name))
                    .rewrite("insert a value that the source's schema requires, or add `WHERE … IS NOT NULL`"));
            }
            checks.push(demand(has_class(value, "integer"), "datatype mismatch".into()));
        } else if column.not_null && !never_null && write.ignores_null {
            guards.push(value.clone().not_null());
        } else if column.not_null && !never_null {
            checks.push(demand(value.clone().not_null(), null_failure(table, index)));
        }
    }
    if write.checks.is_empty() && matches!(table.rowid, Rowid::Column(_)) {
        checks_if_new = type_checks(table, row);
    } else if write.ignores_null {
        guards.extend(
            type_checks(table, row).into_iter().chain(passes(write, row).map(|(passes, _)| passes)),
        );
    } else {
        checks.extend(value_checks(table, write, row));
    }
    Ok(OfInsert { guards, checks, checks_if_new })
}

/// The conditions that a row must meet once it is set to `values`. Each stops the run.
pub fn of_update(table: &Table, write: &Write, values: &[Scalar]) -> Vec<Scalar> {
    let changed = (0..values.len()).filter(|at| {
        table.columns[*at].not_null
            && values[*at] != Scalar::Column(write.old[*at])
            && values[*at].may_be_null()
    });
    let checks = changed.map(|at| demand(values[at].clone().not_null(), null_failure(table, at)));
    checks.chain(value_checks(table, write, values)).collect()
}
