//! Finds the `reduce` strategies of a schema where they are the same for every document.

use std::collections::BTreeSet;

use flowc_runtime::json::{Pointer, Types, text};
use flowc_runtime::schema::{Keyword, NodeId, Schema, Shape, Strategy};
use flowc_runtime::spec::dataflow::{Merge, Reducer};
use serde_json::{Value, json};

use crate::catalog::BuiltSchema;

/// How deep strategies are followed. A schema that refers to itself has no end.
const MAX_DEPTH: usize = 8;

/// The schemas that apply at one location, and the strategy that they give it.
pub struct Location<'s> {
    schema: &'s Schema,
    nodes: Vec<NodeId>,
    pub strategy: Strategy,
}

fn reduces(schema: &Schema, node: NodeId) -> bool {
    schema.any_keyword(node, |keyword| matches!(keyword, Keyword::Reduce(_)))
}

impl<'s> Location<'s> {
    /// The root, for documents that are not deletions. If `has_meta` is false, they have no `_meta`.
    pub fn root(schema: &'s Schema, has_meta: bool) -> Option<Location<'s>> {
        Location::new(schema, &[Schema::ROOT], &samples(schema, has_meta))
    }

    /// `samples` stand for every document, as far as a condition on `_meta.op` can tell them apart.
    fn new(schema: &'s Schema, roots: &[NodeId], samples: &[Value]) -> Option<Location<'s>> {
        let (mut nodes, mut strategies) = (Vec::new(), Vec::new());
        let mut pending: Vec<_> = roots.iter().map(|node| (*node, false)).collect();
        while let Some((node, overridden)) = pending.pop() {
            nodes.push(node);
            let overrides =
                schema.nodes[node].iter().any(|keyword| matches!(keyword, Keyword::Reduce(_)));
            for keyword in &schema.nodes[node] {
                match keyword {
                    Keyword::Reduce(strategy) if !overridden => strategies.push(strategy),
                    Keyword::Ref(target) => pending.push((*target, overridden || overrides)),
                    Keyword::AllOf(all) => {
                        pending.extend(all.iter().map(|node| (*node, overridden)))
                    }
                    Keyword::Properties { .. } | Keyword::Items { .. } => {}
                    _ if !keyword
                        .in_place()
                        .into_iter()
                        .chain(keyword.children())
                        .any(|node| reduces(schema, node)) => {}
                    Keyword::If { condition, then, otherwise }
                        if only_tests_op(schema, *condition, 0) =>
                    {
                        let passed: Vec<_> = samples
                            .iter()
                            .map(|sample| schema.validate_at(*condition, sample).is_ok())
                            .collect();
                        let branch = if *passed
                            .first()
                            .filter(|first| passed.iter().all(|other| other == *first))?
                        {
                            then
                        } else {
                            otherwise
                        };
                        pending.extend(branch.map(|node| (node, overridden)));
                    }
                    _ => return None,
                }
            }
        }
        let strategy = strategies.first().copied().unwrap_or(&Strategy::REPLACE);
        strategies.iter().all(|other| *other == strategy).then(|| Location {
            schema,
            nodes,
            strategy: strategy.clone(),
        })
    }

    pub fn member(&self, name: &str) -> Option<Location<'s>> {
        let mut children = self.schema.child_nodes(&self.nodes, name);
        children.dedup();
        Location::new(self.schema, &children, &[])
    }

    /// The members that the schemas name.
    fn names(&self) -> BTreeSet<&'s String> {
        let named = self.keywords().filter_map(|keyword| match keyword {
            Keyword::Properties { named, .. } => Some(named.keys()),
            _ => None,
        });
        named.flatten().collect()
    }

