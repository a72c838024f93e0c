//! Sorts lines, on disk if they outgrow memory: those of `--sorted`, and those of a compaction.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Bytes, Folder, PageFile};
use crate::error::{Error, Result};
use crate::run::memory::{Charge, Memory};
use crate::spec::CollectionId;

/// How many lines are written to a page, and are handed to the sorter at once.
pub const PAGE_LINES: usize = 128;

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SortedLine {
    /// Lines sort by this, and then by their keys.
    pub rank: usize,
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    pub collection: CollectionId,
    #[serde(with = "serde_bytes")]
    pub document: Vec<u8>,
}

pub struct Sorter {
    lines: Vec<SortedLine>,
    charge: Charge,
    /// The sorted runs on disk, each with its number of pages.
    runs: Vec<(Arc<PageFile>, usize)>,
    folder: Arc<Folder>,
}

/// Reads the lines of one run.
struct Reader {
    lines: std::vec::IntoIter<SortedLine>,
    pages: Option<(Arc<PageFile>, std::ops::Range<usize>)>,
}

impl Reader {
    fn next(&mut self) -> Result<Option<SortedLine>> {
        if self.lines.len() == 0
            && let Some((file, pages)) = &mut self.pages
            && let Some(page) = pages.next()
        {
            let decode = |page: &[u8]| bincode::deserialize(page).expect("its checksum holds");
            let lines: Vec<_> = file
                .read(page, decode)
                .map_err(|cause| Error::io("read sorted lines back from disk", &cause))?;
            self.lines = lines.into_iter();
        }
        Ok(self.lines.next())
    }
}

impl Sorter {
    pub fn new(memory: &Arc<Memory>, folder: &Arc<Folder>) -> Sorter {
        let (charge, folder) = (Charge::new(memory), folder.clone());
        Sorter { lines: Vec::new(), charge, runs: Vec::new(), folder }
    }

    pub fn add(&mut self, lines: &mut Vec<SortedLine>) -> Result<()> {
        let size =
            |line: &SortedLine| size_of_val(line) + line.key.capacity() + line.document.capacity();
        self.charge.add(lines.iter().map(size).sum());
        self.lines.append(lines);
        if self.charge.is_excessive() {
            let (file, lines) = (PageFile::new(&self.folder), self.take_held());
            let page = |lines| {
                Bytes::from(bincode::serialize(lines).expect("lines can be written to memory"))
            };
            let written = file.append(lines.chunks(PAGE_LINES).map(page).enumerate());
            written.map_err(|cause| self.folder.cannot_write(&cause))?;
            self.runs.push((file, lines.len().div_ceil(PAGE_LINES)));
        }
        Ok(())
    }

    fn take_held(&mut self) -> Vec<SortedLine> {
        self.charge.clear();
        self.lines.sort_unstable();
        std::mem::take(&mut self.lines)
    }

    /// Takes all the lines.
    pub fn take(&mut self) -> Result<Sorted> {
        let mut readers = vec![Reader { lines: self.take_held().into_iter(), pages: None }];
        readers.extend(self.runs.drain(..).map(|(file, pages)| Reader {
            lines: Vec::new().into_iter(),
            pages: Some((file, 0..pages)),
        }));
        let mut heads = BinaryHeap::new();
        for (number, reader) in readers.iter_mut().enumerate() {
            heads.extend(reader.next()?.map(|line| Reverse((line, number))));
        }
        Ok(Sorted { readers, heads })
    }

    /// Gives `visit` all the lines in order, and forgets them.
    pub fn drain(&mut self, mut visit: impl FnMut(SortedLine) -> Result<()>) -> Result<()> {
        let mut sorted = self.take()?;
        while let Some(line) = sorted.next_if(|_| true)? {
            visit(line)?;
        }
        Ok(())
    }
}

/// Merges the runs of a sorter.
pub struct Sorted {
    readers: Vec<Reader>,
    /// The next line of each reader, with the reader's number.
    heads: BinaryHeap<Reverse<(SortedLine, usize)>>,
}

impl Sorted {
    pub fn next_if(
        &mut self,
        test: impl FnOnce(&SortedLine) -> bool,
    ) -> Result<Option<SortedLine>> {
        let least = self.heads.peek_mut().filter(|head| test(&head.0.0));
        let Some(Reverse((line, number))) = least.map(PeekMut::pop) else { return Ok(None) };
        self.heads.extend(self.readers[number].next()?.map(|next| Reverse((next, number))));
        Ok(Some(line))
    }
}
