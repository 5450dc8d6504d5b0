//! What can be learnt from a guest's memory. None of it is trusted, and every walk is bounded.

#![forbid(unsafe_code)]

mod btf;
pub mod bytes;
mod files;
mod kallsyms;
mod linux;
pub mod listing;
mod memory;
mod orc;
mod symbol_table;
mod symbols;
pub mod unknown;
mod unwind;

pub use files::Inode;
pub use linux::KnownKernel;
pub use linux::{Linux, Task};
pub use memory::{Memory, Ram, Space};
pub use symbols::Symbols;

/// A function was named that the guest's kernel does not have.
#[derive(Debug, thiserror::Error)]
pub enum SymbolError {
    /// No symbols were found at all.
    #[error(
        "the guest's kernel has no symbols that can be read, and so no {0:?}; it needs CONFIG_KALLSYMS, or a newer ptvmm"
    )]
    NoSymbols(String),
    /// Others were found.
    #[error("the guest's kernel has no function {0:?}; see its /proc/kallsyms")]
    NoSymbol(String),
}

impl SymbolError {
    /// The error for `name`, in a kernel that has other symbols or none.
    pub fn new(name: &str, has_others: bool) -> Self {
        if has_others { Self::NoSymbol(name.into()) } else { Self::NoSymbols(name.into()) }
    }
}

/// Linux's image and its modules lie from here up.
pub const KERNEL_MAP: u64 = 0xFFFF_FFFF_8000_0000;

/// perf takes every address in the upper half for the kernel's.
pub fn is_kernel_address(address: u64) -> bool {
    (address as i64) < 0
}
