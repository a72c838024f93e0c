//! PostgreSQL's types: the JSON that the text of a value becomes, and the schema of that.

use std::collections::BTreeMap;

use base64::prelude::*;
use flowc_runtime::input::formats::array_items;
use flowc_runtime::json;
use flowc_runtime::run::watch::Attempt;
use flowc_runtime::schema::JSONB_MEDIA_TYPE;
use flowc_runtime::spec::task::Forms;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::Connection;
use super::forms;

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
    Jsonb,
    Address,
    Interval,
    /// A range of dates or times.
    TimeRange,
    Enum,
    Text,
    Composite,
    /// An array, with the delimiter between its items.
    Array(Box<Kind>, u8),
}

/// What a column is to its collection.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The column is part of the key, so its values must stay distinct.
    Key,
    /// Its schema takes any string.
    AnyText,
    /// It may need to pass a `format`.
    Formatted,
    /// Its schema takes no string. It may ask for a `format` of an array's items.
    NoText { has_format: bool },
}

/// How deep a `json` value may nest, so that it also fits within `_meta.before` and an array.
const MAX_JSON_DEPTH: usize = 120;

#[derive(Deserialize)]
struct Described {
    oid: u32,
    /// The oid of a domain's base type, or 0.
    base: u32,
    /// The oid of an array's item type, or 0.
    item: u32,
    delimiter: char,
    /// `c` for a composite, and `e` for an enum.
    category: char,
}

#[derive(Default)]
pub struct Types(BTreeMap<u32, Described>);

impl Types {
    pub async fn load(connection: &Connection) -> Attempt<Types> {
        const SQL: &str = "SELECT json_build_object('oid', oid::int8, 'base', typbasetype::int8, \
            'delimiter', typdelim, 'category', typtype,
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
            (114, _) => Kind::Json,
            (3802, _) => Kind::Jsonb,
            (869, _) => Kind::Address,
            (1186, _) => Kind::Interval,
            (3908 | 3910 | 3912, _) => Kind::TimeRange,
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
            (_, Some(other)) if other.category == 'c' => Kind::Composite,
            (_, Some(other)) if other.category == 'e' => Kind::Enum,
            _ => Kind::Text,
        }
    }
}

