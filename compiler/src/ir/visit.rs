//! Walking and rewriting the IR.

use std::collections::{BTreeMap, BTreeSet};

use super::{ColumnId, Columns, Query, Scalar, Step};

pub type ColumnSet = BTreeSet<ColumnId>;

/// Gives the scalars and the step lists directly within a step, by shared or by unique reference.
macro_rules! parts {
    ($step:expr, $iter:ident) => {
        match $step {
            Step::Filter(value) | Step::Let { value, .. } | Step::Unpack { list: value, .. } => {
                (vec![value], vec![])
            }
            Step::Each { arguments, .. } => (arguments.$iter().collect(), vec![]),
            Step::Scan { .. } => (vec![], vec![]),
            Step::Optional(input) | Step::Number { input, .. } => (vec![], vec![input]),
            Step::Union { branches, .. } => {
                let (outputs, steps): (Vec<_>, _) =
                    branches.$iter().map(|Query { steps, outputs }| (outputs, steps)).unzip();
                (outputs.into_iter().flatten().collect(), steps)
            }
            Step::Recursive { initial, branches, .. } => {
                let all = initial.$iter().chain(branches);
                let (outputs, steps): (Vec<_>, _) =
                    all.map(|Query { steps, outputs }| (outputs, steps)).unzip();
                (outputs.into_iter().flatten().collect(), steps)
            }
            Step::Window { input, partition, order, calls } => {
                let keys = partition.$iter().chain(order).map(|(key, _)| key);
                (keys.chain(calls.$iter()).collect(), vec![input])
            }
            Step::Aggregate { input, keys, calls } => {
                let calls = calls.$iter().flat_map(
                    |super::AggregateCall { arguments, filter, order, .. }| {
                        arguments.$iter().chain([filter]).chain(order.$iter().map(|(key, _)| key))
                    },
                );
                (keys.$iter().map(|(_, key, _)| key).chain(calls).collect(), vec![input])
            }
            Step::Distinct { input, values: keys } | Step::Sort { input, keys } => {
                (keys.$iter().map(|(key, _)| key).collect(), vec![input])
            }
            Step::Limit { input, count, offset } => (vec![count, offset], vec![input]),
        }
    };
}

impl Step {
    pub fn parts(&self) -> (Vec<&Scalar>, Vec<&Vec<Step>>) {
        parts!(self, iter)
    }

    pub fn parts_mut(&mut self) -> (Vec<&mut Scalar>, Vec<&mut Vec<Step>>) {
        parts!(self, iter_mut)
    }

    /// The columns that this step adds for those after it.
    pub fn defines(&self) -> Vec<ColumnId> {
        match self {
            Step::Filter(_) => Vec::new(),
            Step::Let { column, .. } => vec![*column],
            Step::Each { columns, item, .. } => columns.iter().chain(item).copied().collect(),
            Step::Scan { columns, .. }
            | Step::Unpack { columns, .. }
            | Step::Recursive { columns, .. }
            | Step::Union { columns, .. } => columns.clone(),
            Step::Window { input, calls, .. } => {
                input.iter().flat_map(Step::defines).chain(calls.columns()).collect()
            }
            Step::Aggregate { keys, calls, .. } => {
                keys.iter().map(|key| key.0).chain(calls.iter().map(|call| call.column)).collect()
            }
            Step::Optional(input)
            | Step::Distinct { input, .. }
            | Step::Sort { input, .. }
            | Step::Limit { input, .. } => input.iter().flat_map(Step::defines).collect(),
            Step::Number { input, column } => {
                input.iter().flat_map(Step::defines).chain([*column]).collect()
            }
        }
    }

