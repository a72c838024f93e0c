//! What an input document does to its source, and how a table's changes are written.

use serde_json::Value;

use crate::error::{Error, excerpt};
use crate::json::{number, text};
use crate::reduce::Reduction;
use crate::schema::{Schema, Violation};
use crate::semantics::clock::{self, Clock, Stamp};
use crate::spec::{Collection, Kind};

pub const META: &[u8] = b"\"_meta\"";
pub const OP: &[u8] = b"\"op\"";
pub const BEFORE: &[u8] = b"\"before\"";

/// A valid input document.
pub struct Admitted {
    pub effect: Effect,
    /// The time in its `clock` field.
    pub own_clock: Option<Clock>,
    pub published_at: Option<Clock>,
}

impl Admitted {
    #[inline]
    pub fn clock(&self) -> Option<Clock> {
        self.own_clock.or(self.published_at)
    }

    #[inline]
    #[must_use]
    pub fn stamped(self, stamp: Stamp, source: &Collection) -> Admitted {
        match stamp {
            Stamp::Given(published_at) if source.needs_clock => Admitted { published_at, ..self },
            _ => self,
        }
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Effect {
    /// Adds a fact to a log.
    Append,
    /// Creates or updates a row, after removing the one it had under another key.
    Upsert {
        moved_from: Option<Vec<u8>>,
    },
    Delete,
    /// Removes the row that an upsert moved away from. It is not itself a document.
    Vacate,
}

/// Why an input line is not used.
#[derive(Debug)]
pub enum Refusal {
    /// The line is at fault, so `--rejects` can take it.
    Invalid(String),
    /// The catalog is at fault, so the run must stop.
    Fatal(Error),
}

pub fn is_acknowledgement(document: &Value) -> bool {
    document["_meta"]["ack"] == true
}

impl Collection {
    /// Turns `500.0` into `500` wherever this source allows no fraction.
    pub fn settle_integers(&self, document: &mut Value) {
        if number::any(document, &number::is_whole_float) {
            self.shape().settle_integers(document);
        }
    }

    /// Checks a document of this source, after settling its integers.
    pub fn admit(&self, document: &mut Value) -> Result<Admitted, Refusal> {
        self.settle_integers(document);
        let document = &*document;
        let invalid = |violation| {
            Refusal::Invalid(format!("invalid document for `{}`: {violation}", self.name))
        };
        if !document.is_object() {
            return Err(invalid(Violation::new("is not a JSON object")));
        }
        let op = document["_meta"]["op"].as_str();
        let effect = match (self.kind, op) {
            (Kind::Log, Some("u" | "d")) if self.log_by_default => {
                return Err(Refusal::Fatal(self.unexpected_change()));
            }
            (Kind::Log, _) => Effect::Append,
            (Kind::Table, Some("d")) => Effect::Delete,
            (Kind::Table, _) => Effect::Upsert { moved_from: self.former_key(document) },
        };
        let field = if effect == Effect::Delete {
            self.validate_key(document).map_err(invalid)?;
            self.clock_field(document).unwrap_or_default()
        } else {
            self.read_schema.validate(document).map_err(invalid)?;
            self.clock_field(document).map_err(invalid)?
        };
        if self.kind == Kind::Table {
            self.refuse_long_key(document).map_err(invalid)?;
        }
        let published_at = self.needs_clock.then(|| clock::published_at(document)).flatten();
        Ok(Admitted { effect, own_clock: field, published_at })
    }

    fn unexpected_change(&self) -> Error {
        let name = &self.name;
        let key = if self.key.is_empty() { "\nkey = [\"/<field>\"]" } else { "" };
        Error::new(format!("this updates or deletes a row, but `{name}` is read as a log")).hint(
            format!(
                "add to flowc.toml, with \"log\" instead if every change is a \
                 fact:\n[sources.{name:?}]\nkind = \"table\"{key}"
            ),
        )
    }

    fn former_key(&self, document: &Value) -> Option<Vec<u8>> {
        let before = &document["_meta"]["before"];
        self.key.iter().all(|part| part.field.pointer.get(before).is_some()).then_some(())?;
        Some(self.key_of(before)).filter(|key| *key != self.key_of(document))
    }

    /// SQL and most destinations would round such a key, and so take two rows for one.
    fn refuse_long_key(&self, document: &Value) -> Result<(), Violation> {
        let mut parts = self.key.iter().map(|part| (&part.field.pointer, part.field.get(document)));
        let long = parts.find(|(_, value)| value.as_number().is_some_and(number::is_long));
        long.map_or(Ok(()), |(at, value)| {
            let reason = format!(
                "is {}, which has more digits than 64 bits hold, so as a key it must be a string",
                excerpt(value)
            );
            Err(Violation { at: at.clone(), reason })
        })
    }

    pub(crate) fn validate_key(&self, document: &Value) -> Result<(), Violation> {
        for part in &self.key {
            let (schema, pointer) = (&self.read_schema, &part.field.pointer);
            let here = |reason| Violation { at: pointer.clone(), reason };
            let Some(value) = pointer.get(document) else {
                if part.required {
                    return Err(here("is required, but missing".into()));
                }
                continue;
            };
            for node in pointer
                .0
                .iter()
                .fold(vec![Schema::ROOT], |nodes, token| schema.child_nodes(&nodes, token))
            {
                schema.validate_at(node, value).map_err(|violation| here(violation.reason))?;
            }
        }
        Ok(())
    }

    /// Reduces an admitted document into a row. Gives the row as lambdas see it, unless it is gone.
    pub fn update_row(
        &self,
        row: &mut Reduction,
        document: &Value,
    ) -> Result<Option<Value>, Error> {
        let mut update = || {
            row.push(document, &self.read_schema.validate(document)?)?;
            (!row.is_deleted()).then(|| row.to_value().map(as_live_row)).transpose()
        };
        update().map_err(|violation| {
            Error::new(format!("cannot update the row of `{}`: {violation}", self.name))
        })
    }

    /// Appends the line that takes a reader of `--changes` from one document of a key to the next.
    #[inline]
    pub fn write_change(&self, out: &mut Vec<u8>, key: &[u8], existed: bool, after: Option<&[u8]>) {
        match after {
            Some(after) if self.kind == Kind::Log => out.extend_from_slice(after),
            Some(after) => write_with_op(out, after, if existed { b'u' } else { b'c' }),
            None => write_with_op(out, &self.key_document(key), b'd'),
        }
    }
}

impl Collection {
    /// The time in a source document's `clock` field, if it has one and anything needs it.
    pub fn clock_field(&self, document: &Value) -> Result<Option<Clock>, Violation> {
        let Some(pointer) = self.clock.as_ref().filter(|_| self.needs_clock) else {
            return Ok(None);
        };
        let Some(value) = pointer.get(document).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        let clock = value.as_str().and_then(|text| clock::parse_rfc3339(text.as_bytes()));
        clock.map(Some).ok_or_else(|| Violation {
            at: pointer.clone(),
            reason: format!("is {}, but as the clock it must be an RFC 3339 time", excerpt(value)),
        })
    }

    /// The error of a delayed transform that read one of this collection's documents.
    pub fn missing_clock(&self) -> Error {
        Error::new("the transform has a `readDelay`, but the document has no time").hint(
            match &self.clock {
                Some(pointer) => format!("give every document a time at `{pointer}`"),
                None if self.derivation.is_some() => format!(
                    "in flowc.toml, name the time field of each source behind \
                     `{}`:\n[sources.\"<source>\"]\nclock = \"/<field>\"",
                    self.name
                ),
                None => format!(
                    "name its time field in flowc.toml:\n[sources.{:?}]\nclock = \"/<field>\"",
                    self.name
                ),
            },
        )
    }
}

/// A source row as lambdas see it: just created, and with no past.
pub fn as_live_row(mut document: Value) -> Value {
    if let Some(Value::Object(meta)) = document.get_mut("_meta") {
        meta.insert("op".into(), "c".into());
        meta.remove("before");
    }
    document
}

/// How a document starts if `op` is the first member of its first member.
const START: &[u8] = br#"{"_meta":{"op":""#;

/// Makes the document that is in `text` from `start` the change that creates its row.
#[inline]
pub fn mark_created(text: &mut Vec<u8>, start: usize, scratch: &mut Vec<u8>) {
    if let Some([b'a'..=b'z', b'"', ..]) = text[start..].strip_prefix(START) {
        text[start + START.len()] = b'c';
        return;
    }
    text[start..].clone_into(scratch);
    text.truncate(start);
    write_with_op(text, scratch, b'c');
}

#[inline]
fn write_with_op(out: &mut Vec<u8>, document: &[u8], op: u8) {
    let (glue, rest): (&[u8], _) = match (document.strip_prefix(START), document) {
        (Some([b'a'..=b'z', b'"', rest @ ..]), _) => (b"\"", rest),
        // Every name sorts after `_meta`.
        (_, [b'{', rest @ ..]) if matches!(rest, [b'"', b'a'..=b'z', ..]) => (b"\"},", rest),
        _ => {
            let meta = text::member(document, META).filter(|meta| meta[0] == b'{').unwrap_or(b"{}");
            let meta = text::splice(meta, &[OP], &[Some(&[b'"', op, b'"'])]);
            return out.extend(text::splice(document, &[META], &[Some(&meta)]));
        }
    };
    [START, &[op], glue, rest].iter().for_each(|part| out.extend_from_slice(part));
}

/// Whether a derived table drops this canonical document.
pub fn is_deletion(document: &[u8]) -> bool {
    text::member(document, META).and_then(|meta| text::member(meta, OP)) == Some(b"\"d\"")
}
