//! The full reduction of everything that a log derivation has published.

use foldhash::HashMap;

use super::contents::{Contents, Key};
use crate::error::Result;
use crate::json;
use crate::lambda::log::Entry;
use crate::reduce::Reduction;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;

struct Group {
    /// A log takes nothing back, so a reduction that has failed stays so.
    reduction: Result<Reduction>,
    is_unsettled: bool,
    rejection: Option<Box<Rejection>>,
}

#[derive(Default)]
pub struct LogResults {
    groups: HashMap<Key, Group>,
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
        let Some(group) = self.groups.get_mut(key) else {
            let reduction = Ok(Reduction::new(json::to_text(&entry.document)));
            self.groups
                .insert(key.clone(), Group { reduction, is_unsettled: true, rejection: None });
            self.unsettled.push(key.clone());
            return Ok(());
        };
        let Ok(reduction) = &mut group.reduction else { return Ok(()) };
        // A reduction that fails is left in pieces.
        let intact = run.model.skips_failures.then(|| reduction.clone());
        if let Err(error) = collection.reduce(reduction, &entry.document) {
            group.reduction = intact.ok_or_else(|| error.clone());
            if !run.sets_failures_aside() {
                return Err(error.at(collection.at_key(key)));
            }
        }
        if !std::mem::replace(&mut group.is_unsettled, true) {
            self.unsettled.push(key.clone());
        }
        Ok(())
    }

    /// Brings the results of the keys that were published to up to date.
    pub fn settle(&mut self, run: &Run, id: CollectionId, contents: &mut Contents) -> Result<()> {
        let collection = run.collection(id);
        for key in self.unsettled.drain(..) {
            let Some(group) = self.groups.get_mut(&key) else { continue };
            group.is_unsettled = false;
            let result = group
                .reduction
                .as_ref()
                .map_err(Clone::clone)
                .and_then(|reduction| collection.result(reduction));
            let outcome = match result {
                Ok(document) => Ok((document, None)),
                Err(error) => {
                    run.reject_result(id, &key, error).map(|rejection| (None, Some(rejection)))
                }
            };
            if let Some((document, rejection)) = run.tolerate(id, None, outcome)? {
                run.replace_rejection(&mut group.rejection, rejection);
                contents.set_result(key, document);
            }
        }
        Ok(())
    }
}
