//! Turns schema documents into a [`Schema`], refusing what Estuary refuses.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::JSONB_MEDIA_TYPE;
use super::limits::{MAX_DEPTH, endless_node, is_too_large, too_large};
use super::{Keyword, NodeId, Pattern, Schema, Types};
use crate::json::Pointer;

/// A place in one of the caller's documents.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub document: usize,
    pub pointer: Pointer,
}

impl Location {
    #[must_use]
    pub fn child(&self, token: impl ToString) -> Location {
        Location { document: self.document, pointer: self.pointer.child(token) }
    }
}

/// Where schemas come from.
pub trait Documents {
    /// The schema that `reference`, written in the schema at `from`, names.
    fn follow(&mut self, from: &Location, reference: &str) -> Result<(Location, Value), String>;
}

/// A schema that refers only to parts of itself.
pub struct Standalone<'a>(pub &'a Value);

impl Documents for Standalone<'_> {
    fn follow(&mut self, _: &Location, reference: &str) -> Result<(Location, Value), String> {
        let found = reference.strip_prefix('#').and_then(Pointer::parse).and_then(|pointer| {
            let value = pointer.get(self.0)?.clone();
            Some((Location { document: 0, pointer }, value))
        });
        found.ok_or_else(|| format!("`{reference}` is not a part of this schema"))
    }
}

#[derive(Debug)]
pub struct BuildError {
    pub at: Location,
    pub message: String,
}

/// Keywords that assert nothing and that flowc has no use for.
const IGNORED: &[&str] = &[
    "$anchor",
    "$comment",
    "$defs",
    "$dynamicAnchor",
    "$id",
    "$recursiveAnchor",
    "$schema",
    "$vocabulary",
    "advanced",
    "airbyte_secret",
    "contentMediaType",
    "contentSchema",
    "definitions",
    "deprecated",
    "description",
    "discriminator",
    "example",
    "examples",
    "multiline",
    "nullable",
    "order",
    "readOnly",
    "secret",
    "title",
    "writeOnly",
];

/// Keywords that are read together with another one.
const COMPANIONS: &[&str] = &[
    "additionalItems",
    "additionalProperties",
    "else",
    "items",
    "maxContains",
    "minContains",
    "patternProperties",
    "prefixItems",
    "properties",
    "then",
];

/// Builds the schema `value`, which stands at `root`. Also gives the location of each node.
pub fn build(
    documents: &mut dyn Documents,
    root: &Location,
    value: &Value,
) -> Result<(Schema, Vec<Location>), Vec<BuildError>> {
    let mut builder = Builder {
        documents,
        nodes: Vec::new(),
        locations: Vec::new(),
        built: BTreeMap::new(),
        errors: Vec::new(),
        depth: 0,
    };
    builder.node(root.clone(), value);
    let Builder { nodes, locations, mut errors, .. } = builder;
    let schema = Schema { nodes };
    if let Some(node) = endless_node(&schema) {
        let message = "this schema applies itself to the same value without end".to_owned();
        errors.push(BuildError { at: locations[node].clone(), message });
    } else if errors.is_empty() && is_too_large(&schema) {
        errors.push(BuildError { at: root.clone(), message: too_large() });
    }
    if errors.is_empty() { Ok((schema, locations)) } else { Err(errors) }
}

struct Builder<'d> {
    documents: &'d mut dyn Documents,
    nodes: Vec<Vec<Keyword>>,
    locations: Vec<Location>,
    built: BTreeMap<Location, NodeId>,
    errors: Vec<BuildError>,
    depth: usize,
}

fn parse<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| error.to_string())
}

