//! Reads the input files as one sequence of lines, and says where commits end.
//!
//! This is the only serial part of reading, so it looks into a line only where it must.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;

use super::blocks::ReadAhead;
use super::sequence::{Reading, Sequence};
use crate::error::Result;
use crate::input::chunk::{Chunk, Ending, Step};
use crate::input::origin::Origin;
use crate::run::Run;
use crate::semantics::clock::{self, Clock, Stamp};
use crate::state::{KnownFiles, Note, State};

struct Source {
    files: Sequence,
    /// The next line, read ahead to compare its time with the other files'.
    head: Option<(Vec<u8>, Origin)>,
    /// A line without a time stays beside the one before it.
    time: Option<Clock>,
}

pub struct MergedFiles {
    run: Arc<Run>,
    sources: Vec<Source>,
    pub helpers: Arc<ReadAhead>,
    is_fixture: bool,
    commit_every: Option<u64>,
    commit: u64,
    lines_in_commit: u64,
    documents_in_commit: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CommitLine {
    commit: bool,
}

#[derive(Default, Deserialize)]
struct Envelope {
    #[serde(rename = "_meta")]
    meta: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Meta {
    uuid: String,
    ack: bool,
}

fn meta(line: &[u8]) -> Meta {
    serde_json::from_slice::<Envelope>(line).unwrap_or_default().meta
}

fn mentions(line: &[u8], word: &str) -> bool {
    memchr::memmem::find(line, word.as_bytes()).is_some()
}

impl MergedFiles {
    /// Passes over what `state` already has.
    pub fn open(run: &Arc<Run>, state: Option<&State>) -> Result<MergedFiles> {
        let commit_every = run.flags.input.commit_every.filter(|_| run.commits_matter);
        let reading = Arc::new(Reading {
            helpers: Arc::default(),
            // Otherwise each line has to be looked at in turn, or every process has to cut the same chunks.
            moves_blocks: matches!(
                (run.files.given.len(), state, commit_every, &run.flags.cluster.hosts),
                (1, None, None, None)
            ),
            known: state.map(|state| KnownFiles::new(state, run.flags.live.no_resume)),
        });
        let source = |index| {
            Ok(Source { files: Sequence::open(run, index, &reading)?, head: None, time: None })
        };
        Ok(MergedFiles {
            run: run.clone(),
            sources: (0..run.files.given.len()).map(source).collect::<Result<_>>()?,
            helpers: reading.helpers.clone(),
            is_fixture: run.flags.input.fixture.is_some(),
            commit_every,
            commit: 0,
            lines_in_commit: 0,
            documents_in_commit: 0,
        })
    }

    /// Adds at most one line to `chunk`, or one block's lines. Returns the step that follows, or
    /// `None` if more lines do.
    #[inline]
    pub fn read_line(&mut self, chunk: &mut Chunk) -> Result<Option<Step>> {
        if let [only] = &mut self.sources[..] {
            if only.files.is_between_blocks() && !chunk.lines.is_empty() {
                return Ok(Some(Step::Chunk));
            } else if let count @ 1.. = only.files.move_documents(chunk)? {
                self.lines_in_commit += count as u64;
                return Ok(None);
            }
        }
        let Some((range, origin)) = self.next_line(&mut chunk.text)? else {
            let always_one = self.commit == 0
                && !(self.is_fixture && self.run.commits_matter)
                && self.run.flags.live.state.is_none();
            let owed = self.lines_in_commit > 0 || always_one || self.run.end_matters();
            return Ok(Some(if owed { self.end_commit(true) } else { Step::End }));
        };
        let line = &chunk.text[range.clone()];
        self.sources[origin.file()].files.take(line);
        let ends_commit = if self.is_fixture
            && line[0] == b'{'
            && let Ok(CommitLine { commit }) = serde_json::from_slice(line)
        {
            commit && self.run.commits_matter
        } else {
            let counts =
                self.commit_every.is_some() && !(mentions(line, "\"ack\"") && meta(line).ack);
            chunk.lines.push((range, origin, Stamp::Own));
            self.lines_in_commit += 1;
            self.documents_in_commit += u64::from(counts);
            self.commit_every == Some(self.documents_in_commit)
        };
        if !ends_commit {
            return Ok(None);
        }
        let mut last = true;
        for source in &mut self.sources {
            last &= source.head.is_none() && source.files.is_finished()?;
        }
        Ok(Some(self.end_commit(last)))
    }

    fn end_commit(&mut self, last: bool) -> Step {
        let flags = &self.run.flags.input;
        let waits = flags.waits.iter().filter(|(after, _)| *after == self.commit);
        let now = waits.map(|(_, until)| *until).max().max(flags.now.filter(|_| last));
        (self.commit, self.lines_in_commit, self.documents_in_commit) = (self.commit + 1, 0, 0);
        Step::Commit(Ending { last, now, floor: flags.now, ..Ending::default() })
    }

    /// What to store with a commit, so that its lines are not read again.
    pub fn notes(&mut self) -> Vec<(Note, String, serde_json::Value)> {
        self.sources.iter_mut().flat_map(|source| source.files.notes()).collect()
    }

    /// The earliest of the files' next lines. Lines without a time come first, in file order.
    fn next_line(&mut self, text: &mut Vec<u8>) -> Result<Option<(Range<usize>, Origin)>> {
        if let [only] = &mut self.sources[..] {
            return only.files.next(text);
        }
        for source in self.sources.iter_mut().filter(|source| source.head.is_none()) {
            let mut line = Vec::new();
            let Some((range, origin)) = source.files.next(&mut line)? else { continue };
            line.truncate(range.end);
            line.drain(..range.start);
            if mentions(&line, "\"uuid\"") {
                source.time = clock::of_uuid(meta(&line).uuid.as_bytes()).or(source.time);
            }
            source.head = Some((line, origin));
        }
        let waiting = self.sources.iter_mut().filter(|source| source.head.is_some());
        let earliest = waiting.min_by_key(|source| source.time);
        Ok(earliest.and_then(|source| source.head.take()).map(|(line, origin)| {
            text.extend_from_slice(&line);
            (text.len() - line.len()..text.len(), origin)
        }))
    }
}
