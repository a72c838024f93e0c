//! Lookups, which attach to each row of a stream what a scan would find as of that read: one row,
//! some totals, or a list.

use flowc_runtime::dataflow::Total;
use flowc_runtime::sql::{Aggregate, Collation, SortKey, Value};

use super::Model;
use super::access::{Access, Scan};
use super::matching::filters;
use super::model::assigned;
use crate::catalog::Rowid;
use crate::ir::{
    AggregateCall, ColumnId, ColumnSet, Comparison, Function, Literal, Query, Scalar, Step, defined,
};
use crate::lower::order::ColumnClasses;
use crate::lower::planner::Planner;
use crate::lower::stream::{Lookup, Stream};
use crate::optimize::{self, Surroundings};
use crate::plan::Gather;

/// The rows of a table, each time that one enters or leaves it.
struct Entries {
    stream: Stream,
    transform: usize,
    guards: Vec<Scalar>,
    /// Of the table's columns, and then of the position at which the row was written.
    values: Vec<Scalar>,
    /// Each a condition, a position and a sign.
    changes: Vec<[Scalar; 3]>,
    /// Every row is there before the read, whatever their arrivals.
    always: bool,
}

impl Planner<'_> {
    fn entries(&mut self, table: usize, reader: usize) -> Option<Entries> {
        let enters = |position| [Scalar::TRUE, position, Scalar::integer(1)];
        match self.models[table].clone()? {
            Model::Empty => None,
            Model::Versions(versions) => {
                let (stream, change) = (Stream::Versions(table), self.versions_node(&versions).1);
                let values = change
                    .columns
                    .iter()
                    .chain([&change.written_at])
                    .copied()
                    .map(Scalar::Column)
                    .collect();
                let changes = vec![[Scalar::TRUE, change.position.into(), change.sign.into()]];
                Some(Entries {
                    stream,
                    transform: versions.writes[0].transform,
                    guards: Vec::new(),
                    values,
                    changes,
                    always: false,
                })
            }
            Model::Mirror(mirror) => {
                let (transform, always) =
                    (mirror.transform, self.is_loaded_before(&mirror, reader));
                let written_at = self.position(transform).written_by(mirror.statement).scalar();
                let mut changes = vec![enters(if always {
                    Value::Blob(&[0]).into()
                } else {
                    written_at.clone()
                })];
                if let Some(expiry) = &mirror.expiry {
                    let position = self
                        .position_of(expiry.transform, transform)
                        .written_by(expiry.statement)
                        .scalar();
                    changes.push([expiry.condition.clone(), position, Scalar::integer(-1)]);
                }
                let values = mirror.values.iter().cloned().chain([written_at]).collect();
                Some(Entries {
                    stream: Stream::Read(transform),
                    transform,
                    guards: mirror.guards.clone(),
                    values,
                    changes,
                    always,
                })
            }
        }
    }

    /// Attaches to the stream what `gather` makes of `payload`, over the rows that pass `inner`.
    fn look_up(
        &mut self,
        access: &mut Access,
        scan: &Scan,
        inner: &[Scalar],
        gather: Gather,
        payload: &[Scalar],
        columns: Vec<ColumnId>,
    ) -> bool {
        let reader = access.statement.transform;
        let Some(entries) = self.entries(scan.table, reader) else { return false };
        let values = assigned(&scan.columns, &entries.values);
        let [inner_key, outer_key] = scan.conditions.keys();
        let of_entry = |scalar: &Scalar| self.folded(scalar.clone().substituted(&values));
        let (key, conditions) = (
            of_entry(&inner_key),
            entries.guards.iter().cloned().chain(inner.iter().map(of_entry)),
        );
        let conditions: Vec<_> = conditions.chain([self.folded(key.clone().not_null())]).collect();
        let change = |[condition, position, sign]: [Scalar; 3]| {
            let steps = conditions
                .iter()
                .cloned()
                .chain([condition])
                .flat_map(optimize::conjuncts)
                .map(Step::Filter)
                .collect();
            Query {
                steps,
                outputs: [key.clone(), position, sign]
                    .into_iter()
                    .chain(payload.iter().map(of_entry))
                    .chain([Scalar::NULL])
                    .collect(),
            }
        };
        let program = entries.changes.into_iter().map(change).collect();
        // A read whose own conditions fail is given no rows.
        let guard = Scalar::all(
            scan.conditions.outer.iter().filter(|condition| !condition.may_fail()).cloned(),
        );
        let position = if entries.always {
            Value::Blob(&[1]).into()
        } else {
            self.read_position(access, scan)
        };
        let lookup = Lookup {
            input: std::mem::replace(&mut access.stream, Stream::Read(reader)),
            transform: reader,
            table: self.tables()[scan.table].name.clone(),
            key: self.folded(Scalar::choose(guard, outer_key, Scalar::NULL)),
            position,
            entries: (entries.stream, entries.transform, program),
            gather,
            columns,
        };
        access.stream = Stream::Lookup(Box::new(lookup));
        true
    }

    pub(super) fn scanned_classes(&self, scan: &Scan) -> ColumnClasses {
        let columns = scan.columns.iter().enumerate();
        ColumnClasses(
            columns
                .map(|(index, column)| (*column, self.stored_classes(scan.table, index)))
                .collect(),
        )
    }

    /// A scan by a whole key becomes that row's columns, which are NULL if there is none.
    pub(super) fn look_up_row(
        &mut self,
        access: &mut Access,
        steps: &mut Vec<Step>,
        _: &Surroundings,
    ) -> bool {
        let Some(scan) = self
            .scans(steps, &access.local)
            .into_iter()
            .find(|scan| scan.conditions.are_unique(&self.tables()[scan.table]))
        else {
            return false;
        };
        let names: Vec<_> = ["found".to_owned()]
            .into_iter()
            .chain(scan.columns.iter().map(|column| self.plan.columns[*column].name.clone()))
            .collect();
        let attached: Vec<_> = names.iter().map(|name| self.plan.columns.add(name)).collect();
        let payload: Vec<_> = [Scalar::TRUE]
            .into_iter()
            .chain(scan.columns.iter().copied().map(Scalar::Column))
            .collect();
        let value = |index: usize| {
            Scalar::Column(attached[index + 1])
                .apply(Function::Within(self.stored_classes(scan.table, index)))
        };
        let lets: Vec<_> = scan
            .columns
            .iter()
            .enumerate()
            .map(|(index, column)| Step::Let { column: *column, value: value(index), eager: false })
            .collect();
        steps.splice(
            scan.at..=scan.at,
            [Step::Filter(Scalar::Column(attached[0]).not_null())].into_iter().chain(lets),
        );
        steps.retain(|step| !matches!(step, Step::Filter(condition) if scan.conditions.matched.contains(condition)));
        self.look_up(access, &scan, &[], Gather::One, &payload, attached)
    }

    /// The only scan of a list that has nothing else but conditions, none of which mixes rows.
    pub(super) fn lone_scan(&self, steps: &[Step], local: &ColumnSet) -> Option<Scan> {
        let scan =
            self.scans(steps, local).pop().filter(|_| filters(steps).count() + 1 == steps.len())?;
        (scan.conditions.others.is_empty()
            && !scan.conditions.inner.iter().chain(&scan.conditions.outer).any(Scalar::may_fail))
        .then_some(scan)
    }

    /// What each row adds to each of `calls`, if they can all be kept up to date.
    pub(super) fn terms_of(&self, scan: &Scan, calls: &[AggregateCall]) -> Option<Vec<Scalar>> {
        let own: ColumnSet = scan.columns.iter().copied().collect();
        let classes = self.scanned_classes(scan);
        let payload = calls.iter().map(|call| {
            let is_total = matches!(
                call.function,
                Aggregate::Count
                    | Aggregate::Sum
                    | Aggregate::Total
                    | Aggregate::Average
                    | Aggregate::Min(_)
                    | Aggregate::Max(_)
            );
            let value = Scalar::choose(
                call.filter.clone(),
                call.arguments.first().cloned().unwrap_or(Scalar::TRUE),
                Scalar::NULL,
            );
            (is_total
                && !classes.shows_ties(call)
                && value.free().is_subset(&own)
                && !value.has_subquery())
            .then_some(value)
        });
        payload.collect()
    }

    /// Counts, sums and extremes over a key's rows are kept up to date, and never computed from the rows.
    pub(super) fn look_up_totals(
        &mut self,
        access: &mut Access,
        steps: &mut Vec<Step>,
        _: &Surroundings,
    ) -> bool {
        for at in 0..steps.len() {
            let Step::Aggregate { input, keys, calls } = &steps[at] else { continue };
            let Some(scan) = self.lone_scan(input, &access.local).filter(|_| keys.is_empty())
            else {
                continue;
            };
            let Some(payload) = self.terms_of(&scan, calls) else { continue };
            let calls = calls.clone();
            let attached: Vec<_> = calls
                .iter()
                .map(|call| self.plan.columns.add(&self.plan.columns[call.column].name.clone()))
                .collect();
            steps.splice(
                at..=at,
                calls.iter().zip(&attached).map(|(call, value)| Step::Let {
                    column: call.column,
                    value: (*value).into(),
                    eager: false,
                }),
            );

            let total = |call: &AggregateCall| match call.distinct {
                Some(collation) => Total::Distinct(call.function, collation),
                None => Total::All(call.function),
            };
            let gather = Gather::Totals(calls.iter().map(total).collect());
            return self.look_up(access, &scan, &scan.conditions.inner, gather, &payload, attached);
        }
        false
    }

    /// Any other scan becomes a loop over a list of the key's rows.
    pub(super) fn look_up_list(
        &mut self,
        access: &mut Access,
        steps: &mut Vec<Step>,
        enclosing: &Surroundings,
    ) -> bool {
        let own_list = defined(steps);
        // A scan that is joined to another of its list by an equality would be a whole table for each read.
        let is_served = |scan: &Scan| {
            let joined = |condition: &Scalar| {
                matches!(condition, Scalar::Call(Function::Compare(Comparison::Equal, _), _))
                    && scan.columns.iter().any(|c| condition.free().contains(c))
            };
            !scan.conditions.equalities.is_empty() || !scan.conditions.others.iter().any(joined)
        };
        let Some(scan) = self.scans(steps, &access.local).into_iter().find(is_served) else {
            return false;
        };
        let table = &self.tables()[scan.table];
        let is_lone = self.lone_scan(steps, &access.local).is_some();
        let inner: Vec<_> = scan
            .conditions
            .inner
            .iter()
            .filter(|condition| !condition.may_fail())
            .cloned()
            .collect();

        let written_at = self.plan.columns.add("written_at");
        let by_rowid = self
            .rowid_order(table, &scan, enclosing, written_at)
            .filter(|_| own_list.len() == scan.columns.len());
        let sort = enclosing.sort.iter().filter(|_| {
            is_lone
                && enclosing
                    .sort
                    .iter()
                    .all(|(key, _)| key.free().is_subset(&own_list) && !key.may_fail())
        });
        let order: Vec<(Scalar, SortKey)> = sort
            .cloned()
            .chain(by_rowid.clone().map(|rowid| (rowid, SortKey::ascending(Collation::Binary))))
            .collect();
        let is_sorted = order.len() >= enclosing.sort.len() + usize::from(by_rowid.is_some());
        let limit = match &enclosing.limit {
            Some(
                [
                    Scalar::Literal(Literal::Integer(count @ 0..)),
                    Scalar::Literal(Literal::Integer(offset @ 0..)),
                ],
            ) if is_lone && is_sorted => count.checked_add(*offset),
            _ => None,
        };
        let is_fixed = |column: usize| {
            let sorted = enclosing.sort.iter().any(|(key, order)| {
                key.column() == Some(scan.columns[column])
                    && order.collation == table.columns[column].collation
            });
            scan.conditions.pinned(column).is_some()
                || sorted
                    && (table.columns[column].not_null
                        || table.rowid == Rowid::Column(column)
                        || self.is_never_null(scan.table, column))
        };
        let ordered = by_rowid.is_some()
            || table.keys.iter().any(|key| key.iter().all(|column| is_fixed(*column)));

        self.listed.0.extend(self.scanned_classes(&scan).0);
        let list = self.plan.columns.add(&table.name);
        let columns: Vec<_> = [self.plan.columns.add("listed")]
            .into_iter()
            .chain(scan.columns.iter().copied())
            .collect();
        steps[scan.at] = Step::Unpack { list: list.into(), columns: columns.clone(), ordered };
        steps.retain(|step| !matches!(step, Step::Filter(condition) if scan.conditions.matched.contains(condition) || inner.contains(condition)));
        let (values, keys) = order.into_iter().unzip();
        let payload: Vec<_> = [Scalar::Call(Function::SortKey(keys), values), Scalar::TRUE]
            .into_iter()
            .chain(scan.columns.iter().copied().map(Scalar::Column))
            .collect();
        let scan =
            Scan { columns: scan.columns.iter().copied().chain([written_at]).collect(), ..scan };
        let gather =
            Gather::List { limit: limit.and_then(|limit| usize::try_from(limit).ok()), columns };
        self.look_up(access, &scan, &inner, gather, &payload, vec![list])
    }
}
