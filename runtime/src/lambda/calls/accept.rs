//! Validates what a module publishes.

use std::collections::BTreeMap;

use serde_json::Value;
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::json::{self, Pointer, Types, text};
use crate::lambda::module::Published;
use crate::run::Run;
use crate::schema::{Keyword, NodeId, Schema};
use crate::semantics::key;
use crate::spec::module::Language;
use crate::spec::{Collection, CollectionId};

pub struct Acceptor<'r> {
    run: &'r Run,
    id: CollectionId,
    is_python: bool,
    /// If a document is valid when these members are, the others need not be parsed.
    members: Option<Vec<Member>>,
}

#[derive(Default)]
struct Member {
    name: String,
    label: Vec<u8>,
    nodes: Vec<NodeId>,
    is_required: bool,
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

/// The members that a collection's schema and its key look at, if the schema takes each by itself.
fn deciding_members(collection: &Collection) -> Option<Vec<Member>> {
    let (schema, mut members) = (collection.write_schema(), BTreeMap::<&str, Member>::new());
    for keyword in
        schema.unconditional(&[Schema::ROOT]).into_iter().flat_map(|node| &schema.nodes[node])
    {
        match keyword {
            Keyword::Properties { named, patterns, additional: None } if patterns.is_empty() => {
                named
                    .iter()
                    .for_each(|(name, node)| members.entry(name).or_default().nodes.push(*node))
            }
            Keyword::Required(names) => {
                names.iter().for_each(|name| members.entry(name).or_default().is_required = true)
            }
            Keyword::Type(types) if types.contains(Types::OBJECT) => {}
            Keyword::Ref(_) | Keyword::AllOf(_) | Keyword::Default(_) | Keyword::Reduce(_) => {}
            _ => return None,
        }
    }
    for part in &collection.key {
        members.entry(part.field.pointer.0.first()?).or_default();
    }
    Some(
        members
            .into_iter()
            .map(|(name, member)| Member { name: name.into(), label: text::label(name), ..member })
            .collect(),
    )
}

impl<'r> Acceptor<'r> {
    pub fn new(run: &'r Run, id: CollectionId) -> Self {
        let is_python =
            run.collection(id).module().is_some_and(|module| module.language == Language::Python);
        let only_validates =
            !is_python && !run.sets_failures_aside() && run.derivation(id).redact_salt.is_none();
        Acceptor {
            run,
            id,
            is_python,
            members: deciding_members(run.collection(id)).filter(|_| only_validates),
        }
    }

    pub fn accept_all(&self, written: &[u8]) -> Result<Vec<Published>> {
        self.accept_quickly(written).map_or_else(|| self.accept_as_trees(written), Ok)
    }

    /// Gives up on whatever is not plainly valid.
    fn accept_quickly(&self, written: &[u8]) -> Option<Vec<Published>> {
        let (collection, members) = (self.run.collection(self.id), self.members.as_ref()?);
        let (mut rest, mut buffer, mut all) =
            (written.strip_prefix(b"[")?, Vec::with_capacity(1024), Vec::new());
        while rest.starts_with(b"{") {
            buffer.clear();
            rest = json::canonicalize(rest, &mut buffer)?;
            rest = rest.strip_prefix(b",").unwrap_or(rest);

            // Both are in order of name.
            let mut own = text::members(&buffer).peekable();
            let mut found = SmallVec::<[_; 8]>::new();
            for Member { name, label, nodes, is_required } in members {
                while own.next_if(|(other, _)| text::compare_labels(other, label).is_lt()).is_some()
                {
                }
                let value = own.next_if(|(other, _)| other == label).map(|(_, value)| value);
                let passes = |value| {
                    nodes
                        .iter()
                        .all(|node| collection.write_schema().validate_at(*node, &value).is_ok())
                };
                value.map_or(!is_required, |value| passes(json::to_value(value))).then_some(())?;
                found.push((name, value));
            }
            let part = |Pointer(tokens): &Pointer| {
                let value = found.iter().find(|(name, _)| **name == tokens[0])?.1?;
                tokens[1..].iter().try_fold(value, |value, token| Pointer::step(value, token))
            };
            let parts: SmallVec<[_; 4]> = collection
                .key
                .iter()
                .map(|each| part(&each.field.pointer))
                .collect::<Option<_>>()?;
            let mut key =
                Vec::with_capacity(parts.iter().map(|part| part.len() + 1).sum::<usize>() + 1);
            key::write(&mut key, parts);
            all.push((key, buffer[..].into()));
        }
        (rest == b"]").then_some(all)
    }

    fn accept_as_trees(&self, written: &[u8]) -> Result<Vec<Published>> {
        let collection = self.run.collection(self.id);
        let accept = |mut document: Value| {
            if self.is_python {
                drop_unset(&mut document, collection.write_schema(), &[Schema::ROOT]);
            }
            let document = self.run.accept(self.id, document)?;
            Ok((collection.key_of(&document), json::to_text(&document).into()))
        };
        match json::parse(written) {
            Ok(Value::Array(documents)) => documents.into_iter().map(accept).collect(),
            Ok(_) => Err(Error::new("the module gave no array of documents")),
            Err(cause) => Err(Error::new(format!("cannot read what the module gave: {cause}"))),
        }
    }
}
