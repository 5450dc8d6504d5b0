//! The accesses that a vCPU makes to devices, under any accelerator.

use crate::GeneralProtection;

/// The ports, MMIO and MSRs of one vCPU. Every call comes from the thread that runs it.
pub trait DeviceBus {
    /// Handles an IN of 1, 2 or 4 bytes.
    fn read_port(&mut self, port: u16, data: &mut [u8]);

    /// Handles an OUT of 1, 2 or 4 bytes.
    fn write_port(&mut self, port: u16, data: &[u8]);

    /// Handles a read of at most 8 bytes from a physical address that is not RAM.
    fn read_mmio(&mut self, address: u64, data: &mut [u8]);

    /// Handles a write of at most 8 bytes to a physical address that is not RAM.
    fn write_mmio(&mut self, address: u64, data: &[u8]);

    /// Reads an MSR that is not part of [`VcpuState`](crate::VcpuState).
    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection>;

    /// Writes an MSR that is not part of [`VcpuState`](crate::VcpuState).
    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection>;
}
