//! Asks SQLite about a lambda: whether it is valid, its parameters and columns, and what it touches.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use flowc_runtime::lambda::migrate;
use flowc_runtime::lambda::sandbox::{self, Budget, open_database};
use flowc_runtime::run::mutex::lock;
use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};

use super::sql_faults::{is_missing_name, sql_fault};
use super::tables::Table;
use crate::catalog::decimals;
use crate::diagnostic::{Diagnostic, Report, Span, Text};
use crate::sql::{self, Token, TokenKind};

#[derive(Default)]
pub struct Lambda {
    pub statements: Vec<Statement>,
    /// The parameters of the statements that SQLite refused.
    pub unprepared: Vec<(String, Span)>,
}

pub struct Statement {
    pub sql: String,
    pub span: Span,
    /// The parameters as they are spelled, in SQLite's numbering, each with the span of its first
    /// use.
    pub parameters: Vec<(String, Span)>,
    /// Parameters that are compared with a number.
    pub compared: Vec<(String, Span)>,
    /// Parameters that are only ever given to decimal functions.
    pub decimals: BTreeSet<String>,
    pub columns: Vec<String>,
    pub access: Access,
    /// True if the statement changes the database.
    pub writes: bool,
    /// True if the statement uses `random()` or the current time.
    pub volatile: bool,
}

/// What SQLite's authorizer saw while preparing a statement, its triggers and views included.
#[derive(Clone, Default)]
pub struct Access {
    pub reads: BTreeSet<String>,
    pub writes: BTreeSet<String>,
    pub inserts: BTreeSet<String>,
    /// The statement's first action, such as a pragma, that can change the results of other
    /// statements.
    pub setting: Option<String>,
}

pub const VOLATILE: &str = "this gives a different value each time it runs";

/// Pragmas that affect only storage, or only features whose tables are never lowered.
const HARMLESS_PRAGMAS: [&str; 13] = [
    "application_id",
    "auto_vacuum",
    "busy_timeout",
    "cache_size",
    "foreign_keys",
    "journal_mode",
    "locking_mode",
    "mmap_size",
    "page_size",
    "recursive_triggers",
    "secure_delete",
    "synchronous",
    "user_version",
];

pub struct Database {
    pub tables: Vec<Table>,
    /// The first thing that the migrations changed besides tables, such as a pragma.
    pub setting: Option<String>,
    connection: Connection,
    seen: Arc<Mutex<Access>>,
    /// A default, a view or a trigger uses `random()` or the current time.
    volatile: bool,
    /// False if a migration failed. A missing table or column is then not reported again.
    is_migrated: bool,
}

/// Splits `text` into statements. After a fault, returns those that can still be checked.
fn split(text: &Text, report: &mut Report) -> Vec<std::ops::Range<usize>> {
    if let Some(at) = text.content.find('\0') {
        report.add(
            Diagnostic::error("SQL cannot hold a NUL character")
                .at(&text.locate(&report.sources, at..at + 1)),
        );
        return Vec::new();
    }
    sql::split(&text.content).unwrap_or_else(|rest| {
        report.add(
            Diagnostic::error("SQL must end with `;`")
                .at(&text.locate(&report.sources, rest))
                .help("as in Estuary, nothing may follow the last `;`, not even a comment"),
        );
        let ended = sql::split(&format!("{}\n;", text.content)).unwrap_or_default();
        ended.into_iter().map(|range| range.start..range.end.min(text.content.len())).collect()
    })
}

