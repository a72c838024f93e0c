//! A worker process, and the limits on waiting for it.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use memchr::memmem::Finder;
use serde_json::{Value, json};

use super::{deno, python};
use crate::error::{Error, Result};
use crate::spec::module::{Language, Module};

/// Loading a module may mean fetching a model.
const START_TIME: Duration = Duration::from_secs(600);
/// How long a worker that has nothing more to do may take to end by itself.
const END_TIME: Duration = Duration::from_secs(2);

pub struct Worker {
    process: Child,
    /// A process that kills the worker and its children once its input closes, which happens even
    /// if flowc is killed.
    watchdog: Option<Child>,
    language: Language,
    /// Threads do the reading and the writing, so that neither can keep flowc waiting.
    requests: Sender<Vec<u8>>,
    /// The replies, in batches, since waking a thread costs more than handling a reply.
    replies: Receiver<Vec<Vec<u8>>>,
    received: std::vec::IntoIter<Vec<u8>>,
    timeout: Duration,
}

pub fn raised(language: Language, trace: &str) -> Error {
    let error = Error::new(format!("{language} raised an exception:\n{trace}"));
    if language != Language::TypeScript {
        error
    } else if trace.contains("NotCapable") {
        error.hint("a module has no files or subprocesses, and only the `hosts` and the `variables` that flowc.toml gives its derivation")
    } else if trace.contains("Module not found") {
        error.hint("a module can import only the `files` that its derivation lists, and packages")
    } else if trace.contains("BigInt") {
        error.hint("an integer past 53 bits is read as a BigInt, and has to be published as one")
    } else {
        error
    }
}

/// The module's `config`, with its secrets.
fn config(module: &Module) -> Result<Value> {
    let mut config = if module.config.is_null() { json!({}) } else { module.config.clone() };
    for (place, variable) in &module.secrets {
        let unset = Error::new(format!("the secret for `{place}` of its `config` is not given"))
            .hint(format!("set {variable} to it"));
        let secret = std::env::var(variable).or(Err(unset))?;
        json_patch::merge(
            &mut config,
            &place.0.iter().rev().fold(json!(secret), |inner, name| json!({name: inner})),
        );
    }
    Ok(config)
}

/// Starts it in a process group of its own, so that Ctrl-C is for flowc alone. Also gives its watchdog.
fn spawn(command: &mut Command) -> std::io::Result<(Child, Option<Child>)> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    #[cfg(unix)]
    {
        use std::os::unix::process::CommandExt;
        let worker = command.process_group(0).spawn()?;
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", "read -r line; kill -s KILL 0"]).process_group(worker.id() as i32);
        let watchdog =
            watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok((worker, watchdog.ok()))
    }
    #[cfg(not(unix))]
    Ok((command.spawn()?, None))
}

/// Passes on what follows `mark` in a line. All else is what the module has printed.
fn read_replies(output: ChildStdout, mark: &str, replies: &Sender<Vec<Vec<u8>>>) -> Option<()> {
    let (mut output, mut line, finder) =
        (BufReader::with_capacity(1 << 16, output), Vec::new(), Finder::new(mark));
    let mut read = Vec::new();
    while output.read_until(b'\n', &mut line).ok()? > 0 {
        let start = finder.find(&line);
        if start != Some(0) {
            drop(std::io::stderr().write_all(&line[..start.unwrap_or(line.len())]));
        }
        read.extend(
            start
                .and_then(|start| line[start + mark.len()..].strip_suffix(b"\n"))
                .map(<[u8]>::to_vec),
        );
        line.clear();
        if !read.is_empty() && memchr::memchr(b'\n', output.buffer()).is_none() {
            replies.send(std::mem::take(&mut read)).ok()?;
        }
    }
    None
}

impl Worker {
    pub fn start(module: &Module) -> Result<Worker> {
        let (language, mark) =
            (module.language, format!("{:016x}", RandomState::new().hash_one(0)));
        let settings = json!({"mark": mark, "entry": module.entry, "types": module.types_name, "methods": module.methods, "config": config(module)?});
        let mut command = match language {
            Language::Python => python::worker_command(module)?,
            Language::TypeScript => deno::worker_command(module)?,
        };
        let (mut process, watchdog) =
            spawn(command.envs(&module.environment)).map_err(|cause| match language {
                Language::Python => python::cannot_start(&cause),
                Language::TypeScript => deno::cannot_start(&command, &cause),
            })?;
        let (mut input, output) =
            process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        let ((requests, to_write), (read, replies)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        std::thread::spawn(move || to_write.iter().try_for_each(|batch| input.write_all(&batch)));
        std::thread::spawn(move || read_replies(output, &mark, &read));

        let mut worker = Worker {
            process,
            watchdog,
            language,
            requests,
            replies,
            received: Default::default(),
            timeout: module.timeout,
        };
        worker.send(format!("load {settings}").into_bytes());
        if worker.reply_within(START_TIME.max(module.timeout))? == b"true" && !module.keeps_state {
            return Err(Error::new(
                "the module has a method for the end of a commit that it does not define",
            )
            .hint("write `flush`, or the method that starts a commit, in the module's own class"));
        }
        Ok(worker)
    }

    /// Sends a batch. Each of `lines` ends with a line break, and gets one reply.
    pub fn send(&self, mut lines: Vec<u8>) {
        lines.push(b'\n');
        drop(self.requests.send(lines));
    }

    /// Makes a new `Derivation`, after resetting any that there is.
    pub fn open(&mut self, state: &Value) -> Result<()> {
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
        if self.received.len() == 0 {
            self.received = self.receive_within(limit)?.into_iter();
        }
        let (mut line, language) = (self.received.next().unwrap_or_default(), self.language);
        match (!line.is_empty()).then(|| line.remove(0)) {
            Some(b'+') => Ok(line),
            Some(b'!') => {
                Err(raised(language, &serde_json::from_slice::<String>(&line).unwrap_or_default()))
            }
            _ => Err(Error::new(format!("the {language} worker died ({})", self.end(END_TIME)))),
        }
    }

    /// Waits up to `limit` for replies. Returns none if the worker has died.
    fn receive_within(&mut self, limit: Duration) -> Result<Vec<Vec<u8>>> {
        let (started, language) = (Instant::now(), self.language);
        // A child of the module's may hold the pipe open after the worker has died.
        loop {
            match self.replies.recv_timeout(END_TIME.min(limit)) {
                Err(RecvTimeoutError::Timeout) if started.elapsed() >= limit => {
                    return Err(Error::new(format!(
                        "{language} did not answer in {} s",
                        limit.as_secs_f64()
                    ))
                    .hint("if it needs longer, give the derivation a `timeout` in flowc.toml"));
                }
                Err(RecvTimeoutError::Timeout) if matches!(self.process.try_wait(), Ok(None)) => {}
                received => return Ok(received.unwrap_or_default()),
            }
        }
    }

    /// Ends the worker, after giving it `grace` to exit, and describes how it ended.
    fn end(&mut self, grace: Duration) -> String {
        let started = Instant::now();
        while started.elapsed() < grace && matches!(self.process.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(2));
        }
        drop(self.process.kill());
        // Waiting for it closes its input.
        drop(self.watchdog.take().map(|mut watchdog| watchdog.wait()));
        self.process.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string())
    }

    /// Lets it run what the module has left for its exit.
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
