//! Gives the engine the stored input again.

use std::collections::BTreeSet;

use super::State;
use super::block::{BlockReader, Mark, Record, collection_of};
use super::store::{self, BlockId};
use crate::error::Result;
use crate::input::chunk::{Chunk, Ending, Step};
use crate::run::Run;
use crate::spec::Kind;

pub struct Restore {
    reader: BlockReader,
    block: BlockId,
    documents: u64,
    /// False if all the commits that have been delivered can be replayed as one.
    keeps_commits: bool,
    keeps_times: bool,
    /// Until it is reached: the checkpoint's commit, and the sources that it does not restore.
    checkpoint: Option<(Mark, BTreeSet<String>)>,
}

impl Restore {
    pub fn new(run: &Run, state: &State) -> Option<Restore> {
        (state.commits() > 0).then(|| Restore {
            reader: BlockReader::default(),
            block: (0, 0),
            documents: 0,
            keeps_commits: run.pipeline.depends_on_commits(&run.selection),
            keeps_times: run.has_delay(Kind::Log),
            checkpoint: None,
        })
    }

    /// Up to the checkpoint of `state`, gives only the documents of the `computed` sources.
    pub fn resume(&mut self, state: &State, computed: BTreeSet<String>) {
        let Some(record) = &state.checkpoints.current else { return };
        if computed.is_empty() {
            (self.block, self.reader) =
                ((record.commit, u32::MAX), BlockReader::after(record.commit));
        }
        let mark = Mark { commit: record.commit, now: None, floor: record.floor };
        self.checkpoint = Some((mark, computed));
    }

    /// Adds at most one line to `chunk`. Returns the step that follows, or `None` if more lines do.
    pub fn read_line(
        &mut self,
        run: &Run,
        state: &State,
        chunk: &mut Chunk,
    ) -> Result<Option<Step>> {
        let record = match &self.checkpoint {
            Some((mark, computed)) if computed.is_empty() => Some(Record::Mark(*mark)),
            _ => self.reader.next().map_err(|cause| state.damaged(cause))?,
        };
        let mark = match record {
            Some(Record::Mark(mark)) => mark,
            Some(Record::Document(line, stamp, place)) => {
                self.documents += 1;
                if self.checkpoint.as_ref().is_none_or(|(_, computed)| {
                    collection_of(line).is_some_and(|name| computed.contains(&name))
                }) {
                    chunk.push(&[line], run.files.stored(self.documents), stamp);
                    chunk.stored_places.push(place);
                }
                return Ok(None);
            }
            None => {
                let missing = || store::damaged(state.folder(), "its last commit is missing");
                self.block = state.read_after(self.block, &mut self.reader)?.ok_or_else(missing)?;
                return Ok(None);
            }
        };
        let is_checkpoint = self.checkpoint.take_if(|(own, _)| own.commit <= mark.commit).is_some();
        let stands_alone = is_checkpoint
            || self.keeps_commits
            || self.keeps_times && mark.now.is_some()
            || mark.commit >= state.head.delivered && self.checkpoint.is_none();
        Ok(stands_alone.then_some(Step::Commit(Ending {
            number: mark.commit,
            now: mark.now,
            floor: mark.floor,
            was_printed: mark.commit <= state.head.printed,
            more_is_stored: mark.commit < state.head.commit,
            is_superseded: mark.commit < state.head.delivered,
            is_checkpoint,
            last: false,
        })))
    }
}
