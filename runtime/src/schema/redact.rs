//! Removes or hashes the parts of a published document that its schema marks `redact`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Annotations, Format};
use crate::json;

/// The stronger comes first, and wins where both apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "strategy", rename_all = "camelCase", deny_unknown_fields)]
pub enum Redaction {
    Block,
    Sha256,
}

impl Annotations<'_> {
    /// A redacted copy of the value that these annotations were collected on, unless it is blocked.
    pub fn redact(&self, value: &Value, salt: &[u8]) -> Option<Value> {
        Some(match (self.redaction(value), value) {
            (Some(Redaction::Block), _) => return None,
            (Some(Redaction::Sha256), _) => digest(value, salt),
            (None, Value::Array(items)) => {
                items.iter().filter_map(|item| self.redact(item, salt)).collect()
            }
            (None, Value::Object(members)) => members
                .iter()
                .filter_map(|(name, v)| Some((name.clone(), self.redact(v, salt)?)))
                .collect(),
            (None, _) => value.clone(),
        })
    }
}

/// Hashes the same bytes as Estuary, so that digests from both can be joined.
fn digest(value: &Value, salt: &[u8]) -> Value {
    let bytes = match value {
        Value::String(text) if Format::Sha256.accepts(text.as_bytes()) => return value.clone(),
        Value::String(text) => text.as_bytes().to_vec(),
        Value::Null => Vec::new(),
        Value::Bool(truth) => vec![u8::from(*truth)],
        Value::Number(number) => {
            let float = number.as_f64().unwrap_or_default();
            let whole =
                (float.fract() == 0.0 && float.abs() <= 2f64.powi(53)).then_some(float as i128);
            let bits = json::number::integer(number)
                .or(whole)
                .map_or(float.to_bits(), |integer| integer as u64);
            bits.to_le_bytes().to_vec()
        }
        Value::Array(_) | Value::Object(_) => json::to_text(value),
    };
    let hash = Sha256::new().chain_update(salt).chain_update(bytes).finalize();
    Value::String(format!("sha256:{}", hex::encode(hash)))
}
