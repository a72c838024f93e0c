//! Joins each derivation to its sources, and writes the result down as the runtime's spec.

use flowc_runtime::json::Types;
use flowc_runtime::schema::{Keyword, Schema};
use flowc_runtime::spec::{self, CollectionId, Field, Kind, Selector};
use serde_json::Value;

use super::Catalog;
use super::collection::{Definition, parse_pointer};
use super::derivation::{Derive, TransformDefinition};
use super::settings::Settings;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report};

impl Catalog {
    pub(super) fn assemble(&mut self, settings: &Settings, as_written: bool, report: &mut Report) {
        for id in 0..self.collections.len() {
            let decision = self.decide_kind(id, settings, as_written, report);
            if decision.kind == Kind::Table && self.collections[id].definition.remote {
                self.collections[id].definition.require_key();
            }
            let collection = &self.collections[id];
            let definition = &collection.definition;
            let clock = settings
                .sources
                .get(definition.name.as_str())
                .and_then(|source| source.clock.as_ref());
            let clock = clock.filter(|_| collection.derive.is_none()).and_then(|clock| {
                let span = settings.span(clock);
                report.ok(parse_pointer(clock.get_ref(), &span).and_then(
                    |pointer| match definition.read.shape.locate(&pointer) {
                        None if !definition.read.open => {
                            Err(definition.undeclared("clock", &pointer, &span))
                        }
                        _ => Ok(pointer),
                    },
                ))
            });
            let derivation = collection.derive.as_ref().map(|derive| {
                self.derivation(definition, derive, &decision.reads_rows, settings, report)
            });
            self.pipeline.collections.push(spec::Collection {
                name: definition.name.clone(),
                kind: decision.kind,
                key: definition.key.clone(),
                read_schema: definition.read.schema.clone(),
                read_shape: Default::default(),
                clock,
                needs_clock: false,
                log_by_default: decision.by_default && decision.kind == Kind::Log,
                keeps_history: false,
                is_internal: collection.is_internal(),
                // What a collection holds has been redacted already.
                derivation: derivation.map(|own| spec::Derivation {
                    redact_salt: own.redact_salt.filter(|_| !collection.is_internal()),
                    ..own
                }),
            });
            self.collections[id].reason = decision.reason;
        }
        self.mark_needed_clocks();
        self.mark_needed_history();
    }

    /// Marks the sources whose history is needed. It looks at the whole catalog, so that a run of
    /// one part keeps what the other parts need.
    fn mark_needed_history(&mut self) {
        let pipeline = &mut self.pipeline;
        pipeline.counts_commits =
            pipeline.depends_on_commits(&pipeline.writing(vec![true; pipeline.collections.len()]));
        for id in (0..pipeline.collections.len()).rev() {
            let reader = &pipeline.collections[id];
            let past =
                reader.transforms().iter().filter(|each| !each.reads_rows || reader.keeps_history);
            let sources: Vec<_> = past.map(|transform| transform.source).collect();
            sources
                .into_iter()
                .for_each(|source| pipeline.collections[source].keeps_history = true);
        }
    }

    pub(super) fn mark_needed_clocks(&mut self) {
        let collections = &mut self.pipeline.collections;
        collections.iter_mut().for_each(|collection| collection.needs_clock = false);
        for id in (0..collections.len()).rev() {
            let reader = &collections[id];
            let reads_itself_by_time =
                reader.transforms().iter().any(|t| t.source == id && t.selector.uses_clock());
            let all = reader.needs_clock || reader.has_delay() || reads_itself_by_time;
            let timed: Vec<CollectionId> = reader
                .transforms()
                .iter()
                .filter(|t| all || t.selector.uses_clock())
                .map(|t| t.source)
                .collect();
            timed.into_iter().for_each(|source| collections[source].needs_clock = true);
        }
    }

