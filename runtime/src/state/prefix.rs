//! Knows a file by the hash of the records that have been committed from it.
//!
//! The hash is of records rather than bytes, so compressing a file or ending its last line keeps it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Note, State};
use crate::error::counted;

#[derive(Serialize, Deserialize)]
struct Committed {
    /// The collection that the file holds, or `None` for a fixture.
    collection: Option<String>,
    records: u64,
    sha256: String,
    /// Only for messages.
    path: String,
}

/// What has been read of one file.
#[derive(Clone)]
pub struct Prefix {
    collection: Option<String>,
    path: String,
    /// The name of this run's note. Each run has its own, so that a file is known at every length
    /// that a run left it.
    name: String,
    hash: Sha256,
    pub records: u64,
    noted: u64,
}

/// By number of records: each note, with the first commit of its run, in that order.
type NotesByLength = BTreeMap<u64, Vec<(u64, Committed)>>;

/// What earlier runs have committed of files.
pub struct KnownFiles {
    /// The notes of each collection's files. Those of fixtures have no collection.
    by_length: BTreeMap<Option<String>, NotesByLength>,
    /// The first commit of the last run that read each path.
    by_path: BTreeMap<(Option<String>, String), u64>,
    next_commit: u64,
}

/// What the user is to be told of a file.
pub struct Remarks {
    pub skipped: Option<String>,
    /// What is skipped came from a file of its name.
    pub is_same_name: bool,
    pub rewritten: Option<String>,
}

impl KnownFiles {
    pub fn new(state: &State, knows_none: bool) -> KnownFiles {
        let notes = state.notes.iter().filter(|((kind, _), _)| kind == Note::File.name());
        // A note's name starts with the first commit of its run.
        let dated = |((_, name), note): (&(String, String), &Value)| {
            Some((name.split('.').next()?.parse::<u64>().ok()?, Committed::deserialize(note).ok()?))
        };
        let mut notes: Vec<_> = notes.filter(|_| !knows_none).filter_map(dated).collect();
        notes.sort_by_key(|(commit, _)| *commit);
        let (by_length, by_path) = Default::default();
        let mut known = KnownFiles { by_length, by_path, next_commit: state.commits() + 1 };
        for (commit, file) in notes {
            known.by_path.insert((file.collection.clone(), file.path.clone()), commit);
            let of_collection = known.by_length.entry(file.collection.clone()).or_default();
            of_collection.entry(file.records).or_default().push((commit, file));
        }
        known
    }

    /// The longest start that the state has of the file at `path`, which is a `part` of an `input`.
    /// `next` adds the file's records, and is false at its end.
    pub fn committed(
        &self,
        collection: Option<String>,
        path: String,
        (input, part): (usize, usize),
        mut next: impl FnMut(&mut Prefix) -> bool,
    ) -> (Prefix, Remarks) {
        let namesake = self.by_path.get(&(collection.clone(), path.clone()));
        let lengths = self.by_length.get(&collection).into_iter().flatten();
        let name = format!("{}.{input}.{part}", self.next_commit);
        let mut read = Prefix { collection, path, name, hash: Sha256::new(), records: 0, noted: 0 };
        let (mut longest, mut taken_from) = (read.clone(), None);
        for (length, files) in lengths {
            while read.records < *length && next(&mut read) {}
            if read.records < *length {
                break;
            }
            let digest = read.digest();
            if let Some(found) = files.iter().rfind(|(_, file)| file.sha256 == digest) {
                (longest, taken_from) =
                    (Prefix { noted: read.records, ..read.clone() }, Some(found));
            }
        }

        let (path, lines) = (&read.path, counted(longest.records as usize, "line"));
        let skipped = taken_from.map(|(_, file)| {
            format!(
                "note: skipped the first {lines} of `{path}`, since the state has just the same \
                 from `{}`; --no-resume takes every line",
                file.path
            )
        });
        let is_rewritten =
            namesake.is_some_and(|latest| taken_from.is_none_or(|(commit, _)| commit < latest));
        let added = match longest.records {
            0 => "all of it".into(),
            _ => format!("all that follows its first {lines}"),
        };
        let rewritten = is_rewritten.then(|| {
            format!("warning: `{path}` does not start with what was committed from a file of that name, so {added} is added")
        });
        let is_same_name = taken_from.is_some_and(|(_, file)| file.path == *path);
        (longest, Remarks { skipped, is_same_name, rewritten })
    }
}

impl Prefix {
    /// A converted record counts by its `digest`.
    pub fn add(&mut self, record: &[u8], digest: Option<u64>) {
        self.hash.update(digest.map(u64::to_le_bytes).as_ref().map_or(record, |bytes| bytes));
        self.hash.update(b"\n");
        self.records += 1;
    }

    fn digest(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }

    /// What to store with a commit, if more has been read since the last.
    pub fn note(&mut self) -> Option<(Note, String, Value)> {
        (std::mem::replace(&mut self.noted, self.records) < self.records).then(|| {
            let file = Committed {
                collection: self.collection.clone(),
                records: self.records,
                sha256: self.digest(),
                path: self.path.clone(),
            };
            (Note::File, self.name.clone(), json!(file))
        })
    }
}
