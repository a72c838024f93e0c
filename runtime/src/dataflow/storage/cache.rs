//! Decides which of a worker's pages stay in memory.
//!
//! Keys are spread by their hashes, so a page of a large array is needed less often than one of a
//! small array. The largest arrays go first, and the hashes that rule a key out go last.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use crate::dataflow::meter::Meter;
use crate::error::Error;
use crate::run::memory::Memory;
use crate::run::watch::Watch;
use crate::state::{Folder, PageFile};

/// Holds some numbered arrays of pages.
pub trait Evict {
    /// The full size of each array that has pages in memory, with its number.
    fn resident_arrays(&self) -> Vec<(usize, usize)>;
    /// Does nothing while someone is reading the array.
    fn evict(&self, array: usize);
}

pub struct Cache {
    pub memory: Arc<Memory>,
    pub(super) folder: Arc<Folder>,
    watch: Arc<Watch>,
    workers: usize,
    resident: Cell<usize>,
    /// The bytes of all its batches, in memory or not.
    pub total: Cell<usize>,
    holders: RefCell<Vec<Weak<dyn Evict>>>,
}

/// What one operator's batches are kept in, and counted by.
#[derive(Clone)]
pub struct Storage {
    pub cache: Rc<Cache>,
    pub meter: Meter,
}

impl Cache {
    /// A cache with one worker's share of the memory, which `workers` share equally.
    pub fn new(
        memory: Arc<Memory>,
        folder: Arc<Folder>,
        watch: Arc<Watch>,
        workers: usize,
    ) -> Rc<Cache> {
        Rc::new(Cache {
            memory,
            folder,
            watch,
            workers,
            resident: 0.into(),
            total: 0.into(),
            holders: <_>::default(),
        })
    }

    pub fn add(&self, holder: Weak<dyn Evict>) {
        let mut holders = self.holders.borrow_mut();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(holder);
    }

    #[inline]
    pub(super) fn hold(&self, bytes: usize) {
        self.resident.update(|resident| resident + bytes);
        self.memory.take(bytes);
    }

    #[inline]
    pub(super) fn release(&self, bytes: usize) {
        self.resident.update(|resident| resident - bytes);
    }

    #[inline]
    fn allowance(&self) -> usize {
        self.memory.for_pages(self.total.get() * self.workers) / self.workers
    }

    /// Whether a batch that is still being built, and has this much in memory, should give it up.
    #[inline]
    pub fn is_crowded_by(&self, bytes: usize) -> bool {
        self.resident.get() > self.allowance() / 4 * 3 && bytes > self.allowance() / 64
    }

    /// Makes room if there is too little. It is called between pieces of work.
    #[inline]
    pub fn relieve(&self) {
        if self.resident.get() > self.allowance() {
            self.evict_down_to(self.allowance() / 8 * 7);
        }
    }

    #[cold]
    fn evict_down_to(&self, bytes: usize) {
        let holders: Vec<_> = self.holders.borrow().iter().filter_map(Weak::upgrade).collect();
        let mut arrays = Vec::new();
        for holder in &holders {
            let own = holder.resident_arrays().into_iter();
            arrays.extend(own.map(|(size, array)| (size, holder, array)));
        }
        arrays.sort_by_key(|(size, ..)| Reverse(*size));
        for (_, holder, array) in arrays.into_iter().take_while(|_| self.resident.get() > bytes) {
            holder.evict(array);
        }
    }

    pub(super) fn cannot_write(&self, cause: &io::Error) -> ! {
        self.watch.halt(self.folder.cannot_write(cause))
    }

    pub(super) fn cannot_read(&self, file: &PageFile, cause: &io::Error) -> ! {
        self.watch.halt(match file.folder.path_of(file.number) {
            Some(_) => Error::UnfitCheckpoint(file.folder.describe_damage(file.number, cause)),
            None => Error::new(format!("cannot read state back from a temporary file: {cause}")),
        })
    }
}
