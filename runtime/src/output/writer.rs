//! Gathers one thread's documents into parcels, for this process's output or for the leader's.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::materialize::Changes;
use crate::error::Result;
use crate::input::chunk::Ending;
use crate::json::{order, text};
use crate::run::Run;
use crate::spec::CollectionId;
use crate::state::{PAGE_LINES, SortedLine};

pub const BUFFER_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) enum Parcel<'p> {
    /// Whole lines, for the target that has this number.
    Lines(usize, #[serde(with = "serde_bytes")] &'p [u8]),
    Sorted(Vec<SortedLine>),
    /// For the destinations.
    Changes(BTreeMap<CollectionId, Changes>),
}

pub(crate) trait Outlet {
    fn take(&self, parcel: Parcel<'_>) -> Result<()>;
}

/// Where one collection's lines go, and what surrounds each document.
#[derive(Default)]
struct Route {
    target: usize,
    /// Its place in the order of names.
    rank: usize,
    prefix: Vec<u8>,
    suffix: &'static [u8],
}

/// The route of each collection. With `--out`, each that is printed has a target of its own, in order.
pub(crate) struct Routes {
    run: Arc<Run>,
    routes: Vec<Route>,
    targets: usize,
}

impl Routes {
    pub fn new(run: &Arc<Run>) -> Routes {
        let (flags, collections) = (&run.flags.output, &run.pipeline.collections);
        let (mut routes, mut targets) = (Vec::new(), usize::from(flags.out.is_none()));
        for (collection, is_printed) in collections.iter().zip(&run.printed) {
            let rank = collections.iter().filter(|other| other.name < collection.name).count();
            let bare = |target| Route { target, rank, prefix: Vec::new(), suffix: b"\n" };
            routes.push(match &flags.out {
                _ if !is_printed => Route::default(),
                None if flags.bare => bare(0),
                None => {
                    let prefix = [b"[", &text::label(&collection.name)[..], b","].concat();
                    Route { target: 0, rank, prefix, suffix: b"]\n" }
                }
                Some(_) => {
                    targets += 1;
                    bare(targets - 1)
                }
            });
        }
        Routes { run: run.clone(), routes, targets }
    }

    pub fn writer<'o>(&'o self, outlet: &'o dyn Outlet) -> Writer<'o> {
        Writer {
            run: &self.run,
            routes: &self.routes,
            outlet,
            buffers: vec![Vec::new(); self.targets],
            held: Vec::new(),
            changes: BTreeMap::new(),
            lines: 0,
        }
    }
}

/// One thread's share of the output. It hands over whole lines only.
pub struct Writer<'o> {
    run: &'o Run,
    routes: &'o [Route],
    outlet: &'o dyn Outlet,
    buffers: Vec<Vec<u8>>,
    held: Vec<SortedLine>,
    changes: BTreeMap<CollectionId, Changes>,
    lines: usize,
}

impl Writer<'_> {
    /// How many documents it has been given, if the run is measured.
    pub fn lines(&self) -> usize {
        self.lines
    }

    /// Writes that the document of `key` has changed in the commit that `ending` ends.
    #[inline]
    pub fn put_change(
        &mut self,
        ending: &Ending,
        id: CollectionId,
        key: &[u8],
        before: Option<&[u8]>,
        after: Option<&[u8]>,
    ) -> Result<()> {
        let run = self.run;
        if run.delivered[id] {
            let changes = self.changes.entry(id).or_default();
            changes.push(key, before, after);
            if changes.is_full() {
                self.outlet.take(Parcel::Changes(std::mem::take(&mut self.changes)))?;
            }
        }
        if !run.flags.output.changes || !run.printed[id] || ending.was_printed {
            self.lines += 1;
            return Ok(());
        }
        self.put(id, key, |out| run.collection(id).write_change(out, key, before.is_some(), after))
    }

    /// Writes the document that `render` appends.
    #[inline]
    pub fn put(
        &mut self,
        collection: CollectionId,
        key: &[u8],
        render: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.lines += 1;
        if !self.run.flags.output.is_sorted() {
            return self.append(collection, render);
        }
        if !self.run.flags.output.wants(key) {
            return Ok(());
        }
        let mut line = SortedLine {
            rank: self.routes[collection].rank,
            key: Vec::new(),
            collection,
            document: Vec::new(),
        };
        order::encode(key, &mut line.key);
        render(&mut line.document);
        self.held.push(line);
        if self.held.len() < PAGE_LINES {
            return Ok(());
        }
        self.outlet.take(Parcel::Sorted(std::mem::take(&mut self.held)))
    }

    pub fn put_text(
        &mut self,
        collection: CollectionId,
        key: &[u8],
        document: &[u8],
    ) -> Result<()> {
        self.put(collection, key, |out| out.extend_from_slice(document))
    }

    /// What comes before and after each document of `collection`.
    pub fn frame(&self, collection: CollectionId) -> (&[u8], &'static [u8]) {
        let route = &self.routes[collection];
        (&route.prefix, route.suffix)
    }

    /// Writes whole lines that have their frames, in a run that is not sorted.
    pub fn put_lines(&mut self, collection: CollectionId, lines: &[u8]) -> Result<()> {
        if self.run.is_measured() {
            self.lines += memchr::memchr_iter(b'\n', lines).count();
        }
        if lines.is_empty() {
            return Ok(());
        }
        self.outlet.take(Parcel::Lines(self.routes[collection].target, lines))
    }

    #[inline]
    pub(super) fn append(
        &mut self,
        collection: CollectionId,
        render: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let route = &self.routes[collection];
        let buffer = &mut self.buffers[route.target];
        buffer.extend_from_slice(&route.prefix);
        render(buffer);
        buffer.extend_from_slice(route.suffix);
        if buffer.len() >= BUFFER_BYTES {
            self.outlet.take(Parcel::Lines(route.target, buffer))?;
            buffer.clear();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let changes = (!self.changes.is_empty()).then_some(Parcel::Changes(self.changes));
        let sorted = (!self.held.is_empty()).then_some(Parcel::Sorted(self.held));
        let buffers = self.buffers.iter().enumerate().filter(|(_, lines)| !lines.is_empty());
        let lines = buffers.map(|(target, lines)| Parcel::Lines(target, lines));
        changes.into_iter().chain(sorted).chain(lines).try_for_each(|each| self.outlet.take(each))
    }
}
