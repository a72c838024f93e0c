//! JSON Schema as Estuary reads it: every format asserted, and `reduce` and `redact` annotations.

mod build;
mod limits;
mod redact;
mod shape;
mod strategy;
mod validate;
mod violation;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

pub use build::{BuildError, Documents, Location, Standalone, build};
pub use redact::Redaction;
pub use shape::{Property, Shape};
pub use strategy::{ItemKey, Strategy};
pub use validate::Annotations;
pub use violation::Violation;

use crate::json::{Format, Types};

/// How Estuary marks a value that was PostgreSQL's `jsonb`, so that it is stored as that again.
pub const JSONB_MEDIA_TYPE: &str = "application/vnd.estuary.postgresql.jsonb+json";

pub type NodeId = usize;

/// A schema with its references resolved. Node 0 is the root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub nodes: Vec<Vec<Keyword>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Keyword {
    /// With no types, this is the schema `false`.
    Type(Types),
    Enum(Vec<Value>),

    Format(Format),
    Pattern(Pattern),
    MinLength(usize),
    MaxLength(usize),

    Minimum {
        limit: Number,
        exclusive: bool,
    },
    Maximum {
        limit: Number,
        exclusive: bool,
    },
    MultipleOf(Number),

    Items {
        tuple: Vec<NodeId>,
        rest: Option<NodeId>,
    },
    Contains {
        node: NodeId,
        min: usize,
        max: Option<usize>,
    },
    MinItems(usize),
    MaxItems(usize),
    UniqueItems,

    Properties {
        named: BTreeMap<String, NodeId>,
        patterns: Vec<(Pattern, NodeId)>,
        additional: Option<NodeId>,
    },
    PropertyNames(NodeId),
    Required(Vec<String>),
    MinProperties(usize),
    MaxProperties(usize),
    /// `node` applies to an object that has `property`.
    Dependent {
        property: String,
        node: NodeId,
    },

    Ref(NodeId),
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
    Not(NodeId),
    If {
        condition: NodeId,
        then: Option<NodeId>,
        otherwise: Option<NodeId>,
    },
    /// These two come last in a node, since they depend on what the others evaluated.
    UnevaluatedItems(NodeId),
    UnevaluatedProperties(NodeId),

    Default(Value),
    Base64,
    /// `x-time-zone: true`: the offset of a `time` is part of its value.
    TimeZone,
    /// `contentMediaType` is [`JSONB_MEDIA_TYPE`].
    Jsonb,
    Reduce(Strategy),
    Redact(Redaction),
}

impl Keyword {
    /// The schemas that this keyword applies to the same value.
    pub fn in_place(&self) -> Vec<NodeId> {
        match self {
            Keyword::Ref(node) | Keyword::Not(node) | Keyword::Dependent { node, .. } => {
                vec![*node]
            }
            Keyword::AllOf(nodes) | Keyword::AnyOf(nodes) | Keyword::OneOf(nodes) => nodes.clone(),
            Keyword::If { condition, then, otherwise } => {
                [Some(*condition), *then, *otherwise].into_iter().flatten().collect()
            }
            _ => Vec::new(),
        }
    }

    /// The schemas that this keyword applies to members and items.
    pub fn children(&self) -> Vec<NodeId> {
        match self {
            Keyword::Items { tuple, rest } => tuple.iter().chain(rest).copied().collect(),
            Keyword::Properties { named, patterns, additional } => {
                let patterns = patterns.iter().map(|(_, node)| node);
                named.values().chain(patterns).chain(additional).copied().collect()
            }
            Keyword::Contains { node, .. }
            | Keyword::PropertyNames(node)
            | Keyword::UnevaluatedItems(node)
            | Keyword::UnevaluatedProperties(node) => vec![*node],
            _ => Vec::new(),
        }
    }
}

impl Schema {
    pub const ROOT: NodeId = 0;

    /// Whether `test` holds for a keyword of `node`, or of any schema that it applies.
    pub fn any_keyword(&self, node: NodeId, test: impl Fn(&Keyword) -> bool) -> bool {
        let mut seen = vec![false; self.nodes.len()];
        let mut pending = vec![node];
        while let Some(node) = pending.pop() {
            if std::mem::replace(&mut seen[node], true) {
                continue;
            }
            for keyword in &self.nodes[node] {
                if test(keyword) {
                    return true;
                }
                pending.extend(keyword.in_place());
                pending.extend(keyword.children());
            }
        }
        false
    }

    /// `nodes`, and all that they apply whatever the value: through `$ref` and `allOf`.
    pub fn unconditional(&self, nodes: &[NodeId]) -> Vec<NodeId> {
        let mut found = nodes.to_vec();
        let mut next = 0;
        while let Some(&node) = found.get(next) {
            next += 1;
            let conjunctions = self.nodes[node]
                .iter()
                .filter(|k| matches!(k, Keyword::Ref(_) | Keyword::AllOf(_)));
            for applied in conjunctions.flat_map(Keyword::in_place) {
                if !found.contains(&applied) {
                    found.push(applied);
                }
            }
        }
        found
    }

    /// The schemas that `nodes` always apply to their member or item `token`.
    pub fn child_nodes(&self, nodes: &[NodeId], token: &str) -> Vec<NodeId> {
        let mut children = Vec::new();
        for keyword in self.unconditional(nodes).into_iter().flat_map(|node| &self.nodes[node]) {
            match keyword {
                Keyword::Properties { named, patterns, additional } => {
                    children.extend(member_nodes(named, patterns, *additional, token));
                }
                Keyword::Items { tuple, rest } => {
                    let index = crate::json::Pointer::index(token);
                    children.extend(index.and_then(|index| tuple.get(index).copied().or(*rest)));
                }
                _ => {}
            }
        }
        children
    }
}

/// The schemas that one `Properties` keyword applies to the member `name`.
fn member_nodes(
    named: &BTreeMap<String, NodeId>,
    patterns: &[(Pattern, NodeId)],
    additional: Option<NodeId>,
    name: &str,
) -> smallvec::SmallVec<[NodeId; 2]> {
    let matching = patterns.iter().filter(|(pattern, _)| pattern.0.is_match(name));
    let mut nodes: smallvec::SmallVec<_> =
        named.get(name).into_iter().chain(matching.map(|(_, node)| node)).copied().collect();
    if nodes.is_empty() {
        nodes.extend(additional);
    }
    nodes
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(pub regex::Regex);

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex::Error;

    fn try_from(source: String) -> Result<Self, regex::Error> {
        regex::Regex::new(&source).map(Pattern)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> String {
        pattern.0.as_str().to_owned()
    }
}

#[cfg(test)]
mod tests;