impl Database {
    /// Runs the migrations. `are_all` is false if one of them could not be read.
    pub fn migrate(
        migrations: &[Text],
        are_all: bool,
        report: &mut Report,
    ) -> Result<Database, Diagnostic> {
        let mut connection = open_database()?;
        let (budget, mut is_migrated) = (Budget::watch(&mut connection)?, are_all);
        let seen = Arc::<Mutex<Access>>::default();
        let recorded = seen.clone();
        let record = move |context: AuthContext| {
            record(&context.action, &mut lock(&recorded));
            sandbox::authorize(&context.action)
        };
        connection.authorizer(Some(record)).map_err(Diagnostic::error)?;
        for text in migrations {
            for range in split(text, report) {
                budget.renew();
                let Err(error) = migrate(&connection, &text.content[range.clone()]) else {
                    continue;
                };
                if let Some(overrun) = budget.overrun() {
                    return Err(Diagnostic::from(overrun).at(&text.locate(&report.sources, range)));
                } else if std::mem::take(&mut is_migrated) || !is_missing_name(&error) {
                    report.add(sql_fault(error, &connection, text, range, &report.sources));
                }
            }
        }
        connection.progress_handler(0, None::<fn() -> bool>).map_err(Diagnostic::error)?;
        if let Some(last) = migrations.last().filter(|_| !connection.is_autocommit()) {
            return Err(Diagnostic::error("the migrations leave a transaction open")
                .at(&last.span)
                .help("end it with `COMMIT;`"));
        }
        let setting = lock(&seen).setting.take();
        let volatile = migrations.iter().any(|text| {
            volatile_token(&text.content, &sql::tokenize(&text.content).collect::<Vec<_>>())
                .is_some()
        });
        let tables = super::tables::tables(&connection, volatile).map_err(Diagnostic::error)?;
        let recorded = seen.clone();
        connection
            .authorizer(Some(move |context: AuthContext| {
                authorize(&context.action, &mut lock(&recorded))
            }))
            .map_err(Diagnostic::error)?;
        Ok(Database { tables, setting, connection, seen, volatile, is_migrated })
    }

    pub fn prepare(&mut self, text: Text, report: &mut Report) -> Lambda {
        let mut lambda = Lambda::default();
        for range in split(&text, report) {
            match self.statement(&text, range.clone(), report) {
                Ok(statement) => lambda.statements.push(statement),
                Err(fault) => {
                    fault.into_iter().for_each(|fault| report.add(fault));
                    let sql = &text.content[range.clone()];
                    let named =
                        sql::tokenize(sql).filter(|token| token.kind == TokenKind::Parameter);
                    let mut met = BTreeSet::new();
                    let named = named.filter(|token| {
                        let name = &sql[token.range.clone()];
                        name.starts_with('$') && met.insert(name)
                    });
                    lambda.unprepared.extend(named.map(|Token { range: at, .. }| {
                        (
                            sql[at.clone()].to_owned(),
                            text.locate(
                                &report.sources,
                                range.start + at.start..range.start + at.end,
                            ),
                        )
                    }));
                }
            }
        }
        lambda
    }

