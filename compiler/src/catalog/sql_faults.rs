//! Turns SQLite's refusal of a statement into a diagnostic, with its place and a hint.

use std::ops::Range;

use flowc_runtime::lambda::sandbox::{MAX_PREPARATION_MIB, NO_FILES, sql_error};
use rusqlite::{Connection, ErrorCode};

use crate::diagnostic::{Diagnostic, Sources, Text};
use crate::sql;

const TABLES: &str = "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')";
const COLUMNS: &str =
    "SELECT c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'";
const FUNCTIONS: &str = "SELECT name FROM pragma_function_list";
const MATHEMATICS: &[&str] =
    &["ceil", "ceiling", "exp", "floor", "ln", "log", "log10", "mod", "pow", "power", "sqrt"];

pub fn is_missing_name(error: &rusqlite::Error) -> bool {
    ["no such table", "no such column", "has no column"]
        .iter()
        .any(|words| error.to_string().contains(words))
}

pub fn sql_fault(
    error: rusqlite::Error,
    connection: &Connection,
    text: &Text,
    statement: Range<usize>,
    sources: &Sources,
) -> Diagnostic {
    let sql = &text.content[statement.clone()];
    if error.sqlite_error_code() == Some(ErrorCode::OutOfMemory) {
        let message = format!(
            "SQLite needs more than the limit of {MAX_PREPARATION_MIB} MiB to prepare this statement"
        );
        let help = "it copies a subquery's expression to each use of it, \
                    unless you write `WITH name AS MATERIALIZED (…)`";
        return Diagnostic::error(message).at(&text.locate(sources, statement)).help(help);
    }
    let offset = match &error {
        rusqlite::Error::SqlInputError { offset, .. } => usize::try_from(*offset).ok(),
        _ => None,
    };
    let message = sql_error(error).to_string();
    // Such messages end with the name, which may be qualified.
    let name = message.rsplit([' ', '.']).next().unwrap_or_default();
    let culprit = sql::tokenize(sql).find(|token| match offset {
        Some(offset) => token.range.end > offset,
        None => token.is(sql, name),
    });
    let part = culprit.map_or(0..sql.len(), |token| token.range);
    let span = text.locate(sources, statement.start + part.start..statement.start + part.end);
    let fault = Diagnostic::error(&message).at(&span);

    let listed = |query: &str| {
        let names = || connection.prepare(query)?.query_map([], |row| row.get(0))?.collect();
        let names: rusqlite::Result<Vec<String>> = names();
        names.unwrap_or_default()
    };
    let says = |words: &str| message.contains(words);
    match () {
        () if sql[part].contains(['\u{a0}', '‘', '’', '“', '”']) => {
            fault.help("this has a curly quote or a no-break space, which SQL takes for a letter")
        }
        () if says("no such table") => {
            fault.help("create it in the derivation's `migrations`").suggest(name, listed(TABLES))
        }
        () if says("no such column") && !message.contains('.') => {
            fault.help(format!("a field of the document is written `${name}`")).suggest(name, listed(COLUMNS))
        }
        () if says("no such column") || says("has no column") => fault.suggest(name, listed(COLUMNS)),
        () if says("no such function") && MATHEMATICS.contains(&&*name.to_lowercase()) => {
            fault.help("Estuary's SQLite has no math functions; `CAST(x AS INTEGER)` truncates, and `round` rounds")
        }
        () if says("no such function") => fault.suggest(name, listed(FUNCTIONS)),
        () if says("too many attached") || says("not authorized") => Diagnostic::error(NO_FILES).at(&span),
        () => fault,
    }
}
