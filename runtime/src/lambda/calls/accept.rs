//! Validates what a module publishes.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::json::{self, text};
use crate::lambda::module::Published;
use crate::run::Run;
use crate::schema::{Keyword, NodeId, Schema};
use crate::semantics::publish::annotate;
use crate::spec::module::Language;
use crate::spec::{Collection, CollectionId};

pub struct Acceptor<'r> {
    run: &'r Run,
    id: CollectionId,
    is_python: bool,
    /// By their labels, the only members that its schema and its key look at, if not all have to be parsed.
    members: Option<BTreeMap<Vec<u8>, &'r str>>,
}

/// Pydantic writes an optional field that was not set as null. Where the schema forbids that, the field is left out.
fn drop_unset(value: &mut Value, schema: &Schema, nodes: &[NodeId]) {
    let keeps = |token: &str, child: &mut Value| match child {
        Value::Null => schema
            .child_nodes(nodes, token)
            .into_iter()
            .all(|node| schema.validate_at(node, child).is_ok()),
        Value::Object(_) | Value::Array(_) => {
            drop_unset(child, schema, &schema.child_nodes(nodes, token));
            true
        }
        _ => true,
    };
    match value {
        Value::Object(members) => members.retain(|name, member| keeps(name, member)),
        Value::Array(items) => (0..)
            .zip(items)
            .for_each(|(index, item): (usize, _)| _ = keeps(&index.to_string(), item)),
        _ => {}
    }
}

/// The members on which a document's validity and its key depend, unless they may depend on any.
fn deciding_members(collection: &Collection) -> Option<Vec<&str>> {
    let (schema, mut nodes, mut next) = (collection.write_schema(), vec![Schema::ROOT], 0);
    let key = collection.key.iter().map(|part| part.field.pointer.0.first().map(String::as_str));
    let mut names: Vec<_> = key.collect::<Option<_>>()?;
    while let Some(&node) = nodes.get(next) {
        next += 1;
        for keyword in &schema.nodes[node] {
            match keyword {
                Keyword::Properties { named, patterns, additional: None }
                    if patterns.is_empty() =>
                {
                    names.extend(named.keys().map(String::as_str))
                }
                Keyword::Required(required) => names.extend(required.iter().map(String::as_str)),
                Keyword::Dependent { property, .. } => names.push(property),
                Keyword::Type(_) | Keyword::Default(_) | Keyword::Reduce(_) => {}
                _ if !keyword.in_place().is_empty() => {}
                _ => return None,
            }
            let applied =
                Vec::from_iter(keyword.in_place().into_iter().filter(|each| !nodes.contains(each)));
            nodes.extend(applied);
        }
    }
    Some(names)
}

impl<'r> Acceptor<'r> {
    pub fn new(run: &'r Run, id: CollectionId) -> Self {
        let is_python =
            run.collection(id).module().is_some_and(|module| module.language == Language::Python);
        let only_validates =
            !is_python && !run.sets_failures_aside() && run.derivation(id).redact_salt.is_none();
        let names = deciding_members(run.collection(id)).filter(|_| only_validates);
        let members =
            names.map(|names| names.into_iter().map(|name| (text::label(name), name)).collect());
        Acceptor { run, id, is_python, members }
    }

    pub fn accept_all(&self, written: &[u8]) -> Result<Vec<Published>> {
        let mut documents = Vec::with_capacity(written.len());
        if json::canonicalize(written, &mut documents).is_none() {
            let unreadable =
                |cause| Error::new(format!("cannot read what the module gave: {cause}"));
            documents = json::to_text(&json::parse(written).map_err(unreadable)?);
        }
        text::items(&documents).map(|document| self.accept(document)).collect()
    }

    fn accept(&self, document: &[u8]) -> Result<Published> {
        let collection = self.run.collection(self.id);
        if let Some(members) = self.members.as_ref().filter(|_| document.starts_with(b"{")) {
            let parse =
                |(label, value)| Some((members.get(label)?.to_string(), json::to_value(value)));
            let part: Value = text::members(document).filter_map(parse).collect();
            if annotate(collection.write_schema(), &part).is_ok() {
                return Ok((collection.key_of(&part), document.into()));
            }
        }
        let mut document = json::to_value(document);
        if self.is_python {
            drop_unset(&mut document, collection.write_schema(), &[Schema::ROOT]);
        }
        let document = self.run.accept(self.id, document)?;
        Ok((collection.key_of(&document), json::to_text(&document).into()))
    }
}
