//! Writes results to standard output, to a folder and to destinations, from any number of threads.

pub(crate) mod line_file;
pub mod materialize;
pub(crate) mod tabulate;
mod target;
mod writer;

use std::io::IsTerminal;
use std::sync::{Arc, Mutex};

pub use line_file::FileEnd;
pub use target::Stream;
use target::{Target, convert, create, file_of};
pub use writer::{BUFFER_BYTES, Writer};
pub(crate) use writer::{Outlet, Parcel, Routes};

use crate::error::{Error, Result};
use crate::input::Discards;
use crate::input::chunk::Ending;
use crate::input::feed::Feed;
use crate::output::materialize::Delivery;
use crate::output::tabulate::tabulate;
use crate::run::Run;
use crate::run::flags::Format;
use crate::run::mutex::lock;
use crate::spec::{CollectionId, Pipeline};
use crate::state::{CheckpointRecord, Sorter, State};

pub struct Output {
    targets: Vec<Mutex<Target>>,
    routes: Routes,
    /// With `--sorted`, the lines of the commit in hand.
    held: Option<Mutex<Sorter>>,
    marks_commits: bool,
    run: Arc<Run>,
    pub(crate) delivery: Delivery,
    /// With `--format table`, the collections to show in order.
    tables: Option<Vec<CollectionId>>,
}

impl Output {
    /// Opens the output. It continues from what `state` has written, and perhaps from that state's
    /// `checkpoint`.
    pub fn open(
        run: &Arc<Run>,
        standard: Stream,
        (state, checkpoint): (Option<&State>, Option<&CheckpointRecord>),
    ) -> Result<Output> {
        let flags = &run.flags.output;
        let mut targets = Vec::new();
        if flags.out.is_none() {
            let (name, is_terminal) = ("the output".into(), std::io::stdout().is_terminal());
            targets.push(Target {
                stream: standard,
                name,
                replaces: None,
                appended: None,
                written: 0,
                is_terminal,
                may_close: !run.destinations.is_empty()
                    || run.flags.live.state.is_some()
                        && !run.flags.live.live
                        && !run.files.has_pipe(),
            });
        }
        let mut shown = Vec::from_iter((0..run.printed.len()).filter(|id| run.printed[*id]));
        for (folder, id) in flags.out.iter().flat_map(|out| shown.iter().map(move |id| (out, id))) {
            let path = file_of(folder, &run.collection(*id).name, flags.format);
            run.files.protect(&path)?;
            targets.push(create(path, state.filter(|_| flags.changes))?);
        }
        shown.sort_by_key(|id| &run.collection(*id).name);
        let output = Output {
            tables: (flags.format == Format::Table).then_some(shown),
            run: run.clone(),
            delivery: Delivery::start(run, checkpoint.zip(state.map(State::commits)))?,
            targets: targets.into_iter().map(Mutex::new).collect(),
            routes: Routes::new(run),
            held: flags.is_sorted().then(|| Sorter::new(&run.memory, &run.folder).into()),
            marks_commits: flags.changes && flags.out.is_none(),
        };
        output.note_file_ends(false).map(|()| output)
    }

    /// For each collection, whether the run needs all its rows, and not only those that change.
    pub fn needs_all_rows(&self) -> Vec<bool> {
        let Run { printed, delivered, flags, .. } = &*self.run;
        // A run starts again if a table cannot go on after all, and would then print a final state twice.
        let prints_state = !flags.output.changes && printed.contains(&true);
        let needs = |id: usize| {
            prints_state && (printed[id] || delivered[id]) || self.delivery.needs_all_rows(id)
        };
        (0..printed.len()).map(needs).collect()
    }

