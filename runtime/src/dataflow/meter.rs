//! Counts what each operator does, for `--metrics` and `explain --analyze`.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::run::watch::Counters;

/// One worker's handle on an operator's counters. It does nothing unless the run is measured.
#[derive(Clone, Default)]
pub struct Meter(Option<Rc<Handle>>);

struct Handle {
    counters: Arc<Counters>,
    is_timing: Cell<bool>,
    /// The bytes that [`Meter::set_state`] last gave.
    state_bytes: Cell<isize>,
}

/// Adds to an operator's time until it is dropped.
pub struct Timer<'m>(&'m Handle, Instant);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.is_timing.set(false);
        self.0.counters.nanoseconds.fetch_add(self.1.elapsed().as_nanos() as u64, Relaxed);
    }
}

impl Meter {
    pub fn new(counters: Option<Arc<Counters>>) -> Meter {
        let handle = |counters| Handle { counters, is_timing: false.into(), state_bytes: 0.into() };
        Meter(counters.map(handle).map(Rc::new))
    }

    pub fn counters(&self) -> Option<&Arc<Counters>> {
        self.0.as_ref().map(|handle| &handle.counters)
    }

    /// Gives `None` if the operator is being timed already, as it is when it merges its own trace.
    pub fn start(&self) -> Option<Timer<'_>> {
        let handle = self.0.as_ref().filter(|handle| !handle.is_timing.replace(true))?;
        Some(Timer(handle, Instant::now()))
    }

    pub fn add_rows_in(&self, rows: usize) {
        self.counters().map(|counters| counters.rows_in.fetch_add(rows as u64, Relaxed));
    }

    pub fn add_rows_out(&self, rows: usize) {
        self.counters().map(|counters| counters.rows_out.fetch_add(rows as u64, Relaxed));
    }

    pub fn add_time(&self, time: std::time::Duration) {
        self.counters().map(|all| all.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed));
    }

    /// Sorted batches count their own bytes with this.
    pub fn add_state(&self, bytes: isize) {
        self.counters().map(|counters| counters.state_bytes.fetch_add(bytes as i64, Relaxed));
    }

    /// Gives the bytes that the operator holds on this worker, outside any trace.
    pub fn set_state(&self, bytes: impl FnOnce() -> usize) {
        if let Some(handle) = &self.0 {
            let bytes = bytes().cast_signed();
            self.add_state(bytes - handle.state_bytes.replace(bytes));
        }
    }
}
