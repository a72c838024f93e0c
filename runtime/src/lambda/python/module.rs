//! Gets a module's answer to each read: from memory if it has been given before, and else from a worker.
//!
//! The questions are stored, so how they are made is part of the state's format.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::answers::{Answer, Answers, Question};
use super::worker::{Worker, raised};
use crate::error::{Error, Result};
use crate::spec::{Collection, Python};

/// The most that is sent to a worker at once.
const BATCH_READS: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

/// A transform, and the canonical text of the document that it reads.
pub type Call<'d> = (usize, &'d [u8]);

/// An error, with the call that it arose in. One from `flush` is the last call's.
pub type Blamed = (usize, Error);

/// What a call published or the exception that it raised, and the answer that says so.
pub type Answered = (Result<Vec<Value>>, Answer);

/// What the worker said in one transaction of a module that keeps state.
#[derive(Deserialize)]
struct Transaction {
    reads: Vec<Vec<Value>>,
    end: End,
}

#[derive(Deserialize)]
struct End {
    flushed: Vec<Value>,
    state: Option<StateUpdate>,
}

#[derive(Deserialize)]
struct StateUpdate {
    updated: Value,
    merge_patch: bool,
}

/// What a module has read, as far as later questions depend on it.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// How many reads there are of each document, since equal facts are separate questions.
    copies: HashMap<Question, u64>,
    /// For a module that keeps state: a hash of all that it has read, and the state that it gave.
    history: Question,
    #[serde(with = "crate::reduce::as_text")]
    state: Value,
    transactions: Vec<(Question, Answer)>,
}

pub struct Module {
    python: Python,
    transforms: Vec<String>,
    worker: Option<Worker>,
    /// An exception in a read is an answer, and the worker goes on.
    survives_exceptions: bool,
    pub answers: Answers,
    /// Whether `copies` is needed, which it is not if no answer will be looked for again.
    pub remembers: bool,
    pub progress: Progress,
    /// The history that the worker's `Derivation` has been through.
    worker_at: Option<Question>,
}

fn hash(parts: &[&[u8]]) -> Question {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part)
    };
    parts.iter().fold(Sha256::new(), add).finalize().into()
}

fn parse<T: serde::de::DeserializeOwned>(answer: &[u8]) -> Result<T> {
    serde_json::from_slice(answer)
        .map_err(|cause| Error::new(format!("cannot read what Python gave: {cause}")))
}

fn is_exception(answer: &[u8]) -> bool {
    answer.starts_with(b"\"")
}

fn settled(mut documents: Vec<Value>) -> Result<Vec<Value>> {
    let outcome = documents.iter_mut().try_for_each(crate::json::settle_numbers);
    outcome
        .map(|()| documents)
        .map_err(|cause| Error::new(format!("cannot read what Python gave: {cause}")))
}

impl Module {
    pub fn new(collection: &Collection, python: &Python, sets_failures_aside: bool) -> Module {
        Module {
            survives_exceptions: sets_failures_aside && !python.keeps_state,
            python: python.clone(),
            transforms: collection
                .transforms()
                .iter()
                .map(|transform| transform.name.clone())
                .collect(),
            worker: None,
            answers: Answers::default(),
            remembers: collection.kind == crate::spec::Kind::Table,
            progress: Progress {
                copies: HashMap::default(),
                history: Question::default(),
                state: json!({}),
                transactions: Vec::new(),
            },
            worker_at: None,
        }
    }

    /// Changes when the module does, and with it all its answers.
    pub fn version(&self) -> String {
        let version =
            hash(&[self.python.module.as_bytes(), self.python.requirements.join("\n").as_bytes()]);
        hex::encode(&version[..16])
    }

    fn content(&self, (transform, document): Call) -> Question {
        hash(&[self.transforms[transform].as_bytes(), document])
    }

    /// What each call publishes, and for a module without state the answer to give back with it.
    pub fn publish(&mut self, calls: &[Call]) -> Result<Vec<Answered>, Blamed> {
        let outcome =
            if self.python.keeps_state { self.transact(calls) } else { self.answer_each(calls) };
        outcome.inspect_err(|_| (self.worker, self.worker_at) = (None, None))
    }

    /// Says that a read of a module without state has been taken back.
    pub fn take_back(&mut self, call: Call, answer: Answer) {
        let content = self.content(call);
        let left = self.progress.copies.remove(&content).unwrap_or(1) - 1;
        self.progress.copies.extend((left > 0).then_some((content, left)));
        self.answers.release(hash(&[&content, &left.to_be_bytes()]), answer);
    }

    /// Has a module that keeps state start from nothing.
    pub fn start_over(&mut self) {
        (self.progress.history, self.progress.state, self.worker_at) =
            (Question::default(), json!({}), None);
        std::mem::take(&mut self.progress.transactions)
            .into_iter()
            .for_each(|(question, answer)| self.answers.release(question, answer));
    }

