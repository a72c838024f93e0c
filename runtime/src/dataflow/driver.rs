//! Runs a compiled pipeline: reads a commit, lets the dataflow settle, and writes it if all is well.

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{Arc, Barrier, Mutex, mpsc};

use clap::Parser;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

use super::faults::{Faults, Stage, Tally};
use super::reader::{Batch, Reader, Source};
use super::sink::Sink;
use super::table::Sources;
use super::turns::{Turn, Turns};
use super::{Flow, Time};
use crate::error::{Error, Result};
use crate::input::{Chunk, Discards, Feed, Origin, Rejected, Step};
use crate::output::{Output, Stream, lock};
use crate::run::{Run, RunFlags};

/// All that the compiler generates for a catalog.
#[derive(Clone, Copy)]
pub struct Compiled {
    /// A [`crate::spec::Pipeline`], as JSON.
    pub spec: &'static str,
    pub sources: &'static [Source],
    pub build: fn(&mut Flow),
}

/// A pipeline compiled by flowc
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    flags: RunFlags,
}

/// The `main` of a pipeline's binary, given its command line.
pub fn main(compiled: Compiled, arguments: impl Iterator<Item = OsString>) -> ExitCode {
    execute(compiled, Arguments::parse_from(arguments).flags, Box::new(std::io::stdout()))
        .map_or_else(|error| error.report(), |()| ExitCode::SUCCESS)
}

/// Returns once the output is complete, without waiting for the workers to free their state.
fn execute(compiled: Compiled, flags: RunFlags, standard: Stream) -> Result<()> {
    let pipeline = serde_json::from_str(compiled.spec).map_err(|error| internal(&error))?;
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let workers = flags.input.workers.map_or_else(cores, usize::from);
    let run = Arc::new(Run::new(pipeline, flags)?);
    let shared = Arc::new(Shared {
        turns: Turns::new(Feed::open(&run)?, workers),
        discards: Mutex::new(Discards::open(&run)?),
        output: Output::open(&run, standard)?,
        barrier: Barrier::new(workers),
        faults: Mutex::default(),
        rejected: Mutex::default(),
        run,
    });

    let (report, reports) = mpsc::channel();
    let config =
        if workers == 1 { timely::Config::thread() } else { timely::Config::process(workers) };
    let for_workers = shared.clone();
    let threads = timely::execute(config, move |worker| {
        let drive = || Driver::new(worker, compiled, &for_workers).run(&report);
        if catch_unwind(AssertUnwindSafe(drive)).is_err() {
            drop(report.send(Err(internal(&"a worker failed"))));
        }
    });
    std::mem::forget(
        threads.map_err(|cause| Error::new(format!("cannot start {workers} workers: {cause}")))?,
    );
    let outcome = reports.recv().unwrap_or_else(|error| Err(internal(&error)));
    match outcome {
        Ok(()) => lock(&shared.discards).report(&shared.run),
        Err(_) => shared.output.abandon(),
    }
    outcome
}

fn internal(cause: &dyn std::fmt::Display) -> Error {
    Error::new(format!("internal error: {cause}"))
        .hint("this is a bug in flowc; `--engine sqlite` gives the same result")
}

struct Shared {
    run: Arc<Run>,
    turns: Turns,
    output: Output,
    discards: Mutex<Discards>,
    barrier: Barrier,
    faults: Mutex<Tally>,
    rejected: Mutex<Vec<(Origin, Rejected)>>,
}

struct Driver<'w> {
    worker: &'w mut Worker,
    shared: &'w Shared,
    reader: Reader,
    input: InputHandle<Time, CapacityContainerBuilder<Vec<Batch>>>,
    probe: ProbeHandle<Time>,
    faults: Faults,
    ending: std::rc::Rc<std::cell::Cell<bool>>,
    sinks: Vec<Sink>,
}

