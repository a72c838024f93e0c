//! Holds a collection's updates until their commit is known to be good, and then writes them.
//!
//! It holds the rows that documents are made from, which are small or shared, and makes each
//! document only as it is written.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashTable;

use super::batch::{Batch, compact, net};
use super::lines::{Lines, Render};
use super::row::hash;
use super::{Flow, Keep, Row, Rows};
use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::output::{BUFFER_BYTES, Writer};
use crate::run::Run;
use crate::spec::CollectionId;
use crate::sql::Context;

pub struct Sink {
    id: CollectionId,
    render: Render,
    keep: Keep,
    /// It writes each commit, rather than the final state.
    pub of_changes: bool,
    cx: Context,
    held: Rc<RefCell<Vec<Arc<Batch>>>>,
    /// How many batches were left by the last compaction.
    settled: usize,
}

impl<'s> Flow<'s> {
    /// Writes the documents that `render` makes of `input`, if the run wants collection `id`.
    /// The old and the new row of a key must be on one worker.
    pub fn write(&mut self, id: CollectionId, input: &Rows<'s>, keep: Keep, render: Render) {
        let wants_state = self.run.printed[id] && !self.run.flags.output.changes;
        for of_changes in [self.run.wants_changes(id).then_some(true), wants_state.then_some(false)]
            .into_iter()
            .flatten()
        {
            let (cx, held) = (self.context(), Rc::<RefCell<Vec<_>>>::default());
            self.sinks.push(Sink {
                id,
                render,
                keep,
                of_changes,
                cx,
                held: held.clone(),
                settled: 0,
            });
            self.each_batch("Write", input, move |batch, _| held.borrow_mut().push(batch.clone()));
        }
    }
}

/// Gives each row a little after asking for its document, which is seldom in cache by now.
fn prefetched<'r>(
    updates: impl Iterator<Item = (Row<'r>, isize)>,
) -> impl Iterator<Item = Row<'r>> {
    let mut rows = updates.map(|(row, _)| row).inspect(|row| row.prefetch()).fuse();
    let mut ahead: VecDeque<_> = rows.by_ref().take(4).collect();
    std::iter::from_fn(move || {
        ahead.extend(rows.next());
        ahead.pop_front()
    })
}

impl Sink {
    /// Keeps what is held in proportion to the live rows, while only the final state is wanted.
    pub fn compact(&mut self) {
        compact(&mut self.held.borrow_mut(), &mut self.settled);
    }

    #[inline]
    fn render(&mut self, row: Row<'_>, lines: &mut Lines) -> Result<()> {
        self.cx.reset();
        let render = |lines: &mut Lines| (self.render)(&self.cx, row, lines);
        lines.add_row(self.keep, render).map_err(Error::from)
    }

    /// Writes the changes of the commit that `ending` ends, or without one the final state.
    pub fn write(&mut self, run: &Run, ending: Option<&Ending>, writer: &mut Writer) -> Result<()> {
        let held = self.held.take();
        let batches = held.iter().map(|batch| &**batch);
        match ending {
            Some(ending) if ending.was_printed && !run.delivered[self.id] => return Ok(()),
            Some(ending) => return self.write_changes(ending, &net(batches), writer),
            None => {}
        }
        let written = match batches.clone().any(|batch| batch.retractions() > 0) {
            true => self.write_state(run, net(batches).into_iter(), writer),
            false => self.write_state(run, batches.flat_map(Batch::iter), writer),
        };
        // Freed with the dataflow, which a finished process never waits for.
        self.held.replace(held);
        written
    }

    fn write_state<'r>(
        &mut self,
        run: &Run,
        rows: impl Iterator<Item = (Row<'r>, isize)>,
        writer: &mut Writer,
    ) -> Result<()> {
        if run.flags.output.is_sorted() {
            return self
                .each_document(rows, |id, key, document| writer.put_text(id, key, document));
        }
        let mut lines = Lines::framed(writer.frame(self.id), self.keep);
        for row in prefetched(rows) {
            self.render(row, &mut lines)?;
            if lines.text.len() >= BUFFER_BYTES {
                writer.put_lines(self.id, &lines.text)?;
                lines.clear();
            }
        }
        writer.put_lines(self.id, &lines.text)
    }

    fn each_document<'r>(
        &mut self,
        rows: impl Iterator<Item = (Row<'r>, isize)>,
        mut visit: impl FnMut(CollectionId, &[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut lines = Lines::keyed();
        for row in prefetched(rows) {
            lines.clear();
            self.render(row, &mut lines)?;
            let mut documents = (0..lines.len()).map(|index| lines.get(index));
            documents.try_for_each(|(key, document)| visit(self.id, key, document))?;
        }
        Ok(())
    }

    fn write_changes(
        &mut self,
        ending: &Ending,
        updates: &[(Row<'_>, isize)],
        writer: &mut Writer,
    ) -> Result<()> {
        let (added, removed) = updates.split_at(updates.partition_point(|(_, diff)| *diff > 0));
        let mut old = Lines::keyed();
        prefetched(removed.iter().copied()).try_for_each(|row| self.render(row, &mut old))?;
        let hash_of = |index: &usize| hash(old.get(*index).0);
        let mut unmatched = HashTable::with_capacity(old.len());
        for index in 0..old.len() {
            unmatched.insert_unique(hash_of(&index), index, hash_of);
        }

        let id = self.id;
        let mut put =
            |key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>| match before == after {
                true => Ok(()),
                false => writer.put_change(ending, id, key, before, after),
            };
        self.each_document(added.iter().copied(), |_, key, document| {
            let found = unmatched.find_entry(hash(key), |index| old.get(*index).0 == key);
            put(key, found.ok().map(|entry| old.get(entry.remove().0).1), Some(document))
        })?;
        let mut deleted = unmatched.into_iter().map(|index| old.get(index));
        deleted.try_for_each(|(key, document)| put(key, Some(document), None))
    }
}
