//! What a commit does to the collections that destinations keep.

use std::borrow::Cow;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::spec::CollectionId;
use crate::state::{Bytes, Folder, PageFile};

/// A writer hands over its changes once they take this much.
const PART_BYTES: usize = 4 << 20;
/// The parts of a commit wait on disk once they take more than this, as a first load does.
pub const HELD_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Change<'c> {
    pub key: &'c [u8],
    pub existed: bool,
    /// `None` if the row has gone.
    pub document: Option<&'c [u8]>,
}

/// Some changes to one collection, with at most one for each key.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Changes {
    /// For each: whether it had a document, the lengths of its key and its new document, and those.
    #[serde(with = "serde_bytes")]
    packed: Vec<u8>,
    /// What they add to the sum of the hashes of the collection's documents.
    digest: u64,
}

impl Changes {
    pub fn push(&mut self, key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>) {
        self.digest = self
            .digest
            .wrapping_add(after.map_or(0, xxh3_64))
            .wrapping_sub(before.map_or(0, xxh3_64));
        let after = after.unwrap_or_default();
        self.packed.push(before.is_some().into());
        self.packed
            .extend([key, after].map(|part| (part.len() as u32).to_le_bytes()).as_flattened());
        self.packed.extend_from_slice(key);
        self.packed.extend_from_slice(after);
    }

    pub fn is_full(&self) -> bool {
        self.packed.len() >= PART_BYTES
    }
}

pub fn unpack(mut packed: &[u8]) -> impl Iterator<Item = Change<'_>> {
    std::iter::from_fn(move || {
        let (existed, rest) = packed.split_first()?;
        let (key_length, rest) = rest.split_first_chunk()?;
        let (document_length, rest) = rest.split_first_chunk()?;
        let (key, rest) = rest.split_at(u32::from_le_bytes(*key_length) as usize);
        let document;
        (document, packed) = rest.split_at(u32::from_le_bytes(*document_length) as usize);
        Some(Change {
            key,
            existed: *existed > 0,
            document: (!document.is_empty()).then_some(document),
        })
    })
}

enum Body {
    Held(Vec<u8>),
    /// The number of its page.
    Spilled(Arc<PageFile>, usize),
}

pub struct Part {
    collection: CollectionId,
    pub bytes: usize,
    digest: u64,
    body: Body,
}

impl Part {
    /// Its changes, to [`unpack`].
    pub fn load(&self) -> Result<Cow<'_, [u8]>> {
        match &self.body {
            Body::Held(packed) => Ok(packed.into()),
            Body::Spilled(file, page) => file
                .read(*page, |packed| packed.to_vec().into())
                .map_err(|cause| Error::io("read changes back from disk", &cause)),
        }
    }
}

#[derive(Default)]
pub struct Commit {
    pub number: u64,
    pub more_is_stored: bool,
    pub bytes: usize,
    parts: Vec<Part>,
    spilled: Option<(Arc<PageFile>, usize)>,
    /// The collections that start with rows which it does not list, each with their digest.
    pub resumed: Vec<(CollectionId, u64)>,
}

impl Commit {
    pub fn add(
        &mut self,
        collection: CollectionId,
        changes: Changes,
        folder: &Arc<Folder>,
    ) -> Result<()> {
        let Changes { packed, digest } = changes;
        let bytes = packed.len();
        self.bytes += bytes;
        let body = if self.bytes <= HELD_BYTES {
            Body::Held(packed)
        } else {
            let (file, pages) = self.spilled.get_or_insert_with(|| (PageFile::new(folder), 0));
            file.append([(*pages, Bytes::from(packed))])
                .map_err(|cause| folder.cannot_write(&cause))?;
            *pages += 1;
            Body::Spilled(file.clone(), *pages - 1)
        };
        self.parts.push(Part { collection, bytes, digest, body });
        Ok(())
    }

    /// The commit as `ending` ends it. Even an empty one takes some room in a queue.
    pub fn ended(self, ending: &Ending) -> Commit {
        let (number, more_is_stored) = (ending.number, ending.more_is_stored);
        Commit { number, more_is_stored, bytes: self.bytes + 256, ..self }
    }

    pub fn parts_of(&self, id: CollectionId) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(move |part| part.collection == id)
    }

    /// The digest of the rows that collection `id` starts with, if the commit does not list them.
    pub fn unlisted(&self, id: CollectionId) -> Option<u64> {
        self.resumed.iter().find(|(own, _)| *own == id).map(|(_, digest)| *digest)
    }

    /// The digest of collection `id` after this commit, given that before it.
    pub fn digest(&self, id: CollectionId, before: u64) -> u64 {
        let parts = self.parts_of(id).map(|part| part.digest);
        parts.chain(self.unlisted(id)).fold(before, u64::wrapping_add)
    }
}
