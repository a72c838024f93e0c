//! Debezium's change events, in each of the forms that its JSON converter and `kcat` give them.

use std::sync::Arc;

use base64::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::cell::{Misfit, Target};
use super::times::{Epoch, Moment, TimeOfDay};
use super::{Source, Unreadable, decimal_text, field_named, misfit};
use crate::error::Result;
use crate::input::blocks::{Block, Blocks, Job, Record};
use crate::input::chunk::CHUNK_BYTES;
use crate::input::file::RecordFile;
use crate::json::{self, Format, Types};
use crate::schema::Shape;

pub const FLAG: &str = "give --input-format debezium, or --input-format json to take each as a row";
const WITH_KEYS: &str = "read the topic with `kcat -J`, which gives each message's key";
const WITH_SCHEMAS: &str = "set `value.converter.schemas.enable=true`";
/// What stands for a large value that an update has not changed: as text, and as base64.
const UNAVAILABLE: [&str; 2] =
    ["__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="];

/// The part of a Kafka Connect schema that says how a value is encoded.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Encoding {
    name: Option<String>,
    field: String,
    parameters: Option<Map<String, Value>>,
    fields: Vec<Encoding>,
    items: Option<Box<Encoding>>,
}

fn member<'e>(encoding: Option<&'e Encoding>, name: &str) -> Option<&'e Encoding> {
    encoding?.fields.iter().find(|member| member.field == name)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WithSchema<'t> {
    #[serde(borrow)]
    schema: &'t RawValue,
    payload: Value,
}

fn is_change(event: &Value) -> bool {
    event["op"].is_string()
        && (event["source"].is_object()
            || ["before", "after"].iter().all(|side| event.get(side).is_some()))
        && (["t", "m"].iter().any(|op| event["op"] == *op)
            || ["before", "after"].iter().any(|side| event.get(side).is_some()))
}

/// Whether it is what `kcat -J` prints for a message.
fn is_message(line: &Value) -> bool {
    ["topic", "partition", "offset", "payload"].iter().all(|name| line.get(name).is_some())
}

pub fn is_event(line: &Value) -> bool {
    let has_schema = line["schema"]["fields"].is_array() && line.get("payload").is_some();
    has_schema || is_change(line) || is_message(line) || line.get("__deleted").is_some()
}

pub fn read(mut file: RecordFile, can_look_ahead: bool, source: Source) -> Blocks {
    let (source, mut failure, mut line) = (Arc::new(source), None, 1);
    let mut follows_plain_row = false;
    let cut = move || -> Result<Job> {
        failure.take().map_or(Ok(()), Err)?;
        let (mut text, mut records, mut has_successor) = (Vec::new(), Vec::new(), true);
        // A pipe's next event may be long in coming.
        while has_successor
            && failure.is_none()
            && text.len() < if can_look_ahead { 4 * CHUNK_BYTES } else { 1 }
        {
            match file.next(&mut text) {
                Ok(Some(record)) => records.push(record),
                Ok(None) => has_successor = false,
                Err(error) => failure = Some(error),
            }
        }
        let first_line = std::mem::replace(&mut line, file.line);
        let block = Block { lines: line - first_line, has_successor, ..Block::default() };
        let mut reader =
            Reader { source: source.clone(), schema: Default::default(), follows_plain_row };
        let last = records.iter().rev().find_map(|record| {
            reader.unwrap(&text[record.range.clone()]).ok().filter(|(event, _)| event.is_object())
        });
        follows_plain_row = last.map_or(follows_plain_row, |(event, _)| {
            !is_event(&event) && event.get("__op").is_none()
        });
        Ok(Box::new(move || Ok(reader.convert(&text, records, first_line, block))))
    };
    Blocks::new(Box::new(cut), 1)
}

struct Reader {
    source: Arc<Source>,
    /// The last schema, as text and parsed. It seldom changes.
    schema: (String, Arc<Encoding>),
    /// The last event was flattened, and did not say whether it is a deletion.
    follows_plain_row: bool,
}

/// A key or a value of a message.
type Decoded = (Value, Option<Arc<Encoding>>);

