//! `flowc discover`: writes the specs of collections, from a database or from sample files.

pub mod capture;
pub mod files;
mod keys;
mod seen;

use flowc_runtime::error::{Error, Result, counted, tell};
use serde_json::{Map, Value, json};

/// Converts `name` to the characters that a collection's name allows.
fn token(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_")
}

fn catalog_of(collections: Map<String, Value>) -> Result<String> {
    let found = counted(collections.len(), "collection");
    tell(format_args!("found {found}; save them in a file, and `import` that"));
    yaml(&json!({"collections": collections}))
}

fn yaml(value: &Value) -> Result<String> {
    // A JSON number serializes as its digits only to JSON, which is also YAML.
    serde_yaml::from_str::<serde_yaml::Value>(&value.to_string())
        .and_then(|value| serde_yaml::to_string(&value))
        .map_err(|cause| Error::new(format!("cannot write YAML: {cause}")))
}
