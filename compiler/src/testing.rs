//! The compiler's stages, for the project's own tests. This is not a stable interface.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::run::flags::{InputFlags, RunFlags};
use quote::{format_ident, quote};

use crate::build::Crate;
use crate::catalog::{self, Catalog, Options};
use crate::diagnostic::Report;
use crate::interpreter::interpret;
use crate::plan::{self, Plan};
use crate::rel::{Members, OnFailure};
pub use crate::verify::Verdict;
use crate::{compare, emit, explain, verify};

pub struct Compilation {
    catalog: Catalog,
    plan: Plan,
    report: Report,
}

impl Compilation {
    /// Fails with the rendered diagnostics.
    pub fn new(path: &Path, as_written: bool) -> Result<Compilation, String> {
        let mut report = Report::default();
        let catalog =
            catalog::load(path, &Options { as_written, ..Options::default() }, &mut report)
                .ok_or_else(|| report.drain(&annotate_snippets::Renderer::plain()))?;
        let plan = plan::compile(&catalog, OnFailure::Stop);
        Ok(Compilation { catalog, plan, report })
    }

    /// The same catalog, as it is planned for `--rejects`.
    #[must_use]
    pub fn rejecting(self) -> Compilation {
        Compilation { plan: plan::compile(&self.catalog, OnFailure::SetAside), ..self }
    }

    pub fn explain(&self) -> String {
        explain::explain(
            &self.catalog,
            &self.plan,
            &self.report.sources,
            &[],
            explain::Format::Text,
        )
    }

    /// The generated modules, one after another.
    pub fn rust(&self) -> String {
        let files = emit::emit(&self.catalog.pipeline, &self.plan);
        files
            .iter()
            .filter(|(name, _)| name.ends_with(".rs"))
            .map(|(name, text)| format!("// ---- {name}\n{text}\n"))
            .collect()
    }

    /// Each derivation's name, and why it is on the SQLite operator if it is.
    pub fn fallbacks(&self) -> Vec<(&str, Option<&str>)> {
        let derivations = self.plan.derivations.iter();
        derivations
            .map(|d| {
                (
                    self.catalog.pipeline.collections[d.id].name.as_str(),
                    d.findings.fallback.as_ref().map(|why| why.reason.as_str()),
                )
            })
            .collect()
    }

    /// The derivations that a comparison has to skip altogether.
    pub fn uncompared(&self) -> Vec<&str> {
        let unstable =
            self.plan.derivations.iter().filter(|each| each.findings.unstable == Members::All);
        unstable.map(|each| self.catalog.pipeline.collections[each.id].name.as_str()).collect()
    }

    /// Compares the interpreter with the pipeline that `binary` starts.
    pub fn verify(&self, binary: impl Fn() -> Command, input: InputFlags) -> Result<Verdict> {
        verify::verify(&self.catalog.pipeline, &self.plan, binary, input, true)
    }

    /// The names of its derivations.
    pub fn names(&self) -> Vec<String> {
        self.fallbacks().into_iter().map(|(name, _)| name.to_owned()).collect()
    }

    pub fn interpret(&self, flags: RunFlags, output: File) -> Result<()> {
        interpret(
            self.catalog.pipeline.clone(),
            RunFlags { quiet: true, ..flags },
            Box::new(output),
        )
    }

    /// Compares what the compiled pipeline and the interpreter have written, and counts the rows.
    pub fn compare(&self, changes: bool, outputs: [&[u8]; 2]) -> Result<usize> {
        compare::compare(&self.catalog.pipeline, &self.plan, changes, outputs).map(|(_, rows)| rows)
    }
}

/// Builds one binary whose first argument says which of `compilations` to run.
pub fn build_together<'c>(
    compilations: impl IntoIterator<Item = &'c Compilation>,
    cache: &Path,
) -> Result<PathBuf, Error> {
    let (mut together, mut modules) = (Crate::empty(), Vec::new());
    for (index, compilation) in compilations.into_iter().enumerate() {
        modules.push(format_ident!("pipeline_{index}"));
        together.add_module(
            &format!("pipeline_{index}"),
            emit::emit(&compilation.catalog.pipeline, &compilation.plan),
        );
    }
    let main = quote! {
        #(mod #modules;)*
        fn main() -> std::process::ExitCode {
            let index = std::env::args().nth(1).and_then(|index| index.parse::<usize>().ok());
            let compiled = [#(#modules::COMPILED),*][index.expect("a pipeline's number")];
            generated::main([compiled; 2], generated::Connectors::NONE, std::env::args_os().skip(1))
        }
    };
    together.0.insert("src/main.rs".into(), emit::main_file(&main));
    together.build(&crate::cache::Cache::unlimited(cache))
}