impl Reader {
    fn convert(
        &mut self,
        text: &[u8],
        records: Vec<Record>,
        first_line: u64,
        mut block: Block,
    ) -> Block {
        for Record { range, line, .. } in records {
            let (event, start) = (&text[range], block.text.len());
            match self.document(event, line) {
                Ok(Some(document)) => json::write(&mut block.text, &document),
                Ok(None) => continue,
                Err(reason) => Unreadable::replace(&mut block, start, reason, event),
            }
            block.end_record(start, line - first_line, xxh3_64(event));
        }
        block
    }

    /// Takes the value out of any envelope that has its schema.
    fn unwrap(&mut self, text: &[u8]) -> serde_json::Result<Decoded> {
        let Ok(WithSchema { schema, payload }) = serde_json::from_slice(text) else {
            return Ok((serde_json::from_slice(text)?, None));
        };
        if schema.get() == "null" {
            return Ok((payload, None));
        } else if self.schema.0 != schema.get() {
            self.schema = (schema.get().into(), Arc::new(serde_json::from_str(schema.get())?));
        }
        Ok((payload, Some(self.schema.1.clone())))
    }

    fn unwrap_part(&mut self, part: &Value) -> serde_json::Result<Decoded> {
        match part {
            Value::String(text) if !text.is_empty() => self.unwrap(text.as_bytes()),
            Value::String(_) => Ok((Value::Null, None)),
            other => self.unwrap(&json::to_text(other)),
        }
    }

    /// `None` if the event changes no row.
    fn document(&mut self, text: &[u8], line: u64) -> Result<Option<Value>, String> {
        // This is how `kcat -Z` prints a tombstone.
        let text = if text == b"NULL" { b"null" } else { text };
        let (mut event, mut encoding) =
            self.unwrap(text).map_err(|error| crate::input::line::malformed(&error, line, text))?;
        let mut key = None;
        if is_message(&event) {
            key = self.unwrap_part(&event["key"]).ok().filter(|(key, _)| key.is_object());
            (event, encoding) = (self.unwrap_part(&event["payload"])).map_err(|error| {
                format!("the message is not JSON ({error}); use Kafka Connect's JsonConverter")
            })?;
        }
        let (encoding, typing) = (encoding.as_deref(), self.source.typing.clone());
        if typing.guesses && encoding.is_none() && !event.is_null() {
            self.source.warn(format_args!(
                "without their schemas, Debezium's decimals look like strings and its times like integers; {WITH_SCHEMAS}"
            ));
        }
        let by_key = || key.as_ref().map(|(key, encoding)| self.deletion(key, encoding.as_deref()));
        match &mut event {
            // A tombstone mostly follows the deletion that it stands for, and then changes nothing.
            Value::Null => match by_key() {
                Some(deletion) if typing.is_table => deletion.map(Some),
                None if self.follows_plain_row => Err(format!(
                    "this tombstone deletes a row, but does not say which; {WITH_KEYS}"
                )),
                _ => Ok(None),
            },
            change if is_change(change) => {
                let is_mongo = change["source"]["connector"] == "mongodb";
                if change["op"] == "d" && change["before"].is_null() {
                    let id = key
                        .as_ref()
                        .filter(|_| is_mongo)
                        .and_then(|(key, _)| parse_extended(&key["id"]));
                    let of_mongo = id.map(|id| self.deletion(&json!({"_id": id}), None));
                    return of_mongo
                        .or_else(by_key)
                        .unwrap_or_else(|| {
                            Err(format!("the deletion has no `before`; {WITH_KEYS}"))
                        })
                        .map(Some);
                }
                self.follows_plain_row = false;
                self.change(change, encoding)
            }
            Value::Object(row) => {
                let deleted = row.get("__deleted").or(row.get("__op"));
                self.follows_plain_row = deleted.is_none();
                if deleted.is_none() && key.is_none() {
                    self.source.warn(format_args!(
                        "these flattened events cannot delete a row; set `delete.tombstone.handling.mode=rewrite`, or {WITH_KEYS}"
                    ));
                }
                let is_deletion =
                    deleted.is_some_and(|flag| flag == true || flag == "true" || flag == "d");
                let is_new = row.get("__op").map_or(!typing.is_table, |op| op != "u");
                row.retain(|name, _| {
                    !name.starts_with("__") || typing.shape.properties.contains_key(name)
                });
                match is_deletion {
                    true => self.deletion(&event, encoding).map(Some),
                    false => self
                        .upsert(if is_new { "c" } else { "u" }, event, &Value::Null, encoding)
                        .map(Some),
                }
            }
            _ => Err("an event must be a JSON object".into()),
        }
    }