    pub fn writer(&self) -> Writer<'_> {
        self.routes.writer(self)
    }

    /// Ends a commit, once every writer has finished.
    pub fn end_commit(&self, ending: &Ending) -> Result<()> {
        self.delivery.send(ending)?;
        if self.run.flags.output.changes && !ending.was_printed { self.flush() } else { Ok(()) }
    }

    /// Completes what has been printed: a commit's changes, or the final state.
    pub fn flush(&self) -> Result<()> {
        if let Some(held) = &self.held {
            match &self.tables {
                Some(shown) => self.write_tables(&self.run.pipeline, shown, &mut lock(held))?,
                None => self.write_sorted(&mut lock(held))?,
            }
        }
        for target in &self.targets {
            let mut target = lock(target);
            if self.marks_commits {
                target.write(if self.tables.is_some() {
                    b"-- commit\n\n"
                } else {
                    b"{\"commit\":true}\n"
                })?;
            }
            target.flush()?;
        }
        self.note_file_ends(self.run.must_sync())?;
        self.replace_files()
    }

    /// Tells the state where the files end, so that a restart can take back a part of a commit.
    fn note_file_ends(&self, must_sync: bool) -> Result<()> {
        for target in &self.targets {
            if let Some((path, end)) = lock(target).end(must_sync)? {
                self.run.watch.tally().file_ends.insert(path, end);
            }
        }
        Ok(())
    }

    fn write_sorted(&self, lines: &mut Sorter) -> Result<()> {
        let mut writer = self.writer();
        lines.drain(|line| {
            writer.append(line.collection, |out| out.extend_from_slice(&line.document))
        })?;
        writer.finish()
    }

    fn write_tables(
        &self,
        pipeline: &Pipeline,
        shown: &[CollectionId],
        sorter: &mut Sorter,
    ) -> Result<()> {
        let mut lines = Vec::new();
        sorter.drain(|line| {
            lines.push(line);
            Ok(())
        })?;
        for id in shown {
            let mut documents = lines.iter().filter(|line| line.collection == *id).peekable();
            if documents.peek().is_some() || !self.marks_commits {
                let documents = documents.map(|line| &line.document[..]);
                let table = tabulate(&pipeline.collections[*id], documents, self.marks_commits);
                lock(&self.targets[0])
                    .write(&table.map_err(|cause| Error::io("draw a table", &cause))?)?;
            }
        }
        Ok(())
    }

    fn replace_files(&self) -> Result<()> {
        let printed = self.run.pipeline.collections.iter().zip(&self.run.printed);
        let printed =
            printed.filter_map(|(collection, is_printed)| is_printed.then_some(collection));
        for (target, collection) in self.targets.iter().zip(printed) {
            let Some((mut temporary, path)) = lock(target).replaces.take() else { continue };
            if self.run.flags.output.format == Format::Parquet {
                // A column's type depends on all its values, so the documents are written out first.
                temporary = convert(&temporary, |lines, file| {
                    (self.run.connectors.write_parquet)(collection, lines, file)
                })
                .map_err(|error| error.at(format_args!("`{}`", path.display())))?;
            }
            let persisted = temporary.persist(&path);
            persisted.map_err(|failure| {
                Error::io(format!("write `{}`", path.display()), &failure.error)
            })?;
        }
        Ok(())
    }

    /// Ends a run that has gone well, and sums it up.
    pub fn finish(&self, feed: &mut Feed, discards: &Discards) -> Result<()> {
        // An empty fixture has no commit.
        self.replace_files()?;
        self.note_file_ends(true)?;
        self.run.close_modules()?;
        self.delivery.finish()?;
        feed.finish()?;
        discards.report(&self.run, feed.lines_of_files());
        let rows =
            self.run.watch.tally().destinations.values().map(|each| each.rows).reduce(|a, b| a + b);
        self.run
            .progress
            .finish(self.targets.iter().map(|target| lock(target).written).sum(), rows);
        Ok(())
    }

    /// Removes the files that will now never be whole. Earlier commits still reach the destinations that are up.
    pub fn abandon(&self) {
        self.targets.iter().for_each(|target| lock(target).replaces = None);
        self.run.abandon_modules();
        self.run.watch.stop();
        drop(self.delivery.finish());
    }
}

impl Outlet for Output {
    fn take(&self, parcel: Parcel<'_>) -> Result<()> {
        match parcel {
            Parcel::Lines(target, lines) => lock(&self.targets[target]).write(lines),
            Parcel::Sorted(mut lines) => {
                self.held.iter().try_for_each(|sorter| lock(sorter).add(&mut lines))
            }
            Parcel::Changes(changes) => self.delivery.add(changes),
        }
    }
}
