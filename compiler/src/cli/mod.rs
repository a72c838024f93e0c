//! Carries out a command.

mod arguments;
mod binary;
mod flowctl;
mod state;

use std::io::Write;
use std::process::{Command as Process, ExitCode};

use clap::{CommandFactory, Parser};
use flowc_runtime::error::{Error, Result, counted, tell};
use flowc_runtime::interpreter::Model;
use flowc_runtime::run::Run;
use flowc_runtime::run::flags::{Format, InputFlags, OutputFlags, RunFlags};

use crate::cache::Cache;
use crate::catalog::{self, Catalog, Options};
use crate::diagnostic::{Diagnostic, Report, renderer_for};
use crate::interpreter::{interpret, interpret_as};
use crate::optimize::Stage;
use crate::plan::{self, Plan};
use crate::rel::OnFailure;
use crate::{catalog_tests, discover, drift, explain, lint, scaffold, verify};
use arguments::{CacheCommand, CatalogFlags, Cli, Command, Engine, SkillsCommand, TextOrJson};
use binary::{binary_for, deliver, generate, hand_over, measure};

/// The `flowc` command.
pub fn main() -> ExitCode {
    let command = Cli::try_parse().unwrap_or_else(|error| flowctl::explained(error).exit()).command;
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
            Command::Init { folder } => scaffold::init(&folder)?,
            Command::Skills(SkillsCommand::Install { folder, force }) => {
                scaffold::install_skills(&folder, force)?
            }
            Command::Generate { catalog: flags } => {
                let catalog = catalog::load(
                    flags.path(),
                    &Options { for_generating: true, ..Options::default() },
                    &mut self.report,
                );
                scaffold::generate(&self.settle(catalog)?, flags.path())?;
            }
            Command::Check { catalog, only, types, format } => {
                return self.check(&catalog, &only.names, types, format);
            }
            Command::Test { catalog, names, engine, lowering } => {
                return self.test(&catalog, &names, engine, lowering.native_only);
            }
            Command::Preview { catalog, format, input } => self.preview(catalog, format, input)?,
            Command::Explain { catalog, format, stage, analyze, input } => {
                self.explain(&catalog, (format, stage), analyze, input)?
            }
            Command::Build { catalog, only, lowering, output, emit } => {
                let catalog = self.load(&catalog, &only.names)?;
                let plan = self.lower(&catalog, lowering.native_only, OnFailure::Stop)?;
                let generated = generate(
                    &catalog,
                    &plan,
                    Some(&plan::compile(&catalog, OnFailure::SetAside)),
                    None,
                );
                print(&format!("{}\n", deliver(&generated, output, emit)?.display()))?;
            }
            Command::Run { catalog, lowering, engine, flags } => {
                return self.run(&catalog, engine, lowering.native_only, *flags);
            }
            Command::Status(flags) => state::status(flags)?,
            Command::Show(flags) => return self.show(flags),
            Command::State(command) => self.care_for_state(command)?,
            Command::Drift { catalog, input } => self.drift(catalog, input)?,
            Command::Verify { catalog, lowering, input } => {
                let catalog = self.load_for(&catalog, &input)?;
                let plan = self.lower(&catalog, lowering.native_only, OnFailure::of(&input))?;
                verify_catalog(&catalog, &plan, input)?;
            }
            Command::Discover { paths, source, name, files, as_written: _ } => {
                let catalog = match &paths[..] {
                    [] => Some(source.unwrap_or("flow.yaml".into())),
                    [only] if name.is_some() || discover::files::is_catalog(only) => {
                        Some(only.clone())
                    }
                    _ => None,
                };
                print(&match catalog {
                    Some(path) => {
                        discover::capture::discover(&path, name.as_deref(), &mut self.report)
                            .or_else(|error| self.settle(Some(())).and(Err(error)))?
                    }
                    None => discover::files::discover(&paths, &files)?,
                })?
            }
            Command::Cache { command: None } => print(&Cache::usual()?.describe())?,
            Command::Cache { command: Some(CacheCommand::Clean) } => Cache::usual()?.clean()?,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "flowc", &mut script);
                print(&String::from_utf8_lossy(&script))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn check(
        &mut self,
        flags: &CatalogFlags,
        names: &[String],
        types: bool,
        format: TextOrJson,
    ) -> Result<ExitCode> {
        let reviewed = self.review(flags, names, true);
        if let Some((catalog, _)) = reviewed.as_ref().filter(|_| types) {
            catalog.check_types(&mut self.report)?;
        }
        let errors = self.report.errors();
        let warnings = self.report.diagnostics.len() - errors;
        if format == TextOrJson::Json {
            let diagnostics: Vec<_> =
                self.report.take().iter().map(|each| self.report.sources.to_json(each)).collect();
            print(&format!(
                "{}\n",
                serde_json::json!({"diagnostics": diagnostics, "errors": errors, "warnings": warnings})
            ))?;
            return Ok(status(errors == 0));
        }
        let collections = counted(
            self.settle(reviewed)?.0.collections.iter().filter(|each| !each.is_internal()).count(),
            "collection",
        );
        let but = if warnings > 0 {
            format!(", but {}", counted(warnings, "warning"))
        } else {
            String::new()
        };
        tell(format_args!("no errors in {collections}{but}"));
        Ok(ExitCode::SUCCESS)
    }

    fn explain(
        &mut self,
        flags: &CatalogFlags,
        (format, stage): (explain::Format, Stage),
        analyze: bool,
        input: InputFlags,
    ) -> Result<()> {
        let refuse =
            |reason| Cli::command().error(clap::error::ErrorKind::ArgumentConflict, reason).exit();
        if analyze {
            input.demand_data();
        } else if input.fixture.is_some() || !input.input.is_empty() {
            refuse("only --analyze reads input: add that, or leave the input out");
        }
        if stage != Stage::Plan && (analyze || format != explain::Format::Text) {
            refuse("a stage before the plan is shown only as text, and cannot be run");
        }
        let (reviewed, on_failure) =
            (self.review(flags, &input.names, false), OnFailure::of(&input));
        let (catalog, stopping) = self.settle(reviewed)?;
        if stage != Stage::Plan {
            return print(&explain::show_stage(&catalog, on_failure, stage));
        }
        let plan = match on_failure {
            OnFailure::Stop => stopping,
            _ => plan::compile(&catalog, on_failure),
        };
        let measurements = if analyze { measure(&catalog, &plan, input)? } else { Vec::new() };
        print(&explain::explain(&catalog, &plan, &self.report.sources, &measurements, format))
    }

    fn test(
        &mut self,
        flags: &CatalogFlags,
        names: &[String],
        engine: Engine,
        native_only: bool,
    ) -> Result<ExitCode> {
        let options =
            Options { as_written: flags.as_written, for_tests: true, ..Options::default() };
        let (catalog, choice) =
            (catalog::load(flags.path(), &options, &mut self.report), catalog_tests::Choice(names));
        if let Some(catalog) = &catalog {
            choice.check(catalog, &mut self.report);
            catalog_tests::check(catalog, &choice, &mut self.report);
            if catalog.tests.is_empty() {
                self.report.add(
                    Diagnostic::warning("the catalog has no `tests`")
                        .help("`flowc init` writes an example of one"),
                );
            }
        }
        let catalog = self.settle(catalog)?;
        let plan = (engine == Engine::Native || native_only)
            .then(|| self.lower(&catalog, native_only, OnFailure::Stop))
            .transpose()?;
        let engine = match plan.filter(|_| engine == Engine::Native && !catalog.tests.is_empty()) {
            Some(plan) => {
                catalog_tests::Engine::Binary(binary_for(&catalog, &plan, &RunFlags::default())?)
            }
            None => catalog_tests::Engine::Interpreter,
        };
        catalog_tests::run_all(
            &catalog,
            flags.path(),
            &self.report.sources,
            &choice,
            &engine,
            print,
        )
        .map(status)
    }

    fn preview(
        &mut self,
        mut flags: CatalogFlags,
        format: Format,
        input: InputFlags,
    ) -> Result<()> {
        flags.as_written = true;
        let catalog = self.load_for(&flags, &input)?;
        let output = OutputFlags { format, bare: input.names.len() == 1, ..OutputFlags::default() };
        output.demand_sense();
        let (flags, model) = (
            RunFlags { input, output, ..RunFlags::default() },
            Model { previews: true, ..Model::default() },
        );
        interpret_as(catalog.pipeline, flags, model, Box::new(std::io::stdout())).map(drop)
    }

    fn run(
        &mut self,
        catalog: &CatalogFlags,
        engine: Engine,
        native_only: bool,
        mut flags: RunFlags,
    ) -> Result<ExitCode> {
        if engine == Engine::Sqlite && flags.cluster.hosts.is_some() {
            let reason = "the interpreter is one process: leave out --hosts, or --engine sqlite";
            Cli::command().error(clap::error::ErrorKind::ArgumentConflict, reason).exit();
        }
        flags.live.catalog = flags.live.materializes().then(|| catalog.path().into());
        let catalog = self.load(catalog, &flags.input.names)?;
        flags.demand_sense();
        // Mistakes in the flags should be reported before the build, not after it.
        Run::check(&catalog.pipeline, &flags)?;
        if engine == Engine::Native {
            let plan = self.lower(&catalog, native_only, OnFailure::of(&flags.input))?;
            return hand_over(&binary_for(&catalog, &plan, &flags)?, &flags);
        } else if native_only {
            self.lower(&catalog, true, OnFailure::Stop)?;
        }
        interpret(catalog.pipeline, flags, Box::new(std::io::stdout())).map(|()| ExitCode::SUCCESS)
    }

    fn drift(&mut self, mut flags: CatalogFlags, input: InputFlags) -> Result<()> {
        flags.as_written = false;
        self.load_for(&flags, &input)?;
        // Its warnings have just been shown.
        let [right, as_written] = [false, true].map(|as_written| {
            let options = Options {
                as_written,
                without_views: true,
                names: input.names.clone(),
                ..Options::default()
            };
            catalog::load(flags.path(), &options, &mut Report::default())
        });
        let right = right.ok_or_else(|| {
            Error::new("Estuary does not run views, so there is nothing to compare them with")
                .hint("use --name to choose derivations that read none")
        })?;
        print(&drift::drift(&right.pipeline, &self.settle(as_written)?.pipeline, input)?)
    }

    /// Shows the diagnostics so far, and fails if any is an error.
    fn settle<T>(&mut self, outcome: Option<T>) -> Result<T> {
        let errors = self.report.errors();
        drop(
            std::io::stderr()
                .write_all(self.report.drain(&renderer_for(&std::io::stderr())).as_bytes()),
        );
        outcome.filter(|_| errors == 0).ok_or_else(|| {
            Error::new(format!("stopped by {} in the catalog", counted(errors, "error")))
        })
    }

    fn open(&mut self, flags: &CatalogFlags, names: &[String]) -> Option<Catalog> {
        let options =
            Options { as_written: flags.as_written, names: names.to_vec(), ..Options::default() };
        let catalog = catalog::load_for_review(flags.path(), &options, &mut self.report)?;
        if catalog.collections.is_empty() && self.report.errors() == 0 {
            self.report.add(Diagnostic::warning(format!(
                "`{}` defines no collections",
                flags.path().display()
            )));
        }
        Some(catalog)
    }

    fn load(&mut self, flags: &CatalogFlags, names: &[String]) -> Result<Catalog> {
        let catalog = self.open(flags, names);
        self.settle(catalog)
    }

    /// Also checks the paths of the input, since a mistyped one should not wait for a build.
    fn load_for(&mut self, flags: &CatalogFlags, input: &InputFlags) -> Result<Catalog> {
        let catalog = self.load(flags, &input.names)?;
        input.demand_data();
        flowc_runtime::input::origin::Files::new(&catalog.pipeline, input)?;
        Ok(catalog)
    }

    /// Loads the catalog, and also warns of what is valid but probably unintended. If `whole` is
    /// set, the tests and the connectors are checked too.
    fn review(
        &mut self,
        flags: &CatalogFlags,
        names: &[String],
        whole: bool,
    ) -> Option<(Catalog, Plan)> {
        let catalog = self.open(flags, names)?;
        let plan = (self.report.errors() == 0).then(|| plan::compile(&catalog, OnFailure::Stop));
        lint::find(&catalog, &mut self.report);
        plan.iter().for_each(|plan| lint::find_in_plan(&catalog, plan, &mut self.report));
        if whole && names.is_empty() {
            catalog_tests::check(&catalog, &catalog_tests::Choice(&[]), &mut self.report);
            let warnings = catalog
                .tasks
                .iter()
                .flat_map(|task| task.obstacle.iter().chain(&task.ignored).chain(&task.left_out));
            warnings.for_each(|warning| self.report.add(warning.clone()));
        }
        Some((catalog, plan?))
    }

    /// `native_only` is about the plan that `explain` shows, whichever is asked for.
    fn lower(
        &mut self,
        catalog: &Catalog,
        native_only: bool,
        on_failure: OnFailure,
    ) -> Result<Plan> {
        let plan = plan::compile(catalog, on_failure);
        let stopping = (native_only && on_failure != OnFailure::Stop)
            .then(|| plan::compile(catalog, OnFailure::Stop));
        for derivation in
            stopping.as_ref().unwrap_or(&plan).derivations.iter().filter(|_| native_only)
        {
            let Some(why) = &derivation.findings.fallback else { continue };
            let definition = &catalog.collections[derivation.id].definition;
            let statement = why.at.map(|at| catalog.statement(derivation.id, at));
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

fn status(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn verify_catalog(catalog: &Catalog, plan: &Plan, input: InputFlags) -> Result<()> {
    let binary =
        binary_for(catalog, plan, &RunFlags { input: input.clone(), ..RunFlags::default() })?;
    let verdict = verify::verify(&catalog.pipeline, plan, || Process::new(&binary), input, false)?;
    verify::caveats(&catalog.pipeline, plan).into_iter().for_each(tell);
    tell(format_args!(
        "the compiled pipeline agrees with SQLite on {} in {}",
        counted(verdict.rows, "row version"),
        counted(verdict.commits, "commit")
    ));
    verdict.stopped.map_or(Ok(()), |fault| Err(fault.at("then both stopped")))
}
