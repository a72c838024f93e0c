//! PostgreSQL's types: the JSON that the text of a value becomes, and the schema of that.

use std::collections::BTreeMap;

use base64::prelude::*;
use flowc_runtime::json;
use flowc_runtime::run::watch::Attempt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::Connection;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    Integer,
    Numeric,
    Float,
    Timestamp,
    Date,
    Time,
    TimeWithZone,
    Uuid,
    Bytes,
    Json,
    Text,
    Composite,
    /// With the byte between its items.
    Array(Box<Kind>, u8),
}

/// What a column is to its collection.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Its values must stay distinct.
    Key,
    /// Its schema takes any string.
    AnyText,
    /// It may need to pass a `format`.
    Formatted,
}

/// How deep a `json` value may nest, so that it also fits within `_meta.before` and an array.
const MAX_JSON_DEPTH: usize = 120;

#[derive(Deserialize)]
struct Described {
    oid: u32,
    /// That of a domain, or 0.
    base: u32,
    /// That of an array, or 0.
    item: u32,
    delimiter: char,
    is_composite: bool,
}

#[derive(Default)]
pub struct Types(BTreeMap<u32, Described>);

impl Types {
    pub async fn load(connection: &Connection) -> Attempt<Types> {
        const SQL: &str = "SELECT json_build_object('oid', oid::int8, 'base', typbasetype::int8, \
            'delimiter', typdelim, 'is_composite', typtype = 'c',
            'item', CASE WHEN typinput = 'array_in'::regproc THEN typelem::int8 ELSE 0 END) FROM pg_type";
        Ok(Types(
            connection
                .records::<Described>(SQL)
                .await?
                .into_iter()
                .map(|each| (each.oid, each))
                .collect(),
        ))
    }

    pub fn knows(&self, oid: u32) -> bool {
        self.0.contains_key(&oid)
    }

    /// The numbers of built-in types never change.
    pub fn kind(&self, oid: u32) -> Kind {
        match (oid, self.0.get(&oid)) {
            (16, _) => Kind::Boolean,
            (17, _) => Kind::Bytes,
            (20 | 21 | 23 | 26, _) => Kind::Integer,
            (114 | 3802, _) => Kind::Json,
            (700 | 701, _) => Kind::Float,
            (1082, _) => Kind::Date,
            (1083, _) => Kind::Time,
            (1266, _) => Kind::TimeWithZone,
            (1114 | 1184, _) => Kind::Timestamp,
            (1700, _) => Kind::Numeric,
            (2950, _) => Kind::Uuid,
            (_, Some(domain)) if domain.base != 0 => self.kind(domain.base),
            (_, Some(array)) if array.item != 0 => {
                Kind::Array(Box::new(self.kind(array.item)), array.delimiter as u8)
            }
            (_, Some(other)) if other.is_composite => Kind::Composite,
            _ => Kind::Text,
        }
    }
}

