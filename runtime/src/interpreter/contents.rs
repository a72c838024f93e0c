//! What the interpreter holds of one collection.

use std::rc::Rc;

use foldhash::HashMap;

use crate::clock::Clock;
use crate::log::Entry;
use crate::run::{Identity, Run};
use crate::spec::{Collection, CollectionId, Kind};
use crate::{arrival, json};

pub type Key = Rc<[u8]>;

pub struct Row {
    /// Canonical text, since trees take several times the memory.
    pub document: Box<[u8]>,
    pub arrival: Vec<u8>,
    pub clock: Option<Clock>,
}

#[derive(Default)]
pub struct Contents {
    /// A table's live rows, or a log derivation's results.
    pub rows: HashMap<Key, Row>,
    /// The documents that log derivations have yet to read.
    pub fresh: Vec<Entry>,
    /// Every document so far, if a table derivation reads them.
    pub history: Vec<Entry>,
    /// This commit's lines of `--changes`.
    pub changes: Vec<(Key, Vec<u8>)>,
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
            writes_changes: run.flags.output.changes && run.selection.written[id],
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
    pub fn set_result(&mut self, collection: &Collection, key: Key, document: Option<Vec<u8>>) {
        let before = self.rows.remove(&key);
        if self.writes_changes {
            let line = collection.change(
                &key,
                before.as_ref().map(|row| &*row.document),
                document.as_deref(),
            );
            self.changes.extend(line.map(|line| (key.clone(), line)));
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
            self.changes.extend(collection.change(key, old, new).map(|line| (key.clone(), line)));
        }
        if has_history {
            self.changes.sort_by_cached_key(|(key, _)| arrival::of_change(commit, key));
            for (key, line) in self.changes.clone() {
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
