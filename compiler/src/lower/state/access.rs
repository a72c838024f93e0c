//! Takes the scans out of a query, one at a time, by adding to the stream that the query runs on.
//!
//! A scan at the top of the query becomes a join. Any other becomes a lookup.

use flowc_runtime::spec::Kind;
use flowc_runtime::sql::Rules;

use super::matching::{Conditions, filters, spread_equalities};
use super::model::assigned;
use super::{Mirror, Model, Statement};
use crate::ir::{
    ColumnId, ColumnSet, Comparison, Function, Lowered, Query, Scalar, Step, Unsupported,
    substitute,
};
use crate::lower::planner::Planner;
use crate::lower::stream::{Join, Stream};
use crate::optimize::{self, Surroundings, each_list};

/// A query while its scans are being taken out.
pub(super) struct Access<'s> {
    pub statement: &'s Statement,
    pub stream: Stream,
    /// The columns that the query does not define, and so gets from the stream.
    pub local: ColumnSet,
}

/// A scan, and what its list of steps asks of its rows.
pub(super) struct Scan {
    pub at: usize,
    pub table: usize,
    pub columns: Vec<ColumnId>,
    pub conditions: Conditions,
}

fn all_defined(query: &Query) -> ColumnSet {
    let mut columns = ColumnSet::new();
    query.walk(&mut |step| columns.extend(step.defines()), &mut |_| ());
    columns
}

