//! Shows on a terminal that long work is going on. Elsewhere it draws nothing.

use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// The bar that messages have to make way for.
static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub(crate) fn style(template: &str) -> ProgressStyle {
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
