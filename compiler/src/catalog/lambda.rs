//! Asks SQLite about a lambda: whether it is valid, its parameters and columns, and what it touches.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use flowc_runtime::lambda::{migrate, open_database, sql_error};
use flowc_runtime::output::lock;
use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};

use super::tables::Table;
use crate::diagnostic::{Diagnostic, Report, Sources, Span, Text};
use crate::sql::{self, Token, TokenKind};

#[derive(Default)]
pub struct Lambda {
    pub statements: Vec<Statement>,
}

pub struct Statement {
    pub sql: String,
    pub span: Span,
    /// As they are spelled, in SQLite's numbering, each with its first use.
    pub parameters: Vec<(String, Span)>,
    /// Parameters that are compared with a number.
    pub compared: Vec<(String, Span)>,
    pub columns: Vec<String>,
    pub access: Access,
    /// It changes the database.
    pub writes: bool,
    /// It uses `random()` or the current time.
    pub volatile: bool,
}

/// What SQLite's authorizer saw while preparing a statement, its triggers and views included.
#[derive(Clone, Default)]
pub struct Access {
    pub reads: BTreeSet<String>,
    pub writes: BTreeSet<String>,
}

pub struct Database {
    pub tables: Vec<Table>,
    connection: Connection,
    seen: Arc<Mutex<Access>>,
    /// A default, a view or a trigger uses `random()` or the current time.
    volatile: bool,
}

fn invalid_sql(
    error: rusqlite::Error,
    text: &Text,
    statement: std::ops::Range<usize>,
    sources: &Sources,
) -> Diagnostic {
    let part = match &error {
        rusqlite::Error::SqlInputError { offset, .. }
            if let Ok(offset) = usize::try_from(*offset) =>
        {
            let start = text.content.floor_char_boundary(statement.start + offset);
            start
                ..start
                    + sql::tokenize(&text.content[start..])
                        .next()
                        .map_or(1, |token| token.range.end)
        }
        _ => statement,
    };
    let denied =
        error.sqlite_error_code() == Some(rusqlite::ErrorCode::AuthorizationForStatementDenied);
    let message = if denied {
        "a lambda cannot attach a database or end its transaction".to_owned()
    } else {
        sql_error(error).to_string()
    };
    Diagnostic::error(message).at(&text.locate(sources, part))
}

fn split(text: &Text, sources: &Sources) -> Result<Vec<std::ops::Range<usize>>, Diagnostic> {
    if let Some(at) = text.content.find('\0') {
        return Err(Diagnostic::error("SQL cannot hold a NUL character")
            .at(&text.locate(sources, at..at + 1)));
    }
    sql::split(&text.content).map_err(|rest| {
        Diagnostic::error("SQL must end with `;`")
            .at(&text.locate(sources, rest))
            .help("as in Estuary, nothing may follow the last `;`, not even a comment")
    })
}

impl Database {
    pub fn migrate(migrations: &[Text], sources: &Sources) -> Result<Database, Diagnostic> {
        let mut connection = open_database().map_err(Diagnostic::error)?;
        for text in migrations {
            for range in split(text, sources)? {
                migrate(&connection, &text.content[range.clone()])
                    .map_err(|error| invalid_sql(error, text, range, sources))?;
            }
        }
        let tables = super::tables::tables(&connection).map_err(Diagnostic::error)?;
        let seen = Arc::<Mutex<Access>>::default();
        let recorded = seen.clone();
        connection
            .authorizer(Some(move |context: AuthContext| authorize(&context, &mut lock(&recorded))))
            .map_err(Diagnostic::error)?;
        let volatile = migrations.iter().any(|text| {
            volatile_token(&text.content, &sql::tokenize(&text.content).collect::<Vec<_>>())
                .is_some()
        });
        Ok(Database { tables, connection, seen, volatile })
    }

    pub fn prepare(&mut self, text: Text, report: &mut Report) -> Lambda {
        let ranges = split(&text, &report.sources);
        let statements = report.ok(ranges).unwrap_or_default().into_iter().filter_map(|range| {
            let statement = self.statement(&text, range, report);
            report.ok(statement)
        });
        Lambda { statements: statements.collect() }
    }

