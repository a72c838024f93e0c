//! Notices when a destination would take two keys for one.
//!
//! Some column types store different values alike: two spellings of one instant, or two integers that
//! round to one float. One row would then overwrite the other, and deleting either would delete both.

use std::sync::Arc;

use foldhash::HashMap;

use super::Database;
use super::cells::{self, convert};
use super::changes::{Commit, Part, unpack};
use crate::error::{Error, Result, excerpt};
use crate::json::text;
use crate::semantics::clock;
use crate::spec::CollectionId;
use crate::spec::task::{Column, ColumnKind, DestinationTable};

/// [`Database::shared_form`], for what all destinations have in common.
pub fn shared_form(kind: ColumnKind, cell: &str) -> Option<String> {
    match kind {
        ColumnKind::Float => cell
            .parse::<f64>()
            .ok()
            .filter(|real| real.abs() >= 2f64.powi(53))
            .map(|real| real.to_string()),
        ColumnKind::Date | ColumnKind::DateTime if cell.starts_with(cells::FIRST_DAY) => {
            Some(cell.into())
        }
        _ => None,
    }
}

/// The microsecond that an RFC 3339 time is nearest to, as text.
pub fn nearest_microsecond(time: &str) -> Option<String> {
    // A leap second is stored as the second after it.
    let is_leap = time.get(17..19) == Some("60");
    let ticks = match is_leap {
        true => {
            clock::parse_rfc3339(format!("{}59{}", &time[..17], &time[19..]).as_bytes())?
                + clock::TICKS_PER_SECOND
        }
        false => clock::parse_rfc3339(time.as_bytes())?,
    };
    Some((ticks + 5).div_euclid(10).to_string())
}

/// The live keys that a table stores in a form which another key could have, by that form.
#[derive(Default)]
pub struct SharedKeys {
    by_form: HashMap<Vec<Option<String>>, Vec<Box<[u8]>>>,
    pub has_had_any: bool,
    /// By their place in the key, whether UUIDs have had small letters, and capitals.
    cases: HashMap<usize, [bool; 2]>,
    /// The table has rows from before the run's checkpoint.
    is_resumed: bool,
}

fn stored_form(
    database: &dyn Database,
    table: &DestinationTable,
    key: &[u8],
) -> Option<Vec<Option<String>>> {
    let cells = || {
        table.key().zip(text::items(key)).map(|(column, part)| (column, convert(column.kind, part)))
    };
    let shared = |column: &Column, cell: &Option<std::borrow::Cow<str>>| {
        database.shared_form(column.kind, cell.as_deref()?)
    };
    cells().any(|(column, cell)| shared(column, &cell).is_some()).then(|| {
        cells().map(|(column, cell)| shared(column, &cell).or(cell.map(Into::into))).collect()
    })
}

const AS_TEXT: &str = "write the key in one form, or store it as text: in a materialization's \
    binding, `fields: { recommended: true, require: { KEY: { castToString: true } } }`";

impl SharedKeys {
    /// A UUID column ignores case. Keeping every key to see whether two differ only in that would
    /// take too much memory, so they have to be of one case.
    fn check_case(&mut self, table: &DestinationTable, key: &[u8]) -> Result<()> {
        let parts = table.key().zip(text::items(key)).enumerate();
        for (place, (column, part)) in
            parts.filter(|(_, (column, _))| column.kind == ColumnKind::Uuid)
        {
            // A table is resumed only if it has had no capitals.
            let [small, capitals] = self.cases.entry(place).or_insert([self.is_resumed, false]);
            *small |= part.iter().any(u8::is_ascii_lowercase);
            *capitals |= part.iter().any(u8::is_ascii_uppercase);
            self.has_had_any |= *capitals;
            if *small && *capitals {
                let (table, column) = (&table.name, &column.name);
                let message = format!(
                    "table `{table}`: the key `{column}` has UUIDs in both cases, and two could be stored alike"
                );
                return Err(Error::new(message).hint(AS_TEXT));
            }
        }
        Ok(())
    }

    /// Takes in `commits`, and fails if they leave two live keys in one row.
    pub fn update(
        &mut self,
        database: &dyn Database,
        table: &DestinationTable,
        feed: CollectionId,
        commits: &[Arc<Commit>],
    ) -> Result<()> {
        if table.is_delta {
            return Ok(());
        }
        let mut crowded = Vec::new();
        let unlisted = commits.first().and_then(|first| first.unlisted(feed));
        self.is_resumed |= unlisted.is_some_and(|digest| digest != 0);
        for page in commits.iter().flat_map(|commit| commit.parts_of(feed)).flat_map(Part::pages) {
            for change in unpack(&page?).filter(|each| each.existed != each.document.is_some()) {
                self.check_case(table, change.key)?;
                let Some(form) = stored_form(database, table, change.key) else { continue };
                let mut keys = self.by_form.remove(&form).unwrap_or_default();
                keys.retain(|key| **key != *change.key);
                keys.extend(change.document.map(|_| change.key.into()));
                crowded.extend((keys.len() > 1).then(|| form.clone()));
                self.by_form.extend((!keys.is_empty()).then_some((form, keys)));
                self.has_had_any = true;
            }
        }
        let Some([first, second]) =
            crowded.iter().find_map(|form| self.by_form.get(form)?.first_chunk())
        else {
            return Ok(());
        };
        let [first, second] = [first, second].map(|key| excerpt(String::from_utf8_lossy(key)));
        let message = format!(
            "table `{}`: the keys {first} and {second} differ, but would be stored alike, in one row",
            table.name
        );
        Err(Error::new(message).hint(AS_TEXT))
    }

    /// Whether the row of `key`, which has gone, now belongs to another key.
    pub fn is_taken(&self, database: &dyn Database, table: &DestinationTable, key: &[u8]) -> bool {
        !self.by_form.is_empty()
            && stored_form(database, table, key)
                .is_some_and(|form| self.by_form.contains_key(&form))
    }
}
