//! The one error type of a run.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

/// Why a run stopped.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum Error {
    /// A fault in the catalog, the data or the machine.
    Fault {
        /// Where and why.
        message: String,
        /// What to do about it.
        hint: Option<String>,
    },
    /// Whoever was reading the output has gone, as `head` does.
    OutputClosed,
    /// The checkpoint that the run started from turns out not to serve, for this reason.
    UnfitCheckpoint(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Error::Fault { message: message.into(), hint: None }
    }

    #[must_use]
    pub fn hint(self, hint: impl Into<String>) -> Self {
        match self {
            Error::Fault { message, .. } => Error::Fault { message, hint: Some(hint.into()) },
            other => other,
        }
    }

    /// Puts the place of the fault before its message.
    #[must_use]
    pub fn at(self, place: impl fmt::Display) -> Self {
        match self {
            Error::Fault { message, hint } => {
                Error::Fault { message: format!("{place}: {message}"), hint }
            }
            other => other,
        }
    }

    /// A failed `action`, such as "read `x`".
    pub fn io(action: impl fmt::Display, cause: &io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Error::OutputClosed,
            _ => Error::new(format!("cannot {action}: {cause}")),
        }
    }

    /// Its message and its hint, as they are shown.
    pub fn to_report(&self) -> String {
        match self {
            Error::Fault { hint: Some(hint), .. } => {
                format!("{self}\n  help: {}", hint.replace('\n', "\n        "))
            }
            _ => self.to_string(),
        }
    }

    /// The error that another process [reported](Error::report), perhaps after warnings.
    pub fn from_output(said: &str) -> Self {
        Error::from_report(said.split_once("error: ").map_or(said, |(_, error)| error).trim_end())
    }

    /// The inverse of [`Error::to_report`].
    pub fn from_report(said: &str) -> Self {
        match said.split_once("\n  help: ") {
            Some((message, hint)) => Error::new(message).hint(hint.replace("\n        ", "\n")),
            None => Error::new(said),
        }
    }

    /// Tells the user, and gives the exit status.
    pub fn report(&self) -> ExitCode {
        crate::run::terminal::clear();
        match self {
            Error::OutputClosed => ExitCode::SUCCESS,
            _ => {
                tell(format_args!("error: {}", self.to_report()));
                ExitCode::FAILURE
            }
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Fault { message, .. } => f.write_str(message),
            Error::OutputClosed => f.write_str("the output was closed"),
            Error::UnfitCheckpoint(reason) => {
                write!(f, "the checkpoint cannot be used, since {reason}")
            }
        }
    }
}

impl std::error::Error for Error {}

/// Writes a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
pub fn tell(line: impl fmt::Display) {
    use io::Write;
    crate::run::terminal::above_bar(|| drop(writeln!(io::stderr().lock(), "{line}")));
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Shortens a user's value to what fits in a message.
pub fn excerpt(value: impl fmt::Display) -> String {
    const LIMIT: usize = 120;
    let mut text = value.to_string();
    if text.len() > LIMIT {
        text.truncate(text.floor_char_boundary(LIMIT));
        text.push('…');
    }
    text
}

/// Says each warning once, whichever threads come upon it.
#[derive(Clone, Default)]
pub struct Warnings {
    said: Arc<Mutex<BTreeSet<String>>>,
    is_quiet: bool,
}

impl Warnings {
    pub fn new(is_quiet: bool) -> Warnings {
        Warnings { is_quiet, ..Warnings::default() }
    }

    pub fn add(&self, warning: String) {
        if !self.is_quiet && crate::run::mutex::lock(&self.said).insert(warning.clone()) {
            tell(format_args!("warning: {warning}"));
        }
    }
}
