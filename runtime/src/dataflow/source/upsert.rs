//! The operator of all the sources, which applies each commit's events in the order of the input.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::layout::{Layout, Source};
use super::live_row::Scratch;
use super::live_rows::LiveRows;
use super::reader::{Event, ParsedChunk};
use crate::dataflow::Flow;
use crate::dataflow::arrangement::Scan;
use crate::dataflow::checkpoint::Gate;
use crate::dataflow::meter::Meter;
use crate::dataflow::operators::{Addressed, Outputs, Port, Stateful};
use crate::dataflow::rows::{Batch, Header, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::worker::{Faults, Stage};
use crate::input::origin::Origin;
use crate::run::Run;
use crate::semantics::change::Effect;
use crate::semantics::clock::{Clock, ClockTracker};
use crate::spec::dataflow::View;
use crate::sql::Value;

/// One worker's part of one source.
struct SourceState {
    layout: Layout,
    meter: Meter,
    clocks: ClockTracker,
    rows: LiveRows,
    gate: Gate,
    scan: Scan,
}

impl Persist for SourceState {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.clocks);
        self.rows.persist(archive);
    }
}

/// Source `n` has the outputs `2n` and `2n + 1`, for its [`VIEWS`].
struct Sources {
    run: Arc<Run>,
    faults: Faults,
    sources: Vec<Rc<RefCell<SourceState>>>,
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
        let state = |source: Source| {
            self.start_collection(source.id);
            let meter = self.next_meter("source");
            self.keep(SourceState {
                layout: Layout::new(source, &self.run),
                clocks: ClockTracker::default(),
                rows: LiveRows::new(&self.storage(&meter), self.run.commits_matter),
                gate: self.gate(),
                scan: Scan::default(),
                meter,
            })
        };
        let operator = Sources {
            sources: sources.into_iter().map(state).collect(),
            run: self.run.clone(),
            faults: self.faults.clone(),
            waiting: BTreeMap::new(),
            applied,
            warns: self.scope.index() == 0,
            scratch: Scratch { cx: self.context(), bytes: Vec::new() },
        };
        let shape = (VIEWS.len() * ids.len(), (|_| 0) as fn(&ParsedChunk) -> usize);
        let outputs = self.operator(Meter::default(), vec![chunks], shape, operator);
        let names = ids.into_iter().flat_map(|id| VIEWS.map(|view| (id, view)));
        self.exported.extend(names.zip(outputs));
    }
}

impl Sources {
    /// Applies the events of source number `index`.
    fn apply(&mut self, chunk: &ParsedChunk, index: usize, out: &mut Outputs) {
        let (started, source) = (Instant::now(), &mut *self.sources[index].borrow_mut());
        let own = || (0..).zip(&chunk.events).filter(|(_, event)| event.source == index);
        let mut clocks = chunk.clocks.iter().filter(|(_, source, ..)| *source == index).peekable();
        let observe = |tracker: &mut ClockTracker,
                       &(_, _, origin, clock): &(_, _, Origin, Clock)| {
            if let Some(warning) = tracker.observe(clock).filter(|_| self.warns) {
                self.run.remark(format_args!(
                    "warning: {}: {warning}",
                    self.run.files.describe(origin)
                ));
            }
        };
        let collection = self.run.collection(source.layout.source.id);
        let (mut documents, mut added) = (0, 0);
        let earlier = source.rows.expect(own().map(|(at, _)| chunk.rows.get(at).key.hash));
        for (at, event) in own() {
            while let Some(clock) = clocks.next_if(|(ordinal, ..)| *ordinal <= event.ordinal) {
                observe(&mut source.clocks, clock);
            }
            let (update, is_document) = (chunk.rows.get(at), event.effect != Effect::Vacate);
            documents += usize::from(is_document);
            if source.layout.wants_documents && is_document {
                source.push_document(event, update, outputs_of(out, index)[1].local());
            }
            if source.layout.wants_rows {
                let (layout, scratch) = ((&source.layout, collection), &mut self.scratch);
                match source.rows.change(layout, &earlier, (event, update), scratch) {
                    Ok(rows) => added += rows,
                    Err(error) => {
                        let error = error.at(self.run.files.describe(event.origin));
                        self.faults.add(Stage::Line(event.origin), error, 1);
                    }
                }
            }
        }
        clocks.for_each(|clock| observe(&mut source.clocks, clock));
        drop(earlier);
        source.rows.make_room();

        let lasting = if source.layout.wants_documents { documents.cast_signed() } else { added };
        self.run.watch.lasting_documents.fetch_add(lasting, Relaxed);
        source.meter.add_rows_in(documents);
        source.meter.add_rows_out(documents * usize::from(source.layout.wants_documents));
        let share = documents as f64 / chunk.events.len().max(1) as f64;
        source.meter.add_time(chunk.parse_time.mul_f64(share) + started.elapsed());
    }
}

impl Stateful<ParsedChunk> for Sources {
    fn absorb(&mut self, _: usize, chunk: ParsedChunk, out: &mut Outputs) {
        self.waiting.insert(chunk.sequence, chunk);
        while let Some(chunk) = self.waiting.remove(&self.applied.get()) {
            self.applied.update(|applied| applied + 1);
            let of_clocks = chunk.clocks.iter().map(|(_, source, ..)| *source);
            let mut is_present = vec![false; self.sources.len()];
            let present = chunk.events.iter().map(|event| event.source).chain(of_clocks);
            present.for_each(|source| is_present[source] = true);
            for index in (0..is_present.len()).filter(|index| is_present[*index]) {
                self.apply(&chunk, index, out);
            }
        }
    }

    fn flush(&mut self, out: &mut Outputs) -> bool {
        self.sources.iter().enumerate().any(|(index, source)| {
            let SourceState { meter, rows, gate, scan, .. } = &mut *source.borrow_mut();
            let (_timer, [port, _]) = (meter.start(), outputs_of(out, index));
            let emit = |update: Update<'_>| {
                meter.add_rows_out(1);
                port.local().push(update);
            };
            match gate.is_dumping() {
                true => scan.has_more() && rows.dump(scan, emit),
                false => rows.flush(emit),
            }
        })
    }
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
}
