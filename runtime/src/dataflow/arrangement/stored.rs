//! A sorted batch as a trace holds it: its pages may go to disk whenever no one has it pinned.

use std::cell::RefCell;
use std::rc::Rc;

use super::SortedBatch;
use crate::dataflow::storage::{Archive, Evict, Persist, Storage};

#[derive(Clone)]
pub struct StoredBatch(Rc<Slot>);

struct Slot {
    batch: RefCell<Rc<SortedBatch>>,
    updates: usize,
    size: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Storage { cache, meter } = &self.batch.get_mut().storage;
        cache.total.update(|total| total - self.size);
        meter.add_state(-self.size.cast_signed());
    }
}

impl Evict for Slot {
    fn resident_arrays(&self) -> Vec<(usize, usize)> {
        let arrays = self.batch.borrow().array_sizes().into_iter().enumerate();
        arrays
            .filter(|(_, (_, resident))| *resident > 0)
            .map(|(at, (size, _))| (size, at))
            .collect()
    }

    fn evict(&self, array: usize) {
        Rc::get_mut(&mut self.batch.borrow_mut()).into_iter().for_each(|batch| batch.evict(array));
    }
}

impl StoredBatch {
    pub(super) fn new(batch: SortedBatch) -> StoredBatch {
        let size: usize = batch.array_sizes().iter().map(|(size, _)| size).sum();
        let (Storage { cache, meter }, updates) = (batch.storage.clone(), batch.summary.updates);
        cache.total.update(|total| total + size);
        meter.add_state(size.cast_signed());
        let slot = Rc::new(Slot { batch: RefCell::new(Rc::new(batch)), updates, size });
        if size > cache.memory.smallest_file() {
            cache.add(Rc::downgrade(&slot) as _);
        }
        StoredBatch(slot)
    }

    pub fn len(&self) -> usize {
        self.0.updates
    }

    /// The batch, for reading. The pages that are read stay in memory at least until it is dropped.
    #[inline]
    pub fn pin(&self) -> Rc<SortedBatch> {
        self.0.batch.borrow().clone()
    }

    pub(super) fn load(storage: &Storage, archive: &mut Archive) -> StoredBatch {
        let mut batch = SortedBatch::empty(storage.clone());
        batch.persist(archive);
        StoredBatch::new(batch)
    }

    pub(super) fn save(&self, archive: &mut Archive) {
        let mut batch = self.0.batch.borrow_mut();
        Rc::get_mut(&mut batch).expect("nothing is pinned between commits").persist(archive);
    }
}
