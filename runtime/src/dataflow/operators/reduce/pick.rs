//! The greatest of a changing set of values, and the trace of candidates that it falls back on.
//!
//! All the reducers of an operator share that trace. A candidate's position is a path that leads to
//! its reducer, and then its rank.

use serde::{Deserialize, Serialize};

use crate::dataflow::arrangement::{Batcher, Pinned};
use crate::dataflow::rows::{Document, Key, Row, Update, pack};
use crate::sql::Value;

/// Adds candidates for one key, or takes them back.
pub struct Recorder<'r> {
    pub key: Key<'r>,
    pub path: &'r mut Vec<u8>,
    /// Where new candidates go. `None` if candidates are not kept, or have been recorded already.
    pub staged: Option<&'r mut Batcher>,
}

impl Recorder<'_> {
    /// Records the candidate whose rank the path ends in.
    #[inline]
    pub fn record(&mut self, value: Value<'_>, document: Option<&Document>, diff: isize) {
        if let Some(staged) = &mut self.staged {
            let write = |out: &mut Vec<u8>| pack(out, &[value], &[]);
            staged.open().push_with((self.key, self.path), diff, document.cloned(), write);
        }
    }
}

/// Reads the candidates of one key.
pub struct Candidates<'c> {
    pub key: Key<'c>,
    pub path: &'c mut Vec<u8>,
    /// The trace of candidates. `None` if nothing is ever taken back.
    pub trace: Option<&'c Pinned>,
}

impl<'c> Candidates<'c> {
    fn trace(&self) -> &'c Pinned {
        self.trace.expect("a reduction that takes rows back keeps its candidates")
    }

    /// The greatest candidate under the path whose rank is at most `bound`, or starts with it.
    /// Its position is its rank.
    pub fn greatest(&self, bound: &[u8]) -> Option<Update<'c>> {
        // The least bytes that are greater than all which start with the path and the bound.
        let mut after = [self.path, bound].concat();
        while after.pop_if(|byte| *byte == u8::MAX).is_some() {}
        *after.last_mut().expect("a path starts with a length") += 1;
        let mut cursor = self.trace().cursor(self.key);
        cursor.seek(&after);
        let candidate = cursor.previous()?;
        Some(Update { position: candidate.position.strip_prefix(&self.path[..])?, ..candidate })
    }

    /// The candidates under the path whose ranks start with `prefix`, in order. The position of each
    /// is the rest of its rank.
    pub fn starting_with(&self, prefix: &[u8]) -> impl Iterator<Item = Update<'c>> + use<'c> {
        let (start, mut cursor) = ([self.path, prefix].concat(), self.trace().cursor(self.key));
        cursor.seek(&start);
        cursor.map_while(move |each| {
            Some(Update { position: each.position.strip_prefix(&start[..])?, ..each })
        })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Pick {
    /// The best value's rank, and then a row that holds it. It is empty if there is no value.
    #[serde(with = "serde_bytes")]
    best: Vec<u8>,
    rank_length: u32,
    #[serde(skip)]
    pub document: Option<Document>,
    /// True if the best value may have been taken back. No candidate outranks it even then.
    #[serde(skip)]
    is_stale: bool,
}

impl Pick {
    #[inline]
    fn rank(&self) -> &[u8] {
        &self.best[..self.rank_length as usize]
    }

    #[inline]
    pub fn value(&self) -> Value<'_> {
        Row::of(&self.best[self.rank_length as usize..]).get(0)
    }

    fn set(&mut self, rank: &[u8], value: Value<'_>, document: Option<&Document>) {
        self.best.clear();
        self.best.extend_from_slice(rank);
        pack(&mut self.best, &[value], &[]);
        (self.rank_length, self.document) = (rank.len() as u32, document.cloned());
    }

    #[inline]
    pub fn update(
        &mut self,
        rank: &[u8],
        value: Value<'_>,
        document: Option<&Document>,
        diff: isize,
    ) {
        match diff > 0 {
            _ if rank < self.rank() => {}
            true => self.set(rank, value, document),
            false => self.is_stale = true,
        }
    }

    /// Falls back on the greatest candidate, if the best may have been taken back.
    #[inline]
    pub fn settle(&mut self, candidates: &Candidates) {
        if std::mem::take(&mut self.is_stale) {
            match candidates.greatest(self.rank()) {
                Some(Update { position, row, .. }) => self.set(position, row.get(0), row.document),
                None => *self = Pick::default(),
            }
        }
    }
}

/// Turns ascending order into descending, for bytes that are not a prefix of one another.
#[inline]
pub fn invert(rank: &mut [u8]) {
    rank.iter_mut().for_each(|byte| *byte = !*byte);
}
