//! Gives the engine the stored input again.

use super::State;
use super::block::{BlockReader, Record};
use super::store::{self, Place};
use crate::error::Result;
use crate::input::chunk::{Chunk, Ending, Step};
use crate::run::Run;
use crate::spec::Kind;

pub struct Restore {
    reader: BlockReader,
    place: Place,
    documents: u64,
    /// If not, all that has been delivered is taken as one commit.
    keeps_commits: bool,
    keeps_times: bool,
}

impl Restore {
    pub fn new(run: &Run, state: &State) -> Option<Restore> {
        (state.commits() > 0).then(|| Restore {
            reader: BlockReader::default(),
            place: (0, 0),
            documents: 0,
            keeps_commits: run.pipeline.depends_on_commits(&run.selection),
            keeps_times: run.has_delay(Kind::Log),
        })
    }

    /// Adds at most one line to `chunk`. Gives what follows it, unless that is more lines.
    pub fn read_line(
        &mut self,
        run: &Run,
        state: &State,
        chunk: &mut Chunk,
    ) -> Result<Option<Step>> {
        let mark = match self.reader.next().map_err(|cause| state.damaged(cause))? {
            Some(Record::Mark(mark)) => mark,
            Some(Record::Document(line, stamp)) => {
                self.documents += 1;
                chunk.push(&[line], run.files.stored(self.documents), stamp);
                return Ok(None);
            }
            None => {
                let next = state.read_after(self.place)?;
                (self.place, self.reader) = next
                    .ok_or_else(|| store::damaged(state.folder(), "its last commit is missing"))?;
                return Ok(None);
            }
        };
        let stands_alone = self.keeps_commits
            || self.keeps_times && mark.now.is_some()
            || mark.commit >= state.head.delivered;
        Ok(stands_alone.then_some(Step::Commit(Ending {
            number: mark.commit,
            now: mark.now,
            floor: mark.floor,
            was_printed: mark.commit <= state.head.printed,
            more_is_stored: mark.commit < state.head.commit,
            is_superseded: mark.commit < state.head.delivered,
            last: false,
        })))
    }
}
