//! Nets the changes of one transaction, for a table whose key is unique only at its end.
//!
//! With a `DEFERRABLE` key, `UPDATE t SET id = id + 1` moves each row onto the key of the next
//! before that one has left. So rows are told apart by their whole contents, and each key gets one
//! change, from the row that it had to the row that it ends with.

use std::collections::HashMap;

use flowc_runtime::error::Result;
use flowc_runtime::input::live::{Transaction, key_is_not_unique};

use super::documents::{Cell, Documents, Position, Row};

#[derive(Default)]
struct KeyChange {
    /// The row that the key had before the transaction, once that has left.
    removed: Option<Row<'static>>,
    /// The rows that the transaction has given it, and not taken away again.
    added: Vec<Row<'static>>,
}

pub struct Netting {
    pub documents: Documents,
    /// In the order in which the keys were first changed.
    changes: Vec<KeyChange>,
    places: HashMap<Row<'static>, usize>,
}

impl Netting {
    pub fn new(documents: Documents) -> Netting {
        Netting { documents, changes: Vec::new(), places: HashMap::new() }
    }

    fn change_of(&mut self, row: &[Cell]) -> &mut KeyChange {
        let key = self.documents.key(row).map(Cell::to_owned).collect();
        let place = *self.places.entry(key).or_insert(self.changes.len());
        self.changes.resize_with(self.places.len(), KeyChange::default);
        &mut self.changes[place]
    }

    pub fn add(&mut self, row: &[Cell]) {
        self.change_of(row).added.push(row.iter().map(Cell::to_owned).collect());
    }

    pub fn remove(&mut self, row: &[Cell]) {
        let change = self.change_of(row);
        match change.added.iter().rposition(|added| added == row) {
            Some(place) => drop(change.added.swap_remove(place)),
            None => change.removed = Some(row.iter().map(Cell::to_owned).collect()),
        }
    }

    /// Fails if the transaction leaves two rows with one key of `collection`.
    pub fn check(&self, collection: &str) -> Result<()> {
        let Some(crowded) = self.changes.iter().find(|change| change.added.len() > 1) else {
            return Ok(());
        };
        let text =
            |cell: &Cell| if let Cell::Text(text) = cell { Some(text.to_string()) } else { None };
        Err(key_is_not_unique(
            collection,
            serde_json::Value::from_iter(self.documents.key(&crowded.added[0]).map(text)),
        ))
    }

    pub fn write(mut self, to: &mut Transaction, position: &mut Position) -> Result<()> {
        for KeyChange { removed, added } in &self.changes {
            position.loc[1] += 1;
            match (removed, added.last()) {
                (Some(old), Some(new)) => {
                    self.documents.update(to, Some(old), true, new, *position)?
                }
                (Some(old), None) => self.documents.delete(to, old, *position)?,
                (None, Some(new)) => self.documents.insert(to, new, *position)?,
                (None, None) => {}
            }
        }
        Ok(())
    }
}
