//! A token bucket that limits how fast a guest can fill the host's logs.

use std::time::Instant;

const BURST: f64 = (4 << 20) as f64;
const BYTES_PER_SECOND: f64 = 1024.0;

pub struct RateLimiter {
    left: f64,
    since: Instant,
}

impl RateLimiter {
    pub fn new() -> Self {
        Self { left: BURST, since: Instant::now() }
    }

    /// Whether a line may begin at time `now`.
    pub fn has_budget(&mut self, now: Instant) -> bool {
        let elapsed = now - std::mem::replace(&mut self.since, now);
        self.left = BURST.min(self.left + elapsed.as_secs_f64() * BYTES_PER_SECOND);
        self.left > 0.0
    }

    pub fn consume(&mut self, bytes: usize) {
        self.left -= bytes as f64;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_flood_gets_the_burst_and_then_the_rate() {
        let (mut limiter, start) = (RateLimiter::new(), Instant::now());
        let passes = |&line: &u64| {
            limiter
                .has_budget(start + Duration::from_millis(line))
                .then(|| limiter.consume(1024))
                .is_some()
        };
        assert!((4096 + 99..=4096 + 101).contains(&(0..100_000).filter(passes).count()));
    }
}
