//! Derivations that are programs. The languages differ here only in their names and their generated types.

mod project;
mod python;
mod typescript;

use std::time::Duration;

use flowc_runtime::spec::module::{Language, Method, Module};
use toml::Spanned;

pub use project::Project;

use super::settings::{DerivationSettings, Settings};
use super::test::INLET;
use super::{BuiltSchema, Catalog, Definition, Derive};
use crate::diagnostic::{Diagnostic, Report};

const TIMEOUT_SECONDS: u32 = 60;
const MAX_WORKERS: u16 = 256;

/// The schemas and methods from which a module's types are generated.
struct Interface<'c> {
    project: &'c Project,
    written: &'c BuiltSchema,
    transforms: Vec<Reader<'c>>,
}

struct Reader<'c> {
    method: &'c Method,
    source: &'c BuiltSchema,
    /// True for the transform through which tests ingest into the derivation. The module has no
    /// method for it.
    is_inlet: bool,
}

impl Catalog {
    /// Reports what Deno finds wrong with each TypeScript module, none of which it runs.
    pub fn check_types(&self, report: &mut Report) -> flowc_runtime::error::Result<()> {
        for (spec, written) in self.pipeline.collections.iter().zip(&self.collections) {
            let module = spec.module().filter(|module| module.language == Language::TypeScript);
            if let Some(faults) =
                module.map(flowc_runtime::lambda::module::check_types).transpose()?.flatten()
            {
                let error = Diagnostic::error(format!(
                    "the module of `{}` fails `deno check`:\n{faults}",
                    spec.name
                ));
                report.add(error.at(&written.definition.span));
            }
        }
        Ok(())
    }

    pub(super) fn module(
        &self,
        definition: &Definition,
        derive: &Derive,
        settings: &Settings,
        report: &mut Report,
    ) -> Option<Module> {
        let project = derive.module.as_ref()?;
        let (language, mut methods) = (project.language, Vec::<Method>::new());
        for transform in &derive.transforms {
            let (name, read, reserved) = match language {
                Language::Python => python::names_of(&transform.name),
                Language::TypeScript => typescript::names_of(&transform.name),
            };
            if reserved.contains(&name.as_str())
                || methods.iter().any(|taken| taken.name == name || taken.read == read)
            {
                let clash = Diagnostic::error(format!(
                    "the {language} name `{name}` of this transform is taken"
                ));
                report.add(clash.at(&transform.span).help("rename the transform"));
            }
            let shuffle = transform.shuffle.iter().map(|(pointer, _)| pointer.clone()).collect();
            let is_inlet = transform.name == INLET;
            let mut resource =
                if is_inlet { Default::default() } else { transform.resource.clone() };
            (language == Language::Python)
                .then(|| python::add_defaults(&mut resource, &project.schemas[1]));
            methods.push(Method { name, read, shuffle, resource });
        }
        let transforms = derive.transforms.iter().zip(&methods).map(|(transform, method)| {
            let source = &self.collections[self.find(&transform.source)?].definition.read;
            Some(Reader { method, source, is_inlet: transform.name == INLET })
        });
        let interface = Interface {
            project,
            written: definition.written(),
            transforms: transforms.collect::<Option<_>>()?,
        };
        let mut config = project.config.clone();
        let (types, types_name) = match language {
            Language::Python => {
                python::add_defaults(&mut config, &project.schemas[0]);
                (python::types(&interface)?, python::package(&definition.name))
            }
            Language::TypeScript => {
                (typescript::types(&interface), format!("{}.ts", definition.name))
            }
        };
        let unset = DerivationSettings::default();
        let own = settings.derivations.get(definition.name.as_str()).unwrap_or(&unset);
        check_settings(project, own, settings, report);
        let plain =
            |names: &[Spanned<String>]| names.iter().map(|name| name.get_ref().clone()).collect();
        Some(Module {
            language,
            files: project.files.clone(),
            entry: project.entry.clone(),
            types,
            types_name,
            methods,
            requirements: project.requirements.clone(),
            keeps_state: project.keeps_state(),
            timeout: Duration::from_secs(own.timeout.map_or(TIMEOUT_SECONDS, u32::from).into()),
            workers: own.workers.as_ref().map(|workers| *workers.get_ref()),
            config,
            secrets: project.secrets.clone(),
            environment: project.environment.clone(),
            hosts: plain(&own.hosts),
            variables: plain(&own.variables),
        })
    }
}

fn check_settings(
    project: &Project,
    own: &DerivationSettings,
    settings: &Settings,
    report: &mut Report,
) {
    let is_host = |host: &str| {
        let name = host.strip_prefix("*.").unwrap_or(host);
        name.contains(char::is_alphanumeric)
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:[]".contains(c))
    };
    for host in own.hosts.iter().filter(|host| !is_host(host.get_ref())) {
        let error = Diagnostic::error(format!("{:?} is not a host", host.get_ref()))
            .at(&settings.span(host));
        report.add(error.help("write `api.example.com`, or with a port `api.example.com:443`"));
    }
    for name in own.variables.iter().filter(|name| !project::is_variable(name.get_ref())) {
        report.add(
            Diagnostic::error(format!("{:?} is not the name of a variable", name.get_ref()))
                .at(&settings.span(name)),
        );
    }
    if let Some(grant) = own
        .hosts
        .iter()
        .chain(&own.variables)
        .next()
        .filter(|_| project.language == Language::Python)
    {
        report.add(
            Diagnostic::warning("a Python module is not confined, so this has no effect")
                .at(&settings.span(grant)),
        );
    }
    match &own.workers {
        Some(workers) if workers.get_ref().get() > MAX_WORKERS => report.add(
            Diagnostic::error(format!("a module can have at most {MAX_WORKERS} workers"))
                .at(&settings.span(workers)),
        ),
        Some(workers) if workers.get_ref().get() > 1 && project.keeps_state() => report.add(
            Diagnostic::warning("the module keeps state, so it has only one worker")
                .at(&settings.span(workers)),
        ),
        _ => {}
    }
}

/// What `flowc generate` writes as the missing file that the catalog calls `name`.
pub fn starter(module: &Module, name: &str) -> String {
    match (module.language, name) {
        (Language::TypeScript, "deno.json") => typescript::MANIFEST.into(),
        (Language::Python, "pyproject.toml") => python::MANIFEST.into(),
        _ if module.files.len() > 1 && name != module.entry => String::new(),
        (Language::Python, _) => python::stub(module),
        (Language::TypeScript, _) => typescript::stub(module),
    }
}
