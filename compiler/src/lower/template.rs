//! A published document as edits to a base, so that its fields are known without building it.
//!
//! Keys, checks and the columns that other derivations read are all taken from the template. The
//! document itself is spliced together only where it is written.

use std::collections::BTreeMap;

use flowc_runtime::json::Pointer;
use flowc_runtime::spec::RowShape;
use flowc_runtime::sql::Value;

use super::planner::Planner;
use crate::ir::{Classes, Function, Literal, Need, Scalar};

#[derive(Clone, Default, PartialEq)]
pub struct Template {
    /// A field that holds the members not listed here.
    pub base: Option<Scalar>,
    /// Fields. One that is NULL removes the base's member.
    pub members: BTreeMap<String, Scalar>,
}

impl Template {
    pub fn whole(document: Scalar) -> Template {
        Template { base: Some(document), members: BTreeMap::new() }
    }

    pub fn document(&self) -> Scalar {
        let base = self.base.clone().unwrap_or(Value::Json(b"{}").into());
        if self.members.is_empty() {
            return base;
        }
        Scalar::Call(
            Function::Splice(self.members.keys().cloned().collect()),
            [base].into_iter().chain(self.members.values().cloned()).collect(),
        )
    }

    pub fn scalars_mut(&mut self) -> impl Iterator<Item = &mut Scalar> {
        self.base.iter_mut().chain(self.members.values_mut())
    }
}

fn text(scalar: &Scalar) -> Option<&str> {
    if let Scalar::Literal(Literal::Text(text)) = scalar {
        std::str::from_utf8(text).ok()
    } else {
        None
    }
}

/// The name in a path such as `$.name`.
fn top_level(path: &Scalar) -> Option<&str> {
    text(path)?.strip_prefix("$.").filter(|name| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b" _-".contains(&b))
    })
}

/// The members of a call of `json_object`. With a repeated name, edits would not mean the same.
fn object_members(scalar: &Scalar) -> Option<BTreeMap<&str, &Scalar>> {
    let arguments = scalar.call_of(&Function::Sql("json_object".into()))?;
    let members: BTreeMap<_, _> = arguments
        .chunks(2)
        .map(|pair| Some((text(&pair[0])?, pair.get(1)?)))
        .collect::<Option<_>>()?;
    (members.len() * 2 == arguments.len()).then_some(members)
}

