//! Reduces a key's whole documents in order, for strategies that cannot be taken back.

use std::collections::BTreeMap;
use std::sync::Arc;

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
    reduction: Option<Reduction>,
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
        let mut documents: Vec<_> =
            self.pending.iter().map(|((_, document), _)| document.clone()).collect();
        for (entry, diff) in std::mem::take(&mut self.pending).into_iter().filter(|_| !append_only)
        {
            match diff > 0 {
                true => self.folded.insert(entry, diff),
                false => self.folded.remove(&entry),
            };
        }
        if !extends {
            self.reduction = None;
            documents = self.folded.keys().map(|(_, document)| document.clone()).collect();
        }
        for document in documents {
            match &mut self.reduction {
                Some(reduction) => collection.reduce(reduction, &json::to_value(&document))?,
                None => self.reduction = Some(Reduction::new(&*document)),
            }
        }
        let result =
            self.reduction.as_ref().map(|reduction| collection.result(reduction)).transpose()?;
        Ok(result.flatten().map(Arc::from))
    }
}
