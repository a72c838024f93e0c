//! A derivation's `using.python`. Nothing here runs any of it.

use std::path::PathBuf;
use std::sync::LazyLock;

use regex::Regex;

use super::files::Files;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report};

pub struct Module {
    pub source: String,
    /// What a traceback calls it.
    pub file: String,
    /// Where it should be, if it is not there yet.
    pub missing: Option<PathBuf>,
    pub requirements: Vec<String>,
}

fn matches(pattern: &'static str) -> Regex {
    Regex::new(pattern).expect("the patterns are literals")
}

/// As pip takes it. It can be neither an option nor a path.
fn requirement(name: &str, node: &Node) -> Result<String, Diagnostic> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| matches(r"^[A-Za-z0-9][\w.-]*(\[[\w.,\s-]+\])?$"));
    if !NAME.is_match(name) {
        return Err(Diagnostic::error(format!("{name:?} is not the name of a package"))
            .at(&node.key_span()));
    }
    match node.value().as_str().or(node.value().is_null().then_some("")).map(str::trim) {
        Some("" | "*") => Ok(name.into()),
        Some(exact) if exact.starts_with(|c: char| c.is_ascii_digit()) => {
            Ok(format!("{name}=={exact}"))
        }
        Some(range) if range.starts_with(['<', '>', '=', '!', '~', '@']) => {
            Ok(format!("{name}{range}"))
        }
        _ => Err(node
            .error("expected a version specifier in quotes")
            .help(r#"write it as ">=1.2", or "*" for any"#)),
    }
}

impl Module {
    pub fn parse(
        derivation: &str,
        config: &Node,
        files: &Files,
        report: &mut Report,
    ) -> Result<Module, Diagnostic> {
        config.allow(&["dependencies", "module"], report);
        let listed = config.entries_of("dependencies", report);
        let requirements = listed
            .iter()
            .filter_map(|(name, version)| report.ok(requirement(name, version)))
            .collect();
        let node = config.require("module")?;
        let written: String = node.parse()?;
        if written.contains(char::is_whitespace) {
            return Ok(Module {
                source: written,
                file: format!("<module of {derivation}>"),
                missing: None,
                requirements,
            });
        }
        let missing = files.resolve(&node)?.to_file_path().ok().filter(|path| !path.exists());
        let source =
            if missing.is_none() { files.text(&node, report)?.content } else { String::new() };
        Ok(Module { source, file: written, missing, requirements })
    }

    /// Going by its text. The worker refuses a module that comes by these methods in another way.
    pub fn keeps_state(&self) -> bool {
        static METHOD: LazyLock<Regex> =
            LazyLock::new(|| matches(r"(?m)^\s+(async\s+)?def\s+(flush|start_commit)\s*\("));
        METHOD.is_match(&self.source)
    }
}
