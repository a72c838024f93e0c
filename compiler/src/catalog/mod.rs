//! Loads and checks a catalog.
//!
//! Takes the path of a `flow.yaml`, and gives the runtime's spec together with what only the
//! compiler needs: shapes, source positions and what SQLite said of each lambda.

mod assemble;
mod collection;
mod derivation;
mod files;
mod inspect;
mod kinds;
mod lambda;
mod load;
mod parameters;
mod schemas;
mod settings;
mod tables;
mod yaml;

use std::path::Path;

use flowc_runtime::spec::{CollectionId, Pipeline};

pub use collection::Definition;
pub use derivation::{Derive, TransformDefinition};
pub use schemas::BuiltSchema;
pub use tables::{Rowid, Table, TableColumn, quoted};

use crate::diagnostic::{Diagnostic, Report};
use files::Files;
use settings::Settings;

pub struct Catalog {
    pub pipeline: Pipeline,
    /// In the same order as the pipeline's.
    pub collections: Vec<Collection>,
}

pub struct Collection {
    pub definition: Definition,
    pub derive: Option<Derive>,
    /// Why it is a table, or a log.
    pub reason: String,
}

#[derive(Clone, Default)]
pub struct Options {
    /// Read every source as a log.
    pub as_written: bool,
    /// Only these derivations are wanted, unless there are none.
    pub names: Vec<String>,
}

/// Gives the catalog, unless the report has gained an error.
pub fn load(path: &Path, options: &Options, report: &mut Report) -> Option<Catalog> {
    let (mut files, url) = report.ok(Files::new(path))?;
    let settings = Settings::load(&files, &url, report);
    let (mut collections, mut broken) = (Vec::new(), Vec::new());
    for (name, node) in load::collections(&mut files, &url, report) {
        let derive =
            node.get("derive").and_then(|derive| Derive::parse(&name, &derive, &files, report));
        match Definition::parse(&name, &node, &mut files, report) {
            Some(definition) => {
                collections.push(Collection { definition, derive, reason: String::new() })
            }
            None => broken.push(name),
        }
    }
    let mut catalog = Catalog { pipeline: Pipeline { collections: Vec::new() }, collections };
    catalog.add_remote_sources(&broken, &settings, report);
    catalog.check_settings(&settings, report);
    report.ok(catalog.sort())?;
    catalog.assemble(&settings, options.as_written, report);
    if report.errors() == 0 {
        let narrowed = catalog.narrow(&options.names);
        report.ok(narrowed);
    }
    catalog
        .collections
        .iter()
        .filter_map(|c| c.derive.as_ref()?.unsupported.clone())
        .for_each(|unsupported| report.add(unsupported));
    (report.errors() == 0).then_some(catalog)
}

impl Catalog {
    pub fn find(&self, name: &str) -> Option<CollectionId> {
        self.collections.iter().position(|collection| collection.definition.name == name)
    }

    pub fn transforms(&self, id: CollectionId) -> &[TransformDefinition] {
        self.collections[id].derive.as_ref().map_or(&[], |derive| &derive.transforms)
    }

    fn add_remote_sources(&mut self, broken: &[String], settings: &Settings, report: &mut Report) {
        let read = (0..self.collections.len()).flat_map(|id| self.transforms(id));
        let read: Vec<_> = read
            .map(|transform| (transform.source.clone(), transform.source_span.clone()))
            .collect();
        let defined: Vec<_> =
            self.collections.iter().map(|collection| collection.definition.name.clone()).collect();
        for (name, span) in read.iter().filter(|(name, _)| !broken.contains(name)) {
            if self.find(name).is_some() {
                continue;
            }
            let configured = settings.sources.get(name.as_str());
            let misspelt = Diagnostic::warning(format!(
                "the catalog does not define `{name}`, so it is taken to be a source defined elsewhere"
            ));
            let near = defined.iter().filter(|known| {
                strsim::damerau_levenshtein(&known.to_lowercase(), &name.to_lowercase()) <= 2
            });
            let misspelt = misspelt.at(span).suggest(name, near);
            if configured.is_none() && misspelt.help.is_some() {
                report.add(misspelt);
            }
            let mut definition = Definition::remote(name, span);
            for part in configured.iter().flat_map(|source| &source.key) {
                report
                    .ok(collection::parse_pointer(part.get_ref(), &settings.span(part)))
                    .into_iter()
                    .for_each(|pointer| definition.add_key(pointer));
            }
            self.collections.push(Collection { definition, derive: None, reason: String::new() });
        }
    }

    /// Several catalogs may share the file, so a name that this one lacks is only a warning.
    fn check_settings(&self, settings: &Settings, report: &mut Report) {
        let sections = [
            ("source", settings.sources.keys().collect::<Vec<_>>()),
            ("derivation", settings.derivations.keys().collect()),
        ];
        for (role, names) in sections {
            let of_role =
                self.collections.iter().filter(|c| c.derive.is_some() == (role == "derivation"));
            let known: Vec<_> = of_role.map(|collection| &collection.definition.name).collect();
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

    /// Puts each collection after those that it reads, and otherwise in order of name.
    fn sort(&mut self) -> Result<(), Diagnostic> {
        let mut waiting = std::mem::take(&mut self.collections);
        waiting.sort_by(|a, b| {
            (a.derive.is_some(), &a.definition.name).cmp(&(b.derive.is_some(), &b.definition.name))
        });
        while !waiting.is_empty() {
            let awaited = |at: usize| {
                let transforms = waiting[at].derive.iter().flat_map(|derive| &derive.transforms);
                let sources = transforms.filter_map(|t| {
                    Some((t, waiting.iter().position(|other| other.definition.name == t.source)?))
                });
                sources.into_iter().find(|(_, source)| *source != at)
            };
            let mut path = vec![0];
            while let Some((transform, source)) = awaited(path[path.len() - 1]) {
                if let Some(start) = path.iter().position(|earlier| *earlier == source) {
                    let names: Vec<_> = path[start..]
                        .iter()
                        .chain([&source])
                        .map(|at| format!("`{}`", waiting[*at].definition.name))
                        .collect();
                    return Err(Diagnostic::error(format!(
                        "derivations form a cycle: {}",
                        names.join(" reads ")
                    ))
                    .at(&transform.source_span)
                    .help("a derivation may read itself, but not by way of another"));
                }
                path.push(source);
            }
            self.collections.push(waiting.remove(path[path.len() - 1]));
        }
        Ok(())
    }

    /// Drops the derivations that `names` do not need. Sources stay, so that their input is known.
    fn narrow(&mut self, names: &[String]) -> Result<(), Diagnostic> {
        let needed = self
            .pipeline
            .select(names)
            .map_err(|error| match error {
                flowc_runtime::error::Error::Fault { message, hint } => {
                    Diagnostic { help: hint, ..Diagnostic::error(message) }
                }
                other => Diagnostic::error(other),
            })?
            .needed;
        let kept: Vec<bool> = self
            .collections
            .iter()
            .zip(needed)
            .map(|(collection, needed)| needed || collection.derive.is_none())
            .collect();
        let (mut specs, mut details) = (kept.iter(), kept.iter());
        self.pipeline.collections.retain(|_| specs.next() == Some(&true));
        self.collections.retain(|_| details.next() == Some(&true));
        for transform in self
            .pipeline
            .collections
            .iter_mut()
            .flat_map(|c| &mut c.derivation)
            .flat_map(|d| &mut d.transforms)
        {
            transform.source = kept[..transform.source].iter().filter(|kept| **kept).count();
        }
        self.mark_needed_clocks();
        Ok(())
    }
}
