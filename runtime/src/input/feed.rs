//! Cuts the input into chunks of lines, and says where commits end.
//!
//! This is the only serial part of reading, so it looks into a line only where it must.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;

use super::Origin;
use super::file::RecordFile;
use crate::clock::{self, Clock};
use crate::error::{Error, Result};
use crate::progress::Replay;
use crate::run::Run;

/// Small enough to stay in a core's cache while it is parsed.
const CHUNK_BYTES: usize = 256 << 10;

/// Consecutive lines of one commit.
#[derive(Default)]
pub struct Chunk {
    text: Vec<u8>,
    lines: Vec<(Range<usize>, Origin)>,
    pub commit: u64,
    /// How many lines of the commit came before these.
    pub offset: u64,
}

impl Chunk {
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Each line, with its place in the commit.
    pub fn lines(&self) -> impl Iterator<Item = (u64, Origin, &[u8])> {
        (self.offset..)
            .zip(&self.lines)
            .map(|(ordinal, (range, origin))| (ordinal, *origin, &self.text[range.clone()]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, Deserialize)]
pub enum Step {
    /// The chunk has been filled.
    Chunk,
    /// A commit is whole. If `last`, nothing follows it.
    Commit {
        last: bool,
    },
    End,
}

struct Source {
    file: RecordFile,
    /// The next line, read ahead to compare its time with the other files'.
    head: Option<(Vec<u8>, Origin)>,
    /// A line without a time stays beside the one before it.
    time: Option<Clock>,
}

pub struct Feed {
    progress: Arc<Replay>,
    sources: Vec<Source>,
    is_fixture: bool,
    commits_matter: bool,
    commit_every: Option<u64>,
    end_matters: bool,
    commit: u64,
    lines_in_commit: u64,
    documents_in_commit: u64,
    /// What comes once the lines already read have been handed over.
    pending: Option<Result<Step>>,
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

impl Feed {
    pub fn open(run: &Run) -> Result<Feed> {
        let open = |(index, (path, collection)): (usize, &(std::path::PathBuf, Option<_>))| {
            let file = RecordFile::open(path, index, collection.is_none(), &run.progress)?;
            Ok(Source { file, head: None, time: None })
        };
        Ok(Feed {
            progress: run.progress.clone(),
            sources: run.files.0.iter().enumerate().map(open).collect::<Result<_>>()?,
            is_fixture: run.flags.input.fixture.is_some(),
            commits_matter: run.commits_matter,
            commit_every: run.flags.input.commit_every.filter(|_| run.commits_matter),
            end_matters: run.end_matters(),
            commit: 0,
            lines_in_commit: 0,
            documents_in_commit: 0,
            pending: None,
        })
    }

    pub fn next(&mut self, chunk: &mut Chunk) -> Result<Step> {
        chunk.text.clear();
        chunk.lines.clear();
        (chunk.commit, chunk.offset) = (self.commit, self.lines_in_commit);
        while self.pending.is_none() && chunk.text.len() < CHUNK_BYTES {
            self.pending = self.read_line(chunk).transpose();
        }
        if !chunk.lines.is_empty() {
            self.progress.count_lines(chunk.lines.len());
            return Ok(Step::Chunk);
        }
        let step = self.pending.take().unwrap_or(Ok(Step::Chunk))?;
        if let Step::Commit { last } = step {
            (self.commit, self.lines_in_commit, self.documents_in_commit) = (self.commit + 1, 0, 0);
            self.pending = last.then_some(Ok(Step::End));
        }
        Ok(step)
    }

    /// Adds a line to `chunk`. Gives what follows it, unless that is more lines.
    fn read_line(&mut self, chunk: &mut Chunk) -> Result<Option<Step>, Error> {
        let Some((range, origin)) = self.next_line(&mut chunk.text)? else {
            let always_one = self.commit == 0 && !(self.is_fixture && self.commits_matter);
            let owed = self.lines_in_commit > 0 || always_one || self.end_matters;
            return Ok(Some(if owed { Step::Commit { last: true } } else { Step::End }));
        };
        let line = &chunk.text[range.clone()];
        let ends_commit = if self.is_fixture
            && line[0] == b'{'
            && let Ok(CommitLine { commit }) = serde_json::from_slice(line)
        {
            commit && self.commits_matter
        } else {
            let counts =
                self.commit_every.is_some() && !(mentions(line, "\"ack\"") && meta(line).ack);
            chunk.lines.push((range, origin));
            self.lines_in_commit += 1;
            self.documents_in_commit += u64::from(counts);
            self.commit_every == Some(self.documents_in_commit)
        };
        if !ends_commit {
            return Ok(None);
        }
        let mut last = true;
        for source in &mut self.sources {
            last &= source.head.is_none() && source.file.is_finished()?;
        }
        Ok(Some(Step::Commit { last }))
    }

    /// The earliest of the files' next lines. Lines without a time come first, in file order.
    fn next_line(&mut self, text: &mut Vec<u8>) -> Result<Option<(Range<usize>, Origin)>> {
        if let [Source { file, head: None, .. }] = &mut self.sources[..] {
            return file.next(text);
        }
        let mut index = 0;
        while let Some(source) = self.sources.get_mut(index) {
            if source.head.is_none() {
                let mut line = Vec::new();
                let Some((range, origin)) = source.file.next(&mut line)? else {
                    self.sources.remove(index);
                    continue;
                };
                line.truncate(range.end);
                line.drain(..range.start);
                if mentions(&line, "\"uuid\"") {
                    source.time = clock::of_uuid(meta(&line).uuid.as_bytes()).or(source.time);
                }
                source.head = Some((line, origin));
            }
            index += 1;
        }
        let earliest = self.sources.iter_mut().min_by_key(|source| source.time);
        Ok(earliest.and_then(|source| source.head.take()).map(|(line, origin)| {
            text.extend_from_slice(&line);
            (text.len() - line.len()..text.len(), origin)
        }))
    }
}
