//! The command line.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command as Process, ExitCode};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use flowc_runtime::error::{Error, Result, counted, tell};
use flowc_runtime::interpreter::interpret;
use flowc_runtime::run::{InputFlags, RunFlags};

use crate::build::{self, Crate};
use crate::catalog::{self, Catalog, Options};
use crate::diagnostic::{Diagnostic, Report};
use crate::plan::{Plan, Unstable};
use crate::{drift, emit, explain, lower, verify};

/// Compiles an Estuary Flow catalog to a native program that is right after every update
#[derive(Parser)]
#[command(name = "flowc", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Report every error and warning in the catalog
    Check {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        only: NameFlags,
    },
    /// Show what is a table or a log and why, the operators, and the state that each keeps
    Explain {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        only: NameFlags,
        #[arg(long, value_enum, default_value_t)]
        format: explain::Format,
    },
    /// Build the pipeline, and print the path of its binary
    Build {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        only: NameFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        /// Put the binary here
        #[arg(short, long, value_name = "BINARY")]
        output: Option<PathBuf>,
        /// Only write the generated crate, into this folder
        #[arg(long, value_name = "DIR", conflicts_with = "output")]
        emit: Option<PathBuf>,
    },
    /// Replay changes through the pipeline, building it first if need be
    Run {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        /// `sqlite` is the interpreter: the same result, without rustc
        #[arg(long, value_enum, default_value_t)]
        engine: Engine,
        #[command(flatten)]
        flags: RunFlags,
    },
    /// Run the compiled pipeline and the interpreter, and compare them commit by commit
    Verify {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        lowering: LoweringFlags,
        #[command(flatten)]
        input: InputFlags,
    },
    /// Count and show the rows that Estuary's event-at-a-time execution leaves wrong
    #[command(mut_arg("as_written", |argument| argument.hide(true)))]
    Drift {
        #[command(flatten)]
        catalog: CatalogFlags,
        #[command(flatten)]
        input: InputFlags,
    },
}

#[derive(Args)]
struct CatalogFlags {
    /// The catalog [default: flow.yaml]
    #[arg(value_name = "CATALOG")]
    path: Option<PathBuf>,
    /// The catalog, as flowctl names it
    #[arg(long, value_name = "PATH", conflicts_with = "path")]
    source: Option<PathBuf>,
    /// Read every source as a log, as Estuary does
    #[arg(long)]
    as_written: bool,
}

impl CatalogFlags {
    fn path(&self) -> &Path {
        self.path.as_deref().or(self.source.as_deref()).unwrap_or(Path::new("flow.yaml"))
    }
}

#[derive(Args)]
struct NameFlags {
    /// Only this derived collection, and the work it needs. Repeatable
    #[arg(long = "name", value_name = "COLLECTION")]
    names: Vec<String>,
}

#[derive(Args)]
struct LoweringFlags {
    /// Fail, giving the reason, if a derivation needs the SQLite operator
    #[arg(long)]
    native_only: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Engine {
    #[default]
    Native,
    Sqlite,
}

/// The `flowc` command.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Binding and emitting recurse once for each level of the user's SQL.
    let thread = std::thread::Builder::new()
        .stack_size(256 << 20)
        .spawn(|| Session::default().execute(command));
    match thread.map(std::thread::JoinHandle::join) {
        Ok(Ok(Ok(status))) => status,
        Ok(Ok(Err(error))) => error.report(),
        Ok(Err(_)) => Error::new("internal error").hint("this is a bug in flowc").report(),
        Err(cause) => Error::io("start a thread", &cause).report(),
    }
}

fn print(text: &str) -> Result<()> {
    std::io::stdout()
        .write_all(text.as_bytes())
        .map_err(|cause| Error::io("write the output", &cause))
}

#[derive(Default)]
struct Session {
    report: Report,
}

