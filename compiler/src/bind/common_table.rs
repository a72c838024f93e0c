//! Binds the tables of a WITH, afresh for each use.

use flowc_runtime::sql::SortKey;
use sqlparser::ast::{self, SetExpr, TableFactor};

use super::compound::{Operator, branch_query, mixes_affinities, operands};
use super::query::Relation;
use super::scope::Named;
use super::{Binder, name_of};
use crate::ir::{Lowered, Step, unsupported};

pub(super) struct CommonTable {
    table: ast::Cte,
    is_open: bool,
    /// The columns of the previous iteration's row. Set only while the recursive SELECTs are being
    /// bound.
    previous: Option<Vec<Named>>,
}

fn reads(from: &ast::TableWithJoins, table: &str) -> bool {
    [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)).any(|factor| {
        match factor {
            TableFactor::Table { name, .. } => name_of(name).is_ok_and(|name| name == table),
            TableFactor::NestedJoin { table_with_joins, .. } => reads(table_with_joins, table),
            _ => false,
        }
    })
}

fn rename(outputs: &mut [Named], alias: &ast::TableAlias) {
    for (output, column) in outputs.iter_mut().zip(&alias.columns) {
        output.name = Some(column.name.value.to_ascii_lowercase());
    }
}

impl Binder<'_> {
    pub(super) fn open_with(&mut self, with: Option<&ast::With>) {
        let tables = with.iter().flat_map(|with| &with.cte_tables).cloned();
        self.common_tables.push(
            tables.map(|table| CommonTable { table, is_open: false, previous: None }).collect(),
        );
    }

    pub(super) fn common_table(&mut self, name: &str) -> Lowered<Option<Relation>> {
        let position = |tables: &Vec<CommonTable>| {
            tables.iter().position(|each| each.table.alias.name.value.eq_ignore_ascii_case(name))
        };
        let mut levels = self.common_tables.iter().enumerate().rev();
        let Some((level, index)) =
            levels.find_map(|(level, tables)| Some((level, position(tables)?)))
        else {
            return Ok(None);
        };
        let CommonTable { table, is_open, previous } = &mut self.common_tables[level][index];
        if let Some(outputs) = previous.clone() {
            return Ok(Some(Relation { steps: Vec::new(), outputs, mixes_affinities: false }));
        } else if std::mem::replace(is_open, true) {
            return unsupported(format!("`{name}` is defined by way of itself"));
        }
        let (table, inner) = (table.clone(), self.common_tables.split_off(level + 1));
        let operands = operands(&table.query.body);
        let is_recursive = |(_, operand): &(_, &SetExpr)| matches!(operand, SetExpr::Select(select) if select.from.iter().any(|from| reads(from, name)));
        let mut relation = match operands.iter().position(is_recursive) {
            Some(first @ 1..) => self.query_with(&table.query, |binder, order| match order {
                [] => binder.recursion((level, index), &operands, first),
                _ => unsupported(format!(
                    "the ORDER BY of `{name}` decides the order in which it recurses"
                )),
            })?,
            _ => self.query(&table.query)?,
        };
        self.common_tables.extend(inner);
        self.common_tables[level][index].is_open = false;
        rename(&mut relation.outputs, &table.alias);
        Ok(Some(relation))
    }

    fn recursion(
        &mut self,
        (level, index): (usize, usize),
        operands: &[(Operator, &SetExpr)],
        first: usize,
    ) -> Lowered<Relation> {
        let (initial, recursive) = operands.split_at(first);
        let mut all = self.combined(initial)?;
        let ((mut previous, columns), first_recursive) =
            (self.united_columns(&all, true)?, all.len());
        rename(&mut previous, &self.common_tables[level][index].table.alias);
        self.common_tables[level][index].previous = Some(previous);
        for (_, operand) in recursive {
            all.extend(self.combined(&[(Operator::UnionAll, operand)])?);
        }
        self.common_tables[level][index].previous = None;

        let (outputs, mixes_affinities) =
            (self.typed_as(&columns, &all, true)?, mixes_affinities(&all));
        let keys = outputs.iter().map(|output| SortKey::ascending(output.typed.collation()));
        let distinct = (recursive[0].0 == Operator::Union).then(|| keys.collect());
        let mut initial: Vec<_> = all.into_iter().map(branch_query).collect();
        let branches = initial.split_off(first_recursive);
        Ok(Relation {
            steps: vec![Step::Recursive { initial, branches, columns, distinct }],
            outputs,
            mixes_affinities,
        })
    }
}
