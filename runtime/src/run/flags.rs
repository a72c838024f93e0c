//! The flags of a run, which `flowc run` and a built binary share.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::ValueEnum;

pub use super::file_flags::{DateOrder, DecimalMark, FileFlags, InputFormat};
use crate::semantics::clock::{self, Clock};

/// What to read.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Input")]
pub struct InputFlags {
    /// Lines of ["collection", {doc}] and {"commit": true}; `-` is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    pub fixture: Option<PathBuf>,

    /// A collection's documents: a file of JSON, CSV, TSV or Parquet, or a folder of those. Repeatable
    #[arg(long, value_name = "COLLECTION=FILE", value_parser = parse_input)]
    pub input: Vec<(String, PathBuf)>,

    #[command(flatten)]
    pub files: FileFlags,

    /// With --input, commit after every N documents instead of once
    #[arg(long, value_name = "N", conflicts_with = "fixture", value_parser = clap::value_parser!(u64).range(1..))]
    pub commit_every: Option<u64>,

    /// Write invalid lines, failing reads and invalid results here, with the reason, and go on
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,

    /// Make delayed reads up to this RFC 3339 time, if the input ends before it
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub now: Option<Clock>,

    /// How `flowc test` lets time pass between two commits.
    #[arg(long = "wait", value_name = "COMMIT=TIME", value_parser = parse_wait, hide = true)]
    pub waits: Vec<(u64, Clock)>,

    /// Only this derived collection, and the work it needs. Repeatable
    #[arg(long = "name", value_name = "COLLECTION")]
    pub names: Vec<String>,

    /// Threads [default: the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    pub workers: Option<u16>,

    /// Keep state on disk beyond this, such as 2GiB [default: 7/8 of what the machine or its cgroup has]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
}

impl InputFlags {
    /// Ends the process with a usage error, unless there is something to read.
    pub fn demand_data(&self) {
        const ADVICE: &str = "\
there is nothing to read: flowc does not read collections from Estuary

  --fixture FILE           lines of [\"collection\", {document}] and {\"commit\": true}
  --input COLLECTION=FILE  one collection's documents
  --live                   with `flowc run`, the catalog's PostgreSQL captures

To save a collection's documents:

  flowctl collections read --collection COLLECTION > FILE
";
        if self.fixture.is_none() && self.input.is_empty() {
            clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, ADVICE).exit();
        }
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    /// One document a line
    #[default]
    #[value(alias = "jsonl")]
    Json,
    /// Sorted columns, for reading
    Table,
    /// With `flowc run --out`, the final state as typed columns
    Parquet,
}

/// What to write.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Write what each commit changes, instead of the final state
    #[arg(long)]
    pub changes: bool,

    /// Write DIR/<collection>.jsonl, or .parquet, instead of standard output
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Order by collection, then key
    #[arg(long)]
    pub sorted: bool,

    /// How to show the results
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    /// Leave the collection's name off each line.
    #[arg(skip)]
    pub bare: bool,

    /// How `flowc show` picks rows: by the canonical text of their keys.
    #[arg(long = "only-key", value_name = "KEY", hide = true, requires = "sorted")]
    pub only_keys: Vec<String>,
}

impl OutputFlags {
    /// Ends the process with a usage error, unless the format can be written there.
    pub fn demand_sense(&self) {
        let conflict = match self.format {
            Format::Table if self.out.is_some() => "--format table cannot be used with --out\n",
            Format::Parquet if self.out.is_none() => {
                "--format parquet needs `flowc run --out DIR`\n"
            }
            Format::Parquet if self.changes => {
                "--format parquet writes the final state, so it cannot be used with --changes\n"
            }
            _ => return,
        };
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, conflict).exit();
    }

    pub fn wants(&self, key: &[u8]) -> bool {
        self.only_keys.is_empty() || self.only_keys.iter().any(|wanted| wanted.as_bytes() == key)
    }

    pub fn is_sorted(&self) -> bool {
        self.sorted || self.format == Format::Table
    }
}

/// How several processes share a run.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Several processes")]
pub struct ClusterFlags {
    /// The HOST:PORT of each process, one a line. Give every process the same input
    #[arg(long, value_name = "FILE", requires = "process")]
    pub hosts: Option<PathBuf>,

    /// Which of them this is, from 0
    #[arg(long, value_name = "N", requires = "hosts")]
    pub process: Option<usize>,

