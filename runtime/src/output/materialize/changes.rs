//! What a commit does to the collections that destinations keep.

use xxhash_rust::xxh3::xxh3_64;

use crate::input::chunk::Ending;
use crate::spec::CollectionId;

#[derive(Clone, Copy)]
pub struct Change<'c> {
    pub key: &'c [u8],
    pub existed: bool,
    /// `None` if the row has gone.
    pub document: Option<&'c [u8]>,
}

/// Some changes to one collection, with at most one for each key.
#[derive(Default)]
pub struct Changes {
    text: Vec<u8>,
    /// Where each key ends and where its document does, and whether it had one before.
    ends: Vec<(usize, usize, bool)>,
    /// What they add to the sum of the hashes of the collection's documents.
    digest: u64,
}

impl Changes {
    pub fn push(&mut self, key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>) {
        self.digest = self
            .digest
            .wrapping_add(after.map_or(0, xxh3_64))
            .wrapping_sub(before.map_or(0, xxh3_64));
        let key_end = self.text.len() + key.len();
        self.text.extend_from_slice(key);
        self.text.extend_from_slice(after.unwrap_or_default());
        self.ends.push((key_end, self.text.len(), before.is_some()));
    }

    fn iter(&self) -> impl Iterator<Item = Change<'_>> {
        self.ends.iter().scan(0, |start, &(key_end, end, existed)| {
            let key = &self.text[std::mem::replace(start, end)..key_end];
            Some(Change {
                key,
                existed,
                document: Some(&self.text[key_end..end]).filter(|text| !text.is_empty()),
            })
        })
    }
}

pub struct Commit {
    pub number: u64,
    pub more_is_stored: bool,
    /// About how much memory it takes.
    pub bytes: usize,
    parts: Vec<(CollectionId, Changes)>,
}

impl Commit {
    pub fn new(ending: &Ending, parts: Vec<(CollectionId, Changes)>) -> Commit {
        let bytes = parts
            .iter()
            .map(|(_, part)| part.text.len() + size_of_val(&part.ends[..]))
            .sum::<usize>()
            + 256;
        Commit { number: ending.number, more_is_stored: ending.more_is_stored, bytes, parts }
    }

    fn parts_of(&self, id: CollectionId) -> impl Iterator<Item = &Changes> {
        self.parts.iter().filter(move |(of, _)| *of == id).map(|(_, part)| part)
    }

    pub fn changes(&self, id: CollectionId) -> impl Iterator<Item = Change<'_>> {
        self.parts_of(id).flat_map(Changes::iter)
    }

    /// The digest of collection `id` after this commit, given that before it.
    pub fn digest(&self, id: CollectionId, before: u64) -> u64 {
        self.parts_of(id).fold(before, |digest, part| digest.wrapping_add(part.digest))
    }
}