    fn change(
        &self,
        event: &mut Value,
        encoding: Option<&Encoding>,
    ) -> Result<Option<Value>, String> {
        // MongoDB's documents come as text.
        let [before, after] = ["before", "after"]
            .map(|side| parse_extended(&event[side]).unwrap_or_else(|| event[side].take()));
        let of_rows = member(encoding, "after").or(member(encoding, "before"));
        let mut document = match event["op"].as_str() {
            Some("d") => self.deletion(&before, of_rows)?,
            Some("c" | "r" | "u") if !after.is_object() => {
                return Err("the event has no `after`; for MongoDB, set `capture.mode=change_streams_update_full`".into());
            }
            Some("c" | "r") => self.upsert("c", after, &before, of_rows)?,
            Some("u") => self.upsert("u", after, &before, of_rows)?,
            Some("m") => return Ok(None),
            Some("t") => return Err(
                "the table was truncated, which names no rows; load what it has now with --replace"
                    .into(),
            ),
            _ => {
                return Err(format!(
                    "the event's `op` is {}, and not one of c, r, u and d",
                    event["op"]
                ));
            }
        };
        let of_meta = Target::member_shape(Some(&self.source.typing.shape), "_meta");
        if let Some(declared) = of_meta.and_then(|meta| meta.properties.get("source")) {
            let source = self.fit(event["source"].take(), None, Some(&declared.shape), "source");
            document["_meta"]["source"] = source?;
        }
        Ok(Some(document))
    }

    fn row(&self, row: Value, encoding: Option<&Encoding>) -> Result<Value, String> {
        self.fit(row, encoding, Some(&self.source.typing.shape), "")
    }

    /// What a row has of the key. The other columns of an old row may hold anything.
    fn key_of(&self, row: &Value, encoding: Option<&Encoding>) -> Result<Value, String> {
        let typing = &self.source.typing;
        let is_in_key = |name: &str| {
            let field = field_named(&typing.shape, name).unwrap_or(name);
            typing.guesses || !typing.is_table || typing.key.iter().any(|part| part.0[0] == field)
        };
        let members = row.as_object().into_iter().flatten().filter(|(name, _)| is_in_key(name));
        self.row(members.map(|(name, value)| (name.clone(), value.clone())).collect(), encoding)
    }

    fn deletion(&self, row: &Value, encoding: Option<&Encoding>) -> Result<Value, String> {
        let (typing, mut document) = (&self.source.typing, self.key_of(row, encoding)?);
        if let Some(part) =
            typing.key.iter().find(|part| typing.is_table && part.get(&document).is_none())
        {
            return Err(format!(
                "the deletion lacks `{part}`, which is in the key; key the collection on the table's primary key"
            ));
        }
        document["_meta"] = json!({"op": "d"});
        Ok(document)
    }

    fn upsert(
        &self,
        op: &str,
        mut after: Value,
        before: &Value,
        encoding: Option<&Encoding>,
    ) -> Result<Value, String> {
        let typing = &self.source.typing;
        let is_unavailable =
            |value: &Value| UNAVAILABLE.iter().any(|mark| value == mark || value[0] == *mark);
        let unavailable =
            after.as_object().into_iter().flatten().filter(|(_, value)| is_unavailable(value));
        for name in Vec::from_iter(unavailable.map(|(name, _)| name.clone())) {
            match before.get(&name).filter(|old| !old.is_null() && !is_unavailable(old)) {
                Some(old) => after[&name] = old.clone(),
                None if typing.merges() || typing.guesses => {
                    drop(after.as_object_mut().map(|row| row.remove(&name)))
                }
                None => {
                    return Err(format!(
                        "the update leaves out the large value of `{name}`; give the schema `reduce: {{ strategy: merge }}`, which keeps the earlier one"
                    ));
                }
            }
        }
        let mut document = self.row(after, encoding)?;
        let of_meta = Target::member_shape(Some(&typing.shape), "_meta");
        if of_meta.is_none_or(|meta| meta.types.overlaps(Types::OBJECT)) {
            document["_meta"] = json!({"op": op});
        }
        if before.is_object() && op == "u" {
            let old_key = self.key_of(before, encoding)?;
            let has_moved = |part: &json::Pointer| {
                part.get(&old_key).is_some_and(|old| Some(old) != part.get(&document))
            };
            if of_meta.is_some_and(|meta| meta.properties.contains_key("before")) {
                document["_meta"]["before"] = self.row(before.clone(), encoding)?;
            } else if typing.key.iter().any(has_moved) {
                document["_meta"]["before"] = old_key;
            }
        }
        Ok(document)
    }