    fn derivation(
        &self,
        definition: &Definition,
        derive: &Derive,
        reads_rows: &[bool],
        settings: &Settings,
        report: &mut Report,
    ) -> spec::Derivation {
        self.check_shuffles(derive, report);
        let transforms = derive.transforms.iter().zip(reads_rows).enumerate().filter_map(
            |(index, (transform, &reads_rows))| {
                let source = self.find(&transform.source)?;
                self.collections[source]
                    .definition
                    .check_parameters(&transform.lambda.unprepared, report);
                let statements = transform
                    .lambda
                    .statements
                    .iter()
                    .map(|s| self.resolve_statement(source, reads_rows, s, report))
                    .chain(
                        derive.view.as_ref().map(|view| view.insert(index, &derive.tables[index])),
                    )
                    .collect();
                Some(spec::Transform {
                    name: transform.name.clone(),
                    source,
                    reads_rows,
                    priority: transform.priority,
                    loader: reads_rows
                        && derive.module.is_none()
                        && derive.view.is_none()
                        && is_loader(transform, derive),
                    delay: transform.delay,
                    selector: Selector {
                        not_before: transform.not_before,
                        not_after: transform.not_after,
                        ..partition_selector(
                            transform.partitions.as_ref(),
                            &self.collections[source].definition,
                            report,
                        )
                    },
                    statements,
                })
            },
        );
        let has =
            |schema: &Schema, test: fn(&Keyword) -> bool| schema.any_keyword(Schema::ROOT, test);
        let reduces = |schema| has(schema, |keyword| matches!(keyword, Keyword::Reduce(_)));
        let (read, written) = (&definition.read.schema, &definition.written().schema);
        spec::Derivation {
            write_schema: definition.write.as_ref().map(|write| write.schema.clone()),
            reduces_on_read: reduces(read) && !reduces(written),
            redact_salt: has(written, |keyword| matches!(keyword, Keyword::Redact(_)))
                .then(|| derive.redact_salt.clone()),
            migrations: derive
                .migrations
                .iter()
                .map(|migration| migration.content.clone())
                .collect(),
            transforms: transforms.collect(),
            module: self.module(definition, derive, settings, report),
            view: derive.view.as_ref().map(|view| view.query.clone()),
        }
    }

    fn check_shuffles(&self, derive: &Derive, report: &mut Report) {
        let mut first: Option<(&str, Vec<Option<Types>>)> = None;
        for transform in derive.transforms.iter().filter(|transform| !transform.shuffle.is_empty())
        {
            let Some(source) =
                self.find(&transform.source).map(|source| &self.collections[source].definition)
            else {
                continue;
            };
            let types = transform.shuffle.iter().map(|(pointer, span)| {
                report.ok(source.scalar_type(&source.read, "shuffle key", pointer, span)).flatten()
            });
            let types: Vec<_> = types.collect();
            let (other, expected) = first.get_or_insert_with(|| (&transform.name, types.clone()));
            let differ =
                |(a, b): (&Option<Types>, &Option<Types>)| a.zip(*b).is_some_and(|(a, b)| a != b);
            if expected.len() != types.len() || expected.iter().zip(&types).any(differ) {
                let message = format!(
                    "the shuffle keys of `{}` and `{other}` have different types",
                    transform.name
                );
                report.add(Diagnostic::error(message).at(&transform.shuffle[0].1));
            }
        }
    }
}

/// A transform that only fills tables of its own from a source of its own.
fn is_loader(transform: &TransformDefinition, derive: &Derive) -> bool {
    fn writes(transform: &TransformDefinition) -> impl Iterator<Item = &String> {
        transform.lambda.statements.iter().flat_map(|statement| &statement.access.writes)
    }
    let shares = |other: &TransformDefinition| {
        other.source == transform.source
            || writes(other).any(|table| writes(transform).any(|own| own == table))
    };
    transform.delay == 0
        && transform.lambda.statements.iter().all(|statement| statement.columns.is_empty())
        && !derive.transforms.iter().any(|other| !std::ptr::eq(other, transform) && shares(other))
}

pub fn partition_selector(
    partitions: Option<&Node>,
    source: &Definition,
    report: &mut Report,
) -> Selector {
    partitions.iter().for_each(|partitions| partitions.allow(&["exclude", "include"], report));
    let [include, exclude] = ["include", "exclude"].map(|side| {
        let entries =
            partitions.map(|partitions| partitions.entries_of(side, report)).unwrap_or_default();
        entries
            .iter()
            .filter_map(|(field, values)| report.ok(partition(source, field, values)))
            .collect()
    });
    Selector { include, exclude, ..Selector::default() }
}

fn partition(
    source: &Definition,
    field: &str,
    node: &Node,
) -> Result<(Field, Vec<Value>), Diagnostic> {
    let resolved = source
        .resolve_parameter(&format!("$p::({field})"))
        .filter(|_| source.remote || source.partitions.iter().any(|known| known == field));
    let (_, pointer) = resolved.ok_or_else(|| {
        Diagnostic::error(format!("`{field}` is not a partition of `{}`", source.name))
            .at(&node.key_span())
            .help("mark its projection with `partition: true`")
            .suggest(field, &source.partitions)
    })?;
    let types = source.read.shape.locate(&pointer).map_or(Types::SCALAR, |(shape, _)| shape.types);
    let values: Vec<Value> = node.parse()?;
    match values.iter().find(|value| !types.overlaps(Types::of(value)) || **value == "") {
        Some(value) => Err(node.error(format!(
            "{value} cannot be a value of the partition `{field}`, which holds {types}"
        ))),
        None => Ok((source.field(pointer), values)),
    }
}
