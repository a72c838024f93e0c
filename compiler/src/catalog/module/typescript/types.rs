//! TypeScript's types for a schema. A schema's text reaches them only as an identifier or a string.

use std::collections::BTreeMap;

use flowc_runtime::json::Types;
use flowc_runtime::schema::{NodeId, Shape};

use super::member;
use crate::catalog::BuiltSchema;

struct Writer<'s> {
    built: &'s BuiltSchema,
    /// The name of the type of each schema that has an `$anchor`.
    anchored: BTreeMap<NodeId, String>,
}

/// The type `name`, and one for each `$anchor` that starts with a capital.
pub fn declarations(name: &str, built: &BuiltSchema) -> String {
    let is_name = |anchor: &str| {
        anchor.starts_with(|c: char| c.is_ascii_uppercase()) && member(anchor) == anchor
    };
    let named = built.anchors.iter().filter(|(_, anchor)| is_name(anchor));
    // Of anchors with one name, in different files, one is kept.
    let distinct: BTreeMap<_, _> =
        named.map(|(node, anchor)| (format!("{name}{anchor}"), *node)).collect();
    let writer = Writer {
        built,
        anchored: distinct.iter().map(|(name, node)| (*node, name.clone())).collect(),
    };
    let root = (name, Shape { types: Types::OBJECT, ..built.shape.clone() });
    let others =
        distinct.iter().map(|(name, node)| (name.as_str(), Shape::of_node(&built.schema, *node)));
    let declare = |(name, shape): (&str, Shape)| {
        format!("export type {name} = {};\n\n", writer.written_out(&shape, 0))
    };
    [root].into_iter().chain(others).map(declare).collect()
}

fn union(members: Vec<String>) -> String {
    if members.is_empty() { "never".into() } else { members.join(" | ") }
}

impl Writer<'_> {
    /// The name of the anchored schema that `shape` refers to, if it adds nothing that a type shows.
    fn name_for(&self, shape: &Shape) -> Option<&String> {
        let schema = &self.built.schema;
        let outline = |shape: &Shape| {
            Vec::from_iter(shape.properties.iter().map(|(name, own)| (name.clone(), own.required)))
        };
        let is_same = |node: &NodeId| {
            let anchored = Shape::of_node(schema, *node);
            // A schema that refers to itself has its shape cut off.
            shape.types == Types::ANY
                || shape.types == anchored.types && outline(shape) == outline(&anchored)
        };
        let applied = schema.unconditional(&[shape.node?]).into_iter();
        applied
            .filter(|node| self.anchored.contains_key(node))
            .find(is_same)
            .map(|node| &self.anchored[&node])
    }

    fn of(&self, shape: &Shape, depth: usize) -> String {
        self.name_for(shape).cloned().unwrap_or_else(|| self.written_out(shape, depth))
    }

    fn written_out(&self, shape: &Shape, depth: usize) -> String {
        if let Some(values) = &shape.values {
            return union(values.iter().map(ToString::to_string).collect());
        } else if shape.types == Types::ANY && shape.properties.is_empty() && shape.items.is_none()
        {
            return if self.built.open { "any" } else { "unknown" }.into();
        }
        let scalars = [
            (Types::BOOLEAN, "boolean"),
            (Types::NUMBER, "number"),
            (Types::STRING, "string"),
            (Types::NULL, "null"),
        ];
        let scalars = scalars
            .into_iter()
            .filter(|(types, _)| shape.types.overlaps(*types))
            .map(|(_, name)| name.into());
        let object = shape.types.overlaps(Types::OBJECT).then(|| self.object(shape, depth));
        let array = shape.types.overlaps(Types::ARRAY).then(|| self.array(shape, depth));
        union(object.into_iter().chain(array).chain(scalars).collect())
    }

    fn array(&self, shape: &Shape, depth: usize) -> String {
        let rest = shape.items.as_deref().map(|items| format!("({})[]", self.of(items, depth)));
        if shape.tuple.is_empty() {
            return rest.unwrap_or_else(|| "unknown[]".into());
        }
        let item = |(at, item)| {
            format!("({}){}", self.of(item, depth), if at < shape.min_items { "" } else { "?" })
        };
        let items =
            shape.tuple.iter().enumerate().map(item).chain(rest.map(|rest| format!("...{rest}")));
        format!("[{}]", Vec::from_iter(items).join(", "))
    }

    fn object(&self, shape: &Shape, depth: usize) -> String {
        let declared = shape.properties.iter().map(|(name, own)| {
            format!(
                "{}{}: {}",
                member(name),
                if own.required { "" } else { "?" },
                self.of(&own.shape, depth + 1)
            )
        });
        // The type of the other members has to cover the declared ones too.
        let others = match shape.additional.as_deref().filter(|others| others.types != Types::NONE)
        {
            _ if self.built.open => Some("any".into()),
            Some(others) => {
                let all = shape.properties.values().map(|own| self.of(&own.shape, depth + 1));
                let absent =
                    shape.properties.values().any(|own| !own.required).then(|| "undefined".into());
                Some(union(
                    [self.of(others, depth + 1)].into_iter().chain(all).chain(absent).collect(),
                ))
            }
            None => None,
        };
        let (lines, indent) = (
            declared.chain(others.map(|others| format!("[name: string]: {others}"))),
            "  ".repeat(depth),
        );
        format!(
            "{{\n{}{indent}}}",
            String::from_iter(lines.map(|line| format!("{indent}  {line};\n")))
        )
    }
}
