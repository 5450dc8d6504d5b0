//! The bus lock, for a locked access across two pages. No instruction of the host's can make one,
//! since the pages may lie apart there, so every other vCPU stands still between two instructions.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::code_pages::{CodePages, Mailbox};

/// A ticket lock. It is fair, so a vCPU that spins on a split lock does not keep the lock's owner from running.
#[derive(Default)]
pub struct BusLock {
    /// The vCPUs that hold it, or wait to.
    wanted_by: AtomicU64,
    next_ticket: AtomicU64,
    serving: AtomicU64,
}

impl BusLock {
    /// Must be called between instructions: regularly, and whenever `own` starts to run again.
    #[inline]
    pub fn give_way(&self, own: &Mailbox) {
        if self.wanted_by.load(SeqCst) != 0 {
            self.wait_for_turn(own);
            self.serving.fetch_add(1, SeqCst);
        }
    }

    #[cold]
    fn wait_for_turn(&self, own: &Mailbox) {
        let ticket = self.next_ticket.fetch_add(1, SeqCst);
        own.set_running(false);
        while self.serving.load(SeqCst) != ticket {
            std::thread::yield_now();
        }
        own.set_running(true);
    }
}

/// No other vCPU runs until this is dropped.
pub struct BusGuard(Arc<CodePages>);

impl BusGuard {
    /// Afterwards `own` has notices to collect.
    pub fn take(pages: &Arc<CodePages>, own: &Mailbox) -> Self {
        // Either a vCPU that starts to run sees this, or it is seen to be running.
        pages.bus_lock.wanted_by.fetch_add(1, SeqCst);
        pages.bus_lock.wait_for_turn(own);
        while pages.has_running_vcpu_besides(own) {
            std::thread::yield_now();
        }
        Self(pages.clone())
    }
}

impl Drop for BusGuard {
    fn drop(&mut self) {
        self.0.bus_lock.wanted_by.fetch_sub(1, SeqCst);
        self.0.bus_lock.serving.fetch_add(1, SeqCst);
    }
}
