//! What `--rejects` does with a read that fails, or a result that is invalid.
//!
//! Rejections are counted like rows: an engine adds one while its cause is there, and takes it back
//! once that has gone. Those that a commit leaves added are reported.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::lambda::{Database, Published};
use crate::run::mutex::lock;
use crate::run::{Identity, Run};
use crate::spec::{CollectionId, Kind};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Rejection {
    /// The derivation's name rather than its number, which an edit may change while a checkpoint
    /// holds this.
    pub derivation: String,
    /// The number and the name of the transform whose read failed. `None` if it is a reduced result
    /// that is invalid.
    pub transform: Option<(usize, String)>,
    /// The line or the key of the document that was read, or the key of the result.
    pub identity: Identity,
    pub reason: String,
    /// The document that was read.
    pub text: String,
}

impl Run {
    /// Whether failing reads and invalid results are left out, rather than ending the run.
    pub fn sets_failures_aside(&self) -> bool {
        self.model.sets_failures_aside(&self.flags)
    }

    /// Opens the database of derivation `id`.
    pub(crate) fn database(&self, id: CollectionId) -> Result<Database> {
        self.database_from(id, &[])
    }

    pub(crate) fn database_from(&self, id: CollectionId, image: &[&[u8]]) -> Result<Database> {
        let undoes_failures = self.flags.input.rejects.is_some() || self.model.skips_failures;
        Database::new(self.derivation(id), undoes_failures, image)
    }

    /// Checks and redacts a document that derivation `id` has given.
    pub(crate) fn accept(&self, id: CollectionId, document: Value) -> Result<Value> {
        let collection = self.collection(id);
        let document = collection.accept(document)?;
        // A log's readers get each document, so one that they cannot read is its read's fault.
        if self.sets_failures_aside() && collection.kind == Kind::Log && self.checks_on_read(id) {
            collection.check_readable(&document)?;
        }
        Ok(document)
    }

    /// Runs a transform's lambda on `document`, and gives what it publishes, validated. The inner
    /// error is the read's, which has been undone if the run can go on without it.
    pub(crate) fn read(
        &self,
        id: CollectionId,
        transform: usize,
        database: &mut Database,
        document: &Value,
    ) -> Result<Result<Vec<Published>>> {
        database.atomically(|database| {
            let accept = |each: Published| {
                Ok(Published { document: self.accept(id, each.document)?, ..each })
            };
            database
                .run(self.derivation(id), transform, document)?
                .into_iter()
                .map(accept)
                .collect()
        })
    }

    /// The rejection of a read that failed with `error`, or else the error that ends the run.
    pub(crate) fn reject_read(
        &self,
        derivation: CollectionId,
        transform: usize,
        (identity, document): (&Identity, &[u8]),
        error: Error,
    ) -> Result<Rejection> {
        if !self.sets_failures_aside() {
            return Err(error.at(self.at_read(derivation, transform, identity)));
        }
        Ok(Rejection {
            derivation: self.collection(derivation).name.clone(),
            transform: Some((
                transform,
                self.derivation(derivation).transforms[transform].name.clone(),
            )),
            identity: identity.clone(),
            reason: error.to_string(),
            text: String::from_utf8_lossy(document).into_owned(),
        })
    }

    /// The rejection of the result of `key`, or else the error that ends the run.
    pub(crate) fn reject_result(
        &self,
        derivation: CollectionId,
        key: &[u8],
        error: Error,
    ) -> Result<Rejection> {
        let collection = self.collection(derivation);
        if !self.sets_failures_aside() {
            return Err(error.at(collection.at_key(key)));
        }
        Ok(Rejection {
            derivation: collection.name.clone(),
            transform: None,
            identity: Identity::Key(key.into()),
            reason: error.to_string(),
            text: String::from_utf8_lossy(&collection.key_document(key)).into_owned(),
        })
    }

    /// Adds a rejection, or with a negative `diff` takes it back.
    #[cold]
    pub(crate) fn set_aside(&self, rejection: Rejection, diff: isize) {
        *lock(&self.rejections).entry(rejection).or_default() += diff;
    }

    /// Takes back the rejection in `slot`, and puts `new` in its place.
    #[inline]
    pub(crate) fn replace_rejection(
        &self,
        slot: &mut Option<Box<Rejection>>,
        new: Option<Rejection>,
    ) {
        slot.take().into_iter().for_each(|old| self.set_aside(*old, -1));
        *slot = new.inspect(|new| self.set_aside(new.clone(), 1)).map(Box::new);
    }
}