impl<'w> Driver<'w> {
    fn new(worker: &'w mut Worker, compiled: Compiled, shared: &'w Shared) -> Self {
        let run = &shared.run;
        let mut input = InputHandle::new();
        let (probe, faults, ending, sinks) = worker.dataflow(|scope| {
            let mut flow = Flow {
                scope,
                run: run.clone(),
                faults: Faults::default(),
                probe: ProbeHandle::new(),
                ending: Default::default(),
                rows: Default::default(),
                documents: Default::default(),
                sinks: Vec::new(),
            };
            // An input alone would leave batches in the exchange's buffers until the commit ends.
            let batches = input.to_stream(scope).map(|batch| batch);
            let sources = Sources::new(run.clone(), flow.faults.clone(), compiled.sources);
            let outputs = flow.stateful(
                "Sources",
                [batches],
                |batch| batch.worker,
                2 * compiled.sources.len(),
                sources,
            );
            for (source, [rows, documents]) in compiled.sources.iter().zip(outputs.as_chunks().0) {
                flow.provide_rows(source.id, rows);
                flow.provide_documents(source.id, documents);
            }
            (compiled.build)(&mut flow);
            (flow.probe, flow.faults, flow.ending, flow.sinks)
        });
        let reader = Reader::new(run.clone(), compiled.sources, worker.index(), worker.peers());
        Driver { worker, shared, reader, input, probe, faults, ending, sinks }
    }

    fn run(mut self, report: &mpsc::Sender<Result<()>>) {
        let outcome = self.replay();
        if self.worker.index() == 0 {
            drop(report.send(outcome));
        }
    }

    /// Every worker takes the same path through this, since all see the same faults.
    fn replay(&mut self) -> Result<()> {
        let changes = self.shared.run.flags.output.changes;
        while let Step::Commit { last } = self.read_commit() {
            self.ending.set(last);
            self.input.advance_to(self.input.time() + 1);
            while self.probe.less_than(self.input.time()) {
                self.worker.step_or_park(None);
            }
            self.pool_discards();
            self.agree()?;
            self.on_one_worker(Shared::write_rejects);
            if changes {
                self.write()?;
            } else if !last {
                self.sinks.iter_mut().for_each(Sink::compact);
            }
        }
        if changes { self.agree() } else { self.write() }
    }

    fn read_commit(&mut self) -> Step {
        let mut chunk = Chunk::default();
        loop {
            match self.shared.turns.take(self.worker.index(), *self.input.time(), &mut chunk) {
                Turn::Chunk(sequence) => {
                    if let Err((origin, error)) = self.reader.read(&chunk) {
                        self.faults.add(Stage::Line(origin), error, 1);
                        self.shared.turns.stop();
                    }
                    self.input.send_batch(&mut self.reader.batches(sequence).collect());
                    self.worker.step();
                }
                Turn::Done(step, error) => {
                    error.into_iter().for_each(|error| self.faults.add(Stage::Reading, error, 1));
                    return step;
                }
            }
        }
    }

    fn pool_discards(&mut self) {
        lock(&self.shared.rejected).append(&mut self.reader.rejected);
        for (collection, documents) in std::mem::take(&mut self.reader.unknown) {
            lock(&self.shared.discards).skip(collection, documents);
        }
    }

    /// Waits for the other workers, and fails if any of them has a fault.
    fn agree(&self) -> Result<()> {
        lock(&self.shared.faults).absorb(&self.faults);
        self.shared.barrier.wait();
        let first = lock(&self.shared.faults).first();
        // No one may add a later fault before all have looked.
        self.shared.barrier.wait();
        first.map_or(Ok(()), Err)
    }

    fn on_one_worker(&self, task: impl FnOnce(&Shared) -> Result<()>) {
        if self.worker.index() == 0
            && let Err(error) = task(self.shared)
        {
            self.faults.add(Stage::Writing, error, 1);
        }
    }

    fn write(&mut self) -> Result<()> {
        let mut writer = self.shared.output.writer();
        let written =
            self.sinks.iter_mut().try_for_each(|sink| sink.write(&self.shared.run, &mut writer));
        if let Err(error) = written.and_then(|()| writer.finish()) {
            self.faults.add(Stage::Writing, error, 1);
        }
        self.agree()?;
        self.on_one_worker(|shared| shared.output.commit());
        self.agree()
    }
}

impl Shared {
    fn write_rejects(&self) -> Result<()> {
        let mut rejected = std::mem::take(&mut *lock(&self.rejected));
        rejected.sort_by_key(|(origin, _)| *origin);
        lock(&self.discards).reject(&self.run, rejected.into_iter().map(|(_, line)| line))
    }
}
