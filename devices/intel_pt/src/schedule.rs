//! When an injected fault happens.

use fastrand::Rng;

/// Which of its opportunities a fault takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    /// So many pass first.
    pub skip: u64,
    /// Each later one is taken with this probability.
    pub chance: f64,
    /// No more than so many are taken.
    pub count: u64,
    /// For a fault that can happen anywhere in a trace: the mean bytes between two opportunities.
    pub every: u64,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { skip: 0, chance: 1.0, count: u64::MAX, every: 64 << 10 }
    }
}

/// A schedule under way. Equal seeds give equal answers.
#[derive(Clone, Debug)]
pub struct ScheduleState {
    left: Schedule,
    pub(crate) random: Rng,
    /// The position in the trace of the next opportunity.
    next: u64,
}

impl ScheduleState {
    /// At the start of `schedule`.
    pub fn new(schedule: Schedule, seed: u64) -> Self {
        let mut state = Self { left: schedule, random: Rng::with_seed(seed), next: 0 };
        state.advance();
        state
    }

    /// Says whether to take an opportunity.
    pub fn take(&mut self) -> bool {
        if self.left.skip > 0 {
            self.left.skip -= 1;
            return false;
        }
        let is_taken = self.left.count > 0 && self.random.f64() < self.left.chance;
        self.left.count -= u64::from(is_taken);
        is_taken
    }

    /// Likewise, if a trace that has come to `position` has passed one.
    pub(crate) fn take_at(&mut self, position: u64) -> bool {
        let is_due = position >= self.next;
        while position >= self.next {
            self.advance();
        }
        is_due && self.take()
    }

    pub(crate) fn next_opportunity(&self) -> u64 {
        self.next
    }

    fn advance(&mut self) {
        let longest = self.left.every.saturating_mul(2).max(1);
        self.next = self.next.saturating_add(self.random.u64(1..=longest));
    }
}
