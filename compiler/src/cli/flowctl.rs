//! What to tell a user who types one of flowctl's commands or flags.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const ON_ESTUARY: &str = "flowc has no account and works on local files, so use flowctl for that";
const NO_STATE: &str = "a preview always starts from empty tables; \
    put the documents that build the state first in the fixture";
const NO_CONNECTORS: &str =
    "flowc runs lambdas in its own process, with no connector and no Docker, so leave it out";

fn advice(word: &str) -> Option<&'static str> {
    Some(match word {
        "auth" | "alerts" | "draft" | "logs" | "raw" | "--profile" => ON_ESTUARY,
        "catalog" => {
            "fetch specs with `flowctl catalog pull-specs`, and test them with `flowc test`"
        }
        "collections" => {
            "save documents with `flowctl collections read`, and give them to flowc with --input"
        }
        "publish" => {
            "publish with `flowctl catalog publish`; `flowc build` makes a binary that you run yourself"
        }
        "--sessions" | "--initial-state" => NO_STATE,
        "--output-state" => "to see a table, have a lambda select from it",
        "--timeout" => "a run ends when its input does",
        "--delay" => {
            r#"transactions end at a fixture's {"commit": true} lines, or by --commit-every"#
        }
        "--shards" => {
            "the result is always that of one shard, and `flowc check` warns where several would differ"
        }
        "--network" | "--output-apply" | "--log-json" | "--debug-port" => NO_CONNECTORS,
        _ => return None,
    })
}

/// The error as it is, unless flowctl would have taken what was typed.
pub fn explained(error: clap::Error) -> clap::Error {
    let typed = match error.kind() {
        ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand),
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        _ => None,
    };
    let Some(ContextValue::String(word)) = typed else { return error };
    let Some(advice) = advice(word) else { return error };
    clap::Error::raw(
        error.kind(),
        format!("flowc does not have flowctl's `{word}`\n  help: {advice}\n"),
    )
}
