//! The pages of a sorted batch. They are the same in memory and on disk.
//!
//! A slotted page has bytes at its front, and an entry of `N` words for each item at its back. The
//! first word is where the item's bytes start, and one more entry marks where the last item's end.

use std::sync::Arc;

use crate::dataflow::rows::{Document, prefetch};
use crate::dataflow::storage::{Bytes, Page};

/// How many items a page of each kind has. Those that one key needs take microseconds to read.
pub const HASHES: usize = 1024;
pub const KEYS: usize = 64;
pub const UPDATES: usize = 64;
pub const DOCUMENTS: usize = 16;

/// Where the page has the entry of item number `index`, and the next one.
#[inline(always)]
pub fn entry_bytes<const N: usize>(page: &[u8], index: usize) -> &[u8] {
    &page[page.len() - 4 * N * (index + 2)..][..8 * N]
}

/// The entry of item number `index`, and the next one.
#[inline(always)]
pub fn entries<const N: usize>(page: &[u8], index: usize) -> [[u32; N]; 2] {
    let words = entry_bytes::<N>(page, index).as_chunks().0;
    [N, 0].map(|first| std::array::from_fn(|word| u32::from_le_bytes(words[first + word])))
}

#[derive(Default)]
pub struct SlottedPage<const N: usize> {
    pub bytes: Vec<u8>,
    pub entries: Vec<[u32; N]>,
}

impl<const N: usize> SlottedPage<N> {
    /// Where the next item's bytes will start.
    #[inline]
    pub fn end(&self) -> u32 {
        self.bytes.len().try_into().expect("a page is under 4 GiB")
    }

    /// Ends the page with the entry `last`, and starts another.
    pub fn turn(&mut self, last: [u32; N]) -> Bytes {
        self.entries.push(last);
        let start = self.bytes.len();
        self.bytes.resize(start + 4 * N * self.entries.len(), 0);
        let places = self.bytes[start..].chunks_exact_mut(4 * N);
        for (place, entry) in places.zip(self.entries.drain(..).rev()) {
            place.copy_from_slice(entry.map(u32::to_le_bytes).as_flattened());
        }
        let page = Bytes::from(&self.bytes[..]);
        self.bytes.clear();
        page
    }
}

/// Documents are shared with other batches and rows, until they have been to disk.
pub type Block = Arc<[Document]>;

impl Page for Block {
    fn size(&self) -> usize {
        self.iter().map(|document| document.len() + 2 * size_of::<Document>()).sum()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|document| prefetch(&**document));
        for document in self.iter() {
            out.extend_from_slice(&(document.len() as u32).to_le_bytes());
            out.extend_from_slice(document);
        }
    }

    fn decode(mut bytes: &[u8]) -> Self {
        let next = || {
            let (length, rest) = bytes.split_first_chunk()?;
            let document;
            (document, bytes) = rest.split_at(u32::from_le_bytes(*length) as usize);
            Some(Document::from(document))
        };
        std::iter::from_fn(next).collect()
    }
}
