//! Guest RAM, mapped so that a write by any device reaches the translations of the bytes it changes.

use std::io;
use std::sync::Arc;

use vm_memory::bitmap::{Bitmap, BitmapSlice, WithBitmapSlice};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap};
use x86::PAGE_SIZE;

use crate::Error;
use crate::code_pages::CodePages;
use crate::host::{Reservation, map_guarded};

/// Guest RAM as devices use it. A write through a raw pointer must be followed by `mark_dirty`.
pub type GuestRam = GuestMemoryMmap<CodeWatch>;

/// The RAM of one VM. Clones share it.
#[derive(Clone, Debug)]
pub struct Ram {
    memory: GuestRam,
    code: Arc<CodePages>,
}

impl Ram {
    /// Maps zeroed RAM at each of the page-aligned, ascending `ranges`, with guard pages round each.
    pub fn new(ranges: &[(GuestAddress, usize)]) -> Result<Self, Error> {
        let failed = |source| Error::Map {
            purpose: "guest RAM",
            bytes: ranges.iter().fold(0, |sum, range| range.1.saturating_add(sum)),
            source,
        };
        let mut end = 0;
        for &(GuestAddress(start), size) in ranges {
            end = start.saturating_add(size as u64);
            if (start | end) % PAGE_SIZE != 0 || end > 1 << x86::PHYSICAL_ADDRESS_BITS {
                return Err(failed(io::Error::other("RAM must be whole, addressable pages")));
            }
        }
        let code = Arc::new(CodePages::new(end));
        let map = |&(start, size): &(GuestAddress, usize)| {
            let mapping = map_guarded(size, |_reservation| CodeWatch {
                code: code.clone(),
                base: start.0,
                _reservation,
            })?;
            GuestRegionMmap::new(mapping, start).ok_or(io::ErrorKind::InvalidInput.into())
        };
        let regions = ranges.iter().map(map).collect::<io::Result<_>>().map_err(failed)?;
        let memory = GuestRam::from_regions(regions).map_err(|e| failed(io::Error::other(e)))?;
        Ok(Self { memory, code })
    }

    /// The memory, for loaders and devices.
    pub fn memory(&self) -> &GuestRam {
        &self.memory
    }

    /// Stops watching for writes to code. Every vCPU must be [restored](crate::Cpu::restore) before
    /// it runs again.
    pub fn forget_code(&self) {
        self.code.forget();
    }

    /// Where the physical `address` lies in the host, if it is RAM.
    pub(crate) fn host_address(&self, address: u64) -> Option<*mut u8> {
        self.memory.get_host_address(GuestAddress(address)).ok()
    }

    pub(crate) fn code(&self) -> &Arc<CodePages> {
        &self.code
    }
}

/// Takes vm-memory's reports of writes to one region of RAM.
#[derive(Debug)]
pub struct CodeWatch {
    code: Arc<CodePages>,
    base: u64,
    /// The region cannot own a mapping with guard pages, but it owns this.
    _reservation: Reservation,
}

/// A [`CodeWatch`] from some offset on.
#[derive(Clone, Copy, Debug)]
pub struct CodeWatchSlice<'a> {
    code: &'a CodePages,
    base: u64,
}

impl<'a> WithBitmapSlice<'a> for CodeWatch {
    type S = CodeWatchSlice<'a>;
}

impl Bitmap for CodeWatch {
    fn mark_dirty(&self, offset: usize, len: usize) {
        self.slice_at(offset).mark_dirty(0, len);
    }

    fn dirty_at(&self, offset: usize) -> bool {
        self.slice_at(offset).dirty_at(0)
    }

    fn slice_at(&self, offset: usize) -> CodeWatchSlice<'_> {
        CodeWatchSlice { code: &self.code, base: self.base }.slice_at(offset)
    }
}

impl WithBitmapSlice<'_> for CodeWatchSlice<'_> {
    type S = Self;
}

impl BitmapSlice for CodeWatchSlice<'_> {}

impl Bitmap for CodeWatchSlice<'_> {
    fn mark_dirty(&self, offset: usize, len: usize) {
        self.code.written(self.base + offset as u64, len as u64);
    }

    /// A page is clean for as long as translations of it stand.
    fn dirty_at(&self, offset: usize) -> bool {
        !self.code.holds_code(self.base + offset as u64)
    }

    fn slice_at(&self, offset: usize) -> Self {
        Self { code: self.code, base: self.base + offset as u64 }
    }
}
