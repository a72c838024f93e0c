//! Keeps what modules have answered, in step with the input that it was asked about.

use super::State;
use crate::error::Result;
use crate::lambda::module::Session;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::spec::CollectionId;

fn scope(run: &Run, id: CollectionId, module: &Session) -> String {
    format!("{} {}", run.collection(id).name, module.version())
}

impl State {
    pub fn load_answers(&self, run: &Run) -> Result<()> {
        for (id, module) in &run.modules {
            let mut module = lock(module);
            module.answers.earlier =
                self.store.results(&scope(run, *id, &module))?.into_iter().collect();
            (module.answers.is_stored, module.remembers) = (true, true);
        }
        Ok(())
    }

    /// Adds to the open transaction what modules have answered since the last call.
    pub fn put_answers(&self, run: &Run) -> Result<()> {
        for (id, module) in &run.modules {
            let mut module = lock(module);
            let scope = scope(run, *id, &module);
            self.store.begin(self.must_sync)?;
            module.answers.unsaved.drain(..).try_for_each(|(question, answer)| {
                self.store.put_result(&scope, &question, &answer)
            })?;
        }
        Ok(())
    }

    /// Once all that is stored has been replayed: stores the new answers, and drops those that nothing
    /// asked for. A module that was restored has not asked for all that it needs.
    pub fn settle_answers(
        &mut self,
        run: &Run,
        is_restored: impl Fn(CollectionId) -> bool,
    ) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        self.put_answers(run)?;
        for (id, module) in &run.modules {
            let mut module = lock(module);
            let scope = scope(run, *id, &module);
            self.store.remove_other_results(&run.collection(*id).name, &scope)?;
            std::mem::take(&mut module.answers.earlier)
                .keys()
                .filter(|_| !is_restored(*id))
                .try_for_each(|question| self.store.remove_result(&scope, question))?;
        }
        if run.modules.is_empty() { Ok(()) } else { self.save_notes(Vec::new()) }
    }
}

/// Forgets the answers that neither this run nor a restart can need, as a commit is about to be stored.
pub fn expire_answers(run: &Run, state: Option<&State>) -> Result<()> {
    for (id, module) in &run.modules {
        let replayable = match state {
            Some(_) if run.collection(*id).keeps_history => u64::MAX,
            Some(state) => state.head.commit + 1 - state.head.delivered,
            None => 0,
        };
        let mut module = lock(module);
        let expired = module.answers.end_commit(replayable);
        if let Some(state) = state {
            let scope = scope(run, *id, &module);
            expired.iter().try_for_each(|question| state.store.remove_result(&scope, question))?;
        }
    }
    Ok(())
}
