//! Turns the host's timing packets into the guest's TSC.

use super::{HostFormat, Now};

/// The width of a TSC packet.
const TSC_BITS: u32 = 56;

#[derive(Debug, Default)]
pub(super) struct Time {
    /// No packet so far lies after this.
    pub outside: Now,
    /// The last TSC packet, less the ticks since the crystal's last.
    stamp: Option<u64>,
    /// Whether the stamp was taken in the guest, and so includes the offset.
    pub stamped_in_guest: Option<bool>,
    /// The low bits of the crystal's count, once a TMA has given them, and its ticks since the stamp.
    crystal: Option<u64>,
    crystal_ticks: u64,
    elapsed: u64,
    latest: u64,
}

impl Time {
    pub fn tsc(&mut self, stamp: Option<u64>, in_guest: Option<bool>) {
        *self = Self { stamp, stamped_in_guest: in_guest, crystal: None, elapsed: 0, ..*self };
    }

    pub fn tma(&mut self, crystal: u16, fast_counter: u16) {
        self.stamp = self.stamp.map(|stamp| stamp.wrapping_sub(fast_counter.into()));
        (self.crystal, self.crystal_ticks) = (Some(crystal.into()), 0);
        self.elapsed = fast_counter.into();
    }

    pub fn mtc(&mut self, count: u8, format: &HostFormat) {
        let Some(crystal) = &mut self.crystal else { return };
        let shift = format.mtc_frequency.min(HostFormat::MAX_MTC_FREQUENCY);
        let step = (u64::from(count) << shift).wrapping_sub(*crystal) % (0x100 << shift);
        *crystal = crystal.wrapping_add(step);
        self.crystal_ticks = self.crystal_ticks.wrapping_add(step);
        let (ticks, crystal_ticks) = format.tsc_ratio;
        self.elapsed =
            self.crystal_ticks.wrapping_mul(ticks.into()) / u64::from(crystal_ticks.max(1));
    }

    /// The guest's time, which never goes back.
    pub fn now(&mut self) -> u64 {
        if let Some((stamp, in_guest)) = self.stamp.zip(self.stamped_in_guest) {
            let Now { tsc: limit, offset } = self.outside;
            let offset = if in_guest { 0 } else { offset };
            let low_bits = stamp.wrapping_add(self.elapsed).wrapping_add(offset);
            let unused = u64::BITS - TSC_BITS;
            let age = (limit.wrapping_sub(low_bits) << unused) as i64 >> unused;
            self.latest = self.latest.max(limit.saturating_sub(age.max(0) as u64));
        }
        self.latest
    }

    pub fn catch_up(&mut self, now: Now) {
        (self.outside, self.latest) = (now, now.tsc);
    }
}
