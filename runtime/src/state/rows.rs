//! A source table's live rows, worked out from its stored documents.

use foldhash::HashMap;
use serde_json::Value;

use crate::json;
use crate::reduce::Reduction;
use crate::semantics::change::Effect;
use crate::semantics::clock;
use crate::semantics::clock::Stamp;
use crate::spec::Collection;

/// One document that has the effect of all of a key's.
pub struct LiveRow {
    pub document: Box<[u8]>,
    /// The number of the document that created it, which gives it its arrival.
    pub created_by: u64,
    /// What gives it the time of that document.
    pub stamp: Stamp,
}

#[derive(Default)]
pub struct LiveRows {
    rows: HashMap<Vec<u8>, LiveRow>,
    /// How many documents have been applied.
    pub documents: usize,
    /// Whether some document was invalid, or left a row that would not be valid as input.
    pub is_inexact: bool,
}

impl LiveRows {
    pub fn apply(&mut self, table: &Collection, mut document: Value, number: u64, stamp: Stamp) {
        self.documents += 1;
        self.is_inexact |= self.try_apply(table, &mut document, number, stamp).is_none();
    }

    fn try_apply(
        &mut self,
        table: &Collection,
        document: &mut Value,
        number: u64,
        stamp: Stamp,
    ) -> Option<()> {
        let (effect, key) = (table.admit(document).ok()?.effect, table.key_of(document));
        let Effect::Upsert { moved_from } = effect else {
            self.rows.remove(&key);
            return Some(());
        };
        moved_from.and_then(|former| self.rows.remove(&former));
        let Some(row) = self.rows.get_mut(&key) else {
            self.rows.insert(
                key,
                LiveRow { document: json::to_text(document).into(), created_by: number, stamp },
            );
            return Some(());
        };
        let mut reduction = Reduction::new(row.document.clone());
        let Some(mut live) = table.update_row(&mut reduction, document).ok()? else {
            self.rows.remove(&key);
            return Some(());
        };
        if row.stamp == Stamp::Own {
            row.stamp = Stamp::Given(clock::published_at(&json::to_value(&row.document)));
        }
        row.document = json::to_text(&live).into();
        table.admit(&mut live).ok().map(drop)
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.rows.contains_key(key)
    }

    pub fn get(&self, key: &[u8]) -> Option<Value> {
        self.rows.get(key).map(|row| json::to_value(&row.document))
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Value> {
        self.rows.remove(key).map(|row| json::to_value(&row.document))
    }

    /// In the order in which the rows arrived.
    pub fn into_keys(self) -> Vec<Vec<u8>> {
        let mut keys: Vec<_> =
            self.rows.into_iter().map(|(key, row)| (row.created_by, key)).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, key)| key).collect()
    }

    /// Applies a line of a [`Fold`](super::fold::Fold), to the rows of its one key.
    pub fn apply_line(&mut self, table: &Collection, line: &[u8], number: u64, stamp: Stamp) {
        match line {
            [] => self.rows.clear(),
            _ => self.apply(table, super::block::document_of(line), number, stamp),
        }
    }

    pub fn into_rows(self) -> impl ExactSizeIterator<Item = LiveRow> {
        self.rows.into_values()
    }
}
