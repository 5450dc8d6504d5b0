//! Keeps every vCPU out of the guest. Its clocks run on, as they do while a host is busy.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};

#[derive(Default)]
pub struct Pause {
    is_requested: AtomicBool,
    parked_vcpus: AtomicU8,
}

impl Pause {
    /// The vCPUs must then be kicked.
    pub fn set(&self, is_requested: bool) {
        self.is_requested.store(is_requested, SeqCst);
    }

    #[inline]
    pub fn is_requested(&self) -> bool {
        self.is_requested.load(Relaxed)
    }

    pub fn parked_vcpus(&self) -> u8 {
        self.parked_vcpus.load(SeqCst)
    }

    /// Counts the calling vCPU as out of the guest during `park`.
    pub fn while_parked<T>(&self, park: impl FnOnce() -> T) -> T {
        self.parked_vcpus.fetch_add(1, SeqCst);
        let result = park();
        self.parked_vcpus.fetch_sub(1, SeqCst);
        result
    }
}