impl Planner<'_> {
    pub fn template(&mut self, shape: &RowShape, outputs: &[Scalar]) -> Template {
        let publish = |output: &Scalar| output.clone().apply(Function::Publish);
        let mut template = match shape {
            RowShape::Properties(names) => Template {
                base: None,
                members: names.iter().cloned().zip(outputs.iter().map(publish)).collect(),
            },
            RowShape::Document => self.edits(&outputs[0]).unwrap_or_else(|| {
                Template::whole(outputs[0].clone().apply(Function::PublishDocument))
            }),
        };
        template.scalars_mut().for_each(|scalar| *scalar = self.folded(scalar.clone()));
        template
    }

    /// The template of an expression that is certain to be a JSON object.
    fn edits(&mut self, scalar: &Scalar) -> Option<Template> {
        let embed = |value: &Scalar| value.clone().apply(Function::Embed);
        if let Some(members) = object_members(scalar) {
            return Some(Template {
                base: None,
                members: members
                    .into_iter()
                    .map(|(name, value)| (name.to_owned(), embed(value)))
                    .collect(),
            });
        }
        let Scalar::Call(function, arguments) = scalar else { return None };
        let name = match function {
            Function::Bind(binding) | Function::BindJson(binding) if binding.pointer.is_empty() => {
                return Some(Template::whole(arguments[0].clone()));
            }
            Function::Plain => return self.edits(&arguments[0]),
            Function::Sql(name)
                if matches!(
                    name.as_str(),
                    "json"
                        | "json_insert"
                        | "json_patch"
                        | "json_remove"
                        | "json_replace"
                        | "json_set"
                ) =>
            {
                name.as_str()
            }
            _ => return None,
        };
        let (first, rest) = arguments.split_first()?;
        let mut template = self.edits(first)?;
        let mut changes = Vec::new();
        match name {
            "json_patch" => {
                for (name, value) in object_members(&rest[0])? {
                    // A nested object would be merged, and not set.
                    (!value.classes().overlaps(Classes::JSON | Classes::BLOB)).then_some(())?;
                    changes.push((name, Some(embed(value).apply(Function::UnlessNull))));
                }
            }
            "json_remove" => {
                changes =
                    rest.iter().map(|path| Some((top_level(path)?, None))).collect::<Option<_>>()?
            }
            _ => {
                changes = rest
                    .chunks(2)
                    .map(|pair| Some((top_level(&pair[0])?, Some(embed(pair.get(1)?)))))
                    .collect::<Option<_>>()?
            }
        }
        for (member, value) in changes {
            // A member that is overwritten is still evaluated, so its failure must not be lost.
            (!template.members.get(member).is_some_and(Scalar::may_fail) || name == "json_insert")
                .then_some(())?;
            let value = match (name, value) {
                ("json_insert", Some(value)) => {
                    self.member(&template, member).with(Function::Coalesce, value)
                }
                ("json_replace", Some(value)) => {
                    Scalar::choose(self.member(&template, member).not_null(), value, Scalar::NULL)
                }
                (_, value) => value.unwrap_or(Scalar::NULL),
            };
            template.members.insert(member.to_owned(), value);
        }
        Some(template)
    }

    /// The field at a top-level name.
    pub fn member(&mut self, template: &Template, name: &str) -> Scalar {
        match (template.members.get(name), &template.base) {
            (Some(member), _) => member.clone(),
            (None, None) => Scalar::NULL,
            (None, Some(base)) => match self.passed_through(template) {
                Some(transform) => self.need(transform, Need::Member(name.to_owned())).into(),
                None => base.clone().apply(Function::Child(name.to_owned())),
            },
        }
    }

    pub fn field_at(&mut self, template: &Template, pointer: &Pointer) -> Scalar {
        let member = self.member(template, &pointer.0[0]);
        self.folded(
            pointer.0[1..]
                .iter()
                .fold(member, |parent, token| parent.apply(Function::Child(token.clone()))),
        )
    }

    /// The transform whose source document is the template's base.
    pub fn passed_through(&self, template: &Template) -> Option<usize> {
        let base = template.base.as_ref()?.column()?;
        self.owner(base).filter(|_| self.plan.columns[base].need == Some(Need::Document))
    }

    /// Whether the document's `_meta.op` is `d`.
    pub fn is_deletion(&mut self, template: &Template) -> Scalar {
        let is_live = |transform: usize| self.transform(transform).reads_rows;
        let from_live_row = match template.members.get("_meta") {
            None => self.passed_through(template).is_some_and(is_live),
            Some(meta) => super::determine::origin(meta).column().is_some_and(|column| {
                self.plan.columns[column].need == Some(Need::Member("_meta".into()))
                    && self.owner(column).is_some_and(is_live)
                    && self.plan.columns[column].facts.is_some_and(|facts| {
                        !facts.types.overlaps(flowc_runtime::json::Types::STRING)
                    })
            }),
        };
        if from_live_row {
            return Scalar::FALSE;
        }
        let op = self.field_at(template, &Pointer::of(&["_meta", "op"]));
        self.folded(op.equals(Value::Json(b"\"d\"").into()).apply(Function::Is(true)))
    }

    /// The parts of the derived key.
    pub fn key_parts(&mut self, template: &Template) -> Vec<Scalar> {
        let key = &self.collection().key;
        let written = &self.catalog.collections[self.id].definition.written().shape;
        let part = |part: &flowc_runtime::spec::KeyField| {
            let value = self.field_at(template, &part.field.pointer);
            let certain = written.locate(&part.field.pointer).is_some_and(|(_, required)| required)
                || self.facts_of(&value).certain;
            match &part.field.default {
                Some(default) if !certain => {
                    self.folded(value.with(Function::Coalesce, Scalar::json(default)))
                }
                _ => value,
            }
        };
        key.iter().map(part).collect()
    }
}
