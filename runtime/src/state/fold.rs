//! Folds tables' stored documents into their live rows, by sorting them, and so within memory.

use std::collections::BTreeMap;

use super::block::document_of;
use super::rows::{LiveRow, LiveRows};
use super::sorter::{SortedLine, Sorter};
use crate::error::Result;
use crate::json::order;
use crate::semantics::change::Effect;
use crate::semantics::clock::Stamp;
use crate::spec::{CollectionId, Pipeline};

/// What became of one table's documents.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub documents: usize,
    pub rows: usize,
    /// Whether some document was invalid, or left a row that would not be valid as input.
    pub is_inexact: bool,
}

pub struct Fold<'p> {
    pipeline: &'p Pipeline,
    /// Each line's key is a row's key and then the document's number. A line without a document
    /// says that the row has moved to another key.
    sorter: Sorter,
    counts: BTreeMap<CollectionId, Counts>,
}

impl<'p> Fold<'p> {
    pub fn new(pipeline: &'p Pipeline, sorter: Sorter) -> Self {
        Fold { pipeline, sorter, counts: BTreeMap::new() }
    }

    /// Adds a stored `line` of table `id`, for those of its keys that are wanted.
    pub fn add(
        &mut self,
        id: CollectionId,
        (line, number, stamp): (&[u8], u64, Stamp),
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let (table, mut document) = (&self.pipeline.collections[id], document_of(line));
        let counts = self.counts.entry(id).or_default();
        counts.documents += 1;
        let Ok(admitted) = table.admit(&mut document) else {
            counts.is_inexact = true;
            return Ok(());
        };
        let vacated = match admitted.effect {
            Effect::Upsert { moved_from } => moved_from.map(|former| (former, &[][..])),
            _ => None,
        };
        let own = vacated.into_iter().chain([(table.key_of(&document), line)]);
        let sorted = |(row, line): (Vec<u8>, &[u8])| {
            let mut key = Vec::new();
            order::encode(&row, &mut key);
            key.extend(number.to_be_bytes());
            let document = bincode::serialize(&(stamp, serde_bytes::Bytes::new(line)));
            SortedLine {
                rank: id,
                key,
                collection: id,
                document: document.expect("it is plain data"),
            }
        };
        self.sorter.add(&mut own.filter(|(key, _)| is_wanted(key)).map(sorted).collect())
    }

    /// Gives `visit` the live rows, by table and then in the order of their keys.
    pub fn finish(
        mut self,
        mut visit: impl FnMut(CollectionId, LiveRow) -> Result<()>,
    ) -> Result<BTreeMap<CollectionId, Counts>> {
        let (mut in_hand, mut rows) = ((0, Vec::new()), LiveRows::default());
        let mut end_key = |id: CollectionId, rows: LiveRows| {
            let is_inexact = rows.is_inexact;
            let (mut rows, counts) = (rows.into_rows(), self.counts.entry(id).or_default());
            (counts.rows, counts.is_inexact) =
                (counts.rows + rows.len(), counts.is_inexact | is_inexact);
            rows.try_for_each(|row| visit(id, row))
        };
        self.sorter.drain(|SortedLine { key, collection, document, .. }| {
            let (key, number) = key.split_last_chunk().expect("a number follows the key");
            if (collection, key) != (in_hand.0, &in_hand.1) {
                end_key(in_hand.0, std::mem::take(&mut rows))?;
                in_hand = (collection, key.to_vec());
            }
            match bincode::deserialize::<(Stamp, &[u8])>(&document).expect("it was just written") {
                (_, []) => rows.clear(),
                (stamp, line) => {
                    let table = &self.pipeline.collections[collection];
                    rows.apply(table, document_of(line), u64::from_be_bytes(*number), stamp)
                }
            }
            Ok(())
        })?;
        end_key(in_hand.0, rows)?;
        Ok(self.counts)
    }
}
