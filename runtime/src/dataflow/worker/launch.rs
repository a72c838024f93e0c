//! The `main` of a compiled pipeline: starts the workers, and waits for the first word of the outcome.

use std::any::Any;
use std::ffi::OsString;
use std::net::TcpStream;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, mpsc};

use clap::Parser;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::{CommunicationConfig, WorkerConfig};

use super::cluster::{Cluster, claim_outputs};
use super::dispatcher::Dispatcher;
use super::driver::{Driver, Shared};
use crate::dataflow::{Flow, Source};
use crate::error::{Error, Result};
use crate::input::Discards;
use crate::input::feed::Feed;
use crate::output::Output;
use crate::run::connectors::Connectors;
use crate::run::flags::RunFlags;
use crate::run::mutex::lock;
use crate::run::{Model, Run};

/// All that the compiler generates for a catalog.
#[derive(Clone, Copy)]
pub struct Compiled {
    /// A [`crate::spec::Pipeline`], as JSON.
    pub spec: &'static str,
    /// A hash of the pipeline's source and the runtime's.
    pub fingerprint: &'static str,
    pub sources: fn() -> Vec<Source>,
    pub build: fn(&mut Flow),
}

/// A pipeline compiled by flowc
#[derive(Parser)]
#[command(
    name = "pipeline",
    version,
    after_help = "Example:\n  pipeline --fixture changes.jsonl --out results"
)]
struct Arguments {
    #[command(flatten)]
    flags: RunFlags,
    /// Read the connectors' settings and secrets from this catalog
    #[arg(long, value_name = "PATH")]
    source: Option<std::path::PathBuf>,
}

/// The `main` of a pipeline's binary, given its command line. A run with `--rejects` takes the second
/// pipeline, which can go on after a lambda fails.
pub fn main(
    [stopping, rejecting]: [Compiled; 2],
    connectors: Connectors,
    arguments: impl Iterator<Item = OsString>,
) -> ExitCode {
    let Arguments { mut flags, source } = Arguments::parse_from(arguments);
    flags.live.catalog = source;
    flags.demand_sense();
    let compiled = if flags.input.rejects.is_some() { rejecting } else { stopping };
    execute(compiled, connectors, flags).map_or_else(|error| error.report(), |()| ExitCode::SUCCESS)
}

/// Returns once the output is complete. One process does not wait for its workers to free their state.
fn execute(compiled: Compiled, connectors: Connectors, flags: RunFlags) -> Result<()> {
    let pipeline = serde_json::from_str(compiled.spec).map_err(internal)?;
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let workers = flags.input.workers.map_or_else(cores, usize::from);
    let run = Run::new(pipeline, flags, Model::default())?;
    let cluster = Cluster::new(&run.flags.cluster)?;
    let sockets = match &cluster {
        Some(cluster) => cluster.connect(compiled.fingerprint, &run.flags, workers)?,
        None => vec![None],
    };
    let (process, processes) = (cluster.as_ref().map_or(0, |own| own.process), sockets.len());
    let shared = Arc::new(Shared {
        dispatcher: Dispatcher::new(Feed::open(&run, connectors)?, process, processes),
        discards: Mutex::new(Discards::open(&run)?),
        output: Output::open(&run, Box::new(std::io::stdout()), connectors)?,
        rejected: Mutex::default(),
        workers,
        run,
    });

    let _claims = match processes {
        1 => Vec::new(),
        _ => claim_outputs(&shared.run.flags).inspect_err(|_| shared.output.abandon())?,
    };

    let (report, reports) = mpsc::channel();
    report_panics(report.clone(), cluster);
    let (for_workers, finished) = (shared.clone(), report.clone());
    let threads = allocators(sockets, process, workers).and_then(|(allocators, network)| {
        timely::execute::execute_from(allocators, network, WorkerConfig::default(), move |worker| {
            let mut driver = Driver::new(worker, compiled, &for_workers);
            let outcome = driver.replay();
            if driver.leads_process() {
                drop(finished.send(outcome));
            }
        })
    });
    let threads =
        threads.map_err(|cause| Error::new(format!("cannot start {workers} workers: {cause}")))?;
    std::thread::spawn(move || {
        drop(threads);
        drop(report.send(Ok(())));
    });

    let outcome = reports.recv().unwrap_or_else(|error| Err(internal(error)));
    let outcome = outcome.and_then(|()| {
        shared.dispatcher.with_feed(|feed| shared.output.finish(feed, &lock(&shared.discards)))
    });
    if outcome.is_err() {
        shared.output.abandon();
        shared.dispatcher.abandon();
    }
    if processes > 1 {
        // Leaving before the peers have heard the last word would look to them like dying.
        drop(reports.recv_timeout(std::time::Duration::from_secs(if outcome.is_ok() {
            60
        } else {
            1
        })));
    }
    outcome
}

fn allocators(
    sockets: Vec<Option<TcpStream>>,
    process: usize,
    workers: usize,
) -> Result<(Vec<AllocatorBuilder>, Box<dyn Any + Send>), String> {
    match (sockets.len(), workers) {
        (1, 1) => CommunicationConfig::Thread.try_build(),
        (1, _) => CommunicationConfig::Process(workers).try_build(),
        _ => {
            let hooks = timely::communication::Hooks::default();
            let local = ProcessBuilder::new_typed_vector(workers, hooks.refill.clone(), None);
            let (builders, guard) =
                initialize_networking_from_sockets(local, sockets, process, workers, hooks)
                    .map_err(|cause| cause.to_string())?;
            Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(guard)))
        }
    }
}

/// Dispatcher a panic into the run's error. That is how timely tells of a lost peer, on a thread that
/// is named after it. The thread is then held, so that its failure does not spread.
fn report_panics(report: mpsc::Sender<Result<()>>, cluster: Option<Cluster>) {
    let main = std::thread::current().id();
    std::panic::set_hook(Box::new(move |panic| {
        let thread = std::thread::current();
        let peer = ["timely:recv-", "timely:send-"]
            .iter()
            .find_map(|prefix| thread.name()?.strip_prefix(prefix)?.parse().ok());
        let error = match cluster.as_ref().zip(peer) {
            Some((cluster, peer)) => cluster.lost(peer),
            None => internal(panic),
        };
        if thread.id() == main {
            error.report();
            std::process::exit(1);
        }
        drop(report.send(Err(error)));
        loop {
            std::thread::park();
        }
    }));
}

fn internal(cause: impl std::fmt::Display) -> Error {
    Error::new(format!("internal error: {cause}"))
        .hint("this is a bug in flowc; `--engine sqlite` gives the same result")
}
