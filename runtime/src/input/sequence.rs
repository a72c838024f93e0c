//! Reads what one `--input` or `--fixture` names: a file, or a folder's files in turn.
//!
//! The lines of a folder count on from file to file, so that an origin needs no more than the flags.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::blocks::{ReadAhead, Record};
use super::chunk::Chunk;
use super::formats::{Source, Typing, debezium};
use super::origin::{Origin, is_pipe, name, paths_in};
use super::records::Records;
use crate::error::{Result, counted};
use crate::run::Run;
use crate::run::flags::InputFormat;
use crate::state::{KnownFiles, Note, Prefix};

/// How the files of a run are to be read.
#[derive(Default)]
pub struct Reading {
    pub helpers: Arc<ReadAhead>,
    /// Whole blocks can go to the engine, since nothing has to look at each line in turn.
    pub moves_blocks: bool,
    /// What a state has of files, if their starts are to be passed over.
    pub known: Option<KnownFiles>,
}

pub struct Sequence {
    run: Arc<Run>,
    reading: Arc<Reading>,
    typing: Option<Arc<Typing>>,
    paths: std::vec::IntoIter<PathBuf>,
    path: PathBuf,
    records: Option<Records>,
    /// What comes just before the first line of that file.
    start: Origin,
    /// With a state, what has been read of it, and of the files that have ended since the last commit.
    prefix: Option<Prefix>,
    ended: Vec<Prefix>,
    /// The digest of the last record, until that is taken.
    untaken: Option<Option<u64>>,
    opened: usize,
    /// How many files of a folder the state has had before.
    repeated: usize,
    has_record: bool,
    /// The first file that may have been cut short, with the sign of that.
    pub doubt: Option<(String, &'static str)>,
}

impl Sequence {
    pub fn open(run: &Arc<Run>, index: usize, reading: &Arc<Reading>) -> Result<Sequence> {
        let (input, collection) = &run.files.given[index];
        let paths = if collection.is_some() { paths_in(input)? } else { vec![input.clone()] };
        let sizes = paths.iter().filter(|path| !is_pipe(path)).flat_map(|path| path.metadata());
        sizes.for_each(|file| run.progress.expect(file.len()));
        let mut sequence = Sequence {
            typing: collection.map(|id| Typing::of(run.collection(id)).into()),
            run: run.clone(),
            reading: reading.clone(),
            paths: paths.into_iter(),
            path: PathBuf::new(),
            records: None,
            start: Origin::new(index, 0),
            prefix: None,
            ended: Vec::new(),
            untaken: None,
            opened: 0,
            repeated: 0,
            has_record: false,
            doubt: None,
        };
        sequence.open_next().map(|()| sequence)
    }

    fn input(&self) -> &Path {
        &self.run.files.given[self.start.file()].0
    }

    /// Opens the current file. Its bytes show in the progress bar only if `counts` is set.
    fn open_records(&self, counts: bool) -> Result<Records> {
        let (run, flags) = (&self.run, &self.run.flags.input);
        let source = self.typing.as_ref().map(|typing| {
            let mut source = Source::new(
                (self.input(), &self.path),
                typing.clone(),
                &flags.files,
                &run.warnings,
            );
            source.is_streaming = is_pipe(&self.path) && flags.commit_every.is_some();
            (flags.files.format_of(&typing.collection, &self.path), source)
        });
        Records::open(&self.path, source, &run.connectors, counts.then_some(&*run.progress))
    }

    fn open_next(&mut self) -> Result<()> {
        if let Some(records) = self.records.take() {
            self.start = self.start.after(records.next_line());
            let sign = match records {
                Records::Json(file) if !self.has_record && !file.has_array => Some("is empty"),
                Records::Converted(blocks, _) if blocks.is_open_ended() => {
                    Some("does not end with a line break")
                }
                _ => None,
            };
            self.doubt = self.doubt.take().or(sign.map(|sign| (name(&self.path), sign)));
        }
        self.ended.extend(self.prefix.take());
        let Some(path) = self.paths.next() else {
            if let count @ 1.. = std::mem::take(&mut self.repeated) {
                self.run.remark(format_args!(
                    "note: skipped what the state already has of {} in `{}`; --no-resume takes every line",
                    counted(count, "file"),
                    name(self.input())
                ));
            }
            return Ok(());
        };
        (self.path, self.opened, self.has_record) = (path, self.opened + 1, false);
        self.run.files.begin_part(self.start, name(&self.path));
        let mut records = self.open_records(true)?;
        let reading = self.reading.clone();
        if let Some(known) = reading.known.as_ref().filter(|_| !is_pipe(&self.path)) {
            self.pass_committed(known, &mut records)?;
        }
        self.check_for_debezium();
        records.share(
            &self.path,
            &reading.helpers,
            reading.moves_blocks.then_some(&*self.run.progress),
        );
        self.records = Some(records);
        Ok(())
    }

