//! Ranges of the host's address space, of which only the mapped parts can be accessed.

#![allow(unsafe_code, reason = "calls mmap, mremap and munmap")]

use std::hash::{BuildHasher, RandomState};
use std::io;

use libc::{PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE};

/// The size of the host's huge pages.
pub const HUGE_PAGE: usize = 2 << 20;

/// An address range that starts on a huge page's boundary, has guard pages at both ends, and is
/// unmapped when dropped.
///
/// It hands out only raw pointers. Whoever dereferences one must own the reservation, and so knows
/// that nothing maps over it.
#[derive(Debug)]
pub struct Reservation {
    /// The whole mapping, with the guard pages.
    mapping: (*mut u8, usize),
    start: *mut u8,
    len: usize,
}

impl Reservation {
    /// Reserves `len` bytes, none of which can be accessed yet.
    pub fn new(len: usize) -> io::Result<Self> {
        Self::near(0, len)
    }

    /// Likewise, at a random address. Linux puts a process's mappings next to each other, so the
    /// address of any of them would otherwise give this one away.
    pub fn at_random_address(len: usize) -> io::Result<Self> {
        // From 16 TiB to 80 TiB, which is below the executable, its heap and its other mappings.
        const LOWEST: usize = 1 << 44;
        const SPREAD: usize = 1 << 46;
        // The standard library keys this hash with the host's entropy.
        let random = RandomState::new().hash_one(()) as usize;
        Self::near(LOWEST + random % SPREAD / HUGE_PAGE * HUGE_PAGE, len)
    }

    fn near(hint: usize, len: usize) -> io::Result<Self> {
        let total = len.checked_add(2 * HUGE_PAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without MAP_FIXED, a mapping replaces nothing.
        let mapping = unsafe { libc::mmap(hint as *mut _, total, PROT_NONE, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let mapping: *mut u8 = mapping.cast();
        let start = mapping.wrapping_add(HUGE_PAGE - mapping.addr() % HUGE_PAGE);
        Ok(Self { mapping: (mapping, total), start, len })
    }

    /// Maps writable zeroes over a part, and returns its address.
    pub fn map(&mut self, offset: usize, len: usize) -> io::Result<*mut u8> {
        self.map_as(offset, len, PROT_READ | PROT_WRITE, libc::MAP_PRIVATE)
    }

    /// Maps executable zeroes over a part, and the same memory, writable, over all of `alias`.
    /// Returns the alias's address. A memfd would count against `ulimit -f`.
    pub fn map_code(&mut self, offset: usize, alias: &mut Self) -> io::Result<*mut u8> {
        let (writable, len) = (alias.start.cast::<libc::c_void>(), alias.len);
        let executable = self.map_as(offset, len, PROT_READ | PROT_EXEC, libc::MAP_SHARED)?;
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: an old size of 0 leaves the first view in place. The second replaces only `alias`.
        let is_mapped = unsafe {
            libc::mremap(executable.cast(), 0, len, flags, writable) == writable
                && libc::mprotect(writable, len, PROT_READ | PROT_WRITE) == 0
        };
        if is_mapped { Ok(alias.start) } else { Err(io::Error::last_os_error()) }
    }

    fn map_as(&mut self, offset: usize, len: usize, prot: i32, share: i32) -> io::Result<*mut u8> {
        assert!(len <= self.len && offset <= self.len - len, "outside the reservation");
        let start = self.start.wrapping_add(offset);
        let flags = share | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the range lies inside this reservation.
        if unsafe { libc::mmap(start.cast(), len, prot, flags, -1, 0) } != start.cast() {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: this advice changes no contents. It is only a hint, so a refusal does not matter.
        unsafe { libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE) };
        Ok(start)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every reference into it borrows our owner.
        unsafe { libc::munmap(self.mapping.0.cast(), self.mapping.1) };
    }
}

// SAFETY: a reservation does not access its memory, and any thread may unmap it.
unsafe impl Send for Reservation {}
// SAFETY: likewise.
unsafe impl Sync for Reservation {}
