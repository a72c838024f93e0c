//! Works out whether some values tell a query's rows apart.
//!
//! It takes two rows that agree on those values, and learns what else they must agree on.

use std::collections::BTreeSet;

use flowc_runtime::json::Types;
use flowc_runtime::spec::dataflow::Framed;
use flowc_runtime::sql::{Affinity, Aggregate, Collation, Rules};

use super::Inference;
use crate::ir::{Classes, ColumnId, ColumnSet, Comparison, Function, Query, Scalar, Step};
use crate::simplify::conjuncts;

/// What two rows are known to agree on.
#[derive(Clone)]
pub struct Agreement<'i> {
    inference: &'i Inference<'i>,
    /// If false, the analysis ignores values that compare equal but differ, such as 1 and '1'.
    is_strict: bool,
    /// Expressions that compare equal in the two rows, as 1 and 1.0 do.
    equal: BTreeSet<Scalar>,
    /// Columns that are identical in the two rows.
    same: ColumnSet,
}

impl<'i> Agreement<'i> {
    pub fn new(inference: &'i Inference, is_strict: bool, same: ColumnSet) -> Self {
        Agreement { inference, is_strict, equal: BTreeSet::new(), same }
    }

    pub fn has(&self, value: &Scalar) -> bool {
        self.equal.contains(value) || self.has_exactly(value)
    }

    fn has_exactly(&self, value: &Scalar) -> bool {
        self.equal.contains(value)
            && !(self.is_strict && self.inference.classes.has_ties(value, Collation::Binary))
            || match value {
                Scalar::Literal(_) => true,
                Scalar::Column(column) => self.same.contains(column),
                Scalar::Call(Function::Volatile(_), _) => false,
                Scalar::Call(_, arguments) => {
                    arguments.iter().all(|argument| self.has_exactly(argument))
                }
                Scalar::Subquery(query) => self.has_columns(query.free()),
            }
    }

    fn has_columns(&self, columns: ColumnSet) -> bool {
        columns.into_iter().all(|column| self.has_exactly(&column.into()))
    }

    pub fn add(&mut self, value: &Scalar) {
        self.equal.insert(value.clone());
        if let Scalar::Call(Function::Plain | Function::Mixed(_), inner) = value {
            self.add(&inner[0]);
        }
    }

    fn learn_definition(&mut self, column: ColumnId, value: &Scalar) {
        self.has(value).then(|| self.add(&column.into()));
        self.has(&column.into()).then(|| self.add(value));
    }

    fn learn_equality(&mut self, sides: &[Scalar], rules: Rules) {
        let unconverted = match rules.affinity {
            Affinity::Blob => Classes::ANY,
            Affinity::Text => Classes::TEXT | Classes::JSON,
            _ => Classes::NUMBER,
        };
        let is_plain = rules.collation == Collation::Binary
            && sides.iter().all(|side| self.inference.classes.of(side).within(unconverted));
        if (is_plain || !self.is_strict) && sides.iter().any(|side| self.has(side)) {
            sides.iter().for_each(|side| self.add(side));
        }
    }

    /// Whether the two rows must be the same row of `steps`.
    pub fn identifies(&mut self, steps: &[Step]) -> bool {
        loop {
            let before = (self.equal.len(), self.same.len());
            let is_one = self.learn_steps(steps);
            if before == (self.equal.len(), self.same.len()) {
                return is_one;
            }
        }
    }

    fn learn_steps(&mut self, steps: &[Step]) -> bool {
        steps.iter().filter(|step| !self.learn_step(step)).count() == 0
    }

