//! What a capture stores in the state: where its stream goes on from, and each table as it was read.

use std::collections::BTreeMap;

use flowc_runtime::spec::task::{CapturedTable, Forms};
use flowc_runtime::spec::{Collection, Kind};
use serde::{Deserialize, Serialize};

use super::tables::SourceTable;

/// What to do once changes have been missed.
pub const RECAPTURE: &str =
    "run once with --recapture, which reads the tables again and corrects the results";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub slot: String,
    pub publication: String,
    /// Every transaction that ends at or before this has been sent. `None` until the slot exists.
    pub lsn: Option<u64>,
    /// By collection, the [`version`] of each table that has been read. It is empty if the table
    /// has to be read again.
    pub tables: BTreeMap<String, String>,
    /// By collection, each table as it was last seen. The first release did not store this.
    #[serde(default)]
    pub seen: BTreeMap<String, Seen>,
    /// True if values take Estuary's forms. A state that began without them never switches, since
    /// one key could then have two spellings.
    #[serde(default)]
    pub has_estuary_forms: bool,
}

/// A table as it was when it was last read or looked at.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seen {
    pub oid: u32,
    /// The number of each column that something reads.
    pub columns: BTreeMap<String, i16>,
    /// As [`SourceTable::coverage`] gave it. `None` once a gap in it has been accepted.
    pub coverage: Option<BTreeMap<u32, String>>,
}

/// Whether reading a table again mends its collection. For a log it would be a second copy of each fact.
pub fn can_read_again(binding: &CapturedTable, target: &Collection) -> bool {
    target.kind == Kind::Table && !binding.skips_snapshot
}

/// A table is read again when this changes.
pub fn version(binding: &CapturedTable, target: &Collection, table: &SourceTable) -> String {
    let constraints: Vec<_> = table.constraints_on(target).iter().map(|key| key.oid).collect();
    let coverage: String = table.coverage().unwrap_or_default().into_values().collect();
    let mut version =
        format!("{}:{}:{coverage}:{constraints:?}", binding.backfill, table.signature);
    let Forms { dates_as_times, times_as_microseconds, arrays_with_dimensions, .. } = binding.forms;
    let flags = [dates_as_times, times_as_microseconds, arrays_with_dimensions];
    if flags.contains(&true) || binding.filter.is_some() {
        version += &format!(":{flags:?}:{:?}", binding.filter);
    }
    version
}

/// How the stream of a table that cannot be read again has fared since it was [`Seen`].
pub enum Continuity {
    Unbroken,
    /// It has these new partitions, whose changes were not sent from their start.
    NewPartitions(Vec<u32>),
    Broken,
}

impl Seen {
    pub fn of(binding: &CapturedTable, table: &SourceTable) -> Seen {
        let numbered = |field: &String| Some((field.clone(), table.column(field)?.number));
        Seen {
            oid: table.oid,
            columns: binding.readers.keys().filter_map(numbered).collect(),
            coverage: Some(table.coverage().unwrap_or_default()),
        }
    }

    /// Whether the changes of relation `oid` are this table's.
    pub fn has(&self, oid: u32) -> bool {
        self.oid == oid
            || self.coverage.as_ref().is_some_and(|coverage| coverage.contains_key(&oid))
    }

    pub fn continuity(&self, table: &SourceTable) -> Continuity {
        let (Some(before), now) = (&self.coverage, table.coverage().unwrap_or_default()) else {
            return Continuity::Unbroken;
        };
        // A publication of all tables also covers one that is made again.
        let (whole_before, whole_now) = (before.get(&self.oid), now.get(&table.oid));
        if whole_before.is_some() || whole_now.is_some() {
            return if whole_before == whole_now {
                Continuity::Unbroken
            } else {
                Continuity::Broken
            };
        }
        let new: Vec<_> = now.keys().copied().filter(|oid| !before.contains_key(oid)).collect();
        match now.iter().any(|(oid, coverage)| before.get(oid).is_some_and(|was| was != coverage)) {
            true => Continuity::Broken,
            false if new.is_empty() => Continuity::Unbroken,
            false => Continuity::NewPartitions(new),
        }
    }
}
