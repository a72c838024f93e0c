//! Runs the captures, and makes commits of the transactions that they have ready.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::SpooledTempFile;

use super::expand::Expander;
use super::link::{Content, Link, Message};
use crate::error::{Error, Result, tell};
use crate::input::chunk::{Chunk, Ending, Step};
use crate::run::Run;
use crate::run::choice;
use crate::run::mutex::lock;
use crate::run::watch::Peer;
use crate::semantics::clock::{self, Clock, Stamp};
use crate::spec::Kind;
use crate::spec::task::Capture;
use crate::state::{Note, State};

/// How many transactions may be queued before the captures are made to wait.
const WAITING: usize = 256;
/// A commit takes no further transaction once it has this many documents, or is this old.
const COMMIT_DOCUMENTS: u64 = 50_000;
const COMMIT_TIME: Duration = Duration::from_millis(200);
/// During a backlog both limits grow by this factor, since a commit reads each page of the state
/// only once.
const BACKLOG_FACTOR: u32 = 4;
/// How often time alone makes a commit, if anything has a `readDelay`.
const TICK: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

struct Running {
    name: String,
    durable: Arc<Mutex<Value>>,
    is_caught_up: bool,
    thread: JoinHandle<()>,
}

pub struct Intake {
    run: Arc<Run>,
    receiver: Receiver<Message>,
    closed: Arc<AtomicBool>,
    captures: Vec<Running>,
    expander: Expander,
    in_hand: Option<(Box<BufReader<SpooledTempFile>>, Clock)>,
    line: Vec<u8>,
    /// When the commit in hand was begun, if one has been.
    begun: Option<Instant>,
    documents_in_commit: u64,
    documents: u64,
    /// The checkpoints that it brings, by capture.
    checkpoints: BTreeMap<usize, Value>,
    last_tick: Option<Instant>,
    /// A follower that has been told to stop can say so only after a commit or a pause.
    last_pause: Instant,
}

impl Intake {
    /// Finds what would keep the captures from starting, without connecting.
    pub fn check(run: &Run) -> Result<Vec<(String, Box<dyn super::Capturer>)>> {
        let catalog = run.flags.live.catalog.as_deref();
        let prepare =
            |task: &Capture| Ok((task.name.clone(), (run.connectors.capture)(task, catalog)?));
        let chosen = choice::captures(&run.pipeline, &run.selection.needed)?;
        for (_, source) in run.needed().filter(|(_, each)| each.derivation.is_none()) {
            if chosen
                .iter()
                .flat_map(|capture| &capture.bindings)
                .all(|table| table.collection != source.name)
            {
                tell(format_args!(
                    "warning: no capture writes `{}`, so it gets nothing new",
                    source.name
                ));
            }
        }
        chosen
            .iter()
            .flat_map(|task| &task.warnings)
            .for_each(|warning| tell(format_args!("warning: {warning}")));
        chosen.into_iter().map(prepare).collect()
    }

    pub fn start(
        run: &Arc<Run>,
        capturers: Vec<(String, Box<dyn super::Capturer>)>,
        state: &State,
    ) -> Intake {
        let ((sender, receiver), closed) =
            (mpsc::sync_channel(WAITING), Arc::<AtomicBool>::default());
        let start = |(index, (name, mut capturer)): (usize, (String, Box<dyn super::Capturer>))| {
            let durable =
                Arc::new(Mutex::new(state.note(Note::Capture, &name).cloned().unwrap_or_default()));
            run.watch.tally().captures.entry(name.clone()).or_default();
            let link = Link {
                index,
                run: run.clone(),
                folder: state.folder().into(),
                sender: sender.clone(),
                durable: durable.clone(),
                closed: closed.clone(),
                peer: Peer::Source(name.clone()),
            };
            let thread = std::thread::spawn(move || {
                let watch = &link.run.watch;
                if let Err(error) = watch.retry(&link.peer, || capturer.follow(&link))
                    && !watch.is_stopping()
                    && !link.is_closed()
                {
                    watch.fail(error);
                }
            });
            Running { name, durable, is_caught_up: false, thread }
        };
        Intake {
            captures: capturers.into_iter().enumerate().map(start).collect(),
            run: run.clone(),
            receiver,
            closed,
            expander: Expander::new(run.pipeline.clone(), state),
            in_hand: None,
            line: Vec::new(),
            begun: None,
            documents_in_commit: 0,
            documents: 0,
            checkpoints: BTreeMap::new(),
            last_tick: None,
            last_pause: Instant::now(),
        }
    }

    /// Adds at most one line to `chunk`. Returns the step that follows, or `None` if more lines do.
    pub fn read_line(&mut self, chunk: &mut Chunk, state: &mut State) -> Result<Option<Step>> {
        let Some((spool, time)) = &mut self.in_hand else {
            return self.between_transactions(state);
        };
        if let Some((source, document)) = self.expander.next_ready() {
            (self.documents, self.documents_in_commit) =
                (self.documents + 1, self.documents_in_commit + 1);
            let parts = [self.expander.prefix(source), &document, b"]"];
            chunk.push(&parts, self.run.files.captured(self.documents), Stamp::Given(Some(*time)));
            return Ok(None);
        }
        self.line.clear();
        match spool.read_until(b'\n', &mut self.line) {
            Ok(0) => self.in_hand = None,
            Ok(_) => self.expander.take(self.line.trim_ascii_end(), state)?,
            Err(cause) => return Err(Error::io("read a transaction back from disk", &cause)),
        }
        Ok(None)
    }

