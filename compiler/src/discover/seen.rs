//! Gathers what a sample has at one location, and writes the schema that takes all of that.

use std::collections::BTreeMap;

use flowc_runtime::json::{Format, Types};
use serde_json::{Map, Value, json};

/// Within a document, an object that has had more names than this is a map, and not a record.
const MOST_MEMBERS: usize = 200;

pub struct Seen {
    types: Types,
    /// The formats that every string so far has matched.
    formats: Vec<Format>,
    /// Every string has been a date, with or without a time.
    is_dated: bool,
    has_point: bool,
    members: BTreeMap<String, Seen>,
    is_map: bool,
    items: Option<Box<Seen>>,
}

impl Default for Seen {
    fn default() -> Seen {
        Seen {
            types: Types::NONE,
            formats: vec![
                Format::Date,
                Format::DateTime,
                Format::Time,
                Format::Uuid,
                Format::Number,
            ],
            is_dated: true,
            has_point: false,
            members: BTreeMap::new(),
            is_map: false,
            items: None,
        }
    }
}

/// Whether it is written as an amount is, and not as a code such as `01234` or `1e5`.
fn is_amount(text: &str) -> bool {
    !text.contains(['e', 'E']) && text.parse::<serde_json::Number>().is_ok()
}

impl Seen {
    pub fn observe(&mut self, value: &Value) {
        let is_written_as_float =
            value.as_number().is_some_and(|number| number.as_str().contains('.'));
        self.types = self.types
            | Types::of(value)
            | if is_written_as_float { Types::NUMBER } else { Types::NONE };
        match value {
            Value::String(text) => {
                let has = |format: Format| format.accepts(text.as_bytes());
                self.formats.retain(|format| {
                    if *format == Format::Number { is_amount(text) } else { has(*format) }
                });
                self.is_dated = self.is_dated && (has(Format::DateTime) || has(Format::Date));
                self.has_point |= text.contains('.');
            }
            Value::Array(items) => {
                items.iter().for_each(|item| self.items.get_or_insert_default().observe_inner(item))
            }
            Value::Object(members) if !self.is_map => {
                for (name, member) in members {
                    match self.members.get_mut(name) {
                        Some(seen) => seen.observe_inner(member),
                        None => self.members.entry(name.clone()).or_default().observe_inner(member),
                    }
                }
            }
            _ => {}
        }
    }

    fn observe_inner(&mut self, value: &Value) {
        self.observe(value);
        if self.members.len() > MOST_MEMBERS {
            (self.is_map, self.members) = (true, BTreeMap::new());
        }
    }

    /// Returns the schema. If the file `is_text`, as a CSV is, types were guessed cell by cell, so
    /// a column of mixed types holds strings.
    pub fn schema(&self, is_text: bool) -> Value {
        let (present, null) = (self.types - Types::NULL, self.types & Types::NULL);
        let kinds =
            if present.overlaps(Types::FRACTION) { present | Types::NUMBER } else { present };
        let is_mixed = is_text && kinds.names().len() > 1;
        let types =
            if is_mixed || kinds == Types::NONE { Types::STRING | null } else { kinds | null };
        let names = types.names();
        let mut schema =
            json!({"type": if let [only] = names[..] { json!(only) } else { json!(names) }});
        if kinds == Types::NONE && !is_text {
            return json!({});
        } else if kinds == Types::STRING {
            let format = self
                .formats
                .iter()
                .copied()
                .find(|format| *format != Format::Number || self.has_point);
            let format = format.or((is_text && self.is_dated).then_some(Format::DateTime));
            format.into_iter().for_each(|format| schema["format"] = json!(format));
        }
        // What is within a cell was JSON, and not text.
        let of_member =
            |seen: &Seen| seen.schema(is_text && seen.types - Types::NULL != Types::OBJECT);
        let members: Map<_, _> =
            self.members.iter().map(|(name, seen)| (name.clone(), of_member(seen))).collect();
        if !is_mixed && !members.is_empty() {
            schema["properties"] = members.into();
        }
        self.items
            .iter()
            .filter(|_| !is_mixed)
            .for_each(|items| schema["items"] = items.schema(false));
        schema
    }
}
