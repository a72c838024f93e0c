//! The `reduce` annotations of a schema.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::json::Pointer;

/// A `reduce` annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "strategy", rename_all = "camelCase", deny_unknown_fields)]
pub enum Strategy {
    Append {},
    FirstWriteWins {},
    JsonSchemaMerge {},
    LastWriteWins {
        #[serde(default)]
        delete: bool,
        #[serde(default = "yes")]
        associative: bool,
    },
    Maximize {
        #[serde(default)]
        key: ItemKey,
    },
    Merge {
        #[serde(default)]
        key: ItemKey,
        #[serde(default)]
        delete: bool,
    },
    Minimize {
        #[serde(default)]
        key: ItemKey,
    },
    Set {
        #[serde(default)]
        key: ItemKey,
    },
    Sum {},
}

fn yes() -> bool {
    true
}

impl Strategy {
    /// What applies where the schema says nothing.
    pub const REPLACE: Strategy = Strategy::LastWriteWins { delete: false, associative: true };
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = serde_json::to_value(self).map_err(|_| fmt::Error)?;
        f.write_str(value["strategy"].as_str().unwrap_or_default())?;
        f.write_str(if value["delete"] == true { " with delete" } else { "" })
    }
}

/// The parts of a value by which a strategy orders it. With none, the whole value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ItemKey(pub Vec<Pointer>);

impl Serialize for ItemKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(Pointer::to_string))
    }
}

impl<'de> Deserialize<'de> for ItemKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: String| {
            Pointer::parse(&text)
                .ok_or_else(|| serde::de::Error::custom(format!("`{text}` must start with `/`")))
        };
        Vec::deserialize(deserializer)?
            .into_iter()
            .map(parse)
            .collect::<Result<_, _>>()
            .map(ItemKey)
    }
}
