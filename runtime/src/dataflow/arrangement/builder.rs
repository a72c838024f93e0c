//! Makes a sorted batch of updates that come in order.

use std::ops::Range;
use std::rc::Rc;

use super::sorted_batch::{Entry, KeyStart, PAGE, Page, SortedBatch};
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Document, Key, Update, leading_bytes};

pub struct Builder {
    batch: SortedBatch,
    page: Page,
    block: Vec<Document>,
}

impl Builder {
    pub fn new(meter: Meter) -> Builder {
        let mut batch = SortedBatch::default();
        batch.meter = meter;
        Builder { batch, page: Page::default(), block: Vec::new() }
    }

    /// For the merge of `sources`. If it `takes_blocks`, their documents are its own from the start.
    pub fn merging(sources: [&SortedBatch; 2], takes_blocks: bool) -> Builder {
        let mut builder = Builder::new(sources[0].meter.clone());
        let batch = &mut builder.batch;
        for source in sources {
            batch.last_position = batch.last_position.max(source.last_position);
            batch.documents.extend(source.documents.iter().filter(|_| takes_blocks).cloned());
        }
        let larger = sources.into_iter().max_by_key(|source| source.keys.len());
        larger.into_iter().for_each(|larger| {
            batch.hashes.reserve(larger.hashes.len());
            batch.starts.reserve(larger.starts.len());
            batch.keys.reserve(larger.keys.len());
        });
        builder
    }

    /// The updates that are added next have this key. At least one must follow.
    #[inline]
    pub fn set_key(&mut self, key: Key<'_>) {
        let SortedBatch { hashes, starts, keys, len, .. } = &mut self.batch;
        let is_last = hashes.last() == Some(&key.hash)
            && starts.last().is_some_and(|start| keys[start.bytes..] == *key.bytes);
        if !is_last {
            hashes.push(key.hash);
            starts.push(KeyStart { bytes: keys.len(), updates: *len });
            keys.extend_from_slice(key.bytes);
        }
    }

    #[inline]
    pub fn push(&mut self, Update { key, position, row, diff }: Update<'_>) {
        self.set_key(key);
        self.batch.last_position = self.batch.last_position.max(leading_bytes(position));
        let (start, document) = (self.page.bytes.len() as u32, self.number(row.document));
        self.page.bytes.extend_from_slice(position);
        let diff = diff.try_into().expect("a row has under 2^31 copies");
        self.add_entry(Entry {
            position: start,
            row: self.page.bytes.len() as u32,
            document,
            diff,
        });
        self.page.bytes.extend_from_slice(row.bytes);
        self.turn_full_page();
    }

    /// Copies some updates of `source`. If its blocks were taken, they start at `first_block`.
    #[inline]
    pub fn copy(
        &mut self,
        source: &SortedBatch,
        mut range: Range<usize>,
        first_block: Option<usize>,
    ) {
        while !range.is_empty() {
            let (Page { entries, bytes }, first) =
                (&source.pages[range.start / PAGE], range.start % PAGE);
            let count = range.len().min(PAGE - first).min(PAGE - self.page.entries.len());
            let (start, end) = (entries[first].position, entries[first + count].position);
            let shift = (self.page.bytes.len() as u32).wrapping_sub(start);
            self.page.bytes.extend_from_slice(&bytes[start as usize..end as usize]);
            for entry in &entries[first..first + count] {
                let document = match first_block {
                    _ if entry.document == 0 => 0,
                    Some(block) => entry.document + (block * PAGE) as u32,
                    None => self.number(source.document(*entry)),
                };
                let [position, row] = [entry.position, entry.row].map(|at| at.wrapping_add(shift));
                self.add_entry(Entry { position, row, document, diff: entry.diff });
            }
            range.start += count;
            self.turn_full_page();
        }
    }

    #[inline(always)]
    fn add_entry(&mut self, entry: Entry) {
        self.batch.net_documents += isize::from(entry.document > 0) * entry.diff.signum() as isize;
        self.batch.len += 1;
        self.page.entries.push(entry);
    }

    /// Adds `diff` to the difference of the last update.
    pub fn add_to_last(&mut self, diff: isize) {
        let page = match self.page.entries.is_empty() {
            true => self.batch.pages.last_mut().expect("an update has been added"),
            false => &mut self.page,
        };
        let last = &mut page.entries[(self.batch.len - 1) % PAGE];
        last.diff = (last.diff as isize + diff).try_into().expect("a row has under 2^31 copies");
    }

    /// Keeps `document`, and gives the number that an entry knows it by.
    #[inline]
    fn number(&mut self, document: Option<&Document>) -> u32 {
        let Some(document) = document else { return 0 };
        if self.block.len() == PAGE {
            self.batch.documents.push(self.block.drain(..).collect());
        }
        self.block.push(document.clone());
        let number = self.batch.documents.len() * PAGE + self.block.len();
        number.try_into().expect("a batch has under 2^32 documents")
    }

    #[inline]
    fn turn_full_page(&mut self) {
        if self.page.entries.len() == PAGE {
            self.mark_end_of_page();
            self.batch.pages.push(self.page.clone());
            self.page.entries.clear();
            self.page.bytes.clear();
        }
    }

    fn mark_end_of_page(&mut self) {
        let end = self.page.bytes.len().try_into().expect("a page is under 4 GiB");
        self.page.entries.push(Entry { position: end, ..Entry::default() });
    }

    /// Gives the batch, unless it has no updates.
    pub fn finish(mut self) -> Option<SortedBatch> {
        (self.batch.len > 0).then_some(())?;
        self.mark_end_of_page();
        let Builder { mut batch, page, block } = self;
        batch.pages.push(page);
        batch.documents.extend((!block.is_empty()).then(|| Rc::from(block)));
        batch.starts.push(KeyStart { bytes: batch.keys.len(), updates: batch.len });
        let pages = batch.pages.iter().map(|page| size_of_val(&*page.entries) + page.bytes.len());
        let blocks = batch.documents.iter().map(|block| size_of_val(&**block));
        let keys = size_of_val(&*batch.hashes) + size_of_val(&*batch.starts) + batch.keys.len();
        batch.size = keys + pages.chain(blocks).sum::<usize>();
        batch.meter.add_state(batch.size.cast_signed());
        Some(batch)
    }
}
