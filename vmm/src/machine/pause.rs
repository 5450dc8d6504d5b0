//! Keeps every vCPU out of the guest. Its clocks run on, as they do while a host is busy.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};

#[derive(Default)]
pub struct Pause {
    is_wanted: AtomicBool,
    resting: AtomicU8,
}

impl Pause {
    /// The vCPUs must then be kicked.
    pub fn set(&self, is_wanted: bool) {
        self.is_wanted.store(is_wanted, SeqCst);
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    pub fn resting(&self) -> u8 {
        self.resting.load(SeqCst)
    }

    /// Counts the calling vCPU as out of the guest during `rest`.
    pub fn during<T>(&self, rest: impl FnOnce() -> T) -> T {
        self.resting.fetch_add(1, SeqCst);
        let result = rest();
        self.resting.fetch_sub(1, SeqCst);
        result
    }
}
