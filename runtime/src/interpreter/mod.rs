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

use contents::{Changed, Contents};
use log_results::LogResults;
use source::Source;

use crate::error::{Error, Result, counted};
use crate::input::chunk::{Chunk, Ending, Step};
use crate::input::feed::Feed;
use crate::input::{Discards, Parsed, parse_line};
use crate::lambda::Database;
use crate::lambda::log::LogDerivation;
use crate::output::{Output, Stream};
use crate::run::Run;
use crate::run::connectors::Connectors;
use crate::run::flags::RunFlags;
use crate::run::mutex::lock;
pub use crate::run::{Model, Skipped};
use crate::semantics::change::Refusal;
use crate::semantics::clock::Clock;
use crate::spec::{CollectionId, Kind, Pipeline};

/// Runs `pipeline` by the rules of `model`, writing to `standard` whatever is meant for standard
/// output. Gives the documents that the model skipped.
pub fn interpret(
    pipeline: Pipeline,
    flags: RunFlags,
    (model, connectors): (Model, Connectors),
    standard: Stream,
) -> Result<Vec<Skipped>> {
    let run = &Run::new(pipeline, flags, model, connectors)?;
    let mut feed = Feed::open(run, None)?;
    let mut discards = Discards::open(run)?;
    let output = Output::open(run, standard, (feed.state().as_deref(), None))?;
    let replayed = Interpreter::new(run)
        .and_then(|mut engine| engine.replay(&mut feed, &mut discards, &output));
    replayed.and_then(|()| output.finish(&mut feed, &discards)).inspect_err(|_| {
        output.abandon();
        feed.close();
    })?;
    Ok(std::mem::take(&mut lock(&run.skipped)))
}

enum Producer {
    Source(Source),
    /// A table derivation, with whether its rows are out of date.
    Table(backfill::Previous, bool),
    /// A log derivation, with its database unless it is a module.
    Log(Box<(LogDerivation, LogResults, Option<Database>)>),
}

struct Interpreter<'r> {
    run: &'r Run,
    /// What computes each collection. `None` for one that this run does not need.
    producers: Vec<Option<Producer>>,
    contents: Vec<Contents>,
    /// For a preview: what has been published since it was last shown, and how much before that.
    published: Vec<(CollectionId, Rc<Value>)>,
    shown: usize,
    /// The floor of the last commit.
    floor: Option<Clock>,
}

impl<'r> Interpreter<'r> {
    fn new(run: &'r Run) -> Result<Self> {
        let ids = 0..run.pipeline.collections.len();
        let mut producers = Vec::from_iter(ids.clone().map(|_| None));
        for (id, collection) in run.needed() {
            producers[id] = Some(match (&collection.derivation, collection.kind) {
                (None, _) => Producer::Source(Source::default()),
                (Some(_), Kind::Table) => {
                    // A view can have rows before it has any input.
                    Producer::Table(backfill::Previous::new(id), collection.view().is_some())
                }
                (Some(_), Kind::Log) => {
                    let database =
                        collection.module().is_none().then(|| run.database(id)).transpose()?;
                    Producer::Log(Box::new((
                        LogDerivation::new(run, id),
                        LogResults::default(),
                        database,
                    )))
                }
            });
        }
        let contents = ids.map(|id| Contents::new(run, id)).collect();
        Ok(Interpreter { run, producers, contents, published: Vec::new(), shown: 0, floor: None })
    }

    fn replay(&mut self, feed: &mut Feed, discards: &mut Discards, output: &Output) -> Result<()> {
        let (run, mut chunk) = (self.run, Chunk::default());
        let commits_shape_results = run.pipeline.depends_on_commits(&run.selection);
        // A bad line outranks a failing lambda, so the rest of the commit is still read.
        let mut lambdas = Ok(());
        loop {
            match feed.next(&mut chunk)? {
                Step::Chunk => {
                    self.read(&chunk, discards)?;
                    if !commits_shape_results {
                        lambdas = lambdas.and_then(|()| self.advance(chunk.commit, None));
                        self.contents.iter_mut().for_each(Contents::end_step);
                        self.show_published(output)?;
                    }
                }
                Step::Commit(ending) => {
                    lambdas.clone()?;
                    self.advance(chunk.commit, Some(&ending))?;
                    feed.accept(discards)?;
                    self.show_published(output)?;
                    self.write_changes(&ending, output)?;
                    if run.model.previews && !run.flags.output.is_sorted() {
                        output.flush()?;
                    }
                    feed.published()?;
                    self.contents.iter_mut().for_each(Contents::end_commit);
                    self.floor = ending.floor;
                }
                Step::Pause => {}
                Step::End if run.model.previews => {
                    return output.flush().map(|()| self.mention_delayed_reads());
                }
                Step::End if run.flags.output.changes => return Ok(()),
                Step::End => return self.write_state(output),
            }
        }
    }

    fn read(&mut self, chunk: &Chunk, discards: &mut Discards) -> Result<()> {
        for (ordinal, origin, stamp, line) in chunk.lines() {
            match parse_line(self.run, origin, line) {
                Ok(Parsed::Document { source: id, document, admitted }) => {
                    if let Some(Producer::Source(source)) = &mut self.producers[id] {
                        let arrival = crate::semantics::arrival::of_input(chunk.commit, ordinal);
                        let admitted = admitted.stamped(stamp, self.run.collection(id));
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
    fn advance(&mut self, commit: u64, end: Option<&Ending>) -> Result<()> {
        let run = self.run;
        for (id, collection) in run.needed() {
            match (&mut self.producers[id], end) {
                (Some(Producer::Log(log)), _) => {
                    let (derivation, results, database) = &mut **log;
                    let offered = collection.transforms().iter().enumerate().flat_map(
                        |(index, transform)| {
                            self.contents[transform.source]
                                .fresh
                                .iter()
                                .map(move |entry| (index, entry.clone()))
                        },
                    );
                    let now = end.and_then(|end| end.now);
                    for entry in
                        derivation.advance(run, database.as_mut(), offered.collect(), now)?
                    {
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
                (Some(Producer::Table(previous, is_stale)), Some(end)) => {
                    *is_stale |= end.floor != self.floor && collection.has_delay()
                        || collection
                            .transforms()
                            .iter()
                            .any(|transform| self.contents[transform.source].touched);
                    if !run.can_wait(id, end) && std::mem::take(is_stale) {
                        let rows =
                            backfill::backfill(run, id, &self.contents, end.floor, previous)?;
                        self.contents[id].replace_rows(collection, commit, rows);
                    }
                }
                _ => {}
            }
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
            Producer::Source(_) | Producer::Table(..) => 0,
        });
        if let waiting @ 1.. = waiting.sum() {
            let reads = counted(waiting, "delayed read");
            self.run.remark(format_args!(
                "note: the input ended before the time of {reads}; --now TIME lets time pass"
            ));
        }
    }

    fn write_changes(&self, ending: &Ending, output: &Output) -> Result<()> {
        let mut writer = output.writer();
        for (id, contents) in self.contents.iter().enumerate() {
            for Changed { key, before, after } in &contents.changes {
                writer.put_change(ending, id, key, before.as_deref(), after.as_deref())?;
            }
        }
        writer.finish()?;
        output.end_commit(ending)
    }

    fn write_state(&self, output: &Output) -> Result<()> {
        let mut writer = output.writer();
        for (id, contents) in
            self.contents.iter().enumerate().filter(|(id, _)| self.run.printed[*id])
        {
            contents
                .rows
                .iter()
                .try_for_each(|(key, row)| writer.put_text(id, key, &row.document))?;
        }
        writer.finish()?;
        output.flush()
    }
}
