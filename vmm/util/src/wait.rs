//! Waits for a condition that nothing signals.

use std::time::{Duration, Instant};

/// Polls `is_done` with a growing interval, and returns whether it became true within `limit`.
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
