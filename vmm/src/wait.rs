//! Waits for a condition that nothing signals.

use std::time::{Duration, Instant};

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
