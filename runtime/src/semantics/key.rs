//! Keys, held as canonical JSON arrays. Equal keys are equal bytes, and fit in a message as they are.

use serde_json::Value;
use smallvec::SmallVec;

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
        with_normal_part(part, |part| out.extend_from_slice(part));
    }
    out.push(b']');
}

/// Calls `with` on the text that a part has within a key.
#[inline]
pub fn with_normal_part<T>(part: &[u8], with: impl FnOnce(&[u8]) -> T) -> T {
    let is_float = matches!(part[0], b'-' | b'0'..=b'9')
        && part.iter().any(|byte| matches!(byte, b'.' | b'e'));
    match is_float.then(|| whole_float(part)).flatten() {
        Some(integer) => with(itoa::Buffer::new().format(integer).as_bytes()),
        None => with(part),
    }
}

/// `1.0` and `1` are one key.
#[cold]
fn whole_float(part: &[u8]) -> Option<i128> {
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
    pub fn key_document(&self, key: &[u8]) -> Vec<u8> {
        let parts = self.key.iter().zip(json::text::items(key));
        let mut parts: SmallVec<[_; 4]> = parts
            .filter(|(part, value)| *value != b"null" || part.nullable)
            .map(|(part, value)| (&part.field.pointer, value))
            .collect();
        if parts.iter().any(|(pointer, _)| pointer.0.len() != 1) {
            let mut document = Value::Object(serde_json::Map::new());
            parts
                .iter()
                .for_each(|(pointer, value)| pointer.set(&mut document, json::to_value(value)));
            return json::to_text(&document);
        }
        parts.sort_by_key(|(pointer, _)| &pointer.0);
        parts.dedup_by_key(|(pointer, _)| *pointer);
        let mut document = Vec::with_capacity(key.len() + 64);
        document.push(b'{');
        for (index, (pointer, value)) in parts.into_iter().enumerate() {
            document.extend((index > 0).then_some(b','));
            json::write(&mut document, &pointer.0[0]);
            document.push(b':');
            document.extend_from_slice(value);
        }
        document.push(b'}');
        document
    }
}
