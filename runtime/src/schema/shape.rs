//! Infers what a schema says of each location, by Estuary's rules.
//!
//! `allOf` and `$ref` intersect, alternatives unite, and `not` is ignored. A shape may admit more
//! than its schema does, never less.

use std::collections::BTreeMap;

use serde_json::{Number, Value};

use super::{Format, Keyword, NodeId, Schema, Types};
use crate::json::{Pointer, number, order};
use crate::schema::Strategy;

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub types: Types,
    pub values: Option<Vec<Value>>,
    pub default: Option<Value>,
    /// Every strategy that may apply here.
    pub strategies: Vec<Strategy>,
    /// Only some documents have these strategies, and a condition may narrow their types.
    pub reduces_conditionally: bool,
    /// The first schema that declares the location.
    pub node: Option<NodeId>,

    pub format: Option<Format>,
    pub base64: bool,
    pub has_time_zone: bool,
    pub is_jsonb: bool,
    pub min_length: usize,
    pub max_length: Option<usize>,

    pub minimum: Option<Number>,
    pub maximum: Option<Number>,

    pub tuple: Vec<Shape>,
    pub items: Option<Box<Shape>>,
    pub min_items: usize,
    pub max_items: Option<usize>,

    pub properties: BTreeMap<String, Property>,
    /// The shape of other members, where the schema constrains them.
    pub additional: Option<Box<Shape>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Property {
    pub shape: Shape,
    pub required: bool,
}

impl Default for Shape {
    fn default() -> Self {
        Shape {
            types: Types::ANY,
            values: None,
            default: None,
            strategies: Vec::new(),
            reduces_conditionally: false,
            node: None,
            format: None,
            base64: false,
            has_time_zone: false,
            is_jsonb: false,
            min_length: 0,
            max_length: None,
            minimum: None,
            maximum: None,
            tuple: Vec::new(),
            items: None,
            min_items: 0,
            max_items: None,
            properties: BTreeMap::new(),
            additional: None,
        }
    }
}

impl Shape {
    pub fn infer(schema: &Schema) -> Shape {
        Shape::of_node(schema, Schema::ROOT)
    }

    pub fn of_node(schema: &Schema, node: NodeId) -> Shape {
        infer(schema, node, &mut Vec::new())
    }

    /// The declared shape at `pointer`, and whether every document has a value there.
    pub fn locate(&self, pointer: &Pointer) -> Option<(&Shape, bool)> {
        pointer.0.iter().try_fold((self, true), |(shape, certain), token| {
            match (shape.properties.get(token), Pointer::index(token)) {
                (Some(property), _) => Some((
                    &property.shape,
                    certain && property.required && shape.types == Types::OBJECT,
                )),
                (None, Some(index)) => {
                    let item = shape.tuple.get(index).or(shape.items.as_deref())?;
                    Some((item, certain && index < shape.min_items && shape.types == Types::ARRAY))
                }
                (None, None) => None,
            }
        })
    }

    /// What the schemas that always apply at `pointer` say of it, if any do. Unlike [`Shape::locate`],
    /// this takes in `additionalProperties` and `patternProperties`, and leaves out alternatives.
    pub fn applied_at(schema: &Schema, pointer: &Pointer) -> Option<Shape> {
        let nodes = pointer
            .0
            .iter()
            .fold(vec![Schema::ROOT], |nodes, token| schema.child_nodes(&nodes, token));
        nodes.into_iter().map(|node| Shape::of_node(schema, node)).reduce(Shape::intersect)
    }

    /// Writes each whole number within `value` as an integer, wherever no fraction is allowed.
    pub fn settle_integers(&self, value: &mut Value) {
        match value {
            Value::Number(written) if !self.types.overlaps(Types::FRACTION) => {
                number::whole(written).into_iter().for_each(|integer| *written = integer)
            }
            Value::Array(items) => {
                let shapes = self.tuple.iter().chain(self.items.as_deref().into_iter().cycle());
                shapes.zip(items).for_each(|(shape, item)| shape.settle_integers(item));
            }
            Value::Object(members) => {
                for (name, member) in members {
                    let declared = self.properties.get(name).map(|property| &property.shape);
                    declared
                        .or(self.additional.as_deref())
                        .inspect(|shape| shape.settle_integers(member));
                }
            }
            _ => {}
        }
    }

