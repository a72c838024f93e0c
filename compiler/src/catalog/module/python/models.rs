//! Pydantic models of a schema. A schema's text reaches them only as an identifier or a string.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::Types;
use flowc_runtime::schema::{NodeId, Shape};
use serde_json::{Value, json};

use super::names::{identifier, pascal_case};
use crate::catalog::BuiltSchema;

/// A field of one of these names would hide what the class itself needs.
const RESERVED: [&str; 8] = [
    "builtins",
    "model_config",
    "model_dump",
    "model_dump_json",
    "model_fields",
    "model_validate",
    "pydantic",
    "typing",
];

struct Writer<'s> {
    built: &'s BuiltSchema,
    prefix: &'s str,
    /// How to refer to each anchored schema. One that is still being written has to be quoted.
    anchored: BTreeMap<NodeId, String>,
    module: Body,
}

/// The statements of a module or a class, and the names that are taken in it.
#[derive(Default)]
struct Body {
    statements: Vec<String>,
    names: BTreeSet<String>,
}

impl Body {
    fn claim(&mut self, mut name: String) -> String {
        while RESERVED.contains(&name.as_str()) || !self.names.insert(name.clone()) {
            name.push('_');
        }
        name
    }

    fn builtin(&self, name: &str) -> String {
        if self.names.contains(name) { format!("builtins.{name}") } else { name.into() }
    }
}

/// Generates the class `name`, preceded by a class for each `$anchor`.
pub fn models(name: &str, built: &BuiltSchema) -> String {
    let mut writer =
        Writer { built, prefix: name, anchored: BTreeMap::new(), module: Body::default() };
    built.anchors.keys().for_each(|node| drop(writer.anchor(*node)));
    let root = Shape { types: Types::OBJECT, ..built.shape.clone() };
    let statement = match writer.anchor_for(&root) {
        Some(anchored) => format!("{name}: typing.TypeAlias = {anchored}\n"),
        None => writer.class(name, &root),
    };
    writer
        .module
        .statements
        .iter()
        .chain([&statement])
        .map(|statement| format!("\n\n{statement}"))
        .collect()
}

fn union(mut members: Vec<String>) -> String {
    match members.len() {
        0 => "None".into(),
        1 => members.remove(0),
        _ => format!("typing.Union[{}]", members.join(", ")),
    }
}

fn literal(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("None".into()),
        Value::Bool(truth) => Some(if *truth { "True" } else { "False" }.into()),
        _ => (value.is_string() || value.is_i64() || value.is_u64()).then(|| value.to_string()),
    }
}

