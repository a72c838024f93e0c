//! Follows imports, and gathers what the catalog's files define.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::files::Files;
use super::task::Task;
use super::test::Test;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span};

#[derive(Default)]
pub struct Gathered {
    pub collections: Vec<(String, Node)>,
    pub tasks: Vec<Task>,
    pub tests: Vec<Test>,
}

pub fn gather(files: &mut Files, root: &Url, report: &mut Report) -> Gathered {
    let mut pending =
        Vec::from_iter(files.document(root, report).map_err(|fault| report.add(fault)).ok());
    let (mut seen, mut names, mut gathered) =
        (BTreeSet::new(), BTreeMap::new(), Gathered::default());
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
                    "collections" => gathered.collections.push((name, spec)),
                    _ => {
                        gathered.tasks.push(Task::parse(name, section == "captures", spec, report))
                    }
                }
            }
        }
        let tests = catalog.entries_of("tests", report).into_iter();
        let tests = tests
            .filter(|(_, test)| test.value().get("delete").is_none_or(|delete| *delete != true));
        gathered.tests.extend(tests.map(|(name, test)| Test::parse(name, &test, files, report)));
    }
    gathered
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
