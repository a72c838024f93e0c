//! Builds a collection's schemas, following `$ref` through files, `$id` and `$anchor`.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::Pointer;
use flowc_runtime::schema::{self, Documents, Location, NodeId, Schema, Shape};
use serde_json::Value;
use url::Url;

use super::files::Files;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span};

#[derive(Clone)]
pub struct BuiltSchema {
    pub schema: Schema,
    pub shape: Shape,
    /// Where each of its nodes is written.
    pub spans: Vec<Span>,
    pub locations: Vec<Location>,
    /// The nodes that have an `$anchor`.
    pub anchors: BTreeMap<NodeId, String>,
    /// True if the schema refers to `flow://inferred-schema`, so documents may have fields that it
    /// does not declare.
    pub open: bool,
}

/// Builds the schema at `node`, which is written in place or is a URL. `write` is the write schema
/// if this is a read schema.
pub fn build(
    files: &mut Files,
    node: &Node,
    write: Option<&Node>,
    report: &mut Report,
) -> Option<BuiltSchema> {
    let mut resolver = Resolver {
        files,
        report,
        named: BTreeMap::new(),
        bases: BTreeMap::new(),
        indexed: BTreeSet::new(),
        write: None,
        open: false,
    };
    resolver.write = write.and_then(|write| resolver.root(write).ok());
    let root = resolver.root(node).map_err(|cause| resolver.report.add(node.error(cause))).ok()?;
    let built = schema::build(&mut resolver, &location(&root), root.value());
    let Resolver { files, report, open, .. } = resolver;
    let span = |at: &Location| match at.document {
        INFERRED => node.key_span(),
        file => files.root(file).at(at.pointer.clone()).key_span(),
    };
    let anchor = |at: &Location| {
        (at.document != INFERRED).then(|| {
            Some(
                files
                    .root(at.document)
                    .at(at.pointer.child("$anchor"))
                    .value()
                    .as_str()?
                    .to_owned(),
            )
        })?
    };
    match built {
        Ok((schema, locations)) => Some(BuiltSchema {
            shape: Shape::infer(&schema),
            schema,
            spans: locations.iter().map(span).collect(),
            anchors: locations
                .iter()
                .enumerate()
                .filter_map(|(node, at)| Some((node, anchor(at)?)))
                .collect(),
            open,
            locations,
        }),
        Err(errors) => {
            errors.iter().for_each(|error| {
                report.add(
                    Diagnostic::error(format!("invalid schema: {}", error.message))
                        .at(&span(&error.at)),
                )
            });
            None
        }
    }
}

/// Stands for the document of `flow://inferred-schema`.
const INFERRED: usize = usize::MAX;

fn location(node: &Node) -> Location {
    Location { document: node.file(), pointer: node.pointer.clone() }
}

struct Resolver<'a> {
    files: &'a mut Files,
    report: &'a mut Report,
    /// Schemas by their `$id`, or by their base and `$anchor`.
    named: BTreeMap<Url, Node>,
    /// The URL that references within each schema resolve against.
    bases: BTreeMap<Location, Url>,
    indexed: BTreeSet<Location>,
    write: Option<Node>,
    open: bool,
}

impl Resolver<'_> {
    fn root(&mut self, node: &Node) -> Result<Node, String> {
        let mut url = self.files.url(node.file()).clone();
        if let Some(reference) = node.value().as_str() {
            return self.find(&url, reference);
        }
        // A schema written in place is a resource of its own: `#/$defs/a` starts from it.
        url.set_query(Some(&format!("ptr={}", node.pointer)));
        self.index_resource(node, url);
        Ok(node.clone())
    }

    fn index_resource(&mut self, root: &Node, url: Url) {
        if self.indexed.insert(location(root)) {
            self.named.insert(url.clone(), root.clone());
            self.index(root, &url);
        }
    }

    fn index(&mut self, node: &Node, base: &Url) {
        let value = node.value();
        let id = value["$id"].as_str().and_then(|id| base.join(id).ok());
        self.named.extend(id.clone().map(|id| (id, node.clone())));
        let mut base = id.unwrap_or_else(|| base.clone());
        for anchor in
            ["$anchor", "$dynamicAnchor"].into_iter().filter_map(|keyword| value[keyword].as_str())
        {
            base.set_fragment(Some(anchor));
            self.named.insert(base.clone(), node.clone());
        }
        base.set_fragment(None);
        let tokens: Vec<String> = match value {
            Value::Object(members) => members.keys().cloned().collect(),
            Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
            _ => return,
        };
        tokens.into_iter().for_each(|token| self.index(&node.at(node.pointer.child(token)), &base));
        self.bases.insert(location(node), base);
    }

    fn find(&mut self, base: &Url, reference: &str) -> Result<Node, String> {
        let url = base
            .join(reference)
            .map_err(|cause| format!("`{reference}` is not a path or URL: {cause}"))?;
        let mut resource = url.clone();
        resource.set_fragment(None);
        let root = match (resource.as_str(), self.named.get(&resource)) {
            // Relaxing leaves a schema as it is until Estuary has inferred one.
            ("flow://write-schema" | "flow://relaxed-write-schema", _)
                if let Some(write) = &self.write =>
            {
                write.clone()
            }
            (_, Some(root)) => root.clone(),
            _ if resource.scheme() == "flow" => {
                return Err(format!("`{resource}` is not defined here"));
            }
            _ => {
                let root =
                    self.files.document(&resource, self.report).map_err(|fault| {
                        match fault.span {
                            Some(span) => format!(
                                "{}: {}",
                                self.report.sources.describe(&span),
                                fault.message
                            ),
                            None => fault.message,
                        }
                    })?;
                self.index_resource(&root, resource);
                root
            }
        };
        let fragment = percent_encoding::percent_decode_str(url.fragment().unwrap_or_default())
            .decode_utf8_lossy();
        let found = match Pointer::parse(&fragment) {
            Some(within) => within
                .get(root.value())
                .map(|_| root.at(Pointer([root.pointer.0.clone(), within.0].concat()))),
            None => self
                .bases
                .get(&location(&root))
                .and_then(|base| self.named.get(&base.join(&format!("#{fragment}")).ok()?))
                .cloned(),
        };
        found.ok_or_else(|| format!("there is no schema at `{reference}`"))
    }
}

impl Documents for Resolver<'_> {
    fn follow(&mut self, from: &Location, reference: &str) -> Result<(Location, Value), String> {
        if reference == "flow://inferred-schema" {
            self.open = true;
            return Ok((
                Location { document: INFERRED, pointer: Pointer::default() },
                Value::Bool(true),
            ));
        }
        let base = self.bases.get(from).unwrap_or_else(|| self.files.url(from.document)).clone();
        self.find(&base, reference).map(|node| (location(&node), node.value().clone()))
    }
}