    /// Renames the columns that this step and its nested steps define, by the map `fresh`.
    fn rename(&mut self, fresh: &BTreeMap<ColumnId, ColumnId>) {
        let own: Vec<&mut ColumnId> = match self {
            Step::Let { column, .. } | Step::Number { column, .. } => vec![column],
            Step::Each { columns, item, .. } => columns.iter_mut().chain(item).collect(),
            Step::Scan { columns, .. }
            | Step::Unpack { columns, .. }
            | Step::Recursive { columns, .. }
            | Step::Union { columns, .. } => columns.iter_mut().collect(),
            Step::Window { calls, .. } => calls.0.iter_mut().map(|(column, _)| column).collect(),
            Step::Aggregate { keys, calls, .. } => keys
                .iter_mut()
                .map(|key| &mut key.0)
                .chain(calls.iter_mut().map(|call| &mut call.column))
                .collect(),
            _ => Vec::new(),
        };
        own.into_iter().for_each(|column| *column = fresh.get(column).copied().unwrap_or(*column));
        self.parts_mut().1.into_iter().flatten().for_each(|step| step.rename(fresh));
    }

    /// The columns that it and the steps within it add, subqueries aside.
    fn all_defines(&self) -> Vec<ColumnId> {
        self.parts()
            .1
            .into_iter()
            .flatten()
            .flat_map(Step::all_defines)
            .chain(self.defines())
            .collect()
    }

    /// Visits this step and all within it, those of subqueries included, and every scalar of theirs.
    pub fn walk(&self, on_step: &mut dyn FnMut(&Step), on_scalar: &mut dyn FnMut(&Scalar)) {
        on_step(self);
        let (scalars, inputs) = self.parts();
        inputs.into_iter().flatten().for_each(|step| step.walk(on_step, on_scalar));
        scalars.into_iter().for_each(|scalar| scalar.walk(on_step, on_scalar));
    }

    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Scalar)) {
        let (scalars, inputs) = self.parts_mut();
        inputs.into_iter().flatten().for_each(|step| step.rewrite(change));
        scalars.into_iter().for_each(|scalar| scalar.rewrite(change));
    }

    /// The free columns: those that it uses but does not define.
    pub fn free(&self) -> ColumnSet {
        free(|on_step, on_scalar| self.walk(on_step, on_scalar))
    }

    pub fn has_scalar(&self, test: impl Fn(&Scalar) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |_| (), &mut |scalar| found |= test(scalar));
        found
    }

    pub fn scans(&self) -> bool {
        !self.tables().is_empty()
    }

    /// The tables that it scans, once for each scan.
    pub fn tables(&self) -> Vec<usize> {
        let mut tables = Vec::new();
        self.walk(
            &mut |step| {
                tables.extend(if let Step::Scan { table, .. } = step { Some(*table) } else { None })
            },
            &mut |_| (),
        );
        tables
    }
}

fn free(walk: impl FnOnce(&mut dyn FnMut(&Step), &mut dyn FnMut(&Scalar))) -> ColumnSet {
    let (mut used, mut inner) = (ColumnSet::new(), ColumnSet::new());
    walk(&mut |step| inner.extend(step.defines()), &mut |scalar| used.extend(scalar.column()));
    &used - &inner
}

pub fn defined(steps: &[Step]) -> ColumnSet {
    steps.iter().flat_map(Step::defines).collect()
}

impl Scalar {
    pub fn column(&self) -> Option<ColumnId> {
        if let Scalar::Column(column) = self { Some(*column) } else { None }
    }

    pub fn walk(&self, on_step: &mut dyn FnMut(&Step), on_scalar: &mut dyn FnMut(&Scalar)) {
        on_scalar(self);
        match self {
            Scalar::Literal(_) | Scalar::Column(_) => {}
            Scalar::Call(_, arguments) => {
                arguments.iter().for_each(|argument| argument.walk(on_step, on_scalar))
            }
            Scalar::Subquery(query) => query.walk(on_step, on_scalar),
        }
    }