impl Session {
    fn execute(mut self, command: Command) -> Result<ExitCode> {
        match command {
            Command::Check { catalog, only } => {
                let catalog = self.load(&catalog, &only.names)?;
                self.review(&catalog)?;
                tell(format_args!(
                    "no errors in {}",
                    counted(catalog.collections.len(), "collection")
                ));
            }
            Command::Explain { catalog, only, format } => {
                let catalog = self.load(&catalog, &only.names)?;
                let plan = self.review(&catalog)?;
                print(&explain::explain(&catalog, &plan, &self.report.sources, format))?;
            }
            Command::Build { catalog, only, lowering, output, emit } => {
                let catalog = self.load(&catalog, &only.names)?;
                let generated = generate(&catalog, &self.lower(&catalog, lowering.native_only)?);
                let made = match (emit, output) {
                    (Some(folder), _) => generated.emit(&folder).map(|()| folder)?,
                    (None, None) => generated.build(&build::cache_folder()?)?,
                    (None, Some(path)) => {
                        let binary = generated.build(&build::cache_folder()?)?;
                        build::install(&binary, &path).map_err(|cause| {
                            Error::io(format!("write `{}`", path.display()), &cause)
                        })?;
                        path
                    }
                };
                print(&format!("{}\n", made.display()))?;
            }
            Command::Run { catalog, lowering, engine, flags } => {
                if engine == Engine::Sqlite && flags.cluster.hosts.is_some() {
                    let reason =
                        "the interpreter is one process: leave out --hosts, or --engine sqlite";
                    Cli::command().error(clap::error::ErrorKind::ArgumentConflict, reason).exit();
                }
                let catalog = self.load(&catalog, &flags.input.names)?;
                // A mistyped path should not wait for a build.
                flowc_runtime::input::Files::new(&catalog.pipeline, &flags.input)?;
                if engine == Engine::Native {
                    let plan = self.lower(&catalog, lowering.native_only)?;
                    return hand_over(
                        &generate(&catalog, &plan).build(&build::cache_folder()?)?,
                        &flags,
                    );
                } else if lowering.native_only {
                    self.lower(&catalog, true)?;
                }
                interpret(catalog.pipeline, flags, Box::new(std::io::stdout()))?;
            }
            Command::Drift { mut catalog, input } => {
                catalog.as_written = false;
                let right = self.load(&catalog, &input.names)?;
                // Its warnings have just been shown.
                let options = Options { as_written: true, names: input.names.clone() };
                let as_written = catalog::load(catalog.path(), &options, &mut Report::default());
                print(&drift::drift(&right.pipeline, &self.settle(as_written)?.pipeline, input)?)?;
            }
            Command::Verify { catalog, lowering, input } => {
                let catalog = self.load(&catalog, &input.names)?;
                flowc_runtime::input::Files::new(&catalog.pipeline, &input)?;
                verify_catalog(&catalog, &self.lower(&catalog, lowering.native_only)?, input)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Shows the diagnostics so far, and fails if any is an error.
    fn settle<T>(&mut self, outcome: Option<T>) -> Result<T> {
        let errors = self.report.errors();
        let colour = std::io::stderr().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        drop(std::io::stderr().write_all(self.report.drain(colour).as_bytes()));
        outcome.filter(|_| errors == 0).ok_or_else(|| {
            Error::new(format!("stopped by {} in the catalog", counted(errors, "error")))
        })
    }

    fn load(&mut self, flags: &CatalogFlags, names: &[String]) -> Result<Catalog> {
        let catalog = catalog::load(
            flags.path(),
            &Options { as_written: flags.as_written, names: names.to_vec() },
            &mut self.report,
        );
        if catalog.as_ref().is_some_and(|catalog| catalog.collections.is_empty()) {
            let path = flags.path().display();
            self.report.add(Diagnostic::warning(format!("`{path}` defines no collections")));
        }
        self.settle(catalog)
    }

    /// Lowers, and warns of what is right by the rules but may not be what the author meant.
    fn review(&mut self, catalog: &Catalog) -> Result<Plan> {
        let plan = lower::lower(catalog);
        for derivation in &plan.derivations {
            for (transform, statement) in &derivation.early {
                let lambda = &catalog.transforms(derivation.id)[*transform].lambda;
                self.report.add(
                    Diagnostic::warning(
                        "this side of a join also publishes rows whose match has not come yet",
                    )
                    .at(&lambda.statements[*statement].span)
                    .help(
                        "such a row stays, unless the other side overwrites it under the same key",
                    ),
                );
            }
        }
        self.settle(Some(plan))
    }

    fn lower(&mut self, catalog: &Catalog, native_only: bool) -> Result<Plan> {
        let plan = lower::lower(catalog);
        for derivation in plan.derivations.iter().filter(|_| native_only) {
            let Some(why) = &derivation.fallback else { continue };
            let definition = &catalog.collections[derivation.id].definition;
            let statement = why.at.map(|(transform, statement)| {
                &catalog.transforms(derivation.id)[transform].lambda.statements[statement]
            });
            let refusal = Diagnostic::error(format!(
                "`{}` needs the SQLite operator, because {}",
                definition.name, why.reason
            ));
            let help = why.rewrite.map_or(String::new(), |rewrite| format!("{rewrite}; or "));
            self.report.add(
                refusal
                    .at(statement.map_or(&definition.span, |statement| &statement.span))
                    .help(format!("{help}leave out --native-only")),
            );
        }
        self.settle(Some(plan))
    }
}

fn generate(catalog: &Catalog, plan: &Plan) -> Crate {
    Crate::of_pipeline(emit::emit(&catalog.pipeline, plan))
}

/// Lets the pipeline take this process's place, so that signals reach it directly.
fn hand_over(binary: &Path, flags: &RunFlags) -> Result<ExitCode> {
    let mut process = Process::new(binary);
    process.args(flags.to_arguments());
    #[cfg(unix)]
    let status: std::io::Result<std::process::ExitStatus> =
        Err(std::os::unix::process::CommandExt::exec(&mut process));
    #[cfg(not(unix))]
    let status = process.status();
    let status =
        status.map_err(|cause| Error::io(format!("run `{}`", binary.display()), &cause))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn verify_catalog(catalog: &Catalog, plan: &Plan, input: InputFlags) -> Result<()> {
    let binary = generate(catalog, plan).build(&build::cache_folder()?)?;
    let verdict = verify::verify(&catalog.pipeline, plan, || Process::new(&binary), input)?;
    for derivation in &plan.derivations {
        let name = &catalog.pipeline.collections[derivation.id].name;
        match &derivation.unstable {
            Unstable::Everything => tell(format_args!(
                "skipped all of `{name}`, which depends on random() or the current time"
            )),
            Unstable::Fields(fields) => {
                fields.iter().for_each(|field| tell(format_args!("skipped `/{field}` of `{name}`, which depends on random() or the current time")));
            }
        }
    }
    tell(format_args!(
        "the compiled pipeline agrees with SQLite on {} in {}",
        counted(verdict.rows, "row version"),
        counted(verdict.commits, "commit")
    ));
    verdict.stopped.map_or(Ok(()), |fault| Err(fault.at("then both stopped")))
}
