//! Warns of a derivation in which one change costs more as its group grows.

use crate::catalog::Catalog;
use crate::diagnostic::Diagnostic;
use crate::plan::cost::{self, Cost};
use crate::plan::{DerivationPlan, Op};

pub fn find(catalog: &Catalog, derivation: &DerivationPlan) -> Option<Diagnostic> {
    let collection = &catalog.pipeline.collections[derivation.id];
    let costs =
        derivation.nodes.iter().map(|node| (node, cost::of_operator(collection, &node.op).1));
    let (node, cost) =
        costs.filter(|(_, cost)| *cost >= Cost::Group).max_by_key(|(_, cost)| *cost)?;
    let fallback = derivation.findings.fallback.as_ref();
    let help = match (&node.op, fallback) {
        (Op::AsOf { table, .. }, _) => {
            format!(
                "each read visits the rows of `{table}` that it finds; \
                 counts, sums, extremes and ORDER BY with LIMIT do not"
            )
        }
        (Op::Reduce(_), _) => "a row that changes has its key's documents reduced again; \
            sum, minimize, maximize and merge of named columns do not need that"
            .into(),
        (_, Some(why)) if collection.view().is_some() => {
            format!("SQLite runs the whole query again, because {}", why.reason)
        }
        (_, Some(why)) => format!("SQLite replays those rows, because {}", why.reason),
        _ => "the module keeps state; `history` in flowc.toml has it read changes instead".into(),
    };
    let statement = node
        .statement
        .or(fallback.and_then(|why| why.at).filter(|_| matches!(node.op, Op::SqliteTable(_))));
    let span = statement.map_or(&catalog.collections[derivation.id].definition.span, |at| {
        &catalog.statement(derivation.id, at).span
    });
    Some(
        Diagnostic::warning(format!("in `{}`, one change costs {}", collection.name, cost.words()))
            .at(span)
            .help(help),
    )
}