    /// Decodes the value of a `column`, and gives it the type that its `shape` wants.
    fn fit(
        &self,
        value: Value,
        encoding: Option<&Encoding>,
        shape: Option<&Shape>,
        column: &str,
    ) -> Result<Value, String> {
        let target = Target::of(shape);
        let refuse = |value: &Value, why: Misfit| {
            misfit(column, value.as_str().map_or(&value.to_string(), |text| text), &why)
        };
        let decoded =
            self.decode(&value, encoding, &target, column).map_err(|why| refuse(&value, why))?;
        match decoded.unwrap_or(value) {
            Value::Null => Ok(Value::Null),
            Value::Object(members) if target.types.overlaps(Types::OBJECT) || column.is_empty() => {
                let mut fitted = Map::new();
                let names: Vec<_> = members.keys().cloned().collect();
                for (name, value) in members {
                    let field = shape
                        .and_then(|shape| field_named(shape, &name))
                        .filter(|field| *field == name || !names.iter().any(|own| own == field));
                    let field = field.unwrap_or(&name);
                    // Leaving a null out of an update that merges would keep the old value.
                    if !value.is_null()
                        || Target::of_member(shape, field).keeps_null()
                        || self.source.typing.merges()
                    {
                        let inner = Target::member_shape(shape, field);
                        fitted.insert(
                            field.into(),
                            self.fit(value, member(encoding, &name), inner, &name)?,
                        );
                    }
                }
                Ok(fitted.into())
            }
            Value::Array(items) if target.types.overlaps(Types::ARRAY) => {
                let (encoding, shape) = (
                    encoding.and_then(|array| array.items.as_deref()),
                    shape.and_then(|array| array.items.as_deref()),
                );
                items.into_iter().map(|item| self.fit(item, encoding, shape, column)).collect()
            }
            value => {
                let mut fitted = Vec::new();
                target.write_json(&mut fitted, &json::to_text(&value)).map_err(|why| match &value {
                    Value::String(text) if encoding.is_none() && target.is_numeric() && BASE64_STANDARD.decode(text).is_ok() => {
                        let why = format!("{why}, and as an encoded decimal it lacks its scale; {WITH_SCHEMAS}, or `decimal.handling.mode=string`");
                        refuse(&value, why.into())
                    }
                    _ => refuse(&value, why),
                })?;
                Ok(json::to_value(&fitted))
            }
        }
    }