    /// What passes both. Of two annotations, this side's is kept.
    #[must_use]
    pub fn intersect(mut self, mut other: Shape) -> Shape {
        let both = |a: Option<Box<Shape>>, b: Option<Box<Shape>>| {
            either(a, b, |a, b| Box::new(a.intersect(*b)))
        };
        let length = self.tuple.len().max(other.tuple.len());
        let tuple =
            (0..length).map(|index| self.item(index).intersect(other.item(index))).collect();
        let properties = pair_properties(&mut self, &mut other)
            .map(|(name, a, b)| {
                let required = a.iter().chain(&b).any(|property| property.required);
                let [a, b] =
                    [a, b].map(|side| side.map(|property| property.shape).unwrap_or_default());
                (name, Property { shape: a.intersect(b), required })
            })
            .collect();
        let types = self.types & other.types;
        let mut values = either(self.values, other.values, |mut a, b| {
            a.retain(|value| b.iter().any(|other| order::compare(value, other).is_eq()));
            a
        });
        values
            .iter_mut()
            .for_each(|values| values.retain(|value| types.overlaps(Types::of(value))));
        Shape {
            types: values.as_deref().map_or(types, types_of),
            values,
            default: self.default.or(other.default),
            reduces_conditionally: self.reduces_conditionally || other.reduces_conditionally,
            strategies: merged(self.strategies, other.strategies),
            node: self.node.or(other.node),
            format: self.format.or(other.format),
            base64: self.base64 || other.base64,
            has_time_zone: self.has_time_zone || other.has_time_zone,
            is_jsonb: self.is_jsonb || other.is_jsonb,
            min_length: self.min_length.max(other.min_length),
            max_length: either(self.max_length, other.max_length, usize::min),
            minimum: either(self.minimum, other.minimum, greater),
            maximum: either(self.maximum, other.maximum, lesser),
            tuple,
            items: both(self.items, other.items),
            min_items: self.min_items.max(other.min_items),
            max_items: either(self.max_items, other.max_items, usize::min),
            properties,
            additional: both(self.additional, other.additional),
        }
    }

    /// What passes either. An annotation stays only where the sides agree.
    #[must_use]
    pub fn union(mut self, mut other: Shape) -> Shape {
        // A side that cannot have some type has no say in that type's constraints.
        self.borrow_constraints(&other);
        other.borrow_constraints(&self);
        let any = |a: Option<Box<Shape>>, b: Option<Box<Shape>>| Some(Box::new(a?.union(*b?)));
        let length = self.tuple.len().max(other.tuple.len());
        let tuple = (0..length).map(|index| self.item(index).union(other.item(index))).collect();
        let properties = pair_properties(&mut self, &mut other)
            .filter_map(|(name, a, b)| {
                let (a, b) = a.zip(b)?;
                Some((
                    name,
                    Property { required: a.required && b.required, shape: a.shape.union(b.shape) },
                ))
            })
            .collect();
        let numeric = |format: Option<Format>| format.is_some_and(Format::is_numeric);
        let (default, values) = match (self.types, other.types) {
            (Types::NONE, _) => (other.default, other.values),
            (_, Types::NONE) => (self.default, self.values),
            _ => (
                self.default.filter(|default| Some(default) == other.default.as_ref()),
                self.values.zip(other.values).map(|(a, b)| merged(a, b)),
            ),
        };
        Shape {
            types: self.types | other.types,
            values,
            default,
            reduces_conditionally: self.reduces_conditionally
                || other.reduces_conditionally
                || self.strategies != other.strategies,
            strategies: merged(self.strategies, other.strategies),
            node: self.node.or(other.node),
            format: match self.format == other.format {
                true => self.format,
                false => (numeric(self.format) && numeric(other.format)).then_some(Format::Number),
            },
            base64: self.base64 && other.base64,
            has_time_zone: self.has_time_zone || other.has_time_zone,
            is_jsonb: self.is_jsonb || other.is_jsonb,
            min_length: self.min_length.min(other.min_length),
            max_length: self.max_length.zip(other.max_length).map(|(a, b)| a.max(b)),
            minimum: self.minimum.zip(other.minimum).map(|(a, b)| lesser(a, b)),
            maximum: self.maximum.zip(other.maximum).map(|(a, b)| greater(a, b)),
            tuple,
            items: any(self.items, other.items),
            min_items: self.min_items.min(other.min_items),
            max_items: self.max_items.zip(other.max_items).map(|(a, b)| a.max(b)),
            properties,
            additional: any(self.additional, other.additional),
        }
    }

    fn borrow_constraints(&mut self, other: &Shape) {
        if !self.types.overlaps(Types::STRING) {
            (self.format, self.base64) = (other.format, other.base64);
            (self.min_length, self.max_length) = (other.min_length, other.max_length);
        }
        if !self.types.overlaps(Types::NUMBER) {
            (self.minimum, self.maximum) = (other.minimum.clone(), other.maximum.clone());
        }
        if !self.types.overlaps(Types::ARRAY) {
            (self.tuple, self.items) = (other.tuple.clone(), other.items.clone());
            (self.min_items, self.max_items) = (other.min_items, other.max_items);
        }
        if !self.types.overlaps(Types::OBJECT) {
            (self.properties, self.additional) =
                (other.properties.clone(), other.additional.clone());
        }
    }

