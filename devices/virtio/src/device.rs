//! What the transport asks of a virtio device.

use std::os::fd::BorrowedFd;

use vm_memory::GuestMemory;

use crate::queue::{Fault, Queue};

/// What a device shows to its driver. None of it ever changes.
pub struct Description {
    /// The virtio device ID.
    pub id: u32,
    /// The PCI class, subclass and programming interface.
    pub class: u32,
    /// The feature bits of the device's own type.
    pub features: u64,
    pub queue_sizes: Vec<u16>,
    pub config: Vec<u8>,
}

pub trait Device<M: GuestMemory>: Send {
    fn describe(&self) -> Description;

    /// Does all the work that the queues hand out.
    fn serve(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), Fault>;

    /// Forgets the driver. The queues are still as it left them.
    fn reset(&mut self, _memory: &M, _queues: &mut [Queue]) {}

    /// Whether its requests reach the host's files, and so may take long.
    fn is_storage(&self) -> bool {
        false
    }

    /// The host descriptors whose edges are reported to [`Self::source_changed`].
    fn sources(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Notes that a source may have become readable or writable. `serve` follows.
    fn source_changed(&mut self, _index: usize) {}

    /// Delivers what a guest that has stopped for good left for the host.
    fn drain(&mut self, _memory: &M, _queues: &mut [Queue]) {}
}
