//! Keeps the live rows of the sources, and turns each commit's events into changes to them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::layout::{Layout, Source};
use super::live_row::{LiveRow, Scratch};
use super::reader::{Event, ParsedChunk};
use crate::dataflow::meter::Meter;
use crate::dataflow::operators::{Addressed, Outputs, Port, Stateful};
use crate::dataflow::rows::{Batch, HashIndex, Header, Key, OwnedRow, Update, prefetch};
use crate::dataflow::worker::{Faults, Stage};
use crate::dataflow::{Flow, View};
use crate::error::Result;
use crate::input::origin::Origin;
use crate::run::Run;
use crate::semantics::change::Effect;
use crate::semantics::clock::{Clock, ClockTracker};
use crate::spec::Collection;
use crate::sql::Value;

/// One worker's part of one source.
struct SourceState {
    layout: Layout,
    meter: Meter,
    clocks: ClockTracker,
    index: HashIndex,
    rows: Vec<LiveRow>,
    /// The bytes of those rows, and of their documents.
    size: usize,
    /// The rows that this commit has touched, and what those that were there before it held.
    changed: Vec<usize>,
    before: Vec<(usize, u32, OwnedRow)>,
    flushed: usize,
}

/// The operator of all the sources. Source `n` has the outputs `2n` and `2n + 1`, for its [`VIEWS`].
struct Sources {
    run: Arc<Run>,
    faults: Faults,
    sources: Vec<SourceState>,
    /// The chunks that came before their turn.
    waiting: BTreeMap<u64, ParsedChunk>,
    /// How many chunks have been applied.
    applied: Rc<Cell<u64>>,
    warns: bool,
    scratch: Scratch,
}

const VIEWS: [View; 2] = [View::Rows, View::Documents];

fn outputs_of(out: &mut Outputs, source: usize) -> &mut [Port; 2] {
    &mut out.ports.as_chunks_mut().0[source]
}

impl<'s> Flow<'s> {
    /// Adds the operator that applies `chunks` in order, and counts them in `applied`.
    pub(in crate::dataflow) fn sources(
        &mut self,
        sources: Vec<Source>,
        chunks: Addressed<'s, ParsedChunk>,
        applied: Rc<Cell<u64>>,
    ) {
        let ids: Vec<_> = sources.iter().map(|source| source.id).collect();
        let state = |source: Source| SourceState {
            meter: Meter::new(self.run.counters(source.id, 1, "source", None)),
            layout: Layout::new(source, &self.run),
            clocks: ClockTracker::default(),
            index: HashIndex::default(),
            rows: Vec::new(),
            size: 0,
            changed: Vec::new(),
            before: Vec::new(),
            flushed: 0,
        };
        let operator = Sources {
            run: self.run.clone(),
            faults: self.faults.clone(),
            sources: sources.into_iter().map(state).collect(),
            waiting: BTreeMap::new(),
            applied,
            warns: self.scope.index() == 0,
            scratch: Scratch { cx: self.context(), bytes: Vec::new() },
        };
        let shape = (VIEWS.len() * ids.len(), (|_| 0) as fn(&ParsedChunk) -> usize);
        let outputs = self.stateful_with_outputs(Meter::default(), vec![chunks], shape, operator);
        let names = ids.into_iter().flat_map(|id| VIEWS.map(|view| (id, view)));
        self.exported.extend(names.zip(outputs));
    }
}

impl Sources {
    fn observe(&mut self, &(_, source, origin, clock): &(u64, usize, Origin, Clock)) {
        if let Some(warning) = self.sources[source].clocks.observe(clock).filter(|_| self.warns) {
            self.run
                .remark(format_args!("warning: {}: {warning}", self.run.files.describe(origin)));
        }
    }

    /// Prefetches the rows that `chunk` will change.
    fn expect(&self, chunk: &ParsedChunk) {
        let live_row = |(event, hash): (&Event, u32)| {
            let source = &self.sources[event.source];
            source.index.guess(hash).map(|number| &source.rows[number])
        };
        let found = chunk.events.iter().zip(chunk.rows.hashes()).filter_map(live_row);
        let found: Vec<_> = found.inspect(|live| prefetch(*live)).collect();
        found.iter().filter_map(|live| live.row.as_ref()).for_each(|row| prefetch(&*row.bytes));
    }

    fn apply(&mut self, chunk: &ParsedChunk, out: &mut Outputs) {
        let started = Instant::now();
        self.expect(chunk);
        let mut clocks = chunk.clocks.iter().peekable();
        for (event, update) in chunk.events.iter().zip(chunk.rows.iter()) {
            while let Some(clock) = clocks.next_if(|(ordinal, ..)| *ordinal <= event.ordinal) {
                self.observe(clock);
            }
            let (source, origin) = (&mut self.sources[event.source], event.origin);
            if source.layout.wants_documents && event.effect != Effect::Vacate {
                let [_, documents] = outputs_of(out, event.source);
                source.push_document(event, update, documents.local());
            }
            let collection = self.run.collection(source.layout.source.id);
            if source.layout.wants_rows
                && let Err(error) = source.change(collection, event, update, &mut self.scratch)
            {
                self.faults.add(Stage::Line(origin), error.at(self.run.files.describe(origin)), 1);
            }
        }
        clocks.for_each(|clock| self.observe(clock));
        if self.run.is_measured() {
            self.measure(chunk, chunk.parse_time + started.elapsed());
        }
    }

