//! A collection's `derive` section, as far as it can be read without its sources.

use base64::prelude::*;
use flowc_runtime::json::Pointer;
use flowc_runtime::semantics::clock::{Clock, TICKS_PER_SECOND};
use flowc_runtime::spec::module::Language;

use super::collection::pointer_at;
use super::files::Files;
use super::lambda::{Database, Lambda};
use super::load::{check_name, is_token};
use super::module::Project;
use super::tables::Table;
use super::view::View;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span, Text};

#[derive(Default)]
pub struct Derive {
    /// Why this derivation cannot be run, if it cannot.
    pub unsupported: Option<Diagnostic>,
    /// Where it says that its shards are disabled, so that it does not run in tests.
    pub disabled_at: Option<Span>,
    pub module: Option<Project>,
    /// A view has a table and a transform for each collection that it reads, and no lambdas.
    pub view: Option<View>,
    pub migrations: Vec<Text>,
    pub tables: Vec<Table>,
    /// The first thing that the migrations changed besides tables, such as a pragma.
    pub setting: Option<String>,
    pub redact_salt: Vec<u8>,
    pub transforms: Vec<TransformDefinition>,
    /// Disabled transforms, which `flowc.toml` may still name.
    pub disabled: Vec<String>,
}

pub struct TransformDefinition {
    pub name: String,
    pub span: Span,
    pub source: String,
    pub source_span: Span,
    pub partitions: Option<Node>,
    pub not_before: Option<Clock>,
    pub not_after: Option<Clock>,
    /// The fields of the shuffle key. Empty for `shuffle: any` and for a shuffle lambda.
    pub shuffle: Vec<(Pointer, Span)>,
    /// Where it says `shuffle: any`, if it does.
    pub any_shuffle: Option<Span>,
    pub priority: u32,
    pub delay: Clock,
    pub lambda: Lambda,
    /// The transform's `lambda`, which for a module holds settings rather than SQL.
    pub resource: serde_json::Value,
}

const SHARD_FIELDS: &[&str] = &[
    "disable",
    "flags",
    "hotStandbys",
    "logLevel",
    "maxTxnDuration",
    "minTxnDuration",
    "readChannelSize",
    "ringBufferSize",
];

