//! Turns an accumulating upsert into a grouped aggregate, where only each key's last output survives.
//!
//! A running total changes for every later document when an earlier one changes. But if each
//! document publishes its key's row and the last write wins, only the final total can be seen.

use flowc_runtime::spec::Kind;
use flowc_runtime::spec::dataflow::{DocumentReducer, Reducer};
use flowc_runtime::sql::{Affinity, Collation};

use super::constraints::{demand, null_failure};
use super::matching::{Conditions, filters};
use super::model::{Model, Models, assigned, is_never_null};
use super::versions::KeyedWrite;
use crate::bind::stored;
use crate::catalog::Table;
use crate::ir::{Classes, ColumnId, Function, Operator, Present, Query, Scalar, Step};
use crate::lower::determine::Known;
use crate::lower::publisher::{Publisher, publisher};
use crate::lower::reads::arrival_and_time;
use crate::lower::reduction::choose_reduction;
use crate::lower::scope::Scope;
use crate::lower::statement::Statement;
use crate::lower::stream::identifies;
use crate::lower::template::key_parts;
use crate::rel::{Aggregate, Grouping, Reduce, Rel};

/// Gives the only publisher, and the table that its aggregate stands in for.
pub fn grouped_totals(
    scope: &mut Scope,
    models: &Models,
    statements: &[Statement],
    queries: &[(&Statement, Query)],
) -> Option<(Publisher, usize)> {
    let ([(statement, query)], Kind::Table) = (queries, scope.collection().kind) else {
        return None;
    };
    let (&[id], Some(Step::Scan { columns, .. })) =
        (&query.tables()[..], query.steps.iter().find(|step| !matches!(step, Step::Filter(_))))
    else {
        return None;
    };
    let Some(Model::Versions(versions)) = models.of(id) else { return None };
    let (table, [own]) = (&scope.tables()[id], &versions.writes[..]) else { return None };
    let read_by_a_write = statements
        .iter()
        .flat_map(|other| &other.write)
        .any(|write| write.to_query().tables().contains(&id));
    let is_plain = !read_by_a_write && table.seeds.is_empty() && !table.has_checks();
    (is_plain && publishes_each_write(scope, table, own, statement, query, columns))
        .then_some(())?;
    let (
        Some(inserted),
        Present::Set { values, condition: Scalar::Literal(crate::ir::Literal::Integer(1)) },
    ) = (&own.write.insert, &own.write.present)
    else {
        return None;
    };

    let mut aggregates = Vec::new();
    let rows = aggregate(scope, &mut aggregates, "rows", Reducer::Add, Scalar::TRUE);
    let totals = (0..values.len()).map(|at| {
        total(scope, &mut aggregates, table, at, own, [&inserted[at], &values[at]], &rows)
    });
    let totals: Vec<_> = totals.collect::<Option<_>>()?;
    let may_become_null = |at: &usize| table.columns[*at].not_null && !table.keys[0].contains(at);
    let checks = (0..totals.len())
        .filter(may_become_null)
        .map(|at| Step::Filter(demand(totals[at].clone().not_null(), null_failure(table, at))));
    let mut query = Query { steps: checks.collect(), outputs: query.outputs.clone() };
    query.rewrite(&mut crate::ir::substitute(&assigned(columns, &totals)));
    crate::simplify::simplify(&mut query, scope.constants);

    let [arrival, clock] = arrival_and_time(scope, own.transform);
    let cause = [("first_arrival", arrival), ("first_clock", clock)]
        .map(|(name, value)| aggregate(scope, &mut aggregates, name, Reducer::Earliest, value));
    let equal: Vec<_> = table.keys[0]
        .iter()
        .zip(&own.key)
        .map(|(column, value)| (totals[*column].clone(), value.clone()))
        .collect();
    let written = Some((own.transform, own.statement));
    let grouped = Reduce {
        input: scope.extend("written", None, own.stream, own.steps.clone()),
        key: own.match_key(table),
        position: own.position.clone(),
        key_column: scope.new_column("key"),
        aggregates,
        document: None,
        grouping: Grouping::Reads(equal.clone()),
    };
    let grouped = scope.graph.add(&table.name, written, Rel::Reduce(Box::new(grouped)));
    let mut publisher = publisher(scope, statement, grouped, query).ok()?;
    publisher.cause = Some(cause);

    // The derived key and the table's must determine each other.
    let key = key_parts(scope, &publisher.template);
    let known = Known::new(&own.key, Default::default(), &[], &equal);
    let replaces =
        choose_reduction(scope, std::slice::from_ref(&publisher)).document == DocumentReducer::Last;
    (replaces
        && key.iter().all(|part| known.has(part))
        && identifies(scope.graph, &key, publisher.stream))
    .then_some(())?;

    scope.note(format!(
        "only the last version of each row of `{}` is seen, so it is a grouped aggregate",
        table.name
    ));
    Some((publisher, id))
}

