//! Reads the input files as one sequence of lines, and says where commits end.
//!
//! This is the only serial part of reading, so it looks into a line only where it must.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::file::RecordFile;
use super::ranges::Ranges;
use crate::error::Result;
use crate::input::chunk::{Chunk, Ending, Step};
use crate::input::origin::Origin;
use crate::run::Run;
use crate::semantics::clock::{self, Clock, Stamp};
use crate::state::{Note, Prefix, State};

struct Source {
    file: RecordFile,
    /// The next line, read ahead to compare its time with the other files'.
    head: Option<(Vec<u8>, Origin)>,
    /// A line without a time stays beside the one before it.
    time: Option<Clock>,
}

pub struct MergedFiles {
    run: Arc<Run>,
    sources: Vec<Source>,
    /// With a state, what has been read of each file that is not a pipe.
    prefixes: Vec<Option<Prefix>>,
    /// The lines that end a file, and are not whole JSON values.
    unfinished: Vec<Origin>,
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
        let (mut sources, mut prefixes, mut text) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (path, collection)) in run.files.given.iter().enumerate() {
            let open = |progress| RecordFile::open(path, index, collection.is_none(), progress);
            let mut file = open(Some(&run.progress))?;
            let mut prefix = None;
            if let Some(state) = state.filter(|_| !crate::input::origin::is_pipe(path)) {
                let (mut ahead, name) =
                    (open(None)?, collection.map(|id| run.collection(id).name.clone()));
                // A fault in the file is reported when the run itself gets there.
                let committed = Prefix::committed(run, state, index, name, |prefix| {
                    text.clear();
                    ahead
                        .next(&mut text)
                        .ok()
                        .flatten()
                        .map(|(range, _)| prefix.add(&text[range]))
                        .is_some()
                });
                for _ in 0..committed.records {
                    text.clear();
                    file.next(&mut text)?;
                }
                prefix = Some(committed);
            }
            sources.push(Source { file, head: None, time: None });
            prefixes.push(prefix);
        }
        let commit_every = run.flags.input.commit_every.filter(|_| run.commits_matter);
        // Otherwise each line has to be looked at in turn, or every process has to cut the same chunks.
        if let ([only], None, None, None) =
            (&mut sources[..], state, commit_every, &run.flags.cluster.hosts)
        {
            only.file.read_by_ranges(&run.files.given[0].0, &run.progress);
        }
        Ok(MergedFiles {
            run: run.clone(),
            sources,
            prefixes,
            unfinished: Vec::new(),
            is_fixture: run.flags.input.fixture.is_some(),
            commit_every,
            commit: 0,
            lines_in_commit: 0,
            documents_in_commit: 0,
        })
    }

    pub fn ranges(&self) -> Option<Arc<Ranges>> {
        self.sources.first()?.file.ranges()
    }

    /// Adds at most one line to `chunk`, unless the file is read by ranges. Gives what follows, unless
    /// that is more lines.
    #[inline]
    pub fn read_line(&mut self, chunk: &mut Chunk) -> Result<Option<Step>> {
        if let [only] = &mut self.sources[..]
            && let count @ 1.. = only.file.move_documents(chunk)?
        {
            self.lines_in_commit += count;
            return Ok(None);
        }
        let Some((range, origin)) = self.next_line(&mut chunk.text)? else {
            let always_one = self.commit == 0
                && !(self.is_fixture && self.run.commits_matter)
                && self.run.flags.live.state.is_none();
            let owed = self.lines_in_commit > 0 || always_one || self.run.end_matters();
            return Ok(Some(if owed { self.end_commit(true) } else { Step::End }));
        };
        let line = &chunk.text[range.clone()];
        // The file may still be growing, and must be known again once that line is whole.
        if let Some(prefix) = &mut self.prefixes[origin.file()]
            && !self.unfinished.contains(&origin)
        {
            prefix.add(line);
        }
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
            last &= source.head.is_none() && source.file.is_finished()?;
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
        self.prefixes.iter_mut().flatten().filter_map(Prefix::note).collect()
    }

    /// The earliest of the files' next lines. Lines without a time come first, in file order.
    fn next_line(&mut self, text: &mut Vec<u8>) -> Result<Option<(Range<usize>, Origin)>> {
        let resumes = self.run.flags.live.state.is_some();
        let mut next = |file: &mut RecordFile, text: &mut Vec<u8>| {
            let record = file.next(text)?;
            if let Some((range, origin)) = &record
                && resumes
                && file.is_finished()?
                && serde_json::from_slice::<IgnoredAny>(&text[range.clone()]).is_err()
            {
                self.unfinished.push(*origin);
            }
            Ok::<_, crate::error::Error>(record)
        };
        if let [Source { file, head: None, .. }] = &mut self.sources[..] {
            return next(file, text);
        }
        let mut index = 0;
        while let Some(source) = self.sources.get_mut(index) {
            if source.head.is_none() {
                let mut line = Vec::new();
                let Some((range, origin)) = next(&mut source.file, &mut line)? else {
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
