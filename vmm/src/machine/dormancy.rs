//! Notices when no vCPU can ever run again.
//!
//! A vCPU is dormant while only another can wake it: it is halted with interrupts off, or waits to
//! be started. That is how processors go offline, but if all do, the guest has hung.

use apic::ApicBus;
use parking_lot::Mutex;

pub struct Dormancy {
    awake: Mutex<u8>,
    apics: ApicBus,
}

impl Dormancy {
    pub fn new(cpus: u8, apics: ApicBus) -> Self {
        Self { awake: Mutex::new(cpus), apics }
    }

    /// Counts the caller as dormant during `sleep`, which must not look at its mail. `sleep` is told
    /// whether every vCPU is now dormant with nothing on its way to it.
    pub fn during(&self, sleep: impl FnOnce(bool)) {
        let mut awake = self.awake.lock();
        *awake -= 1;
        let hung = *awake == 0 && !self.apics.has_mail();
        drop(awake);
        sleep(hung);
        *self.awake.lock() += 1;
    }
}
