//! The rows that a migration has put in a table.

use flowc_runtime::spec::dataflow::list_of;
use flowc_runtime::sql::Value;

use crate::catalog::Table;
use crate::ir::{Classes, ColumnId, Literal, Scalar, Step};
use crate::lower::scope::Scope;
use crate::rel::{Rel, RelId};

pub struct Seeds {
    pub rows: RelId,
    pub columns: Vec<ColumnId>,
    /// A column that sorts the rows in rowid order.
    pub place: ColumnId,
}

/// The position at which seeded rows count as written, which is before every read.
pub fn position() -> Scalar {
    Value::Blob(&[0]).into()
}

pub fn classes(table: &Table, column: usize) -> Classes {
    let values = table.seeds.iter().filter_map(|row| row.get(column));
    values.fold(Classes::NONE, |all, value| all | Scalar::Literal(value.clone()).classes())
}

/// The rows are one constant of the generated code.
pub fn seeds(scope: &mut Scope, table: &Table) -> Option<Seeds> {
    table.seeds.first()?;
    let listed = table
        .seeds
        .iter()
        .map(|row| list_of(scope.constants, &Vec::from_iter(row.iter().map(Literal::value))));
    let list = Scalar::Literal(Literal::Blob(
        listed.filter_map(Value::bytes).flatten().copied().collect(),
    ));
    let columns: Vec<_> =
        table.columns.iter().map(|column| scope.new_column(&column.name)).collect();
    let (unit, place) = (scope.graph.add("one_row", None, Rel::Unit), scope.new_column("place"));
    let steps = vec![Step::Number {
        input: vec![Step::Unpack { list, columns: columns.clone(), ordered: true }],
        column: place,
    }];
    scope.note(format!("`{}` starts with the rows that its migrations give it", table.name));
    Some(Seeds {
        rows: scope.extend(&format!("{}_seeds", table.name), None, unit, steps),
        columns,
        place,
    })
}
