//! Keeps the live rows of the sources, and turns each commit's events into changes to them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::batch::Batch;
use super::faults::{Faults, Stage};
use super::layout::{Layout, Source};
use super::live_row::Slot;
use super::operator::{BATCH, Outputs, Stateful};
use super::prefetch::prefetch;
use super::reader::{Event, Share};
use super::row::{CLOCK, IDENTITY, OwnedRow, Row};
use super::slots::SlotIndex;
use crate::error::Result;
use crate::run::Run;
use crate::semantics::change::Effect;
use crate::semantics::clock::{Clock, ClockTracker};
use crate::spec::Collection;
use crate::sql::Value;

struct Table {
    layout: Layout,
    clocks: ClockTracker,
    index: SlotIndex,
    slots: Vec<Slot>,
    /// The slots that this commit has touched, and the rows that those with one held before it.
    changed: Vec<usize>,
    before: Vec<(usize, OwnedRow)>,
    flushed: usize,
}

/// The source operator. Source `n` has outputs `2n`, its live rows, and `2n + 1`, its history.
pub struct Sources {
    run: Arc<Run>,
    faults: Faults,
    tables: Vec<Table>,
    /// Shares that came before their turn.
    waiting: BTreeMap<u64, Share>,
    /// How many chunks have been applied.
    applied: Rc<Cell<u64>>,
    warns: bool,
    scratch: Vec<u8>,
}

impl Sources {
    pub fn new(
        run: Arc<Run>,
        faults: Faults,
        sources: &'static [Source],
        applied: Rc<Cell<u64>>,
        warns: bool,
    ) -> Sources {
        let table = |source: &'static Source| Table {
            layout: Layout::new(source, &run),
            clocks: ClockTracker::default(),
            index: SlotIndex::default(),
            slots: Vec::new(),
            changed: Vec::new(),
            before: Vec::new(),
            flushed: 0,
        };
        let (tables, waiting) = (sources.iter().map(table).collect(), BTreeMap::new());
        Sources { tables, run, faults, waiting, applied, warns, scratch: Vec::new() }
    }

    fn observe(
        &mut self,
        &(_, source, origin, clock): &(u64, usize, crate::input::origin::Origin, Clock),
    ) {
        if let Some(warning) = self.tables[source].clocks.observe(clock).filter(|_| self.warns) {
            self.run
                .remark(format_args!("warning: {}: {warning}", self.run.files.describe(origin)));
        }
    }

    /// Prefetches the rows that `events` will change.
    fn expect(&self, events: &[Event]) {
        let slot = |event: &Event| {
            let table = &self.tables[event.source];
            table.index.guess(event.hash).map(|number| &table.slots[number])
        };
        let slots: Vec<_> =
            events.iter().filter_map(slot).inspect(|slot| prefetch(*slot)).collect();
        slots.iter().filter_map(|slot| slot.row.as_ref()).for_each(|row| row.row().prefetch());
    }

    fn apply(&mut self, share: &Share, out: &mut Outputs) {
        self.expect(&share.events);
        let mut clocks = share.clocks.iter().peekable();
        for (event, (row, _)) in share.events.iter().zip(share.rows.iter()) {
            while let Some(clock) = clocks.next_if(|(ordinal, ..)| *ordinal <= event.ordinal) {
                self.observe(clock);
            }
            let (table, origin) = (&mut self.tables[event.source], event.origin);
            if table.layout.wants_history && event.effect != Effect::Vacate {
                table.push_history(event, row, out.to(2 * event.source + 1));
            }
            let collection = self.run.collection(table.layout.source.id);
            if table.layout.wants_rows
                && let Err(error) = table.change(collection, event, row, &mut self.scratch)
            {
                self.faults.add(Stage::Line(origin), error.at(self.run.files.describe(origin)), 1);
            }
        }
        clocks.for_each(|clock| self.observe(clock));
    }
}

impl Stateful<Share> for Sources {
    fn absorb(&mut self, _: usize, share: Share, out: &mut Outputs) {
        self.waiting.insert(share.sequence, share);
        while let Some(share) = self.waiting.remove(&self.applied.get()) {
            self.applied.update(|applied| applied + 1);
            self.apply(&share, out);
        }
    }

