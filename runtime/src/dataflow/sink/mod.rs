//! Holds a collection's updates until their commit is known to be good, and then writes them.
//!
//! It holds the rows that documents are made from, which are small or shared, and makes each
//! document only as it is written. Rows that can have a key in common have the same hash.

mod lines;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

pub use lines::Lines;

use super::arrangement::Batcher;
use super::meter::Meter;
use super::rows::{Batch, Row, Update, consolidate};
use super::storage::{Cache, Storage};
use super::{Collection, Flow};
use crate::error::{Error, Result};
use crate::input::chunk::Ending;
use crate::output::{BUFFER_BYTES, Writer};
use crate::run::Run;
use crate::spec::dataflow::Keep;
use crate::spec::{CollectionId, Kind};
use crate::sql::Context;
use lines::Render;

/// How many rows ahead documents are prefetched, since they have seldom stayed in the CPU cache.
const AHEAD: usize = 4;
/// About how many spilled rows are read back at once.
const PART_ROWS: usize = 1024;

pub struct Sink {
    id: CollectionId,
    render: Render,
    keep: Keep,
    /// True if the sink writes each commit's changes, rather than the final state.
    pub of_changes: bool,
    cx: Context,
    held: Rc<RefCell<Batcher>>,
    /// The final state is freed with the dataflow, which a finished process never waits for.
    written: Vec<Arc<Batch>>,
    cache: Rc<Cache>,
    meter: Meter,
}

impl<'s> Flow<'s> {
    /// Writes the documents that `render` makes of `input`, if the run wants this derivation's.
    /// The old and the new row of a key must be on one worker. State: one commit's rows.
    pub fn write(&mut self, input: &Collection<'s>, keep: Keep, render: Render) {
        let (id, meter) = (self.derivation, self.next_meter("write"));
        let wants_state = self.run.printed[id] && !self.run.flags.output.changes;
        let wanted = [self.run.wants_changes(id).then_some(true), wants_state.then_some(false)];
        for of_changes in wanted.into_iter().flatten() {
            let (storage, gate) = (self.storage(&meter), self.gate_of_output());
            let held = Rc::new(RefCell::new(Batcher::new(&storage)));
            let holder = held.clone();
            self.stateless(meter.clone(), input, move |batch, _| {
                if gate.is_open() {
                    holder.borrow_mut().hold(batch.clone());
                }
            });
            let (cx, written, Storage { cache, meter }) = (self.context(), Vec::new(), storage);
            self.sinks.push(Sink { id, render, keep, of_changes, cx, held, written, cache, meter });
        }
    }
}

/// Separates the rows that are only added from the net changes of the hashes that lose a row.
fn separate(batches: &[Arc<Batch>]) -> (Vec<Row<'_>>, Vec<Update<'_>>) {
    let updates = || batches.iter().flat_map(|batch| batch.iter());
    let retracted = updates().filter(|update| update.diff < 0);
    let losing: HashSet<u32> = retracted.map(|update| update.key.hash).collect();
    let (mut added, mut others) = (Vec::new(), Vec::new());
    for update in updates() {
        match losing.contains(&update.key.hash) {
            true => others.push(update),
            false => added.push(update.row),
        }
    }
    (added, consolidate(others.into_iter()))
}

impl Sink {
    /// Keeps what is held in proportion to the live rows, while only the final state is wanted.
    pub fn compact(&mut self) {
        self.held.borrow_mut().spill();
    }

    #[inline]
    fn render(&mut self, row: Row<'_>, lines: &mut Lines) -> Result<()> {
        self.cx.reset();
        let render = |lines: &mut Lines| (self.render)(&self.cx, [row, Row::EMPTY], lines);
        lines.add_row(self.keep, render).map_err(Error::from)
    }

    /// Writes the changes of the commit that `ending` ends, or without one the final state.
    pub fn write(&mut self, run: &Run, ending: Option<&Ending>, writer: &mut Writer) -> Result<()> {
        let (held, meter) = (self.held.clone(), self.meter.clone());
        if ending.is_some_and(|ending| ending.was_printed && !run.delivered[self.id]) {
            held.borrow_mut().clear();
        }
        let (unsorted, _timer) = (held.borrow_mut().take_unsorted(), meter.start());
        if unsorted.as_ref().is_some_and(Vec::is_empty) {
            return Ok(());
        }
        let (mut additions, lines_before) =
            (Additions::new(self, run, ending, writer), writer.lines());
        match unsorted {
            Some(batches) if batches.iter().any(|batch| batch.has_retractions()) => {
                let (added, others) = separate(&batches);
                self.write_some(&mut additions, &added, &others, writer)?;
            }
            Some(batches) => {
                for batch in &batches {
                    let added = Vec::from_iter(batch.iter().map(|update| update.row));
                    additions.write(self, &added, writer)?;
                }
                self.written = if ending.is_none() { batches } else { Vec::new() };
            }
            None => self.write_spilled(&mut held.borrow_mut(), &mut additions, writer)?,
        }
        additions.finish(self, writer)?;
        meter.add_rows_out(writer.lines() - lines_before);
        Ok(())
    }