    /// Divides the `time` that a chunk has taken among its sources, by their numbers of documents.
    fn measure(&self, chunk: &ParsedChunk, time: std::time::Duration) {
        for events in chunk.events.chunk_by(|a, b| a.source == b.source) {
            let source = &self.sources[events[0].source];
            let documents = events.iter().filter(|event| event.effect != Effect::Vacate).count();
            source.meter.add_rows_in(documents);
            source.meter.add_rows_out(documents * usize::from(source.layout.wants_documents));
            source.meter.add_time(time.mul_f64(events.len() as f64 / chunk.events.len() as f64));
        }
    }
}

impl Stateful<ParsedChunk> for Sources {
    fn absorb(&mut self, _: usize, chunk: ParsedChunk, out: &mut Outputs) {
        self.waiting.insert(chunk.sequence, chunk);
        while let Some(chunk) = self.waiting.remove(&self.applied.get()) {
            self.applied.update(|applied| applied + 1);
            self.apply(&chunk, out);
        }
    }

    /// The fewest changes go first. A join that has all of one side need not keep the other.
    fn flush(&mut self, out: &mut Outputs) -> bool {
        let waiting =
            self.sources.iter_mut().enumerate().filter(|(_, each)| !each.changed.is_empty());
        let Some((index, source)) = waiting.min_by_key(|(_, each)| each.changed.len()) else {
            return false;
        };
        source.flush_some(!self.run.commits_matter, &mut outputs_of(out, index)[0]);
        for (index, source) in self.sources.iter().enumerate() {
            let [rows, documents] = outputs_of(out, index);
            documents.finish();
            if source.changed.is_empty() {
                rows.finish();
            }
        }
        self.sources.iter().any(|source| !source.changed.is_empty())
    }
}

fn size_of_row(row: Option<&OwnedRow>) -> usize {
    row.map_or(0, |row| row.bytes.len() + row.row().text().len())
}

impl SourceState {
    #[inline]
    fn push_document(&self, event: &Event, update: Update<'_>, out: &mut Batch) {
        let (latest, row) = (self.clocks.latest(), update.row);
        if event.effect == Effect::Append && (latest.is_none() || !Header::of(row).clock.is_null())
        {
            return out.push(update);
        }
        let own = Header::of(row);
        let clock = own.clock.integer().or(latest).map_or(Value::Null, Value::Integer);
        let header = Header { identity: Value::Integer(event.origin.0), clock, ..own };
        let slots = header.before(row, Header::<()>::WIDTH + self.layout.source.fields.len());
        out.push_values((update.key, &[]), 1, &slots, row.document);
    }

    #[inline]
    fn change(
        &mut self,
        collection: &Collection,
        event: &Event,
        Update { key: Key { hash, .. }, row: new, .. }: Update<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let rows = &mut self.rows;
        let holds_key = |at: usize| {
            let old = rows[at].row.as_ref().map(OwnedRow::row);
            old.is_some_and(|old| Header::of(old).identity == Header::of(new).identity)
        };
        let is_upsert = matches!(event.effect, Effect::Upsert { .. });
        let (number, row) = match (self.index.find(hash, holds_key), is_upsert) {
            (None, false) => return Ok(()),
            (Some(number), false) => (number, None),
            (Some(number), true) => {
                let update = (new, event.members);
                (number, self.layout.update(collection, &mut rows[number], update, scratch)?)
            }
            (None, true) => {
                let number = self.index.insert(hash);
                rows.resize_with(rows.len().max(number + 1), LiveRow::default);
                let live = &mut rows[number];
                (live.hash, live.published_at, live.members) =
                    (hash, event.published_at, event.members);
                (number, Some(self.layout.create(live, new, scratch)))
            }
        };
        if row.is_none() {
            self.index.remove(hash, number);
        }
        let live = &mut rows[number];
        self.size = self.size + size_of_row(row.as_ref()) - size_of_row(live.row.as_ref());
        let before = std::mem::replace(&mut live.row, row);
        if !std::mem::replace(&mut live.is_changed, true) {
            self.changed.push(number);
            self.before.extend(before.map(|row| (number, hash, row)));
        }
        Ok(())
    }

    /// Emits some of the commit's changes. If no commit follows, the rows are not kept.
    fn flush_some(&mut self, is_only_commit: bool, out: &mut Port) {
        let (_timer, mut emitted) = (self.meter.start(), 0);
        let mut emit = |hash: u32, row: &OwnedRow, diff: isize| {
            out.local().push(Update::unkeyed(hash, row.row(), diff));
            emitted += 1;
        };
        for (number, hash, before) in
            self.before.drain(self.before.len().saturating_sub(Batch::ROWS / 2)..)
        {
            // The place of a row that was deleted may have gone to another key.
            let live = &mut self.rows[number];
            live.is_changed = false;
            if live.row.as_ref() != Some(&before) {
                emit(hash, &before, -1);
                live.row.iter().for_each(|row| emit(live.hash, row, 1));
            }
        }
        if self.before.is_empty() {
            let part =
                &self.changed[self.flushed..self.changed.len().min(self.flushed + Batch::ROWS)];
            let rows = part.iter().filter_map(|number| self.rows[*number].row.as_ref());
            rows.for_each(|row| row.row().prefetch());
            for number in part {
                let live = &mut self.rows[*number];
                if std::mem::take(&mut live.is_changed) {
                    live.row.iter().for_each(|row| emit(live.hash, row, 1));
                    live.row.take_if(|_| is_only_commit);
                }
            }
            self.flushed += part.len();
        }
        self.meter.add_rows_out(emitted);
        if self.flushed == self.changed.len() {
            self.flushed = 0;
            self.changed.clear();
            if is_only_commit {
                (self.index, self.rows, self.changed) = Default::default();
            }
            self.meter.set_state(|| self.size + self.index.size() + size_of_val(&*self.rows));
        }
    }
}
