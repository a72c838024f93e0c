//! Runs generated code on a row, or on a pair of rows that an operator has matched.

use std::sync::Arc;

use super::outputs::Port;
use crate::dataflow::Flow;
use crate::dataflow::rows::{Batch, Key, Row, hash, pack};
use crate::dataflow::worker::{Faults, Stage};
use crate::error::Error;
use crate::input::origin::Origin;
use crate::run::{Identity, Run};
use crate::semantics::key;
use crate::spec::CollectionId;
use crate::spec::dataflow::Blame;
use crate::sql::{Context, Outcome, Value};

/// Turns its input into any number of rows. Where there is one input row, the second is empty.
pub type Program = for<'a> fn(&'a Context, [Row<'a>; 2], &mut Emitter<'_, 'a>) -> Outcome<'a, ()>;

pub(super) fn identity(slot: Value<'_>) -> Identity {
    match slot {
        Value::Integer(origin) => Identity::Line(Origin(origin)),
        key => Identity::Key(key.expect_bytes().into()),
    }
}

/// Takes the rows that a program makes of one input.
pub struct Emitter<'e, 'a> {
    port: &'e mut Port,
    /// The worker that each row so far is for.
    addressees: &'e mut Vec<usize>,
    inputs: [Row<'a>; 2],
    diff: isize,
    /// The hash that a row without a key gets, and the worker that it goes to.
    route: (u32, usize),
    commits_matter: bool,
}

impl<'a> Emitter<'_, 'a> {
    /// Emits a row that needs no key.
    #[inline]
    pub fn row(&mut self, slots: &[Value<'_>], document: Value<'_>) {
        let (hash, worker) = self.route;
        self.push(worker, (Key::hash_only(hash), &[]), 1, slots, document);
    }

    /// Emits a row for the stateful operator that owns `key`. A NULL key or position is empty.
    #[inline]
    pub fn keyed(&mut self, place: [Value<'_>; 2], slots: &[Value<'_>], document: Value<'_>) {
        self.signed(Value::Integer(1), place, slots, document);
    }

    /// The same, for a row that enters a table at its position if `sign` is 1, or leaves it if -1.
    pub fn signed(
        &mut self,
        sign: Value<'_>,
        place: [Value<'_>; 2],
        slots: &[Value<'_>],
        document: Value<'_>,
    ) {
        let [key, position] = place.map(|part| part.bytes().unwrap_or(&[]));
        let (key, sign) = (Key::new(key), sign.integer().expect("a sign is an integer"));
        self.push(
            key.worker(self.port.open.len()),
            (key, position),
            sign as isize,
            slots,
            document,
        );
    }

    /// Sends the next rows to the worker of the key that has these `parts`, so that the old and the
    /// new row of that key meet. A run of one commit has no old rows.
    #[inline]
    pub fn route<const N: usize>(&mut self, parts: impl FnOnce() -> Outcome<'a, [Value<'a>; N]>) {
        if self.commits_matter {
            // A row whose key fails is reported, or left out, by what comes next.
            let hashes = parts()
                .into_iter()
                .flatten()
                .map(|part| key::with_normal_part(part.bytes().unwrap_or(b"null"), hash));
            let hash = hashes.fold(0u32, |all, part| all.wrapping_mul(31).wrapping_add(part));
            self.route = (hash, Key::hash_only(hash).worker(self.port.open.len()));
        }
    }

    /// If the document is an input's, it is shared rather than copied.
    fn push(
        &mut self,
        worker: usize,
        place: (Key<'_>, &[u8]),
        sign: isize,
        slots: &[Value<'_>],
        document: Value<'_>,
    ) {
        let shared = document.bytes().map(|text| {
            let mut inputs = self.inputs.iter().filter_map(|row| row.document);
            inputs.find(|own| std::ptr::eq(&***own, text)).map_or_else(|| text.into(), Arc::clone)
        });
        let write = |out: &mut Vec<u8>| pack(out, slots, document.bytes().unwrap_or(&[]));
        self.port.open[worker].push_with(place, sign * self.diff, shared, write);
        self.addressees.push(worker);
    }
}

/// Runs a program, and reports its faults.
pub(super) struct Runner {
    cx: Context,
    program: Program,
    addressees: Vec<usize>,
    pub run: Arc<Run>,
    pub derivation: CollectionId,
    blame: Blame,
    faults: Faults,
}

impl Runner {
    /// Adds what the program makes of `inputs` to `port`, and gives how many rows that is. If it
    /// fails, it adds nothing. Rows without a key get `hash`.
    #[inline]
    pub fn try_rows(
        &mut self,
        (hash, inputs): (u32, [Row<'_>; 2]),
        diff: isize,
        port: &mut Port,
    ) -> Result<usize, Error> {
        self.cx.reset();
        // A batch is sealed only between inputs, so that the rows of this one can be taken out again.
        self.addressees.drain(..).for_each(|worker| port.seal_if_full(worker));
        let (route, commits_matter) = ((hash, port.worker), self.run.commits_matter);
        let addressees = &mut self.addressees;
        let mut emitter = Emitter { port, addressees, inputs, diff, route, commits_matter };
        match (self.program)(&self.cx, inputs, &mut emitter) {
            Ok(()) => Ok(self.addressees.len()),
            Err(failure) => {
                self.addressees.drain(..).for_each(|worker| port.open[worker].pop());
                Err(failure.into())
            }
        }
    }

    #[inline]
    pub fn rows(&mut self, input: (u32, [Row<'_>; 2]), diff: isize, port: &mut Port) -> usize {
        self.try_rows(input, diff, port).unwrap_or_else(|error| {
            self.fail(input.1[0], error, diff);
            0
        })
    }

    #[cold]
    pub fn fail(&self, row: Row<'_>, error: Error, diff: isize) {
        let (id, collection) = (self.derivation, self.run.collection(self.derivation));
        let (stage, place) = match self.blame {
            Blame::Read { transform, identity: slot } => {
                (Stage::Derivation(id), self.run.at_read(id, transform, &identity(row.get(slot))))
            }
            Blame::Result { key } => {
                (Stage::Derivation(id), collection.at_key(row.get(key).expect_bytes()))
            }
            Blame::Derivation => (Stage::Unplaced(id), collection.at_query()),
        };
        self.faults.add(stage, error.at(place), diff);
    }
}

/// Runs a program for an operator that looks at its rows, rather than emit them.
pub(super) struct Evaluator {
    pub runner: Runner,
    results: Port,
}

impl Evaluator {
    #[inline]
    pub fn try_rows(&mut self, inputs: [Row<'_>; 2]) -> Result<&Batch, Error> {
        self.results.open[0].clear();
        self.runner.try_rows((0, inputs), 1, &mut self.results)?;
        Ok(&self.results.open[0])
    }

    /// A failure counts `diff` times, and gives no rows.
    #[inline]
    pub fn rows(&mut self, inputs: [Row<'_>; 2], diff: isize) -> &Batch {
        if let Err(error) = self.try_rows(inputs) {
            self.runner.fail(inputs[0], error, diff);
        }
        &self.results.open[0]
    }
}

impl Flow<'_> {
    pub(in crate::dataflow) fn context(&self) -> Context {
        Context::new(self.run.pipeline.clone())
    }

    pub(super) fn runner(&self, blame: Blame, program: Program) -> Runner {
        let (run, derivation, faults) = (self.run.clone(), self.derivation, self.faults.clone());
        Runner {
            cx: self.context(),
            program,
            addressees: Vec::new(),
            run,
            derivation,
            blame,
            faults,
        }
    }

    pub(super) fn evaluator(&self, blame: Blame, program: Program) -> Evaluator {
        Evaluator { runner: self.runner(blame, program), results: Port::new(0, 1) }
    }
}
