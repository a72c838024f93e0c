//! What the interpreter holds of one collection.

use std::rc::Rc;

use foldhash::HashMap;

use crate::json;
use crate::lambda::log::Entry;
use crate::run::{Identity, Run};
use crate::semantics::arrival;
use crate::semantics::clock::Clock;
use crate::spec::{Collection, CollectionId, Kind};

pub type Key = std::sync::Arc<[u8]>;

pub struct Row {
    /// Canonical text, since trees take several times the memory.
    pub document: Box<[u8]>,
    pub arrival: Vec<u8>,
    pub clock: Option<Clock>,
}

#[derive(Clone)]
pub struct Changed {
    pub key: Key,
    pub before: Option<Box<[u8]>>,
    pub after: Option<Box<[u8]>>,
}

impl Changed {
    fn of(key: &Key, before: Option<&[u8]>, after: Option<&[u8]>) -> Option<Changed> {
        (before != after).then(|| Changed {
            key: key.clone(),
            before: before.map(Box::from),
            after: after.map(Box::from),
        })
    }
}

#[derive(Default)]
pub struct Contents {
    /// A table's live rows, or a log derivation's results.
    pub rows: HashMap<Key, Row>,
    /// The documents that log derivations have yet to read.
    pub fresh: Vec<Entry>,
    /// Every document so far, if a table derivation reads them.
    pub history: Vec<Entry>,
    /// The documents that this commit has changed, if the run writes those.
    pub changes: Vec<Changed>,
    /// Whether this commit may have changed anything.
    pub touched: bool,
    read_by_logs: bool,
    read_by_tables: bool,
    writes_changes: bool,
    latest_clock: Option<Clock>,
}

impl Contents {
    pub fn new(run: &Run, id: CollectionId) -> Self {
        let read_by = |kind| {
            run.pipeline
                .readers(id, &run.selection)
                .any(|(reader, t)| reader.kind == kind && !t.reads_rows)
        };
        Contents {
            read_by_logs: read_by(Kind::Log),
            read_by_tables: read_by(Kind::Table),
            writes_changes: run.wants_changes(id),
            ..Contents::default()
        }
    }

    /// Adds a document to the collection's history.
    pub fn record(&mut self, entry: Entry) {
        self.touched = true;
        if self.read_by_tables {
            self.history.push(entry.clone());
        }
        if self.read_by_logs {
            self.fresh.push(entry);
        }
    }

    /// Sets one result of a log derivation.
    pub fn set_result(&mut self, key: Key, document: Option<Vec<u8>>) {
        let before = self.rows.remove(&key);
        if self.writes_changes {
            self.changes.extend(Changed::of(
                &key,
                before.as_ref().map(|row| &*row.document),
                document.as_deref(),
            ));
        }
        self.rows.extend(document.map(|document| {
            (key, Row { document: document.into(), arrival: Vec::new(), clock: None })
        }));
    }

    /// Sets the rows of a derived table. The difference is its history, in key order.
    pub fn replace_rows(&mut self, collection: &Collection, commit: u64, rows: HashMap<Key, Row>) {
        let before = std::mem::replace(&mut self.rows, rows);
        self.touched = true;
        let has_history = self.read_by_logs || self.read_by_tables;
        if !has_history && !self.writes_changes {
            return;
        }
        let gone = before.keys().filter(|key| !self.rows.contains_key(*key));
        for key in self.rows.keys().chain(gone) {
            let [old, new] =
                [&before, &self.rows].map(|rows| rows.get(key).map(|row| &*row.document));
            self.changes.extend(Changed::of(key, old, new));
        }
        if has_history {
            self.changes.sort_by_cached_key(|changed| arrival::of_change(commit, &changed.key));
            for Changed { key, before, after } in self.changes.clone() {
                let mut line = Vec::new();
                collection.write_change(&mut line, &key, before.is_some(), after.as_deref());
                let own = self.rows.get(&key).and_then(|row| row.clock);
                self.latest_clock = self.latest_clock.max(own);
                self.record(Entry {
                    document: Rc::new(json::to_value(&line)),
                    arrival: arrival::of_change(commit, &key),
                    identity: Identity::Key(key),
                    line: None,
                    clock: own.or(self.latest_clock),
                });
            }
        }
    }

    pub fn end_step(&mut self) {
        self.fresh.clear();
    }

    pub fn end_commit(&mut self) {
        self.end_step();
        self.changes.clear();
        self.touched = false;
    }
}
