//! The dataflow of a compiled pipeline.
//!
//! Every collection holds one type, [`Row`](crate::row::Row), so the operators are compiled once, here. A pipeline
//! supplies its readers, its programs and the calls on [`Flow`] that wire them together.
//!
//! Invariant: workers move from commit to commit together, so only one time is ever in flight.

mod arrangement;
mod checkpoint;
mod meter;
mod operators;
mod rows;
mod sink;
mod source;
mod storage;
mod worker;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use timely::dataflow::operators::{Concatenate, Inspect, Probe};
use timely::dataflow::{ProbeHandle, Scope};

pub use arrangement::Arrangement;
pub use operators::{Branch, Emitter, Gather, Hop, window_over};
pub use sink::Lines;
pub use source::{Captured, Source, Use};
pub use worker::{Compiled, main};

use crate::input::chunk::Ending;
use crate::run::Run;
use crate::spec::dataflow::View;
use crate::spec::{CollectionId, Kind};
use checkpoint::KeptState;
use meter::Meter;
use operators::Addressed;
use rows::Batch;
use storage::{Cache, Storage};
use worker::Faults;

/// The number of a commit.
type Time = u64;

/// A multiset of rows that changes from commit to commit.
#[derive(Clone)]
pub struct Collection<'s> {
    batches: Addressed<'s, Arc<Batch>>,
    is_read: Rc<Cell<bool>>,
}

impl<'s> Collection<'s> {
    fn stream(&self) -> Addressed<'s, Arc<Batch>> {
        self.is_read.set(true);
        self.batches.clone()
    }
}

/// The operators that several derivations have in common, by their numbers in the plan.
type Shared<T> = RefCell<BTreeMap<usize, (T, &'static str, Meter)>>;

/// One worker's dataflow, while it is being built. Each of its methods that adds an operator stands
/// for one line of `flowc explain`, and they are called in the order of those lines.
pub struct Flow<'s> {
    scope: Scope<'s, Time>,
    /// A stream without rows, whose frontier advances with each commit.
    commits: Addressed<'s, Arc<Batch>>,
    run: Arc<Run>,
    faults: Faults,
    /// How the commit in hand ends, once that is known.
    ending: Rc<Cell<Ending>>,
    /// The collection that is being built, and the kind and the meter of each of its operators so far.
    derivation: CollectionId,
    meters: RefCell<Vec<(&'static str, Meter)>>,
    collections: RefCell<Vec<Collection<'s>>>,
    exported: BTreeMap<(CollectionId, View), Collection<'s>>,
    shared_collections: Shared<Collection<'s>>,
    shared_arrangements: Shared<Arrangement<'s>>,
    sinks: Vec<sink::Sink>,
    cache: Rc<Cache>,
    kept: KeptState,
}

impl<'s> Flow<'s> {
    fn new(
        commits: Addressed<'s, Arc<Batch>>,
        run: Arc<Run>,
        cache: Rc<Cache>,
        kept: KeptState,
    ) -> Self {
        Flow {
            scope: commits.scope(),
            commits,
            run,
            faults: Faults::default(),
            ending: Rc::default(),
            derivation: 0,
            meters: RefCell::default(),
            collections: RefCell::default(),
            exported: BTreeMap::new(),
            shared_collections: Shared::default(),
            shared_arrangements: Shared::default(),
            sinks: Vec::new(),
            cache,
            kept,
        }
    }

    /// Has `build` add the operators of derivation `id`, if this run needs it.
    pub fn derive(&mut self, id: CollectionId, build: fn(&mut Flow)) {
        if self.run.selection.needed[id] {
            self.start_collection(id);
            build(self);
        }
    }

    fn start_collection(&mut self, id: CollectionId) {
        self.derivation = id;
        self.meters.get_mut().clear();
    }

    fn storage(&self, meter: &Meter) -> Storage {
        Storage { cache: self.cache.clone(), meter: meter.clone() }
    }

    /// A source, or what an earlier derivation has exported.
    pub fn get(&self, id: CollectionId, view: View) -> Collection<'s> {
        self.counted(&self.exported[&(id, view)], self.next_meter("get"))
    }

    /// Makes `input` known to later derivations.
    pub fn export(&mut self, view: View, input: &Collection<'s>) {
        let counted = self.counted(input, self.next_meter("export"));
        self.exported.insert((self.derivation, view), counted);
    }

    /// All the rows of `inputs`. State: none.
    pub fn concat(&self, inputs: &[&Collection<'s>]) -> Collection<'s> {
        let streams: Vec<_> = inputs.iter().map(|input| input.stream()).collect();
        let all = self.collection_of(self.scope.concatenate(streams));
        self.counted(&all, self.next_meter("concat"))
    }

    /// One of the outputs of an operator that has several.
    pub fn part(&self, outputs: &[Collection<'s>], index: usize) -> Collection<'s> {
        self.counted(&outputs[index], self.next_meter("part"))
    }

    /// The collection that `build` makes, unless an earlier derivation has made it already.
    pub fn shared(&self, number: usize, build: impl FnOnce() -> Collection<'s>) -> Collection<'s> {
        self.once(&self.shared_collections, number, build)
    }

    pub fn shared_arrangement(
        &self,
        number: usize,
        build: impl FnOnce() -> Arrangement<'s>,
    ) -> Arrangement<'s> {
        self.once(&self.shared_arrangements, number, build)
    }

    fn once<T: Clone>(&self, built: &Shared<T>, number: usize, build: impl FnOnce() -> T) -> T {
        if let Some((output, kind, meter)) = built.borrow().get(&number) {
            self.add_meter(kind, meter.counters().cloned());
            return output.clone();
        }
        let output = build();
        let (kind, meter) = self.meters.borrow().last().cloned().expect("it added an operator");
        built.borrow_mut().insert(number, (output.clone(), kind, meter));
        output
    }

    /// The meter of the operator that is about to be added.
    fn next_meter(&self, kind: &'static str) -> Meter {
        self.add_meter(kind, None)
    }

    fn add_meter(
        &self,
        kind: &'static str,
        shared: Option<Arc<crate::run::watch::Counters>>,
    ) -> Meter {
        let mut meters = self.meters.borrow_mut();
        let meter = Meter::new(self.run.counters(self.derivation, meters.len() + 1, kind, shared));
        meters.push((kind, meter.clone()));
        meter
    }

    /// `input`, for an operator that only passes its rows on.
    fn counted(&self, input: &Collection<'s>, meter: Meter) -> Collection<'s> {
        if meter.counters().is_none() {
            return input.clone();
        }
        self.collection_of(input.stream().inspect(move |(_, batch)| {
            meter.add_rows_in(batch.len());
            meter.add_rows_out(batch.len());
        }))
    }

    /// Whether the derivation never takes a row back, and never puts one before an earlier commit's.
    fn only_appends(&self) -> bool {
        !self.run.commits_matter || self.run.collection(self.derivation).kind == Kind::Log
    }

    fn collection_of(&self, batches: Addressed<'s, Arc<Batch>>) -> Collection<'s> {
        let collection = Collection { batches, is_read: Rc::default() };
        self.collections.borrow_mut().push(collection.clone());
        collection
    }

    /// Watches the collections that nothing reads. Once those have passed a commit, all have.
    fn probe(&self) -> ProbeHandle<Time> {
        let probe = ProbeHandle::new();
        for collection in self.collections.borrow().iter().filter(|each| !each.is_read.get()) {
            collection.stream().probe_with(&probe);
        }
        probe
    }
}
