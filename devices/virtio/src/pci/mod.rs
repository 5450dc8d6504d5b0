//! What any PCI function has.

pub mod config;
pub mod msix;

/// Where message-signalled interrupts go.
pub trait MsiSink: Send + Sync {
    /// Delivers a write of `data` to `address`, both of the guest's choosing. Called from vCPU
    /// threads, in the middle of their accesses to the bus, and from the event loop.
    fn send(&self, address: u64, data: u32);
}

/// Reads registers that are kept as bytes. Whatever lies beyond them is zero.
pub fn read_bytes(registers: &[u8], offset: usize, data: &mut [u8]) {
    for (index, byte) in data.iter_mut().enumerate() {
        *byte = registers.get(offset + index).copied().unwrap_or(0);
    }
}