impl Derive {
    pub fn parse(
        name: &str,
        node: &Node,
        files: &mut Files,
        report: &mut Report,
    ) -> Option<Derive> {
        node.allow(
            &[
                "egress",
                "redactSalt",
                "secrets",
                "shards",
                "shuffleKeyTypes",
                "transforms",
                "using",
            ],
            report,
        );
        node.get("shards").iter().for_each(|shards| shards.allow(SHARD_FIELDS, report));
        let using = report.ok(node.require("using"))?;
        using.allow(&["connector", "local", "python", "sqlite", "typescript"], report);
        let [(language, config)] = &using.entries(report)[..] else {
            report.add(using.error("`using` needs exactly one entry, such as `sqlite: {}`"));
            return None;
        };
        let redact_salt = node.get("redactSalt").and_then(|salt| {
            report.ok(salt.parse::<String>().and_then(|text| {
                BASE64_STANDARD.decode(text).map_err(|_| salt.error("expected base64"))
            }))
        });
        let mut derive = Derive {
            disabled_at: node
                .get("shards")
                .and_then(|shards| shards.get("disable"))
                .filter(|disable| disable.value() == true)
                .map(|disable| disable.key_span()),
            redact_salt: redact_salt.unwrap_or_default(),
            ..Derive::default()
        };

        let (mut database, earlier) = (None, report.diagnostics.len());
        if language == "sqlite" {
            config.allow(&["migrations"], report);
            for unused in ["egress", "secrets"].iter().filter_map(|field| node.get(field)) {
                let warning = Diagnostic::warning(format!(
                    "`{name}` ignores this setting, since SQL has no use for it"
                ));
                report.add(warning.at(&unused.key_span()));
            }
            let listed = config.items_of("migrations", report);
            for migration in &listed {
                let text = files.text(migration, report);
                derive.migrations.extend(report.ok(text));
            }
            let migrated = Database::migrate(
                &derive.migrations,
                derive.migrations.len() == listed.len(),
                report,
            );
            database = Some(report.ok(migrated)?);
        } else if language == "python" || language == "typescript" {
            let language =
                if language == "python" { Language::Python } else { Language::TypeScript };
            let project = Project::parse(name, language, [node, config], files, report);
            let missing = derive.module.insert(report.ok(project)?).missing.first();
            derive.unsupported = missing.map(|missing| {
                let message =
                    format!("the module of `{name}` is missing: there is no `{}`", missing.name);
                Diagnostic::error(message)
                    .at(&missing.span)
                    .help("`flowc generate` writes one to start from")
            });
        } else {
            let unsupported = Diagnostic::error(format!(
                "`{name}` is unsupported: it uses a connector, and flowc runs only SQLite, TypeScript and Python derivations"
            ));
            derive.unsupported = Some(unsupported.at(&config.key_span()).help(
                "rewrite it in one of those, or use --name to choose collections that do not depend on it",
            ));
        }

        for node in report.ok(node.require("transforms"))?.items(report) {
            if node.optional("disable", report) == Some(true) {
                derive.disabled.extend(node.value()["name"].as_str().map(str::to_owned));
                continue;
            }
            let parsed = TransformDefinition::parse(&node, database.as_mut(), files, report);
            let Some(transform) = report.ok(parsed) else { continue };
            if derive
                .transforms
                .iter()
                .any(|other| other.name.to_lowercase() == transform.name.to_lowercase())
            {
                report.add(
                    Diagnostic::error(format!("two transforms are named `{}`", transform.name))
                        .at(&transform.span),
                );
            }
            derive.transforms.push(transform);
        }
        (derive.tables, derive.setting) =
            database.map(|database| (database.tables, database.setting)).unwrap_or_default();
        // A table that starts with one row, and never gains another, needs no column to name that row.
        let statements = Vec::from_iter(
            derive.transforms.iter().flat_map(|transform| &transform.lambda.statements),
        );
        for table in
            derive.tables.iter_mut().filter(|table| table.seeds.len() == 1 && table.keys.is_empty())
        {
            table.keys.extend(
                statements
                    .iter()
                    .all(|each| !each.access.inserts.contains(&table.name.to_lowercase()))
                    .then(Vec::new),
            );
        }
        derive.excuse(name, earlier, report);
        Some(derive)
    }

    /// Estuary does not check a disabled derivation. So if this one has faults, which are the
    /// diagnostics after the first `earlier`, it is emptied instead of failing the catalog.
    pub fn excuse(&mut self, name: &str, earlier: usize, report: &mut Report) {
        let fault = report.diagnostics[earlier..]
            .iter()
            .find(|each| each.is_error)
            .or(self.unsupported.as_ref());
        let Some((span, fault)) = self.disabled_at.as_ref().zip(fault) else { return };
        let warning = Diagnostic::warning(format!(
            "`{name}` is disabled and cannot run, so it publishes nothing: {}",
            fault.message
        ));
        report.diagnostics.truncate(earlier);
        report.add(warning.at(span).help("take out `disable` to see all its faults"));
        self.disabled.extend(self.transforms.drain(..).map(|transform| transform.name));
        (self.unsupported, self.module, self.migrations) = (None, None, Vec::new());
    }
}

impl TransformDefinition {
    /// A transform that reads all of `source` for a view, and has no lambda.
    pub fn of_view(source: &str, span: &Span) -> Self {
        TransformDefinition {
            name: source.rsplit('/').next().unwrap_or(source).to_owned(),
            span: span.clone(),
            source: source.to_owned(),
            source_span: span.clone(),
            partitions: None,
            not_before: None,
            not_after: None,
            shuffle: Vec::new(),
            any_shuffle: None,
            priority: 0,
            delay: 0,
            lambda: Lambda::default(),
            resource: Default::default(),
        }
    }

