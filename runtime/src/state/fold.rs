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
        own.filter(|(key, _)| is_wanted(key))
            .try_for_each(|(key, line)| self.add_at(id, &key, (line, number, stamp)))
    }

    /// Adds a `line` under the key `row`.
    pub fn add_at(
        &mut self,
        id: CollectionId,
        row: &[u8],
        (line, number, stamp): (&[u8], u64, Stamp),
    ) -> Result<()> {
        let mut key = Vec::new();
        order::encode(row, &mut key);
        key.extend(number.to_be_bytes());
        let document = bincode::serialize(&(stamp, serde_bytes::Bytes::new(line)));
        let document = document.expect("it is plain data");
        self.sorter.add(&mut vec![SortedLine { rank: id, key, collection: id, document }])
    }

    /// Gives `visit` each line with its table, number and stamp, and `None` after each key's last.
    pub fn drain(
        &mut self,
        mut visit: impl FnMut(CollectionId, Option<(&[u8], u64, Stamp)>) -> Result<()>,
    ) -> Result<()> {
        let mut in_hand: Option<(CollectionId, Vec<u8>)> = None;
        self.sorter.drain(|SortedLine { mut key, collection, document, .. }| {
            let number = u64::from_be_bytes(*key.last_chunk().expect("a number follows the key"));
            key.truncate(key.len() - size_of::<u64>());
            let next = (collection, key);
            in_hand.take_if(|last| *last != next).map(|(id, _)| visit(id, None)).transpose()?;
            in_hand = Some(next);
            let (stamp, line) = bincode::deserialize(&document).expect("it was just written");
            visit(collection, Some((line, number, stamp)))
        })?;
        in_hand.map_or(Ok(()), |(id, _)| visit(id, None))
    }

    /// Gives `visit` the live rows, by table and then in the order of their keys.
    pub fn finish(
        mut self,
        mut visit: impl FnMut(CollectionId, LiveRow) -> Result<()>,
    ) -> Result<BTreeMap<CollectionId, Counts>> {
        let (mut rows, mut all_counts) = (LiveRows::default(), std::mem::take(&mut self.counts));
        let tables = &self.pipeline.collections;
        self.drain(|id, line| {
            if let Some((line, number, stamp)) = line {
                rows.apply_line(&tables[id], line, number, stamp);
                return Ok(());
            }
            let (rows, counts) = (std::mem::take(&mut rows), all_counts.entry(id).or_default());
            counts.is_inexact |= rows.is_inexact;
            rows.into_rows().inspect(|_| counts.rows += 1).try_for_each(|row| visit(id, row))
        })?;
        Ok(all_counts)
    }
}