    /// Gives whether the two rows are one row of `step`, if they are one row of the steps before it.
    fn learn_step(&mut self, step: &Step) -> bool {
        let (has_outer, has) = (self.has_columns(step.free()), |this: &Self, column: &ColumnId| {
            this.has(&(*column).into())
        });
        let is_one = match step {
            Step::Filter(condition) => {
                for part in conjuncts(condition.clone()) {
                    if let Scalar::Call(
                        Function::Compare(Comparison::Equal | Comparison::Is, rules),
                        sides,
                    ) = part
                    {
                        self.learn_equality(&sides, rules);
                    }
                }
                true
            }
            Step::Let { column, value, .. } => {
                self.learn_definition(*column, value);
                self.same.extend(self.has_exactly(value).then_some(column));
                return true;
            }
            Step::Scan { table, columns } => {
                let input = &self.inference.inputs[*table];
                let key = input.key.as_ref().filter(|_| input.is_key_faithful || !self.is_strict);
                key.is_some_and(|key| key.iter().all(|part| has(self, &columns[*part])))
            }
            // An object that is given as text can have one key twice.
            Step::Each { tree, columns, .. } => {
                !self.is_strict
                    && [0, 4, 6][usize::from(*tree)..].iter().any(|at| has(self, &columns[*at]))
            }
            Step::Optional(input) => has_outer && self.learn_steps(input),
            Step::Aggregate { keys, .. } if keys.is_empty() => true,
            Step::Aggregate { input, keys, calls } => {
                let firsts = calls
                    .iter()
                    .filter(|call| call.function == Aggregate::First)
                    .map(|call| (call.column, &call.arguments[0]));
                let of_first_row = keys
                    .iter()
                    .filter(|key| key.2.collation == Collation::Binary || !self.is_strict)
                    .map(|key| (key.0, &key.1));
                Vec::from_iter(of_first_row.chain(firsts))
                    .into_iter()
                    .for_each(|(column, value)| self.learn_definition(column, value));
                self.learn_steps(input);
                keys.iter().all(|key| has(self, &key.0))
            }
            Step::Distinct { input, values } => {
                self.learn_steps(input) || values.iter().all(|(value, _)| self.has(value))
            }
            Step::Window { input, partition, calls, .. } => {
                let has_number = calls
                    .0
                    .iter()
                    .any(|(column, call)| call.function == Framed::RowNumber && has(self, column));
                self.learn_steps(input)
                    || has_number && partition.iter().all(|(key, _)| self.has(key))
            }
            Step::Limit { input, count, .. } => self.learn_steps(input) || *count == Scalar::TRUE,
            Step::Sort { input, .. } | Step::Number { input, .. } => self.learn_steps(input),
            Step::Union { branches, columns } => self.identifies_in_union(branches, columns),
            Step::Recursive { columns, distinct, .. } => {
                distinct.is_some() && columns.iter().all(|column| has(self, column))
            }
            Step::Unpack { .. } => false,
        };
        if is_one && has_outer {
            self.same.extend(step.defines());
        }
        is_one
    }

    /// A constant has to tell the branches apart.
    fn identifies_in_union(&self, branches: &[Query], columns: &[ColumnId]) -> bool {
        let known: Vec<_> =
            (0..columns.len()).filter(|at| self.has(&columns[*at].into())).collect();
        let is_constant = |at: &usize| {
            let classes = branches
                .iter()
                .fold(Classes::NONE, |all, branch| all | branch.outputs[*at].classes());
            !classes.has_ties(Collation::Binary)
                && branches.iter().all(|branch| matches!(branch.outputs[*at], Scalar::Literal(_)))
        };
        let labels: Vec<_> = known.iter().copied().filter(is_constant).collect();
        let labels: BTreeSet<Vec<_>> = branches
            .iter()
            .map(|branch| labels.iter().map(|at| &branch.outputs[*at]).collect())
            .collect();
        labels.len() == branches.len()
            && branches.iter().all(|branch| {
                let mut within = self.clone();
                known.iter().for_each(|at| within.add(&branch.outputs[*at]));
                within.identifies(&branch.steps)
            })
    }
}

impl Inference<'_> {
    /// Whether the result columns at these `places` tell the rows apart. Unless it `is_strict`, that
    /// is only very likely.
    pub fn is_key(&self, places: &[usize], is_strict: bool) -> bool {
        let mut agreement = Agreement::new(self, is_strict, ColumnSet::new());
        // Two texts that read as the same JSON are published alike, and so are a blob and its base64.
        let is_faithful = |output: &&Scalar| {
            [Types::STRING, Types::NUMBER | Types::BOOLEAN]
                .iter()
                .any(|types| self.type_of(output).is(*types))
        };
        let outputs = places.iter().map(|place| &self.query.outputs[*place]);
        outputs
            .filter(|output| !is_strict || is_faithful(output))
            .for_each(|output| agreement.add(output));
        agreement.identifies(&self.query.steps)
    }

    /// Finds a minimal subset of `candidates` that is a key. Earlier candidates are preferred.
    pub fn find_key(&self, candidates: &[usize]) -> Option<Vec<usize>> {
        let is_strict =
            [true, false].into_iter().find(|is_strict| self.is_key(candidates, *is_strict))?;
        Some(candidates.iter().rev().fold(candidates.to_vec(), |key, place| {
            let shorter: Vec<_> = key.iter().copied().filter(|own| own != place).collect();
            if self.is_key(&shorter, is_strict) { shorter } else { key }
        }))
    }
}