    fn is_caught_up(&self) -> bool {
        self.captures.iter().all(|capture| capture.is_caught_up)
    }

    fn between_transactions(&mut self, state: &mut State) -> Result<Option<Step>> {
        let watch = self.run.watch.clone();
        if let Some(begun) = self.begun {
            let factor = if self.is_caught_up() { 1 } else { BACKLOG_FACTOR };
            let has_room = self.documents_in_commit < COMMIT_DOCUMENTS * u64::from(factor)
                && begun.elapsed() < COMMIT_TIME * factor
                && !watch.is_stopping();
            return match has_room.then(|| self.receiver.try_recv()) {
                Some(Ok(message)) => self.take(message, state).map(|()| None),
                _ => Ok(Some(self.end_commit())),
            };
        }
        watch.check()?;
        if watch.is_stopping() {
            return Ok(Some(Step::End));
        }
        let is_once = self.run.flags.live.once;
        let is_due = self.last_tick.is_none_or(|last| last.elapsed() >= TICK && !is_once);
        if self.is_caught_up() && is_due && self.run.needed().any(|(_, each)| each.has_delay()) {
            return Ok(Some(self.end_commit()));
        } else if self.is_caught_up() && is_once {
            return Ok(Some(Step::End));
        }
        match self.receiver.recv_timeout(POLL) {
            Ok(message) => self.take(message, state)?,
            Err(mpsc::RecvTimeoutError::Timeout)
                if state.is_checkpoint_due(state.commits(), false)
                    || self.run.flags.has_leader() && self.last_pause.elapsed() > TICK =>
            {
                self.last_pause = Instant::now();
                return Ok(Some(Step::Pause));
            }
            Err(mpsc::RecvTimeoutError::Timeout) => state.tidy(&self.run)?,
            Err(mpsc::RecvTimeoutError::Disconnected) if watch.is_stopping() => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                watch.fail(Error::new("the captures have ended"))
            }
        }
        Ok(None)
    }

    fn take(
        &mut self,
        Message { capture, checkpoint, content }: Message,
        state: &mut State,
    ) -> Result<()> {
        self.checkpoints.insert(capture, checkpoint);
        match content {
            Content::Transaction(spool, time) => {
                if self.begun.is_none() {
                    self.begun = Some(Instant::now());
                    let mut tally = self.run.watch.tally();
                    tally.forget_delivered();
                    tally.in_flight.push_back((state.commits() + 1, time));
                }
                self.in_hand = Some((spool, time));
            }
            Content::CaughtUp(time) => {
                self.captures[capture].is_caught_up = true;
                let (mut tally, name) =
                    (self.run.watch.tally(), self.captures[capture].name.clone());
                tally.is_caught_up = self.is_caught_up();
                let commit = state.commits() + u64::from(self.begun.is_some());
                tally.captures.entry(name).or_default().reached.push_back((commit, time));
            }
            Content::Nothing => {}
        }
        if self.begun.is_none() {
            self.store(|notes| state.save_notes(notes))?;
        }
        Ok(())
    }

    /// Until the captures have caught up, only the documents' own clocks make time pass.
    fn end_commit(&mut self) -> Step {
        (self.begun, self.documents_in_commit) = (None, 0);
        self.last_tick = self.is_caught_up().then(Instant::now);
        self.expander.forget_idle();
        let wall = self.last_tick.map(|_| clock::wall());
        let [now, floor] =
            [Kind::Log, Kind::Table].map(|kind| wall.filter(|_| self.run.has_delay(kind)));
        Step::Commit(Ending { now, floor, ..Ending::default() })
    }

    /// Has `save` make the checkpoints durable, and only then lets the captures acknowledge them.
    pub fn store(
        &mut self,
        save: impl FnOnce(Vec<(Note, String, Value)>) -> Result<()>,
    ) -> Result<()> {
        let checkpoints = std::mem::take(&mut self.checkpoints);
        let note = |(index, checkpoint): (&usize, &Value)| {
            (Note::Capture, self.captures[*index].name.clone(), checkpoint.clone())
        };
        save(checkpoints.iter().map(note).collect())?;
        checkpoints
            .into_iter()
            .for_each(|(index, checkpoint)| *lock(&self.captures[index].durable) = checkpoint);
        Ok(())
    }

    /// Gives the captures a moment to acknowledge what is durable.
    pub fn close(self) {
        self.closed.store(true, Relaxed);
        drop(self.receiver);
        let started = Instant::now();
        while self.captures.iter().any(|capture| !capture.thread.is_finished())
            && started.elapsed() < 2 * TICK
        {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
