//! The reads of a module. Both engines make them through this, and so call a module alike.

mod accept;
mod table;

pub(crate) use table::{ModuleTable, Read};

use crate::error::{Error, Result, excerpt};
use crate::lambda::module::{Answer, Answered, Published};
use crate::run::mutex::lock;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;

/// One transform's read of a document, as canonical text.
pub(crate) struct Call<'d> {
    pub transform: usize,
    pub document: &'d [u8],
    pub identity: &'d Identity,
}

/// The documents that a call publishes, or why it is set aside.
type Outcome = Result<Vec<Published>, Rejection>;

impl Run {
    /// Makes `calls` of derivation `id` as one transaction. Gives what each publishes, validated.
    /// A module's state cannot be undone, so only a module without any has reads set aside.
    pub(crate) fn call_module(
        &self,
        id: CollectionId,
        calls: &[Call],
    ) -> Result<Vec<(Outcome, Answer)>> {
        let (collection, module) = (self.collection(id), &self.modules[&id]);
        let texts: Vec<_> = calls.iter().map(|call| (call.transform, call.document)).collect();
        let acceptor = accept::Acceptor::new(self, id);
        let outcomes = lock(module).publish(&texts, &|documents| acceptor.accept_all(documents));
        let outcomes = outcomes.map_err(|(at, error)| self.blame(id, &calls[at], error))?;
        let can_go_on = self.sets_failures_aside()
            && collection.module().is_some_and(|module| !module.keeps_state);
        let accept_all = |((documents, answer), call): (Answered, &Call)| {
            let outcome = match documents {
                Ok(documents) => Ok(documents),
                Err(error) if can_go_on => Err(self.reject_read(
                    id,
                    call.transform,
                    (call.identity, call.document),
                    error,
                )?),
                Err(error) => return Err(self.blame(id, call, error)),
            };
            Ok((outcome, answer))
        };
        outcomes.into_iter().zip(calls).map(accept_all).collect()
    }

    fn blame(&self, id: CollectionId, call: &Call, error: Error) -> Error {
        let (place, source) = (
            self.at_read(id, call.transform, call.identity),
            self.collection(self.derivation(id).transforms[call.transform].source),
        );
        if matches!(call.identity, Identity::Key(_)) || source.key.is_empty() {
            return error.at(place);
        }
        error.at(format!(
            "{place}, key {}",
            excerpt(String::from_utf8_lossy(&source.key_of(&crate::json::to_value(call.document))))
        ))
    }

    /// Ends the workers of a run that has gone well.
    pub(crate) fn close_modules(&self) -> Result<()> {
        let is_test = !self.flags.input.waits.is_empty();
        self.modules.iter().try_for_each(|(id, module)| {
            lock(module)
                .close(is_test)
                .map_err(|error| error.at(format!("`{}`", self.collection(*id).name)))
        })
    }

    /// Ends those of a run that has failed, unless one is in use.
    pub(crate) fn abandon_modules(&self) {
        self.modules
            .values()
            .filter_map(|module| module.try_lock().ok())
            .for_each(|mut module| drop(module.close(false)));
    }
}
