//! Tables whose rows are written by key, and so go through versions.
//!
//! This covers overwriting from a log, accumulating, keeping the first row and deleting by key: a
//! row's next version depends only on its last, and on the document that is being read.

use std::cell::OnceCell;

use flowc_runtime::sql::Collation;

use super::Statement;
use super::matching::Conditions;
use super::model::{demand, null_failure};
use crate::catalog::Table;
use crate::ir::{
    ColumnId, ColumnSet, Function, Lowered, Need, Part, Present, Query, Scalar, Step, Unsupported,
    Write, unsupported,
};
use crate::lower::order;
use crate::lower::planner::Planner;
use crate::lower::stream::{Stream, free};
use crate::optimize::conjuncts;
use crate::plan::{Layout, NodeId, Op, Site, Writer};

pub struct Versions {
    pub table: usize,
    pub writes: Vec<KeyedWrite>,
    /// The operator, once something reads the table.
    node: OnceCell<NodeId>,
}

pub struct KeyedWrite {
    pub transform: usize,
    pub statement: usize,
    /// With `steps`, gives a row for each write.
    pub stream: Stream,
    pub steps: Vec<Step>,
    /// The values of the key's columns.
    pub key: Vec<Scalar>,
    pub position: Scalar,
    pub write: Write,
}

/// A row of the versions operator: where a row enters or leaves the table, which of the two, where
/// that row was written, and its columns.
pub struct Change {
    pub position: ColumnId,
    pub sign: ColumnId,
    pub written_at: ColumnId,
    pub columns: Vec<ColumnId>,
}

impl KeyedWrite {
    /// NULLs never conflict, so a row with one in its key is alone under its position.
    pub fn match_key(&self, table: &Table) -> Scalar {
        let collations: Vec<Collation> =
            table.keys[0].iter().map(|column| table.columns[*column].collation).collect();
        let key = Scalar::Call(Function::MatchKey(collations), self.key.clone());
        if self.key.iter().any(Scalar::may_be_null) {
            key.with(Function::Coalesce, self.position.clone())
        } else {
            key
        }
    }

    /// Whether it can stop the run only by what the table already holds.
    fn can_conflict(&self, table: &Table) -> bool {
        match &self.write.present {
            Present::Fail => true,
            Present::Keep => false,
            Present::Delete { condition } => condition.may_fail(),
            Present::Set { values, condition } => {
                condition.may_fail()
                    || values
                        .iter()
                        .zip(&table.columns)
                        .any(|(value, column)| value.may_fail() || column.not_null)
            }
        }
    }
}

