//! Writes the specs of a capture's collections from its database.

use std::path::Path;

use flowc_connectors::postgres::{self, Discovered};
use flowc_runtime::error::{Error, Result, tell};
use serde_json::{Map, json};

use super::{catalog_of, token, yaml};
use crate::catalog;
use crate::diagnostic::Report;

/// Gives a catalog of the bound tables or, for a capture without bindings, of all tables. Only the
/// captures are read, since the rest may depend on what is being discovered.
pub fn discover(path: &Path, only: Option<&str>, report: &mut Report) -> Result<String> {
    let mut collections = Map::new();
    let captures = catalog::load_captures(path, report);
    let chosen: Vec<_> =
        captures.iter().filter(|capture| only.is_none_or(|name| name == capture.name)).collect();
    if chosen.is_empty() {
        let hint = "add one under `captures`, with the image `ghcr.io/estuary/source-postgres:v3` and its `config`";
        return Err(Error::new(format!(
            "the catalog has no capture{}",
            only.map_or(String::new(), |name| format!(" `{name}`"))
        ))
        .hint(hint));
    }
    for capture in chosen {
        let mut unbound = Vec::new();
        for Discovered { schema, table, spec } in postgres::discover(capture, path)
            .map_err(|error| error.at(format!("capture `{}`", capture.name)))?
        {
            let bound = capture
                .bindings
                .iter()
                .find(|binding| (&binding.schema, &binding.name) == (&schema, &table));
            let mut name = bound.map_or_else(
                || collection_name(&capture.name, &schema, &table),
                |binding| binding.collection.clone(),
            );
            if bound.is_none() {
                while collections.contains_key(&name) {
                    name.push('_');
                }
                unbound.push(
                    json!({"resource": {"namespace": schema, "stream": table}, "target": name}),
                );
            }
            collections.insert(name, spec);
        }
        if !unbound.is_empty() {
            let bindings = yaml(&json!({"bindings": unbound}))?;
            tell(format_args!(
                "`{}` has no bindings yet. To capture every table, give it these:\n\n{bindings}",
                capture.name
            ));
        }
    }
    catalog_of(collections)
}

fn collection_name(capture: &str, schema: &str, table: &str) -> String {
    format!(
        "{}/{}/{}",
        capture.rsplit_once('/').map_or(capture, |(prefix, _)| prefix),
        token(schema),
        token(table)
    )
}
