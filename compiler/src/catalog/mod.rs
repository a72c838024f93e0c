//! Loads and checks a catalog.
//!
//! Takes the path of a `flow.yaml`, and gives the runtime's spec together with what only the
//! compiler needs: shapes, source positions and what SQLite said of each lambda.

mod assemble;
mod collection;
mod columns;
mod decimals;
mod derivation;
mod files;
mod graph;
mod inspect;
mod kinds;
mod lambda;
mod limits;
mod load;
mod materialization;
mod module;
mod outline;
mod parameters;
mod readers;
mod schemas;
mod settings;
mod sql_faults;
mod tables;
mod task;
mod test;
mod view;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

use flowc_runtime::spec::{CollectionId, Kind, Pipeline};

pub use assemble::partition_selector;
pub use collection::Definition;
pub use derivation::{Derive, TransformDefinition};
pub use lambda::Statement;
pub use module::starter;
pub use schemas::BuiltSchema;
pub use tables::{Rowid, Table, TableColumn, quoted};
pub use test::{Step, Test, inlet_of, observer_of};
pub use view::View;
pub use yaml::Node;

use crate::diagnostic::{Diagnostic, Report, Span};
use files::Files;
use settings::Settings;

pub struct Catalog {
    pub pipeline: Pipeline,
    /// The collections, in the same order as in the pipeline's spec.
    pub collections: Vec<Collection>,
    pub tasks: Vec<task::Task>,
    pub tests: Vec<Test>,
    /// For tests: each collection that was left out, with the derivation that flowc cannot run.
    pub blocked: BTreeMap<String, Diagnostic>,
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
    /// Leave out the views, which Estuary knows nothing of. Reading as written does so too.
    pub without_views: bool,
    /// The derivations to load, with what they read. Empty means all.
    pub names: Vec<String>,
    /// Prepare for running the tests, with all that can be run.
    pub for_tests: bool,
    /// True for `flowc generate`, to which a derivation that cannot be run is no error.
    pub for_generating: bool,
}

/// Gives the catalog, unless the report has gained an error.
pub fn load(path: &Path, options: &Options, report: &mut Report) -> Option<Catalog> {
    load_for_review(path, options, report).filter(|_| report.errors() == 0)
}

/// Gives as much of the catalog as could be read, so that more faults can be looked for.
pub fn load_for_review(path: &Path, options: &Options, report: &mut Report) -> Option<Catalog> {
    let (mut files, url) = report.ok(Files::new(path))?;
    let mut settings = Settings::load(&files, &url, report);
    settings.views.retain(|_, _| !options.as_written && !options.without_views);
    let load::Gathered { collections, tasks, tests } = load::gather(&mut files, &url, report);
    let parse = |(name, node): (String, Node)| {
        let derive =
            node.get("derive").and_then(|derive| Derive::parse(&name, &derive, &mut files, report));
        let definition = Definition::parse(&name, &node, &mut files, report);
        Collection::new(
            definition.unwrap_or_else(|| Definition::broken(&name, &node.key_span())),
            derive,
        )
    };
    let (collections, pipeline) =
        (collections.into_iter().map(parse).collect(), Pipeline::default());
    let mut catalog = Catalog { pipeline, collections, tasks, tests, blocked: BTreeMap::new() };
    catalog.add_remote_sources(&settings, report);
    catalog.define_views(&settings, &url, &mut files, report);
    catalog.excuse_disabled(report);
    catalog.check_settings(&settings, report);
    if options.for_tests {
        catalog.rig_for_tests(&mut files, &url, report);
        catalog.add_remote_sources(&Settings::default(), &mut Report::default());
    } else {
        catalog.connect_tasks(&url, &mut files, &settings, report);
    }
    report.ok(catalog.sort())?;
    catalog.assemble(&settings, options.as_written, report);
    let kept =
        if options.for_tests { Ok(catalog.runnable()) } else { catalog.needed_for(&options.names) };
    report.ok(kept).inspect(|kept| catalog.keep(kept));
    catalog.name_readers();
    for unsupported in catalog
        .collections
        .iter()
        .filter_map(|each| each.derive.as_ref()?.unsupported.clone())
        .filter(|_| !options.for_generating)
    {
        report.add(unsupported);
    }
    Some(catalog)
}

