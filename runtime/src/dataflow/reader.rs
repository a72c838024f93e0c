//! Turns input lines into rows, on every worker.
//!
//! A line goes to the source's generated reader; failing that, it is made canonical and tried
//! again; failing that, the interpreter's own code decides what it means.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::row::{self, Row};
use crate::change::{Admitted, BEFORE, Effect, META, OP, Refusal};
use crate::clock::{self, Clock};
use crate::error::Error;
use crate::input::{Chunk, Origin, Parsed, Rejected, parse_line};
use crate::json::{self, Pointer, Scanner, text};
use crate::run::Run;
use crate::schema::Schema;
use crate::spec::{Collection, CollectionId, Kind};
use crate::sql::{Value, document};
use crate::{arrival, key};

pub type Captured<'a> = [Option<&'a [u8]>];

/// How a compiled pipeline reads one source.
pub struct Source {
    pub id: CollectionId,
    /// Scans a document, checks it against the schema and captures `members`.
    pub read: for<'a> fn(&mut Scanner<'a>, &Schema, &mut Captured<'a>) -> Option<&'a [u8]>,
    /// Top-level names. They include `_meta`, and those under which the key and the clock lie.
    pub members: &'static [&'static str],
    /// How many of `members` a row carries, after its identity, arrival and clock.
    pub carried: usize,
    pub keeps_document: bool,
    pub keeps_arrival: bool,
    pub merge: Merge,
}

/// How an update is reduced into a row.
#[derive(Clone, Copy)]
pub enum Merge {
    Replace,
    /// The earlier value stays.
    Keep,
    /// By member, each as listed under its label or else replaced.
    Members(&'static [(&'static [u8], Merge)]),
    /// By the schema's strategies, on whole documents.
    General,
}

/// One input document, on its way to the worker that owns its key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    /// An index into the pipeline's sources.
    pub source: usize,
    pub effect: Effect,
    pub row: Row,
    pub hash: u64,
    pub origin: Origin,
    pub ordinal: u64,
    pub published_at: Option<Clock>,
    /// Its `_meta` is already as lambdas see that of a live row.
    pub looks_live: bool,
}

/// What one chunk holds for one worker. Every worker gets one, so that each can keep input order.
#[derive(Clone, Serialize, Deserialize)]
pub struct Batch {
    pub worker: u64,
    pub sequence: u64,
    pub events: Vec<Event>,
    /// The clock of every document of the chunk that has one: its ordinal, source and line.
    pub clocks: Arc<[(u64, usize, Origin, Clock)]>,
}

/// A source, with its pointers resolved to captured members.
pub struct Layout {
    pub source: &'static Source,
    prefix: Vec<u8>,
    pub labels: Vec<Vec<u8>>,
    pub meta: usize,
    key: Vec<(Place, Vec<u8>)>,
    pub clock: Option<Place>,
}

pub struct Place {
    member: usize,
    rest: Vec<String>,
}

impl Place {
    #[inline]
    pub fn get<'a>(&self, members: &Captured<'a>) -> Option<&'a [u8]> {
        self.rest.iter().try_fold(members[self.member]?, |value, token| Pointer::step(value, token))
    }
}

/// The time in a field, or `Err` if it holds something else.
#[inline]
pub fn time_in(field: Option<&[u8]>) -> Result<Option<Clock>, ()> {
    match field {
        None | Some(b"null") => Ok(None),
        Some([b'"', time @ .., b'"']) => clock::parse_rfc3339(time).map(Some).ok_or(()),
        Some(_) => Err(()),
    }
}

impl Layout {
    pub fn new(source: &'static Source, collection: &Collection) -> Layout {
        let member = |name: &str| {
            source.members.iter().position(|member| *member == name).expect("the compiler lists it")
        };
        let place = |pointer: &Pointer| Place {
            member: member(&pointer.0[0]),
            rest: pointer.0[1..].to_vec(),
        };
        let key = collection.key.iter().filter(|_| collection.kind == Kind::Table);
        Layout {
            source,
            prefix: [b"[", &text::label(&collection.name)[..], b","].concat(),
            labels: source.members.iter().map(|name| text::label(name)).collect(),
            meta: member("_meta"),
            key: key
                .map(|part| {
                    (place(&part.field.pointer), json::to_text(&part.field.default.clone().into()))
                })
                .collect(),
            clock: collection.clock.as_ref().filter(|_| collection.needs_clock).map(place),
        }
    }

