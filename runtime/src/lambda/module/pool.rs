//! The workers of one module. A read goes to the one that has its shuffle key, as to a shard on Estuary.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::session::{Blamed, Call};
use super::worker::Worker;
use crate::error::Result;
use crate::json::Pointer;
use crate::semantics::key::with_normal_part;
use crate::spec::module::{Language, Module};

/// The most that is sent to a worker at once.
const BATCH_READS: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;
/// Without a shuffle key, workers take turns at this many reads each. Small commits then start only
/// one worker.
const TURN: usize = 256;

pub struct Pool {
    pub module: Module,
    /// The workers. Each is started when it gets its first read.
    workers: Vec<Option<Worker>>,
    /// An exception in a read is an answer, and the worker goes on.
    survives_exceptions: bool,
}

/// What is made of a reply, on the thread that serves its worker.
pub type Take<'t, T> = &'t (dyn Fn(Vec<u8>) -> T + Sync);

impl Pool {
    /// Makes a pool. `threads` is the run's `--workers`.
    pub fn new(module: &Module, threads: usize, sets_failures_aside: bool) -> Pool {
        let size = match (module.workers, module.language) {
            _ if module.keeps_state => 1,
            (Some(asked), _) => asked.get().into(),
            (None, Language::Python) => 1,
            (None, Language::TypeScript) => threads,
        };
        let workers = std::iter::repeat_with(|| None).take(size).collect();
        Pool {
            module: module.clone(),
            workers,
            survives_exceptions: sets_failures_aside && !module.keeps_state,
        }
    }

    fn route(&self, place: usize, (transform, document): Call) -> usize {
        let add = |hash, pointer: &Pointer| {
            let part =
                pointer.0.iter().try_fold(document, |value, token| Pointer::step(value, token));
            with_normal_part(part.unwrap_or(b"null"), |part| xxh3_64_with_seed(part, hash))
        };
        match (&self.module.methods[transform].shuffle[..], self.workers.len()) {
            (_, 1) => 0,
            ([], size) => place / TURN % size,
            (key, size) => (key.iter().fold(0, add) % size as u64) as usize,
        }
    }

    /// Gives what `take` makes of each call's reply. A worker that has to be started is given `state`.
    pub fn ask<T: Send>(
        &mut self,
        calls: &[Call],
        state: &Value,
        take: Take<T>,
    ) -> Result<Vec<T>, Blamed> {
        let routes =
            Vec::from_iter(calls.iter().enumerate().map(|(place, call)| self.route(place, *call)));
        let (module, verb) = (&self.module, if self.survives_exceptions { "try" } else { "read" });
        let serve = |number: usize, worker: &mut Option<Worker>| {
            let mut own = (0..calls.len()).filter(|place| routes[*place] == number).peekable();
            let mut taken = Vec::new();
            while let Some(&first) = own.peek() {
                let worker = opened(worker, module, state).map_err(|error| (first, error))?;
                let (mut lines, mut sent) = (Vec::new(), Vec::new());
                while let Some(place) =
                    own.next_if(|_| sent.len() < BATCH_READS && lines.len() < BATCH_BYTES)
                {
                    let (transform, mut digits) = (calls[place].0, itoa::Buffer::new());
                    let parts = [
                        verb.as_bytes(),
                        b" ",
                        digits.format(transform).as_bytes(),
                        b" ",
                        calls[place].1,
                        b"\n",
                    ];
                    parts.iter().for_each(|part| lines.extend_from_slice(part));
                    sent.push(place);
                }
                worker.send(lines);
                // Each reply is taken while the worker is making the later ones.
                for place in sent {
                    taken.push(take(worker.reply().map_err(|error| (place, error))?));
                }
            }
            Ok(taken.into_iter())
        };
        let mut served: Vec<Result<_, Blamed>> = std::thread::scope(|scope| {
            let (first, others) = self.workers.split_first_mut().expect("a pool has a worker");
            let start = |(number, worker)| {
                routes.contains(&number).then(|| scope.spawn(move || serve(number, worker)))
            };
            let others = Vec::from_iter((1..).zip(others).map(start));
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().expect("serving does not panic")
            };
            let others =
                others.into_iter().map(|thread| thread.map_or(Ok(Vec::new().into_iter()), join));
            [serve(0, first)].into_iter().chain(others).collect()
        });
        // The earliest fault is the same for any number of workers.
        if let Some(earliest) =
            served.iter().filter_map(|each| each.as_ref().err()).min_by_key(|(place, _)| *place)
        {
            return Err(earliest.clone());
        }
        Ok(routes.iter().filter_map(|number| served[*number].as_mut().ok()?.next()).collect())
    }

    /// The workers that are running.
    pub fn running(&mut self) -> impl Iterator<Item = &mut Worker> {
        self.workers.iter_mut().flatten()
    }

    /// Takes them out, so that the next read starts a new one.
    pub fn drain(&mut self) -> Vec<Worker> {
        self.workers.iter_mut().filter_map(Option::take).collect()
    }
}

fn opened<'w>(
    slot: &'w mut Option<Worker>,
    module: &Module,
    state: &Value,
) -> Result<&'w mut Worker> {
    let start = || Worker::start(module).and_then(|mut worker| worker.open(state).map(|()| worker));
    let worker = slot.take().map_or_else(start, Ok)?;
    Ok(slot.insert(worker))
}
