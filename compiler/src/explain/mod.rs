//! Describes a plan: as text, as JSON, or as a Mermaid diagram.

mod cost;
mod render;

use std::fmt::Write;

use flowc_runtime::dataflow::DocumentReducer;
use flowc_runtime::spec::{CollectionId, Kind};
use serde::Serialize;

use crate::catalog::Catalog;
use crate::diagnostic::Sources;
use crate::ir::{Columns, Scalar};
use crate::plan::{
    DerivationPlan, Gather, Merge, Node, Op, Plan, Program, Reduce, Reducer, SourcePlan,
};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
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
    /// `native`, `sqlite` or `python`.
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
    inputs: Vec<usize>,
    /// The collection that it reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    reads: Option<String>,
    details: Vec<String>,
    state: Option<String>,
}

pub fn explain(catalog: &Catalog, plan: &Plan, sources: &Sources, format: Format) -> String {
    let sources_read = plan.sources.iter().map(|source| Collection {
        operators: vec![reader(source)],
        ..collection(catalog, source.id)
    });
    let derived = plan
        .derivations
        .iter()
        .map(|derivation| describe_derivation(catalog, plan, derivation, sources));
    let explanation = Explanation { collections: sources_read.chain(derived).collect() };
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

fn reader(source: &SourcePlan) -> Operator {
    let members =
        source.members[..source.carried].iter().map(|name| name.escape_debug().to_string());
    let carried: Vec<_> =
        members.chain(source.keeps_document.then(|| "the whole document".to_owned())).collect();
    let updates = source.merge.as_ref().map(|merge| match merge {
        Merge::Replace => "an update replaces the row",
        Merge::Keep | Merge::Members(_) => "an update is merged into the row",
        Merge::General => "an update is reduced into the row by the schema's strategies",
    });
    let carried = (!carried.is_empty()).then(|| format!("carry {}", carried.join(", ")));
    Operator {
        id: 1,
        operator: "parse and validate".into(),
        inputs: Vec::new(),
        reads: None,
        details: carried.into_iter().chain(updates.map(str::to_owned)).collect(),
        state: updates.map(|_| "one row for each live key".into()),
    }
}

fn describe_derivation(
    catalog: &Catalog,
    plan: &Plan,
    derivation: &DerivationPlan,
    sources: &Sources,
) -> Collection {
    let fallback = derivation.fallback.as_ref().map(|why| {
        let transform = why.at.map(|(transform, statement)| {
            (&catalog.transforms(derivation.id)[transform], statement)
        });
        let statement =
            transform.map(|(transform, statement)| &transform.lambda.statements[statement]);
        Fallback {
            reason: why.reason.clone(),
            transform: transform.map(|(transform, _)| transform.name.clone()),
            statement: statement.map(|statement| statement.sql.clone()),
            location: statement.map(|statement| sources.describe(&statement.span)),
            rewrite: why.rewrite,
        }
    });
    let operators = (1..)
        .zip(&derivation.nodes)
        .map(|(id, node)| describe_node(catalog, &plan.columns, derivation, id, node));
    let (state, cost) =
        cost::of_derivation(&catalog.pipeline.collections[derivation.id], derivation);
    Collection {
        engine: match catalog.pipeline.collections[derivation.id].python() {
            Some(_) => "python",
            None if fallback.is_some() => "sqlite",
            None => "native",
        },
        state: Some(state.words()),
        cost: Some(cost.words()),
        recognised: derivation.notes.clone(),
        fallback,
        operators: operators.collect(),
        ..collection(catalog, derivation.id)
    }
}

fn program_lines(columns: &Columns, program: &Program) -> Vec<String> {
    let mut lines = Vec::new();
    for query in program {
        lines.extend(query.steps.iter().map(|step| columns.show_step(step)));
        let outputs: Vec<_> = query
            .outputs
            .iter()
            .filter(|output| **output != Scalar::NULL)
            .map(|output| columns.show(output))
            .collect();
        lines.extend((!outputs.is_empty()).then(|| format!("give {}", outputs.join(", "))));
    }
    lines
}

fn named_reducer((name, how): &(String, Reducer)) -> String {
    format!("{}: {}", name.escape_debug(), reducer(how))
}

fn reducer(how: &Reducer) -> String {
    match how {
        Reducer::Merge(named, others) => {
            let named: String = named.iter().map(|member| named_reducer(member) + ", ").collect();
            format!("merge({named}*: {})", reducer(others))
        }
        Reducer::MinBy(key, ties) | Reducer::MaxBy(key, ties) => {
            let extreme = if let Reducer::MinBy(..) = how { "min" } else { "max" };
            let key: Vec<_> =
                key.iter().map(|part| part.to_string().escape_debug().to_string()).collect();
            format!("{extreme} by {} then {}", key.join(" and "), reducer(ties))
        }
        simple => format!("{simple:?}").to_lowercase(),
    }
}

fn reduction(reduce: &Reduce) -> String {
    let cells = reduce.cells.iter().map(named_reducer);
    let document = match reduce.document {
        DocumentReducer::None => None,
        DocumentReducer::Last => Some("the last document".to_owned()),
        DocumentReducer::Fold => {
            Some("whole documents, in order, by the schema's strategies".to_owned())
        }
    };
    format!("by key: {}", document.into_iter().chain(cells).collect::<Vec<_>>().join(", "))
}

fn describe_node(
    catalog: &Catalog,
    columns: &Columns,
    derivation: &DerivationPlan,
    id: usize,
    node: &Node,
) -> Operator {
    let spec = &catalog.pipeline.collections[derivation.id];
    let mut details =
        node.op.program().map(|program| program_lines(columns, program)).unwrap_or_default();
    let mut reads = None;
    let (operator, state) = match &node.op {
        Op::Input { collection, rows, .. } => {
            reads = Some(catalog.pipeline.collections[*collection].name.clone());
            (if *rows { "read the live rows of" } else { "read every document of" }, None)
        }
        Op::Filter(_) => ("select", None),
        Op::Map { program, .. } if program.iter().all(|query| query.outputs.is_empty()) => {
            ("check", None)
        }
        Op::Map { .. } => ("map", None),
        Op::MapOnce { .. } => ("map, once for each row", Some("each input row, with what it gave")),
        Op::MapAndReduce { reduce, .. } => {
            details.push(reduction(reduce));
            ("map, and reduce within the row", None)
        }
        Op::Concat => ("unite", None),
        Op::Reduce(reduce) => {
            details.push(reduction(reduce));

            (
                "reduce",
                Some(if cost::keeps_only_totals(reduce) || spec.kind == Kind::Log {
                    "one entry for each key"
                } else {
                    "one entry for each published row, so that a value can fall back"
                }),
            )
        }
        Op::History => ("list each commit's changes", Some("one commit's changes")),
        Op::RequireClock { .. } => ("require a clock", None),
        Op::Release { .. } => {
            ("hold until due", Some("the delayed rows, and the clock of every input"))
        }
        Op::Sequence => {
            ("order by priority and time", Some("the delayed reads that are not yet due"))
        }
        Op::Join => ("join", Some("both inputs, by key")),
        Op::AsOf { table, gather, .. } => {
            details.push(match gather {
                Gather::One => format!("the row of `{table}`, if any"),
                Gather::Totals(_) => format!("totals over the rows of `{table}`"),
                Gather::List { limit: Some(limit), .. } => {
                    format!("the first {limit} of the rows of `{table}`")
                }
                Gather::List { limit: None, .. } => {
                    format!("the rows of `{table}`, each of which every read then visits")
                }
            });
            (
                "look up as of each read",
                Some(if spec.kind == Kind::Log {
                    "the table's present rows"
                } else {
                    "one entry for each read and each write, bounded by the input"
                }),
            )
        }
        Op::Versions { table, writers } => {
            details.push(format!("to the rows of `{table}`"));
            details
                .extend(writers.iter().flat_map(|writer| program_lines(columns, &writer.program)));
            (
                "apply writes in order",
                Some(if spec.kind == Kind::Log {
                    "the table's present rows"
                } else {
                    "one entry for each write, bounded by the input"
                }),
            )
        }
        Op::Regroup(_) => ("send to the key's worker", None),
        Op::SqliteTable(_) => (
            "run on SQLite",
            Some("each input document, what it published, and the lambdas' tables"),
        ),
        Op::PythonTable => ("run in Python", Some("each input document, and what it published")),
        Op::LambdaLog if spec.python().is_some() => {
            ("run in Python", Some("the module's own, and the delayed reads"))
        }
        Op::LambdaLog => ("run on SQLite", Some("the lambdas' tables, and the delayed reads")),
        Op::Screen { .. } => ("set aside what fails", None),
        Op::Attempt => ("attempt", None),
        Op::Faults => ("count the attempt's failures", None),
        Op::Valve { .. } => ("choose by whether the attempt fails", Some("its input")),
        Op::Part(index) => {
            details.push(format!("output {}", index + 1));
            ("take", None)
        }
        Op::Provide { .. } => ("pass on to other derivations", None),
        Op::Write { .. } => ("write", None),
    };
    Operator {
        id,
        operator: operator.into(),
        inputs: node.inputs.iter().map(|input| input + 1).collect(),
        reads,
        details,
        state: state.map(str::to_owned),
    }
}
