//! Memory that an event shares with the kernel.
//!
//! The kernel and the trace unit may write it at any time: a ring in overwrite mode by design, and any
//! other through a bug of the driver. So it is only ever accessed as atomic words, and never lent as bytes.

#![allow(unsafe_code, reason = "the rings are mapped memory")]

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::Event;

/// The size of a page of the rings.
pub const PAGE_SIZE: usize = 4096;

/// Some pages of an event's file. [`Rings`](crate::Rings) reads them.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<AtomicU64>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and every access to it is atomic.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps so many `pages`, from the one with the number `first`.
    pub fn new(event: &Event, first: usize, pages: usize, writable: bool) -> io::Result<Self> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let [offset, len] = [first, pages].map(|it| it.saturating_mul(PAGE_SIZE));
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, event, offset as u64) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap does not choose address 0"), len })
    }

    /// Those of a mapping that is not writable allow only relaxed loads.
    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the pages stay mapped while `self` lives, and atomics may be changed by others.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len / size_of::<u64>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows from `self`.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
