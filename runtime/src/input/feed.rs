//! The whole input of a run, in chunks: what the state holds, and then the files or the captures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tempfile::TempDir;

use crate::error::{Error, Result, tell};
use crate::input::blocks::ReadAhead;
use crate::input::chunk::{CHUNK_BYTES, Chunk, Ending, Step};
use crate::input::live::{Capturer, Intake};
use crate::input::{Discards, MergedFiles};
use crate::run::Run;
use crate::run::mutex::lock;
use crate::state::{Differences, Draft, Restore, State, expire_answers};

/// Where new input comes from.
enum Fresh {
    Files(MergedFiles),
    /// With `--replace`, how the files differ from the state.
    Differences(Differences),
    /// Captures that have not connected yet. They wait until the state is known to be usable.
    Waiting(Vec<(String, Box<dyn Capturer>)>),
    Captures(Box<Intake>),
    Closed,
}

pub struct Feed {
    run: Arc<Run>,
    state: Option<State>,
    /// A live run needs a state, even if it is not to be kept.
    scratch: Option<TempDir>,
    /// For `flowc verify`, a state that holds only what modules have answered.
    shared_answers: Option<State>,
    restore: Option<Restore>,
    fresh: Fresh,
    /// For each collection, whether a checkpoint has restored it.
    is_restored: Vec<bool>,
    lines_in_commit: u64,
    /// How many lines have been read from each file.
    lines_of_files: Vec<u64>,
    /// What comes once the lines already read have been handed over.
    pending: Option<Result<Step>>,
    /// The last commit to have ended, and how many lines it had unless it came from the state.
    ended: (Ending, Option<u64>),
}

impl Feed {
    /// Opens the input. `fingerprint` identifies the run's binary, and is `None` for the
    /// interpreter.
    pub fn open(run: &Arc<Run>, fingerprint: Option<&str>) -> Result<Feed> {
        let flags = &run.flags.live;
        let capturers = flags.live.then(|| Intake::check(run)).transpose()?;
        let scratch =
            (flags.live && flags.state.is_none()).then(|| TempDir::with_prefix("flowc-state-"));
        let scratch =
            scratch.transpose().map_err(|cause| Error::io("make a temporary state", &cause))?;
        let folder = flags.state.as_deref().or(scratch.as_ref().map(TempDir::path));
        let state = folder.map(|folder| State::open(folder, run, fingerprint)).transpose()?;
        let shared_answers = flags
            .answers
            .as_deref()
            .filter(|_| !run.modules.is_empty())
            .map(|folder| State::open(folder, run, None))
            .transpose()?;
        state
            .iter()
            .filter(|_| scratch.is_none())
            .chain(&shared_answers)
            .try_for_each(|state| state.load_answers(run))?;
        let fresh = match (capturers, &state) {
            (Some(capturers), _) => Fresh::Waiting(capturers),
            (None, Some(state)) if flags.replace => {
                Fresh::Differences(Differences::find(run, state)?)
            }
            (None, _) => Fresh::Files(MergedFiles::open(run, state.as_ref())?),
        };
        Ok(Feed {
            shared_answers,
            run: run.clone(),
            restore: state.as_ref().and_then(|state| Restore::new(run, state)),
            fresh,
            state,
            scratch,
            is_restored: vec![false; run.pipeline.collections.len()],
            lines_in_commit: 0,
            lines_of_files: vec![0; run.files.given.len()],
            pending: None,
            ended: Default::default(),
        })
    }

    /// The files that the workers can read ahead.
    pub fn helpers(&self) -> Arc<ReadAhead> {
        if let Fresh::Files(files) = &self.fresh { files.helpers.clone() } else { Arc::default() }
    }

    pub fn next(&mut self, chunk: &mut Chunk) -> Result<Step> {
        chunk.text.clear();
        chunk.lines.clear();
        chunk.stored_places.clear();
        (chunk.commit, chunk.offset) = (self.ended.0.number, self.lines_in_commit);
        while self.pending.is_none() && chunk.text.len() < CHUNK_BYTES {
            self.pending = self.read_line(chunk).transpose();
        }
        self.pending.take_if(|step| *step == Ok(Step::Chunk));
        if !chunk.lines.is_empty() {
            self.lines_in_commit += chunk.lines.len() as u64;
            self.run.progress.count_lines(chunk.lines.len());
            for (_, origin, _) in &chunk.lines {
                self.lines_of_files
                    .get_mut(origin.file())
                    .into_iter()
                    .for_each(|count| *count += 1);
            }
            return Ok(Step::Chunk);
        }
        match self.pending.take().unwrap_or(Ok(Step::Chunk))? {
            Step::Commit(ending) => Ok(Step::Commit(self.end_commit(ending))),
            other => Ok(other),
        }
    }

    #[inline]
    fn read_line(&mut self, chunk: &mut Chunk) -> Result<Option<Step>> {
        let before = chunk.lines.len();
        let step = match (&mut self.restore, &mut self.fresh, &mut self.state) {
            (Some(restore), _, Some(state)) => return restore.read_line(&self.run, state, chunk),
            (_, Fresh::Files(files), _) => files.read_line(chunk),
            (_, Fresh::Differences(differences), _) => differences.read_line(&self.run, chunk),
            (_, Fresh::Captures(intake), Some(state)) => intake.read_line(chunk, state),
            (_, Fresh::Waiting(capturers), Some(state)) => {
                self.fresh = Fresh::Captures(Box::new(Intake::start(
                    &self.run,
                    std::mem::take(capturers),
                    state,
                )));
                Ok(None)
            }
            _ => Ok(Some(Step::End)),
        };
        if let (Some(state), Some((range, origin, stamp))) =
            (&mut self.state, chunk.lines.get(before))
        {
            state.append(&self.run, *origin, &chunk.text[range.clone()], *stamp)?;
        }
        step
    }

