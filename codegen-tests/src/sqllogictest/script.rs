//! Reads a sqllogictest file: runs its statements on SQLite, and notes the tables that each query meets.

use std::path::Path;

use flowc_runtime::sql::Affinity;
use rusqlite::Connection;
use rusqlite::types::Value;
use serde_json::{Map, json};
use sqllogictest::{Condition, DefaultColumnType, Record};

use super::Outcome;
use super::states::State;

#[derive(Clone, PartialEq)]
pub struct Table {
    pub name: String,
    pub create: String,
    pub columns: Vec<(String, Affinity)>,
}

pub struct Query {
    pub place: String,
    pub sql: String,
    pub width: usize,
    /// The file's own views at that point, as the tables of a WITH.
    pub prelude: Vec<String>,
}

/// Queries over one set of tables, and each state that those are in for some of them.
pub struct Section {
    pub tables: Vec<Table>,
    pub states: Vec<State>,
    pub queries: Vec<Query>,
}

impl Section {
    /// A column may hold anything that its affinity leaves, so its type goes by its values.
    pub fn catalog(&self) -> String {
        let collection = |(number, table): (usize, &Table)| {
            let rows = || self.states.iter().flat_map(|state| state[number].values());
            let column = |(place, (name, affinity)): (usize, &(String, Affinity))| {
                let holds = |test: fn(&Value) -> bool| {
                    rows().all(|row| row[place] == Value::Null || test(&row[place]))
                };
                let schema = match affinity {
                    Affinity::Text => json!({"type": ["string", "null"]}),
                    Affinity::Integer if holds(|value| matches!(value, Value::Integer(_))) => {
                        json!({"type": ["integer", "null"]})
                    }
                    _ if holds(|value| matches!(value, Value::Integer(_) | Value::Real(_))) => {
                        json!({"type": ["number", "null"]})
                    }
                    _ => json!({}),
                };
                (name.clone(), schema)
            };
            let mut properties: Map<_, _> = table.columns.iter().enumerate().map(column).collect();
            properties.insert(super::states::ROW.into(), json!({"type": "integer"}));
            let key = [format!("/{}", super::states::ROW)];
            (
                format!("in/{}", table.name),
                json!({"key": key, "schema": {"type": "object", "properties": properties}}),
            )
        };
        json!({"collections": Map::from_iter(self.tables.iter().enumerate().map(collection))})
            .to_string()
    }

    pub fn settings(&self) -> String {
        self.tables
            .iter()
            .map(|table| format!("[sources.\"in/{}\"]\nkind = \"table\"\n", table.name))
            .collect()
    }
}

fn listed(database: &Connection, sql: &str, parameter: &str) -> Outcome<Vec<(String, String)>> {
    Ok(database
        .prepare(sql)?
        .query_map([parameter], |row| row.try_into())?
        .collect::<Result<_, _>>()?)
}

const OF_TYPE: &str = "SELECT name, sql FROM sqlite_schema WHERE type = ?1 AND name NOT LIKE 'sqlite%' ORDER BY rowid";

fn tables(database: &Connection) -> Outcome<Vec<Table>> {
    let table = |(name, create): (String, String)| {
        let columns = listed(database, "SELECT name, type FROM pragma_table_info(?1)", &name)?;
        Ok(Table {
            name,
            create,
            columns: columns
                .into_iter()
                .map(|(name, declared)| (name, Affinity::of_type(&declared)))
                .collect(),
        })
    };
    listed(database, OF_TYPE, "table")?.into_iter().map(table).collect()
}

fn state(database: &Connection, tables: &[Table]) -> Outcome<State> {
    let rows = |table: &Table| {
        let mut scan = database.prepare(&format!("SELECT rowid, * FROM {:?}", table.name))?;
        let rows = scan.query_map([], |row| {
            Ok((
                row.get(0)?,
                (1..=table.columns.len()).map(|at| row.get(at)).collect::<Result<_, _>>()?,
            ))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    };
    tables.iter().map(rows).collect()
}

fn prelude(database: &Connection) -> Outcome<Vec<String>> {
    let as_common_table = |(_, create): (String, String)| {
        let (heading, query) = create.split_at(create.to_ascii_uppercase().find("SELECT")?);
        Some(format!("{} ({query})", heading.strip_prefix("CREATE VIEW ")?))
    };
    Ok(listed(database, OF_TYPE, "view")?.into_iter().filter_map(as_common_table).collect())
}

fn applies(conditions: &[Condition]) -> bool {
    conditions.iter().all(|condition| match condition {
        Condition::OnlyIf { label } => label == "sqlite",
        Condition::SkipIf { label } => label != "sqlite",
    })
}

/// Gives the file's sections, and how many of its queries SQLite refuses.
pub fn read(path: &Path) -> Outcome<(Vec<Section>, usize)> {
    // SQLite's own files have comments after conditions, which the parser does not take.
    let is_condition = |line: &str| line.starts_with("onlyif ") || line.starts_with("skipif ");
    let text = std::fs::read_to_string(path)?;
    let lines = text.lines().map(|line| {
        line.split_once('#').filter(|_| is_condition(line)).map_or(line, |(condition, _)| condition)
    });
    let records = sqllogictest::parse_with_name::<DefaultColumnType>(
        &Vec::from_iter(lines).join("\n"),
        path.display().to_string(),
    )?;

    let (database, mut sections) = (Connection::open_in_memory()?, Vec::<Section>::new());
    let (mut refused, mut has_changed, mut conditions) = (0, true, Vec::new());
    for record in records {
        match record {
            Record::Condition(condition) => conditions.push(condition),
            Record::Halt { .. } | Record::Statement { .. } | Record::Query { .. }
                if !applies(&std::mem::take(&mut conditions)) => {}
            Record::Halt { .. } => break,
            Record::Statement { sql, .. } => has_changed |= database.execute_batch(&sql).is_ok(),
            Record::Query { loc, sql, .. } => {
                let Some(width) = database
                    .prepare(&sql)
                    .ok()
                    .filter(|own| own.readonly())
                    .map(|own| own.column_count())
                else {
                    refused += 1;
                    continue;
                };
                if std::mem::take(&mut has_changed) {
                    let tables = tables(&database)?;
                    let (state, same) =
                        (state(&database, &tables)?, sections.pop_if(|last| last.tables == tables));
                    let mut section =
                        same.unwrap_or(Section { tables, states: Vec::new(), queries: Vec::new() });
                    section
                        .states
                        .extend(Some(state).filter(|state| !section.states.contains(state)));
                    sections.push(section);
                }
                let query = Query {
                    place: loc.to_string(),
                    sql: sql.trim_end().trim_end_matches(';').into(),
                    width,
                    prelude: prelude(&database)?,
                };
                sections.last_mut().expect("the first query starts a section").queries.push(query);
            }
            _ => {}
        }
    }
    Ok((sections, refused))
}
