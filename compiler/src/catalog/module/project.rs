//! A derivation's `using.python` or `using.typescript`. Nothing here runs any of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use flowc_runtime::json::Pointer;
use flowc_runtime::spec::module::Language;
use flowc_runtime::spec::task::secret_variable;
use regex::Regex;
use serde_json::{Value, json};

use crate::catalog::files::Files;
use crate::catalog::load::is_token;
use crate::catalog::task::object_at;
use crate::catalog::yaml::Node;
use crate::catalog::{BuiltSchema, schemas};
use crate::diagnostic::{Diagnostic, Report, Span};

/// A single `module` is a project of one file.
pub struct Project {
    pub language: Language,
    pub files: BTreeMap<String, String>,
    pub entry: String,
    pub missing: Vec<Missing>,
    pub requirements: Vec<String>,
    /// The module's `config`. It is null only for a single Python file that has none.
    pub config: Value,
    /// The schemas of the `config` and of each transform's `lambda`.
    pub schemas: [Option<BuiltSchema>; 2],
    pub secrets: Vec<(Pointer, String)>,
    pub environment: BTreeMap<String, String>,
}

/// A file that the catalog names, and that is not there yet.
pub struct Missing {
    pub name: String,
    pub path: PathBuf,
    pub span: Span,
}

fn matches(pattern: &'static str) -> Regex {
    Regex::new(pattern).expect("the patterns are literals")
}

/// Formats a dependency for pip, and refuses one that pip would read as an option or a path.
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

