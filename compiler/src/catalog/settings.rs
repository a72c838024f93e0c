//! `flowc.toml`: what flowc needs to know and `flowctl` would refuse in a catalog.

use std::collections::BTreeMap;
use std::path::PathBuf;

use flowc_runtime::spec::task::Overrides;
use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::files::Files;
use super::task::Task;
use super::{Catalog, Collection};
use crate::diagnostic::{Diagnostic, Report, Span};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    file: usize,
    pub sources: BTreeMap<Spanned<String>, SourceSettings>,
    pub derivations: BTreeMap<Spanned<String>, DerivationSettings>,
    pub views: BTreeMap<Spanned<String>, ViewSettings>,
    pub captures: BTreeMap<Spanned<String>, CaptureSettings>,
    pub materializations: BTreeMap<Spanned<String>, MaterializationSettings>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceSettings {
    pub kind: Option<SourceKind>,
    pub clock: Option<Spanned<String>>,
    pub key: Vec<Spanned<String>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Table,
    Log,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DerivationSettings {
    pub history: Vec<Spanned<String>>,
    /// How many seconds a module may spend on one document.
    pub timeout: Option<std::num::NonZeroU32>,
    /// How many processes run a module that keeps no state.
    pub workers: Option<Spanned<std::num::NonZeroU16>>,
    /// What a TypeScript module may reach.
    pub hosts: Vec<Spanned<String>>,
    pub variables: Vec<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ViewSettings {
    /// The query, or the name of its file.
    pub sql: Spanned<String>,
    pub key: Option<Vec<Spanned<String>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaptureSettings {
    slot: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MaterializationSettings {
    url: Option<Spanned<String>>,
    file: Option<PathBuf>,
}

impl Settings {
    /// Reads the file beside `catalog`, if there is one.
    pub fn load(files: &Files, catalog: &Url, report: &mut Report) -> Settings {
        let url = catalog
            .join("flowc.toml")
            .ok()
            .filter(|url| url.to_file_path().is_ok_and(|path| path.exists()));
        let Some(url) = url else { return Settings::default() };
        let loaded = files.read(&url, report).map_err(Diagnostic::error).and_then(|file| {
            let settings: Settings =
                toml::from_str(report.sources.text(file)).map_err(|error| {
                    Diagnostic::error(error.message())
                        .at(&Span { file, range: error.span().unwrap_or_default() })
                })?;
            Ok(Settings { file, ..settings })
        });
        report.ok(loaded).unwrap_or_default()
    }

    pub fn span<T>(&self, value: &Spanned<T>) -> Span {
        Span { file: self.file, range: value.span() }
    }

    pub fn overrides(&self, task: &Task) -> Result<Overrides, Diagnostic> {
        let of_materialization = self.materializations.get(task.name.as_str());
        let url = of_materialization.and_then(|settings| settings.url.as_ref());
        let is_plain = |url: Url| {
            url.scheme().starts_with("http")
                && url.username().is_empty()
                && url.password().is_none()
                && url.query().is_none()
        };
        if url.is_some_and(|url| !Url::parse(url.get_ref()).is_ok_and(is_plain)) {
            return Err(Diagnostic::error(
                "its `url` in flowc.toml is not of the form `https://HOST:PORT`",
            )
            .help("the user and the password come from the catalog"));
        }
        Ok(Overrides {
            slot: self.captures.get(task.name.as_str()).and_then(|settings| settings.slot.clone()),
            url: url.map(|url| url.get_ref().clone()),
            file: of_materialization.and_then(|settings| settings.file.clone()),
        })
    }

    pub fn wants_history(&self, derivation: &str, transform: &str) -> bool {
        self.derivations
            .get(derivation)
            .is_some_and(|settings| settings.history.iter().any(|name| name.get_ref() == transform))
    }
}

impl Catalog {
    /// Several catalogs may share the file, so a name that this one lacks is only a warning.
    pub(super) fn check_settings(&self, settings: &Settings, report: &mut Report) {
        let sections = [
            ("source", settings.sources.keys().collect::<Vec<_>>()),
            ("derivation", settings.derivations.keys().collect()),
            ("capture", settings.captures.keys().collect()),
            ("materialization", settings.materializations.keys().collect()),
        ];
        let collections = self.collections.iter().map(|each| {
            (if each.derive.is_some() { "derivation" } else { "source" }, &each.definition.name)
        });
        let all: Vec<_> =
            collections.chain(self.tasks.iter().map(|task| (task.role(), &task.name))).collect();
        for (role, names) in sections {
            let known: Vec<_> =
                all.iter().filter(|(own, _)| *own == role).map(|(_, name)| *name).collect();
            for name in names.into_iter().filter(|name| !known.contains(&name.get_ref())) {
                let unused = Diagnostic::warning(format!("this catalog has no {role} `{name}`"))
                    .at(&settings.span(name));
                report.add(unused.suggest(name.get_ref(), &known));
            }
        }
        for Collection { definition, derive, .. } in &self.collections {
            let name = definition.name.as_str();
            if let Some(part) = settings
                .sources
                .get(name)
                .and_then(|source| source.key.first())
                .filter(|_| !definition.remote)
            {
                report.add(
                    Diagnostic::warning(format!(
                        "the catalog defines `{name}`, so its own key is used"
                    ))
                    .at(&settings.span(part)),
                );
            }
            let Some((derive, configured)) = derive.as_ref().zip(settings.derivations.get(name))
            else {
                continue;
            };
            let known: Vec<_> = derive
                .transforms
                .iter()
                .map(|transform| &transform.name)
                .chain(&derive.disabled)
                .collect();
            for transform in
                configured.history.iter().filter(|transform| !known.contains(&transform.get_ref()))
            {
                let unknown =
                    Diagnostic::warning(format!("`{name}` has no transform `{transform}`"))
                        .at(&settings.span(transform));
                report.add(unknown.suggest(transform.get_ref(), &known));
            }
        }
    }
}
