//! Each operator in words.

use flowc_runtime::spec::Kind;
use flowc_runtime::spec::dataflow::{Cut, DocumentReducer, Merge, Reduce, View};
use flowc_runtime::spec::module::Language;

use super::Operator;
use crate::catalog::Catalog;
use crate::ir::show_reducer;
use crate::plan::{DerivationPlan, Emits, Gather, Node, Op, Plan, SourcePlan, cost};

/// Names the operator of differential-dataflow or timely that does the work. A description in place
/// of a name means one of flowc's own.
fn underlying(op: &Op) -> Option<&'static str> {
    Some(match op {
        Op::Get { .. } | Op::Part(_) | Op::Attempt | Op::Export(_) => return None,
        Op::Filter(_) | Op::RequireClock { .. } | Op::Screen(_) => "filter",
        Op::FlatMap { .. } | Op::MapAndReduce { .. } => "flat_map",
        Op::Concat => "concatenate",
        Op::Exchange => "exchange",
        Op::Arrange => "arrange",
        Op::Join(_) => "join",
        Op::Iterate { .. } => "iterate",
        Op::Reduce(_)
        | Op::LeftJoin(_)
        | Op::RangeJoin(_)
        | Op::TopK(_)
        | Op::Window { .. }
        | Op::AsOf { .. }
        | Op::Versions { .. }
        | Op::SqliteTable(_) => "operator over traces",
        Op::Write { .. } => "sink",
        _ => "operator",
    })
}

pub fn reader(source: &SourcePlan) -> Operator {
    let members = source.fields.iter().map(|field| {
        let name = source.members[field.member].escape_debug();
        if field.coercion.is_some() { format!("{name} decoded") } else { name.to_string() }
    });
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
        kind: "source",
        dataflow: Some("input"),
        shared_with: Vec::new(),
        measured: None,
        inputs: Vec::new(),
        reads: None,
        details: carried.into_iter().chain(updates.map(str::to_owned)).collect(),
        state: updates.map(|_| "one row for each live key".into()),
    }
}

fn reduction(reduce: &Reduce) -> String {
    let slots = reduce
        .slots
        .iter()
        .map(|(name, how)| format!("{}: {}", name.escape_debug(), show_reducer(how)));
    let document = match reduce.document {
        DocumentReducer::None => None,
        DocumentReducer::Last => Some("the last document".to_owned()),
        DocumentReducer::Fold => {
            Some("whole documents, in order, by the schema's strategies".to_owned())
        }
    };
    format!("by key: {}", document.into_iter().chain(slots).collect::<Vec<_>>().join(", "))
}

pub fn describe(
    catalog: &Catalog,
    plan: &Plan,
    derivation: &DerivationPlan,
    id: usize,
    node: &Node,
) -> Operator {
    let spec = &catalog.pipeline.collections[derivation.id];
    let programs = node.op.programs().into_iter();
    let mut details: Vec<_> =
        programs.flat_map(|program| plan.columns.show_queries(&program.queries)).collect();
    let mut reads = None;
    let (operator, state) = match &node.op {
        Op::Get { collection, view } => {
            reads = Some(catalog.pipeline.collections[*collection].name.clone());
            (
                if *view == View::Rows {
                    "read the live rows of"
                } else {
                    "read every document of"
                },
                None,
            )
        }
        Op::Filter(_) => ("select", None),
        Op::FlatMap { program, .. } if program.emits == Emits::Nothing => ("check", None),
        Op::FlatMap { .. } => ("map", None),
        Op::MapOnce(_) => ("map, once for each row", Some("each input row, with what it gave")),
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
                } else if spec.view().is_some() {
                    "the values of each key, so that one can fall back"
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
        Op::Sequence(_) => {
            ("order by priority and time", Some("the delayed reads that are not yet due"))
        }
        Op::Arrange => ("arrange", Some("its input, by key")),
        Op::Join(_) => ("join", None),
        Op::LeftJoin(_) => ("left join", Some("both inputs, by key")),
        Op::RangeJoin(_) => ("join by range", Some("both inputs, in order")),
        Op::TopK(cut) => {
            details.push(match cut {
                Cut::Take(count) => format!("the first {count} of each key"),
                Cut::Skip(count) => format!("all but the first {count} of each key"),
            });
            ("top k", Some("its input, in order"))
        }
        Op::Window { shown, .. } => {
            details.splice(0..0, shown.iter().cloned());
            ("window", Some("its input, in order, with each row's results"))
        }
        Op::Iterate { .. } => {
            ("recurse", Some("its inputs and its rows, in memory and in no checkpoint"))
        }
        Op::Unit => ("start from one row", None),
        Op::AsOf { table, gather, .. } => {
            details.insert(
                0,
                match gather {
                    Gather::One => format!("the row of `{table}`, if any"),
                    Gather::Totals(_) => format!("totals over the rows of `{table}`"),
                    Gather::List(Some(limit)) => {
                        format!("the first {limit} of the rows of `{table}`")
                    }
                    Gather::List(None) => {
                        format!("the rows of `{table}`, each of which every read then visits")
                    }
                },
            );
            (
                "look up as of each read",
                Some(if spec.kind == Kind::Log {
                    "the table's present rows"
                } else {
                    "one entry for each read and each write, bounded by the input"
                }),
            )
        }
        Op::Versions { table, .. } => {
            details.insert(0, format!("to the rows of `{table}`"));

            (
                "apply writes in order",
                Some(if spec.kind == Kind::Log {
                    "the table's present rows"
                } else {
                    "one entry for each write, bounded by the input"
                }),
            )
        }
        Op::Exchange => ("send to the key's worker", None),
        Op::SqliteTable(_) => (
            "run on SQLite",
            Some("each input document, what it published, and the lambdas' tables"),
        ),
        Op::ModuleTable(language) => {
            (run_in(*language), Some("each input document, and what it published"))
        }
        Op::LambdaLog if let Some(module) = spec.module() => {
            (run_in(module.language), Some("the module's own, and the delayed reads"))
        }
        Op::LambdaLog => ("run on SQLite", Some("the lambdas' tables, and the delayed reads")),
        Op::Screen(_) => ("set aside what fails", None),
        Op::Attempt => ("attempt", None),
        Op::FaultsOf => ("count the attempt's failures", None),
        Op::Valve { .. } => ("choose by whether the attempt fails", Some("its input")),
        Op::Part(index) => {
            details.push(format!("output {}", index + 1));
            ("take", None)
        }
        Op::Export(_) => ("pass on to other derivations", None),
        Op::Write { .. } => ("write", None),
    };
    let shares = |other: &&DerivationPlan| {
        other.id != derivation.id && other.nodes.iter().any(|its| its.shared == node.shared)
    };
    let sharers = plan.derivations.iter().filter(|_| node.shared.is_some()).filter(shares);
    Operator {
        id,
        operator: operator.into(),
        kind: node.op.kind(),
        dataflow: underlying(&node.op),
        shared_with: sharers
            .map(|other| catalog.pipeline.collections[other.id].name.clone())
            .collect(),
        measured: None,
        inputs: node.inputs.iter().map(|input| input + 1).collect(),
        reads,
        details,
        state: state.map(str::to_owned),
    }
}

fn run_in(language: Language) -> &'static str {
    match language {
        Language::Python => "run in Python",
        Language::TypeScript => "run in TypeScript",
    }
}
