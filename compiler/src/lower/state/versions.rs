//! Tables whose rows are written by key, and so go through versions.
//!
//! This covers overwriting from a log, accumulating, keeping the first row and deleting by key: a
//! row's next version depends only on its last, and on the document that is being read.

use flowc_runtime::spec::dataflow::TableChange;
use flowc_runtime::sql::Collation;

use super::access::read_tables;
use super::constraints::{self, OfInsert};
use super::matching::Conditions;
use super::model::Models;
use super::seeds;
use crate::catalog::Table;
use crate::ir::{
    ColumnId, Function, Lowered, Part, Present, Query, Scalar, Step, Unsupported, Write,
    unsupported,
};
use crate::lower::order::{self, check_order};
use crate::lower::reads::position;
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::lower::stream;
use crate::rel::{self, Rel, RelId};
use crate::simplify::conjuncts;

pub struct Versions {
    pub table: usize,
    pub writes: Vec<KeyedWrite>,
    /// A relation with a row for each version as it enters the table and as it leaves. The next
    /// three fields are its columns.
    pub changes: RelId,
    pub change: TableChange<ColumnId>,
    pub written_at: ColumnId,
    pub columns: Vec<ColumnId>,
}

pub struct KeyedWrite {
    pub transform: usize,
    pub statement: usize,
    /// With `steps`, gives a row for each write.
    pub stream: RelId,
    pub steps: Vec<Step>,
    /// The values of the key's columns.
    pub key: Vec<Scalar>,
    pub position: Scalar,
    pub write: Write,
    /// The conditions that the row must pass if its key has no row yet.
    checks_if_new: Vec<Scalar>,
}

impl Versions {
    pub fn may_fail(&self, scope: &Scope) -> bool {
        let may_fail = |step: &Step| step.has_scalar(Scalar::may_fail) || step.multiplies();
        self.writes.iter().any(|own| {
            own.can_conflict(&scope.tables()[self.table]) || own.steps.iter().any(may_fail)
        })
    }

    pub fn describe(&self) -> &'static str {
        let uses_old = |write: &Write| {
            let is_computed = |value: &Scalar| {
                value.column().is_none() && write.old.iter().any(|old| value.free().contains(old))
            };
            matches!(&write.present, Present::Set { values, .. } if values.iter().any(is_computed))
        };
        let any = |test: &dyn Fn(&Write) -> bool| self.writes.iter().any(|own| test(&own.write));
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
            _ if table.has_checks() => true,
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

pub fn versions(
    scope: &mut Scope,
    models: &Models,
    id: usize,
    writes: Vec<(&Statement, Write)>,
) -> Lowered<Versions> {
    let table = &scope.tables()[id];
    let keyed = writes.into_iter().map(|(statement, write)| {
        keyed_write(scope, models, table, statement, write).map_err(|why| statement.blame(why))
    });
    let writes: Vec<_> = keyed.collect::<Lowered<_>>()?;
    let (change, written_at) =
        (TableChange::from_fn(|name| scope.new_column(name)), scope.new_column("written_at"));
    let columns: Vec<_> =
        table.columns.iter().map(|column| scope.new_column(&column.name)).collect();
    let mut all = Vec::from_iter(writes.iter().map(|own| as_relation(scope, table, own)));
    all.extend(seeding(scope, table));
    let versions = rel::Versions {
        table: table.name.clone(),
        writes: all,
        change,
        version: [&[written_at], &columns[..]].concat(),
    };
    let changes = scope.graph.add(&table.name, None, Rel::Versions(Box::new(versions)));
    Ok(Versions { table: id, writes, changes, change, written_at, columns })
}

/// The writes that the migrations have made.
fn seeding(scope: &mut Scope, table: &Table) -> Option<rel::KeyedWrite> {
    let seeds = seeds::seeds(scope, table)?;
    let (collations, key) = table.keys[0]
        .iter()
        .map(|part| (table.columns[*part].collation, seeds.columns[*part].into()))
        .unzip();
    let outputs: Vec<_> = [seeds::position()]
        .into_iter()
        .chain(seeds.columns.into_iter().map(Scalar::Column))
        .collect();
    Some(rel::KeyedWrite {
        input: seeds.rows,
        key: Scalar::Call(Function::MatchKey(collations), key),
        position: seeds::position(),
        old: outputs.iter().map(|_| scope.new_column("absent")).collect(),
        rules: vec![Query { steps: Vec::new(), outputs }],
    })
}

fn keyed_write(
    scope: &mut Scope,
    models: &Models,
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
    let stream = write.as_query(|query| {
        let (stream, rest) = read_tables(scope, models, statement, std::mem::take(query))?;
        check_order(scope, &rest)?;
        *query = rest;
        Ok(stream)
    })?;
    if !stream::is_ordered(scope.graph, stream) || !crate::ir::is_ordered(&write.steps) {
        return Err(order::open_order("the order of its writes"));
    }

    let (mut steps, mut checks_if_new) = (write.steps.clone(), Vec::new());
    let key: Vec<Scalar> = if let Some(row) = &write.insert {
        let OfInsert { guards, checks, checks_if_new: later } =
            constraints::of_insert(table, &write, row)?;
        steps.extend(guards.into_iter().chain(checks).map(Step::Filter));
        checks_if_new = later;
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
            key_columns.iter().map(|column| Some(scope.folded(found.pinned(*column)?.clone())));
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

    let mut position = position(scope, statement.transform).written_by(statement.index);
    for ordinal in
        stream::ordinals(scope.graph, stream).into_iter().chain(scope.number_rows(&mut steps))
    {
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
        checks_if_new,
    })
}

/// One statement's writes, with the rules that apply one to a row.
fn as_relation(scope: &mut Scope, table: &Table, own: &KeyedWrite) -> rel::KeyedWrite {
    let [position, written_at] = ["position", "written_at"].map(|name| scope.new_column(name));
    let Write { old, insert, present, .. } = &own.write;
    let is_present = Scalar::Column(written_at).not_null();
    let row = |values: &[Scalar]| [&[position.into()], values].concat();
    let when = |conditions: Vec<Scalar>, outputs| Query {
        steps: conditions.into_iter().filter(|c| *c != Scalar::TRUE).map(Step::Filter).collect(),
        outputs,
    };
    let mut rules = Vec::from_iter(insert.as_ref().map(|values| {
        when(
            [&[Scalar::Column(written_at).apply(Function::IsNull)], &own.checks_if_new[..]]
                .concat(),
            row(values),
        )
    }));
    rules.extend(match present {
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
                        Function::Fail(format!("UNIQUE constraint failed: {}", columns.join(", "))),
                        Vec::new(),
                    ),
                ],
                Vec::new(),
            ))
        }
        Present::Delete { condition } => {
            Some(when(vec![is_present, condition.clone()], Vec::new()))
        }
        Present::Set { values, condition } => {
            let checks = constraints::of_update(table, &own.write, values);
            Some(when(
                [is_present, condition.clone()].into_iter().chain(checks).collect(),
                row(values),
            ))
        }
    });

    let steps = own.steps.iter().cloned().chain([Step::Let {
        column: position,
        value: own.position.clone(),
        eager: false,
    }]);
    let name = format!("{}_writes", scope.transform(own.transform).name);
    rel::KeyedWrite {
        input: scope.extend(
            &name,
            Some((own.transform, own.statement)),
            own.stream,
            steps.collect(),
        ),
        key: own.match_key(table),
        position: position.into(),
        old: [&[written_at], &old[..]].concat(),
        rules,
    }
}
