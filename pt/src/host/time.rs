//! Turns the host's timing packets into the guest's TSC.

use super::Now;
use crate::packet::Stopwatch;

#[derive(Debug, Default)]
pub(super) struct Time {
    pub stopwatch: Stopwatch,
    /// Whether the last TSC packet was written in the guest, and so includes the offset.
    pub stamped_in_guest: Option<bool>,
    /// No packet so far lies after this.
    pub outside: Now,
    latest: u64,
}

impl Time {
    /// The guest's time, which never goes back.
    pub fn now(&mut self) -> u64 {
        let Now { tsc: limit, offset } = self.outside;
        let read = |in_guest| self.stopwatch.read(if in_guest { 0 } else { offset }, limit);
        self.latest = self.latest.max(self.stamped_in_guest.and_then(read).unwrap_or(0).min(limit));
        self.latest
    }

    pub fn catch_up(&mut self, now: Now) {
        (self.outside, self.latest) = (now, now.tsc);
    }
}