    fn parse(
        node: &Node,
        database: Option<&mut Database>,
        files: &Files,
        report: &mut Report,
    ) -> Result<Self, Diagnostic> {
        node.allow(
            &[
                "backfill",
                "disable",
                "lambda",
                "name",
                "priority",
                "readDelay",
                "shuffle",
                "source",
            ],
            report,
        );
        node.optional::<u32>("backfill", report);
        let name_node = node.require("name")?;
        let name: String = name_node.parse()?;
        if !is_token(&name) {
            report.add(
                name_node
                    .error(format!("{name:?} is not a valid transform name"))
                    .help("use letters, digits, `-`, `_` and `.`"),
            );
        }

        let source = node.require("source")?;
        let source_name = if source.value().is_string() {
            source.clone()
        } else {
            source.allow(&["name", "notAfter", "notBefore", "partitions"], report);
            source.require("name")?
        };
        check_name(&source_name.parse::<String>()?, &source_name.span())?;
        let [not_before, not_after] = ["notBefore", "notAfter"]
            .map(|bound| source.get(bound).and_then(|time| report.ok(parse_time(&time))));
        if not_before.zip(not_after).is_some_and(|(from, until)| from > until) {
            report.add(source.error("`notBefore` is later than `notAfter`"));
        }

        let shuffle = node
            .require("shuffle")
            .map_err(|missing| missing.help("add `shuffle: any`, or `shuffle: { key: [/field] }`"));
        let shuffle = shuffle.and_then(|shuffle| parse_shuffle(&shuffle, report));
        let lambda = database.map(|database| {
            Ok(database.prepare(files.text(&node.require("lambda")?, report)?, report))
        });
        Ok(TransformDefinition {
            name,
            span: name_node.span(),
            source: source_name.parse()?,
            source_span: source_name.span(),
            partitions: source.get("partitions"),
            not_before,
            not_after,
            shuffle: report.ok(shuffle).unwrap_or_default(),
            any_shuffle: node
                .get("shuffle")
                .filter(|shuffle| shuffle.value() == "any")
                .map(|any| any.span()),
            priority: node.optional("priority", report).unwrap_or(0),
            delay: node
                .get("readDelay")
                .and_then(|delay| report.ok(parse_delay(&delay)))
                .unwrap_or(0),
            lambda: lambda.and_then(|lambda| report.ok(lambda)).unwrap_or_default(),
            resource: node.value()["lambda"].clone(),
        })
    }
}

fn parse_time(node: &Node) -> Result<Clock, Diagnostic> {
    flowc_runtime::run::flags::parse_time(&node.parse::<String>()?)
        .map_err(|expected| node.error(expected))
}

/// Estuary cuts a delay to whole seconds.
fn parse_delay(node: &Node) -> Result<Clock, Diagnostic> {
    const MAX_SECONDS: u64 = 1000 * 366 * 86_400;
    let delay =
        humantime::parse_duration(&node.parse::<String>()?).map_err(|cause| cause.to_string());
    match delay.map(|delay| delay.as_secs()) {
        Ok(seconds @ ..=MAX_SECONDS) => Ok(seconds as Clock * TICKS_PER_SECOND),
        Ok(_) => Err(node.error("a delay can be at most 1000 years")),
        Err(cause) => Err(node
            .error(format!("invalid delay: {cause}"))
            .help("write it as `90s`, `1h 30m` or `2d`")),
    }
}

fn parse_shuffle(node: &Node, report: &mut Report) -> Result<Vec<(Pointer, Span)>, Diagnostic> {
    if node.value() == "any" || node.get("lambda").is_some() {
        return Ok(Vec::new());
    }
    let parts = node.items_of("key", report);
    if parts.is_empty() {
        return Err(node.error("expected `any` or `{ key: [/field] }`"));
    }
    node.allow(&["key"], report);
    parts.iter().map(|part| Ok((pointer_at(part)?, part.span()))).collect()
}