impl Builder<'_> {
    fn node(&mut self, at: Location, value: &Value) -> NodeId {
        if let Some(&node) = self.built.get(&at) {
            return node;
        }
        let node = self.add(at.clone(), Vec::new());
        self.built.insert(at.clone(), node);
        self.depth += 1;
        self.nodes[node] = match value {
            _ if self.depth > MAX_DEPTH => {
                self.errors.push(BuildError { at, message: too_large() });
                Vec::new()
            }
            Value::Bool(true) => Vec::new(),
            Value::Bool(false) => vec![Keyword::Type(Types::NONE)],
            Value::Object(object) => self.keywords(&at, object),
            _ => {
                let message = "a schema is an object, `true` or `false`".to_owned();
                self.errors.push(BuildError { at, message });
                Vec::new()
            }
        };
        self.depth -= 1;
        node
    }

    fn add(&mut self, at: Location, keywords: Vec<Keyword>) -> NodeId {
        self.nodes.push(keywords);
        self.locations.push(at);
        self.nodes.len() - 1
    }

    fn keywords(&mut self, at: &Location, object: &Map<String, Value>) -> Vec<Keyword> {
        let mut results =
            vec![("properties", self.properties(at, object)), ("items", self.items(at, object))];
        for name in object.keys() {
            results.push((name, self.keyword(at, object, name)));
        }
        let mut keywords = Vec::new();
        for (name, result) in results {
            match result {
                Ok(built) => keywords.extend(built),
                Err(cause) => {
                    self.errors.push(BuildError {
                        at: at.child(name),
                        message: format!("`{name}`: {cause}"),
                    });
                }
            }
        }
        // A wrong type explains more than what follows from it, so it is checked first.
        keywords.sort_by_key(|keyword| match keyword {
            Keyword::Type(_) => 0,
            Keyword::UnevaluatedItems(_) | Keyword::UnevaluatedProperties(_) => 2,
            _ => 1,
        });
        keywords
    }

    fn keyword(
        &mut self,
        parent: &Location,
        object: &Map<String, Value>,
        name: &str,
    ) -> Result<Vec<Keyword>, String> {
        let (at, value) = (parent.child(name), &object[name]);
        let keyword = match name {
            "type" => Keyword::Type(types(value)?),
            "enum" => Keyword::Enum(parse(value)?),
            "const" => Keyword::Enum(vec![value.clone()]),
            "format" => Keyword::Format(parse(value)?),
            "pattern" => Keyword::Pattern(parse(value)?),
            "minLength" => Keyword::MinLength(parse(value)?),
            "maxLength" => Keyword::MaxLength(parse(value)?),
            "minimum" | "exclusiveMinimum" => {
                Keyword::Minimum { limit: parse(value)?, exclusive: name != "minimum" }
            }
            "maximum" | "exclusiveMaximum" => {
                Keyword::Maximum { limit: parse(value)?, exclusive: name != "maximum" }
            }
            "multipleOf" if parse::<f64>(value)? <= 0.0 => return Err("must be above zero".into()),
            "multipleOf" => Keyword::MultipleOf(parse(value)?),
            "contains" => Keyword::Contains {
                node: self.node(at, value),
                min: object.get("minContains").map_or(Ok(1), parse)?,
                max: object.get("maxContains").map(parse).transpose()?,
            },
            "minItems" => Keyword::MinItems(parse(value)?),
            "maxItems" => Keyword::MaxItems(parse(value)?),
            "uniqueItems" => {
                return Ok(Vec::from_iter(parse::<bool>(value)?.then_some(Keyword::UniqueItems)));
            }
            "propertyNames" => Keyword::PropertyNames(self.node(at, value)),
            "required" => Keyword::Required(parse(value)?),
            "minProperties" => Keyword::MinProperties(parse(value)?),
            "maxProperties" => Keyword::MaxProperties(parse(value)?),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                return self.dependents(&at, value);
            }
            "$ref" | "$recursiveRef" | "$dynamicRef" => {
                let (target, schema) = self.documents.follow(parent, &parse::<String>(value)?)?;
                Keyword::Ref(self.node(target, &schema))
            }
            "allOf" => Keyword::AllOf(self.list(&at, value)?),
            "anyOf" => Keyword::AnyOf(self.list(&at, value)?),
            "oneOf" => Keyword::OneOf(self.list(&at, value)?),
            "not" => Keyword::Not(self.node(at, value)),
            "if" => Keyword::If {
                condition: self.node(at, value),
                then: self.optional(parent, object, "then"),
                otherwise: self.optional(parent, object, "else"),
            },
            "unevaluatedItems" => Keyword::UnevaluatedItems(self.node(at, value)),
            "unevaluatedProperties" => Keyword::UnevaluatedProperties(self.node(at, value)),
            "default" => Keyword::Default(value.clone()),
            "contentEncoding" => {
                return Ok(Vec::from_iter((value == "base64").then_some(Keyword::Base64)));
            }
            "contentMediaType" if value == JSONB_MEDIA_TYPE => Keyword::Jsonb,
            "x-time-zone" if *value == true => Keyword::TimeZone,
            "reduce" => Keyword::Reduce(parse(value)?),
            "redact" => Keyword::Redact(parse(value)?),
            _ if name.starts_with("x-") || name.starts_with("X-") => return Ok(Vec::new()),
            _ if IGNORED.contains(&name) || COMPANIONS.contains(&name) => return Ok(Vec::new()),
            _ => {
                return Err("not a schema keyword (a name of your own must start with `x-`)".into());
            }
        };
        Ok(vec![keyword])
    }

    fn optional(
        &mut self,
        at: &Location,
        object: &Map<String, Value>,
        name: &str,
    ) -> Option<NodeId> {
        object.get(name).map(|value| self.node(at.child(name), value))
    }

    fn list(&mut self, at: &Location, value: &Value) -> Result<Vec<NodeId>, String> {
        let schemas = value.as_array().ok_or("expected a list of schemas")?;
        Ok(schemas
            .iter()
            .enumerate()
            .map(|(index, schema)| self.node(at.child(index), schema))
            .collect())
    }

    fn map(
        &mut self,
        at: &Location,
        value: Option<&Value>,
    ) -> Result<BTreeMap<String, NodeId>, String> {
        let Some(value) = value else { return Ok(BTreeMap::new()) };
        let schemas = value.as_object().ok_or("expected a map of schemas")?;
        Ok(schemas
            .iter()
            .map(|(name, schema)| (name.clone(), self.node(at.child(name), schema)))
            .collect())
    }

    fn properties(
        &mut self,
        at: &Location,
        object: &Map<String, Value>,
    ) -> Result<Vec<Keyword>, String> {
        let named = self.map(&at.child("properties"), object.get("properties"))?;
        let patterns = self.map(&at.child("patternProperties"), object.get("patternProperties"))?;
        let compile = |(source, node): (String, NodeId)| {
            Ok((Pattern::try_from(source).map_err(|e| e.to_string())?, node))
        };
        let patterns: Vec<_> = patterns.into_iter().map(compile).collect::<Result<_, String>>()?;
        let additional = self.optional(at, object, "additionalProperties");
        if named.is_empty() && patterns.is_empty() && additional.is_none() {
            return Ok(Vec::new());
        }
        Ok(vec![Keyword::Properties { named, patterns, additional }])
    }

    fn items(
        &mut self,
        at: &Location,
        object: &Map<String, Value>,
    ) -> Result<Vec<Keyword>, String> {
        let (tuple, rest) = match (object.get("prefixItems"), object.get("items")) {
            (None, None) => return Ok(Vec::new()),
            (Some(tuple), _) => (self.list(&at.child("prefixItems"), tuple)?, "items"),
            (None, Some(tuple @ Value::Array(_))) => {
                (self.list(&at.child("items"), tuple)?, "additionalItems")
            }
            (None, Some(_)) => (Vec::new(), "items"),
        };
        Ok(vec![Keyword::Items { tuple, rest: self.optional(at, object, rest) }])
    }

    fn dependents(&mut self, at: &Location, value: &Value) -> Result<Vec<Keyword>, String> {
        let entries = value.as_object().ok_or("expected a map")?;
        let dependent = |(property, entry): (&String, &Value)| {
            let node = match entry {
                Value::Array(_) => {
                    self.add(at.child(property), vec![Keyword::Required(parse(entry)?)])
                }
                _ => self.node(at.child(property), entry),
            };
            Ok(Keyword::Dependent { property: property.clone(), node })
        };
        entries.iter().map(dependent).collect()
    }
}

fn types(value: &Value) -> Result<Types, String> {
    match value {
        Value::Array(names) => {
            names.iter().try_fold(Types::NONE, |all, name| Ok(all | types(name)?))
        }
        Value::Null => Err("write \"null\" in quotes, or YAML reads it as no value".into()),
        _ => value.as_str().and_then(Types::named).ok_or_else(|| {
            format!("{value} is none of array, boolean, integer, null, number, object and string")
        }),
    }
}
