//! The bus lock, for a locked access across two pages. The pages may lie apart in the host, where no
//! instruction can lock both, so every other vCPU waits between two instructions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::{CodeWatch, InvalidationQueue};

/// A ticket lock. It is fair, so a vCPU that spins on a split lock cannot starve the one that would release it.
#[derive(Default)]
pub(crate) struct BusLock {
    /// The number of vCPUs that hold it, or wait to.
    wanted_by: AtomicU64,
    next_ticket: AtomicU64,
    serving: AtomicU64,
}

impl BusLock {
    #[cold]
    fn wait_for_turn(&self, own: &InvalidationQueue) {
        let ticket = self.next_ticket.fetch_add(1, SeqCst);
        own.set_running(false);
        while self.serving.load(SeqCst) != ticket {
            std::thread::yield_now();
        }
        own.set_running(true);
    }
}

impl CodeWatch {
    /// Takes the bus lock, and waits until no other vCPU runs. `own` must be drained afterwards.
    pub fn lock_bus(&self, own: &InvalidationQueue) -> BusGuard<'_> {
        // Either a vCPU that starts to run sees this, or it is seen to be running.
        self.bus_lock.wanted_by.fetch_add(1, SeqCst);
        self.bus_lock.wait_for_turn(own);
        while self.has_running_vcpu_besides(own) {
            std::thread::yield_now();
        }
        BusGuard(&self.bus_lock)
    }

    /// Waits for any vCPU that wants the bus lock. Each vCPU must call this between instructions:
    /// regularly, and whenever it starts to run again.
    #[inline]
    pub fn yield_to_bus_lock(&self, own: &InvalidationQueue) {
        if self.bus_lock.wanted_by.load(SeqCst) != 0 {
            self.bus_lock.wait_for_turn(own);
            self.bus_lock.serving.fetch_add(1, SeqCst);
        }
    }
}

/// No other vCPU runs until this is dropped.
pub struct BusGuard<'a>(&'a BusLock);

impl Drop for BusGuard<'_> {
    fn drop(&mut self) {
        self.0.wanted_by.fetch_sub(1, SeqCst);
        self.0.serving.fetch_add(1, SeqCst);
    }
}