    /// How long to wait for the others to start [default: 20]
    #[arg(long, value_name = "SECONDS", requires = "hosts")]
    pub hosts_timeout: Option<u32>,

    /// Connect over TLS, and only to processes that have the secret in this file
    #[arg(long, value_name = "FILE", requires = "hosts")]
    pub hosts_secret: Option<PathBuf>,
}

/// What a run keeps, and what it connects to.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "State and connectors")]
pub struct LiveFlags {
    /// Keep the committed input here, and go on from what earlier runs kept
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,

    /// With --state, add every line of the input, even if it starts with lines already committed
    #[arg(long, requires = "state")]
    pub no_resume: bool,

    /// Each --input is its whole table: with --state, delete the rows that it lacks
    #[arg(long, requires = "input", conflicts_with_all = ["fixture", "commit_every", "no_resume"])]
    pub replace: bool,

    /// With --state, save the operators' state about this often [default: 10]
    #[arg(long, value_name = "SECONDS", requires = "state")]
    pub checkpoint_every: Option<u32>,

    /// With --state, ignore the checkpoint, and compute everything again from the stored input
    #[arg(long, requires = "state")]
    pub recompute: bool,

    /// How `flowc show` reads a state that another process may be running.
    #[arg(long, hide = true, requires = "state", conflicts_with_all = ["fixture", "input", "live", "changes"])]
    pub read_only: bool,

    /// Run the catalog's captures and materializations until stopped
    #[arg(long, conflicts_with_all = ["fixture", "input", "now", "commit_every"])]
    pub live: bool,

    /// With --live, catch up to the present and exit
    #[arg(long, requires = "live")]
    pub once: bool,

    /// Write a replay of files to the catalog's materializations
    #[arg(long)]
    pub materialize: bool,

    /// Keep each result as a table of this SQLite file
    #[arg(long, value_name = "FILE.db")]
    pub to: Option<PathBuf>,

    /// Replace a destination's table even if flowc did not create it
    #[arg(long)]
    pub overwrite: bool,

    /// Read the captured tables again, and correct and count the rows that differ
    #[arg(long, requires = "live")]
    pub recapture: bool,

    /// Serve Prometheus metrics at this HOST:PORT
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,

    /// How the runs of `flowc verify` share what modules have answered.
    #[arg(long, value_name = "DIR", hide = true, conflicts_with = "state")]
    pub answers: Option<PathBuf>,

    /// Where `flowc verify` has every fault of the last commit listed, and not only the first.
    #[arg(long, value_name = "FILE", hide = true)]
    pub faults: Option<PathBuf>,

    /// Where `flowc explain --analyze` has each operator's counters written.
    #[arg(long, value_name = "FILE", hide = true)]
    pub measurements: Option<PathBuf>,

    /// The catalog that has the connectors' settings and secrets.
    #[arg(skip)]
    pub catalog: Option<PathBuf>,
}

impl LiveFlags {
    /// Whether the catalog's materializations run.
    pub fn materializes(&self) -> bool {
        self.live || self.materialize
    }
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct RunFlags {
    #[command(flatten)]
    pub input: InputFlags,
    #[command(flatten)]
    pub output: OutputFlags,
    #[command(flatten)]
    pub live: LiveFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// Leave out warnings, for a run that repeats another.
    #[arg(skip)]
    pub quiet: bool,
}

impl RunFlags {
    /// Ends the process with a usage error, unless the flags make sense together.
    pub fn demand_sense(&self) {
        if !self.live.live && self.live.state.is_none() {
            self.input.demand_data();
        }
        self.output.demand_sense();
    }

    /// Whether it reads or writes Parquet.
    pub fn uses_parquet(&self) -> bool {
        let has_parquet = |(collection, input): &(String, PathBuf)| {
            let mut paths = crate::input::origin::paths_in(input).into_iter().flatten();
            paths.any(|path| self.input.files.format_of(collection, &path) == InputFormat::Parquet)
        };
        self.output.format == Format::Parquet || self.input.input.iter().any(has_parquet)
    }

    /// Whether it is one of several processes, of which only the first has the input and the output.
    pub(crate) fn has_leader(&self) -> bool {
        let live = &self.live;
        self.cluster.hosts.is_some()
            && (live.materializes() || live.state.is_some() || live.to.is_some())
    }

    pub(crate) fn is_follower(&self) -> bool {
        self.has_leader() && self.process() > 0
    }

