//! Describes a plan: as text, as JSON, or as a Mermaid diagram.

mod operators;
mod render;
mod stages;

use std::fmt::Write;

use flowc_runtime::run::watch::Measurement;
use flowc_runtime::spec::module::Language;
use flowc_runtime::spec::{CollectionId, Kind};
use serde::Serialize;

pub use stages::show_stage;

use crate::catalog::Catalog;
use crate::diagnostic::Sources;
use crate::plan::{DerivationPlan, Plan, cost};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Mermaid,
}

#[derive(Serialize)]
struct Explanation {
    collections: Vec<Collection>,
}

#[derive(Serialize)]
struct Collection {
    name: String,
    /// `source` or `derivation`.
    role: &'static str,
    /// `table` or `log`.
    kind: &'static str,
    reason: String,
    key: Vec<String>,
    /// `native`, `sqlite`, `python` or `typescript`.
    engine: &'static str,
    /// How much a derivation keeps, and what one change costs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<&'static str>,
    recognised: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback: Option<Fallback>,
    operators: Vec<Operator>,
}

#[derive(Serialize)]
struct Fallback {
    reason: String,
    transform: Option<String>,
    statement: Option<String>,
    location: Option<String>,
    rewrite: Option<&'static str>,
}

#[derive(Serialize)]
struct Operator {
    id: usize,
    operator: String,
    /// The operator's kind, as in the labels of the metrics.
    kind: &'static str,
    /// The operator of differential-dataflow that does the work. `None` if it only passes rows on.
    dataflow: Option<&'static str>,
    /// The other derivations that share this operator.
    shared_with: Vec<String>,
    inputs: Vec<usize>,
    /// The collection that it reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    reads: Option<String>,
    details: Vec<String>,
    state: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    measured: Option<Measured>,
}

#[derive(Serialize)]
struct Measured {
    rows_in: u64,
    rows_out: u64,
    seconds: f64,
    state_bytes: u64,
}

/// There are no `measurements` unless the pipeline has been run.
pub fn explain(
    catalog: &Catalog,
    plan: &Plan,
    sources: &Sources,
    measurements: &[Measurement],
    format: Format,
) -> String {
    let sources_read = plan.sources.iter().map(|source| Collection {
        operators: vec![operators::reader(source)],
        ..collection(catalog, source.id)
    });
    let derived = plan
        .derivations
        .iter()
        .map(|derivation| describe_derivation(catalog, plan, derivation, sources));
    let mut explanation = Explanation { collections: sources_read.chain(derived).collect() };
    for &Measurement {
        ref collection, operator, rows_in, rows_out, seconds, state_bytes, ..
    } in measurements
    {
        let owner = explanation.collections.iter_mut().find(|each| each.name == *collection);
        if let Some(operator) = owner.and_then(|owner| owner.operators.get_mut(operator - 1)) {
            operator.measured = Some(Measured { rows_in, rows_out, seconds, state_bytes });
        }
    }
    let mut out = String::new();
    let written = match format {
        Format::Text => explanation.write_text(&mut out),
        Format::Json => writeln!(out, "{:#}", serde_json::json!(explanation)),
        Format::Mermaid => explanation.write_mermaid(&mut out),
    };
    written.map(|()| out).unwrap_or_default()
}

fn collection(catalog: &Catalog, id: CollectionId) -> Collection {
    let spec = &catalog.pipeline.collections[id];
    Collection {
        name: spec.name.clone(),
        role: if spec.derivation.is_some() { "derivation" } else { "source" },
        kind: if spec.kind == Kind::Table { "table" } else { "log" },
        reason: catalog.collections[id].reason.clone(),
        key: spec.key.iter().map(|part| part.field.pointer.to_string()).collect(),
        engine: "native",
        state: None,
        cost: None,
        recognised: Vec::new(),
        fallback: None,
        operators: Vec::new(),
    }
}

fn describe_derivation(
    catalog: &Catalog,
    plan: &Plan,
    derivation: &DerivationPlan,
    sources: &Sources,
) -> Collection {
    let fallback = derivation.findings.fallback.as_ref().map(|why| {
        let transform = why.at.map(|(transform, _)| &catalog.transforms(derivation.id)[transform]);
        let statement = why.at.map(|at| catalog.statement(derivation.id, at));
        Fallback {
            reason: why.reason.clone(),
            transform: transform.map(|transform| transform.name.clone()),
            statement: statement.map(|statement| statement.sql.clone()),
            location: statement.map(|statement| sources.describe(&statement.span)),
            rewrite: why.rewrite,
        }
    });
    let operators = (1..)
        .zip(&derivation.nodes)
        .map(|(id, node)| operators::describe(catalog, plan, derivation, id, node));
    let (state, cost) =
        cost::of_derivation(&catalog.pipeline.collections[derivation.id], derivation);
    Collection {
        engine: match catalog.pipeline.collections[derivation.id].module() {
            Some(module) if module.language == Language::Python => "python",
            Some(_) => "typescript",
            None if fallback.is_some() => "sqlite",
            None => "native",
        },
        state: Some(state.words()),
        cost: Some(cost.words()),
        recognised: derivation.findings.notes.clone(),
        fallback,
        operators: operators.collect(),
        ..collection(catalog, derivation.id)
    }
}