    /// Fails without a diagnostic if the fault follows from a migration's.
    fn statement(
        &self,
        text: &Text,
        range: std::ops::Range<usize>,
        report: &mut Report,
    ) -> Result<Statement, Option<Diagnostic>> {
        let sql = &text.content[range.clone()];
        *lock(&self.seen) = Access::default();
        let prepared = sandbox::prepare_within_limit(&self.connection, sql).map_err(|error| {
            let is_news = self.is_migrated || !is_missing_name(&error);
            is_news
                .then(|| sql_fault(error, &self.connection, text, range.clone(), &report.sources))
        })?;
        let access = lock(&self.seen).clone();

        let tokens: Vec<_> = sql::tokenize(sql).collect();
        let locate = |token: &Token| {
            text.locate(
                &report.sources,
                range.start + token.range.start..range.start + token.range.end,
            )
        };
        // VACUUM attaches a database only when it runs, so the authorizer has not seen that.
        if let Some(vacuum) = tokens.first().filter(|first| first.is(sql, "VACUUM")) {
            return Err(Some(Diagnostic::error(sandbox::NO_FILES).at(&locate(vacuum))));
        }
        let spelling = |token: &Token| &sql[token.range.clone()];
        let (mut parameters, mut met) = (Vec::<(String, Span)>::new(), BTreeSet::new());
        for token in tokens.iter().filter(|token| token.kind == TokenKind::Parameter) {
            if spelling(token).starts_with('?') {
                let unnamed = Diagnostic::error("a parameter must name a field").at(&locate(token));
                return Err(Some(unnamed.help("write it as `$field`")));
            }
            if met.insert(spelling(token)) {
                parameters.push((spelling(token).to_owned(), locate(token)));
            }
        }
        // SQLite numbers them in the order that it parses them.
        parameters.sort_by_cached_key(|(name, _)| prepared.parameter_index(name).ok());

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
        let is_decimal = |[name, next]: &&[Token; 2]| {
            decimals::is_decimal_function(sql, name) && next.is(sql, "(")
        };
        let decimal_call =
            tokens.array_windows().find(is_decimal).map(|[name, _]| (spelling(name), locate(name)));
        if let Some(span) = &volatile {
            let help = "a row keeps its value until it changes, but a replay will differ, and `verify` cannot compare it";
            report.add(Diagnostic::warning(VOLATILE).at(span).help(help));
        }
        if let Some((name, span)) = decimal_call {
            let warning = Diagnostic::warning(format!("Estuary's SQLite may not have `{name}`"));
            report.add(
                warning
                    .at(&span)
                    .help("flowc has it; to keep flow.yaml portable, call it from a view"),
            );
        }
        let uses = || {
            tokens
                .iter()
                .zip(decimals::decimal_arguments(sql, &tokens))
                .filter(|(token, _)| token.kind == TokenKind::Parameter)
        };
        let others: BTreeSet<_> = uses()
            .filter(|(_, is_decimal)| !is_decimal)
            .map(|(token, _)| spelling(token))
            .collect();
        let decimals = met.difference(&others).map(|name| (*name).to_owned()).collect();
        let columns = prepared.column_names().map(str::to_owned).collect();
        Ok(Statement {
            sql: sql.to_owned(),
            span,
            parameters,
            compared,
            decimals,
            columns,
            writes: !prepared.readonly() || !access.writes.is_empty() || access.setting.is_some(),
            access,
            volatile: volatile.is_some(),
        })
    }
}

fn authorize(action: &AuthAction, access: &mut Access) -> Authorization {
    record(action, access);
    if matches!(action, AuthAction::Transaction { .. }) {
        Authorization::Deny
    } else {
        sandbox::authorize(action)
    }
}

fn record(action: &AuthAction, access: &mut Access) {
    match *action {
        AuthAction::Read { table_name, .. } => drop(access.reads.insert(table_name.to_lowercase())),
        // The first use of a table-valued function shows as a write to the schema.
        AuthAction::Insert { table_name }
        | AuthAction::Update { table_name, .. }
        | AuthAction::Delete { table_name }
            if table_name != "sqlite_master" =>
        {
            access.writes.insert(table_name.to_lowercase());
            access.inserts.extend(
                matches!(action, AuthAction::Insert { .. }).then(|| table_name.to_lowercase()),
            );
        }
        AuthAction::Pragma { pragma_name, .. }
            if !HARMLESS_PRAGMAS.contains(&&*pragma_name.to_ascii_lowercase()) =>
        {
            access.setting.get_or_insert_with(|| format!("PRAGMA {pragma_name}"));
        }
        // Statistics change SQLite's plans, and with them the order of rows.
        AuthAction::Analyze { .. } | AuthAction::CreateTable { table_name: "sqlite_stat1" } => {
            access.setting.get_or_insert_with(|| "ANALYZE".into());
        }
        _ => {}
    }
}

/// The first sign that `sql` uses `random()` or the current time.
pub fn volatile_token<'t>(sql: &str, tokens: &'t [Token]) -> Option<&'t Token> {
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
