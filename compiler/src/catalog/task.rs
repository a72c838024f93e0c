//! Captures and materializations: what each connects to, and which collections it binds.

use base64::prelude::*;
use flowc_connectors::{Config, Ignored, Settings as Known};
use flowc_runtime::error::Error;
use flowc_runtime::json::Pointer;
use flowc_runtime::schema::{Keyword, Schema};
use flowc_runtime::spec::task::{self, CapturedTable, Connector, Endpoint};
use serde_json::Value;

use super::Catalog;
use super::files::Files;
use super::settings::Settings;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report};

const CAPTURE: &[&str] = &[
    "autoDiscover",
    "bindings",
    "delete",
    "egress",
    "endpoint",
    "expectPubId",
    "interval",
    "redactSalt",
    "reset",
    "secrets",
    "shards",
];
const CAPTURE_BINDING: &[&str] = &["backfill", "disable", "resource", "target"];
const MATERIALIZATION: &[&str] = &[
    "bindings",
    "delete",
    "egress",
    "endpoint",
    "expectPubId",
    "onIncompatibleSchemaChange",
    "reset",
    "secrets",
    "shards",
    "source",
    "sourceCapture",
    "targetNaming",
    "triggers",
];
const MATERIALIZATION_BINDING: &[&str] = &[
    "backfill",
    "disable",
    "fields",
    "onIncompatibleSchemaChange",
    "priority",
    "resource",
    "source",
];

/// Settings of a task that flowc ignores, each with what to do instead.
const IGNORED: [(&str, &str); 7] = [
    ("autoDiscover", "flowc captures only the `bindings`; `flowc discover` writes them"),
    ("egress", "flowc connects only to the `address` of the `config`"),
    (
        "secrets",
        "flowc takes the password from an environment variable; write `password: \"${NAME}\"`",
    ),
    ("source", "flowc writes only the `bindings`; add one for each collection"),
    ("sourceCapture", "flowc writes only the `bindings`; add one for each collection"),
    ("targetNaming", "flowc names each table by its binding's `resource`"),
    ("triggers", "flowc calls no webhooks; `--changes` marks the end of each commit"),
];

pub struct Task {
    pub name: String,
    pub is_capture: bool,
    pub node: Node,
    /// The bindings that are enabled.
    pub bindings: Vec<Node>,
    /// Why flowc cannot run the task. This is only a warning, since a run on files does not need
    /// the task.
    pub obstacle: Option<Diagnostic>,
    /// A warning for each setting that has no effect.
    pub ignored: Vec<Diagnostic>,
    /// A warning for each field that gets no column.
    pub left_out: Vec<Diagnostic>,
}

/// The object at `node`, which is written in place or is the name of a file.
pub fn object_at(node: &Node, files: &mut Files, report: &mut Report) -> Result<Node, Diagnostic> {
    if node.value().is_string() { files.linked(node, report) } else { Ok(node.clone()) }
}

impl Task {
    pub fn parse(name: String, is_capture: bool, node: Node, report: &mut Report) -> Task {
        let (fields, binding_fields) = if is_capture {
            (CAPTURE, CAPTURE_BINDING)
        } else {
            (MATERIALIZATION, MATERIALIZATION_BINDING)
        };
        node.allow(fields, report);
        if let Some(endpoint) = report.ok(node.require("endpoint")) {
            endpoint.allow(&["connector", "dekaf", "local"], report);
        }
        let mut bindings = node.items_of("bindings", report);
        bindings.iter().for_each(|binding| binding.allow(binding_fields, report));
        bindings.retain(|binding| {
            binding.value()["disable"] != true && node.value()["shards"]["disable"] != true
        });
        Task {
            name,
            is_capture,
            node,
            bindings,
            obstacle: None,
            ignored: Vec::new(),
            left_out: Vec::new(),
        }
    }