impl Kind {
    /// Appends the JSON of a value that is not NULL. If that cannot show all of it, says what is lost.
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        text: &str,
        role: Role,
        forms: &Forms,
    ) -> Option<&'static str> {
        let is_key = role == Role::Key;
        let nearest = match self {
            Kind::Date if !forms.dates_as_times => {
                beyond_years(text, forms).map(|time| time[..10].into())
            }
            Kind::Date | Kind::Timestamp => beyond_years(text, forms).map(Into::into),
            Kind::Time if forms.times_as_microseconds => None,
            Kind::Time | Kind::TimeWithZone => {
                (text.starts_with("24") || text.matches(':').count() > 3).then(|| time_of_day(text))
            }
            _ => None,
        };
        match (self, nearest) {
            (_, Some(nearest))
                if matches!(role, Role::Formatted | Role::NoText { has_format: true }) =>
            {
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
            (Kind::Timestamp, _) => json::write(out, &date_time(text)),
            (Kind::Date, _) if forms.dates_as_times => json::write(out, &date_time(text)),
            (Kind::Time, _) if forms.times_as_microseconds => {
                json::write(out, &forms::microseconds(text))
            }
            (Kind::Address, _) if !forms.is_postgres_text => {
                json::write(out, &forms::address(text))
            }
            (Kind::Interval, _) if !forms.is_postgres_text => {
                json::write(out, forms::interval(text).as_deref().unwrap_or(text))
            }
            (Kind::TimeRange, _) if !forms.is_postgres_text => {
                // Two keys must not become one.
                let bound = |time: &str| match beyond_years(time, forms) {
                    Some(nearest) => if is_key { time } else { nearest }.into(),
                    None => date_time(time),
                };
                json::write(out, &forms::range(text, bound))
            }
            (Kind::Time | Kind::TimeWithZone, _) => json::write(out, &time_of_day(text)),
            (Kind::Bytes, _) => json::write(
                out,
                &BASE64_STANDARD
                    .encode(hex::decode(text.trim_start_matches("\\x")).unwrap_or_default()),
            ),
            (Kind::Json | Kind::Jsonb, _) if !is_key => return write_json(out, text, forms),
            // Estuary does not take an array of enums apart, and its schema then has no type.
            (Kind::Array(item, _), _)
                if **item == Kind::Enum && role == Role::AnyText && !forms.is_postgres_text =>
            {
                json::write(out, text)
            }
            (Kind::Array(item, delimiter), _) if !is_key => {
                let mut loss = None;
                if forms.arrays_with_dimensions {
                    out.extend_from_slice(br#"{"dimensions":"#);
                    json::write(out, &forms::dimensions(text, char::from(*delimiter)));
                    out.extend_from_slice(br#","elements":"#);
                }
                out.push(b'[');
                for (index, each) in array_items(text, char::from(*delimiter)).iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    match each {
                        Some(each) => loss = item.write(out, each, role, forms).or(loss),
                        None => out.extend_from_slice(b"null"),
                    }
                }
                out.push(b']');
                out.extend(forms.arrays_with_dimensions.then_some(b'}'));
                let is_flat = text.starts_with('{')
                    && (forms.arrays_with_dimensions || !text.starts_with("{{"));
                return loss.or((!is_flat).then_some(
                    "has an array with several dimensions or other bounds, which is captured as \
                     a flat one",
                ));
            }
            _ => json::write(out, text),
        }
        None
    }

    pub fn schema(&self, is_key: bool, is_nullable: bool, forms: &Forms) -> Value {
        let (mut types, mut schema) = match self {
            Kind::Json | Kind::Composite if !is_key => return json!({}),
            Kind::Jsonb if !is_key => return json!({"contentMediaType": JSONB_MEDIA_TYPE}),
            Kind::Date if forms.dates_as_times => {
                return Kind::Timestamp.schema(is_key, is_nullable, forms);
            }
            Kind::Time if forms.times_as_microseconds => (vec!["integer"], json!({})),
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
                let items = item.schema(false, true, forms);
                let dimensions = json!({"type": "array", "items": {"type": "integer"}});
                match forms.arrays_with_dimensions {
                    true => (
                        vec!["object"],
                        json!({"properties": {"dimensions": dimensions, "elements": {"type": "array", "items": items}}}),
                    ),
                    false => (vec!["array"], json!({"items": items})),
                }
            }
            _ => (vec!["string"], json!({})),
        };
        types.extend(is_nullable.then_some("null"));
        schema["type"] = if let [only] = types[..] { json!(only) } else { json!(types) };
        schema
    }
}

fn write_json(out: &mut Vec<u8>, text: &str, forms: &Forms) -> Option<&'static str> {
    let parse = |text: &str| {
        json::parse(text.as_bytes()).ok().filter(|value| json::depth(value) <= MAX_JSON_DEPTH)
    };
    match parse(text) {
        Some(value) => {
            json::write(out, &value);
            value
                .is_null()
                .then_some("has a JSON null, which a document cannot tell from SQL's NULL")
        }
        None if !forms.is_postgres_text
            && let Some(value) = parse(&forms::without_lone_surrogates(text)) =>
        {
            json::write(out, &value);
            Some("has JSON with half a surrogate pair, which is captured as U+FFFD")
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

/// The value that replaces a date or a time which RFC 3339 cannot write. Estuary treats a year past
/// 9999 as a typing error, and gives the earliest time for it.
fn beyond_years(text: &str, forms: &Forms) -> Option<&'static str> {
    let is_early = text == "-infinity" || text.ends_with(" BC");
    let is_late = text == "infinity" || forms.is_postgres_text && !is_early;
    (is_early || text.find('-') != Some(4)).then_some(if is_late {
        "9999-12-31T23:59:59Z"
    } else {
        "0000-01-01T00:00:00Z"
    })
}

fn date_time(text: &str) -> String {
    let (date, time) = text.trim_end_matches("+00").split_once(' ').unwrap_or((text, "00:00:00"));
    format!("{date}T{time}Z")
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
