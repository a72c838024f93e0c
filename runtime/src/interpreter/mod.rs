//! The reference engine: the lambdas' own text, on real SQLite, by the definition.
//!
//! It never sees the compiler's plan, which is what makes comparing with it worth something. It
//! recomputes a table derivation from nothing whenever a result is due.

mod backfill;
mod contents;
mod log_results;
mod source;

use std::rc::Rc;

use serde_json::Value;

use contents::Contents;
use log_results::LogResults;
use source::Source;

use crate::change::Refusal;
use crate::error::{Error, Result, counted};
use crate::flags::RunFlags;
use crate::input::{Chunk, Discards, Feed, Parsed, Step, parse_line};
use crate::log::LogDerivation;
use crate::output::{Output, Stream, lock};
use crate::run::Run;
pub use crate::run::{Model, Skipped};
use crate::spec::{CollectionId, Kind, Pipeline};

/// Runs `pipeline`, writing to `standard` whatever is meant for standard output.
pub fn interpret(pipeline: Pipeline, flags: RunFlags, standard: Stream) -> Result<()> {
    interpret_as(pipeline, flags, Model::default(), standard).map(drop)
}

/// As [`interpret`], by the rules of `model`. Gives the documents that it skipped.
pub fn interpret_as(
    pipeline: Pipeline,
    flags: RunFlags,
    model: Model,
    standard: Stream,
) -> Result<Vec<Skipped>> {
    let mut run = Run { model, ..Run::new(pipeline, flags)? };
    run.commits_matter |= model.previews;
    let mut feed = Feed::open(&run)?;
    let mut discards = Discards::open(&run)?;
    let output = Output::open(&run, standard)?;
    let mut interpreter = Interpreter::new(&run)?;
    let commits_shape_results = run.pipeline.depends_on_commits(&run.selection);

    let mut chunk = Chunk::default();
    // A bad line outranks a failing lambda, so the rest of the commit is still read.
    let mut lambdas = Ok(());
    loop {
        match feed.next(&mut chunk)? {
            Step::Chunk => {
                interpreter.read(&chunk, &mut discards)?;
                if !commits_shape_results {
                    lambdas = lambdas.and_then(|()| interpreter.advance(None));
                    interpreter.contents.iter_mut().for_each(Contents::end_step);
                    interpreter.show_published(&output)?;
                }
            }
            Step::Commit { last } => {
                lambdas.clone()?;
                interpreter.advance(Some(CommitEnd { commit: chunk.commit, last }))?;
                interpreter.show_published(&output)?;
                if run.flags.output.changes {
                    interpreter.write(&output)?;
                } else if model.previews && !run.flags.output.is_sorted() {
                    output.commit()?;
                }
                interpreter.contents.iter_mut().for_each(Contents::end_commit);
            }
            Step::End => break,
        }
    }
    if model.previews {
        output.commit()?;
        interpreter.mention_delayed_reads();
    } else if !run.flags.output.changes {
        interpreter.write(&output)?;
    }
    output.finish(&run, &discards)?;
    Ok(std::mem::take(&mut lock(&run.skipped)))
}

#[derive(Clone, Copy)]
struct CommitEnd {
    commit: u64,
    last: bool,
}

enum Producer {
    Source(Source),
    Table,
    Log(Box<(LogDerivation, LogResults)>),
}

struct Interpreter<'r> {
    run: &'r Run,
    /// `None` for a collection that this run does not need.
    producers: Vec<Option<Producer>>,
    contents: Vec<Contents>,
    /// For a preview: what has been published since it was last shown, and how much before that.
    published: Vec<(CollectionId, Rc<Value>)>,
    shown: usize,
}

impl<'r> Interpreter<'r> {
    fn new(run: &'r Run) -> Result<Self> {
        let ids = 0..run.pipeline.collections.len();
        let mut producers = Vec::from_iter(ids.clone().map(|_| None));
        for (id, collection) in run.needed() {
            producers[id] = Some(match (&collection.derivation, collection.kind) {
                (None, _) => Producer::Source(Source::default()),
                (Some(_), Kind::Table) => Producer::Table,
                (Some(_), Kind::Log) => {
                    Producer::Log(Box::new((LogDerivation::new(run, id)?, LogResults::default())))
                }
            });
        }
        let contents = ids.map(|id| Contents::new(run, id)).collect();
        Ok(Interpreter { run, producers, contents, published: Vec::new(), shown: 0 })
    }