    fn write_spilled(
        &mut self,
        held: &mut Batcher,
        additions: &mut Additions,
        writer: &mut Writer,
    ) -> Result<()> {
        let Some(batch) = held.sort() else { return Ok(()) };
        let (mut key, mut done) = (0, 0);
        loop {
            let (pinned, mut added, mut others) = (batch.pin(), Vec::new(), Vec::new());
            while let Some(run) = pinned.run(key).filter(|_| added.len() + others.len() < PART_ROWS)
            {
                // One hash may have any number of rows, so those that replace nothing go in parts.
                if done == 0 && run.has_retractions() {
                    others.extend(run);
                } else {
                    let is_left = run.len() > done + PART_ROWS;
                    added.extend(run.skip(done).take(PART_ROWS).map(|update| update.row));
                    done = if is_left { done + PART_ROWS } else { 0 };
                }
                key += usize::from(done == 0);
            }
            if added.is_empty() && others.is_empty() {
                return Ok(());
            }
            self.write_some(additions, &added, &others, writer)?;
            drop(pinned);
            self.cache.relieve();
        }
    }

    /// Writes rows that are only `added`, and the net changes of some `other` hashes.
    fn write_some(
        &mut self,
        additions: &mut Additions,
        added: &[Row<'_>],
        others: &[Update<'_>],
        writer: &mut Writer,
    ) -> Result<()> {
        additions.write(self, added, writer)?;
        match additions.ending {
            Some(ending) => {
                additions.finish(self, writer)?;
                self.write_changes(ending, others, writer)
            }
            None => {
                additions.write(self, &Vec::from_iter(others.iter().map(|net| net.row)), writer)
            }
        }
    }

    /// Compares the documents before and after `updates`, one hash at a time.
    fn write_changes(
        &mut self,
        ending: &Ending,
        updates: &[Update<'_>],
        writer: &mut Writer,
    ) -> Result<()> {
        let (mut old, mut new, id) = (Lines::keyed(), Lines::keyed(), self.id);
        let mut upcoming = updates.iter().skip(AHEAD);
        let mut put =
            |key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>| match before == after {
                true => Ok(()),
                false => writer.put_change(ending, id, key, before, after),
            };
        for same_hash in updates.chunk_by(|a, b| a.key.hash == b.key.hash) {
            old.clear();
            new.clear();
            for update in same_hash {
                upcoming.next().into_iter().for_each(|later| later.row.prefetch());
                self.render(update.row, if update.diff < 0 { &mut old } else { &mut new })?;
            }
            if old.has_keys_of(&new) {
                let mut pairs = old.iter().zip(new.iter());
                pairs.try_for_each(|((key, before), (_, after))| {
                    put(key, Some(before), Some(after))
                })?;
                continue;
            }
            let sides = [(&old, false), (&new, true)].into_iter();
            let sides = sides.flat_map(|(lines, is_new)| {
                lines.iter().map(move |(key, line)| (key, is_new, line))
            });
            let mut documents: Vec<_> = sides.collect();
            documents.sort_unstable_by_key(|(key, is_new, _)| (*key, *is_new));
            for same_key in documents.chunk_by(|a, b| a.0 == b.0) {
                let side =
                    |is_new| same_key.iter().find(|each| each.1 == is_new).map(|each| each.2);
                put(same_key[0].0, side(false), side(true))?;
            }
        }
        Ok(())
    }
}

/// Writes rows that replace no other.
struct Additions<'e> {
    ending: Option<&'e Ending>,
    lines: Lines,
    /// The lines can go to the output as they are, so no key need be made.
    is_framed: bool,
}

impl<'e> Additions<'e> {
    fn new(sink: &Sink, run: &Run, ending: Option<&'e Ending>, writer: &Writer) -> Self {
        let is_delivered = ending.is_some() && run.delivered[sink.id];
        let is_framed = !run.flags.output.is_sorted() && !is_delivered;
        let marks_creations = ending.is_some() && run.collection(sink.id).kind == Kind::Table;
        let lines = match is_framed {
            true => Lines::framed(writer.frame(sink.id), sink.keep, marks_creations),
            false => Lines::keyed(),
        };
        Additions { ending, lines, is_framed }
    }

    fn write(&mut self, sink: &mut Sink, rows: &[Row<'_>], writer: &mut Writer) -> Result<()> {
        for (index, row) in rows.iter().enumerate() {
            rows.get(index + AHEAD).into_iter().for_each(|later| later.prefetch());
            sink.render(*row, &mut self.lines)?;
            if self.lines.text.len() >= BUFFER_BYTES {
                self.finish(sink, writer)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, sink: &Sink, writer: &mut Writer) -> Result<()> {
        if self.is_framed {
            writer.put_lines(sink.id, &self.lines.text)?;
        } else {
            self.lines.iter().try_for_each(|(key, document)| match self.ending {
                Some(ending) => writer.put_change(ending, sink.id, key, None, Some(document)),
                None => writer.put_text(sink.id, key, document),
            })?;
        }
        self.lines.clear();
        Ok(())
    }
}