    pub fn role(&self) -> &'static str {
        if self.is_capture { "capture" } else { "materialization" }
    }

    /// The image's name, without its registry or its tag.
    fn image(&self) -> Option<&str> {
        let image = self.node.value()["endpoint"]["connector"]["image"].as_str()?;
        image.rsplit('/').next()?.split([':', '@']).next()
    }

    /// Identifies the connector by its image. Estuary has a PostgreSQL image for each hosting
    /// service.
    pub fn connector(&self) -> Option<Connector> {
        match self.image()?.strip_prefix(if self.is_capture {
            "source-"
        } else {
            "materialize-"
        })? {
            name if name.ends_with("postgres") || name == "alloydb" || name == "timescaledb" => {
                Some(Connector::Postgres)
            }
            _ if self.is_capture => None,
            "clickhouse" => Some(Connector::ClickHouse),
            "snowflake" => Some(Connector::Snowflake),
            "sqlite" => Some(Connector::Sqlite),
            _ => None,
        }
    }

    fn config_node(
        &self,
        files: &mut Files,
        report: &mut Report,
    ) -> Result<Option<Node>, Diagnostic> {
        let config =
            self.node.get("endpoint").and_then(|endpoint| endpoint.get("connector")?.get("config"));
        config.map(|config| object_at(&config, files, report)).transpose()
    }

    /// The connector's whole `config`, secrets and all.
    pub fn config(&self, files: &mut Files, report: &mut Report) -> Result<Value, Diagnostic> {
        Ok(self.config_node(files, report)?.map_or(Value::Null, |config| config.value().clone()))
    }

    fn ignore(
        &mut self,
        setting: &Node,
        name: &str,
        describe: impl FnOnce(Diagnostic) -> Diagnostic,
    ) {
        let warning = Diagnostic::warning(format!(
            "the {} `{}` ignores the setting `{name}`",
            self.role(),
            self.name
        ));
        self.ignored.push(describe(warning.at(&setting.key_span())));
    }

    pub fn note_ignored(&mut self, object: &Node, known: &Known) {
        for Ignored { path, instead } in known.ignored(object.value()) {
            let (setting, name) =
                (object.at(Pointer([&object.pointer.0[..], &path].concat())), path.join("/"));
            self.ignore(&setting, &name, |warning| match instead {
                Some(instead) => warning.help(instead),
                None => warning
                    .help(format!("flowc follows {}", known.listed().join(", ")))
                    .suggest(&name, known.listed()),
            });
        }
    }

    fn endpoint(
        &self,
        files: &mut Files,
        settings: &Settings,
        report: &mut Report,
    ) -> Result<Endpoint, Diagnostic> {
        let connector = self.connector().ok_or_else(|| {
            let lacking = Diagnostic::error(
                self.image().map_or("it names no connector image".into(), |image| {
                    format!("flowc has no `{image}`")
                }),
            );
            lacking.help(match self.is_capture {
                true => {
                    "flowc captures PostgreSQL; \
                     save other documents with `flowctl collections read`, and give them with \
                     --input"
                }
                false => {
                    "flowc writes to PostgreSQL, ClickHouse, Snowflake and SQLite; \
                     for others, load the files of `flowc run --out DIR`"
                }
            })
        })?;
        let config = Config::read(connector, &self.config(files, report)?)?;
        Ok(Endpoint {
            connector,
            config: serde_json::json!(config),
            overrides: settings.overrides(self)?,
        })
    }

    /// A capture's tables, each with its `target`.
    pub fn captured_tables(
        &mut self,
        files: &mut Files,
        report: &mut Report,
    ) -> Vec<(Node, CapturedTable)> {
        let config = self.config(files, report).unwrap_or_default();
        let skipped = config["advanced"]["skip_backfills"].as_str().unwrap_or_default();
        let bindings = self.bindings.clone();
        let mut parse = |binding: &Node, report: &mut Report| {
            let (target, resource) = (
                binding.require("target")?,
                object_at(&binding.require("resource")?, files, report)?,
            );
            let schema = resource.value()["namespace"].as_str().unwrap_or("public").to_owned();
            let name = if let Some(connector) = self.connector() {
                self.note_ignored(&resource, &Known::of_resource(connector, true));
                resource.require("stream")?.parse()?
            } else {
                String::new()
            };
            let is_listed = |listed: &str| {
                listed.trim() == "*.*"
                    || listed.trim().eq_ignore_ascii_case(&format!("{schema}.{name}"))
            };
            let skips_snapshot =
                resource.value()["mode"] == "Only Changes" || skipped.split(',').any(is_listed);
            let filter = resource.value()["advanced"]["additional_backfill_filter"].as_str();
            let backfill = binding.optional("backfill", report).unwrap_or(0);
            Ok((
                target.clone(),
                CapturedTable {
                    schema,
                    name,
                    collection: target.parse()?,
                    skips_snapshot,
                    backfill,
                    redaction: None,
                    readers: Default::default(),
                    filter: filter.filter(|filter| !filter.trim().is_empty()).map(Into::into),
                    forms: Default::default(),
                },
            ))
        };
        bindings
            .iter()
            .filter_map(|binding| {
                let parsed = parse(binding, report);
                report.ok(parsed)
            })
            .collect()
    }

    /// Records why the task cannot run, unless an earlier reason is known, and returns the first
    /// reason.
    pub fn block(&mut self, why: Diagnostic) -> &Diagnostic {
        let message = format!("the {} `{}` cannot run: {}", self.role(), self.name, why.message);
        self.obstacle.get_or_insert(Diagnostic {
            is_error: false,
            message,
            span: why.span.or(Some(self.node.key_span())),
            ..why
        })
    }

    /// Converts the task to the runtime's spec.
    pub fn finish<B>(
        &mut self,
        bindings: Vec<B>,
        files: &mut Files,
        settings: &Settings,
        report: &mut Report,
    ) -> task::Task<B> {
        let endpoint =
            self.endpoint(files, settings, report).map_err(|why| self.block(why).clone());
        let endpoint = self
            .obstacle
            .clone()
            .map_or(endpoint, Err)
            .map_err(|why| Error::Fault { message: why.message, hint: why.help });
        if let Some((connector, config)) =
            self.connector().zip(self.config_node(files, report).ok().flatten())
        {
            self.note_ignored(&config, &Known::of_config(connector, self.is_capture));
        }
        for (name, instead) in IGNORED {
            let setting = self.node.get(name).filter(|_| self.connector().is_some());
            setting.inspect(|setting| self.ignore(setting, name, |warning| warning.help(instead)));
        }
        let in_one_line = |warning: &Diagnostic| {
            format!("{}; {}", warning.message, warning.help.as_deref().unwrap_or_default())
        };
        task::Task {
            name: self.name.clone(),
            endpoint,
            bindings,
            warnings: self.ignored.iter().map(in_one_line).collect(),
        }
    }
}

