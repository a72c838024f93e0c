//! Writes the view that gives what a lambda's statement was most likely meant to.
//!
//! It is the statement's own SELECT, run for each row of its source, with each table that it reads
//! defined as the rows that the table's INSERT gives it.

use flowc_runtime::lambda::sandbox::open_database;
use flowc_runtime::spec::{CollectionId, Parameter};

use super::Use;
use crate::catalog::{Catalog, Table, quoted};
use crate::diagnostic::Diagnostic;
use crate::ir::{Present, Scalar, Step};
use crate::sql::{self, Token, TokenKind};

/// The name that the view gives the statement's own document.
const SOURCE: &str = "source";

/// The tokens of a statement that are outside all parentheses, and those parentheses.
fn outermost(sql: &str) -> Vec<Token> {
    let mut depth = 0;
    let is_outside = |token: &Token| {
        depth -= i32::from(token.is(sql, ")"));
        let is_outside = depth == 0;
        depth += i32::from(token.is(sql, "("));
        is_outside
    };
    sql::tokenize(sql).filter(is_outside).collect()
}

fn find(sql: &str, words: &[&str]) -> Option<Token> {
    outermost(sql).into_iter().find(|token| words.iter().any(|word| token.is(sql, word)))
}

fn name(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && sql::parse(&format!("SELECT {text} FROM {text}")).is_ok();
    if is_plain { text.to_owned() } else { quoted(text) }
}

/// `sql` with each parameter replaced by what `spell` makes of it.
fn replacing(sql: &str, mut spell: impl FnMut(&Token) -> Option<String>) -> Option<String> {
    let (mut text, mut done) = (String::new(), 0);
    for token in sql::tokenize(sql).filter(|token| token.kind == TokenKind::Parameter) {
        text = text
            + &sql[std::mem::replace(&mut done, token.range.end)..token.range.start]
            + &spell(&token)?;
    }
    Some(text + &sql[done..])
}

/// A SELECT with `table` as the first item of its FROM.
fn reading(select: &str, table: &str) -> String {
    match find(select, &["FROM"]) {
        Some(from) => {
            format!("{} {table},{}", &select[..from.range.end], &select[from.range.end..])
        }
        None => before(select, &["WHERE"], &format!("FROM {table}")),
    }
}

/// A SELECT with `clause` before the first of these clauses, or else at its end.
fn before(select: &str, later: &[&str], clause: &str) -> String {
    let at = find(select, later).map_or(select.len(), |token| token.range.start);
    format!("{} {clause} {}", select[..at].trim_end(), &select[at..]).trim_end().to_owned()
}

fn grouped(select: &str, by: &str) -> String {
    match find(select, &["GROUP"])
        .and_then(|group| Some((group.range.end, find(&select[group.range.end..], &["BY"])?)))
    {
        Some((start, word)) => format!(
            "{} {by},{}",
            &select[..start + word.range.end],
            &select[start + word.range.end..]
        ),
        None => before(select, &["HAVING", "WINDOW", "ORDER"], &format!("GROUP BY {by}")),
    }
}

/// SQLite has no LATERAL, so the rows that a SELECT gives for each document go through an array.
fn for_each_document(select: &str, columns: &[String]) -> String {
    let list = |item: &dyn Fn(usize, String) -> String| {
        Vec::from_iter(columns.iter().enumerate().map(|(at, column)| item(at, name(column))))
            .join(", ")
    };
    format!(
        "SELECT DISTINCT {}\nFROM {SOURCE}, json_each((SELECT json_group_array(json_array({})) FROM (\n  {select}\n))) AS item",
        list(&|at, column| format!("item.value ->> {at} AS {column}")),
        list(&|_, column| column)
    )
}

fn alias(spelling: &str) -> String {
    format!("{SOURCE}_{}", spelling[1..].replace(|c: char| !c.is_alphanumeric(), "_"))
}

