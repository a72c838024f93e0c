//! Loads many rows in steps that outlast a session.
//!
//! The rows go into a table of their own, outside any transaction. Each step is marked by a hash of
//! its rows, so an attempt that follows a failure sends only the steps that are not there yet.

use std::collections::HashSet;

use flowc_runtime::output::materialize::list;
use flowc_runtime::run::watch::Attempt;

use super::session::Session;

/// How many steps one statement reads. Snowflake limits the length of a list.
const STEPS_IN_STATEMENT: usize = 10_000;

pub struct Stage {
    path: String,
    /// The names of its columns of text, and then of the one that says whether the row has gone.
    columns: String,
    present: HashSet<String>,
    /// The steps that the transaction in hand is to take.
    used: Vec<String>,
}

impl Stage {
    /// Its rows have `width` cells.
    pub fn open(session: &mut Session, path: String, width: usize) -> Attempt<Stage> {
        let declared = list((1..=width).map(|number| format!("column{number} TEXT")));
        session.execute(&format!(
            "CREATE TRANSIENT TABLE IF NOT EXISTS {path} (step TEXT, {declared}, column{} BOOLEAN) DEFAULT_DDL_COLLATION = ''",
            width + 1
        ))?;
        let present = session
            .query(&format!("SELECT DISTINCT step FROM {path}"))?
            .into_iter()
            .flatten()
            .collect();
        let columns = list((1..=width + 1).map(|number| format!("column{number}")));
        Ok(Stage { path, columns, present, used: Vec::new() })
    }

    pub fn add(&mut self, session: &mut Session, step: u128, values: &str) -> Attempt<()> {
        let (Stage { path, columns, .. }, step) = (&*self, format!("{step:032x}"));
        if !self.present.contains(&step) {
            session.execute(&format!(
                "INSERT INTO {path} SELECT '{step}', {columns} FROM VALUES {values}"
            ))?;
        }
        self.used.push(format!("'{step}'"));
        Ok(())
    }

    /// Queries that between them give the rows. A step whose answer was lost may be there twice.
    pub fn sources(&self) -> impl Iterator<Item = String> {
        let Stage { path, columns, used, .. } = self;
        let source = move |steps: &[String]| {
            format!("(SELECT DISTINCT {columns} FROM {path} WHERE step IN ({}))", steps.join(", "))
        };
        used.chunks(STEPS_IN_STATEMENT).map(source)
    }

    /// Drops the stage. If that fails, the next load of the table drops it.
    pub fn remove(self, session: &mut Session) {
        drop(session.execute(&format!("DROP TABLE IF EXISTS {}", self.path)));
    }
}
