//! Keys, held as canonical JSON arrays. Equal keys are equal bytes, and fit in a message as they are.

use serde_json::Value;

use crate::json;
use crate::spec::Collection;

/// Appends the key whose parts have this canonical text.
#[inline]
pub fn write<'p>(out: &mut Vec<u8>, parts: impl IntoIterator<Item = &'p [u8]>) {
    out.push(b'[');
    for (index, part) in parts.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        match whole_float(part) {
            Some(integer) => out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes()),
            None => out.extend_from_slice(part),
        }
    }
    out.push(b']');
}

/// `1.0` and `1` are one key.
#[inline]
fn whole_float(part: &[u8]) -> Option<i128> {
    if !matches!(part[0], b'-' | b'0'..=b'9')
        || !part.iter().any(|byte| matches!(byte, b'.' | b'e'))
    {
        return None;
    }
    let float = json::to_value(part).as_f64()?;
    let fits = (i128::from(i64::MIN)..=u64::MAX.into()).contains(&(float as i128));
    (float.fract() == 0.0 && fits).then_some(float as i128)
}

impl Collection {
    pub fn key_of(&self, document: &Value) -> Vec<u8> {
        let parts: Vec<_> =
            self.key.iter().map(|part| json::to_text(part.field.get(document))).collect();
        let mut key = Vec::new();
        write(&mut key, parts.iter().map(Vec::as_slice));
        key
    }

    /// A document that holds only `key`.
    pub fn key_document(&self, key: &[u8]) -> Value {
        let mut document = Value::Object(serde_json::Map::new());
        for (part, value) in self.key.iter().zip(json::text::items(key)) {
            if value != b"null" || part.nullable {
                part.field.pointer.set(&mut document, json::to_value(value));
            }
        }
        document
    }
}