    fn pass_committed(&mut self, known: &KnownFiles, records: &mut Records) -> Result<()> {
        let (mut ahead, mut text) = (self.open_records(false)?, Vec::new());
        let collection = self.typing.as_ref().map(|typing| typing.collection.clone());
        let number = (self.start.file(), self.opened);
        // A fault in the file is reported when the run itself gets there.
        let (prefix, remarks) = known.committed(collection, name(&self.path), number, |prefix| {
            text.clear();
            let record = ahead.next(&mut text).ok().flatten();
            record.map(|Record { range, digest, .. }| prefix.add(&text[range], digest)).is_some()
        });
        for _ in 0..prefix.records {
            text.clear();
            records.next(&mut text)?;
        }
        match remarks.skipped {
            Some(_) if remarks.is_same_name && self.input() != self.path => self.repeated += 1,
            note => note.into_iter().for_each(|note| self.run.remark(note)),
        }
        remarks.rewritten.into_iter().for_each(|warning| self.run.remark(warning));
        self.prefix = Some(prefix);
        Ok(())
    }

    /// Warns of Debezium's events if the schema would take them for rows. If not, they are refused.
    fn check_for_debezium(&self) {
        let flags = &self.run.flags.input.files;
        let Some(id) = self.run.files.collection(self.start) else { return };
        let (source, mut text) = (self.run.collection(id), Vec::new());
        if is_pipe(&self.path)
            || flags.names_format(&source.name)
            || flags.format_of(&source.name, &self.path) != InputFormat::Json
        {
            return;
        }
        let first = self.open_records(false).and_then(|mut records| records.next(&mut text));
        let first =
            first.ok().flatten().and_then(|first| crate::json::parse(&text[first.range]).ok());
        let is_declared = |name: &&str| source.shape().properties.contains_key(*name);
        if let Some(mut event) = first.filter(debezium::is_event)
            && !["__deleted", "after", "payload"].iter().any(is_declared)
            && source.admit(&mut event).is_ok()
        {
            self.run.warnings.add(format!(
                "`{}` seems to hold Debezium's events, but is read as plain JSON\n  help: {}",
                name(self.input()),
                debezium::FLAG
            ));
        }
    }

    /// Appends the next record to `text`. It counts as read once it has been [taken](Sequence::take).
    #[inline]
    pub fn next(&mut self, text: &mut Vec<u8>) -> Result<Option<(Range<usize>, Origin)>> {
        while let Some(records) = &mut self.records {
            let Some(record) = records.next(text)? else {
                self.open_next()?;
                continue;
            };
            self.has_record = true;
            // The file may still be growing, and must be known again once its last line is whole.
            let is_unfinished = self.prefix.is_some()
                && matches!(records, Records::Json(_))
                && records.is_finished()?
                && serde_json::from_slice::<IgnoredAny>(&text[record.range.clone()]).is_err();
            self.untaken = (!is_unfinished).then_some(record.digest);
            return Ok(Some((record.range, self.start.after(record.line))));
        }
        Ok(None)
    }

    /// Notes that the last record, which is `line`, is a part of the commit in hand.
    #[inline]
    pub fn take(&mut self, line: &[u8]) {
        if let Some((prefix, digest)) = self.prefix.as_mut().zip(self.untaken.take()) {
            prefix.add(line, digest);
        }
    }

    /// Moves to `chunk` some lines that are known to be documents, and gives how many.
    #[inline]
    pub fn move_documents(&mut self, chunk: &mut Chunk) -> Result<usize> {
        let records = self.records.as_mut().filter(|_| self.reading.moves_blocks);
        match records.map(Records::blocks).transpose()?.flatten() {
            Some(blocks) => blocks.move_documents(chunk, self.start, self.typing.is_none()),
            None => Ok(0),
        }
    }

    /// Whether the next record would have to be converted first, which is work for another worker.
    #[inline]
    pub fn is_between_blocks(&self) -> bool {
        matches!(&self.records, Some(Records::Converted(blocks, true)) if blocks.is_between_blocks())
    }

    /// Whether no record is left, as far as can be told without waiting.
    pub fn is_finished(&mut self) -> Result<bool> {
        while self.records.as_mut().map(Records::is_finished).transpose()? == Some(true) {
            self.open_next()?;
        }
        Ok(self.records.is_none())
    }

    /// What to store with a commit, so that its lines are not read again.
    pub fn notes(&mut self) -> impl Iterator<Item = (Note, String, Value)> {
        let ended = self.ended.drain(..).filter_map(|mut prefix| prefix.note());
        ended.chain(self.prefix.as_mut().and_then(Prefix::note))
    }
}