    /// The decimal, the time or the JSON that `value` is an encoding of, if it is one.
    fn decode(
        &self,
        value: &Value,
        encoding: Option<&Encoding>,
        target: &Target,
        column: &str,
    ) -> Result<Option<Value>, Misfit> {
        let decimal = |unscaled: &Value, scale: &Value| {
            let scale =
                scale.as_i64().map(|scale| scale as i32).or_else(|| scale.as_str()?.parse().ok());
            let digits = BASE64_STANDARD.decode(unscaled.as_str()?).ok()?;
            decimal_text(&digits, scale?)?.parse().ok().map(Value::Number)
        };
        let name = encoding.and_then(|encoding| encoding.name.as_deref()?.rsplit('.').next());
        let epoch = match (name, value) {
            (Some("Decimal"), Value::String(_)) => {
                let scale =
                    encoding.and_then(|encoding| encoding.parameters.as_ref()?.get("scale"));
                return Ok(Some(
                    scale
                        .and_then(|scale| decimal(value, scale))
                        .ok_or("is not an encoded decimal")?,
                ));
            }
            (_, Value::Object(_))
                if name == Some("VariableScaleDecimal") || target.is_numeric() =>
            {
                return Ok(decimal(&value["value"], &value["scale"]));
            }
            (Some("Json"), Value::String(text)) if target.types - Types::NULL != Types::STRING => {
                return Ok(json::parse(text.as_bytes()).ok());
            }
            // Debezium pads a fraction with zeros, up to the column's precision.
            (Some("ZonedTimestamp"), Value::String(text)) => {
                return Ok(Moment::read(text, None)
                    .ok()
                    .map(|moment| moment.to_date_time().into()));
            }
            (Some("ZonedTime"), Value::String(text)) => {
                return Ok(TimeOfDay::read(text).ok().map(|time| time.to_rfc3339().into()));
            }
            _ if !value.is_i64() || !target.types.overlaps(Types::STRING) => return Ok(None),
            (Some("Date"), _) => Epoch::DaysSince1970,
            (Some("Time"), _) => Epoch::SinceMidnight(Epoch::MILLISECONDS),
            (Some("MicroTime"), _) => Epoch::SinceMidnight(Epoch::MICROSECONDS),
            (Some("NanoTime"), _) => Epoch::SinceMidnight(Epoch::NANOSECONDS),
            (Some("Timestamp"), _) => Epoch::Since1970(Epoch::MILLISECONDS),
            (Some("MicroTimestamp"), _) => Epoch::Since1970(Epoch::MICROSECONDS),
            (Some("NanoTimestamp"), _) => Epoch::Since1970(Epoch::NANOSECONDS),
            _ if encoding.is_none()
                && (target.is_dated() || target.format == Some(Format::Time)) =>
            {
                self.likely_epoch(value.as_i64().unwrap_or_default(), target, column)?
            }
            _ => return Ok(None),
        };
        Ok(Some(epoch.to_rfc3339(value.as_i64().unwrap_or_default().into())?.into()))
    }

    /// Guesses the unit of a time `count` that has no schema, if its magnitude leaves little doubt.
    fn likely_epoch(&self, count: i64, target: &Target, column: &str) -> Result<Epoch, Misfit> {
        /// The seconds from 1970 to 1980 and to 2200.
        const LIKELY: std::ops::Range<i64> = 315_532_800..7_258_118_400;
        if target.format == Some(Format::Date) && count.unsigned_abs() < 3_000_000 {
            return Ok(Epoch::DaysSince1970);
        }
        let units = [
            (Epoch::MILLISECONDS, "milli"),
            (Epoch::MICROSECONDS, "micro"),
            (Epoch::NANOSECONDS, "nano"),
        ];
        let likely = units.into_iter().find(|(unit, _)| {
            target.is_dated() && LIKELY.contains(&(count / (1_000_000_000 / unit)))
        });
        let (unit, prefix) = likely.ok_or_else(|| {
            format!("may count milliseconds, microseconds or nanoseconds; {WITH_SCHEMAS}")
        })?;
        self.source.warn(format_args!(
            "`{column}` is read as {prefix}seconds, since only that puts it between 1980 and 2200; to be sure, {WITH_SCHEMAS}"
        ));
        Ok(Epoch::Since1970(unit))
    }
}

/// The value of a string that holds MongoDB's extended JSON.
fn parse_extended(text: &Value) -> Option<Value> {
    fn plain(value: Value) -> Value {
        match value {
            Value::Array(items) => items.into_iter().map(plain).collect(),
            Value::Object(members) => {
                let members: Map<_, _> =
                    members.into_iter().map(|(name, value)| (name, plain(value))).collect();
                let unwrapped = members.iter().next().filter(|_| members.len() == 1).and_then(
                    |(name, inner)| match (&**name, inner) {
                        ("$date", Value::Number(count)) => Epoch::Since1970(Epoch::MILLISECONDS)
                            .to_rfc3339(count.as_i64()?.into())
                            .ok()
                            .map(Value::String),
                        ("$date" | "$oid", _) => Some(inner.clone()),
                        (
                            "$numberDecimal" | "$numberDouble" | "$numberInt" | "$numberLong",
                            Value::String(text),
                        ) => Some(text.parse().map_or_else(|_| inner.clone(), Value::Number)),
                        _ => None,
                    },
                );
                unwrapped.unwrap_or(Value::Object(members))
            }
            scalar => scalar,
        }
    }
    serde_json::from_str(text.as_str()?).ok().map(plain)
}
