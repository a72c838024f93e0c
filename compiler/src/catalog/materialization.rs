//! Gives each binding of a materialization a table, and a derivation that has the table's rows.

use flowc_connectors::Settings as Known;
use flowc_runtime::json::Pointer;
use flowc_runtime::spec::task::{Connector, DestinationTable, Materialization};
use serde_json::{Value, json};
use url::Url;

use super::columns::{Choice, add_columns};
use super::files::Files;
use super::limits::{check_columns, name_form};
use super::settings::Settings;
use super::task::{Task, object_at};
use super::yaml::Node;
use super::{Catalog, Collection, Definition, Derive};
use crate::diagnostic::{Diagnostic, Report};

/// The prefix of the names of the derivations that flowc adds to feed destinations.
pub const INTERNAL: &str = "flowc-rows/";

impl Catalog {
    pub(super) fn materialization(
        &mut self,
        task: &mut Task,
        url: &Url,
        files: &mut Files,
        settings: &Settings,
        report: &mut Report,
    ) -> Materialization {
        let config = task.config(files, report).unwrap_or_default();
        let mut tables: Vec<DestinationTable> = Vec::new();
        for binding in task.bindings.clone() {
            let table = self.bind(task, &binding, &config, url, files, report);
            let Some(table) = report.ok(table).flatten() else { continue };
            if let Some(connector) = task.connector().filter(|_| !table.columns.is_empty()) {
                let is_same = |other: &&DestinationTable| {
                    other.schema == table.schema
                        && name_form(connector, &other.name) == name_form(connector, &table.name)
                };
                if let Some(other) = tables.iter().find(is_same) {
                    report.add(
                        binding.error(format!("two bindings write the table `{}`", other.name)),
                    );
                }
                if let Err(why) = check_columns(connector, &table) {
                    task.block(why.at(&binding.span()));
                }
                task.left_out.extend(
                    table
                        .warnings
                        .iter()
                        .map(|warning| Diagnostic::warning(warning).at(&binding.span())),
                );
            }
            tables.push(table);
        }
        task.finish(tables, files, settings, report)
    }

