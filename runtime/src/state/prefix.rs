//! Knows a file by the hash of the records that have been committed from it.
//!
//! The hash is of records rather than bytes, so compressing a file or ending its last line keeps it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Note, State};
use crate::error::counted;
use crate::run::Run;

#[derive(Serialize, Deserialize)]
struct Committed {
    /// None for a fixture.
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
    /// Each run has its own note, so that a file is known at every length that a run left it.
    name: String,
    hash: Sha256,
    pub records: u64,
    noted: u64,
}

impl Prefix {
    /// The longest start of a file that `state` has. `next` gives the file's records, and is false at its end.
    pub fn committed(
        run: &Run,
        state: &State,
        index: usize,
        collection: Option<String>,
        mut next: impl FnMut(&mut Prefix) -> bool,
    ) -> Prefix {
        let notes = state.notes.iter().filter(|((kind, _), _)| kind == Note::File.name());
        // A note's name starts with the first commit of its run.
        let dated = |((_, name), note): (&(String, String), &Value)| {
            Some((name.split('.').next()?.parse::<u64>().ok()?, Committed::deserialize(note).ok()?))
        };
        let mut known: Vec<_> =
            notes.filter_map(dated).filter(|(_, file)| file.collection == collection).collect();
        known.retain(|_| !run.flags.live.no_resume);
        known.sort_by_key(|(commit, file)| (file.records, *commit));

        let (name, path) = (
            format!("{}.{index}", state.commits() + 1),
            crate::input::origin::name(&run.files.given[index].0),
        );
        let namesake =
            known.iter().filter(|(_, file)| file.path == path).max_by_key(|(commit, _)| *commit);
        let mut read = Prefix { collection, path, name, hash: Sha256::new(), records: 0, noted: 0 };
        let (mut longest, mut taken_from) = (read.clone(), None);
        for (commit, file) in &known {
            while read.records < file.records && next(&mut read) {}
            if file.sha256 == read.digest() {
                (longest, taken_from) =
                    (Prefix { noted: read.records, ..read.clone() }, Some((commit, file)));
            }
        }

        let (path, skipped) = (&read.path, counted(longest.records as usize, "line"));
        if let Some((_, file)) = taken_from {
            run.remark(format_args!(
                "note: skipped the first {skipped} of `{path}`, since the state has just the \
                 same from `{}`; --no-resume takes every line",
                file.path
            ));
        }
        if namesake.is_some_and(|(latest, _)| taken_from.is_none_or(|(commit, _)| commit < latest))
        {
            let added = if longest.records == 0 {
                "all of it".into()
            } else {
                format!("all that follows its first {skipped}")
            };
            run.remark(format_args!(
                "warning: `{path}` does not start with what was committed from a file of that name, so {added} is added"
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
