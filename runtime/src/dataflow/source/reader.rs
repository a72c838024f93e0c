//! Turns input lines into rows, on every worker.
//!
//! A line goes to the source's generated reader; failing that, it is made canonical and tried
//! again; failing that, the interpreter's own code decides what it means.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::layout::{Captured, Layout, Source};
use crate::dataflow::rows::{Batch, Header, Key, hash, pack};
use crate::error::Error;
use crate::input::chunk::Chunk;
use crate::input::origin::Origin;
use crate::input::place::Place;
use crate::input::{Parsed, Rejected, parse_line};
use crate::json::{self, Members, Scanner};
use crate::run::Run;
use crate::semantics::change::{Admitted, Effect, Refusal};
use crate::semantics::clock::{Clock, Stamp};
use crate::semantics::{arrival, key};
use crate::spec::dataflow::Merge;
use crate::sql::{Context, Value};

/// One input document, on its way to the worker that owns its key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    /// An index into the pipeline's sources.
    pub source: usize,
    pub effect: Effect,
    pub members: Members,
    pub origin: Origin,
    pub ordinal: u64,
    pub published_at: Option<Clock>,
}

/// What one chunk holds for one worker. Every worker gets one, so that each can keep input order.
#[derive(Clone, Serialize, Deserialize)]
pub struct ParsedChunk {
    pub sequence: u64,
    pub events: Vec<Event>,
    /// One row for each event.
    pub rows: Batch,
    /// The clock of every document of the chunk that has one: its ordinal, source and line.
    pub clocks: Arc<[(u64, usize, Origin, Clock)]>,
    /// Its part of the time that parsing the chunk took.
    pub parse_time: Duration,
}

/// One worker's reader.
pub struct Reader {
    run: Arc<Run>,
    layouts: Vec<Layout>,
    worker: usize,
    /// The events and the rows gathered so far, for each worker.
    parts: Vec<(Vec<Event>, Batch)>,
    clocks: Vec<(u64, usize, Origin, Clock)>,
    canonical: Vec<u8>,
    header: Vec<u8>,
    cx: Context,
    started: Instant,
    pub rejected: Vec<(Origin, Rejected)>,
    pub unknown: BTreeMap<String, u64>,
}

#[derive(Clone, Copy)]
struct Line {
    place: Place,
    ordinal: u64,
    origin: Origin,
    stamp: Stamp,
}

impl Reader {
    pub fn new(run: Arc<Run>, sources: Vec<Source>, worker: usize, peers: usize) -> Reader {
        Reader {
            layouts: sources.into_iter().map(|source| Layout::new(source, &run)).collect(),
            cx: Context::new(run.pipeline.clone()),
            started: Instant::now(),
            run,
            worker,
            parts: vec![Default::default(); peers],
            clocks: Vec::new(),
            canonical: Vec::new(),
            header: Vec::new(),
            rejected: Vec::new(),
            unknown: BTreeMap::new(),
        }
    }

    /// Reads a chunk, up to any line that ends the run.
    pub fn read(&mut self, chunk: &Chunk) -> Result<(), (Origin, Error)> {
        self.started = Instant::now();
        for (ordinal, origin, stamp, text) in chunk.lines() {
            let line = Line { place: chunk.place_of(ordinal), ordinal, origin, stamp };
            if self.read_quickly(line, text).is_none()
                && let Err(refusal) = self.read_plainly(line, text)
            {
                self.rejected.push((
                    origin,
                    self.run.reject(origin, text, refusal).map_err(|error| (origin, error))?,
                ));
            }
        }
        Ok(())
    }

    /// Each worker's part of what has been read.
    pub fn parts(&mut self, sequence: u64) -> Vec<(usize, ParsedChunk)> {
        let clocks: Arc<[_]> = self.clocks.drain(..).collect();
        let all: usize = self.parts.iter().map(|(events, _)| events.len()).sum();
        let time = self.started.elapsed() / all.max(1) as u32;
        let part = |(events, rows): &mut (Vec<Event>, Batch)| {
            let events = std::mem::replace(events, Vec::with_capacity(events.len()));
            let (clocks, parse_time) = (clocks.clone(), time * events.len() as u32);
            ParsedChunk { sequence, events, rows: rows.seal(), clocks, parse_time }
        };
        self.parts.iter_mut().map(part).enumerate().collect()
    }

    #[inline]
    fn read_quickly(&mut self, line: Line, text: &[u8]) -> Option<()> {
        let (source, document) = match self.run.files.collection(line.origin) {
            Some(id) => (self.layouts.iter().position(|layout| layout.source.id == id)?, text),
            None => {
                let source =
                    self.layouts.iter().position(|layout| text.starts_with(&layout.prefix))?;
                (source, text[self.layouts[source].prefix.len()..].strip_suffix(b"]")?)
            }
        };
        if !self.run.selection.needed[self.layouts[source].source.id] {
            return Scanner::new(document)
                .value(crate::json::Types::ANY)
                .filter(|all| all.len() == document.len())
                .map(drop);
        }
        self.read_canonical(line, source, document).or_else(|| {
            let mut canonical = std::mem::take(&mut self.canonical);
            canonical.clear();
            let whole = json::canonicalize(document, &mut canonical).filter(|rest| rest.is_empty());
            let read = whole.and_then(|_| self.read_canonical(line, source, &canonical));
            self.canonical = canonical;
            read
        })
    }