    fn end_commit(&mut self, mut ending: Ending) -> Ending {
        let (previous, lines) = (self.ended.0, std::mem::take(&mut self.lines_in_commit));
        let is_fresh = self.restore.is_none();
        if is_fresh {
            ending.number = previous.number + 1;
        }
        ending.floor = ending.floor.max(previous.floor);
        self.restore.take_if(|_| !ending.more_is_stored);
        self.pending = ending.last.then_some(Ok(Step::End));
        self.ended = (ending, is_fresh.then_some(lines));
        ending
    }

    /// Stores the commit that has just ended, in which the engine has found no fault.
    pub fn accept(&mut self, discards: &mut Discards) -> Result<()> {
        if self.ended.0.is_checkpoint {
            // Dumping shows only some of what a restored derivation has set aside.
            lock(&self.run.rejections).retain(|rejection, _| {
                self.run.pipeline.find(&rejection.derivation).is_none_or(|id| !self.is_restored[id])
            });
        }
        if !self.ended.0.more_is_stored {
            discards.write_rejections(&self.run, self.ended.1.is_none())?;
        }
        let rejected = discards.take_recent();
        let (ending, Some(lines)) = self.ended else {
            return self.accept_stored();
        };
        self.run.watch.check()?;
        self.state
            .iter()
            .chain(&self.shared_answers)
            .try_for_each(|state| state.put_answers(&self.run))?;
        match &mut self.shared_answers {
            Some(shared) => shared.save_notes(Vec::new())?,
            None => expire_answers(&self.run, self.state.as_ref())?,
        }
        if let Some(state) = &mut self.state {
            let seal = |notes| state.seal(&self.run, &ending, rejected, notes);
            match &mut self.fresh {
                Fresh::Files(files) => seal(files.notes())?,
                Fresh::Differences(_) => seal(Vec::new())?,
                Fresh::Captures(intake) => intake.store(seal)?,
                Fresh::Waiting(_) | Fresh::Closed => {}
            }
        }
        let mut tally = self.run.watch.tally();
        (tally.events, tally.commits) = (tally.events + lines, tally.commits + 1);
        Ok(())
    }

    fn accept_stored(&mut self) -> Result<()> {
        let (run, (ending, _)) = (&self.run, self.ended);
        let Some(state) = &mut self.state else { return Ok(()) };
        run.watch.lasting_documents.store(0, Relaxed);
        if run.flags.output.changes && !ending.was_printed {
            state.save_progress(run, false)?;
        }
        match ending.more_is_stored {
            true => Ok(()),
            false => state.settle_answers(run, |id| self.is_restored[id]),
        }
    }

    /// The state, if it outlasts the run.
    pub fn state(&mut self) -> Option<&mut State> {
        self.state.as_mut().filter(|_| self.scratch.is_none())
    }

    /// Starts from the state's checkpoint, but for the collections that are `computed` again.
    pub fn resume(&mut self, computed: &[bool]) {
        let Some((restore, state)) = self.restore.as_mut().zip(self.state.as_mut()) else { return };
        let computed_again =
            || self.run.needed().filter(|(id, _)| computed[*id]).map(|(_, each)| each);
        if computed_again().next().is_some() {
            state.outgrow_checkpoint();
        }
        let sources = computed_again().filter(|each| each.derivation.is_none());
        restore.resume(state, sources.map(|source| source.name.clone()).collect());
        self.is_restored = computed.iter().map(|is_computed| !is_computed).collect();
    }

    /// Whether to save the operators' state, now that the last commit has been published.
    pub fn is_checkpoint_due(&self, is_last: bool) -> bool {
        self.state
            .as_ref()
            .is_some_and(|state| state.is_checkpoint_due(self.ended.0.number, is_last))
    }

    pub fn begin_checkpoint(&mut self, draft: Draft) -> Result<()> {
        let state = self.state.as_mut();
        state.map_or(Ok(()), |state| state.begin_checkpoint(&self.run, draft, self.ended.0))
    }

    pub fn lines_of_files(&self) -> &[u64] {
        &self.lines_of_files
    }

    /// Notes that its output has been written, and handed to the destinations.
    pub fn published(&mut self) -> Result<()> {
        self.run.watch.tally().published = self.ended.0.number;
        let Some(state) = self.state.as_mut().filter(|_| self.ended.1.is_some()) else {
            return Ok(());
        };
        if self.run.flags.output.changes {
            state.save_progress(&self.run, false)?;
        }
        state.tidy(&self.run)
    }

    /// Ends a run that has gone well.
    pub fn finish(&mut self) -> Result<()> {
        if let Fresh::Differences(differences) = &self.fresh {
            differences.summary.iter().for_each(|line| self.run.remark(line));
        }
        self.close_input();
        if self.run.flags.live.read_only {
            tell(format_args!("as of commit {}", self.ended.0.number));
        }
        let finished = self.state.as_mut().map_or(Ok(()), |state| state.finish(&self.run));
        self.close();
        finished
    }

    fn close_input(&mut self) {
        match std::mem::replace(&mut self.fresh, Fresh::Closed) {
            Fresh::Captures(intake) => intake.close(),
            Fresh::Differences(differences) => self.lines_of_files = differences.lines_of_files,
            _ => {}
        }
    }

    /// Forgets the commit in hand, and lets go of the state.
    pub fn close(&mut self) {
        self.close_input();
        (self.state, self.scratch, self.shared_answers) = (None, None, None);
    }
}
