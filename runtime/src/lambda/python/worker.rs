//! A worker process, and the limits on waiting for it. `worker.py` has the protocol.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde_json::json;

use super::environment::worker_command;
use crate::error::{Error, Result};
use crate::spec::Python;

/// Loading a module may mean fetching a model.
const START_TIME: Duration = Duration::from_secs(600);
/// How long a worker that has nothing more to do may take to end by itself.
const END_TIME: Duration = Duration::from_secs(2);

pub struct Worker {
    process: Child,
    /// Threads do the reading and the writing, so that neither can keep flowc waiting.
    requests: Sender<Vec<u8>>,
    replies: Receiver<Vec<u8>>,
    timeout: Duration,
}

pub fn raised(traceback: &str) -> Error {
    Error::new(format!("Python raised an exception:\n{traceback}"))
}

impl Worker {
    pub fn start(python: &Python) -> Result<Worker> {
        let mut command = worker_command(&python.requirements)?;
        // Ctrl-C is then for flowc alone, and the worker's children can be killed with it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = started.map_err(|cause| {
            Error::io("start Python", &cause).hint("remove the `python` folder of flowc's cache")
        })?;
        let (mut input, output) =
            process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        let ((requests, to_write), (read, replies)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        std::thread::spawn(move || to_write.iter().try_for_each(|batch| input.write_all(&batch)));
        std::thread::spawn(move || {
            BufReader::new(output)
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| read.send(line))
        });

        let mut worker = Worker { process, requests, replies, timeout: python.timeout };
        worker.send(format!("load {}", json!(python)).into_bytes());
        if worker.reply_within(START_TIME.max(python.timeout))? == b"true" && !python.keeps_state {
            return Err(Error::new(
                "the module has a `flush` or a `start_commit` that it does not define",
            )
            .hint("write that method with `def`, in the module itself"));
        }
        Ok(worker)
    }

    /// Sends a batch. Each of `lines` ends with a line break, and gets one reply.
    pub fn send(&self, mut lines: Vec<u8>) {
        lines.push(b'\n');
        drop(self.requests.send(lines));
    }

    /// Makes a new `Derivation`, after resetting any that there is.
    pub fn open(&mut self, state: &serde_json::Value) -> Result<()> {
        self.send(format!("open {state}\n").into_bytes());
        self.reply_within(START_TIME.max(self.timeout)).map(drop)
    }

    pub fn ask(&mut self, request: &str) -> Result<Vec<u8>> {
        self.send(format!("{request}\n").into_bytes());
        self.reply()
    }

    pub fn reply(&mut self) -> Result<Vec<u8>> {
        self.reply_within(self.timeout)
    }

    fn reply_within(&mut self, limit: Duration) -> Result<Vec<u8>> {
        let started = Instant::now();
        // A child of the module's may hold the pipe open after the worker has died.
        let line = loop {
            match self.replies.recv_timeout(END_TIME.min(limit)) {
                Err(RecvTimeoutError::Timeout) if started.elapsed() >= limit => {
                    return Err(Error::new(format!(
                        "Python did not answer in {} s",
                        limit.as_secs_f64()
                    ))
                    .hint("if it needs longer, give the derivation a `timeout` in flowc.toml"));
                }
                Err(RecvTimeoutError::Timeout) if matches!(self.process.try_wait(), Ok(None)) => {}
                received => break received.unwrap_or_default(),
            }
        };
        match line.split_first() {
            Some((b'+', reply)) => Ok(reply.into()),
            Some((b'!', traceback)) => {
                let traceback: String = serde_json::from_slice(traceback).unwrap_or_default();
                Err(raised(&traceback))
            }
            _ => Err(Error::new(format!("the Python worker died ({})", self.end(END_TIME)))),
        }
    }

    /// Gives how it ended.
    fn end(&mut self, grace: Duration) -> String {
        let started = Instant::now();
        while started.elapsed() < grace && matches!(self.process.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(2));
        }
        drop(self.process.kill());
        self.process.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string())
    }

    /// Lets it run its `atexit` handlers.
    pub fn close(mut self) {
        self.send(Vec::new());
        self.end(END_TIME);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end(Duration::ZERO);
    }
}
