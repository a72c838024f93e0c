//! Binds a syntax tree to the IR.
//!
//! SQLite has already accepted the statement, so nothing here reports a user's mistake. Whatever
//! is not known to mean exactly what it means to SQLite is [`Unsupported`].

mod call;
mod common_table;
mod compound;
mod expression;
mod from;
mod group;
mod join;
mod order;
mod query;
mod scope;
mod window;
mod write;

use std::collections::BTreeMap;

use flowc_runtime::sql::{Affinity, Collation, Context};
use sqlparser::ast::{self, SetExpr};

use crate::catalog::Table;
use crate::ir::{Columns, Lowered, Query, Scalar, Unsupported, Write, unsupported};
use common_table::CommonTable;
use scope::Scope;
pub use write::{converted, stored};

/// A bound statement.
pub struct Bound {
    pub write: Option<Write>,
    /// The rows that it returns. For a write, a scan of the table stands for the rows written.
    pub query: Option<Query>,
}

/// Whether a value can have SQLite's JSON subtype, which makes `json_object` embed it unquoted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subtype {
    Never,
    /// A JSON function returned the value. Leaving a subquery drops the subtype.
    FromFunction,
    /// The value is the `value` column of `json_each`. Whether its subtype outlives a subquery
    /// depends on SQLite's plan.
    FromColumn,
    Unknown,
}

/// An expression, with the affinity, collation and subtype that SQLite derives from its syntax.
#[derive(Clone)]
struct Typed {
    scalar: Scalar,
    affinity: Option<Affinity>,
    /// The collation, with true if a COLLATE clause names it and false if it comes from a column.
    collation: Option<(Collation, bool)>,
    subtype: Subtype,
}

impl From<Scalar> for Typed {
    fn from(scalar: Scalar) -> Typed {
        Typed { scalar, affinity: None, collation: None, subtype: Subtype::Never }
    }
}

impl Typed {
    fn collation(&self) -> Collation {
        self.collation.map_or(Collation::Binary, |(collation, _)| collation)
    }
}

pub struct Binder<'a> {
    columns: &'a mut Columns,
    constants: &'a Context,
    tables: &'a [Table],
    /// The value of each parameter, by its spelling.
    parameters: BTreeMap<&'a str, Scalar>,
    /// The statement uses `random()` or the current time.
    volatile: bool,
    /// The scopes of the enclosing SELECTs, innermost last.
    scopes: Vec<Scope>,
    /// The tables of each enclosing WITH.
    common_tables: Vec<Vec<CommonTable>>,
    /// True when binding a view. A view may pick any order where SQL leaves it open, but a lambda
    /// must get SQLite's.
    is_view: bool,
    /// How often a JSON function has been given a value that may have the JSON subtype.
    embeddings: usize,
    /// How many queries, and how many expressions, enclose what is being bound.
    depth: usize,
    nesting: usize,
    queries: usize,
}

impl<'a> Binder<'a> {
    pub fn new(
        columns: &'a mut Columns,
        constants: &'a Context,
        tables: &'a [Table],
        parameters: BTreeMap<&'a str, Scalar>,
        volatile: bool,
    ) -> Self {
        Binder {
            columns,
            constants,
            tables,
            parameters,
            volatile,
            scopes: Vec::new(),
            common_tables: Vec::new(),
            is_view: false,
            embeddings: 0,
            depth: 0,
            nesting: 0,
            queries: 0,
        }
    }

    pub fn bind(mut self, sql: &str) -> Lowered<Bound> {
        match &parse(sql)? {
            ast::Statement::Query(query)
                if let SetExpr::Insert(write) | SetExpr::Update(write) | SetExpr::Delete(write) =
                    &*query.body =>
            {
                self.open_with(query.with.as_ref());
                self.write(write)
            }
            ast::Statement::Query(query) => {
                Ok(Bound { write: None, query: Some(self.query(query)?.into_query()) })
            }
            write => self.write(write),
        }
    }

    pub fn bind_view(mut self, sql: &str) -> Lowered<Query> {
        let ast::Statement::Query(query) = parse(sql)? else {
            return unsupported("it is not a plain query");
        };
        self.is_view = true;
        let mut query = self.query(&query)?.into_query();
        query.separate_subqueries(self.columns);
        Ok(query)
    }
}

fn parse(sql: &str) -> Lowered<ast::Statement> {
    crate::sql::parse(sql)
        .map_err(|cause| Unsupported::new(format!("only SQLite can parse it ({cause})")))
}

/// Names in SQL ignore the case of ASCII letters.
fn name_of(name: &ast::ObjectName) -> Lowered<String> {
    match &name.0[..] {
        [ast::ObjectNamePart::Identifier(only)] => Ok(only.value.to_ascii_lowercase()),
        _ => unsupported(format!("`{name}` names a schema")),
    }
}
