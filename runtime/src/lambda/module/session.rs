//! Gets a module's answer to each read: from memory if it has been given before, and else from a worker.
//!
//! The questions are stored, so how they are made is part of the state's format.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::answers::{Answer, Answers, Question};
use super::pool::Pool;
use super::worker::raised;
use crate::error::{Error, Result};
use crate::spec::module::{Language, Module};
use crate::spec::{Collection, Kind};

/// A transform, and the canonical text of the document that it reads.
pub type Call<'d> = (usize, &'d [u8]);

/// An error, with the call that it arose in. One from `flush` is the last call's.
pub type Blamed = (usize, Error);

/// A key, and a valid document as canonical text.
pub type Published = (Vec<u8>, Arc<[u8]>);

/// Checks a JSON array of documents, as a worker wrote it.
pub type Accept<'a> = &'a (dyn Fn(&[u8]) -> Result<Vec<Published>> + Sync);

/// What a call published or why that is wrong, and the answer that says so.
pub type Answered = (Result<Vec<Published>>, Answer);

/// What the worker said in one transaction of a module that keeps state.
#[derive(Deserialize)]
struct Transaction {
    reads: Vec<Box<RawValue>>,
    end: End,
}

#[derive(Deserialize)]
struct End {
    flushed: Box<RawValue>,
    /// From each round of `flush`, and then from the start of the commit.
    #[serde(default)]
    updates: Vec<StateUpdate>,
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

pub struct Session {
    pool: Pool,
    transforms: Vec<String>,
    pub answers: Answers,
    /// Whether `copies` is needed, which it is not if no answer will be looked for again.
    pub remembers: bool,
    pub progress: Progress,
    /// The history that each running worker's `Derivation` has been through.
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
        .map_err(|cause| Error::new(format!("cannot read what the module gave: {cause}")))
}

fn is_exception(answer: &[u8]) -> bool {
    answer.starts_with(b"\"")
}

fn outcome(answer: &[u8], language: Language, accept: Accept) -> Result<Vec<Published>> {
    if is_exception(answer) {
        Err(raised(language, &parse::<String>(answer)?))
    } else {
        accept(answer)
    }
}

impl Session {
    /// `threads` is how many workers the run has.
    pub fn new(
        collection: &Collection,
        module: &Module,
        threads: usize,
        sets_failures_aside: bool,
        commits_matter: bool,
    ) -> Session {
        Session {
            pool: Pool::new(module, threads, sets_failures_aside),
            transforms: collection
                .transforms()
                .iter()
                .map(|transform| transform.name.clone())
                .collect(),
            answers: Answers::default(),
            remembers: collection.kind == Kind::Table && commits_matter,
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
        let module = &self.pool.module;
        let mut parts = vec![module.files[&module.entry].clone(), module.requirements.join("\n")];
        // Python in a single file has no `config`, and states hold its answers under those two alone.
        if !module.config.is_null() {
            let resources = Vec::from_iter(module.methods.iter().map(|method| &method.resource));
            parts.push(
                json!([module.files, module.config, module.environment, resources]).to_string(),
            );
        }
        hex::encode(&hash(&Vec::from_iter(parts.iter().map(String::as_bytes)))[..16])
    }

    fn content(&self, (transform, document): Call) -> Question {
        hash(&[self.transforms[transform].as_bytes(), document])
    }

    /// What each call publishes, and for a module without state the answer to give back with it.
    pub fn publish(&mut self, calls: &[Call], accept: Accept) -> Result<Vec<Answered>, Blamed> {
        let language = self.pool.module.language;
        let outcome = if self.pool.module.keeps_state {
            self.transact(calls, accept)
        } else if self.remembers {
            self.answer_each(calls, accept)
        } else {
            let nothing = Answer::default();
            self.pool.ask(calls, &self.progress.state, &|reply| {
                (outcome(&reply, language, accept), nothing.clone())
            })
        };
        outcome.inspect_err(|_| drop(self.pool.drain()))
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

    fn answer_each(&mut self, calls: &[Call], accept: Accept) -> Result<Vec<Answered>, Blamed> {
        let mut question = |call: &Call| {
            let content = self.content(*call);
            let copies =
                self.progress.copies.entry(content).and_modify(|copies| *copies += 1).or_insert(1);
            hash(&[&content, &(*copies - 1).to_be_bytes()])
        };
        let questions: Vec<_> = calls.iter().map(&mut question).collect();
        let known: Vec<_> = questions.iter().map(|question| self.answers.take(question)).collect();
        let unknown: Vec<_> = (0..calls.len()).filter(|index| known[*index].is_none()).collect();
        let (asked, language) =
            (Vec::from_iter(unknown.iter().map(|index| calls[*index])), self.pool.module.language);
        let answered = |answer: Answer| (outcome(&answer, language, accept), answer);
        let new = self.pool.ask(&asked, &self.progress.state, &|reply| answered(reply.into()));
        let new = new.map_err(|(at, error)| (unknown[at], error))?;
        // An exception may not come again, so a later run asks anew.
        for (index, (_, answer)) in
            unknown.iter().zip(&new).filter(|(_, (_, answer))| !is_exception(answer))
        {
            self.answers.record(questions[*index], answer);
        }
        let mut new = new.into_iter();
        Ok(known
            .into_iter()
            .filter_map(|answer| answer.map(answered).or_else(|| new.next()))
            .collect())
    }

    /// The calls are one transaction, except for those at the start that earlier runs made as others.
    fn transact(&mut self, calls: &[Call], accept: Accept) -> Result<Vec<Answered>, Blamed> {
        let after = calls.iter().scan(self.progress.history, |history, call| {
            *history = hash(&[history, &self.content(*call)]);
            Some(*history)
        });
        let (after, mut published): (Vec<_>, Vec<Answered>) = (after.collect(), Vec::new());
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
            let Transaction { reads, end } = parse(&answer).map_err(|error| (last, error))?;
            published.extend(
                reads.iter().map(|read| (accept(read.get().as_bytes()), Answer::default())),
            );
            if let Some((Ok(documents), _)) = published.last_mut() {
                documents
                    .extend(accept(end.flushed.get().as_bytes()).map_err(|error| (last, error))?);
            }
            for StateUpdate { updated, merge_patch } in end.updates.into_iter().chain(end.state) {
                match merge_patch {
                    true => json_patch::merge(&mut self.progress.state, &updated),
                    false => self.progress.state = updated,
                }
            }
            self.progress.history = after[last];
            self.progress.transactions.extend(self.remembers.then(|| (up_to(last), answer)));
        }
        Ok(published)
    }

    fn ask_transaction(&mut self, calls: &[Call]) -> Result<Answer, Blamed> {
        let Progress { history, state, .. } = &self.progress;
        if self.worker_at.replace(*history) != Some(*history) {
            self.pool
                .running()
                .try_for_each(|worker| worker.open(state))
                .map_err(|error| (0, error))?;
        }
        let reads = self.pool.ask(calls, state, &|reply| reply)?.join(&b',');
        let worker = self.pool.running().next().expect("it has just answered");
        let end = worker
            .ask("commit")
            .map_err(|error| (calls.len() - 1, error.at("then, at the end of the commit")))?;
        Ok([br#"{"reads":["#, &reads[..], br#"],"end":"#, &end, b"}"].concat().into())
    }

    /// Ends the workers. After a test, the module first clears up.
    pub fn close(&mut self, resets: bool) -> Result<()> {
        for mut worker in self.pool.drain() {
            resets.then(|| worker.ask("reset")).transpose()?;
            worker.close();
        }
        Ok(())
    }
}