impl Kind {
    /// Appends the JSON of a value that is not NULL. If that cannot show all of it, says what is lost.
    pub fn write(&self, out: &mut Vec<u8>, text: &str, role: Role) -> Option<&'static str> {
        let is_key = role == Role::Key;
        let nearest = match self {
            Kind::Date => beyond_years(text, "0000-01-01", "9999-12-31").map(Into::into),
            Kind::Timestamp => {
                beyond_years(text, "0000-01-01T00:00:00Z", "9999-12-31T23:59:59Z").map(Into::into)
            }
            Kind::Time | Kind::TimeWithZone => {
                (text.starts_with("24") || text.matches(':').count() > 3).then(|| time_of_day(text))
            }
            _ => None,
        };
        match (self, nearest) {
            (_, Some(nearest)) if role == Role::Formatted => {
                json::write(out, &nearest);
                return Some(
                    "has a value that RFC 3339 cannot write, and gets the nearest that it can; \
                     without its `format` in the schema, it would get PostgreSQL's text",
                );
            }
            (_, Some(_)) => json::write(out, text),
            (Kind::Boolean, _) => json::write(out, &(text == "t")),
            (Kind::Integer, _) => out.extend_from_slice(text.as_bytes()),
            (Kind::Float, _) => match text.parse::<f64>() {
                Ok(real) if real.is_finite() && !is_key => json::write(out, &real),
                _ => json::write(out, text),
            },
            (Kind::Timestamp, _) => {
                json::write(out, &format!("{}Z", text.trim_end_matches("+00").replace(' ', "T")))
            }
            (Kind::Time | Kind::TimeWithZone, _) => json::write(out, &time_of_day(text)),
            (Kind::Bytes, _) => json::write(
                out,
                &BASE64_STANDARD
                    .encode(hex::decode(text.trim_start_matches("\\x")).unwrap_or_default()),
            ),
            (Kind::Json, _) if !is_key => return write_json(out, text),
            (Kind::Array(item, delimiter), _) if !is_key => {
                let mut loss = None;
                out.push(b'[');
                for (index, each) in array_items(text, char::from(*delimiter)).iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    match each {
                        Some(each) => loss = item.write(out, each, role).or(loss),
                        None => out.extend_from_slice(b"null"),
                    }
                }
                out.push(b']');
                let is_flat = text.starts_with('{') && !text.starts_with("{{");
                return loss.or((!is_flat).then_some(
                    "has an array with several dimensions or other bounds, which is captured as \
                     a flat one",
                ));
            }
            _ => json::write(out, text),
        }
        None
    }

    pub fn schema(&self, is_key: bool, is_nullable: bool) -> Value {
        let (mut types, mut schema) = match self {
            Kind::Json | Kind::Composite if !is_key => return json!({}),
            Kind::Boolean => (vec!["boolean"], json!({})),
            Kind::Integer => (vec!["integer"], json!({})),
            Kind::Float if !is_key => (vec!["number", "string"], json!({"format": "number"})),
            Kind::Float | Kind::Numeric => (vec!["string"], json!({"format": "number"})),
            Kind::Timestamp => (vec!["string"], json!({"format": "date-time"})),
            Kind::Date => (vec!["string"], json!({"format": "date"})),
            Kind::Time => (vec!["string"], json!({"format": "time"})),
            Kind::TimeWithZone => (vec!["string"], json!({"format": "time", "x-time-zone": true})),
            Kind::Uuid => (vec!["string"], json!({"format": "uuid"})),
            Kind::Bytes => (vec!["string"], json!({"contentEncoding": "base64"})),
            Kind::Array(item, _) if !is_key => {
                (vec!["array"], json!({"items": item.schema(false, true)}))
            }
            _ => (vec!["string"], json!({})),
        };
        types.extend(is_nullable.then_some("null"));
        schema["type"] = if let [only] = types[..] { json!(only) } else { json!(types) };
        schema
    }
}

fn write_json(out: &mut Vec<u8>, text: &str) -> Option<&'static str> {
    match json::parse(text.as_bytes()).ok().filter(|value| json::depth(value) <= MAX_JSON_DEPTH) {
        Some(value) => {
            json::write(out, &value);
            value
                .is_null()
                .then_some("has a JSON null, which a document cannot tell from SQL's NULL")
        }
        None => {
            json::write(out, text);
            Some(
                "has JSON with half a surrogate pair, a number past 1e308 or over 120 levels, \
                 which is captured as its text",
            )
        }
    }
}

/// What stands for a date or a time that RFC 3339 cannot write.
fn beyond_years<'t>(text: &str, earliest: &'t str, latest: &'t str) -> Option<&'t str> {
    if text == "-infinity" || text.ends_with(" BC") {
        Some(earliest)
    } else {
        (text.find('-') != Some(4)).then_some(latest)
    }
}

/// RFC 3339 needs an offset of hours and minutes, and has no hour 24.
fn time_of_day(text: &str) -> String {
    let (time, offset) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let time = if time.starts_with("24") { "23:59:59.999999" } else { time };
    match offset {
        "" | "+00" => format!("{time}Z"),
        _ => format!("{time}{}", &format!("{offset}:00")[..6]),
    }
}

/// The items of an array's text, of whatever dimensions.
fn array_items(text: &str, delimiter: char) -> Vec<Option<String>> {
    let mut characters = text[text.find('{').unwrap_or(0)..].chars().peekable();
    let mut items = Vec::new();
    while let Some(first) = characters.next() {
        let mut item = String::new();
        if first == '"' {
            while let Some(next) = characters.next().filter(|next| *next != '"') {
                item.extend(if next == '\\' { characters.next() } else { Some(next) });
            }
            items.push(Some(item));
        } else if !['{', '}', delimiter].contains(&first) {
            item.push(first);
            item.extend(std::iter::from_fn(|| {
                characters.next_if(|next| !['}', delimiter].contains(next))
            }));
            items.push(Some(item).filter(|item| item != "NULL"));
        }
    }
    items
}