impl Use<'_> {
    /// A parameter as an expression over the source's columns.
    fn column(&self, spelling: &str) -> Option<String> {
        let at = self.written.parameters.iter().position(|(own, _)| own == spelling)?;
        Some(match &self.resolved.parameters[at] {
            Parameter::Field(field, _) => match &field.pointer.0[..] {
                [] => "flow_document".into(),
                [member, path @ ..] => path.iter().fold(name(member), |all, step| {
                    format!("{all} ->> '{}'", step.replace('\'', "''"))
                }),
            },
            Parameter::PublishedAt => "flow_published_at".into(),
            Parameter::Constant(value) => {
                value.as_str().map_or(value.to_string(), |text| format!("'{text}'"))
            }
        })
    }

    /// The rows that an INSERT gives its table, as a table of a WITH.
    fn as_common_table(&self, tables: &[Table]) -> Option<String> {
        let (sql, write) = (&self.written.sql, self.bound.as_ref()?.write.as_ref()?);
        let accumulates = |(value, old): (&Scalar, _)| {
            value.column() != Some(old) && write.old.iter().any(|old| value.free().contains(old))
        };
        if matches!(&write.present, Present::Set { values, .. } if values.iter().zip(write.old.iter().copied()).any(accumulates))
        {
            return None;
        }
        let table = &tables[write.table];
        let (start, end) =
            (find(sql, &["VALUES", "SELECT"])?, find(sql, &["ON", "RETURNING", ";"])?.range.start);
        let rows = sql.get(start.range.end..end)?.trim();
        let rows =
            if start.is(sql, "VALUES") { rows.strip_prefix('(')?.strip_suffix(')')? } else { rows };
        let rows = replacing(rows, |token| self.column(&rows[token.range.clone()]))?;
        let columns = match find(&sql[..start.range.start], &["("]) {
            Some(open) => sql[open.range.start..start.range.start].trim().to_owned(),
            None => format!(
                "({})",
                Vec::from_iter(table.columns.iter().map(|column| name(&column.name))).join(", ")
            ),
        };
        Some(format!(
            "{} {columns} AS ({})",
            name(&table.name),
            reading(&format!("SELECT {rows}"), &quoted(&self.source.name))
        ))
    }

    /// Its SELECT, over the columns of `SOURCE`.
    fn select(&self, catalog: &Catalog) -> Option<String> {
        let (sql, definition) =
            (&self.written.sql, &catalog.collections[self.reading.source].definition);
        let is_edge = |token: &Token| {
            ["SELECT", "DISTINCT", ",", "FROM", "WHERE", ";"].iter().any(|word| token.is(sql, word))
        };
        let (tokens, end) = (outermost(sql), find(sql, &["FROM", "WHERE", ";"])?.range.end);
        tokens[0].is(sql, "SELECT").then_some(())?;
        let select = replacing(sql, |token| {
            let spelling = &sql[token.range.clone()];
            // A parameter that is a whole result column names that column.
            let is_column = tokens.array_windows().any(|[before, own, after]| {
                own.range == token.range && is_edge(before) && is_edge(after)
            });
            let field = definition.resolve_parameter(spelling)?.0;
            Some(if is_column && token.range.end < end {
                format!("{} AS {}", alias(spelling), name(&field))
            } else {
                alias(spelling)
            })
        })?;
        Some(select[tokens[0].range.start..].trim_end().trim_end_matches(';').to_owned())
    }

    /// The forms that the view's query may take, the plainest first.
    fn queries_of_view(&self, select: &str) -> Vec<String> {
        let aliases =
            Vec::from_iter(self.written.parameters.iter().map(|(spelling, _)| alias(spelling)));
        if aliases.is_empty() {
            return vec![select.to_owned()];
        }
        let joined = reading(select, SOURCE);
        let is_about_all_rows =
            find(select, &["UNION", "INTERSECT", "EXCEPT", "LIMIT", "OVER"]).is_some();
        let plain = self.query().filter(|_| !is_about_all_rows).map(|query| {
            let is_grouped = find(select, &["GROUP"]).is_some()
                || query.steps.iter().any(|step| matches!(step, Step::Aggregate { .. }));
            if is_grouped { grouped(&joined, &aliases.join(", ")) } else { joined }
        });
        plain.into_iter().chain([for_each_document(select, &self.written.columns)]).collect()
    }
}

/// Suggests views for the statements of one derivation.
pub struct Meant<'c> {
    pub catalog: &'c Catalog,
    pub id: CollectionId,
    pub uses: &'c [Use<'c>],
}

impl Meant<'_> {
    /// A warning about a statement, whose help also shows the view if there is one.
    pub fn help(&self, statement: &Use, warning: Diagnostic, help: &str) -> Diagnostic {
        warning.help(match self.view(statement) {
            Some(view) => format!(
                "{help}; or add this view to flowc.toml, which follows every change:\n{view}"
            ),
            None => help.to_owned(),
        })
    }

    fn view(&self, own: &Use) -> Option<String> {
        let fields =
            own.written.parameters.iter().map(|(spelling, _)| {
                Some(format!("{} AS {}", own.column(spelling)?, alias(spelling)))
            });
        let fields = fields.collect::<Option<Vec<_>>>()?.join(", ");
        let mut common = Vec::from_iter((!fields.is_empty()).then(|| {
            format!("{SOURCE} AS (SELECT DISTINCT {fields} FROM {})", quoted(&own.source.name))
        }));
        let tables = &self.catalog.collections[self.id].derive.as_ref()?.tables;
        for filler in self
            .uses
            .iter()
            .filter(|each| !each.written.access.inserts.is_disjoint(&own.written.access.reads))
        {
            common.push(filler.as_common_table(tables)?);
        }
        let queries = own.queries_of_view(&own.select(self.catalog)?).into_iter();
        let sql = queries
            .map(|query| format!("WITH {}\n{query}", common.join(",\n  ")))
            .find(|sql| self.is_valid(sql))?;

        let collection = &self.catalog.pipeline.collections[self.id];
        let key = Vec::from_iter(collection.key.iter().map(|part| part.field.pointer.to_string()));
        Some(format!(
            "[views.\"{}-view\"]\nkey = {}\nsql = '''\n{sql}\n'''",
            collection.name,
            serde_json::json!(key)
        ))
    }

    /// Whether SQLite accepts `sql`, and it can be quoted in TOML.
    fn is_valid(&self, sql: &str) -> bool {
        let Ok(connection) = open_database() else { return false };
        for source in
            self.uses.iter().map(|each| &self.catalog.collections[each.reading.source].definition)
        {
            let columns = Vec::from_iter(
                source.projections.keys().map(|name| format!("0 AS {}", quoted(name))),
            )
            .join(", ");
            let create =
                format!("CREATE TABLE IF NOT EXISTS {} AS SELECT {columns}", quoted(&source.name));
            if connection.execute_batch(&create).is_err() {
                return false;
            }
        }
        !sql.contains("'''") && connection.prepare(sql).is_ok()
    }
}