impl Planner<'_> {
    pub(super) fn versions(
        &mut self,
        id: usize,
        writes: Vec<(&Statement, Write)>,
    ) -> Lowered<Versions> {
        let table = &self.tables()[id];
        let keyed = writes.into_iter().map(|(statement, write)| {
            self.keyed_write(table, statement, write).map_err(|why| statement.blame(why))
        });
        Ok(Versions { table: id, writes: keyed.collect::<Lowered<_>>()?, node: OnceCell::new() })
    }

    fn keyed_write(
        &mut self,
        table: &Table,
        statement: &Statement,
        mut write: Write,
    ) -> Lowered<KeyedWrite> {
        let key_columns = match &table.keys[..] {
            [only] => only,
            [] => {
                return Err(Unsupported::new(format!(
                    "the table `{}` has no key to tell which rows a write changes",
                    table.name
                ))
                .rewrite("give the table a primary key"));
            }
            _ => {
                return unsupported(format!(
                    "the table `{}` has a second unique constraint, so one write can meet two rows",
                    table.name
                ));
            }
        };
        let (stream, ordinals) = write.as_query(|query| {
            let (stream, rest) = self.read_tables(statement, std::mem::take(query))?;
            self.check_order(&rest)?;
            *query = rest;
            Ok((stream.clone(), stream.ordinals()))
        })?;
        if !stream.is_ordered() || !order::is_ordered(&write.steps) {
            return Err(order::open_order("the order of its writes"));
        }

        let mut steps = write.steps.clone();
        let key: Vec<Scalar> = if let Some(row) = &write.insert {
            steps.extend(
                self.constraints(table, &write, row)?.into_iter().flatten().map(Step::Filter),
            );
            steps.extend(
                row.iter()
                    .filter(|value| value.may_fail())
                    .map(|value| Step::Filter(value.clone().apply(Function::Evaluate))),
            );
            key_columns.iter().map(|column| row[*column].clone()).collect()
        } else {
            let parts = conjuncts(write.condition().cloned().unwrap_or(Scalar::TRUE));
            let found = Conditions::of(table, &write.old, parts.iter(), |_| true);
            steps.extend(found.outer.iter().cloned().map(Step::Filter));
            let pinned =
                key_columns.iter().map(|column| Some(self.folded(found.pinned(*column)?.clone())));
            pinned.collect::<Option<_>>().ok_or_else(|| {
                Unsupported::new(format!("it can change any number of rows of `{}`", table.name))
                    .rewrite("name the row by its whole key in the WHERE")
            })?
        };
        if let Present::Set { values, .. } = &write.present {
            let keeps = |(column, value): (&usize, &Scalar)| {
                values[*column] == Scalar::Column(write.old[*column])
                    || write.insert.is_some() && values[*column] == *value
            };
            if !key_columns.iter().zip(&key).all(keeps) {
                return unsupported(format!("it changes the key of a row of `{}`", table.name));
            }
        }

        let mut position = self.position(statement.transform).written_by(statement.index);
        for ordinal in ordinals.into_iter().chain(self.number_rows(&mut steps)) {
            position = position.then(Part::Number, ordinal.into());
        }
        Ok(KeyedWrite {
            transform: statement.transform,
            statement: statement.index,
            stream,
            steps,
            key,
            position: position.scalar(),
            write,
        })
    }

    /// Adds the operators of the tables that nothing reads, but whose writes can fail.
    pub fn check_unread_tables(&mut self) {
        for model in self.models.clone() {
            let Some(super::Model::Versions(versions)) = model else { continue };
            let table = &self.tables()[versions.table];
            let may_fail = |own: &KeyedWrite| {
                own.can_conflict(table)
                    || own
                        .steps
                        .iter()
                        .any(|step| step.has_scalar(Scalar::may_fail) || step.multiplies())
            };
            if !self.totalled.contains(&versions.table) && versions.writes.iter().any(may_fail) {
                self.versions_node(&versions);
            }
        }
    }

    /// The operator that makes a table's versions, and the columns of its rows.
    pub fn versions_node(&mut self, versions: &Versions) -> (NodeId, Change) {
        let node = versions.node.get().copied().unwrap_or_else(|| {
            let table = &self.tables()[versions.table];
            let (inputs, writers): (Vec<_>, _) =
                versions.writes.iter().map(|own| self.writer(table, own)).unzip();
            let names = ["position", "sign", "written_at"]
                .into_iter()
                .chain(table.columns.iter().map(|column| column.name.as_str()));
            let layout = Layout {
                cells: names.map(|name| Some(self.plan.columns.add(name))).collect(),
                document: None,
            };
            self.note(format!("`{}` is written by key, and {}", table.name, describe(versions)));
            self.add(
                &table.name,
                Op::Versions { table: table.name.clone(), writers },
                &inputs,
                Some(layout),
            )
        });
        let cells: Vec<_> = self
            .result
            .layout(*versions.node.get_or_init(|| node))
            .cells
            .iter()
            .flatten()
            .copied()
            .collect();
        (
            node,
            Change {
                position: cells[0],
                sign: cells[1],
                written_at: cells[2],
                columns: cells[3..].to_vec(),
            },
        )
    }

    /// The node that gives one statement's writes, and the program that applies one to a row.
    fn writer(&mut self, table: &Table, own: &KeyedWrite) -> (NodeId, Writer) {
        let [position, written_at] =
            ["position", "written_at"].map(|name| self.plan.columns.add(name));
        let Write { old, insert, present, .. } = &own.write;
        let is_present = Scalar::Column(written_at).not_null();
        let row = |values: &[Scalar]| [&[position.into()], values, &[Scalar::NULL]].concat();
        let when = |conditions: Vec<Scalar>, outputs| Query {
            steps: conditions
                .into_iter()
                .filter(|c| *c != Scalar::TRUE)
                .map(Step::Filter)
                .collect(),
            outputs,
        };
        let mut program = Vec::from_iter(insert.as_ref().map(|values| {
            when(vec![Scalar::Column(written_at).apply(Function::IsNull)], row(values))
        }));
        program.extend(match present {
            Present::Keep => None,
            Present::Fail => {
                let columns: Vec<_> = table.keys[0]
                    .iter()
                    .map(|column| format!("{}.{}", table.name, table.columns[*column].name))
                    .collect();
                Some(when(
                    vec![
                        is_present,
                        Scalar::Call(
                            Function::Fail(format!(
                                "UNIQUE constraint failed: {}",
                                columns.join(", ")
                            )),
                            Vec::new(),
                        ),
                    ],
                    Vec::new(),
                ))
            }
            Present::Delete { condition } => {
                Some(when(vec![is_present, condition.clone()], vec![Scalar::NULL]))
            }
            Present::Set { values, condition } => {
                let changed = (0..values.len()).filter(|at| {
                    table.columns[*at].not_null
                        && values[*at] != Scalar::Column(old[*at])
                        && values[*at].may_be_null()
                });
                let checks = changed
                    .map(|at| demand(values[at].clone().not_null(), null_failure(table, at)));
                Some(when(
                    [is_present, condition.clone()].into_iter().chain(checks).collect(),
                    row(values),
                ))
            }
        });

        let identity = self.need(own.transform, Need::Identity);
        let stored: ColumnSet = old.iter().copied().chain([position, written_at]).collect();
        let carried: Vec<_> = (&free(&program) - &stored)
            .into_iter()
            .filter(|column| *column != identity)
            .chain([identity])
            .collect();
        let outputs = [own.match_key(table), own.position.clone()]
            .into_iter()
            .chain(carried.iter().copied().map(Scalar::Column))
            .chain([Scalar::NULL]);
        let cells: Vec<_> =
            [None, Some(position)].into_iter().chain(carried.iter().copied().map(Some)).collect();
        let writes = vec![Query { steps: own.steps.clone(), outputs: outputs.collect() }];
        let name = format!("{}_writes", self.transform(own.transform).name);
        let input = self.map(
            &name,
            &own.stream,
            own.transform,
            writes,
            Layout { cells: cells.clone(), document: None },
        );
        let cells =
            cells.into_iter().chain([written_at].iter().chain(old).copied().map(Some)).collect();
        (
            input,
            Writer {
                site: Site::Read { transform: own.transform, identity },
                layout: Layout { cells, document: None },
                program,
            },
        )
    }
}

fn describe(versions: &Versions) -> &'static str {
    let uses_old = |write: &Write| matches!(&write.present, Present::Set { values, .. } if values.iter().any(|v| v.column().is_none() && write.old.iter().any(|old| v.free().contains(old))));
    let any = |test: &dyn Fn(&Write) -> bool| versions.writes.iter().any(|own| test(&own.write));
    if any(&uses_old) {
        "holds running totals"
    } else if any(&|write| matches!(write.present, Present::Delete { .. })) {
        "holds each row until it is deleted"
    } else if any(&|write| write.present != Present::Keep) {
        "holds each version until the key's next write"
    } else {
        "holds the first row of each key"
    }
}