impl Planner<'_> {
    /// Gives a stream, and a query without scans that has the same rows on it.
    pub(super) fn read_tables(
        &mut self,
        statement: &Statement,
        mut query: Query,
    ) -> Lowered<(Stream, Query)> {
        self.read_own_rows(statement, &mut query);
        let mut access = Access {
            statement,
            stream: Stream::Read(statement.transform),
            local: ColumnSet::new(),
        };
        while let Some(table) = query.tables().first().copied() {
            let leading = query.steps.iter().take_while(|step| step.tables().is_empty()).count();
            if leading > 0 {
                let mut steps: Vec<_> = query.steps.drain(..leading).collect();
                self.check_order(&Query { steps: steps.clone(), outputs: Vec::new() })?;
                let ordinal = self.number_rows(&mut steps);
                access.stream = Stream::Local { input: Box::new(access.stream), steps, ordinal };
            }
            // What a write's expressions use of the row that they change is not known to the stream.
            access.local = all_defined(&query)
                .into_iter()
                .chain(statement.write.iter().flat_map(|write| write.old.clone()))
                .collect();
            let found = self.join(&mut access, &mut query)
                || self.rewrite_first(&mut access, &mut query, Planner::look_up_row)
                || self.rewrite_first(&mut access, &mut query, Planner::ungroup)
                || self.rewrite_first(&mut access, &mut query, Planner::look_up_totals)
                || self.rewrite_first(&mut access, &mut query, Planner::look_up_list);
            if !found {
                return Err(Unsupported::new(format!(
                    "it looks rows of `{}` up by a value that only a subquery or another row knows",
                    self.tables()[table].name
                ))
                .rewrite("join the tables in the statement's own FROM"));
            }
            optimize::simplify(&mut query, self.constants);
        }
        Ok((access.stream, query))
    }

    /// Applies `rewrite` to the first list of steps that it has a use for.
    fn rewrite_first(
        &mut self,
        access: &mut Access,
        query: &mut Query,
        rewrite: fn(&mut Self, &mut Access, &mut Vec<Step>, &Surroundings) -> bool,
    ) -> bool {
        let mut done = false;
        each_list(query, &mut |steps, enclosing| {
            done = done || rewrite(self, access, steps, enclosing)
        });
        done
    }

    pub(super) fn scans(&self, steps: &[Step], local: &ColumnSet) -> Vec<Scan> {
        let scan = |(at, step): (usize, &Step)| {
            let Step::Scan { table, columns } = step else { return None };
            let mut conditions =
                Conditions::of(&self.tables()[*table], columns, filters(steps), |used| {
                    used.is_disjoint(local)
                });
            conditions
                .equalities
                .iter_mut()
                .for_each(|equality| equality.outer = self.folded(equality.outer.clone()));
            Some(Scan { at, table: *table, columns: columns.clone(), conditions })
        };
        steps.iter().enumerate().filter_map(scan).collect()
    }

    /// Replaces scans of a table that is empty, and those that can only find the document's own row.
    pub(super) fn read_own_rows(&mut self, statement: &Statement, query: &mut Query) {
        query.separate_subqueries(&mut self.plan.columns);
        each_list(query, &mut |steps, _| spread_equalities(self.tables(), steps));
        let local = all_defined(query);
        each_list(query, &mut |steps, _| {
            for Scan { at, table, columns, conditions } in
                self.scans(steps, &local).into_iter().rev()
            {
                let (guards, values) = match &self.models[table] {
                    Some(Model::Empty) => (vec![Scalar::FALSE], vec![Scalar::NULL; columns.len()]),
                    Some(Model::Mirror(mirror)) if mirror.transform == statement.transform => {
                        let is_own = |key: &Vec<usize>| {
                            key.iter().all(|column| {
                                conditions.pinned(*column) == Some(&mirror.values[*column])
                            })
                        };
                        if !self.tables()[table].keys.iter().any(is_own) {
                            continue;
                        }
                        (
                            if mirror.statement < statement.index {
                                mirror.guards.clone()
                            } else {
                                vec![Scalar::FALSE]
                            },
                            mirror.values.clone(),
                        )
                    }
                    _ => continue,
                };
                let lets = columns.into_iter().zip(values).map(|(column, value)| Step::Let {
                    column,
                    value,
                    eager: false,
                });
                steps.splice(at..=at, guards.into_iter().map(Step::Filter).chain(lets));
            }
        });
        optimize::simplify(query, self.constants);
    }

    /// Whether every row of a mirror is written before any read of `reader`.
    pub(super) fn is_loaded_before(&self, mirror: &Mirror, reader: usize) -> bool {
        self.collection().kind == Kind::Table
            && mirror.expiry.is_none()
            && self.rank(mirror.transform) < self.rank(reader)
    }

    /// A statement reads before it writes, and its RETURNING after.
    pub(super) fn read_position(&mut self, access: &Access, scan: &Scan) -> Scalar {
        let Statement { transform, index, .. } = *access.statement;
        let is_returning =
            scan.conditions.pinned(self.tables()[scan.table].columns.len()).is_some();
        self.position(transform).read_by(index + usize::from(is_returning)).scalar()
    }

    /// Joins the stream with a mirror that is scanned at the top of the query.
    fn join(&mut self, access: &mut Access, query: &mut Query) -> bool {
        let scans = self.scans(&query.steps, &access.local);
        let is_keyed = |scan: &Scan| {
            scan.conditions.equalities.iter().any(|equality| !equality.outer.free().is_empty())
        };
        // Without a key to join by, every row meets every other. That is left to the last scan.
        let candidates = scans
            .iter()
            .filter(|scan| is_keyed(scan) || query.tables().len() == 1)
            .filter_map(|scan| Some((scan, self.lasting_mirror(scan.table)?.clone())));
        let Some((scan, mirror)) = candidates
            .min_by_key(|(scan, _)| !scan.conditions.are_unique(&self.tables()[scan.table]))
        else {
            return false;
        };

        let (reader, table) = (access.statement.transform, &self.tables()[scan.table]);
        let alias = self.add_reading(mirror.transform);
        let values: Vec<_> = mirror
            .values
            .iter()
            .map(|value| self.moved(value.clone(), mirror.transform, alias))
            .collect();
        let values = assigned(&scan.columns, &values);
        let guards: Vec<_> = mirror
            .guards
            .iter()
            .map(|guard| self.moved(guard.clone(), mirror.transform, alias))
            .collect();
        let is_safe = |condition: &&Scalar| !condition.may_fail();
        let inner = scan
            .conditions
            .inner
            .iter()
            .filter(is_safe)
            .map(|condition| self.folded(condition.clone().substituted(&values)));
        let steps = guards.into_iter().chain(inner).map(Step::Filter).collect();
        let [inner, outer] = scan.conditions.keys();
        let right = Stream::Local { input: Box::new(Stream::Read(alias)), steps, ordinal: None };
        let left = std::mem::replace(&mut access.stream, Stream::Read(reader));
        let keys = [outer, self.folded(inner.substituted(&values))];
        access.stream = Stream::Join(Box::new(Join {
            sides: [left, right],
            keys,
            unique: scan.conditions.are_unique(table),
        }));

        let restriction = (!self.is_loaded_before(&mirror, reader)).then(|| {
            let written_at =
                self.position_of(mirror.transform, alias).written_by(mirror.statement).scalar();
            Step::Filter(written_at.with(
                Function::Compare(Comparison::Less, Rules::PLAIN),
                self.read_position(access, scan),
            ))
        });
        let how = if restriction.is_some() {
            "as it stands at each read"
        } else {
            "as a whole, whichever side came first"
        };
        self.note(format!("`{}` joins `{}` {how}", self.transform(reader).name, table.name));
        query.steps.remove(scan.at);
        query.steps.retain(|step| !matches!(step, Step::Filter(c) if scan.conditions.matched.contains(c) || is_safe(&c) && scan.conditions.inner.contains(c)));
        query.steps.splice(0..0, restriction);
        query.rewrite(&mut substitute(&values));
        true
    }
}
