//! A catalog's `tests`, and what is added to the catalog to run them.

use std::collections::BTreeSet;

use flowc_runtime::json::Pointer;
use flowc_runtime::schema::{Keyword, Schema, Strategy};
use serde_json::json;
use url::Url;

use super::files::Files;
use super::yaml::Node;
use super::{Catalog, Collection, Definition, Derive};
use crate::diagnostic::{Diagnostic, Report, Span};

pub struct Test {
    pub name: String,
    pub span: Span,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub is_ingest: bool,
    pub span: Span,
    pub description: Option<String>,
    pub collection: String,
    pub collection_span: Span,
    pub partitions: Option<Node>,
    pub documents: Vec<Node>,
}

impl Test {
    pub fn parse(name: String, node: &Node, files: &mut Files, report: &mut Report) -> Test {
        let steps = if node.value().is_array() {
            node.items(report)
        } else {
            node.allow(&["delete", "description", "expectPubId", "steps"], report);
            node.items_of("steps", report)
        };
        let steps = steps.iter().filter_map(|step| Step::parse(step, files, report)).collect();
        Test { name, span: node.key_span(), steps }
    }
}

impl Step {
    fn parse(node: &Node, files: &mut Files, report: &mut Report) -> Option<Step> {
        node.allow(&["ingest", "verify"], report);
        let (is_ingest, action) = match (node.get("ingest"), node.get("verify")) {
            (Some(action), None) => (true, action),
            (None, Some(action)) => (false, action),
            _ => return report.ok(Err(node.error("a step is either an `ingest` or a `verify`"))),
        };
        action.allow(&["collection", "description", "documents"], report);
        let documents =
            action.require("documents").and_then(|documents| match documents.value().is_string() {
                true => files.linked(&documents, report),
                false => Ok(documents),
            });
        let documents =
            report.ok(documents).map(|documents| documents.items(report)).unwrap_or_default();
        for other in documents.iter().filter(|document| !document.value().is_object()) {
            report.add(other.error("a document must be an object"));
        }
        let target = report.ok(action.require("collection"))?;
        let name = if is_ingest || target.value().is_string() {
            target.clone()
        } else {
            target.allow(&["name", "partitions"], report);
            report.ok(target.require("name"))?
        };
        Some(Step {
            is_ingest,
            span: action.key_span(),
            description: action.optional("description", report),
            collection: report.ok(name.parse())?,
            collection_span: name.span(),
            partitions: target.get("partitions"),
            documents,
        })
    }
}

/// The source through which a test ingests into a derived collection.
pub fn inlet_of(collection: &str) -> String {
    format!("flowc-test/inlet/{collection}")
}

/// The derivation whose one row lists, as `documents`, all that `collection` gives a reader.
pub fn observer_of(collection: &str) -> String {
    format!("flowc-test/observer/{collection}")
}

/// The name of the transforms that tests add.
pub const INLET: &str = "flowc-test";

impl Catalog {
    /// Adds the inlets and the observers that the tests need, and stops disabled derivations.
    pub(super) fn rig_for_tests(&mut self, files: &mut Files, url: &Url, report: &mut Report) {
        let (mut ingested, mut observed) = (BTreeSet::new(), BTreeSet::new());
        for step in self.tests.iter().flat_map(|test| &test.steps) {
            let Some(id) = self.find(&step.collection) else { continue };
            if step.is_ingest && self.view(id).is_some() {
                let refusal = Diagnostic::error(format!(
                    "`{}` is a view, so a test cannot ingest into it",
                    step.collection
                ));
                report.add(
                    refusal
                        .at(&step.collection_span)
                        .help("ingest into the collections that its query reads"),
                );
            } else if step.is_ingest {
                ingested.insert(id);
            } else if step.partitions.is_some() || !self.collections[id].shows_all_it_holds() {
                observed.insert(id);
            }
        }
        let mut derive = |source: &str, sql: &str, report: &mut Report| {
            let transform =
                json!({"name": INLET, "source": source, "shuffle": "any", "lambda": sql});
            let listed = json!({"type": "array", "reduce": {"strategy": "append"}});
            let properties = json!({"one": {"type": "integer"}, "documents": listed});
            let collection = json!({
                "key": ["/one"],
                "schema": {"type": "object", "reduce": {"strategy": "merge"}, "properties": properties},
                "derive": {"using": {"sqlite": {}}, "transforms": [transform]},
            });
            let node = files.invent(url, &collection, report).ok()?;
            let name = observer_of(source);
            let derive = Derive::parse(&name, &node.get("derive")?, files, report)?;
            Some((Definition::parse(&name, &node, files, report)?, derive))
        };
        for id in 0..self.collections.len() {
            let Collection { definition, derive: own, .. } = &mut self.collections[id];
            let name = definition.name.clone();
            if let Some(own) = own {
                if own.disabled_at.is_some() {
                    (own.transforms, own.unsupported, own.module) = (Vec::new(), None, None);
                }
                let inlet = ingested
                    .contains(&id)
                    .then(|| derive(&inlet_of(&name), "SELECT json($flow_document);", report));
                own.transforms
                    .extend(inlet.flatten().into_iter().flat_map(|(_, inlet)| inlet.transforms));
            }
            if observed.contains(&id) {
                // The catalog may have given `flow_document` another name.
                definition.projections.insert(Definition::WHOLE.into(), Pointer::default());
                let observer = derive(
                    &name,
                    "SELECT 1 AS one, json_array(json($flowc_whole)) AS documents;",
                    report,
                );
                self.collections.extend(
                    observer.map(|(definition, derive)| Collection::new(definition, Some(derive))),
                );
            }
        }
    }
}

impl Collection {
    /// Whether a run's output is what a verify expects, which for a log includes deleted documents.
    fn shows_all_it_holds(&self) -> bool {
        let deletes = |keyword: &Keyword| {
            matches!(
                keyword,
                Keyword::Reduce(
                    Strategy::LastWriteWins { delete: true, .. }
                        | Strategy::Merge { delete: true, .. }
                )
            )
        };
        let schemas = [&self.definition.read, self.definition.written()];
        self.derive.is_some()
            && !schemas.iter().any(|built| built.schema.any_keyword(Schema::ROOT, deletes))
    }
}
