//! A table derivation that is a module: its present reads, each with what it published.
//!
//! A module without state is called once for a read, and never to take one back. One that keeps
//! state goes on with reads that sort last, and is replayed from nothing after any other change.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Call;
use crate::error::Result;
use crate::lambda::module::{Answer, Published};
use crate::run::mutex::lock;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::semantics::clock::Clock;
use crate::spec::CollectionId;

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub transform: usize,
    pub document: Arc<[u8]>,
    pub identity: Identity,
    pub arrival: Vec<u8>,
    pub time: Option<Clock>,
}

#[derive(Serialize, Deserialize)]
pub struct Held {
    read: Read,
    published: Vec<Published>,
    answer: Answer,
    rejection: Option<Box<Rejection>>,
}

/// The present reads of a module, with what each published. They sort by their position, `P`.
pub struct ModuleTable<P> {
    id: CollectionId,
    pub held: BTreeMap<P, Held>,
}

impl<P: Ord + Clone> ModuleTable<P> {
    pub fn new(id: CollectionId) -> Self {
        ModuleTable { id, held: BTreeMap::new() }
    }

    /// Tells `emit` of what each read publishes, with 1, and of what it takes back, with -1.
    pub fn update(
        &mut self,
        run: &Run,
        removed: &[P],
        mut added: BTreeMap<P, Read>,
        mut emit: impl FnMut(&P, &Read, &[Published], isize),
    ) -> Result<()> {
        let module = &run.modules[&self.id];
        let keeps_state =
            run.derivation(self.id).module.as_ref().is_some_and(|module| module.keeps_state);
        for (position, Held { read, published, answer, mut rejection }) in
            removed.iter().filter_map(|position| self.held.remove_entry(position))
        {
            emit(&position, &read, &published, -1);
            run.replace_rejection(&mut rejection, None);
            if !keeps_state {
                lock(module).take_back((read.transform, &read.document), answer);
            }
        }
        let goes_before = |first: &P| {
            self.held.range((Bound::Excluded(first), Bound::Unbounded)).next().is_some()
        };
        if keeps_state && (!removed.is_empty() || added.keys().next().is_some_and(goes_before)) {
            lock(module).start_over();
            for (position, Held { read, published, .. }) in std::mem::take(&mut self.held) {
                emit(&position, &read, &published, -1);
                added.insert(position, read);
            }
        }

        let calls: Vec<_> = added
            .values()
            .map(|read| Call {
                transform: read.transform,
                document: &read.document,
                identity: &read.identity,
            })
            .collect();
        let outcomes = run.call_module(self.id, &calls)?;
        for ((position, read), (outcome, answer)) in added.into_iter().zip(outcomes) {
            let mut rejection = None;
            let published = outcome
                .map_err(|new| run.replace_rejection(&mut rejection, Some(new)))
                .unwrap_or_default();
            emit(&position, &read, &published, 1);
            self.held.insert(position, Held { read, published, answer, rejection });
        }
        Ok(())
    }

    /// Replaces all the reads by `reads`.
    pub fn replace(&mut self, run: &Run, mut reads: BTreeMap<P, Read>) -> Result<()> {
        let mut removed = Vec::new();
        for (position, Held { read, .. }) in &self.held {
            match reads.get(position) {
                Some(new) if (&new.document, new.time) == (&read.document, read.time) => {
                    drop(reads.remove(position))
                }
                _ => removed.push(position.clone()),
            }
        }
        self.update(run, &removed, reads, |_, _, _, _| {})
    }

    /// Each read, after its position and before what it published.
    pub fn reads(&self) -> impl Iterator<Item = (&P, &Read, &[Published])> {
        self.held.iter().map(|(position, held)| (position, &held.read, &held.published[..]))
    }

    pub fn published_by(&self, position: &P) -> &[Published] {
        self.held.get(position).map_or(&[], |held| &held.published)
    }
}