    /// The location of every other member, unless their strategies depend on their names.
    fn others(&self) -> Option<Location<'s>> {
        let mut nodes = Vec::new();
        for keyword in self.keywords() {
            let Keyword::Properties { patterns, additional, .. } = keyword else { continue };
            // A member that matches a pattern is exempt from `additionalProperties`.
            let mut by_name = patterns.iter().map(|(_, node)| node).chain(additional);
            if patterns.is_empty() {
                nodes.extend(additional);
            } else if by_name.any(|node| reduces(self.schema, *node)) {
                return None;
            }
        }
        Location::new(self.schema, &nodes, &[])
    }

    fn keywords(&self) -> impl Iterator<Item = &'s Keyword> {
        self.nodes.iter().flat_map(|node| &self.schema.nodes[*node])
    }

    fn merge(&self, shape: Option<&Shape>, depth: usize) -> Option<Merge> {
        let shape = match (&self.strategy, shape) {
            (Strategy::LastWriteWins { delete: false, .. }, _) => return Some(Merge::Replace),
            (Strategy::FirstWriteWins {}, _) => return Some(Merge::Keep),
            (Strategy::Merge { delete: false, .. }, Some(shape))
                if shape.types == Types::OBJECT && depth < MAX_DEPTH =>
            {
                shape
            }
            _ => return None,
        };
        self.others().filter(|others| others.merge(None, depth + 1) == Some(Merge::Replace))?;
        let mut members = Vec::new();
        for name in self.names() {
            let declared = shape.properties.get(name).map(|property| &property.shape);
            let rule = self.member(name)?.merge(declared, depth + 1)?;
            members.extend((rule != Merge::Replace).then(|| (text::label(name), rule)));
        }
        Some(Merge::Members(members))
    }

    /// How the values here are reduced, if that can be done so that any can be taken back.
    pub fn reducer(&self, depth: usize) -> Option<Reducer> {
        let merged = || self.members_reducer(depth);
        // A sum could fail among objects that tie and are later beaten, and those are never merged.
        let ties = || merged().filter(|ties| !has_sum(ties)).map(Box::new);
        Some(match &self.strategy {
            Strategy::LastWriteWins { delete: false, .. } => Reducer::Last,
            Strategy::FirstWriteWins {} => Reducer::First,
            Strategy::Sum {} => Reducer::Sum,
            Strategy::Minimize { key } if key.0.is_empty() => Reducer::Min,
            Strategy::Maximize { key } if key.0.is_empty() => Reducer::Max,
            Strategy::Minimize { key } => Reducer::MinBy(key.0.clone(), ties()?),
            Strategy::Maximize { key } => Reducer::MaxBy(key.0.clone(), ties()?),
            Strategy::Merge { delete: false, .. } => merged()?,
            _ => return None,
        })
    }

    fn members_reducer(&self, depth: usize) -> Option<Reducer> {
        let is_object = self
            .keywords()
            .any(|keyword| matches!(keyword, Keyword::Type(types) if *types == Types::OBJECT));
        (is_object && depth < MAX_DEPTH).then_some(())?;
        let others = self.others()?.reducer(depth + 1)?;
        let mut named = Vec::new();
        for name in self.names() {
            let reducer = self.member(name)?.reducer(depth + 1)?;
            named.extend((reducer != others).then(|| (name.clone(), reducer)));
        }
        Some(Reducer::Merge(named, Box::new(others)))
    }
}

fn has_sum(reducer: &Reducer) -> bool {
    match reducer {
        Reducer::Merge(named, others) => {
            has_sum(others) || named.iter().any(|(_, own)| has_sum(own))
        }
        other => *other == Reducer::Sum,
    }
}

/// How an update is reduced into a row of a source with this schema.
pub fn merge_of(source: &BuiltSchema) -> Merge {
    let root =
        Location::root(&source.schema, true).and_then(|root| root.merge(Some(&source.shape), 0));
    root.filter(|merge| *merge != Merge::Keep).unwrap_or(Merge::General)
}

/// Whether a schema, applied at `depth` along `/_meta/op`, looks at nothing else.
fn only_tests_op(schema: &Schema, node: NodeId, depth: usize) -> bool {
    let next = ["_meta", "op"].get(depth);
    schema.unconditional(&[node]).into_iter().flat_map(|node| &schema.nodes[node]).all(|keyword| {
        match keyword {
            Keyword::Type(_) | Keyword::Ref(_) | Keyword::AllOf(_) => true,
            Keyword::Enum(values) => {
                depth == 2
                    && values.iter().all(|value| ["c", "u", "d"].iter().any(|op| value == op))
            }
            Keyword::Required(names) => names.iter().all(|name| Some(&name.as_str()) == next),
            Keyword::Properties { named, patterns, additional: None } if patterns.is_empty() => {
                named.iter().all(|(name, child)| {
                    Some(&name.as_str()) == next && only_tests_op(schema, *child, depth + 1)
                })
            }
            _ => false,
        }
    })
}

/// One document for each form that `_meta.op` can take in a valid document that is not a deletion.
fn samples(schema: &Schema, has_meta: bool) -> Vec<Value> {
    let others =
        [json!(null), json!(true), json!(1), json!(0.5), json!([]), json!({}), json!("other")];
    let ops = others.iter().cloned().chain([json!("c"), json!("u")]).map(|op| json!({"op": op}));
    let metas =
        others.iter().cloned().chain(ops).map(|meta| json!({"_meta": meta})).filter(|_| has_meta);
    let root = Shape::infer(schema);
    let is_possible = |sample: &Value| {
        [Pointer::of(&["_meta"]), Pointer::of(&["_meta", "op"])].iter().all(|pointer| {
            match (root.locate(pointer), pointer.get(sample)) {
                (None, _) => true,
                (Some((_, required)), None) => !required || !has_meta,
                (Some((shape, _)), Some(value)) => {
                    shape.types.overlaps(Types::of(value))
                        && shape.values.as_ref().is_none_or(|values| {
                            values.contains(value)
                                || values
                                    .iter()
                                    .any(|allowed| !["c", "u", "d"].iter().any(|op| allowed == op))
                        })
                }
            }
        })
    };
    [json!({})].into_iter().chain(metas).filter(is_possible).collect()
}