    #[inline]
    fn read_canonical(&mut self, line: Line, source: usize, document: &[u8]) -> Option<()> {
        let layout = &self.layouts[source];
        let collection = self.run.collection(layout.source.id);
        let mut members = SmallVec::<[_; 16]>::from_elem(None, layout.labels.len());
        let mut scanner = Scanner::new(document);
        (layout.source.read)(&mut scanner, &collection.read_schema, &mut members)
            .filter(|all| all.len() == document.len())?;
        let admitted = layout.admit(collection, &members)?;
        self.push(line, source, (document, scanner.members()), &members, admitted);
        Some(())
    }

    #[cold]
    fn read_plainly(&mut self, line: Line, text: &[u8]) -> Result<(), Refusal> {
        match parse_line(&self.run, line.origin, text)? {
            Parsed::Document { source, document, admitted } => {
                if let Some(source) =
                    self.layouts.iter().position(|layout| layout.source.id == source)
                {
                    let document = json::to_text(&document);
                    let members = self.layouts[source].capture(&document);
                    self.push(line, source, (&document, Members::UNKNOWN), &members, admitted);
                }
            }
            Parsed::Ignored => {}
            Parsed::Unknown(name) => *self.unknown.entry(name).or_default() += 1,
        }
        Ok(())
    }

    #[inline]
    fn push(
        &mut self,
        line: Line,
        source: usize,
        (document, present): (&[u8], Members),
        members: &Captured,
        admitted: Admitted,
    ) {
        let (layout, Line { place, ordinal, origin, stamp }) = (&self.layouts[source], line);
        let admitted = admitted.stamped(stamp, self.run.collection(layout.source.id));
        let (clock, Admitted { effect, published_at, .. }) = (admitted.clock(), admitted);
        self.header.clear();
        if layout.source.keeps_arrival {
            arrival::push_input(&mut self.header, place.commit, place.ordinal);
        }
        let arrival_length = self.header.len();
        key::write(
            &mut self.header,
            layout.key.iter().map(|(place, default)| place.get(members).unwrap_or(default)),
        );
        let (arrival, key) = self.header.split_at(arrival_length);
        self.clocks.extend(clock.map(|clock| (ordinal, source, origin, clock)));

        let event =
            |effect| Event { source, effect, members: present, origin, ordinal, published_at };
        let workers = self.parts.len();
        if let Effect::Upsert { moved_from: Some(former) } = &effect {
            let key = Key::hash_only(hash(former));
            let (events, rows) = &mut self.parts[key.worker(workers)];
            events.push(event(Effect::Vacate));
            rows.push_values((key, &[]), 1, &[Value::Json(former)], None);
        }
        let (identity, key, worker) = match effect {
            Effect::Append => {
                (Value::Integer(origin.0), Key::hash_only(ordinal as u32), self.worker)
            }
            _ => {
                let hashed = Key::hash_only(hash(key));
                (Value::Json(key), hashed, hashed.worker(workers))
            }
        };
        let (events, rows) = &mut self.parts[worker];
        events.push(event(effect));

        self.cx.reset();
        let header = Header {
            identity,
            arrival: if arrival.is_empty() { Value::Null } else { Value::Blob(arrival) },
            clock: clock.map_or(Value::Null, Value::Integer),
        };
        let mut slots = SmallVec::<[Value; 16]>::from_slice(&header.slots());
        layout.fields(&self.cx, members).for_each(|field| slots.push(field));
        let copy = layout.keeps_document.then(|| copy_of(document, members, layout));
        // The copy has each member where the document has it.
        let document = if copy.is_some() { document } else { &[] };
        rows.push_with((key, &[]), 1, copy, |out| pack(out, &slots, document));
    }
}

/// If only the live rows are read, the copy of an update already says `"op":"c"` as they do.
#[inline]
fn copy_of(document: &[u8], members: &Captured, layout: &Layout) -> Arc<[u8]> {
    const OP: &[u8] = br#"{"op":"u""#;
    let mut copy: Arc<[u8]> = Arc::from(document);
    if let Some(meta) = members[layout.meta].filter(|meta| meta.starts_with(OP))
        && !layout.wants_documents
        && !matches!(layout.source.merge, Merge::General)
        && let Some(text) = Arc::get_mut(&mut copy)
    {
        text[meta.as_ptr().addr() - document.as_ptr().addr() + OP.len() - 2] = b'c';
    }
    copy
}