    fn item(&self, index: usize) -> Shape {
        self.tuple.get(index).or(self.items.as_deref()).cloned().unwrap_or_default()
    }
}

/// Takes each property of either side, with what the other side says of it, if anything.
fn pair_properties(
    left: &mut Shape,
    right: &mut Shape,
) -> impl Iterator<Item = (String, Option<Property>, Option<Property>)> {
    let names: std::collections::BTreeSet<_> =
        left.properties.keys().chain(right.properties.keys()).cloned().collect();
    let take = |shape: &mut Shape, name: &str| {
        let additional = || Some(Property { shape: *shape.additional.clone()?, required: false });
        shape.properties.remove(name).or_else(additional)
    };
    names.into_iter().map(move |name| {
        let (a, b) = (take(left, &name), take(right, &name));
        (name, a, b)
    })
}

fn either<T>(a: Option<T>, b: Option<T>, both: impl FnOnce(T, T) -> T) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(both(a, b)),
        (a, b) => a.or(b),
    }
}

fn merged<T: PartialEq>(mut all: Vec<T>, more: Vec<T>) -> Vec<T> {
    for item in more {
        if !all.contains(&item) {
            all.push(item);
        }
    }
    all
}

fn lesser(a: Number, b: Number) -> Number {
    std::cmp::min_by(a, b, order::compare_numbers)
}

fn greater(a: Number, b: Number) -> Number {
    std::cmp::max_by(a, b, order::compare_numbers)
}

fn types_of(values: &[Value]) -> Types {
    values.iter().fold(Types::NONE, |types, value| types | Types::of(value))
}

/// `open` holds the nodes being inferred. A recursive reference to one says nothing.
fn infer(schema: &Schema, node: NodeId, open: &mut Vec<NodeId>) -> Shape {
    if open.contains(&node) {
        return Shape::default();
    }
    open.push(node);
    let mut shape = Shape { node: Some(node), ..Shape::default() };
    let mut applied = Vec::new();
    let mut of = |node: &NodeId| infer(schema, *node, open);
    let overrides = schema.nodes[node].iter().any(|keyword| matches!(keyword, Keyword::Reduce(_)));
    for keyword in &schema.nodes[node] {
        match keyword {
            Keyword::Type(types) => shape.types = *types,
            Keyword::Enum(values) => {
                applied.push(Shape { values: Some(values.clone()), ..Shape::default() })
            }
            Keyword::Default(value) => shape.default = Some(value.clone()),
            Keyword::Reduce(strategy) => shape.strategies.push(strategy.clone()),
            Keyword::Format(format) => shape.format = Some(*format),
            Keyword::Base64 => shape.base64 = true,
            Keyword::Jsonb => shape.is_jsonb = true,
            Keyword::TimeZone => shape.has_time_zone = true,
            Keyword::MinLength(length) => shape.min_length = *length,
            Keyword::MaxLength(length) => shape.max_length = Some(*length),
            Keyword::Minimum { limit, .. } => shape.minimum = Some(limit.clone()),
            Keyword::Maximum { limit, .. } => shape.maximum = Some(limit.clone()),
            Keyword::MinItems(count) => shape.min_items = *count,
            Keyword::MaxItems(count) => shape.max_items = Some(*count),
            Keyword::Items { tuple, rest } => {
                shape.tuple = tuple.iter().map(&mut of).collect();
                shape.items = rest.as_ref().map(&mut of).map(Box::new);
            }
            Keyword::Properties { named, patterns, additional } => {
                let property = |(name, node): (&String, _)| {
                    (name.clone(), Property { shape: of(node), required: false })
                };
                shape.properties = named.iter().map(property).collect();
                let others = additional
                    .iter()
                    .flat_map(|node| patterns.iter().map(|(_, node)| node).chain([node]));
                shape.additional = others.map(&mut of).reduce(Shape::union).map(Box::new);
            }
            Keyword::Required(names) => {
                let required = |name: &String| {
                    (name.clone(), Property { shape: Shape::default(), required: true })
                };
                applied.push(Shape {
                    properties: names.iter().map(required).collect(),
                    ..Shape::default()
                });
            }
            Keyword::Ref(target) => {
                let mut referenced = of(target);
                referenced.strategies.retain(|_| !overrides);
                applied.push(referenced);
            }
            Keyword::AllOf(nodes) => applied.extend(nodes.iter().map(&mut of)),
            Keyword::AnyOf(nodes) | Keyword::OneOf(nodes) => {
                applied.extend(nodes.iter().map(&mut of).reduce(Shape::union));
            }
            Keyword::If { then, otherwise, .. } => {
                let [then, otherwise] =
                    [then, otherwise].map(|node| node.as_ref().map(&mut of).unwrap_or_default());
                applied.push(then.union(otherwise));
            }
            _ => {}
        }
    }
    open.pop();
    applied.into_iter().fold(shape, Shape::intersect)
}
