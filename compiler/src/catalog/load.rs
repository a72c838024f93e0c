//! Follows imports, and gathers what the catalog's files define.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::files::Files;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span};

/// The collections of every imported file. Captures, materializations and tests are checked for form.
pub fn collections(files: &mut Files, root: &Url, report: &mut Report) -> Vec<(String, Node)> {
    let mut pending =
        Vec::from_iter(files.document(root, report).map_err(|fault| report.add(fault)).ok());
    let (mut seen, mut names, mut collections) = (BTreeSet::new(), BTreeMap::new(), Vec::new());
    while let Some(catalog) = pending.pop() {
        if !seen.insert(catalog.file()) {
            continue;
        }
        catalog.allow(
            &["$schema", "import", "captures", "collections", "materializations", "tests"],
            report,
        );
        for import in catalog.items_of("import", report).iter().rev() {
            let linked = match import.value().as_str() {
                Some(url) if url.contains('#') => {
                    Err(import.error("an import cannot have a `#` fragment"))
                }
                _ => files.linked(import, report),
            };
            pending.extend(report.ok(linked));
        }
        for section in ["collections", "captures", "materializations"] {
            for (name, spec) in catalog.entries_of(section, report) {
                if spec.value()["delete"] == true
                    || !claim_name(&name, &spec.key_span(), &mut names, report)
                {
                    continue;
                }
                match section {
                    "collections" => collections.push((name, spec)),
                    "captures" => check_task(&spec, CAPTURE, CAPTURE_BINDING, report),
                    _ => check_task(&spec, MATERIALIZATION, MATERIALIZATION_BINDING, report),
                }
            }
        }
        for (_, test) in catalog.entries_of("tests", report) {
            check_test(&test, files, report);
        }
    }
    collections
}

pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

pub fn check_name(name: &str, span: &Span) -> Result<(), Diagnostic> {
    if name.split('/').all(is_token) {
        return Ok(());
    }
    Err(Diagnostic::error(format!("{name:?} is not a valid name"))
        .at(span)
        .help("use letters, digits, `-`, `_` and `.`, in parts joined by `/`"))
}

fn claim_name(
    name: &str,
    span: &Span,
    names: &mut BTreeMap<String, Span>,
    report: &mut Report,
) -> bool {
    report.ok(check_name(name, span));
    let Some(earlier) = names.insert(name.to_lowercase(), span.clone()) else { return true };
    let help = format!(
        "the other is at {}; names that differ only in case are the same",
        report.sources.describe(&earlier)
    );
    report.add(Diagnostic::error(format!("`{name}` is defined twice")).at(span).help(help));
    false
}

const CAPTURE: &[&str] = &[
    "autoDiscover",
    "bindings",
    "delete",
    "endpoint",
    "expectPubId",
    "interval",
    "redactSalt",
    "reset",
    "shards",
];
const CAPTURE_BINDING: &[&str] = &["backfill", "disable", "resource", "target"];
const MATERIALIZATION: &[&str] = &[
    "bindings",
    "delete",
    "endpoint",
    "expectPubId",
    "onIncompatibleSchemaChange",
    "reset",
    "shards",
    "source",
    "sourceCapture",
    "targetNaming",
];
const MATERIALIZATION_BINDING: &[&str] = &[
    "backfill",
    "disable",
    "fields",
    "onIncompatibleSchemaChange",
    "priority",
    "resource",
    "source",
];

/// An endpoint's configuration holds secrets, so it is not opened until something connects.
fn check_task(task: &Node, fields: &[&str], binding_fields: &[&str], report: &mut Report) {
    task.allow(fields, report);
    if let Some(endpoint) = report.ok(task.require("endpoint")) {
        endpoint.allow(&["connector", "dekaf", "local"], report);
    }
    task.items_of("bindings", report)
        .iter()
        .for_each(|binding| binding.allow(binding_fields, report));
}

fn check_test(test: &Node, files: &mut Files, report: &mut Report) {
    let steps = if test.value().is_array() {
        test.items(report)
    } else {
        test.allow(&["delete", "description", "expectPubId", "steps"], report);
        test.items_of("steps", report)
    };
    for step in steps {
        step.allow(&["ingest", "verify"], report);
        for action in ["ingest", "verify"].into_iter().filter_map(|name| step.get(name)) {
            action.allow(&["collection", "description", "documents"], report);
            report.ok(action.require("collection"));
            let documents = action.require("documents").and_then(|documents| {
                match documents.value().is_string() {
                    true => files.linked(&documents, report),
                    false => Ok(documents),
                }
            });
            report.ok(documents.and_then(|documents| documents.parse::<Vec<serde_json::Map<_, _>>>()));
        }
    }
}
