//! Turns an accumulating upsert into a grouped aggregate, where only each key's last output survives.
//!
//! A running total changes for every later document when an earlier one changes. But if each
//! document publishes its key's row and the last write wins, only the final total can be seen.

use flowc_runtime::dataflow::DocumentReducer;
use flowc_runtime::spec::Kind;
use flowc_runtime::sql::{Affinity, Collation};

use super::matching::{Conditions, filters};
use super::model::{assigned, demand, is_never_null, null_failure};
use super::versions::KeyedWrite;
use super::{Model, Statement};
use crate::bind::stored;
use crate::catalog::Table;
use crate::ir::{Classes, ColumnId, Function, Operator, Present, Query, Scalar, Step};
use crate::lower::determine::Known;
use crate::lower::planner::Planner;
use crate::lower::publisher::Publisher;
use crate::lower::stream::{Grouped, Stream};
use crate::plan::Reducer;

/// The cells that a group is reduced to.
#[derive(Default)]
struct Cells(Vec<(ColumnId, Reducer, Scalar)>);

impl Planner<'_> {
    pub(super) fn grouped_totals(
        &mut self,
        statements: &[Statement],
        queries: &[(&Statement, Query)],
    ) -> Option<Publisher> {
        let ([(statement, query)], Kind::Table) = (queries, self.collection().kind) else {
            return None;
        };
        let (&[id], Some(Step::Scan { columns, .. })) =
            (&query.tables()[..], query.steps.iter().find(|step| !matches!(step, Step::Filter(_))))
        else {
            return None;
        };
        let Some(Model::Versions(versions)) = self.models[id].clone() else { return None };
        let (table, [own]) = (&self.tables()[id], &versions.writes[..]) else { return None };
        let read_by_a_write = statements
            .iter()
            .flat_map(|other| &other.write)
            .any(|write| write.to_query().tables().contains(&id));
        (!read_by_a_write && self.publishes_each_write(table, own, statement, query, columns))
            .then_some(())?;
        let (
            Some(inserted),
            Present::Set { values, condition: Scalar::Literal(crate::ir::Literal::Integer(1)) },
        ) = (&own.write.insert, &own.write.present)
        else {
            return None;
        };

        let mut cells = Cells::default();
        let rows = self.cell(&mut cells, "rows", Reducer::Add, Scalar::TRUE);
        let totals = (0..values.len())
            .map(|at| self.total(&mut cells, table, at, own, [&inserted[at], &values[at]], &rows));
        let totals: Vec<_> = totals.collect::<Option<_>>()?;
        let may_become_null =
            |at: &usize| table.columns[*at].not_null && !table.keys[0].contains(at);
        let checks = (0..totals.len())
            .filter(may_become_null)
            .map(|at| Step::Filter(demand(totals[at].clone().not_null(), null_failure(table, at))));
        let mut query = Query { steps: checks.collect(), outputs: query.outputs.clone() };
        query.rewrite(&mut crate::ir::substitute(&assigned(columns, &totals)));
        crate::optimize::simplify(&mut query, self.constants);

        let [arrival, clock] = self.arrival_and_time(own.transform);
        let cause = [("first_arrival", arrival), ("first_clock", clock)]
            .map(|(name, value)| self.cell(&mut cells, name, Reducer::Earliest, value));
        let equal: Vec<_> = table.keys[0]
            .iter()
            .zip(&own.key)
            .map(|(column, value)| (totals[*column].clone(), value.clone()))
            .collect();
        let grouped = Grouped {
            transform: own.transform,
            steps: own.steps.clone(),
            key: own.match_key(table),
            position: own.position.clone(),
            cells: cells.0,
            equal: equal.clone(),
        };
        let mut publisher =
            self.publisher(statement, Stream::Grouped(Box::new(grouped)), query).ok()?;
        publisher.cause = Some(cause);

        // The derived key and the table's must determine each other.
        let key = self.key_parts(&publisher.template);
        let known = Known::new(&own.key, Default::default(), &[], &equal);
        let replaces = self.choose_reduction(std::slice::from_ref(&publisher)).document
            == DocumentReducer::Last;
        (replaces
            && key.iter().all(|part| known.has(part))
            && self.identifies(&key, &publisher.stream))
        .then_some(())?;
        self.totalled.push(id);

        self.note(format!(
            "only the last version of each row of `{}` is seen, so it is a grouped aggregate",
            table.name
        ));
        Some(publisher)
    }

    /// Whether `query` returns the row that `own` has just written, every time and at no other.
    fn publishes_each_write(
        &self,
        table: &Table,
        own: &KeyedWrite,
        statement: &Statement,
        query: &Query,
        columns: &[ColumnId],
    ) -> bool {
        let is_plain = own.stream == Stream::Read(own.transform)
            && own.steps.iter().all(|step| matches!(step, Step::Filter(_)));
        let has_plain_key = table.keys[0].iter().zip(&own.key).all(|(column, value)| {
            let declared = &table.columns[*column];
            declared.collation == Collation::Binary
                && (declared.not_null || is_never_null(value, filters(&own.steps)))
        });
        if !is_plain
            || own.transform != statement.transform
            || own.statement > statement.index
            || filters(&query.steps).count() + 1 != query.steps.len()
        {
            return false;
        } else if own.statement == statement.index {
            return has_plain_key;
        }
        let found = Conditions::of(table, columns, filters(&query.steps), |_| true);
        let same_key = table.keys[0].iter().zip(&own.key).all(|(column, value)| {
            found.pinned(*column).is_some_and(|pinned| self.folded(pinned.clone()) == *value)
        });
        let skips = |condition: &&Scalar| {
            !condition
                .has(|part| matches!(part, Scalar::Call(Function::Fail(_) | Function::Evaluate, _)))
        };
        let is_implied = |condition: &Scalar| {
            own.key
                .iter()
                .any(|value| value.may_be_null() && is_never_null(value, [condition].into_iter()))
        };
        let same_guards = filters(&own.steps)
            .filter(skips)
            .all(|guard| found.outer.contains(guard) || is_implied(guard))
            && found
                .outer
                .iter()
                .all(|guard| filters(&own.steps).any(|own| own == guard) || is_implied(guard));
        has_plain_key
            && same_key
            && same_guards
            && found.equalities.len() == own.key.len()
            && found.inner.is_empty()
            && found.others.is_empty()
    }

    fn cell(&mut self, cells: &mut Cells, name: &str, reducer: Reducer, value: Scalar) -> Scalar {
        let existing =
            cells.0.iter().find(|cell| cell.1 == reducer && cell.2 == value).map(|cell| cell.0);
        Scalar::Column(existing.unwrap_or_else(|| {
            cells.0.push((self.plan.columns.add(name), reducer, value));
            cells.0[cells.0.len() - 1].0
        }))
    }

    /// A column after all of a key's writes, the first of which inserts and the rest of which set.
    fn total(
        &mut self,
        cells: &mut Cells,
        table: &Table,
        at: usize,
        own: &KeyedWrite,
        [inserted, set]: [&Scalar; 2],
        rows: &Scalar,
    ) -> Option<Scalar> {
        let (column, old) = (&table.columns[at], Scalar::Column(own.write.old[at]));
        let is_fresh = |value: &Scalar| {
            own.write.old.iter().all(|old| !value.free().contains(old)) && !value.may_fail()
        };
        let if_alone = |first: Scalar, otherwise| {
            Scalar::choose(rows.clone().equals(Scalar::TRUE), first, otherwise)
        };
        if *set == old {
            // Elsewhere, equal keys can be spelt in two ways, as 1 and 1.0 are.
            let is_exact_key = table.keys[0].contains(&at)
                && column.affinity == Affinity::Text
                && column.collation == Collation::Binary;
            let reducer = if is_exact_key { Reducer::Same } else { Reducer::Earliest };
            return Some(self.cell(cells, &column.name, reducer, inserted.clone()));
        } else if is_fresh(set) && (!column.not_null || set == inserted || !set.may_be_null()) {
            let last = self.cell(cells, &column.name, Reducer::Latest, set.clone());
            return Some(if set == inserted {
                last
            } else {
                if_alone(self.cell(cells, &column.name, Reducer::Latest, inserted.clone()), last)
            });
        }

        let unstored = |value: &Scalar| {
            if let Scalar::Call(Function::Store(_) | Function::Plain, inner) = value {
                inner[0].clone()
            } else {
                value.clone()
            }
        };
        let Scalar::Call(function, operands) = unstored(set) else { return None };
        let term = match (&function, &operands[..]) {
            (Function::Operator(Operator::Subtract), [total, term]) if *total == old => {
                Scalar::integer(0).with(function.clone(), term.clone())
            }
            (Function::Operator(Operator::Subtract), _) => return None,
            (_, [total, term] | [term, total]) if *total == old => term.clone(),
            _ => return None,
        };
        let term = Some(self.folded(term)).filter(is_fresh)?;
        let is_same = term == *inserted || term == unstored(inserted);
        let (reducer, value) = match function {
            Function::Operator(Operator::Add | Operator::Subtract)
                if column.affinity != Affinity::Text =>
            {
                (
                    Reducer::Add,
                    term.clone().with(Function::Operator(Operator::Add), Scalar::integer(0)),
                )
            }
            // Which of two equal values is kept depends on the order of the arguments.
            Function::Least(collation) | Function::Greatest(collation)
                if inserted.classes().has_ties(collation) =>
            {
                return None;
            }
            Function::Least(collation) if is_same => (Reducer::Least(collation), inserted.clone()),
            Function::Greatest(collation) if is_same => {
                (Reducer::Greatest(collation), inserted.clone())
            }
            _ => return None,
        };
        // Comparing a value as it was given is comparing it as stored only if storing keeps its class.
        (reducer == Reducer::Add
            || term == *inserted
            || column.affinity.is_numeric() && term.classes().within(Classes::NUMBER))
        .then_some(())?;
        let mut total = self.cell(cells, &column.name, reducer.clone(), value.clone());
        if reducer == Reducer::Add && !is_same {
            // The first document inserts another amount than it would have added.
            let are_whole = [inserted, &term].iter().all(|part| part.classes() == Classes::INTEGER);
            let excess = are_whole.then(|| {
                inserted.clone().with(Function::Operator(Operator::Subtract), term.clone())
            })?;
            total = total.with(
                Function::Operator(Operator::Add),
                self.cell(cells, "excess", Reducer::Earliest, excess),
            );
        } else if reducer == Reducer::Add && !term.classes().within(Classes::NUMBER) {
            total = if_alone(
                self.cell(cells, &column.name, Reducer::Earliest, inserted.clone()),
                total,
            );
        }
        if term.may_be_null() {
            // Unlike SUM, one NULL makes it NULL.
            let nulls = self.cell(cells, "nulls", Reducer::Add, term.apply(Function::IsNull));
            total = Scalar::choose(nulls, Scalar::NULL, total);
        }
        Some(stored(total, column.affinity))
    }
}
