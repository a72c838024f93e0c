//! A statement that changes a table.

use super::{ColumnId, Query, Scalar, Step};

#[derive(Clone, Debug)]
pub struct Write {
    pub table: usize,
    /// The rows to insert. An UPDATE and a DELETE have no steps.
    pub steps: Vec<Step>,
    /// The columns of the existing row, which `present` may use.
    pub old: Vec<ColumnId>,
    /// The row to insert, as the table stores it.
    pub insert: Option<Vec<Scalar>>,
    /// A NULL in a NOT NULL column skips the row, rather than failing.
    pub ignores_null: bool,
    pub present: Present,
    /// Each CHECK of the table as a condition on `old`, with its name.
    pub checks: Vec<(Scalar, String)>,
}

/// What a write does to an existing row: to the one with the inserted key, or to any row for UPDATE
/// and DELETE.
#[derive(Clone, Debug, PartialEq)]
pub enum Present {
    Fail,
    Keep,
    Set { values: Vec<Scalar>, condition: Scalar },
    Delete { condition: Scalar },
}

impl Write {
    /// The rows that it may store: the one that it inserts, and the one that it sets.
    pub fn rows(&self) -> impl Iterator<Item = &Vec<Scalar>> {
        let set = if let Present::Set { values, .. } = &self.present { Some(values) } else { None };
        self.insert.iter().chain(set)
    }

    pub fn condition(&self) -> Option<&Scalar> {
        match &self.present {
            Present::Set { condition, .. } | Present::Delete { condition } => Some(condition),
            Present::Fail | Present::Keep => None,
        }
    }

    /// Lets `change` see the statement as a query whose outputs are all its expressions.
    pub fn as_query<T>(&mut self, change: impl FnOnce(&mut Query) -> T) -> T {
        let mut scalars: Vec<&mut Scalar> = self.insert.iter_mut().flatten().collect();
        match &mut self.present {
            Present::Set { values, condition } => {
                scalars.extend(values.iter_mut().chain([condition]))
            }
            Present::Delete { condition } => scalars.push(condition),
            Present::Fail | Present::Keep => {}
        }
        let mut query = Query {
            steps: std::mem::take(&mut self.steps),
            outputs: scalars.iter().map(|scalar| (**scalar).clone()).collect(),
        };
        let result = change(&mut query);
        scalars.into_iter().zip(query.outputs).for_each(|(scalar, changed)| *scalar = changed);
        self.steps = query.steps;
        result
    }

    pub fn to_query(&self) -> Query {
        self.clone().as_query(|query| query.clone())
    }
}
