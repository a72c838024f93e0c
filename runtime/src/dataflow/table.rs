//! Keeps the live rows of the sources, and turns each commit's events into changes to them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::faults::{Faults, Stage};
use super::operator::{BATCH, Outputs, Stateful};
use super::reader::{Batch, Event, Layout, Merge, Source, live_document, live_meta, time_in};
use super::row::{ARRIVAL, CLOCK, IDENTITY, Row};
use crate::change::Effect;
use crate::clock::{Clock, ClockTracker};
use crate::error::Result;
use crate::json::{self, text};
use crate::reduce::Reduction;
use crate::run::Run;
use crate::spec::Collection;
use crate::sql::Value;

/// The cells of a source row before its members.
const HEADER: usize = 3;

#[derive(Default)]
struct Slot {
    row: Option<Row>,
    /// The time in the UUID of the document that created the row.
    published_at: Option<Clock>,
    /// Only for [`Merge::General`].
    reduction: Option<Box<Reduction>>,
    changed: bool,
}

struct Table {
    layout: Layout,
    wants_rows: bool,
    wants_history: bool,
    clocks: ClockTracker,
    /// The hash of each live key, and its slot.
    index: HashTable<(u64, usize)>,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// The slots that this commit has touched, and the rows that they held before it.
    changed: Vec<(usize, Option<Row>)>,
    flushed: usize,
}

/// The source operator. Source `n` has outputs `2n`, its live rows, and `2n + 1`, its history.
pub struct Sources {
    run: Arc<Run>,
    faults: Faults,
    tables: Vec<Table>,
    /// Batches that came before their turn.
    waiting: BTreeMap<u64, Batch>,
    next: u64,
    scratch: Vec<u8>,
}

impl Sources {
    pub fn new(run: Arc<Run>, faults: Faults, sources: &'static [Source]) -> Sources {
        let table = |source: &'static Source| {
            let wants = |rows| {
                run.pipeline.readers(source.id, &run.selection).any(|(_, t)| t.reads_rows == rows)
            };
            Table {
                layout: Layout::new(source, run.collection(source.id)),
                wants_rows: wants(true),
                wants_history: wants(false),
                clocks: ClockTracker::default(),
                index: HashTable::new(),
                slots: Vec::new(),
                free: Vec::new(),
                changed: Vec::new(),
                flushed: 0,
            }
        };
        Sources {
            tables: sources.iter().map(table).collect(),
            run,
            faults,
            waiting: BTreeMap::new(),
            next: 0,
            scratch: Vec::new(),
        }
    }

    fn apply(&mut self, batch: Batch, out: &mut Outputs) {
        let mut clocks = batch.clocks.iter().peekable();
        for event in batch.events.into_iter().map(Some).chain([None]) {
            let reached = event.as_ref().map_or(u64::MAX, |event| event.ordinal);
            while let Some((_, source, origin, clock)) =
                clocks.next_if(|(ordinal, ..)| *ordinal <= reached)
            {
                if let Some(warning) =
                    self.tables[*source].clocks.observe(*clock).filter(|_| batch.worker == 0)
                {
                    self.run.remark(format_args!(
                        "warning: {}: {warning}",
                        self.run.files.describe(*origin)
                    ));
                }
            }
            let Some(event) = event else { break };
            let (table, origin) = (&mut self.tables[event.source], event.origin);
            if table.wants_history && event.effect != Effect::Vacate {
                out.give(2 * event.source + 1, table.history_row(&event, &mut self.scratch), 1);
            }
            let collection = self.run.collection(table.layout.source.id);
            if table.wants_rows
                && let Err(error) = table.change(collection, event, &mut self.scratch)
            {
                self.faults.add(Stage::Line(origin), error.at(self.run.files.describe(origin)), 1);
            }
        }
    }
}

impl Stateful for Sources {
    type Input = Batch;

    fn absorb(&mut self, _: usize, batch: Batch, out: &mut Outputs) {
        self.waiting.insert(batch.sequence, batch);
        while let Some(batch) = self.waiting.remove(&self.next) {
            self.next += 1;
            self.apply(batch, out);
        }
    }

