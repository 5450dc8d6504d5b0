//! Notices when no vCPU can ever run again.
//!
//! A vCPU is blocked while only another can wake it: it is halted with interrupts off, or waits for a
//! start-up IPI. That is how processors go offline, but if all do, the guest has hung.

use apic::ApicBus;
use parking_lot::Mutex;

pub struct HangDetector {
    unblocked: Mutex<u8>,
    apics: ApicBus,
}

impl HangDetector {
    pub fn new(cpus: u8, apics: ApicBus) -> Self {
        Self { unblocked: Mutex::new(cpus), apics }
    }

    /// Counts the caller as blocked during `sleep`, which must leave its pending interrupts pending.
    /// `sleep` is told whether every vCPU is now blocked with nothing on its way to it.
    pub fn while_blocked(&self, sleep: impl FnOnce(bool)) {
        let mut unblocked = self.unblocked.lock();
        *unblocked -= 1;
        let has_hung = *unblocked == 0 && !self.apics.has_posted();
        drop(unblocked);
        sleep(has_hung);
        *self.unblocked.lock() += 1;
    }
}