    fn bind(
        &mut self,
        task: &mut Task,
        binding: &Node,
        config: &Value,
        url: &Url,
        files: &mut Files,
        report: &mut Report,
    ) -> Result<Option<DestinationTable>, Diagnostic> {
        let source = binding.require("source")?;
        let named = source.get("name").unwrap_or_else(|| source.clone());
        let collection: String = named.parse()?;
        let mut table = DestinationTable {
            feed: collection.clone(),
            collection,
            ..DestinationTable::default()
        };
        let Some(connector) = task.connector() else { return Ok(Some(table)) };
        let Some(id) = self
            .find(&table.collection)
            .filter(|id| !self.collections[*id].definition.key.is_empty())
        else {
            let unknown = named
                .error(format!("the catalog does not define its source `{}`", table.collection));
            task.block(unknown.help("import it").suggest(
                &table.collection,
                self.collections.iter().map(|known| &known.definition.name),
            ));
            return Ok(Some(table));
        };

        let resource = object_at(&binding.require("resource")?, files, report)?;
        task.note_ignored(&resource, &Known::of_resource(connector, false));
        for (_, options) in binding
            .get("fields")
            .iter()
            .flat_map(|fields| ["require", "include"].map(|name| fields.entries_of(name, report)))
            .flatten()
        {
            task.note_ignored(&options, &Known::of_field());
        }
        table.name = resource.require("table")?.parse()?;
        table.schema =
            resource.optional("schema", report).filter(|schema: &String| !schema.is_empty());
        table.is_delta = resource.optional("delta_updates", report).unwrap_or(false);
        table.after_create = resource.optional("additional_table_create_sql", report);
        table.partition_by =
            resource.optional("partition_by", report).filter(|by: &String| !by.trim().is_empty());
        let clustering = &resource.value()["clustering"];
        if clustering["enabled"] != false {
            let listed =
                clustering["fields"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let names = listed.chain(clustering["fields"].as_str().unwrap_or_default().split(','));
            table.cluster_by = names
                .map(|name| name.trim().into())
                .filter(|name: &String| !name.is_empty())
                .collect();
        }
        table.backfill = binding.optional("backfill", report).unwrap_or(0);
        let on_change = [binding, &task.node]
            .iter()
            .find_map(|node| node.value()["onIncompatibleSchemaChange"].as_str());
        table.may_recreate = on_change.is_none_or(|policy| policy == "backfill");

        let mut definition = self.collections[id].definition.clone();
        let mut choice = Choice::parse(binding.get("fields").as_ref(), &mut definition, report)?;
        choice.is_delta = table.is_delta;
        choice.leaves_out_document = config["advanced"]["no_flow_document"] == true;
        add_columns(&mut table, connector, &definition, &choice);

        let is_selective = source.value().as_object().is_some_and(|source| source.len() > 1);
        if is_selective || choice.is_grouped {
            table.feed = format!(
                "{INTERNAL}{}/{}",
                task.name,
                binding.pointer.0.last().map_or("", String::as_str)
            );
            self.add_feed(&table.feed, definition, &source, url, files, report);
        } else {
            table.feed = self.feed_of(id, url, files, report);
        }
        Ok(Some(table))
    }

    /// What `--to` writes: each derivation or, in a catalog without any, each source.
    pub(super) fn default_tables(
        &mut self,
        url: &Url,
        files: &mut Files,
        report: &mut Report,
    ) -> Vec<DestinationTable> {
        let own = (0..self.collections.len()).filter(|id| !self.collections[*id].is_internal());
        let (derived, sources): (Vec<_>, Vec<_>) =
            own.partition(|id| self.collections[*id].derive.is_some());
        let ids = if derived.is_empty() { sources } else { derived };
        let names: Vec<_> =
            ids.iter().map(|id| self.collections[*id].definition.name.clone()).collect();
        let last_part = |name: &str| name.rsplit('/').next().unwrap_or_default().to_owned();
        let table = |(id, collection): (&usize, &String)| {
            let namesakes = names
                .iter()
                .filter(|other| last_part(other).eq_ignore_ascii_case(&last_part(collection)));
            let mut table = DestinationTable {
                name: if namesakes.count() == 1 {
                    last_part(collection)
                } else {
                    collection.clone()
                },
                collection: collection.clone(),
                feed: self.feed_of(*id, url, files, report),
                may_recreate: true,
                ..DestinationTable::default()
            };
            add_columns(
                &mut table,
                Connector::Sqlite,
                &self.collections[*id].definition,
                &Choice::default(),
            );
            table
        };
        ids.iter().zip(&names).map(table).collect()
    }

    /// The derivation that has just the rows of collection `id`.
    fn feed_of(&mut self, id: usize, url: &Url, files: &mut Files, report: &mut Report) -> String {
        let Collection { definition, derive, .. } = &self.collections[id];
        let (definition, feed) = (definition.clone(), format!("{INTERNAL}{}", definition.name));
        if derive.is_some() {
            return definition.name;
        }
        if let Some(source) = files
            .invent(url, &json!(definition.name), report)
            .ok()
            .filter(|_| self.find(&feed).is_none())
        {
            self.add_feed(&feed, definition, &source, url, files, report);
        }
        feed
    }

    /// Adds a derivation that passes on what `source` selects, with the schema and key of `like`.
    fn add_feed(
        &mut self,
        name: &str,
        like: Definition,
        source: &Node,
        url: &Url,
        files: &mut Files,
        report: &mut Report,
    ) {
        if let Some(id) = self.find(&like.name) {
            // The catalog may have given `flow_document` another name.
            self.collections[id]
                .definition
                .projections
                .insert(Definition::WHOLE.into(), Pointer::default());
        }
        let lambda = format!("SELECT json(${});", Definition::WHOLE);
        let transform =
            json!({"name": "rows", "source": source.value(), "shuffle": "any", "lambda": lambda});
        let node =
            files.invent(url, &json!({"using": {"sqlite": {}}, "transforms": [transform]}), report);
        let Some(mut derive) =
            report.ok(node).and_then(|node| Derive::parse(name, &node, files, report))
        else {
            return;
        };
        derive
            .transforms
            .iter_mut()
            .for_each(|transform| transform.partitions = source.get("partitions"));
        let definition = Definition { name: name.into(), write: None, remote: false, ..like };
        self.collections.push(Collection::new(definition, Some(derive)));
    }
}
