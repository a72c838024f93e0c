//! Learns a derivation's tables from SQLite's own catalog, once the migrations have run.

use flowc_runtime::sql::{Affinity, Collation, Value};
use rusqlite::{Connection, Params, Row};

use crate::ir::Literal;
use crate::sql::{self, Token};

/// The most rows that migrations may insert into a lowered table, since they become part of the
/// generated code.
const MAX_SEEDS: usize = 100_000;

pub struct Table {
    /// The table's name in lower case. Its columns' names are in lower case too.
    pub name: String,
    pub columns: Vec<TableColumn>,
    /// The columns of each unique constraint.
    pub keys: Vec<Vec<usize>>,
    /// The columns of each index, unique or not. `None` stands for an expression.
    pub indexes: Vec<Vec<Option<usize>>>,
    pub rowid: Rowid,
    /// The rows that the migrations put in it, in order of rowid.
    pub seeds: Vec<Vec<Literal>>,
    /// The text of each CHECK, and what SQLite calls it.
    pub checks: Vec<(String, String)>,
    /// If it is an SQL view: the names of its columns, and its query.
    pub view: Option<(Vec<String>, String)>,
    /// Why the table cannot be modelled as rows and keys, as a phrase such as "has a generated
    /// column".
    pub obstacle: Option<&'static str>,
    /// True if a write to one row can depend on, or change, rows that the statement does not name.
    pub entangled: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rowid {
    None,
    Hidden,
    /// An INTEGER PRIMARY KEY.
    Column(usize),
}

pub struct TableColumn {
    pub name: String,
    pub affinity: Affinity,
    pub collation: Collation,
    pub not_null: bool,
    pub default: Option<String>,
    /// In a STRICT table, the type that it is declared as.
    pub strict_type: Option<String>,
    /// True if `*` leaves the column out.
    pub is_hidden: bool,
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn rows<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl Params,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    connection.prepare(sql)?.query_map(parameters, read)?.collect()
}

/// Returns each token of `sql` with its depth of parentheses.
fn nested(sql: &str) -> Vec<(usize, Token)> {
    let mut depth = 0usize;
    let with_depth = |token: Token| {
        let after =
            (depth + usize::from(token.is(sql, "("))).saturating_sub(token.is(sql, ")").into());
        (std::mem::replace(&mut depth, after), token)
    };
    sql::tokenize(sql).map(with_depth).collect()
}

fn checks(create: &str) -> Vec<(String, String)> {
    let (tokens, mut name, mut checks) = (nested(create), None, Vec::new());
    for (at, (_, token)) in tokens.iter().enumerate().filter(|(_, (depth, _))| *depth == 1) {
        if token.is(create, ",") || token.is(create, "CONSTRAINT") {
            name = tokens
                .get(at + 1)
                .filter(|_| !token.is(create, ","))
                .map(|(_, name)| name.unquoted(create));
        } else if token.is(create, "CHECK")
            && let Some((_, end)) =
                tokens[at..].iter().find(|(depth, end)| *depth == 2 && end.is(create, ")"))
        {
            let text = create[tokens[at + 1].1.range.end..end.range.start].trim();
            // SQLite takes the text for a name, and so ends it at a closing quote.
            let own = if text.starts_with(['"', '\'', '`', '[']) {
                tokens[at + 2].1.unquoted(create)
            } else {
                text.to_owned()
            };
            checks.push((text.to_owned(), name.clone().unwrap_or(own)));
        }
    }
    checks
}

fn sql_view(connection: &Connection, name: &str, create: &str) -> Option<(Vec<String>, String)> {
    let tokens = nested(create.starts_with("CREATE VIEW").then_some(create)?);
    let (_, start) = tokens.iter().find(|(depth, token)| *depth == 0 && token.is(create, "AS"))?;
    let columns =
        rows(connection, "SELECT lower(name) FROM pragma_table_info(?1)", [name], |row| row.get(0))
            .ok()?;
    Some((columns, create[start.range.end..].to_owned()))
}

/// Reads the definition of every table. `is_volatile` says that the migrations may have used
/// `random()` or the current time.
pub fn tables(connection: &Connection, is_volatile: bool) -> rusqlite::Result<Vec<Table>> {
    const ENTANGLED: &str = "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE type = 'trigger' \
        AND tbl_name = ?1 COLLATE NOCASE
        UNION ALL SELECT 1 FROM sqlite_temp_schema WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE),
        EXISTS (SELECT 1 FROM sqlite_schema AS t, pragma_foreign_key_list(t.name) AS k WHERE ?1 \
        COLLATE NOCASE IN (t.name, k.\"table\"))";
    let listed = "SELECT l.name, l.type = 'table' AND l.schema = 'main', l.wr, l.strict,
        coalesce(iif(l.schema = 'main', s.sql), '')
        FROM pragma_table_list AS l LEFT JOIN sqlite_schema AS s USING (name) WHERE l.name NOT \
        LIKE 'sqlite\\_%' ESCAPE '\\' ORDER BY l.schema DESC, l.name";
    let listed: Vec<(String, bool, bool, bool, String)> =
        rows(connection, listed, [], |row| row.try_into())?;
    let describe =
        |(name, ordinary, without_rowid, strict, create): (String, bool, bool, bool, String)| {
            let obstacle = Some("is a view, or a virtual or a temporary table");
            let mut table = Table { obstacle, entangled: true, ..Table::plain(&name, Vec::new()) };
            if !ordinary {
                return Ok(Table { view: sql_view(connection, &name, &create), ..table });
            }
            let (generated, primary) = table.read_columns(connection, &name, strict)?;
            let (odd_key, has_primary_index) = table.read_indexes(connection, &name)?;
            table.rowid = match primary[..] {
                _ if without_rowid => Rowid::None,
                [only] if !has_primary_index => Rowid::Column(only),
                _ => Rowid::Hidden,
            };
            table.keys.extend(matches!(table.rowid, Rowid::Column(_)).then_some(primary));
            let all =
                format!("SELECT * FROM {} NOT INDEXED LIMIT {}", quoted(&name), MAX_SEEDS + 1);
            let values = |row: &Row| {
                (0..table.columns.len())
                    .map(|at| Ok(Value::from(row.get_ref(at)?).into()))
                    .collect()
            };
            (table.seeds, table.checks) = (rows(connection, &all, [], values)?, checks(&create));
            let has_null_key = |row: &Vec<Literal>| {
                table.keys.iter().flatten().any(|part| row[*part] == Literal::Null)
            };

            let (has_trigger, has_foreign_key): (bool, bool) =
                connection.query_row(ENTANGLED, [&name], |row| row.try_into())?;
            let says = |word: &str| sql::tokenize(&create).any(|token| token.is(&create, word));
            let obstacles = [
                (has_trigger, true, "has a trigger"),
                (has_foreign_key, true, "takes part in a foreign key"),
                (
                    odd_key,
                    true,
                    "has a unique index that is partial, on an expression, or of another collation",
                ),
                (generated, true, "has a generated column"),
                (says("CONFLICT"), false, "has a constraint with an ON CONFLICT clause"),
                (table.seeds.len() > MAX_SEEDS, false, "has over 100,000 rows from the migrations"),
                (
                    is_volatile && !table.seeds.is_empty(),
                    false,
                    "has rows from migrations that use random() or the current time",
                ),
                (
                    table.seeds.iter().any(has_null_key),
                    false,
                    "has a row from the migrations with a NULL in its key",
                ),
            ];
            let found = obstacles.into_iter().find(|(applies, ..)| *applies);
            Ok(Table {
                obstacle: found.map(|(.., why)| why),
                entangled: found.is_some_and(|(_, entangles, _)| entangles),
                ..table
            })
        };
    listed.into_iter().map(describe).collect()
}

impl Table {
    /// A table without constraints.
    pub fn plain(name: &str, columns: Vec<TableColumn>) -> Table {
        let (name, keys, indexes) = (name.to_ascii_lowercase(), Vec::new(), Vec::new());
        let (seeds, checks) = (Vec::new(), Vec::new());
        Table {
            name,
            columns,
            keys,
            indexes,
            rowid: Rowid::None,
            seeds,
            checks,
            view: None,
            obstacle: None,
            entangled: false,
        }
    }

    /// Whether a write has to meet more than its keys and NOT NULL.
    pub fn has_checks(&self) -> bool {
        !self.checks.is_empty() || self.columns.iter().any(|column| column.strict_type.is_some())
    }

    /// Gives whether any column is generated, and the columns of the primary key.
    fn read_columns(
        &mut self,
        connection: &Connection,
        name: &str,
        strict: bool,
    ) -> rusqlite::Result<(bool, Vec<usize>)> {
        let sql = "SELECT name, type, \"notnull\", dflt_value, pk > 0, hidden > 0 FROM pragma_table_xinfo(?1)";
        let listed: Vec<(String, String, bool, Option<String>, bool, bool)> =
            rows(connection, sql, [name], |row| row.try_into())?;
        for (column, declared, not_null, default, ..) in &listed {
            let (_, collation, ..) = connection.column_metadata(None, name, column.as_str())?;
            self.columns.push(TableColumn {
                name: column.to_ascii_lowercase(),
                affinity: if strict && declared.eq_ignore_ascii_case("ANY") {
                    Affinity::Blob
                } else {
                    Affinity::of_type(declared)
                },
                collation: collation
                    .and_then(|name| Collation::named(name.to_str().ok()?))
                    .unwrap_or_default(),
                not_null: *not_null,
                default: default.clone(),
                strict_type: strict.then(|| declared.to_ascii_uppercase()),
                is_hidden: false,
            });
        }
        Ok((
            listed.iter().any(|column| column.5),
            (0..listed.len()).filter(|index| listed[*index].4).collect(),
        ))
    }

    /// Gives whether a unique index is not simply on columns, and whether the primary key has an index.
    fn read_indexes(
        &mut self,
        connection: &Connection,
        name: &str,
    ) -> rusqlite::Result<(bool, bool)> {
        let sql = "SELECT name, \"unique\", partial, origin = 'pk' FROM pragma_index_list(?1)";
        let listed: Vec<(String, bool, bool, bool)> =
            rows(connection, sql, [name], |row| row.try_into())?;
        let mut odd_key = false;
        for (index, unique, partial, _) in &listed {
            let parts: Vec<(i64, String)> = rows(
                connection,
                "SELECT cid, coll FROM pragma_index_xinfo(?1) WHERE key",
                [index],
                |row| row.try_into(),
            )?;
            let column = |(id, collation): &(i64, String)| {
                usize::try_from(*id).ok().filter(|id| {
                    !partial && Collation::named(collation) == Some(self.columns[*id].collation)
                })
            };
            let columns: Vec<_> = parts.iter().map(column).collect();
            match columns.iter().copied().collect::<Option<Vec<_>>>() {
                Some(key) if *unique && !self.keys.contains(&key) => self.keys.push(key),
                None => odd_key |= unique,
                Some(_) => {}
            }
            self.indexes.push(columns);
        }
        Ok((odd_key, listed.iter().any(|index| index.3)))
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name.eq_ignore_ascii_case(name))
    }
}
