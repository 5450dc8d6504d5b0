//! Ranges of the host's address space, of which only the mapped parts can be touched.

use std::io;

use libc::{PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE};
use vm_memory::bitmap::Bitmap;
use vm_memory::mmap::{MmapRegion, MmapRegionBuilder};

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// An address range that is unmapped when dropped.
#[derive(Debug)]
pub struct Reservation {
    pub(super) start: *mut u8,
    len: usize,
}

impl Reservation {
    pub(super) fn new(len: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a mapping at an address of the kernel's choice replaces nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), len })
    }

    /// Maps zeroes over a part that nothing uses yet.
    pub(super) fn map(&self, offset: usize, len: usize) -> io::Result<()> {
        self.map_as(offset, len, PROT_READ | PROT_WRITE, libc::MAP_PRIVATE).map(drop)
    }

    /// Likewise, over two parts that show the same memory: one to execute and one to write. A memfd
    /// would count against `ulimit -f`.
    pub(super) fn map_code(
        &self,
        executable: usize,
        writable: usize,
        len: usize,
    ) -> io::Result<()> {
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
        super::prefer_huge_pages(start, len);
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

/// Maps `size` bytes of zeroes on a huge page's boundary, between guard pages. The bitmap must keep the reservation.
pub fn map_guarded<B: Bitmap>(
    size: usize,
    bitmap: impl FnOnce(Reservation) -> B,
) -> io::Result<MmapRegion<B>> {
    let reservation = Reservation::new(size + 2 * HUGE_PAGE)?;
    let (access, offset) =
        (PROT_READ | PROT_WRITE, HUGE_PAGE - reservation.start as usize % HUGE_PAGE);
    reservation.map(offset, size)?;
    let start = reservation.start.wrapping_add(offset);
    let builder =
        MmapRegionBuilder::new_with_bitmap(size, bitmap(reservation)).with_mmap_prot(access);
    // SAFETY: the range has just been mapped, and stays so for as long as the region has its bitmap.
    unsafe { builder.with_raw_mmap_pointer(start) }.build().map_err(io::Error::other)
}
