//! An array of immutable pages, any of which may be on disk until it is next needed.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Archive, Cache, Persist};
use crate::state::{Page, PageFile, Unwritten};

/// Invariant: a page that is not in its slot is in the file.
pub struct Pages<P: Page> {
    slots: Vec<OnceCell<P>>,
    file: OnceCell<Arc<PageFile>>,
    /// The bytes of all its pages, and of those that are in their slots.
    size: usize,
    resident: Cell<usize>,
    cache: Rc<Cache>,
}

impl<P: Page> Drop for Pages<P> {
    fn drop(&mut self) {
        self.cache.release(self.resident.get());
    }
}

impl<P: Page> Clone for Pages<P> {
    fn clone(&self) -> Self {
        self.cache.hold(self.resident.get());
        let (slots, file, resident) =
            (self.slots.clone(), self.file.clone(), self.resident.clone());
        Pages { slots, file, size: self.size, resident, cache: self.cache.clone() }
    }
}

impl<P: Page> Pages<P> {
    pub fn new(cache: &Rc<Cache>) -> Self {
        let cache = cache.clone();
        Pages { slots: Vec::new(), file: OnceCell::new(), size: 0, resident: 0.into(), cache }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn resident(&self) -> usize {
        self.resident.get()
    }

    pub fn push(&mut self, page: P) {
        self.size += self.hold(&page);
        self.slots.push(page.into());
    }

    fn hold(&self, page: &P) -> usize {
        let size = page.size();
        self.resident.update(|resident| resident + size);
        self.cache.hold(size);
        size
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> &P {
        self.slots[index].get().unwrap_or_else(|| self.load(index))
    }

    #[cold]
    #[inline(never)]
    fn load(&self, index: usize) -> &P {
        let file = self.file();
        let page = file.read(index, P::decode);
        let page = page.unwrap_or_else(|cause| self.cache.cannot_read(file, &cause));
        self.hold(&page);
        self.slots[index].get_or_init(|| page)
    }

    fn file(&self) -> &Arc<PageFile> {
        self.file.get_or_init(|| PageFile::new(&self.cache.folder))
    }

    /// The pages that the file may lack, each with its number.
    fn unwritten(&self) -> impl Iterator<Item = (usize, P)> {
        let slots = self.slots.iter().enumerate().skip(self.file().known_pages());
        slots.filter_map(|(index, slot)| Some((index, slot.get()?.clone())))
    }

    pub fn is_worth_a_file(&self) -> bool {
        self.file.get().is_some() || self.size > self.cache.memory.smallest_file()
    }

    /// Empties every slot, after writing what has never been written.
    pub fn evict(&mut self) {
        if self.resident.get() > 0 && self.is_worth_a_file() {
            let written = self.file().append(self.unwritten());
            written.unwrap_or_else(|cause| self.cache.cannot_write(&cause));
            self.slots.iter_mut().for_each(|slot| drop(slot.take()));
            self.cache.release(self.resident.take());
        }
    }

    /// What stands for it in a checkpoint, which is given the work of writing its file.
    pub fn save(&self, archive: &mut Archive) {
        let mut saved = if self.is_worth_a_file() {
            let (file, pages) = (self.file().clone(), Vec::from_iter(self.unwritten()));
            let write = Box::new(move || file.append(pages));
            archive.add_file(Unwritten { file: self.file().clone(), size: self.size, write });
            Saved::File { number: self.file().number, pages: self.len(), size: self.size }
        } else {
            let encoded = |index| {
                let mut bytes = Vec::new();
                self.get(index).encode(&mut bytes);
                ByteBuf::from(bytes)
            };
            Saved::Inline((0..self.len()).map(encoded).collect())
        };
        archive.value(&mut saved);
    }
}

#[derive(Serialize, Deserialize)]
enum Saved {
    Inline(Vec<ByteBuf>),
    File { number: u64, pages: usize, size: usize },
}

impl<P: Page> Persist for Pages<P> {
    fn persist(&mut self, archive: &mut Archive) {
        if archive.is_saving() {
            return self.save(archive);
        }
        match archive.load() {
            Saved::Inline(pages) => pages.iter().for_each(|page| self.push(P::decode(page))),
            Saved::File { number, pages, size } => {
                (self.slots, self.size) = (vec![OnceCell::new(); pages], size);
                self.file = archive.file(number).into();
            }
        }
    }
}
