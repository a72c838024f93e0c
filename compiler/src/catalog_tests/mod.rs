//! Runs a catalog's tests.
//!
//! A test becomes a fixture, with a commit for each ingest. Each verify is a run of the fixture so
//! far, so either engine serves, and nothing outlives a test.

mod diff;
mod engine;
mod script;

use std::path::Path;

use flowc_runtime::error::{Result, counted};

use crate::catalog::{self, Catalog, Options, Step, Test};
use crate::diagnostic::{Diagnostic, Report, Sources, renderer_for};
pub use engine::Engine;
use script::Script;

/// Which tests to run, and which of their verify steps.
pub struct Choice<'n>(pub &'n [String]);

impl Choice<'_> {
    /// A name is a test's, or that of a collection that it verifies.
    pub fn check(&self, catalog: &Catalog, report: &mut Report) {
        let verified =
            catalog.tests.iter().flat_map(|test| &test.steps).filter(|step| !step.is_ingest);
        let tests = || catalog.tests.iter().map(|test| test.name.as_str());
        let known: Vec<_> = tests().chain(verified.map(|step| step.collection.as_str())).collect();
        for name in self.0.iter().filter(|name| !known.contains(&name.as_str())) {
            let unknown = Diagnostic::error(format!(
                "no test is named `{name}`, or verifies a collection of that name"
            ));
            report.add(
                unknown
                    .help(format!("the tests are: {}", Vec::from_iter(tests()).join(", ")))
                    .suggest(name, &known),
            );
        }
    }

    fn has_whole(&self, test: &Test) -> bool {
        self.0.is_empty() || self.0.contains(&test.name)
    }

    fn has_verify(&self, test: &Test, step: &Step) -> bool {
        !step.is_ingest && (self.has_whole(test) || self.0.contains(&step.collection))
    }

    fn has(&self, test: &Test) -> bool {
        self.has_whole(test) || test.steps.iter().any(|step| self.has_verify(test, step))
    }
}

/// Reports what Estuary refuses in a test before running it.
pub fn check(catalog: &Catalog, choice: &Choice, report: &mut Report) {
    for step in catalog.tests.iter().filter(|test| choice.has(test)).flat_map(|test| &test.steps) {
        script::check(catalog, step, report);
    }
}

/// Runs the chosen tests, and gives whether all passed. `catalog` was loaded for tests from `path`.
pub fn run_all(
    catalog: &Catalog,
    path: &Path,
    sources: &Sources,
    choice: &Choice,
    engine: &Engine,
    print: fn(&str) -> Result<()>,
) -> Result<bool> {
    let (mut passed, mut failed) = (0, 0);
    for (index, test) in catalog.tests.iter().enumerate().filter(|(_, test)| choice.has(test)) {
        let Err(mut failure) = run(catalog, test, sources, choice, engine) else {
            passed += 1;
            print(&format!("test {} ... ok\n", test.name))?;
            continue;
        };
        failed += 1;
        if catalog.has_tables() && passes_as_written(path, index, choice) {
            failure.help = Some(
                "it passes with --as-written, so it expects Estuary's result, in which an update \
                 or a delete takes nothing back"
                    .into(),
            );
        }
        let rendered = sources.render(&failure, &renderer_for(&std::io::stdout()));
        print(&format!("test {} ... FAILED\n\n{rendered}\n\n", test.name))?;
    }
    print(&format!("{}: {passed} passed, {failed} failed\n", counted(passed + failed, "test")))?;
    Ok(failed == 0)
}

fn passes_as_written(path: &Path, test: usize, choice: &Choice) -> bool {
    let (options, mut report) =
        (Options { as_written: true, for_tests: true, ..Options::default() }, Report::default());
    catalog::load(path, &options, &mut report).is_some_and(|catalog| {
        catalog.tests.get(test).is_some_and(|test| {
            run(&catalog, test, &report.sources, choice, &Engine::Interpreter).is_ok()
        })
    })
}

fn run(
    catalog: &Catalog,
    test: &Test,
    sources: &Sources,
    choice: &Choice,
    engine: &Engine,
) -> Result<(), Diagnostic> {
    let (mut script, mut unsupported) = (Script::new(catalog), None);
    for (number, step) in (1..).zip(&test.steps) {
        let failed = |fault: Diagnostic| {
            let action = if step.is_ingest { "ingest into" } else { "verify" };
            let title = format!(
                "test `{}` failed at step {number}, {action} `{}`",
                test.name, step.collection
            );
            let description =
                step.description.iter().map(|text| format!("the step is: {}", text.trim_end()));
            let notes = description.chain([fault.message]).chain(fault.notes).collect();
            Diagnostic {
                notes,
                help: fault.help,
                ..Diagnostic::error(title).at(fault.span.as_ref().unwrap_or(&step.span))
            }
        };
        let is_verified = choice.has_verify(test, step);
        if let Some(why) = catalog.blocked.get(&step.collection) {
            // The other steps are still worth running.
            unsupported = unsupported
                .or(is_verified.then(|| failed(Diagnostic { span: None, ..why.clone() })));
        } else if step.is_ingest {
            script.ingest(step).map_err(failed)?;
        } else {
            script.wait_for(Some(&step.collection));
            if is_verified {
                let held = engine
                    .run(&script, sources)
                    .and_then(|output| diff::documents_of(catalog, step, &output));
                held.and_then(|held| diff::compare(catalog, step, &held)).map_err(failed)?;
            }
        }
    }
    if script.wait_for(None) || test.steps.last().is_some_and(|last| last.is_ingest) {
        engine.run(&script, sources).map_err(|fault| {
            let title = format!("test `{}` failed after its last step", test.name);
            Diagnostic {
                notes: vec![fault.message],
                help: fault.help,
                ..Diagnostic::error(title).at(&test.span)
            }
        })?;
    }
    unsupported.map_or(Ok(()), Err)
}
