//! Validates a document, and collects the annotations of the branches that it passes.

use bigdecimal::{BigDecimal, Zero};
use serde_json::{Map, Number, Value};

use super::violation::{Violation, describe};
use super::{Keyword, NodeId, Redaction, Schema, Types, member_nodes};
use crate::json::{self, order};
use crate::schema::Strategy;

/// The `reduce` and `redact` keywords that apply to each part of one document, by its address.
#[derive(Default)]
pub struct Annotations<'s>(Vec<(usize, &'s Keyword)>);

fn address(value: &Value) -> usize {
    std::ptr::from_ref(value).addr()
}

impl<'s> Annotations<'s> {
    fn of(&self, value: &Value) -> impl Iterator<Item = &'s Keyword> {
        let address = address(value);
        let first = self.0.partition_point(|(found, _)| *found < address);
        self.0[first..]
            .iter()
            .take_while(move |(found, _)| *found == address)
            .map(|(_, keyword)| *keyword)
    }

    pub fn strategy(&self, value: &Value) -> Result<&'s Strategy, Violation> {
        let mut strategies = self.of(value).filter_map(|keyword| match keyword {
            Keyword::Reduce(strategy) => Some(strategy),
            _ => None,
        });
        let first = strategies.next().unwrap_or(&Strategy::REPLACE);
        match strategies.find(|other| *other != first) {
            None => Ok(first),
            Some(other) => {
                Err(Violation::new(format!("has two strategies, `{first}` and `{other}`")))
            }
        }
    }

    /// The annotations of `from`, on the parts of `to` that stand in the same places.
    #[must_use]
    pub fn moved(&self, from: &Value, to: &Value) -> Annotations<'s> {
        let (mut moved, mut pending) = (Vec::new(), vec![(from, to)]);
        while let Some((from, to)) = pending.pop() {
            moved.extend(self.of(from).map(|keyword| (address(to), keyword)));
            match to {
                Value::Object(members) => {
                    pending.extend(members.iter().map(|(name, to)| (&from[name], to)))
                }
                Value::Array(items) => {
                    pending.extend(items.iter().enumerate().map(|(index, to)| (&from[index], to)))
                }
                _ => {}
            }
        }
        moved.sort_by_key(|(address, _)| *address);
        Annotations(moved)
    }

    pub(super) fn redaction(&self, value: &Value) -> Option<Redaction> {
        let redactions = self.of(value).filter_map(|keyword| match keyword {
            Keyword::Redact(redaction) => Some(*redaction),
            _ => None,
        });
        redactions.min()
    }
}

impl Schema {
    pub fn validate(&self, document: &Value) -> Result<Annotations<'_>, Violation> {
        self.validate_at(Schema::ROOT, document)
    }

    pub fn validate_at(&self, node: NodeId, value: &Value) -> Result<Annotations<'_>, Violation> {
        let mut validator = Validator { schema: self, annotations: Vec::new() };
        validator.node(node, value, &mut None).map_err(|failure| failure.explain(value))?;
        validator.annotations.sort_by_key(|(address, _)| *address);
        Ok(Annotations(validator.annotations))
    }

    /// Whether canonical `text` passes `node`. Generated readers leave rare keywords to this. Like
    /// the scanner, it declines the numbers that need a closer look.
    pub fn accepts(&self, node: NodeId, text: &[u8]) -> bool {
        use crate::json::number::{any, is_long, is_whole_float};
        let is_plain = |value: &Value| !any(value, &|each| is_whole_float(each) || is_long(each));
        serde_json::from_slice(text)
            .is_ok_and(|value| is_plain(&value) && self.validate_at(node, &value).is_ok())
    }
}

/// A keyword that a value fails. Branches fail all the time, so the words are left for later.
struct Failure<'s> {
    keyword: &'s Keyword,
    address: usize,
}

impl Failure<'_> {
    fn explain(&self, root: &Value) -> Violation {
        self.find(root).unwrap_or_else(|| Violation::new("fails its schema"))
    }

    fn find(&self, value: &Value) -> Option<Violation> {
        match value {
            _ if address(value) == self.address => Some(describe(self.keyword, value)),
            Value::Object(members) => {
                members.iter().find_map(|(name, v)| Some(self.find(v)?.within(name)))
            }
            Value::Array(items) => {
                items.iter().enumerate().find_map(|(i, v)| Some(self.find(v)?.within(i)))
            }
            _ => None,
        }
    }
}

