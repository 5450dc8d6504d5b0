//! Generic PCI: configuration space, class codes and MSI-X.

pub mod config;
pub mod msix;

/// Class codes: base class, subclass and programming interface.
pub mod class {
    pub const OTHER_STORAGE: u32 = 0x01_80_00;
    pub const ETHERNET: u32 = 0x02_00_00;
    pub const HOST_BRIDGE: u32 = 0x06_00_00;
    pub const OTHER_COMMUNICATION: u32 = 0x07_80_00;
    pub const OTHER: u32 = 0xFF_00_00;
}

/// The interrupt controller that receives MSIs.
pub trait MsiSink: Send + Sync {
    /// Delivers an MSI. The guest chooses both `address` and `data`. Called from the event loop,
    /// and from vCPU threads during their accesses to the bus.
    fn send(&self, address: u64, data: u32);
}

/// Reads from a block of registers. Bytes beyond its end read as zero.
pub fn read_bytes(registers: &[u8], offset: usize, data: &mut [u8]) {
    for (index, byte) in data.iter_mut().enumerate() {
        *byte = registers.get(offset + index).copied().unwrap_or(0);
    }
}