/// The catalog's captures, whether or not the collections that they write are defined.
pub fn load_captures(path: &Path, report: &mut Report) -> Vec<flowc_runtime::spec::task::Capture> {
    let Some((mut files, url)) = report.ok(Files::new(path)) else { return Vec::new() };
    let settings = Settings::load(&files, &url, report);
    let tasks =
        load::gather(&mut files, &url, report).tasks.into_iter().filter(|task| task.is_capture);
    let capture = |mut task: task::Task| {
        let tables =
            task.captured_tables(&mut files, report).into_iter().map(|(_, table)| table).collect();
        task.finish(tables, &mut files, &settings, report)
    };
    tasks.map(capture).collect()
}

impl Collection {
    fn new(definition: Definition, derive: Option<Derive>) -> Collection {
        Collection { definition, derive, reason: String::new() }
    }

    pub fn is_internal(&self) -> bool {
        self.definition.name.starts_with(materialization::INTERNAL)
    }
}

impl Catalog {
    pub fn find(&self, name: &str) -> Option<CollectionId> {
        self.collections.iter().position(|collection| collection.definition.name == name)
    }

    pub fn has_tables(&self) -> bool {
        self.pipeline.collections.iter().any(|collection| collection.kind == Kind::Table)
    }

    pub fn transforms(&self, id: CollectionId) -> &[TransformDefinition] {
        self.collections[id].derive.as_ref().map_or(&[], |derive| &derive.transforms)
    }

    pub fn view(&self, id: CollectionId) -> Option<&View> {
        self.collections[id].derive.as_ref()?.view.as_ref()
    }

    /// Returns a statement of derivation `id`, given the index of its transform and its index
    /// within that lambda.
    pub fn statement(
        &self,
        id: CollectionId,
        (transform, statement): (usize, usize),
    ) -> &lambda::Statement {
        &self.transforms(id)[transform].lambda.statements[statement]
    }

    fn connect_tasks(
        &mut self,
        url: &url::Url,
        files: &mut Files,
        settings: &Settings,
        report: &mut Report,
    ) {
        let mut tasks = std::mem::take(&mut self.tasks);
        for task in &mut tasks {
            if task.is_capture {
                let capture = self.capture(task, files, settings, report);
                self.pipeline.tasks.captures.push(capture);
            } else {
                let materialization = self.materialization(task, url, files, settings, report);
                self.pipeline.tasks.materializations.push(materialization);
            }
        }
        self.tasks = tasks;
        self.pipeline.tasks.default_tables = self.default_tables(url, files, report);
    }

    fn excuse_disabled(&mut self, report: &mut Report) {
        for id in 0..self.collections.len() {
            let Some(mut derive) =
                self.collections[id].derive.take_if(|derive| derive.disabled_at.is_some())
            else {
                continue;
            };
            let earlier = report.diagnostics.len();
            for transform in &derive.transforms {
                let Some(source) = self.find(&transform.source) else { continue };
                for statement in &transform.lambda.statements {
                    self.collections[source]
                        .definition
                        .check_parameters(&statement.parameters, report);
                }
            }
            derive.excuse(&self.collections[id].definition.name, earlier, report);
            self.collections[id].derive = Some(derive);
        }
    }

    fn add_remote_sources(&mut self, settings: &Settings, report: &mut Report) {
        let read = (0..self.collections.len()).flat_map(|id| self.transforms(id));
        let read: Vec<_> = read
            .map(|transform| (transform.source.clone(), transform.source_span.clone()))
            .collect();
        let defined: Vec<_> =
            self.collections.iter().map(|collection| collection.definition.name.clone()).collect();
        for (name, span) in &read {
            if self.find(name).is_some() || settings.views.contains_key(name.as_str()) {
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
            self.add_remote_source(name, span, settings, report);
        }
    }

    fn add_remote_source(
        &mut self,
        name: &str,
        span: &Span,
        settings: &Settings,
        report: &mut Report,
    ) {
        let mut definition = Definition::remote(name, span);
        for part in settings.sources.get(name).iter().flat_map(|source| &source.key) {
            let pointer =
                report.ok(collection::parse_pointer(part.get_ref(), &settings.span(part)));
            pointer.into_iter().for_each(|pointer| definition.add_key(pointer));
        }
        self.collections.push(Collection::new(definition, None));
    }
}
