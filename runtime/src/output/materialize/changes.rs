//! What a commit does to the collections that destinations keep.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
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
/// A merge holds a page of each of its parts, and so takes no more than that either.
const PAGE_BYTES: usize = 32 << 10;
pub const MERGED_PARTS: usize = HELD_BYTES / PAGE_BYTES;

#[derive(Clone, Copy)]
pub struct Change<'c> {
    pub key: &'c [u8],
    pub existed: bool,
    /// `None` if the row has gone.
    pub document: Option<&'c [u8]>,
}

impl<'c> Change<'c> {
    /// A sort key that is close to the order of a database's index, which fills several times as
    /// fast in order as at random.
    pub fn order(&self) -> (usize, &'c [u8]) {
        (self.key.iter().skip(1).take_while(|byte| byte.is_ascii_digit()).count(), self.key)
    }

    fn packed_len(&self) -> usize {
        1 + 2 * size_of::<u32>() + self.key.len() + self.document.map_or(0, <[u8]>::len)
    }

    fn pack(&self, out: &mut Vec<u8>) {
        let parts = [self.key, self.document.unwrap_or_default()];
        out.push(self.existed.into());
        out.extend(parts.map(|part| (part.len() as u32).to_le_bytes()).as_flattened());
        parts.iter().for_each(|part| out.extend_from_slice(part));
    }
}

/// Some changes to one collection, with at most one for each key.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Changes {
    /// For each change: whether the key had a document, the lengths of the key and the new
    /// document, and then their bytes.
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
        Change { key, existed: before.is_some(), document: after }.pack(&mut self.packed);
    }

    /// The same changes in their [order](Change::order), cut into pages.
    pub fn into_pages(self) -> Pages {
        let mut changes = Vec::from_iter(unpack(&self.packed).map(|each| (each.order(), each)));
        changes.sort_unstable_by_key(|(order, _)| *order);
        let (mut pages, mut page) = (Vec::new(), Vec::new());
        for (index, (_, change)) in changes.iter().enumerate() {
            change.pack(&mut page);
            if page.len() >= PAGE_BYTES || index + 1 == changes.len() {
                pages.push(Bytes::from(&page[..]));
                page.clear();
            }
        }
        Pages { pages, digest: self.digest }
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

pub struct Pages {
    pages: Vec<Bytes>,
    digest: u64,
}

enum Body {
    Held(Vec<Bytes>),
    /// With the numbers of its pages.
    Spilled(Arc<PageFile>, Range<usize>),
}

pub struct Part {
    collection: CollectionId,
    digest: u64,
    body: Body,
}

impl Part {
    /// Its changes, to [`unpack`].
    pub fn pages(&self) -> Box<dyn Iterator<Item = Result<Bytes>> + '_> {
        match &self.body {
            Body::Held(pages) => Box::new(pages.iter().cloned().map(Ok)),
            Body::Spilled(file, numbers) => Box::new(numbers.clone().map(|number| {
                file.read(number, |page| Bytes::from(page))
                    .map_err(|cause| Error::io("read changes back from disk", &cause))
            })),
        }
    }
}

/// How far a merge has got in one part. The one whose change is to come first is the greatest.
struct Cursor<'p> {
    page: Bytes,
    at: usize,
    later: Box<dyn Iterator<Item = Result<Bytes>> + 'p>,
}

impl Cursor<'_> {
    fn change(&self) -> Change<'_> {
        unpack(&self.page[self.at..]).next().expect("a cursor leaves a page at its end")
    }
}

impl Ord for Cursor<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.change().order().cmp(&self.change().order())
    }
}

impl PartialOrd for Cursor<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Cursor<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Cursor<'_> {}

/// The changes of all the `parts` in their [order](Change::order), as pages.
pub fn merged<'p>(parts: &[&'p Part]) -> Result<impl Iterator<Item = Result<Bytes>> + use<'p>> {
    let mut cursors = BinaryHeap::new();
    for mut later in parts.iter().map(|part| part.pages()) {
        cursors.extend(later.next().transpose()?.map(|page| Cursor { page, at: 0, later }));
    }
    let mut page = Vec::new();
    let mut next_page = move || {
        page.clear();
        while page.len() < PAGE_BYTES
            && let Some(mut first) = cursors.peek_mut()
        {
            first.change().pack(&mut page);
            let end = first.at + first.change().packed_len();
            if end < first.page.len() {
                first.at = end;
                continue;
            }
            match first.later.next().transpose()? {
                Some(next) => (first.page, first.at) = (next, 0),
                None => drop(PeekMut::pop(first)),
            }
        }
        Ok((!page.is_empty()).then(|| Bytes::from(&page[..])))
    };
    Ok(std::iter::from_fn(move || next_page().transpose()))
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
        Pages { pages, digest }: Pages,
        folder: &Arc<Folder>,
    ) -> Result<()> {
        self.bytes += pages.iter().map(|page| page.len()).sum::<usize>();
        let body = if self.bytes <= HELD_BYTES {
            Body::Held(pages)
        } else {
            let (file, count) = self.spilled.get_or_insert_with(|| (PageFile::new(folder), 0));
            let numbers = *count..*count + pages.len();
            file.append(numbers.clone().zip(pages)).map_err(|cause| folder.cannot_write(&cause))?;
            *count = numbers.end;
            Body::Spilled(file.clone(), numbers)
        };
        self.parts.push(Part { collection, digest, body });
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
