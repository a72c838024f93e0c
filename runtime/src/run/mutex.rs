//! Locking without the case of poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A poisoned lock means a panic, which already ends the process.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
