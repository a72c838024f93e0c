//! What happens to a document after a lambda gives it: validation, redaction and reduction.

use serde_json::Value;

use crate::error::{Error, Result, excerpt};
use crate::json::{self, Pointer, Types};
use crate::reduce::Reduction;
use crate::schema::{Annotations, Schema, Shape, Violation};
use crate::semantics::change;
use crate::spec::{Collection, Kind};

/// What Estuary puts at `/_meta/uuid` before it validates.
const UUID_PLACEHOLDER: &str = "DocUUIDPlaceholder-329Bb50aa48EAa9ef";

/// Validates as Estuary would. flowc adds no UUID, but a schema may count on there being one.
pub fn annotate<'s>(schema: &'s Schema, document: &Value) -> Result<Annotations<'s>, Violation> {
    if !document.is_object() {
        return Err(Violation::new(format!("is {}, but must be an object", excerpt(document))));
    }
    schema.validate(document).or_else(|violation| {
        if !document.get("_meta").is_none_or(Value::is_object) {
            return Err(violation);
        }
        let mut stamped = document.clone();
        Pointer::of(&["_meta", "uuid"]).set(&mut stamped, UUID_PLACEHOLDER.into());
        let annotations = schema.validate(&stamped).map_err(|_| violation)?;
        Ok(annotations.moved(&stamped, document))
    })
}

impl Collection {
    /// Checks a document that a lambda gave, and redacts it.
    pub fn accept(&self, document: Value) -> Result<Value> {
        let annotations = annotate(self.write_schema(), &document).map_err(|violation| {
            let error = invalid("published", &violation);
            let is_sql = self.module().is_none();
            if is_sql && is_boolean_as_number(&violation, &document, self.write_schema()) {
                error.hint(boolean_help("$field"))
            } else {
                error
            }
        })?;
        let Some(salt) = self.derivation.as_ref().and_then(|d| d.redact_salt.as_ref()) else {
            return Ok(document);
        };
        annotations
            .redact(&document, salt)
            .ok_or_else(|| Error::new("the schema blocks the whole document"))
    }

    /// Checks a document of this derivation that another is about to read.
    pub fn check_readable(&self, document: &Value) -> Result<()> {
        annotate(&self.read_schema, document).map(drop).map_err(|violation| {
            Error::new(format!("the document fails the read schema: {violation}"))
        })
    }

    /// Checks the outcome of a reduction.
    pub fn check_reduced(&self, document: &Value) -> Result<()> {
        annotate(self.write_schema(), document)
            .map(drop)
            .map_err(|violation| invalid("reduced", &violation))
    }

    /// Reduces an accepted document into those published before it with its key.
    pub fn reduce(&self, reduction: &mut Reduction, document: &Value) -> Result<()> {
        let pushed = annotate(self.reduce_schema(), document)
            .and_then(|found| reduction.push(document, &found));
        pushed.map_err(|violation| cannot_reduce(&violation))
    }

    /// The canonical text of a key's result, unless the key is gone.
    pub fn result(&self, reduction: &Reduction) -> Result<Option<Vec<u8>>> {
        if reduction.is_deleted() {
            return Ok(None);
        }
        let text = match reduction.whole() {
            Some(text) => text.to_vec(),
            None => {
                let document =
                    reduction.to_value().map_err(|violation| cannot_reduce(&violation))?;
                self.check_reduced(&document)?;
                json::to_text(&document)
            }
        };
        Ok((self.kind == Kind::Log || !change::is_deletion(&text)).then_some(text))
    }

    /// Where a fault lies that no one row is known to have caused.
    pub fn at_query(&self) -> String {
        format!("`{}`{}", self.name, if self.view().is_some() { ", in its query" } else { "" })
    }

    /// Where a fault lies that concerns all the documents of one key.
    pub fn at_key(&self, key: &[u8]) -> String {
        format!("`{}`, key {}", self.name, excerpt(String::from_utf8_lossy(key)))
    }
}

/// How to publish `condition` as a boolean.
pub fn boolean_help(condition: &str) -> String {
    format!(
        "SQLite has no booleans: build the document with `json_object`, and give it \
         `json(iif({condition}, 'true', 'false'))`"
    )
}

fn is_boolean_as_number(violation: &Violation, document: &Value, schema: &Schema) -> bool {
    violation.at.get(document).is_some_and(|value| *value == 0 || *value == 1)
        && Shape::infer(schema)
            .locate(&violation.at)
            .is_some_and(|(shape, _)| shape.types.overlaps(Types::BOOLEAN))
}

fn invalid(stage: &str, violation: &Violation) -> Error {
    Error::new(format!("the {stage} document is invalid: {violation}"))
}

pub fn cannot_reduce(violation: &Violation) -> Error {
    Error::new(format!("cannot reduce: {violation}"))
}
