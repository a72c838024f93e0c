//! A published document as edits to a base, so that its fields are known without building it.
//!
//! Keys, checks and the columns that other derivations read are all taken from the template. The
//! document itself is spliced together only where it is written.

use std::collections::BTreeMap;

use flowc_runtime::json::Pointer;
use flowc_runtime::spec::RowShape;
use flowc_runtime::sql::Value;

use super::publisher::facts_of;
use super::scope::Scope;
use crate::ir::{Attribute, Classes, Function, Literal, Scalar};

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

pub fn template(scope: &mut Scope, shape: &RowShape, outputs: &[Scalar]) -> Template {
    let publish = |output: &Scalar| output.clone().apply(Function::Publish);
    let mut template = match shape {
        RowShape::Properties(names) => Template {
            base: None,
            members: names.iter().cloned().zip(outputs.iter().map(publish)).collect(),
        },
        RowShape::Document => edits(scope, &outputs[0]).unwrap_or_else(|| {
            Template::whole(outputs[0].clone().apply(Function::PublishDocument))
        }),
    };
    template.scalars_mut().for_each(|scalar| *scalar = scope.folded(scalar.clone()));
    template
}

/// The template of an expression that is certain to be a JSON object.
fn edits(scope: &mut Scope, scalar: &Scalar) -> Option<Template> {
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
        Function::Plain => return edits(scope, &arguments[0]),
        Function::Sql(name)
            if matches!(
                name.as_str(),
                "json" | "json_insert" | "json_patch" | "json_remove" | "json_replace" | "json_set"
            ) =>
        {
            name.as_str()
        }
        _ => return None,
    };
    let (first, rest) = arguments.split_first()?;
    let mut template = edits(scope, first)?;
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
    for (changed, value) in changes {
        // A member that is overwritten is still evaluated, so its failure must not be lost.
        (!template.members.get(changed).is_some_and(Scalar::may_fail) || name == "json_insert")
            .then_some(())?;
        let value = match (name, value) {
            ("json_insert", Some(value)) => {
                member(scope, &template, changed).with(Function::Coalesce, value)
            }
            ("json_replace", Some(value)) => {
                Scalar::choose(member(scope, &template, changed).not_null(), value, Scalar::NULL)
            }
            (_, value) => value.unwrap_or(Scalar::NULL),
        };
        template.members.insert(changed.to_owned(), value);
    }
    Some(template)
}

/// The field at a top-level name.
pub fn member(scope: &mut Scope, template: &Template, name: &str) -> Scalar {
    match (template.members.get(name), &template.base) {
        (Some(member), _) => member.clone(),
        (None, None) => Scalar::NULL,
        (None, Some(base)) => match passed_through(scope, template) {
            Some(reading) => scope.column(reading, Attribute::Member(name.to_owned())).into(),
            None => base.clone().apply(Function::Child(name.to_owned())),
        },
    }
}

fn field_at(scope: &mut Scope, template: &Template, pointer: &Pointer) -> Scalar {
    let member = member(scope, template, &pointer.0[0]);
    scope.folded(
        pointer.0[1..]
            .iter()
            .fold(member, |parent, token| parent.apply(Function::Child(token.clone()))),
    )
}

/// The reading whose document is the template's base.
pub fn passed_through(scope: &Scope, template: &Template) -> Option<usize> {
    let base = template.base.as_ref()?.column()?;
    scope.owner(base).filter(|_| scope.graph.columns[base].attribute == Some(Attribute::Document))
}

/// Whether the document's `_meta.op` is `d`.
pub fn is_deletion(scope: &mut Scope, template: &Template) -> Scalar {
    let is_live = |reading: usize| scope.transform(scope.reader(reading)).reads_rows;
    let from_live_row = match template.members.get("_meta") {
        None => passed_through(scope, template).is_some_and(is_live),
        Some(meta) => super::determine::origin(meta).column().is_some_and(|column| {
            scope.graph.columns[column].attribute == Some(Attribute::Member("_meta".into()))
                && scope.owner(column).is_some_and(is_live)
                && scope.graph.columns[column]
                    .facts
                    .is_some_and(|facts| !facts.types.overlaps(flowc_runtime::json::Types::STRING))
        }),
    };
    if from_live_row {
        return Scalar::FALSE;
    }
    let op = field_at(scope, template, &Pointer::of(&["_meta", "op"]));
    scope.folded(op.equals(Value::Json(b"\"d\"").into()).apply(Function::Is(true)))
}

/// The parts of the derived key.
pub fn key_parts(scope: &mut Scope, template: &Template) -> Vec<Scalar> {
    let key = &scope.collection().key;
    let written = &scope.catalog.collections[scope.id].definition.written().shape;
    let part = |part: &flowc_runtime::spec::KeyField| {
        let value = field_at(scope, template, &part.field.pointer);
        let certain = written.locate(&part.field.pointer).is_some_and(|(_, required)| required)
            || facts_of(scope, &value).certain;
        match &part.field.default {
            Some(default) if !certain => {
                scope.folded(value.with(Function::Coalesce, Scalar::json(default)))
            }
            _ => value,
        }
    };
    key.iter().map(part).collect()
}

/// The derived key.
pub fn key(scope: &mut Scope, template: &Template) -> Scalar {
    Scalar::Call(Function::Key, key_parts(scope, template))
}