/// Whether `query` returns the row that `own` has just written, every time and at no other.
fn publishes_each_write(
    scope: &Scope,
    table: &Table,
    own: &KeyedWrite,
    statement: &Statement,
    query: &Query,
    columns: &[ColumnId],
) -> bool {
    let is_plain = own.stream == scope.rows(own.transform)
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
        found.pinned(*column).is_some_and(|pinned| scope.folded(pinned.clone()) == *value)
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

/// The column for a reduction of `value`, which is added to `aggregates` unless they have it.
fn aggregate(
    scope: &mut Scope,
    aggregates: &mut Vec<Aggregate>,
    name: &str,
    reducer: Reducer,
    value: Scalar,
) -> Scalar {
    let known = aggregates
        .iter()
        .find(|each| each.reducer == reducer && each.value == value)
        .map(|each| each.column);
    let column = known.unwrap_or_else(|| scope.new_column(name));
    aggregates.extend(known.is_none().then_some(Aggregate { column, reducer, value }));
    column.into()
}

/// A column after all of a key's writes, the first of which inserts and the rest of which set.
fn total(
    scope: &mut Scope,
    aggregates: &mut Vec<Aggregate>,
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
        return Some(aggregate(scope, aggregates, &column.name, reducer, inserted.clone()));
    } else if is_fresh(set) && (!column.not_null || set == inserted || !set.may_be_null()) {
        let last = aggregate(scope, aggregates, &column.name, Reducer::Latest, set.clone());
        return Some(if set == inserted {
            last
        } else {
            if_alone(
                aggregate(scope, aggregates, &column.name, Reducer::Latest, inserted.clone()),
                last,
            )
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
    let term = Some(scope.folded(term)).filter(is_fresh)?;
    let is_same = term == *inserted || term == unstored(inserted);
    let (reducer, value) = match function {
        Function::Operator(Operator::Add | Operator::Subtract)
            if column.affinity != Affinity::Text =>
        {
            (Reducer::Add, term.clone().with(Function::Operator(Operator::Add), Scalar::integer(0)))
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
    let mut total = aggregate(scope, aggregates, &column.name, reducer.clone(), value.clone());
    if reducer == Reducer::Add && !is_same {
        // The first document inserts another amount than it would have added.
        let are_whole = [inserted, &term].iter().all(|part| part.classes() == Classes::INTEGER);
        let excess = are_whole
            .then(|| inserted.clone().with(Function::Operator(Operator::Subtract), term.clone()))?;
        total = total.with(
            Function::Operator(Operator::Add),
            aggregate(scope, aggregates, "excess", Reducer::Earliest, excess),
        );
    } else if reducer == Reducer::Add && !term.classes().within(Classes::NUMBER) {
        total = if_alone(
            aggregate(scope, aggregates, &column.name, Reducer::Earliest, inserted.clone()),
            total,
        );
    }
    if term.may_be_null() {
        // Unlike SUM, one NULL makes it NULL.
        let nulls =
            aggregate(scope, aggregates, "nulls", Reducer::Add, term.apply(Function::IsNull));
        total = Scalar::choose(nulls, Scalar::NULL, total);
    }
    Some(stored(total, column.affinity))
}
