//! Decides which collections are tables and which are logs, and what each transform reads.

use std::collections::BTreeSet;

use flowc_runtime::json::Pointer;
use flowc_runtime::spec::{CollectionId, Kind};

use super::Catalog;
use super::collection::OP;
use super::settings::{Settings, SourceKind};
use crate::diagnostic::{Diagnostic, Report};

pub struct Decision {
    pub kind: Kind,
    pub reason: String,
    /// True if neither the catalog nor flowc.toml says which kind the collection is.
    pub by_default: bool,
    /// For each transform, whether it reads live rows.
    pub reads_rows: Vec<bool>,
}

fn decide(kind: Kind, reason: impl Into<String>) -> Decision {
    Decision { kind, reason: reason.into(), by_default: false, reads_rows: Vec::new() }
}

impl Catalog {
    /// Decides whether collection `id` is a table or a log. The collections that it reads must have
    /// been decided already.
    pub(super) fn decide_kind(
        &self,
        id: CollectionId,
        settings: &Settings,
        as_written: bool,
        report: &mut Report,
    ) -> Decision {
        match &self.collections[id].derive {
            None if as_written => decide(Kind::Log, "--as-written reads every source as one"),
            None => self.source_kind(id, settings, report),
            Some(_) => self.derived_kind(id, settings, report),
        }
    }

    /// Predicts whether collection `id` will be a table, for code that runs before that is decided.
    pub(super) fn will_be_table(&self, id: CollectionId, settings: &Settings) -> bool {
        let (mut pending, mut met) = (vec![id], BTreeSet::from([id]));
        while let Some(id) = pending.pop() {
            let is_table = match &self.collections[id].derive {
                None => self.source_kind(id, settings, &mut Report::default()).kind == Kind::Table,
                Some(derive) => derive.view.is_some(),
            };
            let name = &self.collections[id].definition.name;
            for transform in self.transforms(id).iter().filter(|each| {
                self.reads_only_history(id).is_none() && !settings.wants_history(name, &each.name)
            }) {
                if settings.views.contains_key(transform.source.as_str()) {
                    return true;
                }
                pending.extend(self.find(&transform.source).filter(|source| met.insert(*source)));
            }
            if is_table {
                return true;
            }
        }
        false
    }

    /// Why none of a derivation's transforms can read live rows, if that is so.
    fn reads_only_history(&self, id: CollectionId) -> Option<&'static str> {
        if self
            .transforms(id)
            .iter()
            .any(|transform| transform.source == self.collections[id].definition.name)
        {
            Some("it reads itself")
        } else {
            (self.view(id).is_none() && self.is_keyed_by_change(id))
                .then_some("its key lies under `/_meta`")
        }
    }

    fn is_keyed_by_change(&self, id: CollectionId) -> bool {
        self.collections[id].definition.key.iter().any(|part| part.field.pointer.0[0] == "_meta")
    }

    fn source_kind(&self, id: CollectionId, settings: &Settings, report: &mut Report) -> Decision {
        let definition = &self.collections[id].definition;
        let name = &definition.name;
        let transforms = self
            .collections
            .iter()
            .flat_map(|reader| &reader.derive)
            .flat_map(|derive| &derive.transforms);
        let statements = transforms
            .filter(|transform| transform.source == *name)
            .flat_map(|transform| &transform.lambda.statements);
        let uses_op =
            statements.flat_map(|statement| &statement.parameters).any(|(spelling, _)| {
                definition.resolve_parameter(spelling).is_some_and(|(_, pointer)| pointer.is(OP))
            });
        let declares_op = [&definition.read, definition.written()]
            .iter()
            .any(|schema| schema.shape.locate(&Pointer::of(OP)).is_some());
        let decision = match settings.sources.get(name.as_str()).and_then(|source| source.kind) {
            Some(SourceKind::Table) => decide(Kind::Table, "flowc.toml says so"),
            Some(SourceKind::Log) => decide(Kind::Log, "flowc.toml says so"),
            None if self.is_keyed_by_change(id) => decide(Kind::Log, "its key lies under `/_meta`"),
            None if declares_op => decide(Kind::Table, "its schema declares `_meta.op`"),
            None if uses_op => decide(Kind::Table, "a lambda reads its `$_meta$op`"),
            None => Decision {
                by_default: true,
                ..decide(Kind::Log, "nothing declares or reads its `_meta.op`")
            },
        };
        if decision.kind == Kind::Table && definition.remote && definition.key.is_empty() {
            report.add(
                Diagnostic::error(format!(
                    "`{name}` is a table, because {}, but nothing gives its key",
                    decision.reason
                ))
                .at(&definition.span)
                .help(format!(
                    "import its definition, or add to flowc.toml:\n[sources.{name:?}]\nkey = \
                     [\"/<field>\"]"
                )),
            );
        }
        decision
    }

    fn derived_kind(&self, id: CollectionId, settings: &Settings, report: &mut Report) -> Decision {
        let name = &self.collections[id].definition.name;
        let transforms = self.transforms(id);
        let (all_history, is_view) = (self.reads_only_history(id), self.view(id).is_some());
        let mut reads_rows = Vec::new();
        for transform in transforms {
            let source = self
                .find(&transform.source)
                .and_then(|source| self.pipeline.collections.get(source));
            let wants_rows = source.is_some_and(|source| source.kind == Kind::Table)
                && (is_view || !settings.wants_history(name, &transform.name));
            if let (true, Some(why)) = (wants_rows, all_history) {
                report.add(
                    Diagnostic::warning(format!(
                        "`{}` sees every change to `{}`, and nothing is taken back: {why}",
                        transform.name, transform.source
                    ))
                    .at(&transform.span)
                    .help(format!(
                        "if that is meant, add to flowc.toml:\n[derivations.{name:?}]\nhistory = \
                         [{:?}]",
                        transform.name
                    )),
                );
            }
            reads_rows.push(wants_rows && all_history.is_none());
        }
        let decision = match transforms.iter().zip(&reads_rows).find(|(_, rows)| **rows) {
            _ if is_view => decide(Kind::Table, "it is a view"),
            Some((transform, _)) => {
                decide(Kind::Table, format!("`{}` reads a table's live rows", transform.name))
            }
            None => {
                decide(Kind::Log, all_history.unwrap_or("no transform reads a table's live rows"))
            }
        };
        Decision { reads_rows, ..decision }
    }
}