impl Writer<'_> {
    fn anchor(&mut self, node: NodeId) -> String {
        if let Some(known) = self.anchored.get(&node) {
            return known.clone();
        }
        let name =
            self.module.claim(identifier(&format!("{}{}", self.prefix, self.built.anchors[&node])));
        self.anchored.insert(node, format!("\"{name}\""));
        let (shape, mut own) = (Shape::of_node(&self.built.schema, node), Body::default());
        let statement = match shape.types {
            Types::OBJECT => self.class(&name, &shape),
            _ => {
                format!("{name}: typing.TypeAlias = {}\n", self.unanchored(&name, &shape, &mut own))
            }
        };
        self.module.statements.extend(own.statements.into_iter().chain([statement]));
        self.anchored.insert(node, name.clone());
        name
    }

    /// The class of the anchored schema that `shape` refers to, if it adds no property to that.
    fn anchor_for(&mut self, shape: &Shape) -> Option<String> {
        let schema = &self.built.schema;
        let is_same = |node: &NodeId| {
            let anchored = Shape::of_node(schema, *node);
            shape.types == Types::ANY
                || shape.types == anchored.types
                    && shape.properties.keys().eq(anchored.properties.keys())
        };
        let applied = schema.unconditional(&[shape.node?]).into_iter();
        applied
            .filter(|node| self.built.anchors.contains_key(node))
            .find(is_same)
            .map(|node| self.anchor(node))
    }

    /// The type of `shape`. Any class that it needs is added to `body`, and called after `name`.
    fn annotation(&mut self, name: &str, shape: &Shape, body: &mut Body) -> String {
        self.anchor_for(shape).unwrap_or_else(|| self.unanchored(name, shape, body))
    }

    fn unanchored(&mut self, name: &str, shape: &Shape, body: &mut Body) -> String {
        let literals = shape
            .values
            .as_ref()
            .and_then(|values| values.iter().map(literal).collect::<Option<Vec<_>>>());
        if let Some(literals) = literals.filter(|literals| !literals.is_empty()) {
            return format!("typing.Literal[{}]", literals.join(", "));
        } else if shape.types == Types::ANY && shape.properties.is_empty() && shape.items.is_none()
        {
            return "typing.Any".into();
        }
        let mut members = Vec::new();
        if shape.types.overlaps(Types::OBJECT) {
            let name = body.claim(identifier(&if shape.types == Types::OBJECT {
                name.into()
            } else {
                format!("{name}Object")
            }));
            let class = self.class(&name, shape);
            body.statements.push(class);
            members.push(name);
        }
        if shape.types.overlaps(Types::ARRAY) {
            members.push(self.array(name, shape, body));
        }
        let scalars = [
            (Types::BOOLEAN, "bool"),
            (Types::INTEGER, "int"),
            (Types::FRACTION, "float"),
            (Types::STRING, "str"),
            (Types::NULL, "None"),
        ];
        members.extend(
            scalars
                .iter()
                .filter(|(types, _)| shape.types.overlaps(*types))
                .map(|(_, name)| body.builtin(name)),
        );
        union(members)
    }

    fn array(&mut self, name: &str, shape: &Shape, body: &mut Body) -> String {
        if !shape.tuple.is_empty()
            && shape.min_items == shape.tuple.len()
            && shape.max_items == Some(shape.min_items)
        {
            let items: Vec<_> = shape
                .tuple
                .iter()
                .enumerate()
                .map(|(index, item)| self.annotation(&format!("{name}Tuple{index}"), item, body))
                .collect();
            return format!("{}[{}]", body.builtin("tuple"), items.join(", "));
        }
        let item = shape
            .tuple
            .iter()
            .cloned()
            .fold(shape.items.as_deref().cloned().unwrap_or_default(), Shape::union);
        format!(
            "{}[{}]",
            body.builtin("list"),
            self.annotation(&format!("{name}Item"), &item, body)
        )
    }

    fn class(&mut self, name: &str, shape: &Shape) -> String {
        let (mut body, mut fields) = (Body::default(), String::new());
        // Properties whose names are valid identifiers go first, so that they keep those names.
        let mut properties: Vec<_> = shape.properties.iter().collect();
        properties.sort_by_key(|(property, _)| {
            identifier(property) != **property || property.starts_with('_')
        });
        let field_name = |property: &str| match identifier(property) {
            private if private.starts_with('_') => format!("m{private}"),
            public => public,
        };
        let names: Vec<_> =
            properties.iter().map(|(property, _)| body.claim(field_name(property))).collect();
        for (field, (property, declared)) in names.iter().zip(properties) {
            let annotation = self.annotation(&pascal_case(field), &declared.shape, &mut body);
            let (annotation, default) = if declared.required {
                (annotation, "")
            } else {
                (format!("typing.Optional[{annotation}]"), "default=None, ")
            };
            let value = match field == property {
                true if declared.required => String::new(),
                true => " = None".into(),
                false => format!(" = pydantic.Field({default}alias={})", json!(property)),
            };
            fields += &format!("{field}: {annotation}{value}\n");
        }
        let others = shape.additional.as_deref().filter(|others| others.types != Types::ANY);
        let config = if others.is_some_and(|others| others.types == Types::NONE) {
            "_CLOSED"
        } else {
            "_OPEN"
        };
        if let Some(others) = others.filter(|others| others.types != Types::NONE) {
            let annotation = self.annotation("PydanticExtra", others, &mut body);
            fields += &format!(
                "__pydantic_extra__: {}[{}, {annotation}] = pydantic.Field(init=False)\n",
                body.builtin("dict"),
                body.builtin("str")
            );
        }
        body.statements.push(format!("model_config = {config}\n{fields}"));
        let indent = |line: &str| if line == "\n" { line.into() } else { format!("    {line}") };
        format!(
            "class {name}({}):\n{}",
            if self.built.open { "_Undeclared" } else { "pydantic.BaseModel" },
            body.statements.join("\n").split_inclusive('\n').map(indent).collect::<String>()
        )
    }
}
