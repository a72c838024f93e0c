//! Fuses stateless relations into programs, and lays out the rows that those take and give.

use std::collections::BTreeMap;

use flowc_runtime::spec::dataflow::{self, Keep};

use super::{Emits, Layout, Program};
use crate::ir::{Attribute, ColumnId, ColumnSet, Columns, Query, Scalar, Step};
use crate::rel::{Blame, Rel};
use crate::simplify;

impl Layout {
    /// For rows that have just these columns. A document among them is shared, and not copied.
    pub(super) fn of(used: &ColumnSet, columns: &Columns) -> Layout {
        let document = used
            .iter()
            .copied()
            .find(|column| columns[*column].attribute == Some(Attribute::Document));
        let slots = used.iter().copied().filter(|column| Some(*column) != document);
        Layout { slots: slots.map(Some).collect(), document }
    }

    pub(super) fn with_document(
        slots: impl IntoIterator<Item = ColumnId>,
        document: Option<ColumnId>,
    ) -> Layout {
        Layout { slots: slots.into_iter().map(Some).collect(), document }
    }

    /// The same rows under other names, given each new column with the one that it stands for.
    pub(super) fn renamed(&self, names: &BTreeMap<ColumnId, ColumnId>) -> Layout {
        let new = |old: Option<ColumnId>| {
            names.iter().find(|(_, each)| Some(**each) == old).map(|(new, _)| *new)
        };
        Layout {
            slots: self.slots.iter().copied().map(new).collect(),
            document: new(self.document),
        }
    }

    /// The outputs that make a row of this layout.
    pub(super) fn outputs(&self) -> impl Iterator<Item = Scalar> {
        let columns = self.slots.iter().copied().chain([self.document]);
        columns.map(|column| column.map_or(Scalar::NULL, Scalar::Column))
    }
}

/// A program whose input is still to be found.
#[derive(Clone)]
pub struct Draft {
    pub queries: Vec<Query>,
    pub emits: Emits,
    pub keep: Keep,
}

impl Draft {
    pub fn new(emits: Emits, outputs: impl IntoIterator<Item = Scalar>) -> Draft {
        let query = Query { steps: Vec::new(), outputs: outputs.into_iter().collect() };
        Draft { queries: vec![query], emits, keep: Keep::All }
    }

    pub fn after(mut self, steps: &[Step]) -> Draft {
        self.queries
            .iter_mut()
            .for_each(|query| drop(query.steps.splice(0..0, steps.iter().cloned())));
        self
    }

    /// The program that does the same from the input of `rel`, if that has no state and can be fused.
    pub fn through(&self, rel: &Rel) -> Option<Draft> {
        match (rel, &self.queries[..]) {
            (Rel::Extend { steps, .. }, _) => Some(self.clone().after(steps)),
            (Rel::Project { branches, columns, keep, .. }, [only]) if only.steps.is_empty() => {
                let compose = |branch: &Query| {
                    let values =
                        columns.iter().copied().zip(branch.outputs.iter().cloned()).collect();
                    let outputs =
                        only.outputs.iter().map(|output| output.clone().substituted(&values));
                    Query { steps: branch.steps.clone(), outputs: outputs.collect() }
                };
                let keep = if self.emits == Emits::Nothing { Keep::All } else { *keep };
                Some(Draft {
                    queries: branches.iter().map(compose).collect(),
                    emits: self.emits,
                    keep,
                })
            }
            _ => None,
        }
    }

    pub fn is_volatile(&self) -> bool {
        self.queries.iter().any(|query| query.has(Scalar::is_volatile))
    }

    /// A program that cannot fail has not been given the column that its `blame` needs.
    pub fn finish(mut self, inputs: Vec<Layout>, blame: Blame) -> Program {
        self.queries.iter_mut().for_each(simplify::prune);
        let slot =
            inputs[0].slots.iter().position(|slot| slot.is_some() && *slot == blame.column());
        let blame = match (blame, slot) {
            (Blame::Read { transform, .. }, Some(identity)) => {
                dataflow::Blame::Read { transform, identity }
            }
            (Blame::Result { .. }, Some(key)) => dataflow::Blame::Result { key },
            _ => dataflow::Blame::Derivation,
        };
        Program { inputs, queries: self.queries, emits: self.emits, blame }
    }
}
