//! Ranges of the host's address space, of which only the mapped parts can be touched.

#![allow(unsafe_code, reason = "calls mmap and its kin")]

use std::io;

use libc::{PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE};

/// The size of the host's huge pages.
pub const HUGE_PAGE: usize = 2 << 20;

/// An address range that is unmapped when dropped.
#[derive(Debug)]
pub struct Reservation {
    start: *mut u8,
    len: usize,
}

impl Reservation {
    /// Reserves `len` bytes, none of which can be accessed yet.
    pub fn new(len: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a mapping at an address of the kernel's choice replaces nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), len })
    }

    /// The first address.
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Maps zeroes over a part that nothing uses yet, and returns its address.
    pub fn map(&mut self, offset: usize, len: usize) -> io::Result<*mut u8> {
        self.map_as(offset, len, PROT_READ | PROT_WRITE, libc::MAP_PRIVATE)
    }

    /// Likewise, over two parts that show the same memory: one to execute and one to write. A memfd
    /// would count against `ulimit -f`.
    pub fn map_code(&mut self, executable: usize, writable: usize, len: usize) -> io::Result<()> {
        assert!(writable + len <= self.len);
        let first = self.map_as(executable, len, PROT_READ | PROT_EXEC, libc::MAP_SHARED)?;
        let second: *mut libc::c_void = self.start.wrapping_add(writable).cast();
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: an old size of 0 leaves the first view in place. The second lies inside this
        // reservation, and nothing refers to it yet.
        let is_mapped = unsafe {
            libc::mremap(first.cast(), 0, len, flags, second) == second
                && libc::mprotect(second, len, PROT_READ | PROT_WRITE) == 0
        };
        if is_mapped { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn map_as(&self, offset: usize, len: usize, access: i32, sharing: i32) -> io::Result<*mut u8> {
        assert!(offset + len <= self.len);
        let start = self.start.wrapping_add(offset);
        let flags = sharing | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the range lies inside this reservation, and nothing refers to it yet.
        if unsafe { libc::mmap(start.cast(), len, access, flags, -1, 0) } != start.cast() {
            return Err(io::Error::last_os_error());
        }
        prefer_huge_pages(start, len);
        Ok(start)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reference into it borrows its owner.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

// SAFETY: a reservation gives no access to its memory, and any thread may unmap it.
unsafe impl Send for Reservation {}
// SAFETY: likewise.
unsafe impl Sync for Reservation {}

/// Only a hint, so a refusal does not matter.
fn prefer_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: this advice changes no mapping's contents or protection.
    unsafe { libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE) };
}
