//! Asks SQLite about a view's query: whether it is valid, what it reads and what it returns.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use flowc_runtime::json::Pointer;
use flowc_runtime::lambda::sandbox::{self, sql_error};
use flowc_runtime::lambda::view::open_database;
use flowc_runtime::run::mutex::lock;
use flowc_runtime::spec::{Coercion, Parameter};
use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext};

use super::inputs::Input;
use super::{Defined, Definer};
use crate::catalog::decimals;
use crate::catalog::lambda::{VOLATILE, volatile_token};
use crate::catalog::sql_faults::sql_fault;
use crate::diagnostic::{Diagnostic, Span, Text};
use crate::sql::{self, Token, TokenKind};

/// The tokens of a query.
pub struct Words {
    pub text: Text,
    tokens: Vec<Token>,
    decimal_arguments: Vec<bool>,
}

impl Words {
    pub fn mention(&self, name: &str) -> Option<&Token> {
        self.tokens.iter().find(|token| token.names(&self.text.content, name))
    }

    /// Each use of `name`, with whether that is as an argument of a decimal function.
    pub fn decimal_uses(&self, name: &str) -> impl Iterator<Item = (&Token, bool)> {
        let is_alias = |at: usize| at > 0 && self.tokens[at - 1].is(&self.text.content, "AS");
        let places = (0..self.tokens.len())
            .filter(move |at| self.tokens[*at].names(&self.text.content, name) && !is_alias(*at));
        places.map(|at| (&self.tokens[at], self.decimal_arguments[at]))
    }

    /// Whether the query has a `*` or a NATURAL join.
    pub fn take_all_columns(&self) -> bool {
        let sql = &self.text.content;
        let is_wildcard = |[before, star]: &[Token; 2]| {
            star.is(sql, "*")
                && ["SELECT", "DISTINCT", "ALL", ",", "."].iter().any(|word| before.is(sql, word))
        };
        self.mention("NATURAL").is_some() || self.tokens.array_windows().any(is_wildcard)
    }
}

pub struct Prepared {
    pub words: Words,
    pub inputs: Vec<Input>,
    /// For each column of each input, how it is bound if the query reads it.
    pub parameters: Vec<Vec<Option<Parameter>>>,
    /// Each result column's name, and the table and the column that it is, if SQLite knows.
    pub columns: Vec<(String, Option<(String, String)>)>,
    pub is_volatile: bool,
}

/// The table and the name of each column that SQLite's authorizer saw the query read.
type Reads = Arc<Mutex<BTreeSet<(String, String)>>>;

fn database(inputs: &[Input], reads: &Reads) -> Result<Connection, Diagnostic> {
    let (mut connection, reads) = (open_database()?, reads.clone());
    inputs.iter().try_for_each(|input| {
        connection
            .execute_batch(&input.create())
            .map_err(|error| Diagnostic::from(sql_error(error)).at(&input.span))
    })?;
    let record = move |context: AuthContext| {
        if let AuthAction::Read { table_name, column_name } = context.action {
            lock(&reads).insert((table_name.to_owned(), column_name.to_owned()));
        }
        sandbox::authorize(&context.action)
    };
    connection.authorizer(Some(record)).map_err(Diagnostic::error)?;
    Ok(connection)
}

/// The column that SQLite says is missing, and whether the query says which table it is of.
fn missing_column(message: &str) -> Option<(&str, bool)> {
    if let Some(rest) = message.strip_prefix("cannot join using column ") {
        return Some((rest.split_once(" - ")?.0, true));
    }
    let name = message.strip_prefix("no such column: ")?;
    Some(match name.strip_prefix('"').and_then(|quoted| quoted.rsplit_once("\" - ")) {
        Some((quoted, _)) => (quoted, false),
        None => name.split_once('.').map_or((name, false), |(_, column)| (column, true)),
    })
}