pub fn is_variable(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Whether it stays within the folder that it is joined to.
fn is_inner_path(path: &str) -> bool {
    path.split('/').all(|part| is_token(part) && part != "." && part != "..")
}

fn ignored(derivation: &str, setting: &Node, help: &str) -> Diagnostic {
    Diagnostic::warning(format!("`{derivation}` ignores this setting"))
        .at(&setting.key_span())
        .help(help)
}

impl Project {
    pub fn parse(
        name: &str,
        language: Language,
        [derive, using]: [&Node; 2],
        files: &mut Files,
        report: &mut Report,
    ) -> Result<Project, Diagnostic> {
        let fields = ["dependencies", "config", "environment", "files", "module", "spec"];
        using.allow(&fields[usize::from(language != Language::Python)..], report);
        if !is_inner_path(name) {
            return Err(using
                .error(format!("`{name}` cannot be the name of a module's types"))
                .help("no part of it may be `.` or `..`"));
        }
        let listed = using.entries_of("dependencies", report);
        let mut project = Project {
            language,
            files: BTreeMap::new(),
            entry: String::new(),
            missing: Vec::new(),
            requirements: listed
                .iter()
                .filter_map(|(name, version)| report.ok(requirement(name, version)))
                .collect(),
            config: if language == Language::Python && using.get("files").is_none() {
                Value::Null
            } else {
                json!({})
            },
            schemas: [None, None],
            secrets: Vec::new(),
            environment: BTreeMap::new(),
        };
        match (using.get("module"), using.get("files")) {
            (Some(module), None) => project.add_module(&module, files, report)?,
            (None, Some(listed)) => project.add_files(name, &listed, files, report)?,
            _ => {
                return Err(using
                    .error("expected either `module` or `files`")
                    .help("name the module's file, as in `module: orders.ts`"));
            }
        }
        project.add_settings(name, [derive, using], files, report)?;
        Ok(project)
    }

    /// Adds the file that `node` names as `path`, or else notes that it is missing.
    fn read(
        &mut self,
        path: &str,
        node: &Node,
        files: &Files,
        report: &mut Report,
    ) -> Result<(), Diagnostic> {
        let missing = files.resolve(node)?.to_file_path().ok().filter(|path| !path.exists());
        let text =
            if missing.is_none() { files.text(node, report)?.content } else { String::new() };
        let name: String = node.parse()?;
        self.missing.extend(missing.map(|path| Missing { name, path, span: node.span() }));
        self.files.insert(path.into(), text);
        Ok(())
    }

    fn add_module(
        &mut self,
        node: &Node,
        files: &Files,
        report: &mut Report,
    ) -> Result<(), Diagnostic> {
        let (written, ending): (String, _) =
            (node.parse()?, if self.language == Language::Python { ".py" } else { ".ts" });
        if written.contains(char::is_whitespace) {
            self.entry = format!("inline-module{ending}");
            self.files.insert(self.entry.clone(), written);
            return Ok(());
        }
        let own = written.rsplit('/').next().filter(|own| is_token(own) && own.ends_with(ending));
        self.entry = own.map_or(format!("module{ending}"), str::to_owned);
        self.read(&self.entry.clone(), node, files, report)
    }

    fn add_files(
        &mut self,
        derivation: &str,
        listed: &Node,
        files: &Files,
        report: &mut Report,
    ) -> Result<(), Diagnostic> {
        let is_inline = listed.value().is_object();
        let named = |item: Node| Ok((item.parse()?, item));
        let all = if is_inline {
            listed.entries(report)
        } else {
            listed.items(report).into_iter().map(named).collect::<Result<_, Diagnostic>>()?
        };
        for (path, node) in all {
            if !is_inner_path(&path) || path.split('/').next() == Some("flow_generated") {
                let help = "give a path below the catalog's folder, without `..`, of letters, digits, `-`, `_` and `.`";
                return Err(node
                    .error(format!("{path:?} cannot be a file of a project"))
                    .help(help));
            } else if is_inline {
                self.files.insert(path.clone(), node.parse()?);
            } else {
                self.read(&path, &node, files, report)?;
            }
            self.read_manifest(&path)
                .map_err(|cause| node.error(format!("cannot read `{path}`: {cause}")))?;
        }
        let (folder, file) = (
            derivation.rsplit('/').next().unwrap_or(derivation),
            if self.language == Language::Python { "__init__.py" } else { "mod.ts" },
        );
        self.entry = format!("{folder}/{file}");
        match self.files.contains_key(&self.entry) {
            true => Ok(()),
            false => Err(listed
                .error(format!("the `files` lack `{}`", self.entry))
                .help("list it, and put the `Derivation` there")),
        }
    }

    fn read_manifest(&mut self, path: &str) -> Result<(), Box<dyn std::error::Error>> {
        match (self.language, path, &self.files[path]) {
            (_, _, text) if text.is_empty() => {}
            (Language::TypeScript, "deno.json", text) => drop(serde_json::from_str::<Value>(text)?),
            (Language::Python, "pyproject.toml", text) => {
                let manifest: toml::Table =
                    toml::from_str(text).map_err(|error| error.message().to_owned())?;
                let listed = manifest
                    .get("project")
                    .and_then(|project| project.get("dependencies"))
                    .cloned();
                let listed: Vec<String> =
                    listed.map(toml::Value::try_into).transpose()?.unwrap_or_default();
                // Every environment has Pydantic 2, and so projects that ask for no more share one.
                self.requirements.extend(
                    listed
                        .into_iter()
                        .filter(|each| !["pydantic", "pydantic>=2"].contains(&each.as_str())),
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn add_settings(
        &mut self,
        name: &str,
        [derive, using]: [&Node; 2],
        files: &mut Files,
        report: &mut Report,
    ) -> Result<(), Diagnostic> {
        if let Some(node) = using.get("config") {
            self.config = Value::Object(object_at(&node, files, report)?.parse()?);
            if self.config.get("sops").is_some() {
                return Err(node.error("flowc does not decrypt what sops has encrypted").help(
                    "write the `config` in plain text, and name its secrets under `secrets`",
                ));
            }
        }
        if let Some(spec) = using.get("spec") {
            spec.allow(&["configSchema", "oauth2", "resourceConfigSchema"], report);
            self.schemas = ["configSchema", "resourceConfigSchema"]
                .map(|field| schemas::build(files, &spec.get(field)?, None, report));
            spec.get("oauth2").inspect(|node| {
                report.add(ignored(name, node, "give the token as one of the `secrets`"))
            });
        }
        for (place, secret) in derive.entries_of("secrets", report) {
            let place = Pointer::parse(&place).filter(|place| !place.0.is_empty());
            let place = place.ok_or_else(|| {
                Diagnostic::error("expected a place in the `config`, such as `/apiKey`")
                    .at(&secret.key_span())
            })?;
            self.secrets.push((place, secret_variable(&secret.parse::<String>()?)));
        }
        for (variable, value) in using.entries_of("environment", report) {
            // Deno reads these itself, and some would change what a module may do.
            let is_of_runtime = ["DENO_", "LD_", "DYLD_", "NODE_OPTIONS", "NPM_", "JSR_"]
                .iter()
                .any(|start| variable.starts_with(start));
            if !is_variable(&variable) || is_of_runtime || variable == "PATH" {
                return Err(Diagnostic::error(format!(
                    "a module cannot set a variable called {variable:?}"
                ))
                .at(&value.key_span()));
            }
            self.environment.insert(
                variable,
                value.value().as_str().map_or_else(|| value.value().to_string(), str::to_owned),
            );
        }
        derive.get("egress").inspect(|node| {
            report.add(ignored(name, node, "list a TypeScript module's `hosts` in flowc.toml"))
        });
        Ok(())
    }

    /// Whether the module's text defines a method that keeps state. The worker refuses a module
    /// that gets such a method in another way, as by inheritance.
    pub fn keeps_state(&self) -> bool {
        static PYTHON: LazyLock<Regex> =
            LazyLock::new(|| matches(r"(?m)^\s+(async\s+)?def\s+(flush|start_commit)\s*\("));
        static TYPESCRIPT: LazyLock<Regex> = LazyLock::new(|| {
            matches(
                r"(?m)(^|[;{}]|\*/)[ \t]*((public|override|async|readonly)\s+)*(this\.)?(flush|startCommit)\s*[(=:]",
            )
        });
        let method = if self.language == Language::Python { &PYTHON } else { &TYPESCRIPT };
        self.files.values().any(|text| method.is_match(text))
    }
}