impl Catalog {
    pub(super) fn capture(
        &self,
        task: &mut Task,
        files: &mut Files,
        settings: &Settings,
        report: &mut Report,
    ) -> task::Capture {
        let salt = task.node.value()["redactSalt"]
            .as_str()
            .and_then(|salt| BASE64_STANDARD.decode(salt).ok());
        let mut tables: Vec<CapturedTable> = Vec::new();
        for (target, mut table) in task.captured_tables(files, report) {
            let name = &table.collection;
            let is_taken = self
                .pipeline
                .tasks
                .captures
                .iter()
                .flat_map(|capture| &capture.bindings)
                .chain(&tables)
                .any(|other| other.collection == *name);
            let obstacle = match self
                .find(name)
                .map(|id| &self.collections[id])
                .filter(|found| !found.definition.key.is_empty())
            {
                None => Some(
                    target
                        .error(format!("the catalog does not define its target `{name}`"))
                        .help("import the collection, or write it with `flowc discover`"),
                ),
                Some(found) if found.derive.is_some() => {
                    Some(target.error(format!("its target `{name}` is a derivation")))
                }
                Some(_) if is_taken => Some(
                    target
                        .error(format!("two tables are captured into `{name}`"))
                        .help("give each its own collection, and unite them in a derivation"),
                ),
                Some(found) => {
                    let schema = &found.definition.written().schema;
                    let redacts = schema
                        .any_keyword(Schema::ROOT, |keyword| matches!(keyword, Keyword::Redact(_)));
                    table.redaction =
                        redacts.then(|| (schema.clone(), salt.clone().unwrap_or_default()));
                    None
                }
            };
            if let Some(why) = obstacle.filter(|_| task.connector().is_some()) {
                task.block(why);
            }
            tables.push(table);
        }
        task.finish(tables, files, settings, report)
    }
}
