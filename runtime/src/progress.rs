//! Shows on a terminal that long work is going on. Elsewhere it draws nothing.

use std::io::{IsTerminal, Read};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, HumanCount, ProgressBar, ProgressStyle};

use crate::flags::RunFlags;

/// The bar that messages have to make way for.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// A replay of this many lines is summed up even in a log.
const MANY_LINES: u64 = 100_000;

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are literals")
}

/// Shows `message` and the time taken, until [`clear`].
pub fn spinner(message: impl Into<String>) -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_style(style("{spinner} {elapsed:>3} {wide_msg}"));
    bar.set_message(message.into());
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(120));
        SHOWN.lock().into_iter().for_each(|mut shown| *shown = Some(bar.clone()));
    }
    bar
}

/// Runs `write` with the bar out of the way.
pub fn above_bar(write: impl FnOnce()) {
    match SHOWN.lock().ok().and_then(|shown| shown.clone()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub fn set_message(message: &str) {
    SHOWN
        .lock()
        .iter()
        .flat_map(|shown| shown.iter())
        .for_each(|bar| bar.set_message(message.to_owned()));
}

pub fn clear() {
    SHOWN.lock().ok().and_then(|mut shown| shown.take()).inspect(|bar| bar.finish_and_clear());
}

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
        let bar = if flags.quiet { ProgressBar::hidden() } else { spinner("reading") };
        Replay {
            bar,
            started: Instant::now(),
            lines: 0.into(),
            is_quiet: flags.quiet,
            is_live: flags.live.live,
        }
    }

    /// Counts what is read from an input, whose size is known unless it is a pipe.
    pub fn watch<R: Read>(&self, input: R, size: Option<u64>) -> impl Read + use<R> {
        if let Some(size) = size {
            self.bar.set_length(self.bar.length().unwrap_or(0) + size);
            self.bar.set_style(style("{spinner} {elapsed:>3} {bar:24} {percent:>3}% {wide_msg}"));
        }
        self.bar.wrap_read(input)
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
