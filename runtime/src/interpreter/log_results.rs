//! The full reduction of everything that a log derivation has published.

use foldhash::HashMap;

use super::contents::{Contents, Key};
use crate::error::Result;
use crate::json;
use crate::log::Entry;
use crate::reduce::Reduction;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;

#[derive(Default)]
pub struct LogResults {
    /// Each key's reduction, and whether it is in `unsettled`.
    reductions: HashMap<Key, (Reduction, bool)>,
    unsettled: Vec<Key>,
}

impl LogResults {
    pub fn add(&mut self, run: &Run, id: CollectionId, entry: &Entry) -> Result<()> {
        let (collection, Identity::Key(key)) = (run.collection(id), &entry.identity) else {
            return Ok(());
        };
        if run.checks_on_read(id) {
            collection
                .check_readable(&entry.document)
                .map_err(|error| error.at(collection.at_key(key)))?;
        }
        if let Some((reduction, unsettled)) = self.reductions.get_mut(key) {
            // A reduction that fails is left in pieces.
            let intact = run.model.skips_failures.then(|| reduction.clone());
            let reduced = collection
                .reduce(reduction, &entry.document)
                .map_err(|error| error.at(collection.at_key(key)));
            if let (Err(_), Some(intact)) = (&reduced, intact) {
                *reduction = intact;
            }
            reduced?;
            if !std::mem::replace(unsettled, true) {
                self.unsettled.push(key.clone());
            }
        } else {
            self.reductions
                .insert(key.clone(), (Reduction::new(json::to_text(&entry.document)), true));
            self.unsettled.push(key.clone());
        }
        Ok(())
    }

    /// Brings the results of the keys that were published to up to date.
    pub fn settle(&mut self, run: &Run, id: CollectionId, contents: &mut Contents) -> Result<()> {
        let collection = run.collection(id);
        for key in self.unsettled.drain(..) {
            if let Some((reduction, unsettled)) = self.reductions.get_mut(&key) {
                *unsettled = false;
                let result =
                    collection.result(reduction).map_err(|error| error.at(collection.at_key(&key)));
                if let Some(result) = run.tolerate(id, None, result)? {
                    contents.set_result(key, result);
                }
            }
        }
        Ok(())
    }
}