    pub(crate) fn process(&self) -> usize {
        self.cluster.process.unwrap_or(0)
    }

    /// The command line that gives these flags.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let InputFlags {
            fixture,
            input,
            files: FileFlags { input_formats, date_order, decimal_mark },
            commit_every,
            rejects,
            now,
            waits,
            names,
            workers,
            memory,
        } = &self.input;
        let OutputFlags { changes, out, sorted, format, bare: _, only_keys } = &self.output;
        let ClusterFlags { hosts, process, hosts_timeout, hosts_secret } = &self.cluster;
        let LiveFlags {
            state,
            live,
            once,
            materialize,
            to,
            overwrite,
            recapture,
            metrics,
            answers,
            faults,
            measurements,
            no_resume,
            replace,
            checkpoint_every,
            recompute,
            read_only,
            catalog,
        } = &self.live;
        let joined = |prefix: String, value: &dyn AsRef<OsStr>| {
            OsString::from_iter([OsStr::new(&prefix), value.as_ref()])
        };
        let paths = [
            ("fixture", fixture),
            ("rejects", rejects),
            ("out", out),
            ("hosts", hosts),
            ("hosts-secret", hosts_secret),
            ("state", state),
            ("to", to),
            ("answers", answers),
            ("faults", faults),
            ("measurements", measurements),
            ("source", catalog),
        ];
        let paths = paths
            .into_iter()
            .filter_map(|(flag, path)| Some(joined(format!("--{flag}="), path.as_ref()?)));
        let inputs =
            input.iter().map(|(collection, path)| joined(format!("--input={collection}="), path));
        let others = [
            commit_every.map(|count| format!("--commit-every={count}")),
            now.map(|now| format!("--now={}", clock::to_rfc3339(now))),
            workers.map(|count| format!("--workers={count}")),
            memory.map(|bytes| format!("--memory={bytes}B")),
            checkpoint_every.map(|seconds| format!("--checkpoint-every={seconds}")),
            process.map(|index| format!("--process={index}")),
            hosts_timeout.map(|seconds| format!("--hosts-timeout={seconds}")),
            metrics.as_ref().map(|address| format!("--metrics={address}")),
            (*format != Format::Json).then(|| format!("--format={}", word(format))),
            date_order.map(|order| format!("--date-order={}", word(&order))),
            decimal_mark.map(|mark| format!("--decimal-mark={}", word(&mark))),
        ];
        let switches = [
            ("changes", changes),
            ("sorted", sorted),
            ("live", live),
            ("once", once),
            ("materialize", materialize),
            ("overwrite", overwrite),
            ("recapture", recapture),
            ("no-resume", no_resume),
            ("replace", replace),
            ("recompute", recompute),
            ("read-only", read_only),
        ];
        let switches =
            switches.into_iter().filter(|(_, is_on)| **is_on).map(|(flag, _)| format!("--{flag}"));
        let names = names.iter().map(|name| format!("--name={name}"));
        let formats = input_formats.iter().map(|(collection, format)| match collection {
            Some(collection) => format!("--input-format={collection}={}", word(format)),
            None => format!("--input-format={}", word(format)),
        });
        let waits = waits.iter().map(|(commit, until)| format!("--wait={commit}={until}"));
        paths
            .chain(inputs)
            .chain(
                others
                    .into_iter()
                    .flatten()
                    .chain(switches)
                    .chain(names)
                    .chain(formats)
                    .chain(waits)
                    .chain(only_keys.iter().map(|key| format!("--only-key={key}")))
                    .map(OsString::from),
            )
            .collect()
    }
}

/// How a value is written on the command line.
fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn parse_input(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (collection, file) = text.split_once('=').ok_or("expected COLLECTION=FILE")?;
    Ok((collection.to_owned(), file.into()))
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    // A bare number is more likely meant as megabytes than as bytes.
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    size.filter(|size| *size > 0 && has_unit)
        .ok_or("expected a size with its unit, such as 512MiB or 4GB")
}

fn parse_wait(text: &str) -> Result<(u64, Clock), &'static str> {
    let parts = text
        .split_once('=')
        .and_then(|(commit, until)| commit.parse().ok().zip(until.parse().ok()));
    parts.ok_or("expected two numbers")
}

pub fn parse_time(text: &str) -> Result<Clock, &'static str> {
    clock::parse_rfc3339(text.as_bytes()).ok_or("expected a time such as 2026-01-31T09:00:00Z")
}