    fn flush_more(&mut self, out: &mut Outputs) -> bool {
        let is_final = !self.run.commits_matter;
        self.tables
            .iter_mut()
            .enumerate()
            .any(|(index, table)| table.flush_some(2 * index, is_final, out))
    }
}

impl Table {
    fn history_row(&self, event: &Event, scratch: &mut Vec<u8>) -> Row {
        let clock = event.row.cell(CLOCK).integer();
        if event.effect == Effect::Append && (clock.is_some() || self.clocks.latest().is_none()) {
            return event.row.clone();
        }
        let clock = clock.or(self.clocks.latest()).map_or(Value::Null, Value::Integer);
        event.row.with(scratch, &[(IDENTITY, Value::Integer(event.origin.0)), (CLOCK, clock)])
    }

    #[inline]
    fn change(
        &mut self,
        collection: &Collection,
        event: Event,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let slots = &mut self.slots;
        let holds_key = |(hash, slot): &(u64, usize)| {
            *hash == event.hash
                && slots[*slot].row.as_ref().is_some_and(|row| row.key() == event.row.key())
        };
        let is_upsert = matches!(event.effect, Effect::Upsert { .. });
        let (number, row) = match self.index.find_entry(event.hash, holds_key) {
            Ok(entry) => {
                let number = entry.get().1;
                let row = if is_upsert {
                    self.layout.update(collection, &mut slots[number], &event, scratch)?
                } else {
                    None
                };
                if row.is_none() {
                    entry.remove();
                    self.free.push(number);
                }
                (number, row)
            }
            Err(_) if !is_upsert => return Ok(()),
            Err(absent) => {
                let number = self.free.pop().unwrap_or_else(|| {
                    slots.push(Slot::default());
                    slots.len() - 1
                });
                absent
                    .into_table()
                    .insert_unique(event.hash, (event.hash, number), |(hash, _)| *hash);
                (number, Some(self.layout.create(&mut slots[number], event, scratch)))
            }
        };
        let slot = &mut slots[number];
        let before = std::mem::replace(&mut slot.row, row);
        if !std::mem::replace(&mut slot.changed, true) {
            self.changed.push((number, before));
        }
        Ok(())
    }

    /// Emits some of the commit's changes, and says whether there were any left to emit.
    fn flush_some(&mut self, port: usize, is_final: bool, out: &mut Outputs) -> bool {
        let end = self.changed.len().min(self.flushed + 2 * BATCH);
        for (number, before) in &mut self.changed[self.flushed..end] {
            let slot = &mut self.slots[*number];
            slot.changed = false;
            match slot.row.take_if(|_| is_final) {
                Some(row) => out.give(port, row, 1),
                None => out.replace(port, before.take(), slot.row.as_ref()),
            }
        }
        self.flushed = end;
        if end == self.changed.len() {
            self.changed.clear();
            self.flushed = 0;
        }
        self.flushed > 0
    }
}

type Members<'a> = SmallVec<[Option<Cow<'a, [u8]>>; 16]>;

fn members(row: &Row) -> Members<'_> {
    row.iter().skip(HEADER).map(|cell| cell.bytes().map(Cow::Borrowed)).collect()
}

impl Layout {
    #[inline]
    fn create(&self, slot: &mut Slot, event: Event, scratch: &mut Vec<u8>) -> Row {
        slot.published_at = event.published_at;
        if let Merge::General = self.source.merge {
            slot.reduction =
                event.row.document.as_deref().map(|text| Box::new(Reduction::new(text)));
        }
        if event.looks_live {
            return event.row;
        }
        self.live_row(
            &event.row,
            slot.published_at,
            members(&event.row),
            event.row.document.as_deref(),
            scratch,
        )
    }

