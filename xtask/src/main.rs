//! The project's chores, run as `cargo xtask`.

mod banking;
mod bench;
mod demo;
mod dist;
mod fixture;
mod live_demo;
mod telemetry;
mod tests;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the banking example, run it, and watch a row being taken back
    Demo {
        /// Follow a throwaway PostgreSQL instead
        #[arg(long)]
        live: bool,
        /// How long to keep changing it
        #[arg(long, default_value_t = 20, requires = "live")]
        seconds: u64,
    },
    /// Run the quick tests
    Test {
        /// Also run the long tests, and those whose servers can be found or installed
        #[arg(long)]
        all: bool,
        /// As --all, but fail if a server cannot be had
        #[arg(long)]
        all_servers: bool,
    },
    /// Build a pipeline; takes the arguments of `flowc build`
    #[command(disable_help_flag = true)]
    Build {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Compare many random catalogs with SQLite, and shrink any difference to a small case
    Conformance {
        #[arg(long, default_value_t = 1200)]
        catalogs: u64,
        /// Compare so many random views instead
        #[arg(long, conflicts_with = "catalogs")]
        views: Option<u64>,
        /// The seed of the first catalog or view
        #[arg(long, default_value_t = 1000)]
        seed: u64,
    },
    /// Run the queries of sqllogictest files as views, and compare each with SQLite at every commit
    Sqllogictest {
        /// A folder of files that end in .test, or one such file
        dir: PathBuf,
    },
    /// Capture many random PostgreSQL tables while they change, and compare each copy with its source
    Scenarios {
        #[arg(long, default_value_t = 1000)]
        scenarios: u64,
        /// The seed of the first scenario
        #[arg(long, default_value_t = 1000)]
        seed: u64,
    },
    /// Break each write of a state in turn, kill a run many times, and check every recovery
    Crashes {
        #[arg(long, default_value_t = 1000)]
        kills: u64,
    },
    /// Write a seeded change stream for the banking example to standard output
    Generate(fixture::Shape),
    /// Pack flowc as an archive with its manual, and as a Python wheel, and try both outside the checkout
    Dist,
    /// Time flowc against the interpreter and DuckDB
    Bench(bench::Settings),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { live: false, .. } => demo::run(),
        Task::Demo { seconds, .. } => live_demo::run(seconds),
        Task::Test { all: false, all_servers: false } => tests::run_quick(),
        Task::Test { all_servers, .. } => tests::run_all(all_servers),
        Task::Build { arguments } => run(flowc().arg("build").args(arguments)),
        Task::Conformance { catalogs, views, seed } => {
            run(long_run(if views.is_some() { "views" } else { "catalogs" })
                .args([seed, views.unwrap_or(catalogs)].map(|number| number.to_string())))
        }
        Task::Sqllogictest { dir } => run(long_run("sqllogictest").arg(dir)),
        Task::Scenarios { scenarios, seed } => run(cargo("test")
            .args([
                "--package",
                "flowc",
                "--test",
                "cli",
                "postgres_scenarios",
                "--",
                "--nocapture",
            ])
            .env("FLOWC_SCENARIOS", format!("{seed}..{}", seed + scenarios))),
        Task::Crashes { kills } => run(cargo("test")
            .args(["--package", "flowc", "--test", "cli", "crashes::", "--", "--nocapture"])
            .envs([("FLOWC_FAULT_STEP", "1".into()), ("FLOWC_KILLS", kills.to_string())])),
        Task::Dist => dist::run(),
        Task::Bench(settings) => bench::run(&settings),
        Task::Generate(shape) => {
            let mut out = std::io::BufWriter::new(std::io::stdout().lock());
            match banking::generate(shape, &mut out).and_then(|()| out.flush()) {
                Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
                outcome => Ok(outcome?),
            }
        }
    }
}

fn long_run(name: &str) -> Command {
    let mut command = cargo("run");
    command.args(["--release", "--package", "codegen-tests", "--", name]);
    command
}

fn copy_example(name: &str, folder: &Path) -> Result<()> {
    for file in std::fs::read_dir(root().join("examples").join(name))? {
        let file = file?;
        std::fs::copy(file.path(), folder.join(file.file_name()))?;
    }
    Ok(())
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args([subcommand, "--locked", "--manifest-path"]).arg(root().join("Cargo.toml"));
    leave_package(&mut command);
    command
}

/// Removes what cargo has set for xtask. Some build scripts watch that, and would compile much again.
fn leave_package(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    command
}

/// Builds this checkout's `flowc`, and gives its path.
fn release_flowc() -> Result<PathBuf> {
    let target = root().join("target");
    run(cargo("build").args(["--release", "--package", "flowc", "--target-dir"]).arg(&target))?;
    Ok(target.join("release/flowc").with_extension(std::env::consts::EXE_EXTENSION))
}

/// This checkout's `flowc`, which is built first if need be.
fn flowc() -> Command {
    let mut command = cargo("run");
    command.args(["--release", "--package", "flowc", "--"]);
    command
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} ended with {status}");
    Ok(())
}
