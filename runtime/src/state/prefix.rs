//! Knows a file by the hash of the records that have been committed from it.
//!
//! The hash is of records rather than bytes, so compressing a file or ending its last line keeps it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Note, State};
use crate::error::tell;

#[derive(Serialize, Deserialize)]
struct Committed {
    /// None for a fixture.
    collection: Option<String>,
    records: u64,
    sha256: String,
    /// Only for a warning.
    path: String,
}

/// What has been read of one file.
#[derive(Clone)]
pub struct Prefix {
    collection: Option<String>,
    path: String,
    /// Each run has its own note, so that a file is known at every length that a run left it.
    name: String,
    hash: Sha256,
    pub records: u64,
    noted: u64,
}

impl Prefix {
    /// The longest start of a file that `state` has. `next` gives the file's records, and is false at its end.
    pub fn committed(
        state: &State,
        index: usize,
        path: String,
        collection: Option<String>,
        mut next: impl FnMut(&mut Prefix) -> bool,
    ) -> Prefix {
        let notes = state.notes.iter().filter(|((kind, _), _)| kind == Note::File.name());
        let mut known: BTreeMap<u64, Vec<Committed>> = BTreeMap::new();
        for file in notes
            .filter_map(|(_, note)| Committed::deserialize(note).ok())
            .filter(|file| file.collection == collection)
        {
            known.entry(file.records).or_default().push(file);
        }
        let name = format!("{}.{index}", state.commits() + 1);
        let mut read = Prefix { collection, path, name, hash: Sha256::new(), records: 0, noted: 0 };
        let mut longest = read.clone();
        for (records, files) in &known {
            while read.records < *records && next(&mut read) {}
            if files.iter().any(|file| file.sha256 == read.digest()) {
                longest = Prefix { noted: read.records, ..read.clone() };
            }
        }
        if longest.records == 0 && known.values().flatten().any(|file| file.path == read.path) {
            tell(format_args!(
                "warning: `{}` does not start with what was committed from a file of that name, so all of it is added",
                read.path
            ));
        }
        longest
    }

    pub fn add(&mut self, record: &[u8]) {
        self.hash.update(record);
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
