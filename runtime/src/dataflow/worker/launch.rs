//! The `main` of a compiled pipeline: starts the workers, and waits for the first word of the outcome.

use std::any::Any;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};

use clap::Parser;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::{CommunicationConfig, WorkerConfig};

use super::driver::{Driver, Shared};
use super::follower::Follower;
use super::leader::Leader;
use super::role::Role;
use crate::cluster::{Cluster, Connections, Socket};
use crate::dataflow::{Flow, Source};
use crate::error::{Error, Result};
use crate::input::origin::is_pipe;
use crate::run::connectors::Connectors;
use crate::run::flags::RunFlags;
use crate::run::{Model, Run};

/// All that the compiler generates for a catalog.
#[derive(Clone, Copy)]
pub struct Compiled {
    /// A [`crate::spec::Pipeline`], as JSON.
    pub spec: &'static str,
    /// Each derivation's [`Outline`](crate::dataflow::Outline), as JSON.
    pub outlines: &'static str,
    /// A hash of the runtime's source, and after a space one of the whole crate's.
    pub fingerprint: &'static str,
    pub sources: fn() -> Vec<Source>,
    pub build: fn(&mut Flow),
}

impl Compiled {
    /// What a checkpoint's encoding depends on.
    pub(in crate::dataflow) fn build_id(&self) -> &'static str {
        self.fingerprint.split_once(' ').map_or(self.fingerprint, |(runtime, _)| runtime)
    }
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
    let outcome = execute(compiled, connectors, flags.clone()).map_err(|error| match error {
        Error::UnfitCheckpoint(reason) => start_again(&flags, &reason),
        other => other,
    });
    outcome.map_or_else(|error| error.report(), |()| ExitCode::SUCCESS)
}

/// Puts a run that ignores the checkpoint in this one's place. It returns only if that cannot be done.
fn start_again(flags: &RunFlags, reason: &str) -> Error {
    let unfit = Error::new(Error::UnfitCheckpoint(reason.into()).to_string());
    // One process cannot start the others again.
    if let Some(folder) = flags.live.state.as_ref().filter(|_| flags.has_leader()) {
        crate::state::discard_checkpoint(folder);
        return unfit.hint("all that was committed is intact; start all the processes again, and they make another");
    }
    let mut inputs =
        flags.input.fixture.iter().chain(flags.input.input.iter().map(|(_, path)| path));
    let can_read_again = !flags.live.no_resume && !inputs.any(|path| is_pipe(path));
    #[cfg(unix)]
    if let Ok(program) = std::env::current_exe()
        && can_read_again
        && !flags.live.recompute
    {
        crate::run::terminal::clear();
        crate::error::tell(crate::state::set_aside(reason));
        let mut process = std::process::Command::new(program);
        process.args(std::env::args_os().skip(1)).arg("--recompute");
        drop(std::os::unix::process::CommandExt::exec(&mut process));
    }
    unfit.hint("all that was committed is intact; run again with --recompute")
}

/// Returns once the output is complete. One process does not wait for its workers to free their state.
fn execute(compiled: Compiled, connectors: Connectors, flags: RunFlags) -> Result<()> {
    let pipeline = serde_json::from_str(compiled.spec).map_err(internal)?;
    let run = Run::new(pipeline, flags, Model::default(), connectors)?;
    let cluster = Cluster::new(&run)?;
    let Connections { dataflow: sockets, mut links } = match &cluster {
        Some(cluster) => cluster.connect(compiled.fingerprint, &run)?,
        None => Connections::none(),
    };
    let (process, processes, workers) = (run.flags.process(), sockets.len(), run.workers());
    let (role, recovery): (Arc<dyn Role>, _) = if run.flags.is_follower() {
        let (follower, recovery) = Follower::start(&run, &compiled, links.remove(0))?;
        (follower, recovery)
    } else {
        let readers = processes - links.len();
        let (leader, recovery) = Leader::start(&run, &compiled, links, readers)?;
        (leader, recovery)
    };
    let shared = Arc::new(Shared { run, role, recovery: Arc::new(recovery) });

    let (report, reports) = mpsc::channel();
    shared.run.watch.alarm.get_or_init(|| report.clone());
    report_panics(report.clone(), cluster);
    let (for_workers, finished) = (shared.clone(), report.clone());
    let threads = allocators(sockets, process, workers).and_then(|(allocators, network)| {
        timely::execute::execute_from(allocators, network, WorkerConfig::default(), move |worker| {
            let mut driver = Driver::new(worker, compiled, &for_workers);
            let outcome = driver.replay();
            if driver.is_first_of_process() {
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
    let outcome =
        outcome.and_then(|()| shared.role.finish()).inspect_err(|_| shared.role.abandon());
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
    sockets: Vec<Option<Socket>>,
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

/// Turns a panic into the run's error. That is how timely tells of a lost peer, on a thread that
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
