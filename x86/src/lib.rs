//! Facts of the x86-64 architecture that the accelerators and the devices share.
//!
//! "SDM" is Intel's Software Developer's Manual.

#![forbid(unsafe_code)]

mod bus;
pub mod cpuid;
pub mod debug;
mod exception;
pub mod msr;
pub mod paging;
mod registers;
mod segment;
mod speculation;
mod state;

pub use bus::DeviceBus;
pub use exception::{Exception, GeneralProtection, Vector};
pub use registers::{Cr0, Cr4, Efer, Rflags};
pub use segment::{DescriptorTable, Segment, SegmentAttributes};
pub use speculation::Speculation;
pub use state::{CodeSize, Gpr, Msrs, VcpuState};

/// The size of the smallest page.
pub const PAGE_SIZE: u64 = 4096;

/// No instruction has more bytes.
pub const MAX_INSTRUCTION_LENGTH: usize = 15;

/// The width of a guest physical address.
pub const PHYSICAL_ADDRESS_BITS: u32 = 40;

/// The number of bytes from `address` to the end of its page.
#[inline]
pub const fn rest_of_page(address: u64) -> usize {
    (PAGE_SIZE - address % PAGE_SIZE) as usize
}

/// Copies bit 47 of a linear address into the bits above it.
#[inline]
pub const fn canonical(address: u64) -> u64 {
    ((address << 16) as i64 >> 16) as u64
}

/// Whether four-level paging can map `address`.
#[inline]
pub const fn is_canonical(address: u64) -> bool {
    canonical(address) == address
}