    /// Applies `change` to every part, innermost first.
    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Scalar)) {
        match self {
            Scalar::Literal(_) | Scalar::Column(_) => {}
            Scalar::Call(_, arguments) => {
                arguments.iter_mut().for_each(|argument| argument.rewrite(change))
            }
            Scalar::Subquery(query) => query.rewrite(change),
        }
        change(self);
    }

    pub fn free(&self) -> ColumnSet {
        free(|on_step, on_scalar| self.walk(on_step, on_scalar))
    }

    pub fn has(&self, test: impl Fn(&Scalar) -> bool) -> bool {
        let mut found = false;
        self.walk(&mut |_| (), &mut |scalar| found |= test(scalar));
        found
    }

    pub fn has_subquery(&self) -> bool {
        self.has(|part| matches!(part, Scalar::Subquery(_)))
    }

    /// Whether any of its subqueries scans a table.
    pub fn scans(&self) -> bool {
        let mut found = false;
        self.walk(&mut |step| found |= matches!(step, Step::Scan { .. }), &mut |_| ());
        found
    }

    pub fn size(&self) -> usize {
        let mut size = 0;
        self.walk(&mut |_| (), &mut |_| size += 1);
        size
    }

    /// Whether the expression has at most `limit` nodes. It stops counting at the limit.
    pub fn is_within(&self, limit: usize) -> bool {
        fn left(scalar: &Scalar, limit: usize) -> Option<usize> {
            match scalar {
                Scalar::Call(_, arguments) => arguments
                    .iter()
                    .try_fold(limit.checked_sub(1)?, |limit, argument| left(argument, limit)),
                _ => limit.checked_sub(scalar.size()),
            }
        }
        left(self, limit).is_some()
    }

    #[must_use]
    pub fn substituted(mut self, values: &BTreeMap<ColumnId, Scalar>) -> Scalar {
        self.rewrite(&mut substitute(values));
        self
    }
}

/// A rewrite that replaces columns by their values.
pub fn substitute(values: &BTreeMap<ColumnId, Scalar>) -> impl FnMut(&mut Scalar) {
    |scalar| {
        if let Some(value) = scalar.column().and_then(|column| values.get(&column)) {
            *scalar = value.clone();
        }
    }
}

impl Query {
    /// Gives each subquery columns of its own. One that the binder copied shares them with its twin,
    /// which is sound only for as long as the two are rewritten alike.
    pub fn separate_subqueries(&mut self, columns: &mut Columns) {
        self.rewrite(&mut |scalar| {
            if let Scalar::Subquery(inner) = scalar {
                inner.refresh(columns);
            }
        });
    }

    /// Gives new ids to the columns that its steps add, so that it can stand beside a copy of itself.
    pub fn refresh(&mut self, columns: &mut Columns) {
        let own: ColumnSet = self.all_defines().into_iter().collect();
        let fresh: BTreeMap<_, _> = own
            .into_iter()
            .map(|column| (column, columns.add(&columns[column].name.clone())))
            .collect();
        self.steps.iter_mut().for_each(|step| step.rename(&fresh));
        self.rewrite(&mut substitute(
            &fresh.iter().map(|(old, new)| (*old, Scalar::Column(*new))).collect(),
        ));
    }

    /// The columns that its steps add, subqueries aside.
    pub fn all_defines(&self) -> Vec<ColumnId> {
        self.steps.iter().flat_map(Step::all_defines).collect()
    }

    /// The same query, with the columns that it defines renamed by the map `fresh`.
    #[must_use]
    pub fn renamed(mut self, fresh: &BTreeMap<ColumnId, ColumnId>) -> Query {
        self.steps.iter_mut().for_each(|step| step.rename(fresh));
        self
    }

    pub fn walk(&self, on_step: &mut dyn FnMut(&Step), on_scalar: &mut dyn FnMut(&Scalar)) {
        self.steps.iter().for_each(|step| step.walk(on_step, on_scalar));
        self.outputs.iter().for_each(|output| output.walk(on_step, on_scalar));
    }

    pub fn rewrite(&mut self, change: &mut dyn FnMut(&mut Scalar)) {
        self.steps.iter_mut().for_each(|step| step.rewrite(change));
        self.outputs.iter_mut().for_each(|output| output.rewrite(change));
    }

    pub fn free(&self) -> ColumnSet {
        free(|on_step, on_scalar| self.walk(on_step, on_scalar))
    }

    pub fn has(&self, test: impl Fn(&Scalar) -> bool) -> bool {
        self.steps.iter().any(|step| step.has_scalar(&test))
            || self.outputs.iter().any(|output| output.has(&test))
    }

    /// The tables that it scans, once for each scan.
    pub fn tables(&self) -> Vec<usize> {
        Step::Union { branches: vec![self.clone()], columns: Vec::new() }.tables()
    }
}
