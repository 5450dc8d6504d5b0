//! Locking and waiting.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Ignores poison. A thread that panics ends the run, and what it held is still good enough to end it with.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Polls, for what is rare and should cost the other side nothing. Says whether `is_done` came true in time.
pub fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() > limit {
            return false;
        }
        std::thread::sleep((began.elapsed() / 8).min(Duration::from_millis(10)));
    }
    true
}