    fn statement(
        &self,
        text: &Text,
        range: std::ops::Range<usize>,
        report: &mut Report,
    ) -> Result<Statement, Diagnostic> {
        let sql = &text.content[range.clone()];
        *lock(&self.seen) = Access::default();
        let prepared = self
            .connection
            .prepare(sql)
            .map_err(|error| invalid_sql(error, text, range.clone(), &report.sources))?;
        let access = lock(&self.seen).clone();

        let tokens: Vec<_> = sql::tokenize(sql).collect();
        let locate = |token: &Token| {
            text.locate(
                &report.sources,
                range.start + token.range.start..range.start + token.range.end,
            )
        };
        let spelling = |token: &Token| &sql[token.range.clone()];
        let mut parameters: Vec<(String, Span)> = Vec::new();
        for token in tokens.iter().filter(|token| token.kind == TokenKind::Parameter) {
            if spelling(token).starts_with('?') {
                return Err(Diagnostic::error("a parameter must name a field")
                    .at(&locate(token))
                    .help("write it as `$field`"));
            }
            if parameters.iter().all(|(known, _)| known != spelling(token)) {
                parameters.push((spelling(token).to_owned(), locate(token)));
            }
        }
        // SQLite numbers them in the order that it parses them.
        parameters.sort_by_key(|(name, _)| prepared.parameter_index(name).ok());

        let is_comparison = |token: &Token| {
            matches!(spelling(token), "=" | "==" | "!=" | "<>" | "<" | "<=" | ">" | ">=")
                || token.is(sql, "BETWEEN")
        };
        let compared = tokens.array_windows().filter_map(|[left, operator, right]| {
            match (left.kind, right.kind) {
                (TokenKind::Parameter, TokenKind::Number) if is_comparison(operator) => Some(left),
                (TokenKind::Number, TokenKind::Parameter) if is_comparison(operator) => Some(right),
                _ => None,
            }
        });
        let compared = compared.map(|token| (spelling(token).to_owned(), locate(token))).collect();

        let span = text.locate(&report.sources, range.clone());
        let touches_tables = !access.writes.is_empty()
            || access.reads.iter().any(|table| !table.starts_with("json"));
        let volatile = volatile_token(sql, &tokens)
            .map(locate)
            .or_else(|| (self.volatile && touches_tables).then(|| span.clone()));
        if let Some(span) = &volatile {
            report.add(
                Diagnostic::warning("this gives a different value each time it runs")
                    .at(span)
                    .help("a row keeps its value until it changes, but a replay will differ, and `verify` cannot compare it"),
            );
        }
        let columns = prepared.column_names().map(str::to_owned).collect();
        Ok(Statement {
            sql: sql.to_owned(),
            span,
            parameters,
            compared,
            columns,
            writes: !prepared.readonly() || !access.writes.is_empty(),
            access,
            volatile: volatile.is_some(),
        })
    }
}

fn authorize(context: &AuthContext, access: &mut Access) -> Authorization {
    match context.action {
        AuthAction::Attach { .. } | AuthAction::Detach { .. } | AuthAction::Transaction { .. } => {
            return Authorization::Deny;
        }
        AuthAction::Read { table_name, .. } => access.reads.insert(table_name.to_lowercase()),
        AuthAction::Insert { table_name }
        | AuthAction::Update { table_name, .. }
        | AuthAction::Delete { table_name } => {
            // The first use of a table-valued function shows as a write to the schema.
            table_name != "sqlite_master" && access.writes.insert(table_name.to_lowercase())
        }

        _ => false,
    };
    Authorization::Allow
}

/// The first sign that `sql` uses `random()` or the current time.
fn volatile_token<'t>(sql: &str, tokens: &'t [Token]) -> Option<&'t Token> {
    let text = |index: usize| tokens.get(index).map_or("", |token| &sql[token.range.clone()]);
    let mut open_calls = Vec::new();
    (0..tokens.len()).find_map(|at| {
        let word = text(at).to_lowercase();
        let called = text(at + 1) == "(";
        match word.as_str() {
            "(" => open_calls.push(text(at.wrapping_sub(1)).to_lowercase()),
            ")" => drop(open_calls.pop()),
            _ => {}
        }
        let volatile = match word.as_str() {
            "current_date" | "current_time" | "current_timestamp" => true,
            "random" | "randomblob" => called,
            "'now'" => open_calls.iter().any(|call| sql::time_argument(call).is_some()),
            _ => {
                called
                    && sql::time_argument(&word).is_some_and(|time| {
                        let argument = text(at + 2 + 2 * time);
                        text(at + 2 + time) == ")" || argument.to_lowercase().starts_with("'subsec")
                    })
            }
        };
        volatile.then_some(&tokens[at])
    })
}