    fn read(&mut self, chunk: &Chunk, discards: &mut Discards) -> Result<()> {
        for (ordinal, origin, line) in chunk.lines() {
            match parse_line(self.run, origin, line) {
                Ok(Parsed::Document { source: id, document, admitted }) => {
                    if let Some(Producer::Source(source)) = &mut self.producers[id] {
                        let arrival = crate::arrival::of_input(chunk.commit, ordinal);
                        let change = source::Change { document, admitted, origin, arrival };
                        source.apply(self.run, id, change, &mut self.contents[id])?;
                    }
                }
                Ok(Parsed::Ignored) => {}
                Ok(Parsed::Unknown(name)) => discards.skip(name, 1),
                // A deletion that holds only its key is valid for a table, but may not be for Estuary.
                Err(Refusal::Invalid(reason)) if self.run.model.skips_failures => {
                    let source = self.run.source_of(origin, line);
                    for (id, _) in self.run.needed().filter(|(_, reader)| {
                        reader.transforms().iter().any(|t| Some(t.source) == source)
                    }) {
                        self.run.tolerate::<()>(id, Some(origin), Err(Error::new(&reason)))?;
                    }
                }
                Err(refusal) => {
                    discards.reject(self.run, [self.run.reject(origin, line, refusal)?])?
                }
            }
        }
        Ok(())
    }

    /// Runs the log derivations on what is new and, at the end of a commit, brings results up to date.
    fn advance(&mut self, end: Option<CommitEnd>) -> Result<()> {
        let run = self.run;
        for (id, collection) in run.needed() {
            match (&mut self.producers[id], end) {
                (Some(Producer::Log(log)), _) => {
                    let (derivation, results) = &mut **log;
                    let offered = collection.transforms().iter().enumerate().flat_map(
                        |(index, transform)| {
                            self.contents[transform.source]
                                .fresh
                                .iter()
                                .map(move |entry| (index, entry.clone()))
                        },
                    );
                    let now = end.and_then(|end| run.now_after(end.commit, end.last));
                    for entry in derivation.advance(run, offered.collect(), now)? {
                        if run.model.previews {
                            self.published.extend(
                                run.selection.written[id].then(|| (id, entry.document.clone())),
                            );
                            self.contents[id].record(entry);
                        } else if run
                            .tolerate(id, entry.line, results.add(run, id, &entry))?
                            .is_some()
                        {
                            self.contents[id].record(entry);
                        }
                    }
                    if end.is_some() {
                        results.settle(run, id, &mut self.contents[id])?;
                    }
                }
                (Some(Producer::Table), Some(end)) => self.recompute(id, end.commit)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn recompute(&mut self, id: CollectionId, commit: u64) -> Result<()> {
        let collection = self.run.collection(id);
        if collection.transforms().iter().any(|transform| self.contents[transform.source].touched) {
            let rows = backfill::backfill(self.run, id, &self.contents)?;
            self.contents[id].replace_rows(collection, commit, rows);
        }
        Ok(())
    }

    fn show_published(&mut self, output: &Output) -> Result<()> {
        let mut writer = output.writer();
        for (id, document) in self.published.drain(..) {
            self.shown += 1;
            // A table is sorted by this, and so stays in the order of publication.
            writer.put(id, self.shown.to_string().as_bytes(), |out| {
                crate::json::write(out, &*document)
            })?;
        }
        writer.finish()
    }

    fn mention_delayed_reads(&self) {
        let waiting = self.producers.iter().flatten().map(|producer| match producer {
            Producer::Log(log) => log.0.delayed_reads(),
            Producer::Source(_) | Producer::Table => 0,
        });
        if let waiting @ 1.. = waiting.sum() {
            let reads = counted(waiting, "delayed read");
            self.run.remark(format_args!(
                "note: the input ended before the time of {reads}; --now TIME lets time pass"
            ));
        }
    }

    fn write(&self, output: &Output) -> Result<()> {
        let mut writer = output.writer();
        for (id, contents) in
            self.contents.iter().enumerate().filter(|(id, _)| self.run.selection.written[*id])
        {
            if self.run.flags.output.changes {
                contents
                    .changes
                    .iter()
                    .try_for_each(|(key, line)| writer.put_text(id, key, line))?;
            } else {
                contents
                    .rows
                    .iter()
                    .try_for_each(|(key, row)| writer.put_text(id, key, &row.document))?;
            }
        }
        writer.finish()?;
        output.commit()
    }
}
