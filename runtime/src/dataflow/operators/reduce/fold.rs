//! Reduces a key's whole documents in order, for strategies that cannot be taken back.

use serde::{Deserialize, Serialize};

use super::pick::Candidates;
use crate::dataflow::rows::Document;
use crate::error::Result;
use crate::json;
use crate::reduce::Reduction;
use crate::spec::Collection;

/// A document that sorts last is reduced into the result so far. Any other change starts the
/// reduction again, from the candidates.
#[derive(Default, Serialize, Deserialize)]
pub struct Fold {
    /// The reduction of the documents so far, or why it failed.
    reduction: Option<Result<Reduction>>,
    last_position: Vec<u8>,
    #[serde(skip)]
    pending: Vec<((Vec<u8>, Document), isize)>,
}

impl Fold {
    pub fn update(&mut self, position: &[u8], document: &Document, diff: isize) {
        self.pending.push(((position.to_vec(), document.clone()), diff));
    }

    /// Rows that SQL leaves in no order share a position, so one document may have several `copies`.
    fn push(&mut self, collection: &Collection, position: &[u8], document: &[u8], copies: isize) {
        position.clone_into(&mut self.last_position);
        for _ in 0..copies {
            match &mut self.reduction {
                None => self.reduction = Some(Ok(Reduction::new(document))),
                Some(Ok(reduction)) => {
                    if let Err(error) = collection.reduce(reduction, &json::to_value(document)) {
                        self.reduction = Some(Err(error));
                    }
                }
                Some(Err(_)) => {}
            }
        }
    }

    pub fn result(
        &mut self,
        collection: &Collection,
        candidates: &Candidates,
    ) -> Result<Option<Document>> {
        let mut pending = std::mem::take(&mut self.pending);
        differential_dataflow::consolidation::consolidate(&mut pending);
        let appends = |((position, _), diff): &((Vec<u8>, _), isize)| {
            *diff > 0 && *position > self.last_position
        };
        if candidates.trace.is_none() || pending.iter().all(appends) {
            for ((position, document), copies) in pending {
                self.push(collection, &position, &document, copies);
            }
        } else {
            *self = Fold::default();
            for each in candidates.starting_with(&[]) {
                self.push(collection, each.position, each.row.text(), each.diff);
            }
        }
        match &self.reduction {
            None => Ok(None),
            Some(Ok(reduction)) => Ok(collection.result(reduction)?.map(Document::from)),
            Some(Err(error)) => Err(error.clone()),
        }
    }
}
