//! State by key, which remembers the keys that the commit in hand has touched.

use foldhash::HashMap;

use super::Row;

pub struct Keyed<T> {
    entries: HashMap<Box<[u8]>, (Box<T>, bool)>,
    /// A row with each touched key.
    touched: Vec<Row>,
}

impl<T> Default for Keyed<T> {
    fn default() -> Self {
        Keyed { entries: HashMap::default(), touched: Vec::new() }
    }
}

impl<T> Keyed<T> {
    /// Changes the state of `row`'s key.
    #[inline]
    pub fn touch(&mut self, row: &Row, start: impl FnOnce() -> T, change: impl FnOnce(&mut T)) {
        let (state, touched) = match self.entries.get_mut(row.key()) {
            Some(entry) => entry,
            None => self.entries.entry(row.key().into()).or_insert((Box::new(start()), false)),
        };
        if !std::mem::replace(touched, true) {
            self.touched.push(row.clone());
        }
        change(state);
    }

    /// Visits up to `most` touched keys, dropping the state of each for which `settle` gives false.
    /// Says whether any are left.
    pub fn settle(&mut self, most: usize, mut settle: impl FnMut(&Row, &mut T) -> bool) -> bool {
        for row in self.touched.drain(self.touched.len().saturating_sub(most)..) {
            let Some((state, touched)) = self.entries.get_mut(row.key()) else { continue };
            *touched = false;
            if !settle(&row, state) {
                self.entries.remove(row.key());
            }
        }
        !self.touched.is_empty()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}
