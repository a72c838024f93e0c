//! Flattens a schema into the checks that generated code makes.

use std::collections::BTreeMap;

use flowc_runtime::json;
use flowc_runtime::json::{Format, Types};
use flowc_runtime::schema::{Keyword, NodeId, Schema};

use super::Facts;

/// The part of a schema that generated code checks itself. What passes it is valid.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub types: Types,
    pub format: Option<Format>,
    /// The canonical text of each value that is allowed.
    pub values: Option<Vec<Vec<u8>>>,
    /// The checks of an object's members, each with whether the member is required.
    pub properties: BTreeMap<String, (Check, bool)>,
    pub open: bool,
    pub items: Option<Box<Check>>,
    /// The schemas that are left to the general validator.
    pub general: Vec<NodeId>,
}

/// Deeper parts, and so recursive schemas, are left to the general validator.
const MAX_DEPTH: usize = 5;

/// Whether a keyword, by itself, can make a value invalid.
pub fn asserts(keyword: &Keyword) -> bool {
    use Keyword::{
        AllOf, Base64, Default, If, Items, Jsonb, Properties, Redact, Reduce, Ref, TimeZone,
    };
    !matches!(
        keyword,
        AllOf(_)
            | Ref(_)
            | If { .. }
            | Items { .. }
            | Properties { .. }
            | Default(_)
            | Base64
            | TimeZone
            | Jsonb
            | Reduce(_)
            | Redact(_)
    )
}

impl Check {
    pub const ANYTHING: Check = Check {
        types: Types::ANY,
        format: None,
        values: None,
        properties: BTreeMap::new(),
        open: true,
        items: None,
        general: Vec::new(),
    };

    pub fn of(schema: &Schema) -> Check {
        flatten(schema, &[Schema::ROOT], 0)
    }

    /// Whether a field of which `facts` are known passes, if it has one of the right types.
    pub fn asks_only_type_of(&self, facts: Facts) -> bool {
        let same_format = self.format.is_none()
            || self.format == facts.format
            || !facts.types.overlaps(Types::STRING);
        *self == Check { types: self.types, format: self.format, ..Check::ANYTHING } && same_format
    }
}

fn flatten(schema: &Schema, nodes: &[NodeId], depth: usize) -> Check {
    let constrains = |node: &NodeId| schema.any_keyword(*node, asserts);
    let mut check = Check::ANYTHING;
    if depth > MAX_DEPTH {
        return Check { general: nodes.iter().copied().filter(constrains).collect(), ..check };
    }
    let (mut names, mut items) = (BTreeMap::<&String, bool>::new(), Vec::new());
    for node in schema.unconditional(nodes) {
        for keyword in &schema.nodes[node] {
            match keyword {
                Keyword::Type(types) => check.types = check.types & *types,
                Keyword::Format(
                    format @ (Format::Uuid
                    | Format::Date
                    | Format::DateTime
                    | Format::Time
                    | Format::Integer
                    | Format::Number),
                ) if check.format.is_none_or(|known| known == *format) => {
                    check.format = Some(*format);
                }
                // A number that is spelled another way goes to the general validator.
                Keyword::Enum(values) if check.values.is_none() => {
                    let is_settled = |value: &&serde_json::Value| {
                        !value.is_array()
                            && !value.is_object()
                            && !value.as_number().is_some_and(json::number::is_whole_float)
                    };
                    check.values =
                        Some(values.iter().filter(is_settled).map(json::to_text).collect())
                }
                Keyword::Required(required) => {
                    names.extend(required.iter().map(|name| (name, true)))
                }
                Keyword::Properties { named, patterns, additional } => {
                    named.keys().for_each(|name| *names.entry(name).or_default() |= false);
                    let closed = additional
                        .is_some_and(|other| schema.nodes[other] == [Keyword::Type(Types::NONE)])
                        && patterns.is_empty();
                    check.open &= !closed;
                    if !closed
                        && patterns.iter().map(|(_, other)| other).chain(additional).any(constrains)
                    {
                        check.general.push(node);
                    }
                }
                Keyword::Items { tuple, rest } if tuple.is_empty() => items.extend(rest),
                Keyword::Ref(_) | Keyword::AllOf(_) => {}
                Keyword::If { then, otherwise, .. }
                    if !then.iter().chain(otherwise).any(constrains) => {}
                _ if asserts(keyword)
                    || keyword.in_place().iter().chain(&keyword.children()).any(constrains) =>
                {
                    check.general.push(node)
                }
                _ => {}
            }
        }
    }
    check.general.dedup();
    let property = |(name, required): (&String, bool)| {
        (name.clone(), (flatten(schema, &schema.child_nodes(nodes, name), depth + 1), required))
    };
    check.properties = names.into_iter().map(property).collect();
    check.items = Some(Box::new(flatten(
        schema,
        &items,
        if items.is_empty() { MAX_DEPTH } else { depth } + 1,
    )))
    .filter(|items| **items != Check::ANYTHING);
    check
}