    fn answer_each(&mut self, calls: &[Call]) -> Result<Vec<Answered>, Blamed> {
        let mut question = |call: &Call| {
            let content = self.content(*call);
            let copies =
                self.progress.copies.entry(content).and_modify(|copies| *copies += 1).or_insert(1);
            hash(&[&content, &(*copies - 1).to_be_bytes()])
        };
        let questions: Vec<_> = calls.iter().map(&mut question).collect();
        if !self.remembers {
            self.progress.copies.clear();
        }
        let mut answers: Vec<_> =
            questions.iter().map(|question| self.answers.take(question)).collect();
        let unknown: Vec<_> = (0..calls.len()).filter(|index| answers[*index].is_none()).collect();
        let asked: Vec<_> = unknown.iter().map(|index| calls[*index]).collect();
        for (index, answer) in
            unknown.iter().zip(self.ask(&asked).map_err(|(at, error)| (unknown[at], error))?)
        {
            let answer = answers[*index].insert(answer.into());
            // An exception may not come again, so a later run asks anew.
            if !is_exception(answer) {
                self.answers.record(questions[*index], answer);
            }
        }
        let parsed = |(index, answer): (usize, Answer)| {
            let outcome = match is_exception(&answer) {
                true => parse::<String>(&answer).map(|traceback| Err(raised(&traceback))),
                false => parse(&answer).and_then(|documents| settled(documents).map(Ok)),
            };
            Ok((outcome.map_err(|error| (index, error))?, answer))
        };
        answers.into_iter().flatten().enumerate().map(parsed).collect()
    }

    /// The calls are one transaction, except for those at the start that earlier runs made as others.
    fn transact(&mut self, calls: &[Call]) -> Result<Vec<Answered>, Blamed> {
        let after = calls.iter().scan(self.progress.history, |history, call| {
            *history = hash(&[history, &self.content(*call)]);
            Some(*history)
        });
        let (after, mut published): (Vec<_>, _) = (after.collect(), Vec::new());
        while published.len() < calls.len() {
            let (first, before) = (published.len(), self.progress.history);
            let up_to = |last: usize| hash(&[&before, &after[last]]);
            let all = calls.len() - 1;
            let known = self.answers.take(&up_to(all)).map(|answer| (all, answer)).or_else(|| {
                let earlier = &mut self.answers.earlier;
                (first..if earlier.is_empty() { first } else { all })
                    .find_map(|last| Some((last, earlier.remove(&up_to(last))?)))
            });
            let (last, answer) = match known {
                Some(known) => known,
                None => {
                    let answer = self
                        .ask_transaction(&calls[first..])
                        .map_err(|(at, error)| (first + at, error))?;
                    self.answers.record(up_to(all), &answer);
                    self.worker_at = Some(after[all]);
                    (all, answer)
                }
            };
            let Transaction { mut reads, end } = parse(&answer).map_err(|error| (last, error))?;
            reads
                .last_mut()
                .into_iter()
                .zip([end.flushed])
                .for_each(|(read, flushed)| read.extend(flushed));
            published
                .extend(reads.into_iter().map(|documents| (settled(documents), Answer::default())));
            match end.state {
                Some(StateUpdate { updated, merge_patch: true }) => {
                    json_patch::merge(&mut self.progress.state, &updated)
                }
                Some(StateUpdate { updated, .. }) => self.progress.state = updated,
                None => {}
            }
            self.progress.history = after[last];
            self.progress.transactions.extend(self.remembers.then(|| (up_to(last), answer)));
        }
        Ok(published)
    }

    fn ask_transaction(&mut self, calls: &[Call]) -> Result<Answer, Blamed> {
        let reads = self.ask(calls)?.join(&b',');
        let end = self
            .worker()
            .and_then(|worker| worker.ask("commit"))
            .map_err(|error| (calls.len() - 1, error.at("then, at the end of the commit")))?;
        Ok([br#"{"reads":["#, &reads[..], br#"],"end":"#, &end, b"}"].concat().into())
    }

    /// A worker whose `Derivation` has the present state.
    fn worker(&mut self) -> Result<&mut Worker> {
        let started = self.worker.take().map_or_else(|| Worker::start(&self.python), Ok)?;
        let worker = self.worker.insert(started);
        if self.worker_at.replace(self.progress.history) != Some(self.progress.history) {
            worker.open(&self.progress.state)?;
        }
        Ok(worker)
    }

    fn ask(&mut self, calls: &[Call]) -> Result<Vec<Vec<u8>>, Blamed> {
        let mut replies = Vec::with_capacity(calls.len());
        let verb = if self.survives_exceptions { "try" } else { "read" };
        while replies.len() < calls.len() {
            let worker = self.worker().map_err(|error| (replies.len(), error))?;
            let (mut lines, mut count) = (Vec::new(), 0);
            for (transform, document) in calls[replies.len()..].iter().take(BATCH_READS) {
                lines.extend([format!("{verb} {transform} ").as_bytes(), document, b"\n"].concat());
                count += 1;
                if lines.len() >= BATCH_BYTES {
                    break;
                }
            }
            worker.send(lines);
            for _ in 0..count {
                replies.push(worker.reply().map_err(|error| (replies.len(), error))?);
            }
        }
        Ok(replies)
    }

    /// Ends the worker. After a test, the module first clears up.
    pub fn close(&mut self, resets: bool) -> Result<()> {
        let Some(mut worker) = self.worker.take() else { return Ok(()) };
        resets.then(|| worker.ask("reset")).transpose()?;
        worker.close();
        Ok(())
    }
}