    /// The fewest changes go first. A join that has all of one side need not keep the other.
    fn flush(&mut self, out: &mut Outputs) -> bool {
        let waiting =
            self.tables.iter_mut().enumerate().filter(|(_, table)| !table.changed.is_empty());
        let Some((index, table)) = waiting.min_by_key(|(_, table)| table.changed.len()) else {
            return false;
        };
        table.flush_some(2 * index, !self.run.commits_matter, out);
        for (index, table) in self.tables.iter().enumerate() {
            out.finish(2 * index + 1);
            if table.changed.is_empty() {
                out.finish(2 * index);
            }
        }
        self.tables.iter().any(|table| !table.changed.is_empty())
    }
}

impl Table {
    #[inline]
    fn push_history(&self, event: &Event, row: Row<'_>, out: &mut Batch) {
        let latest = self.clocks.latest();
        if event.effect == Effect::Append && (latest.is_none() || !row.cell(CLOCK).is_null()) {
            return out.push(row, 1);
        }
        let clock = row.cell(CLOCK).integer().or(latest).map_or(Value::Null, Value::Integer);
        let changes = [(IDENTITY, Value::Integer(event.origin.0)), (CLOCK, clock)];
        out.push_with(1, row.shared.cloned(), |out| row.pack_with(out, &changes));
    }

    #[inline]
    fn change(
        &mut self,
        collection: &Collection,
        event: &Event,
        new: Row<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let slots = &mut self.slots;
        let holds_key =
            |at: usize| slots[at].row.as_ref().is_some_and(|old| old.row().key() == new.key());
        let is_upsert = matches!(event.effect, Effect::Upsert { .. });
        let (number, row) = match (self.index.find(event.hash, holds_key), is_upsert) {
            (None, false) => return Ok(()),
            (Some(number), false) => (number, None),
            (Some(number), true) => {
                (number, self.layout.update(collection, &mut slots[number], new, scratch)?)
            }
            (None, true) => {
                let number = self.index.insert(event.hash);
                slots.resize_with(slots.len().max(number + 1), Slot::default);
                slots[number].published_at = event.published_at;
                (number, Some(self.layout.create(&mut slots[number], new, scratch)))
            }
        };
        if row.is_none() {
            self.index.remove(event.hash, number);
        }
        let slot = &mut slots[number];
        let before = std::mem::replace(&mut slot.row, row);
        if !std::mem::replace(&mut slot.changed, true) {
            self.changed.push(number);
            self.before.extend(before.map(|row| (number, row)));
        }
        Ok(())
    }

    /// Emits some of the commit's changes. If no commit follows, the rows are not kept.
    fn flush_some(&mut self, port: usize, is_only_commit: bool, out: &mut Outputs) {
        for (number, before) in self.before.drain(self.before.len().saturating_sub(BATCH)..) {
            let slot = &mut self.slots[number];
            slot.changed = false;
            out.replace(port, Some(&before), slot.row.as_ref());
        }
        if !self.before.is_empty() {
            return;
        }
        let end = self.changed.len().min(self.flushed + BATCH);
        let rows =
            self.changed[self.flushed..end].iter().filter_map(|at| self.slots[*at].row.as_ref());
        rows.for_each(|row| row.row().prefetch());
        for number in &self.changed[self.flushed..end] {
            let slot = &mut self.slots[*number];
            if !std::mem::take(&mut slot.changed) {
                continue;
            }
            match slot.row.take_if(|_| is_only_commit).map(OwnedRow::into_parts) {
                Some((cells, document)) => {
                    out.to(port).push_with(1, document, |out| out.extend_from_slice(&cells))
                }
                None => out.replace(port, None, slot.row.as_ref()),
            }
        }
        self.flushed = end;
        if end == self.changed.len() {
            self.changed.clear();
            self.flushed = 0;
            if is_only_commit {
                (self.index, self.slots) = Default::default();
            }
        }
    }
}
