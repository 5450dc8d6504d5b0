//! Ends a recording after its `duration`, which is on the guest's clock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// An idle guest gives no flow, so the host's clock ends a recording this long after its time is up.
const IDLE_GRACE: Duration = Duration::from_secs(1);

/// How often the deadline is renewed in a second of the guest's, which may take many of the host's.
const RENEWALS_PER_SECOND: u64 = 1000;

pub struct TimeLimit {
    duration: Duration,
    tsc_hz: u64,
    /// Otherwise the first deadline stands, so that a guest cannot put the end off by holding its TSC back.
    has_instruction_clock: bool,
    /// That of the first batch. The slow search for the kernel's symbols comes before, and does not count.
    start_tsc: AtomicU64,
    renewal_tsc: AtomicU64,
    deadline: Mutex<Option<Instant>>,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// There is a [deadline](TimeLimit::deadline) now, or an earlier one.
    Started,
    Running,
    Over,
}

/// How far one vCPU's TSC has been set back.
#[derive(Default)]
pub struct TscOffset {
    last_tsc: u64,
    ticks: u64,
}

impl TimeLimit {
    pub fn new(duration: Duration, tsc_hz: u64, has_instruction_clock: bool) -> Self {
        let (start_tsc, renewal_tsc, deadline) = (u64::MAX.into(), 0.into(), Mutex::default());
        Self { duration, tsc_hz, has_instruction_clock, start_tsc, renewal_tsc, deadline }
    }

    /// When the recording is to end if the guest gives no more flow.
    pub fn deadline(&self) -> Option<Instant> {
        *self.deadline.lock()
    }

    /// Undoes the steps back of a vCPU's `tsc`, where no deadline of the host's limits their effect.
    #[inline]
    pub fn monotonic(&self, tsc: u64, offset: &mut TscOffset) -> u64 {
        if self.has_instruction_clock {
            let last_tsc = std::mem::replace(&mut offset.last_tsc, tsc);
            offset.ticks = offset.ticks.saturating_add(last_tsc.saturating_sub(tsc));
        }
        tsc.saturating_add(offset.ticks)
    }

    /// Notes a batch that ends at `tsc`.
    #[inline]
    pub fn advance_to(&self, tsc: u64, now: impl FnOnce() -> Instant) -> Progress {
        let has_started = self.start_tsc.load(Relaxed) > tsc;
        if has_started {
            self.start_tsc.fetch_min(tsc, Relaxed);
        } else if tsc < self.renewal_tsc.load(Relaxed) {
            return Progress::Running;
        }
        let start = self.start_tsc.load(Relaxed);
        let ticks = (self.duration.as_secs_f64() * self.tsc_hz as f64) as u64;
        let left = ticks.saturating_sub(tsc.saturating_sub(start));
        if left == 0 {
            return Progress::Over;
        }
        let step = left.min(self.tsc_hz / RENEWALS_PER_SECOND);
        self.renewal_tsc.store(tsc.saturating_add(step), Relaxed);
        let left = Duration::from_secs_f64(left as f64 / self.tsc_hz as f64);
        let mut deadline = self.deadline.lock();
        if deadline.is_none() || self.has_instruction_clock {
            *deadline = now().checked_add(left + IDLE_GRACE);
        }
        if has_started { Progress::Started } else { Progress::Running }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HZ: u64 = 1 << 30;

    #[test]
    fn a_guest_that_sets_its_tsc_back_gets_no_more_time() {
        let (limit, began) = (TimeLimit::new(Duration::from_secs(8), HZ, false), Instant::now());
        let at = |seconds| began + Duration::from_secs(seconds);
        for (tsc, time) in [(5 * HZ, 0), (HZ, 4), (2 * HZ, 5)] {
            limit.advance_to(tsc, || at(time));
            assert_eq!(limit.deadline(), Some(at(8) + IDLE_GRACE));
        }
    }

    #[test]
    fn on_the_instruction_clock_the_time_before_each_step_back_counts() {
        let limit = TimeLimit::new(Duration::from_secs(8), HZ, true);
        let mut offset = TscOffset::default();
        let is_over = [5, 8, 1, 4, 0, 1, 2].map(|it| {
            limit.advance_to(limit.monotonic(it * HZ, &mut offset), Instant::now) == Progress::Over
        });
        assert_eq!(is_over, [false, false, false, false, false, false, true]);
    }

    #[test]
    fn a_guest_whose_clock_is_slow_gets_all_of_its_time() {
        let (limit, began) = (TimeLimit::new(Duration::from_secs(8), HZ, true), Instant::now());
        let at = |seconds| began + Duration::from_secs(seconds);
        assert_eq!(limit.deadline(), None);
        assert_eq!(limit.advance_to(HZ, || at(0)), Progress::Started);
        assert_eq!(limit.deadline(), Some(at(8) + IDLE_GRACE));
        assert_eq!(limit.advance_to(3 * HZ, || at(6)), Progress::Running);
        assert_eq!(limit.deadline(), Some(at(12) + IDLE_GRACE));
        assert_eq!(limit.advance_to(9 * HZ - 1, || at(12)), Progress::Running);
        assert_eq!(limit.advance_to(9 * HZ, || at(12)), Progress::Over);
    }
}
