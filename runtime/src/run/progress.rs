//! Shows how far a replay has got, and sums it up.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use indicatif::{DecimalBytes, HumanCount, ProgressBar};

use crate::run::flags::RunFlags;
use crate::run::terminal::{clear, spinner, style};

/// A replay of this many lines is summed up even in a log.
const MANY_LINES: u64 = 100_000;

/// How far a run has got.
pub struct Replay {
    bar: ProgressBar,
    started: Instant,
    lines: AtomicU64,
    is_quiet: bool,
    /// A live run has a status line of its own.
    is_live: bool,
}

impl Replay {
    pub fn new(flags: &RunFlags) -> Replay {
        let is_hidden = flags.quiet || flags.is_follower();
        let bar = if is_hidden { ProgressBar::hidden() } else { spinner("reading") };
        Replay {
            bar,
            started: Instant::now(),
            lines: 0.into(),
            is_quiet: flags.quiet || flags.live.read_only,
            is_live: flags.live.live,
        }
    }

    /// Says that a file of this size is to be read.
    pub fn expect(&self, bytes: u64) {
        self.bar.set_length(self.bar.length().unwrap_or(0) + bytes);
        self.bar.set_style(style("{spinner} {elapsed:>3} {bar:24} {percent:>3}% {wide_msg}"));
    }

    /// It counts the bytes that are read.
    pub fn bar(&self) -> ProgressBar {
        self.bar.clone()
    }

    pub fn count_lines(&self, lines: usize) {
        let total = self.lines.fetch_add(lines as u64, Relaxed) + lines as u64;
        if !self.bar.is_hidden() && !self.is_live {
            self.bar.set_message(format!("{} lines read", HumanCount(total)));
        }
    }

    pub fn finish(&self, bytes_written: u64, rows_delivered: Option<u64>) {
        clear();
        let lines = self.lines.load(Relaxed);
        if !self.is_quiet
            && (self.is_live || lines >= MANY_LINES || std::io::stderr().is_terminal())
        {
            crate::error::tell(format_args!(
                "read {} line{} and wrote {} in {:.1} s",
                HumanCount(lines),
                if lines == 1 { "" } else { "s" },
                rows_delivered.map_or_else(
                    || DecimalBytes(bytes_written).to_string(),
                    |rows| crate::error::counted(rows as usize, "row")
                ),
                self.started.elapsed().as_secs_f64()
            ));
        }
    }
}