impl Definer<'_> {
    /// The first of `names` in the query, or else its start.
    pub(super) fn place_of(&self, words: &Words, names: &[&str]) -> Span {
        let token = names.iter().find_map(|name| words.mention(name)).or(words.tokens.first());
        token.map_or(words.text.span.clone(), |token| {
            words.text.locate(&self.report.sources, token.range.clone())
        })
    }

    fn check_form(&self, words: &Words) -> Result<(), Diagnostic> {
        let (sql, tokens) = (&words.text.content, &words.tokens);
        let fault = |message: &str, range| {
            Diagnostic::error(message).at(&words.text.locate(&self.report.sources, range))
        };
        let mut later = tokens
            .iter()
            .skip_while(|token| !token.is(sql, ";"))
            .filter(|token| !token.is(sql, ";"));
        if let Some(at) = sql.find('\0') {
            Err(fault("SQL cannot hold a NUL character", at..at + 1))
        } else if let Some(second) = later.next() {
            Err(fault("a view has only one statement", second.range.clone())
                .help("name its parts in a WITH, or make them views of their own"))
        } else if let Some(parameter) =
            tokens.iter().find(|token| token.kind == TokenKind::Parameter)
        {
            Err(fault("a view has no parameters", parameter.range.clone())
                .help("a field is a column of its collection: leave out the `$`"))
        } else if !tokens.first().is_some_and(|first| {
            ["SELECT", "VALUES", "WITH"].iter().any(|word| first.is(sql, word))
        }) {
            Err(not_a_query().at(&self.place_of(words, &[])))
        } else {
            Ok(())
        }
    }

    /// Prepares the query. Each time SQLite reports a missing table, adds one for that collection
    /// and tries again.
    pub(super) fn prepare(&mut self, text: Text) -> Defined<Prepared> {
        let tokens: Vec<_> = sql::tokenize(&text.content).collect();
        let words = Words {
            decimal_arguments: decimals::decimal_arguments(&text.content, &tokens),
            tokens,
            text,
        };
        self.check_form(&words)?;
        let (sql, mut inputs) = (&words.text.content, Vec::new());
        loop {
            let reads = Reads::default();
            let connection = database(&inputs, &reads)?;
            let error = match sandbox::prepare_within_limit(&connection, sql) {
                Ok(statement) if !statement.readonly() => {
                    return Err(Some(not_a_query().at(&self.place_of(&words, &[]))));
                }
                Ok(statement) => {
                    let described = statement.columns_with_metadata().map(|column| {
                        let origin = column.table_name().zip(column.origin_name());
                        (
                            column.name().to_owned(),
                            origin.map(|(table, own)| (table.to_owned(), own.to_owned())),
                        )
                    });
                    let (columns, parameters) =
                        (described.collect(), self.parameters(&words, &inputs, &lock(&reads))?);
                    return Ok(Prepared {
                        is_volatile: self.warn_if_volatile(&words),
                        words,
                        inputs,
                        parameters,
                        columns,
                    });
                }
                Err(error) => error,
            };
            let fault =
                sql_fault(error, &connection, &words.text, 0..sql.len(), &self.report.sources);
            if let Some(name) = fault.message.strip_prefix("no such table: ") {
                let span = self.place_of(&words, &[name]);
                let id = self.resolve(name, &span)?;
                inputs.push(Input::new(
                    self.catalog,
                    id,
                    self.catalog.will_be_table(id, self.settings),
                    span,
                    &words,
                ));
            } else {
                self.add_column(&words, &mut inputs, fault)?;
            }
        }
    }

    /// If `fault` reports a missing column, adds that column to the inputs with open schemas that
    /// the query could mean.
    fn add_column(
        &self,
        words: &Words,
        inputs: &mut [Input],
        fault: Diagnostic,
    ) -> Result<(), Diagnostic> {
        let Some((name, is_qualified)) = missing_column(&fault.message) else { return Err(fault) };
        let lacks = |input: &Input| {
            input.is_open && !input.columns.iter().any(|own| own.name.eq_ignore_ascii_case(name))
        };
        let lacking: Vec<_> = (0..inputs.len()).filter(|at| lacks(&inputs[*at])).collect();
        if lacking.len() > 1 && !is_qualified {
            return Err(fault.clone().help(format!(
                "no schema declares it, so say which table it is of, as in `t.{name}`"
            )));
        }
        for at in lacking {
            inputs[at].add(self.catalog, name, Pointer::of(&[name]), words);
            let error = sandbox::prepare_within_limit(
                &database(inputs, &Reads::default())?,
                &words.text.content,
            )
            .err();
            if fault.message.contains("using")
                || error.is_none_or(|error| sql_error(error).to_string() != fault.message)
            {
                return Ok(());
            }
            inputs[at].columns.pop();
        }
        let known = inputs.iter().flat_map(|input| &input.columns).map(|column| &column.name);
        let help = "a collection's columns are the top-level fields of its schema, and its named projections";
        Err(fault.clone().help(help).suggest(name, known))
    }

    fn parameters(
        &mut self,
        words: &Words,
        inputs: &[Input],
        reads: &BTreeSet<(String, String)>,
    ) -> Result<Vec<Vec<Option<Parameter>>>, Diagnostic> {
        // SQLite does not report the columns that it joins by name.
        let (is_natural, has_using) =
            (words.mention("NATURAL").is_some(), words.mention("USING").is_some());
        let mut all = Vec::new();
        for input in inputs {
            let mut parameters = Vec::new();
            for column in &input.columns {
                let name = &column.name;
                let is_read = is_natural
                    || has_using && words.mention(name).is_some()
                    || reads.contains(&(input.name.clone(), name.clone()));
                if let Some(other) = column.namesake.as_ref().filter(|_| is_read) {
                    let clash = Diagnostic::error(format!(
                        "`{}` has both `{name}` and `{other}`, which SQL takes for one column",
                        input.name
                    ));
                    return Err(clash.at(&self.place_of(words, &[name])).help("give each another name under the collection's `projections`, and use those"));
                }
                let as_float = words.decimal_uses(name).find(|(_, is_decimal)| *is_decimal);
                if let (Some((token, _)), Parameter::Field(_, Coercion::Real)) =
                    (as_float, &column.parameter)
                {
                    let warning = Diagnostic::warning(format!(
                        "`{name}` is also used as a float, so it keeps only 15 digits, and no zeros at its end"
                    ));
                    let help = format!(
                        "use it only in decimal functions, as in `decimal_cmp({name}, 0) > 0`"
                    );
                    self.report.add(
                        warning
                            .at(&words.text.locate(&self.report.sources, token.range.clone()))
                            .help(help),
                    );
                }
                parameters.push(is_read.then(|| column.parameter.clone()));
            }
            all.push(parameters);
        }
        Ok(all)
    }

    fn warn_if_volatile(&mut self, words: &Words) -> bool {
        let found = volatile_token(&words.text.content, &words.tokens);
        if let Some(token) = found {
            let help = "the view is computed again only when its input changes; keep the time in a collection, and join to that";
            self.report.add(
                Diagnostic::warning(VOLATILE)
                    .at(&words.text.locate(&self.report.sources, token.range.clone()))
                    .help(help),
            );
        }
        found.is_some()
    }
}

fn not_a_query() -> Diagnostic {
    Diagnostic::error("a view has to be a SELECT")
        .help("write only the query, without `CREATE VIEW`")
}