    /// The row after an update, unless the schema's reduction deletes it.
    fn update(
        &self,
        collection: &Collection,
        slot: &mut Slot,
        event: &Event,
        scratch: &mut Vec<u8>,
    ) -> Result<Option<Row>> {
        let (Some(old), new) = (&slot.row, &event.row) else { return Ok(None) };
        if let (Some(reduction), Some(update)) = (&mut slot.reduction, &new.document) {
            let live = collection
                .update_row(reduction, &json::to_value(update))?
                .map(|live| json::to_text(&live));
            return Ok(live.map(|live| {
                let members = self
                    .capture(&live)
                    .into_iter()
                    .take(self.source.carried)
                    .map(|member| member.map(Cow::Borrowed));
                self.live_row(old, slot.published_at, members.collect(), Some(&live), scratch)
            }));
        }
        let merge = self.source.merge;
        let cells = self.labels.iter().zip(old.iter().zip(new.iter()).skip(HEADER));
        let members = cells
            .map(|(label, (old, new))| merge.member(label, old.bytes(), new.bytes()))
            .collect();
        let document = old
            .document
            .as_deref()
            .zip(new.document.as_deref())
            .map(|(old, new)| merge.apply(old, new));
        Ok(Some(self.live_row(old, slot.published_at, members, document.as_deref(), scratch)))
    }

    /// A row with the key and the arrival of `first`.
    fn live_row(
        &self,
        first: &Row,
        published_at: Option<Clock>,
        mut members: Members,
        document: Option<&[u8]>,
        scratch: &mut Vec<u8>,
    ) -> Row {
        if let Some(Some(meta)) = members.get_mut(self.meta)
            && meta[0] == b'{'
        {
            *meta = Cow::Owned(live_meta(meta));
        }
        let members: SmallVec<[_; 16]> = members.iter().map(Option::as_deref).collect();
        let clock = time_in(self.clock.as_ref().and_then(|place| place.get(&members)))
            .unwrap_or_default()
            .or(published_at);
        let header =
            [first.cell(IDENTITY), first.cell(ARRIVAL), clock.map_or(Value::Null, Value::Integer)];
        let document =
            document.map(|text| live_document(text).map_or_else(|| Arc::from(text), Arc::from));
        Row::new(
            scratch,
            header
                .into_iter()
                .chain(members.iter().map(|member| member.map_or(Value::Null, Value::Json))),
            document,
        )
    }
}

impl Merge {
    /// The member `label` of the merge of two objects.
    fn member<'a>(
        self,
        label: &[u8],
        old: Option<&'a [u8]>,
        new: Option<&'a [u8]>,
    ) -> Option<Cow<'a, [u8]>> {
        match (self, old, new) {
            (Merge::Members(rules), Some(old), Some(new)) => Some(
                rules
                    .iter()
                    .find(|(named, _)| *named == label)
                    .map_or(Merge::Replace, |(_, rule)| *rule)
                    .apply(old, new),
            ),
            (Merge::Members(_), ..) => new.or(old).map(Cow::Borrowed),
            (Merge::Keep, ..) => old.map(Cow::Borrowed),
            (Merge::Replace | Merge::General, ..) => new.map(Cow::Borrowed),
        }
    }

    fn apply<'a>(self, old: &'a [u8], new: &'a [u8]) -> Cow<'a, [u8]> {
        match self {
            Merge::Keep => return Cow::Borrowed(old),
            Merge::Members(_) if old[0] == b'{' && new[0] == b'{' => {}
            _ => return Cow::Borrowed(new),
        }
        // Usually an update repeats every member, and is the result as it stands.
        let (mut labels, mut values) = (Vec::new(), Vec::new());
        let mut updated = text::members(new).peekable();
        for (label, before) in text::members(old) {
            while updated
                .next_if(|(other, _)| *other != label && text::compare_labels(other, label).is_lt())
                .is_some()
            {}
            let after = updated.next_if(|(other, _)| *other == label).map(|(_, value)| value);
            let merged = self.member(label, Some(before), after);
            if merged.as_deref() != after {
                labels.push(label);
                values.push(merged);
            }
        }
        if labels.is_empty() {
            return Cow::Borrowed(new);
        }
        Cow::Owned(text::splice(
            new,
            &labels,
            &values.iter().map(Option::as_deref).collect::<Vec<_>>(),
        ))
    }
}
