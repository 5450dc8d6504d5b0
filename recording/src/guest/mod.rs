//! What can be learnt from a guest's memory. None of it is trusted, and every walk is bounded.

mod btf;
mod files;
mod kallsyms;
mod linux;
pub(crate) mod listing;
mod memory;
mod orc;
mod symbol_table;
mod symbols;
pub(crate) mod unknown;
mod unwind;

pub(crate) use files::Inode;
pub use linux::KnownKernel;
pub(crate) use linux::{Linux, Task};
pub use memory::{Memory, Ram, Space};
pub use symbols::Symbols;

/// Linux's image and its modules lie from here up.
pub(crate) const KERNEL_MAP: u64 = 0xFFFF_FFFF_8000_0000;

/// perf takes every address in the upper half for the kernel's.
pub(crate) fn is_kernel_address(address: u64) -> bool {
    (address as i64) < 0
}