/// The addresses of the children that some keyword has evaluated, if anyone is asking.
type Evaluated = Option<Vec<usize>>;

struct Validator<'s> {
    schema: &'s Schema,
    annotations: Vec<(usize, &'s Keyword)>,
}

impl<'s> Validator<'s> {
    fn node(
        &mut self,
        node: NodeId,
        value: &Value,
        evaluated: &mut Evaluated,
    ) -> Result<(), Failure<'s>> {
        let keywords = &self.schema.nodes[node];
        let asks = matches!(
            keywords.last(),
            Some(Keyword::UnevaluatedItems(_) | Keyword::UnevaluatedProperties(_))
        );
        let mut own = (asks || evaluated.is_some()).then(Vec::new);
        for keyword in keywords {
            let before = self.annotations.len();
            if !self.keyword(keyword, value, &mut own)? {
                return Err(Failure { keyword, address: address(value) });
            }
            if matches!(keyword, Keyword::Ref(_))
                && keywords.iter().any(|k| matches!(k, Keyword::Reduce(_)))
            {
                // A `reduce` beside a `$ref` overrides the referenced one.
                let overridden = |(at, k): &mut (usize, &Keyword)| {
                    *at == address(value) && matches!(k, Keyword::Reduce(_))
                };
                self.annotations.extract_if(before.., overridden).for_each(drop);
            }
        }
        if let (Some(all), Some(own)) = (evaluated, own) {
            all.extend(own);
        }
        Ok(())
    }

    /// Tries a branch, which leaves annotations only if it passes.
    fn passes(&mut self, node: NodeId, value: &Value, evaluated: &mut Evaluated) -> bool {
        let before = self.annotations.len();
        let passed = self.node(node, value, evaluated).is_ok();
        if !passed {
            self.annotations.truncate(before);
        }
        passed
    }

    fn child(
        &mut self,
        node: NodeId,
        child: &Value,
        evaluated: &mut Evaluated,
    ) -> Result<(), Failure<'s>> {
        if let Some(evaluated) = evaluated {
            evaluated.push(address(child));
        }
        self.node(node, child, &mut None)
    }

    /// Gives false if the value itself fails `keyword`, and an error if it fails a schema within.
    fn keyword(
        &mut self,
        keyword: &'s Keyword,
        value: &Value,
        evaluated: &mut Evaluated,
    ) -> Result<bool, Failure<'s>> {
        match (keyword, value) {
            (Keyword::Type(types), _) => return Ok(types.overlaps(Types::of(value))),
            (Keyword::Enum(values), _) => {
                return Ok(values.iter().any(|v| order::compare(v, value).is_eq()));
            }
            (Keyword::Ref(node), _) => self.node(*node, value, evaluated)?,
            (Keyword::AllOf(nodes), _) => {
                nodes.iter().try_for_each(|node| self.node(*node, value, evaluated))?
            }
            (Keyword::AnyOf(nodes) | Keyword::OneOf(nodes), _) => {
                let passed =
                    nodes.iter().filter(|node| self.passes(**node, value, evaluated)).count();
                return Ok(passed == 1 || passed > 1 && matches!(keyword, Keyword::AnyOf(_)));
            }
            (Keyword::Not(node), _) => return Ok(!self.passes(*node, value, &mut None)),
            (Keyword::If { condition, then, otherwise }, _) => {
                let branch =
                    if self.passes(*condition, value, evaluated) { then } else { otherwise };
                branch.iter().try_for_each(|node| self.node(*node, value, evaluated))?;
            }
            (Keyword::Dependent { property, node }, Value::Object(members))
                if members.contains_key(property) =>
            {
                self.node(*node, value, evaluated)?;
            }
            (Keyword::Reduce(_) | Keyword::Redact(_), _) => {
                self.annotations.push((address(value), keyword))
            }
            (_, Value::String(text)) => return Ok(string_passes(keyword, text)),
            (_, Value::Number(number)) => return Ok(number_passes(keyword, number)),
            (_, Value::Array(items)) => return self.array(keyword, items, evaluated),
            (_, Value::Object(members)) => return self.object(keyword, members, evaluated),
            (_, Value::Null | Value::Bool(_)) => {}
        }
        Ok(true)
    }

    fn array(
        &mut self,
        keyword: &'s Keyword,
        items: &[Value],
        evaluated: &mut Evaluated,
    ) -> Result<bool, Failure<'s>> {
        match keyword {
            Keyword::Items { tuple, rest } => {
                for (item, node) in items.iter().zip(tuple.iter().chain(rest.iter().cycle())) {
                    self.child(*node, item, evaluated)?;
                }
            }
            Keyword::Contains { node, min, max } => {
                let matching: Vec<_> =
                    items.iter().filter(|item| self.passes(*node, item, &mut None)).collect();
                evaluated
                    .iter_mut()
                    .for_each(|all| all.extend(matching.iter().map(|item| address(item))));
                return Ok((*min..=max.unwrap_or(usize::MAX)).contains(&matching.len()));
            }
            Keyword::UnevaluatedItems(node) => self.unevaluated(*node, items.iter(), evaluated)?,
            Keyword::MinItems(min) => return Ok(items.len() >= *min),
            Keyword::MaxItems(max) => return Ok(items.len() <= *max),
            Keyword::UniqueItems => {
                let mut sorted: Vec<_> = items.iter().collect();
                sorted.sort_by(|a, b| order::compare(a, b));
                return Ok(sorted.is_sorted_by(|a, b| order::compare(a, b).is_lt()));
            }
            _ => {}
        }
        Ok(true)
    }

    fn object(
        &mut self,
        keyword: &'s Keyword,
        members: &Map<String, Value>,
        evaluated: &mut Evaluated,
    ) -> Result<bool, Failure<'s>> {
        match keyword {
            Keyword::Properties { named, patterns, additional } => {
                for (name, member) in members {
                    for node in member_nodes(named, patterns, *additional, name) {
                        self.child(node, member, evaluated)?;
                    }
                }
            }
            Keyword::PropertyNames(node) => {
                return Ok(members
                    .keys()
                    .all(|name| self.schema.accepts(*node, &json::text::label(name))));
            }
            Keyword::UnevaluatedProperties(node) => {
                self.unevaluated(*node, members.values(), evaluated)?
            }
            Keyword::Required(names) => {
                return Ok(names.iter().all(|name| members.contains_key(name)));
            }
            Keyword::MinProperties(min) => return Ok(members.len() >= *min),
            Keyword::MaxProperties(max) => return Ok(members.len() <= *max),
            _ => {}
        }
        Ok(true)
    }

    fn unevaluated<'v>(
        &mut self,
        node: NodeId,
        children: impl Iterator<Item = &'v Value>,
        evaluated: &mut Evaluated,
    ) -> Result<(), Failure<'s>> {
        let mut done = evaluated.clone().unwrap_or_default();
        done.sort_unstable();
        let mut left = children.filter(|child| done.binary_search(&address(child)).is_err());
        left.try_for_each(|child| self.child(node, child, evaluated))
    }
}

fn string_passes(keyword: &Keyword, text: &str) -> bool {
    match keyword {
        Keyword::Format(format) => format.accepts(text.as_bytes()),
        Keyword::Pattern(pattern) => pattern.0.is_match(text),
        Keyword::MinLength(min) => text.chars().count() >= *min,
        Keyword::MaxLength(max) => text.chars().count() <= *max,
        _ => true,
    }
}

fn number_passes(keyword: &Keyword, number: &Number) -> bool {
    let within = |low, high, exclusive: bool| {
        let order = order::compare_numbers(low, high);
        order.is_lt() || order.is_eq() && !exclusive
    };
    match keyword {
        Keyword::Minimum { limit, exclusive } => within(limit, number, *exclusive),
        Keyword::Maximum { limit, exclusive } => within(number, limit, *exclusive),
        Keyword::MultipleOf(step) => {
            // As written, so that 0.3 is a multiple of 0.1.
            let decimal = |number: &Number| number.to_string().parse::<BigDecimal>().ok();
            decimal(number)
                .zip(decimal(step))
                .is_some_and(|(number, step)| (number % step).is_zero())
        }
        _ => true,
    }
}
