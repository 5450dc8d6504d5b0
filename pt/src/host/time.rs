//! Turns the host's timing packets into the guest's TSC.

use super::ClockSample;
use crate::packet::TscTracker;

#[derive(Debug, Default)]
pub(super) struct GuestTime {
    pub tracker: TscTracker,
    /// Whether the last TSC packet was written in the guest, and so includes the offset.
    pub tsc_is_guests: Option<bool>,
    /// An upper bound on the time of every packet so far.
    pub sample: ClockSample,
    latest: u64,
}

impl GuestTime {
    /// The guest's time, which never goes back.
    pub fn now(&mut self) -> u64 {
        let ClockSample { tsc: limit, offset } = self.sample;
        let read = |in_guest| self.tracker.read(if in_guest { 0 } else { offset }, limit);
        self.latest = self.latest.max(self.tsc_is_guests.and_then(read).unwrap_or(0).min(limit));
        self.latest
    }

    pub fn catch_up(&mut self, now: ClockSample) {
        (self.sample, self.latest) = (now, now.tsc);
    }
}
