//! Reduces a key's whole documents in order, for strategies that cannot be taken back.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::counts::count;
use crate::error::Result;
use crate::json;
use crate::reduce::Reduction;
use crate::spec::Collection;

/// A position and a document.
type Placed = (Vec<u8>, Arc<[u8]>);

/// Documents in order. One that sorts last is reduced into the result so far; any other change
/// starts the reduction again.
#[derive(Default)]
pub(super) struct Fold {
    folded: BTreeMap<Placed, isize>,
    pending: Vec<(Placed, isize)>,
    /// The reduction of the documents so far, or why it failed.
    reduction: Option<Result<Reduction>>,
}

impl Fold {
    pub fn update(&mut self, position: &[u8], document: &Arc<[u8]>, diff: isize) {
        self.pending.push(((position.to_vec(), document.clone()), diff));
    }

    pub fn result(
        &mut self,
        collection: &Collection,
        append_only: bool,
    ) -> Result<Option<Arc<[u8]>>> {
        differential_dataflow::consolidation::consolidate(&mut self.pending);
        let last = self.folded.keys().next_back();
        let extends = self.pending.iter().all(|(entry, diff)| *diff > 0 && Some(entry) > last);
        // Rows that SQL leaves in no order share a position, so one entry may stand for several.
        let copies = |((_, document), count): (&Placed, &isize)| {
            std::iter::repeat_n(document.clone(), count.unsigned_abs())
        };
        let mut documents: Vec<_> =
            self.pending.iter().flat_map(|(entry, diff)| copies((entry, diff))).collect();
        for (entry, diff) in std::mem::take(&mut self.pending).into_iter().filter(|_| !append_only)
        {
            count(&mut self.folded, entry, diff);
        }
        if !extends {
            self.reduction = None;
            documents = self.folded.iter().flat_map(copies).collect();
        }
        for document in documents {
            match &mut self.reduction {
                None => self.reduction = Some(Ok(Reduction::new(&*document))),
                Some(Ok(reduction)) => {
                    if let Err(error) = collection.reduce(reduction, &json::to_value(&document)) {
                        self.reduction = Some(Err(error));
                    }
                }
                Some(Err(_)) => break,
            }
        }
        match &self.reduction {
            None => Ok(None),
            Some(Ok(reduction)) => Ok(collection.result(reduction)?.map(Arc::from)),
            Some(Err(error)) => Err(error.clone()),
        }
    }
}
