//! The states that a section's tables go through: as a change stream, and as databases.

use std::collections::BTreeMap;

use flowc_runtime::lambda::to_json;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, params_from_iter};
use serde_json::json;

use super::Outcome;
use super::script::{Query, Table};

/// The field that has a row's number.
pub const ROW: &str = "row of the table";

/// The rows of each table, by number.
pub type State = Vec<BTreeMap<i64, Vec<Value>>>;

/// How often a result has each row.
pub type Rows = BTreeMap<Vec<String>, u64>;

/// The file's own states, and then the last with some rows deleted, with others, with none and with all.
pub fn with_changes(states: &[State]) -> Vec<State> {
    let keeping = |keeps: fn(i64) -> bool| {
        let mut state = states.last().cloned().unwrap_or_default();
        (0..)
            .zip(&mut state)
            .for_each(|(table, rows)| rows.retain(|number, _| keeps(table + number % 12)));
        state
    };
    let changed = [
        keeping(|number| number % 3 != 0),
        keeping(|number| number % 4 != 1),
        keeping(|_| false),
        keeping(|_| true),
    ];
    [states, &changed].concat()
}

fn json_of(value: ValueRef) -> serde_json::Value {
    to_json(value, 1).unwrap_or_default()
}

/// A commit for each state, which has its differences from the one before.
pub fn fixture(tables: &[Table], states: &[State]) -> String {
    let (mut lines, mut before) = (Vec::new(), &vec![BTreeMap::new(); tables.len()]);
    for state in states {
        for ((table, old), new) in
            tables.iter().zip(std::mem::replace(&mut before, state)).zip(state)
        {
            let gone = old
                .keys()
                .filter(|number| !new.contains_key(number))
                .map(|number| json!({"_meta": {"op": "d"}, ROW: number}));
            let changed = new.iter().filter(|(number, row)| old.get(number) != Some(row)).map(
                |(number, row)| {
                    let fields = table
                        .columns
                        .iter()
                        .zip(row)
                        .map(|((name, _), value)| (name.clone(), json_of(value.into())));
                    fields
                        .chain([(ROW.into(), json!(number)), ("_meta".into(), json!({"op": "c"}))])
                        .collect()
                },
            );
            lines.extend(
                gone.chain(changed).map(|document| json!([format!("in/{}", table.name), document])),
            );
        }
        lines.push(json!({"commit": true}));
    }
    lines.iter().map(|line| format!("{line}\n")).collect()
}

pub fn database(tables: &[Table], state: &State) -> Outcome<Connection> {
    let database = Connection::open_in_memory()?;
    for (table, rows) in tables.iter().zip(state) {
        database.execute_batch(&table.create)?;
        let mut insert = database.prepare(&format!(
            "INSERT INTO {:?} VALUES ({})",
            table.name,
            vec!["?"; table.columns.len()].join(", ")
        ))?;
        rows.values().try_for_each(|row| insert.execute(params_from_iter(row)).map(drop))?;
    }
    Ok(database)
}

/// A value as it is compared. A float counts to 9 digits, and as an integer if it is whole.
pub fn shown(value: &serde_json::Value) -> String {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(whole) if whole.fract() == 0.0 && whole.abs() < 1e18 => (whole as i64).to_string(),
        Some(float) => format!("{float:.8e}"),
        None => value.to_string(),
    }
}

pub fn rows(database: &Connection, query: &Query) -> Outcome<Rows> {
    let sql = match &query.prelude[..] {
        [] => query.sql.clone(),
        views => format!("WITH {} SELECT * FROM ({}\n)", views.join(", "), query.sql),
    };
    let (mut statement, mut rows) = (database.prepare(&sql)?, Rows::new());
    let mut results = statement.query([])?;
    while let Some(row) = results.next()? {
        let values =
            (0..query.width).map(|place| row.get_ref(place).map(|value| shown(&json_of(value))));
        *rows.entry(values.collect::<Result<_, _>>()?).or_default() += 1;
    }
    Ok(rows)
}