    /// Captures the members of a canonical document without checking it.
    pub fn capture<'a>(&self, document: &'a [u8]) -> SmallVec<[Option<&'a [u8]>; 16]> {
        self.labels.iter().map(|label| text::member(document, label)).collect()
    }

    /// What a valid document does, unless that takes a closer look.
    #[inline]
    fn admit(&self, collection: &Collection, members: &Captured) -> Option<Admitted> {
        let (mut op, mut uuid) = (None, None);
        match members[self.meta] {
            // `op` sorts after `ack` and `before`, so neither is there.
            Some([b'{', b'"', b'o', b'p', b'"', b':', b'"', letter, b'"', ..])
                if !collection.needs_clock =>
            {
                op = Some(*letter)
            }
            Some(meta @ [b'{', ..]) => {
                for (label, value) in text::members(meta) {
                    match (label, value) {
                        (b"\"ack\"", _) => return None,
                        (BEFORE, before)
                            if collection.kind == Kind::Table && !self.has_key(before, members) =>
                        {
                            return None;
                        }
                        (OP, [b'"', letter, b'"']) => op = Some(*letter),
                        (b"\"uuid\"", _) => uuid = Some(value),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        let effect = match (collection.kind, op) {
            (Kind::Log, Some(b'u' | b'd')) if collection.log_by_default => return None,
            (Kind::Log, _) => Effect::Append,
            (Kind::Table, Some(b'd')) => Effect::Delete,
            (Kind::Table, _) => Effect::Upsert { moved_from: None },
        };
        let published_at = document::uuid_clock(uuid.filter(|_| collection.needs_clock));
        let field = time_in(self.clock.as_ref().and_then(|place| place.get(members))).ok()?;
        Some(Admitted { effect, clock: field.or(published_at), published_at })
    }

    fn has_key(&self, before: &[u8], members: &Captured) -> bool {
        let same = |place: &Place| {
            text::member(before, &self.labels[place.member]) == members[place.member]
        };
        self.key.iter().all(|(place, _)| same(place))
    }
}

/// One worker's reader.
pub struct Reader {
    run: Arc<Run>,
    layouts: Vec<Layout>,
    worker: usize,
    events: Vec<Vec<Event>>,
    clocks: Vec<(u64, usize, Origin, Clock)>,
    canonical: Vec<u8>,
    header: Vec<u8>,
    scratch: Vec<u8>,
    pub rejected: Vec<(Origin, Rejected)>,
    pub unknown: BTreeMap<String, u64>,
}

#[derive(Clone, Copy)]
struct Line {
    commit: u64,
    ordinal: u64,
    origin: Origin,
}

impl Reader {
    pub fn new(run: Arc<Run>, sources: &'static [Source], worker: usize, peers: usize) -> Reader {
        Reader {
            layouts: sources
                .iter()
                .map(|source| Layout::new(source, run.collection(source.id)))
                .collect(),
            run,
            worker,
            events: vec![Vec::new(); peers],
            clocks: Vec::new(),
            canonical: Vec::new(),
            header: Vec::new(),
            scratch: Vec::new(),
            rejected: Vec::new(),
            unknown: BTreeMap::new(),
        }
    }

    /// Reads a chunk, up to any line that ends the run.
    pub fn read(&mut self, chunk: &Chunk) -> Result<(), (Origin, Error)> {
        for (ordinal, origin, text) in chunk.lines() {
            let line = Line { commit: chunk.commit, ordinal, origin };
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

    pub fn batches(&mut self, sequence: u64) -> impl Iterator<Item = Batch> {
        let clocks: Arc<[_]> = self.clocks.drain(..).collect();
        (0..).zip(&mut self.events).map(move |(worker, events)| {
            let events =
                std::mem::replace(events, Vec::with_capacity(events.len() + events.len() / 4));
            Batch { worker, sequence, events, clocks: clocks.clone() }
        })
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
                .value(crate::schema::Types::ANY)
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
        (layout.source.read)(&mut Scanner::new(document), &collection.read_schema, &mut members)
            .filter(|all| all.len() == document.len())?;
        let admitted = layout.admit(collection, &members)?;
        self.push(line, source, document, &members, admitted);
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
                    self.push(line, source, &document, &members, admitted);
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
        document: &[u8],
        members: &Captured,
        admitted: Admitted,
    ) {
        let (layout, Line { commit, ordinal, origin }) = (&self.layouts[source], line);
        self.header.clear();
        if layout.source.keeps_arrival {
            arrival::push_input(&mut self.header, commit, ordinal);
        }
        let arrival_length = self.header.len();
        key::write(
            &mut self.header,
            layout.key.iter().map(|(place, default)| place.get(members).unwrap_or(default)),
        );
        let (arrival, key) = self.header.split_at(arrival_length);

        let is_fact = admitted.effect == Effect::Append;
        let identity = if is_fact { Value::Integer(origin.0) } else { Value::Json(key) };
        let header = [
            identity,
            if arrival.is_empty() { Value::Null } else { Value::Blob(arrival) },
            admitted.clock.map_or(Value::Null, Value::Integer),
        ];
        let carried = members[..layout.source.carried]
            .iter()
            .map(|member| member.map_or(Value::Null, Value::Json));
        let row = Row::new(
            &mut self.scratch,
            header.into_iter().chain(carried),
            layout.source.keeps_document.then(|| Arc::from(document)),
        );

        self.clocks.extend(admitted.clock.map(|clock| (ordinal, source, origin, clock)));
        let looks_live = members[layout.meta]
            .is_none_or(|meta| meta.starts_with(b"{\"op\":\"c\"") || meta[0] != b'{');
        let (hash, peers) = (row::hash(key), self.events.len() as u64);
        let event = Event {
            source,
            effect: admitted.effect,
            row,
            hash,
            origin,
            ordinal,
            published_at: admitted.published_at,
            looks_live,
        };
        if let Effect::Upsert { moved_from: Some(former) } = &event.effect {
            let (hash, row) =
                (row::hash(former), Row::new(&mut self.scratch, [Value::Json(former)], None));
            self.events[(row::route(hash) % peers) as usize].push(Event {
                effect: Effect::Vacate,
                row,
                hash,
                ..event.clone()
            });
        }
        self.events[if is_fact { self.worker } else { (row::route(hash) % peers) as usize }]
            .push(event);
    }
}

/// `_meta` as lambdas see it on a live row.
pub fn live_meta(meta: &[u8]) -> Vec<u8> {
    text::splice(meta, &[BEFORE, OP], &[None, Some(b"\"c\"")])
}

/// A document as lambdas see it on a live row.
pub fn live_document(document: &[u8]) -> Option<Vec<u8>> {
    let meta = text::member(document, META).filter(|meta| meta[0] == b'{')?;
    Some(text::splice(document, &[META], &[Some(&live_meta(meta))]))
}
